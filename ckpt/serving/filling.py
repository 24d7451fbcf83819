"""Fills a served model's tensors: whole, or only with the rows that have changed since the save that it holds."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, tiles_exactly
from ckpt.core.errors import CheckpointWarning, UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.deltas.bands import GroupBand, Work, bands_of, run_on_bands
from ckpt.deltas.families import GroupMember
from ckpt.deltas.hashing import row_blocks
from ckpt.deltas.patched import Patched
from ckpt.deltas.records import band_of
from ckpt.engine.filling import Fill, fill_units
from ckpt.engine.pool import run_units
from ckpt.engine.receipts import Receipt, settle, total_stats
from ckpt.engine.resources import Resources
from ckpt.live.devices import wait_for
from ckpt.live.tables import LocalShard
from ckpt.live.tensors import LiveTensor
from ckpt.live.transfers import devices_of, live_fill, resources_for
from ckpt.serving.checks import FiniteTarget, require_finite
from ckpt.serving.contents import ModelContents
from ckpt.serving.served import ChangesToApply
from ckpt.state.compat.inference import quantized_shards
from ckpt.tables.table import QBIAS, QSCALE
from ckpt.transforms.cast import overflow_notes
from ckpt.transforms.rows.quantize import quantize_rows

_WARNED_OF = ("cast", "diverged", "rerouted", "unchecked")
_CALLER = 4  # the stack level beyond `finish`, the public call and its decorator


class _ChangedRows(NamedTuple):
    """Some rows of the target with this key, as it is to hold them."""

    key: str
    rows: Array
    values: Array


class Filler:
    """Fills tensors from one checkpoint, and checks what it reads.

    Args:
        weights: The keys of the dense tensors that must be finite.
        changes: The way from the save that the tensors hold to this one. Without it, they are read whole.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        contents: ModelContents,
        resources: Resources,
        *,
        weights: Iterable[str],
        changes: ChangesToApply | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._contents = contents
        self._resources = resources
        self._changes = changes or ChangesToApply()
        self._notes = list(contents.notes)
        self._finite_keys = {key + suffix for key in contents.bits for suffix in (QSCALE, QBIAS)}
        self._finite_keys.update(weights)

    def fill(self, targets: Mapping[str, LiveTensor]) -> None:
        """Returns once the devices have the values."""
        patched = self._patched(targets)
        fills = []
        for key in self._whole_keys(targets, patched):
            source = self._contents.tensors[key]
            target = targets[key]
            if key in self._finite_keys:
                fills.append(Fill(source, FiniteTarget(key, self._checkpoint.location, target), target.boxes))
            else:
                fills.append(live_fill(source, target))

        def update(band: GroupBand, context: Context) -> None:
            for key, rows, values in self._changed_rows(band, patched, context):
                targets[key].put(Box.whole(targets[key].shape), rows, values)

        devices = devices_of(targets.values())
        wait_for(devices)  # no kernel that still runs may overwrite what is loaded
        receipts = self._run(fills, update, patched, resources_for(devices, self._resources))
        wait_for(devices)
        self._notes += overflow_notes(total_stats(receipts))

    def _run(
        self, fills: Iterable[Fill], work: Work, patched: Mapping[str, Patched], resources: Resources
    ) -> list[Receipt]:
        """Does the fills, then the work on each band of the patched tensors, and checks the CRCs of what was read."""
        receipts = list(run_units(fill_units(fills, resources), resources).values())
        groups = [(GroupMember(key, Box.whole(tensor.shape), tensor.dtype.name),) for key, tensor in patched.items()]
        receipts += run_on_bands(work, bands_of(groups), resources)
        with resources.context() as context:
            settle(receipts, self._checkpoint.source.stored_tensors(), context)
        return receipts

    def _whole_keys(self, keys: Collection[str], patched: Mapping[str, Patched]) -> list[str]:
        """Returns those of the keys that are not updated by rows, in the checkpoint's order."""
        by_rows = {key + suffix for key in patched.keys() & self._contents.floats.keys() for suffix in (QSCALE, QBIAS)}
        by_rows.update(patched)
        return [key for key in self._contents.tensors if key in keys and key not in by_rows]

    def _patched(self, keys: Iterable[str]) -> dict[str, Patched]:
        """Returns the saved tensors of which each delta on the way stores only the changed rows, by their target."""
        patched = {}
        for key in set(keys).intersection(self._changes.keys):
            source = self._checkpoint.catalog.tensor(self._contents.saved_keys[key])
            if isinstance(source, Patched) and len(source.chain[1]) >= self._changes.steps:
                patched[key] = source
        return patched

    def _changed_rows(
        self, band: GroupBand, patched: Mapping[str, Patched], context: Context
    ) -> Iterator[_ChangedRows]:
        key, box, _ = band.group[0]
        source = patched[key]
        table = self._contents.floats.get(key)
        for block in row_blocks(band_of(box, band.number), context.move_bytes // source.dtype.itemsize):
            rows, values = source.changed_in(block, self._changes.steps, context)
            if not len(rows):
                continue
            if key in self._finite_keys:
                require_finite(key, self._checkpoint.location, values)
            parts = quantize_rows(table, rows, values, self._contents.bits[key], context) if table else {"": values}
            for suffix, part in parts.items():
                yield _ChangedRows(key + suffix, rows, part)

    def finish(self) -> list[Note]:
        """Refuses a checkpoint that was saved again meanwhile. Returns what was not exact, and warns of it."""
        self._checkpoint.files.check_unchanged(side_files=False)
        for note in self._notes:
            if note.kind in _WARNED_OF:
                warnings.warn(str(note), CheckpointWarning, stacklevel=_CALLER)
        return self._notes


class _Repeated(LiveTensor):
    """A tensor in which several shards may hold one box: each column block has a copy of its rows' scales."""

    @property
    def boxes(self) -> list[Box]:
        return list(dict.fromkeys(super().boxes))

    def view(self, box: Box) -> Array | None:
        return None


def dense_targets(state_dict: Mapping[str, Any]) -> dict[str, LiveTensor]:
    """Returns the memory of the tensors in a state dict that has no tables."""
    return {key: LiveTensor.of(key, value) for key, value in state_dict.items() if isinstance(value, torch.Tensor)}


def table_targets(keys: Mapping[str, str], module: Any, contents: ModelContents) -> dict[str, LiveTensor]:
    """Returns the memory of a quantized module's weights, scales and biases, by their keys.

    Args:
        keys: The key of each of its tables' weights, by the table's name.
    """
    shards: dict[str, list[LocalShard]] = {}
    for key in keys.values():
        for suffix in ("", QSCALE, QBIAS):
            shards[key + suffix] = []
    for name, (row, column), (weight, scale, bias) in quantized_shards(module):
        key = keys[name]
        first_byte = column * contents.bits[key] // 8
        shards[key].append(LocalShard.at((row, first_byte), weight))
        shards[key + QSCALE].append(LocalShard.at((row, 0), scale))
        shards[key + QBIAS].append(LocalShard.at((row, 0), bias))

    targets: dict[str, LiveTensor] = {}
    for key, own in shards.items():
        shape = contents.tensors[key].shape
        boxes = {shard.box for shard in own if shard.box.numel}
        if not tiles_exactly(list(boxes), shape):
            raise UsageError(f"The shards that were built for {key!r} do not cover it. Check the plan and the sharder.")
        targets[key] = _Repeated(own[0].tensor.dtype, shape, own)
    return targets
