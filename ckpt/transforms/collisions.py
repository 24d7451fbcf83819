"""Takes a managed-collision table to other shards. `reshard`, `convert` and `load` all come here."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ckpt.core.boxes import Shape, boundaries
from ckpt.core.context import Context
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.core.tensors import ArrayTensor, LazyTensor
from ckpt.tables.table import BUCKETS, IDS, SEGMENTS, Table, TableCatalog
from ckpt.transforms.gather import Fill, Gathered, zeros
from ckpt.transforms.optimizer_state import check_movable
from ckpt.transforms.rerouting import Rerouting, check_shard
from ckpt.transforms.saved_ids import SavedIds

MAX_SHARDS = 1024  # TorchRec's limit, from the size of its segments tensor


@dataclass(frozen=True)
class Move:
    heights: Shape  # of the new shards; they may add up to another number of rows
    input_hash_size: int | None = None  # as the user or a live module gives it
    drop_overflow: bool = False
    shards: Collection[int] | None = None  # those that will be read, if not all
    buckets: int | None = None  # of a live HashZch module
    fill: Fill = zeros  # for the weight's rows that no id has


def move_ids(catalog: TableCatalog, table: Table, move: Move, context: Context) -> None:
    """Replaces the table's entries in the catalog, so that every id keeps its row, state and counters."""
    assert table.id_map
    check_movable(table)
    saved, edges = SavedIds(catalog, table, context), boundaries(move.heights)
    if table.id_map.is_hashed:
        _check_buckets(saved, move)
    elif edges != saved.edges:
        _reroute(catalog, saved, move)
    elif (size := _input_hash_size(table, move)) != table.record.input_hash_size:
        for shard in range(len(move.heights)) if move.shards is None else move.shards:
            check_shard(saved, shard, saved.read(IDS, saved.shards[shard]), None, size)
    context.reader.settle()
    _note_patchwork(catalog, table)


def _input_hash_size(table: Table, move: Move) -> int | None:
    recorded, given = table.record.input_hash_size, move.input_hash_size
    if None not in (recorded, given) and recorded != given:
        raise CheckpointError(
            f"Table {table.full_name!r} was saved with an input hash size of {recorded}, which contradicts {given}. "
            f"Use {recorded}."
        )
    return recorded if given is None else given


def _reroute(catalog: TableCatalog, saved: SavedIds, move: Move) -> None:
    table, count, edges = saved.table, len(move.heights), boundaries(move.heights)
    size, name = _input_hash_size(table, move), table.full_name
    _check_target(saved, move, size)
    rerouting = Rerouting(saved, edges, size, range(count) if move.shards is None else move.shards)
    if (overflow := rerouting.overflow()) and not move.drop_overflow:
        fit = count * (int(rerouting.counts.max()) + 1)
        raise CheckpointError(
            f"Table {name!r} overflows: {overflow}. A size of {fit} would fit: grow it with `ckpt convert --resize "
            f"{table.name}={fit}`, or give --drop-overflow (drop_overflow=True) to drop what it would evict first."
        )
    buffers, order = rerouting.build()
    assert table.id_map
    entries: dict[str, LazyTensor] = {table.id_map.keys[n]: ArrayTensor(values) for n, values in buffers.items()}
    for key in catalog.row_keys(table):
        entries[key] = Gathered(catalog.tensor(key), order, move.fill if key == table.key else zeros)
    if saved.has(SEGMENTS):
        entries[table.id_map.keys[SEGMENTS]] = ArrayTensor(np.array(edges + [-1] * (MAX_SHARDS - count), np.int64))
    catalog.entries.update(entries)
    _note_move(catalog, saved, count, sum(order.counts))
    if overflow:
        lost = int(rerouting.counts.sum()) - sum(order.counts)
        catalog.note("dropped", name, f"{lost:,} ids that its eviction policy would drop first: {overflow}")


def _check_target(saved: SavedIds, move: Move, input_hash_size: int | None) -> None:
    table, count = saved.table, len(move.heights)
    if count > MAX_SHARDS or 0 in move.heights:
        raise UsageError(
            f"TorchRec cannot run the {sum(move.heights):,} slots of table {table.full_name!r} on {count} shards: it "
            f"allows at most {MAX_SHARDS}, none of them empty. Use a smaller sharding group, or --resize."
        )
    if input_hash_size is None and count not in (1, len(saved.shards)):
        raise UsageError(
            f"Table {table.full_name!r} is a managed-collision table, and the checkpoint does not say how its ids are "
            f"routed. Give --input-hash-size {table.name}=N, where N is the input_hash_size of its "
            f"MCHManagedCollisionModule in the model's code; TorchRec's default is {2**63 - 1}."
        )


def _note_move(catalog: TableCatalog, saved: SavedIds, count: int, ids: int) -> None:
    table, before = saved.table, len(saved.shards)
    if before != count:
        message = (
            f"{ids:,} ids went from {before} shards to {count}, each with its vector; "
            "ids that it does not know may get another shard's fallback vector"
        )
        catalog.note("rerouted", table.full_name, message)
    if before == 1 < count and table.record.input_hash_size is None:
        catalog.note("unchecked", table.full_name, "one shard cannot confirm the input hash size")


def _check_buckets(saved: SavedIds, move: Move) -> None:
    """An id's bucket does not depend on the ranks, so whole buckets move as plain rows do."""
    table, count = saved.table, len(move.heights)
    stored = int(saved.read(BUCKETS).item()) if saved.has(BUCKETS) else None
    buckets, stays = stored or move.buckets, boundaries(move.heights) == saved.edges
    _input_hash_size(table, move)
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


def _note_patchwork(catalog: TableCatalog, table: Table) -> None:
    """2D replicas each admit their own ids, and stock DCP takes each tensor from whichever replica it likes."""
    shards = len(table.sharding.heights(table.topology))
    if table.inferred and 1 < shards < table.topology.world_size:
        message = "it seems to come from stock DCP in 2D, which may take ids and rows from different replicas"
        catalog.note("unchecked", table.full_name, message)
