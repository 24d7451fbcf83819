"""Works out how tables were sharded, for checkpoints that do not say.

Column blocks are read off the chunks, so they are facts. The type and the ranks are guesses: stock DCP records only
which rank wrote a chunk. A wrong guess changes a table's default placement, never a value.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ckpt.core.boxes import Shape, Shard, even_split
from ckpt.core.tensors import LazyTensor
from ckpt.core.topology import Topology
from ckpt.tables import sharding as types
from ckpt.tables.sharding import TableSharding


def infer_shardings(weights: Mapping[str, LazyTensor], world_size: int) -> tuple[dict[str, TableSharding], Topology]:
    shardings = {key: _from_shards(weight.shape, weight.shards) for key, weight in weights.items()}
    by_rows = {key: s for key, s in shardings.items() if s.sharding_type == types.ROW_WISE}
    widest = max((len(s.ranks) for s in by_rows.values()), default=0)
    # In 2D, row-wise tables are narrower than the world too, but replicas take turns to write their shards.
    is_2d = widest < world_size and not all(_on_one_node(s.ranks) for s in by_rows.values() if len(s.ranks) == widest)
    nodes = {len(s.ranks) // len(s.widths) for s in shardings.values() if s.sharding_type == types.GRID_SHARD}
    for key, sharding in by_rows.items():
        count = len(sharding.ranks)
        if count < widest or (count < world_size and not is_2d):
            shardings[key] = replace(sharding, sharding_type=types.TABLE_ROW_WISE)
            nodes.add(count)
    node_size = nodes.pop() if len(nodes) == 1 and world_size % min(nodes) == 0 else None
    return shardings, Topology(world_size, node_size=node_size)


def _on_one_node(ranks: Shape) -> bool:
    return ranks[0] % len(ranks) == 0 and ranks == tuple(range(ranks[0], ranks[0] + len(ranks)))


def _from_shards(shape: Shape, shards: Sequence[Shard]) -> TableSharding:
    ordered = sorted((box.offsets[1], box.offsets[0], box.sizes, rank) for box, rank in shards if box.sizes[1])
    columns: dict[tuple[int, int], list[int]] = {}
    for column, _, (height, width), _ in ordered:
        columns.setdefault((column, width), []).append(height)
    widths, splits = tuple(width for _, width in columns), {tuple(heights) for heights in columns.values()}
    if sum(widths) != shape[1] or len(splits) != 1:  # not a grid, so not TorchRec's work
        return TableSharding(types.TABLE_WISE, shape, ranks=(0,))
    heights = splits.pop()
    kinds = (types.COLUMN_WISE, types.GRID_SHARD) if len(widths) > 1 else (types.TABLE_WISE, types.ROW_WISE)
    return TableSharding(
        kinds[len(heights) > 1],
        shape,
        column_blocks=widths if len(widths) > 1 else (),
        row_blocks=() if heights == even_split(shape[0], len(heights)) else heights,
        ranks=tuple(rank for *_, rank in ordered),
    )
