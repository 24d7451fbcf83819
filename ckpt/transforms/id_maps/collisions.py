"""Takes a managed-collision table to other shards."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ckpt.core.boxes import Shape, boundaries
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.core.text import counted
from ckpt.tables.kinds.managed_collision import BUCKETS, IDS, SEGMENTS, id_map_of
from ckpt.tables.table import Table, TableCatalog, refuse
from ckpt.transforms.edits import TableEdit
from ckpt.transforms.gather import Fill, Gathered, zeros
from ckpt.transforms.id_maps.rerouting import Rerouting, check_shard
from ckpt.transforms.id_maps.saved_ids import SavedIds, mixed_replica_notes

MAX_SHARDS = 1024  # TorchRec's limit, from the size of its segments tensor


@dataclass(frozen=True)
class IdMove:
    """Where a managed-collision table is to go.

    Attributes:
        heights: The rows of each new shard. They may add up to another number than the table has.
        input_hash_size: As the user or a live module gives it.
        drop_overflow: Whether ids that do not fit their new shard may be dropped.
        shards: The new shards that will be read, if not all will.
        buckets: The number of buckets of a live HashZch module.
        fill: Makes the weight's rows that no id has.
    """

    heights: Shape
    input_hash_size: int | None = None
    drop_overflow: bool = False
    shards: Collection[int] | None = None
    buckets: int | None = None
    fill: Fill = zeros

    @property
    def wanted_shards(self) -> Collection[int]:
        return range(len(self.heights)) if self.shards is None else self.shards


def move_ids(catalog: TableCatalog, table: Table, move: IdMove, context: Context) -> TableEdit:
    """Returns the edit of the table's tensors after which every id has its row, state and counters on its new shard."""
    refuse(table, table.refusal)
    id_map = id_map_of(table)
    assert id_map
    saved = SavedIds(catalog, table, context)
    input_hash_size = _input_hash_size(table, move)
    tensors: dict[str, LazyTensor] = {}
    notes: list[Note] = []
    if id_map.is_hashed:
        _check_buckets(saved, move)
    elif boundaries(move.heights) != saved.edges:
        tensors, notes = _reroute(catalog, saved, move, input_hash_size)
    elif input_hash_size != table.record.input_hash_size:
        for shard in move.wanted_shards:
            check_shard(saved, shard, saved.read(IDS, saved.shards[shard]), None, input_hash_size)
    context.reader.settle()
    return TableEdit(table, tensors, notes=[*notes, *mixed_replica_notes(table)])


def _input_hash_size(table: Table, move: IdMove) -> int | None:
    recorded = table.record.input_hash_size
    given = move.input_hash_size
    if None not in (recorded, given) and recorded != given:
        raise CheckpointError(
            f"Table {table.full_name!r} was saved with an input hash size of {recorded}, which contradicts {given}. "
            f"Use {recorded}."
        )
    return recorded if given is None else given


def _reroute(
    catalog: TableCatalog, saved: SavedIds, move: IdMove, input_hash_size: int | None
) -> tuple[dict[str, LazyTensor], list[Note]]:
    table = saved.table
    count = len(move.heights)
    edges = boundaries(move.heights)
    _check_target(saved, move, input_hash_size)
    rerouting = Rerouting(saved, edges, input_hash_size, move.wanted_shards)
    overflow = rerouting.overflow()
    if overflow and not move.drop_overflow:
        fit = count * (int(rerouting.counts.max()) + 1)
        raise CheckpointError(
            f"Table {table.full_name!r} overflows: {overflow}. A size of {fit} would fit: grow it with `ckpt convert "
            f"--resize {table.name}={fit}`, or drop what it would evict first, with `ckpt reshard --drop-overflow` "
            "or the option `drop_overflow` of `ckpt.load`."
        )

    buffers, order = rerouting.build()
    if saved.has(SEGMENTS):
        buffers[SEGMENTS] = np.array(edges + [-1] * (MAX_SHARDS - count), np.int64)
    tensors: dict[str, LazyTensor] = {table.kind.buffers[name]: ArrayTensor(values) for name, values in buffers.items()}
    for key in catalog.row_keys(table):
        tensors[key] = Gathered(catalog.tensor(key), order, move.fill if key == table.key else zeros)

    notes = _rerouting_notes(saved, count, sum(order.counts))
    if overflow:
        lost = int(rerouting.counts.sum()) - sum(order.counts)
        message = f"{counted(lost, 'id')} that its eviction policy would drop first: {overflow}"
        notes.append(Note("dropped", table.full_name, message))
    return tensors, notes


def _check_target(saved: SavedIds, move: IdMove, input_hash_size: int | None) -> None:
    table = saved.table
    count = len(move.heights)
    if count > MAX_SHARDS or 0 in move.heights:
        raise UsageError(
            f"TorchRec cannot run the {sum(move.heights):,} slots of table {table.full_name!r} on {count} shards: it "
            f"allows at most {MAX_SHARDS}, none of them empty. Use a smaller sharding group, or "
            "`ckpt convert --resize`."
        )
    if input_hash_size is None and count not in (1, len(saved.shards)):
        raise UsageError(
            f"Table {table.full_name!r} is a managed-collision table, and the checkpoint does not say how its ids are "
            f"routed. Give --input-hash-size {table.name}=N to `ckpt reshard` or `ckpt convert`, where N is the "
            "input_hash_size of its MCHManagedCollisionModule "
            f"in the model's code; TorchRec's default is {2**63 - 1}."
        )


def _rerouting_notes(saved: SavedIds, count: int, ids: int) -> list[Note]:
    table = saved.table
    before = len(saved.shards)
    notes = []
    if before != count:
        message = (
            f"{counted(ids, 'id')} went from {counted(before, 'shard')} to {count}, each with its vector; "
            "ids that it does not know may get another shard's fallback vector"
        )
        notes.append(Note("rerouted", table.full_name, message))
    if before == 1 < count and table.record.input_hash_size is None:
        notes.append(Note("unchecked", table.full_name, "one shard cannot confirm the input hash size"))
    return notes


def _check_buckets(saved: SavedIds, move: IdMove) -> None:
    """An id's bucket does not depend on the ranks, so whole buckets move as plain rows do."""
    table = saved.table
    count = len(move.heights)
    stored = int(saved.read(BUCKETS).item()) if saved.has(BUCKETS) else None
    buckets = stored or move.buckets
    stays = boundaries(move.heights) == saved.edges
    if sum(move.heights) != table.rows:
        problem = "cannot be resized, since an id's row depends on the size of its bucket"
    elif stored and move.buckets and stored != move.buckets:
        problem = f"was saved with {stored} buckets, and the model has {move.buckets}. Use total_num_buckets={stored}"
    elif stays or count == 1:
        return
    elif not buckets:
        problem = f"was saved without its number of buckets ({BUCKETS}). Load it with ckpt.load, which asks the model"
    elif buckets % count or len(set(move.heights)) > 1 or any(edge * buckets % table.rows for edge in saved.edges):
        problem = (
            f"moves only in equal numbers of whole, equal buckets, and its {buckets} cannot be cut so for {count} "
            f"shards. Use a sharding group whose size divides {buckets}"
        )
    else:
        return
    raise CheckpointError(f"Table {table.full_name!r} has a HashZchManagedCollisionModule, which {problem}.")
