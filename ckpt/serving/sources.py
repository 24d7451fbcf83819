"""Finds a model's entries in an export, or in a training checkpoint whose tables are then quantized on the way."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ckpt.core.arrays import BYTE, is_float
from ckpt.core.catalog import Entry, Value
from ckpt.core.errors import CheckpointError, some, suggestion
from ckpt.core.notes import Note
from ckpt.core.tensors import LazyTensor
from ckpt.core.text import Overrides, format_shape
from ckpt.serving.collections import Collection
from ckpt.state.tensors import numpy_dtype
from ckpt.tables.keys import KeyIndex, unwrapped
from ckpt.tables.kinds.base import Method, refuse
from ckpt.tables.table import QBIAS, QSCALE, Table, TableCatalog
from ckpt.transforms.cast import Cast
from ckpt.transforms.quantize import chosen_bits, quantize


class Sources:
    """`entries` and `bits` go by the model's own keys, and are to be trusted only if there are no `problems`."""

    def __init__(
        self,
        catalog: TableCatalog,
        collections: Sequence[Collection],
        dense: Mapping[str, Any],
        prefix: str | None,
        choices: Overrides | None,
    ) -> None:
        tables = {c.keys[name]: config for c in collections for name, config in c.configs.items()}
        self._own = [*tables, *dense]
        self.prefix = _prefix(catalog, self._own) if prefix is None else f"{prefix}.".lstrip(".")
        self._index = KeyIndex(catalog.entries, [self.prefix + key for key in self._own])
        self._saved = {key: self._index.find(self.prefix + key) for key in self._own}
        self._chosen = chosen_bits(catalog, choices or ())
        known = [saved for saved in map(self._saved.get, tables) if saved and saved in catalog.tables]
        for weight in known:
            self._check_kind(catalog.tables[weight])
        floats = [key for key in known if is_float(catalog.tensor(key).dtype)]
        self.catalog, self.notes = quantize(catalog, {key: self._chosen.get(key, 8) for key in floats})
        self.entries: dict[str, Entry] = {}
        self.bits: dict[str, int] = {}
        self.problems: list[str] = []
        self._used = {saved for saved in self._saved.values() if saved}
        for key, saved in self._saved.items():
            if saved:
                self._take_table(key, saved, tables[key]) if key in tables else self._take_dense(key, saved, dense[key])
        if missing := [self.prefix + key for key, saved in self._saved.items() if not saved]:
            self.problems.append(f"it lacks {some(missing)}.{suggestion(missing[0], self.unused())}".rstrip("."))

    def _check_kind(self, table: Table) -> None:
        """Serving cuts rows as its plan says, so they must mean the same in one piece, and keep their id map."""
        method = table.move(table.unsharded())
        takes_id_map = any(self._index.wanted_as(key) for key in table.kind.buffers.values())
        if method is Method.BY_POSITION and not takes_id_map:
            refuse(table, table.refusal)

    def unused(self) -> list[str]:
        """Without a prefix, only what lies under one of the model's own names is the model's."""
        roots = [self.prefix.rstrip(".")] if self.prefix else {key.partition(".")[0] for key in self._own}
        below = (key for root in roots for key in self._index.below(root))
        return [key for key in below if key not in self._used and key in self.catalog.entries]

    def _take_table(self, key: str, saved: str, config: Any) -> None:
        parts = {suffix: self.catalog.entries.get(saved + suffix) for suffix in ("", QSCALE, QBIAS)}
        self._used.update(saved + suffix for suffix in parts)
        found = [(part.shape, part.dtype.name) for part in parts.values() if isinstance(part, LazyTensor)]
        rows, dim = config.num_embeddings, config.embedding_dim
        recorded = self.catalog.tables[saved].record.bits if saved in self.catalog.tables else None
        asked = self._chosen.get(saved)
        for bits in (bits for bits in (8, 4) if recorded in (None, bits) and asked in (None, bits)):
            if found == [((rows, dim * bits / 8), BYTE.name), *[((rows, 1), "float16")] * 2]:
                self.bits[key] = bits
                self.entries.update({key + suffix: part for suffix, part in parts.items() if part})
                return
        shapes = ", ".join(f"{format_shape(shape)} {dtype}" for shape, dtype in found)
        shapes += f" (int{recorded})" * bool(recorded)
        wanted = f"{rows}x{dim} values" + f" of int{asked}" * bool(asked)
        self.problems.append(f"{saved!r} with its {QSCALE} and {QBIAS} is {shapes}, and the model needs {wanted}")

    def _take_dense(self, key: str, saved: str, target: Any) -> None:
        source = self.entries[key] = self.catalog.entries[saved]
        if isinstance(source, Value) == isinstance(target, torch.Tensor):
            self.problems.append(f"{saved!r} is a tensor on one side, and a plain value on the other")
        elif isinstance(source, LazyTensor):
            shape, dtype = tuple(target.shape), numpy_dtype(target.dtype)
            if source.shape != shape or (source.dtype != dtype and not (is_float(source.dtype) and is_float(dtype))):
                here, there = f"{format_shape(shape)} {dtype}", f"{format_shape(source.shape)} {source.dtype}"
                self.problems.append(f"{saved!r} is {there} in the checkpoint and {here} here")
            elif source.dtype != dtype:
                self.entries[key] = Cast(saved, source, dtype)
                self.notes.append(Note("cast", saved, f"from {source.dtype} to {dtype}"))


def _prefix(catalog: TableCatalog, own: Sequence[str]) -> str:
    """What the checkpoint has in front of the model's keys: the one prefix under which most of them are found."""
    names = {unwrapped(key) for key in catalog.entries}
    wanted = {unwrapped(key) for key in own}
    found: dict[str, int] = {}
    for name in names:
        for start in (0, *(n + 1 for n, character in enumerate(name) if character == ".")):
            if name[start:] in wanted:
                found[name[:start]] = found.get(name[:start], 0) + 1
    best = sorted(prefix for prefix, count in found.items() if count == max(found.values()))
    if len(best) > 1:
        raise CheckpointError(
            f"The checkpoint holds this model several times, under {some(repr(p.rstrip('.')) for p in best)}. "
            "Choose one with prefix=."
        )
    return best[0] if best else ""
