"""Decides what each live entry is filled from. It changes nothing, so a mismatch leaves the job as it was."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckpt.core.arrays import is_float
from ckpt.core.catalog import Entry, KeyPath, Value, key_of
from ckpt.core.context import Context
from ckpt.core.notes import Note
from ckpt.core.tensors import LazyTensor
from ckpt.core.text import format_shape
from ckpt.engine.resources import Resources
from ckpt.engine.team import Team
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.codecs.trees import nest
from ckpt.state.tensors import as_torch
from ckpt.state.values import decode
from ckpt.tables.keys import KeyIndex
from ckpt.training.id_maps import follow_ids
from ckpt.training.live import LiveState, Slot, per_rank_key
from ckpt.training.optimizer_matching import OptimizerMatcher
from ckpt.transforms.cast import Cast


@dataclass
class Outcome:
    """What one rank tells the others."""

    used: set[str]
    missing: list[str]
    problems: list[str]
    notes: list[Note]


class Matcher:
    def __init__(
        self, checkpoint: Checkpoint, live: LiveState, team: Team, drop_overflow: bool, resources: Resources
    ) -> None:
        self.outcome = Outcome(set(), [], [], list(checkpoint.source.notes))
        self.tensors: dict[str, LazyTensor] = {}
        self.values: list[tuple[Slot, Any]] = []
        self.per_rank: dict[str, Any] = {}
        self._allow, self._live = checkpoint.allow, live
        self.index = KeyIndex(checkpoint.catalog.entries, live.paths)
        self.catalog, notes, problems = follow_ids(checkpoint.catalog, self.index, live, drop_overflow, resources)
        self.outcome.notes += notes
        self.outcome.problems += problems
        self.optimizers = OptimizerMatcher(self.catalog, self.index, live)
        converted = self.optimizers.match(self.outcome.used)
        self.outcome.notes += self.optimizers.notes
        for key in live.tensors:
            self._match_tensor(key, converted.get(key) or self._take(key))
        for key, slot in {**live.values, **live.empty}.items():
            self._match_value(key, slot)
        for key in live.per_rank:
            self._match_per_rank(key, team.rank, team.size)

    def _take(self, key: str) -> Entry | None:
        saved = self.index.find(key)
        if saved is None:
            return None
        self.outcome.used.add(saved)
        return self.catalog.entries[saved]

    def _match_tensor(self, key: str, source: Entry | None) -> None:
        target, problems = self._live.tensors[key], self.outcome.problems
        if source is None:
            self.outcome.missing.append(key)
        elif isinstance(source, Value):
            problems.append(f"{key!r} is a tensor here, and a plain value in the checkpoint")
        elif source.shape != target.shape:
            shapes = f"{format_shape(source.shape)} in the checkpoint and {format_shape(target.shape)} here"
            by_rows = source.shape[1:] == target.shape[1:] and len(target.shape) == 2
            table = key.split(".")[-2] if key.endswith(".weight") else "TABLE"
            hint = f" (`ckpt convert --resize {table}={target.shape[0]}` changes a table's rows)" if by_rows else ""
            problems.append(f"{key!r} is {shapes}{hint}")
        elif source.dtype != target.dtype and not _can_cast(source, target):
            problems.append(f"{key!r} is {source.dtype} in the checkpoint, which cannot become {target.dtype}")
        elif source.dtype != target.dtype and target.local:
            self.outcome.notes.append(Note("cast", key, f"from {source.dtype} to {target.dtype}"))
            self.tensors[key] = Cast(key, source, target.dtype)
        else:
            self.tensors[key] = source

    def _match_value(self, key: str, slot: Slot) -> None:
        if (entry := self._take(key)) is not None:
            self._set(key, slot, self._decoded(entry))
        elif below := self.index.below(key):  # None or empty here, and filled when it was saved
            self.outcome.used.update(below)
            depth = key.count(".") + 1
            tree = nest({_after(self.catalog.paths[k], depth): self._decoded(self.catalog.entries[k]) for k in below})
            self._set(key, slot, tree)
        elif key in self._live.values:
            self._match_within_value(key, slot)

    def _match_within_value(self, key: str, slot: Slot) -> None:
        """Through torch 2.3, DCP stored a container without tensors whole."""
        path = self._live.paths[key]
        for depth in range(len(path) - 1, 0, -1):
            if isinstance(entry := self._take(key_of(path[:depth])), Value):
                try:
                    value = self._decoded(entry)
                    for step in path[depth:]:
                        value = value[step]
                except (LookupError, TypeError):
                    break
                self._set(key, slot, value)
                return
        self.outcome.missing.append(key)

    def _set(self, key: str, slot: Slot, value: Any) -> None:
        if slot.name == "params" and ".param_groups." in f".{key}" and len(value) != len(slot.value):
            self.outcome.problems.append(
                f"{key!r} has {len(value)} parameters in the checkpoint, {len(slot.value)} here"
            )
        self.values.append((slot, value))

    def _decoded(self, entry: Entry) -> Any:
        if isinstance(entry, Value):
            return decode(entry, self._allow)
        with Context() as context:
            values = entry.numpy(context)
            context.reader.settle()
        return as_torch(values)

    def _match_per_rank(self, key: str, rank: int, world_size: int) -> None:
        saved = self.index.below(key)
        self.outcome.used.update(saved)
        if not saved:
            self.outcome.missing.append(key)
        elif len(saved) == world_size and (entry := self._take(per_rank_key(key, rank))):
            self.per_rank[key] = self._decoded(entry)
        else:
            message = f"saved by {len(saved)} ranks, so with {world_size} it is left as it is"
            self.outcome.notes.append(Note("skipped", key, message))


def _can_cast(source: LazyTensor, target: LazyTensor) -> bool:
    """Never between floats and integers: a quantized table has the shape of the one that it came from."""
    widens = source.dtype.kind in "iub" and target.dtype.kind in "iu" and source.dtype.itemsize < target.dtype.itemsize
    return (is_float(source.dtype) and is_float(target.dtype)) or widens or source.nbytes <= source.dtype.itemsize


def _after(path: KeyPath, segments: int) -> KeyPath:
    """The rest of a path, after a key of this many dotted segments."""
    for index, step in enumerate(path):
        if (own := str(step).count(".") + 1) > segments:
            return (str(step).split(".", segments)[-1] if segments else step, *path[index + 1 :])
        segments -= own
    return ()
