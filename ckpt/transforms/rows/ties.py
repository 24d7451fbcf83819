"""Keeps tied keys one parameter while a table's rows are edited."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
from msgspec import structs

from ckpt.core.arrays import raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.records import copied_key
from ckpt.core.tensors.stored import StoredTensor
from ckpt.tables.table import Table, TableCatalog

_COMPARED_VALUES = 2**16  # at a time. Matrices that are not tied nearly always differ in the first block.


def with_found_ties(catalog: TableCatalog, keys: Collection[str], context: Context) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog with the ties of these tables, if no save has recorded them.

    A `torch.save` or safetensors file stores a tied weight once. Stock DCP stores it twice, so there a weight that
    equals the table bit for bit is taken to be tied. Another table is not, because it may be a moving average.
    """
    if catalog.parameters.ties is not None:
        return catalog, []
    tensors = {key: tensor for key, tensor in catalog.tensors().items() if copied_key(key) is None}
    ties = []
    notes = []
    for key in keys:
        weight = tensors[key]
        tied = []
        for other, tensor in tensors.items():
            if other == key or (tensor.shape, tensor.dtype) != (weight.shape, weight.dtype):
                continue
            is_stored_once = _share_storage(weight, tensor)
            may_be_head = other.endswith(".weight") and other not in catalog.tables
            if (is_stored_once or may_be_head) and _are_equal(weight, tensor, context):
                tied.append(other)
                if not is_stored_once:
                    notes.append(Note("inferred", other, f"it equals {key}, so it is edited with it, as a tied weight"))
        if tied:
            ties.append((key, *tied))
    return replace(catalog, parameters=structs.replace(catalog.parameters, ties=tuple(ties))), notes


def _share_storage(one: LazyTensor, other: LazyTensor) -> bool:
    if not isinstance(one, StoredTensor) or not isinstance(other, StoredTensor):
        return False
    return [chunk.extent for chunk in one.chunks] == [chunk.extent for chunk in other.chunks]


def _are_equal(one: LazyTensor, other: LazyTensor, context: Context) -> bool:
    boxes = Box.whole(one.shape).blocks(_COMPARED_VALUES)
    return all(
        np.array_equal(raw_bytes(one.numpy(context, box)), raw_bytes(other.numpy(context, box))) for box in boxes
    )


def with_tied_tables(catalog: TableCatalog, tables: Iterable[Table]) -> list[Table]:
    """Returns these tables, each followed by the tables that have the same weight."""
    keys = (key for table in tables for key in (table.key, *catalog.parameters.tied_to(table.key)))
    return [catalog.tables[key] for key in dict.fromkeys(keys) if key in catalog.tables]


def tie_again(catalog: TableCatalog, edited: Iterable[str]) -> tuple[TableCatalog, list[Note]]:
    """Gives the keys that are tied to these weights their edited values. The first of several tied weights counts."""
    entries = dict(catalog.entries)
    notes: dict[str, Note] = {}
    for key in edited:
        for tied in () if key in notes else catalog.parameters.tied_to(key):
            if catalog.ranks.get(tied) != catalog.ranks.get(key):
                raise UsageError(f"{tied!r} is tied to {key!r} on only some ranks. Leave it out with --exclude.")
            entries.update(zip(catalog.with_copies(tied), map(catalog.tensor, catalog.with_copies(key))))
            notes[tied] = Note("replaced", tied, f"it is tied to {key}, and has its new rows")
    return replace(catalog, entries=entries), list(notes.values())
