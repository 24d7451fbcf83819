"""Finds a table by the name that a user gives it, and the vector of each of its ids."""

from dataclasses import replace

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.arrays import is_float
from ckpt.core.boxes import Box, Shape, boundaries
from ckpt.core.errors import UnsupportedError, UsageError, some
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import ArrayTensor
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.dynamic.reader import Records
from ckpt.dynamic.routing import why_keys_are_not_ids
from ckpt.tables.dumps import KEYS, OPTIMIZER_VALUES, VALUES, Dump
from ckpt.tables.kinds.dynamic import dump_of
from ckpt.tables.kinds.key_value import KeyValue
from ckpt.tables.kinds.managed_collision import ManagedCollision, id_map_of
from ckpt.tables.kinds.pruned import Pruned
from ckpt.tables.table import QBIAS, QSCALE, Table
from ckpt.transforms.id_maps.saved_ids import SavedIds, mixed_replica_notes
from ckpt.transforms.rows.dequantize import dequantize
from ckpt.transforms.rows.vectors import unique_raw_ids
from converters.exports.table_rows import RowPart, TableRows
from converters.exports.trained import require_telling_dump, telling_state


def find_table(checkpoint: Checkpoint, name: str) -> Table | Dump:
    """Returns the one table that has this name, or its dump if it is a dynamic one."""
    catalog = checkpoint.catalog
    found = {one.key: one if isinstance(one, Dump) else dump_of(one) or one for one in catalog.named(name)}
    if len(found) > 1:
        raise UsageError(f"{name!r} is several tables in {checkpoint.location}. Use one of {some(found)}.")
    if found:
        return next(iter(found.values()))
    raise UsageError(f"{checkpoint.location} has no table {name!r}.{catalog.suggestion(name) or ' It has no tables.'}")


def rows_of(
    checkpoint: Checkpoint, table: Table | Dump, context: Context, *, bits: int | None, trained_only: bool
) -> tuple[TableRows, list[Note]]:
    """Returns a table's rows with their ids, or refuses a table whose ids are not known.

    Args:
        context: For reading a managed-collision table's id map.
        bits: Of a quantized table, if the user states them.
        trained_only: Whether the result is to have the state that tells which rows are trained.
    """
    if isinstance(table, Dump):
        return _of_dump(checkpoint, table, trained_only)
    _refuse(table.full_name, _why_ids_are_unknown(table))
    catalog = checkpoint.catalog
    state = telling_state(checkpoint, table, context) if trained_only else []
    keys = [table.key, *table.scales, *table.kind.buffers.values(), *{part.key for part in state}]
    notes = checkpoint.one_copy_of(keys)
    notes += [note for note in checkpoint.non_finite_notes if note.key == table.key]
    if table.unclaimed:
        message = f"its ids are taken to be the numbers of its rows, although {some(table.unclaimed, 3)} may map them"
        notes.append(Note("unchecked", table.full_name, message))

    weight = RowPart(table.key, catalog.tensor(table.key))
    rows = TableRows(table.full_name, [weight], state=state)
    if table.scales or not is_float(weight.tensor.dtype):
        bits = dequantize(catalog, table, bits).bits
        scales = [RowPart(key, catalog.tensor(key)) for key in (table.key + QSCALE, table.key + QBIAS)]
        rows = replace(rows, weight=[weight, *scales], bits=bits)
        notes.append(Note("changed", table.full_name, f"from int{bits} to the float32 that TorchRec looks up"))
    if not id_map_of(table):
        return rows, notes
    used, ids = unique_raw_ids(SavedIds(catalog, table, context))
    context.reader.settle()
    return replace(rows, ids=ArrayTensor(ids), used=used), [*notes, *mixed_replica_notes(table)]


def _why_ids_are_unknown(table: Table) -> str:
    kind = table.kind
    if isinstance(kind, Pruned):
        return "it is a pruned (ITEP) table, in which ids have addresses within a row shard, and many share a row"
    if isinstance(kind, KeyValue):
        return table.refusal
    if isinstance(kind, ManagedCollision) and not (kind.lines_up and (kind.is_sorted or kind.is_hashed)):
        return table.refusal
    return ""


def _refuse(name: str, reason: str) -> None:
    if reason:
        raise UnsupportedError(
            f"Table {name!r} cannot be exported by id: {reason}. Look the ids up in the model that it was trained in."
        )


def _of_dump(checkpoint: Checkpoint, dump: Dump, trained_only: bool) -> tuple[TableRows, list[Note]]:
    stored = checkpoint.open_dump(dump)
    _refuse(dump.full_name, why_keys_are_not_ids(stored.dist_type))
    embeddings = _end_to_end(stored.table, VALUES, (stored.dim,))
    ids = _end_to_end(stored.table, KEYS, ())
    rows = TableRows(dump.full_name, [RowPart(VALUES, embeddings)], ids=ids)
    if trained_only:
        require_telling_dump(checkpoint, stored)
    if trained_only and rows.height:
        state = _end_to_end(stored.table, OPTIMIZER_VALUES, (stored.table.columns[OPTIMIZER_VALUES].width,))
        rows = replace(rows, state=[RowPart(OPTIMIZER_VALUES, state)])
    note = Note("unchecked", dump.full_name, "this dump has no checksums; `ckpt verify` checks its keys")
    return rows, [] if stored.has_checksums else [note]


def _end_to_end(records: Records, array: str, row_shape: Shape) -> StoredTensor:
    """Returns the files that the ranks have dumped of one array, as one tensor."""
    column = records.columns[array]
    chunks = []
    for rank, (start, count) in enumerate(zip(boundaries(records.counts), records.counts)):
        box = Box.whole((records.count, *row_shape)).along(0, start, start + count)
        chunks.append(Chunk.plain(box, rank, column.files[rank]))
    return StoredTensor(array, column.dtype, (records.count, *row_shape), chunks)
