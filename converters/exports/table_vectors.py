"""Finds a table by the name that a user gives it, and the vector of each of its ids."""

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.arrays import is_float
from ckpt.core.boxes import Box, Shape, boundaries
from ckpt.core.errors import UnsupportedError, UsageError, some
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.dynamic.reader import Records
from ckpt.dynamic.routing import why_keys_are_not_ids
from ckpt.tables.dumps import KEYS, VALUES, Dump
from ckpt.tables.kinds.dynamic import dump_of
from ckpt.tables.kinds.key_value import KeyValue
from ckpt.tables.kinds.managed_collision import ManagedCollision, id_map_of
from ckpt.tables.kinds.pruned import Pruned
from ckpt.tables.table import Table
from ckpt.transforms.id_maps.saved_ids import SavedIds, mixed_replica_notes
from ckpt.transforms.rows.dequantize import dequantize
from ckpt.transforms.rows.vectors import Vectors, by_raw_id


def find_table(checkpoint: Checkpoint, name: str) -> Table | Dump:
    """Returns the one table that has this name, or its dump if it is a dynamic one."""
    catalog = checkpoint.catalog
    found = {one.key: one if isinstance(one, Dump) else dump_of(one) or one for one in catalog.named(name)}
    if len(found) > 1:
        raise UsageError(f"{name!r} is several tables in {checkpoint.location}. Use one of {some(found)}.")
    if found:
        return next(iter(found.values()))
    raise UsageError(f"{checkpoint.location} has no table {name!r}.{catalog.suggestion(name) or ' It has no tables.'}")


def vectors_of(
    checkpoint: Checkpoint, table: Table | Dump, bits: int | None, context: Context
) -> tuple[Vectors, list[Note]]:
    """Returns a table's ids and its vectors as floats, or refuses a table whose ids are not known.

    Args:
        bits: Of a quantized table, if the user states them.
        context: For reading a managed-collision table's id map.
    """
    if isinstance(table, Dump):
        return _of_dump(checkpoint, table)
    _refuse(table.full_name, _why_ids_are_unknown(table))
    catalog = checkpoint.catalog
    keys = [table.key, *table.scales, *table.kind.buffers.values()]
    notes = checkpoint.one_copy_of(keys)
    notes += [note for note in checkpoint.non_finite_notes if note.key == table.key]
    if table.unclaimed:
        message = f"its ids are taken to be the numbers of its rows, although {some(table.unclaimed, 3)} may map them"
        notes.append(Note("unchecked", table.full_name, message))

    weight = catalog.tensor(table.key)
    if table.scales or not is_float(weight.dtype):
        weight = dequantize(catalog, table, bits)
        notes.append(Note("changed", table.full_name, f"from int{weight.bits} to the float32 that TorchRec looks up"))
    if not id_map_of(table):
        return Vectors(table.full_name, weight), notes
    vectors = by_raw_id(SavedIds(catalog, table, context), weight)
    context.reader.settle()
    return vectors, [*notes, *mixed_replica_notes(table)]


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


def _of_dump(checkpoint: Checkpoint, dump: Dump) -> tuple[Vectors, list[Note]]:
    stored = checkpoint.open_dump(dump)
    _refuse(dump.full_name, why_keys_are_not_ids(stored.dist_type))
    embeddings = _end_to_end(stored.table, VALUES, (stored.dim,))
    ids = _end_to_end(stored.table, KEYS, ())
    note = Note("unchecked", dump.full_name, "this dump has no checksums; `ckpt verify` checks its keys")
    return Vectors(dump.full_name, embeddings, ids), [] if stored.has_checksums else [note]


def _end_to_end(records: Records, array: str, row_shape: Shape) -> StoredTensor:
    """Returns the files that the ranks have dumped of one array, as one tensor."""
    column = records.columns[array]
    chunks = []
    for rank, (start, count) in enumerate(zip(boundaries(records.counts), records.counts)):
        box = Box.whole((records.count, *row_shape)).along(0, start, start + count)
        chunks.append(Chunk.plain(box, rank, column.files[rank]))
    return StoredTensor(array, column.dtype, (records.count, *row_shape), chunks)
