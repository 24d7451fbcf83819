"""Brings saved tables whose rows are found through ids to the shards that the live job has."""

from dataclasses import replace

from msgspec import structs

from ckpt.core.boxes import Shape, boundaries
from ckpt.core.catalog import key_of
from ckpt.core.errors import CheckpointError
from ckpt.engine.resources import Resources
from ckpt.state.tensors import LiveTensor
from ckpt.tables.id_maps import follows_ids
from ckpt.tables.keys import KeyIndex, unwrapped
from ckpt.tables.table import Table, TableCatalog
from ckpt.training.live import LiveState
from ckpt.transforms.collisions import Move, move_ids


def id_map_prefix(table: Table) -> str:
    """As `LiveState.routings` has it, or empty."""
    name, key = next(iter(table.id_map.keys.items())) if table.id_map else ("", "")
    return unwrapped(key.removesuffix(name))


def follow_ids(
    catalog: TableCatalog, index: KeyIndex, live: LiveState, drop_overflow: bool, resources: Resources
) -> list[str]:
    """Changes the catalog's entries, and returns what cannot be done."""
    problems, moved = [], set[str]()
    for table in catalog.tables.values():
        if table.id_map and not table.obstacle and (cut := _live_cut(table, index, live)):
            moved.update(catalog.keys_of(table))
            try:
                _move(catalog, table, Move(cut[0], drop_overflow=drop_overflow, shards=cut[1]), live, resources)
            except CheckpointError as error:
                problems.append(str(error).rstrip("."))
    obstacles = {key: table.obstacle for key, table in catalog.tables.items() if table.obstacle}
    for key, target in live.tensors.items():
        saved = index.find(key)
        is_pinned = saved in obstacles or (saved not in moved and follows_ids(key))
        if saved and is_pinned and not _has_same_shards(catalog, saved, target):
            reason = obstacles.get(
                saved, "it belongs to a managed-collision table, whose ids and rows are not both here"
            )
            problems.append(f"{key!r} cannot be moved to other shards: {reason}")
    return problems


def _move(catalog: TableCatalog, table: Table, move: Move, live: LiveState, resources: Resources) -> None:
    if sum(move.heights) != table.rows:
        return  # the shape check reports it
    if routing := live.routings.get(id_map_prefix(table)):
        move = replace(move, input_hash_size=routing.input_hash_size, buckets=routing.buckets)
        table = replace(table, record=structs.replace(table.record, decay_exponent=routing.decay_exponent))
    with resources.context() as context:
        move_ids(catalog, table, move, context)


def _live_cut(table: Table, index: KeyIndex, live: LiveState) -> tuple[Shape, list[int]] | None:
    """The heights of all live shards, and which of them this rank has. The optimizer may be loaded by itself."""
    if (key := index.wanted_as(table.key)) in live.tables:
        heights = live.tables[key].sharding.heights(live.tables[key].topology)
        return heights, _own(heights, [box.rows.start for box in live.tensors[key].boxes])
    if key in live.tensors:
        return live.tensors[key].shape[:1], [0]
    owners = {unwrapped(state.owner) for state in table.states}
    for parameter in (parameter for optimizer in live.optimizers.values() for parameter in optimizer.parameters):
        if unwrapped(key_of(parameter.path)) in owners:
            if not parameter.is_fused:
                return tuple(parameter.weight.shape[:1]), [0]
            shards = sorted(parameter.weight.metadata().shards_metadata, key=lambda shard: shard.shard_offsets)
            heights = tuple(shard.shard_sizes[0] for shard in shards)
            return heights, _own(heights, [s.metadata.shard_offsets[0] for s in parameter.weight.local_shards()])
    return None


def _own(heights: Shape, starts: list[int]) -> list[int]:
    return [shard for shard, start in enumerate(boundaries(heights)[:-1]) if start in starts]


def _has_same_shards(catalog: TableCatalog, key: str, target: LiveTensor) -> bool:
    source = catalog.entries[key]
    if getattr(source, "shape", None) != target.shape:
        return True  # the shape check reports it
    return {box for box in target.boxes if box.numel} <= {shard.box for shard in catalog.tensor(key).shards}
