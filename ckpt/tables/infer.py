"""Works out how tables were sharded, for checkpoints that do not say.

Column blocks are read off the chunks, so they are facts. The type and the ranks are guesses: stock DCP records only
which rank wrote a chunk. A wrong guess changes a table's default placement, never a value.
"""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from ckpt.core.boxes import Shape, even_split
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.topology import Topology
from ckpt.tables import sharding as types
from ckpt.tables.sharding import TableSharding
from ckpt.tables.table import Table


def infer_shardings(weights: Mapping[str, LazyTensor], world_size: int) -> tuple[dict[str, TableSharding], Topology]:
    """Returns the sharding of each weight, and the topology with the node size that they agree on, if any."""
    shardings = {key: _from_shards(weight) for key, weight in weights.items()}
    row_wise = {key: sharding for key, sharding in shardings.items() if sharding.sharding_type == types.ROW_WISE}
    most_shards = max((len(sharding.ranks) for sharding in row_wise.values()), default=0)
    widest = [sharding.ranks for sharding in row_wise.values() if len(sharding.ranks) == most_shards]
    # In 2D, row-wise tables are narrower than the world too, but replicas take turns to write their shards.
    is_2d = most_shards < world_size and not all(map(_is_one_node, widest))

    node_sizes = set()
    for key, sharding in shardings.items():
        count = len(sharding.ranks)
        if sharding.sharding_type == types.GRID_SHARD:
            node_sizes.add(count // len(sharding.widths))
        elif key in row_wise and (count < most_shards or (count < world_size and not is_2d)):
            shardings[key] = structs.replace(sharding, sharding_type=types.TABLE_ROW_WISE)
            node_sizes.add(count)
    if len(node_sizes) == 1 and world_size % min(node_sizes) == 0:
        return shardings, Topology(world_size, node_size=min(node_sizes))
    return shardings, Topology(world_size)


def as_stated(table: Table, stated: TableSharding, world_size: int) -> Table | None:
    """Returns an inferred table with the type, ranks and kernel that its trainer states. None if its chunks differ."""
    seen = table.sharding
    column_blocks = len(seen.widths)
    row_shards = len(table.heights)
    kind = stated.sharding_type
    if kind not in types.SHARDING_TYPES:
        return None
    if kind == types.DATA_PARALLEL:
        sharding = TableSharding(kind, seen.shape)
        return replace(table, sharding=sharding, inferred=False) if column_blocks * row_shards == 1 else None
    cuts_rows = kind in (types.ROW_WISE, types.TABLE_ROW_WISE, types.GRID_SHARD)
    if (column_blocks > 1 and kind not in types.CUTS_COLUMNS) or (row_shards > 1 and not cuts_rows):
        return None
    if len(stated.ranks) != column_blocks * row_shards or not 0 <= min(stated.ranks) <= max(stated.ranks) < world_size:
        return None
    sharding = structs.replace(seen, sharding_type=kind, ranks=stated.ranks, compute_kernel=stated.compute_kernel)
    return replace(table, sharding=sharding, inferred=False)


def confirmed_by_chunks(table: Table, weight: LazyTensor) -> Table:
    """Returns an inferred table from a manifest without roles, with only those column blocks that are facts.

    Such a manifest may hold equal blocks that were made up from the length of the row-wise state, also when the
    weight's chunks show the true ones. Unequal blocks were always read off some chunks.
    """
    recorded = table.sharding
    if len(set(recorded.widths)) > 1 or len(table.heights) > 1 or weight.shape != recorded.shape:
        return table
    stored = _from_shards(weight)
    if stored.widths == recorded.widths and len(stored.ranks) == len(stored.widths):
        return table
    return replace(table, sharding=stored)


def _is_one_node(ranks: Shape) -> bool:
    return ranks[0] % len(ranks) == 0 and ranks == tuple(range(ranks[0], ranks[0] + len(ranks)))


def _from_shards(weight: LazyTensor) -> TableSharding:
    shape = weight.shape
    ordered = sorted((box.offsets[1], box.offsets[0], box.sizes, rank) for box, rank in weight.shards if box.sizes[1])
    heights_by_block: dict[tuple[int, int], list[int]] = {}
    for column, _, (height, width), _ in ordered:
        heights_by_block.setdefault((column, width), []).append(height)
    widths = tuple(width for _, width in heights_by_block)
    row_splits = {tuple(heights) for heights in heights_by_block.values()}
    if sum(widths) != shape[1] or len(row_splits) != 1:  # not a grid, so not TorchRec's work
        return TableSharding(types.TABLE_WISE, shape, ranks=(0,))

    heights = row_splits.pop()
    if len(widths) > 1:
        sharding_type = types.GRID_SHARD if len(heights) > 1 else types.COLUMN_WISE
    else:
        sharding_type = types.ROW_WISE if len(heights) > 1 else types.TABLE_WISE
    return TableSharding(
        sharding_type,
        shape,
        column_blocks=widths if len(widths) > 1 else (),
        row_blocks=() if heights == even_split(shape[0], len(heights)) else heights,
        ranks=tuple(rank for _, _, _, rank in ordered),
    )
