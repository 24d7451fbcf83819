"""Brings saved tables whose rows are found through ids to the shards that the live job has."""

from dataclasses import replace

from ckpt.core.boxes import Shape, boundaries
from ckpt.core.catalog import key_of
from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.engine.resources import Resources
from ckpt.state.tensors import LiveTensor
from ckpt.tables.classify import follows_ids
from ckpt.tables.keys import KeyIndex, unwrapped
from ckpt.tables.kinds.base import refuse
from ckpt.tables.table import Table, TableCatalog
from ckpt.training.live import LiveState
from ckpt.transforms.collisions import Move, move_ids
from ckpt.transforms.edits import TableEdit, apply_edits


def id_map_prefix(table: Table) -> str:
    """As `LiveState.routings` has it, or empty."""
    name, key = next(iter(table.id_map.buffers.items())) if table.id_map else ("", "")
    return unwrapped(key.removesuffix(name))


def follow_ids(
    catalog: TableCatalog, index: KeyIndex, live: LiveState, drop_overflow: bool, resources: Resources
) -> tuple[TableCatalog, list[Note], list[str]]:
    """Returns the catalog with ids and rows on the live job's shards, its notes, and what cannot be done."""
    problems = []
    edits = []
    moved = set()
    for table in catalog.tables.values():
        cut = _live_cut(table, index, live) if table.id_map and not table.refusal else None
        try:
            if cut:
                moved.update(catalog.keys_of(table))
                move = Move(cut[0], drop_overflow=drop_overflow, shards=cut[1])
                edits.append(_move(catalog, table, move, live, resources))
            elif table.refusal:
                edits.append(_stay(catalog, table, index, live))
        except CheckpointError as error:
            problems.append(str(error).rstrip("."))
    refused = {key for table in catalog.tables.values() if table.refusal for key in catalog.keys_of(table)}
    for key, target in live.tensors.items():
        saved = index.find(key)
        is_stray = saved not in moved and saved not in refused and follows_ids(key)
        if saved and is_stray and not _has_same_shards(catalog, saved, target):
            reason = "it belongs to a managed-collision or pruned table, whose ids and rows are not both here"
            problems.append(f"{key!r} cannot be moved to other shards: {reason}")
    catalog, notes = apply_edits(catalog, edits)
    return catalog, notes, problems


def _move(catalog: TableCatalog, table: Table, move: Move, live: LiveState, resources: Resources) -> TableEdit:
    if sum(move.heights) != table.rows:
        return TableEdit(table)  # the shape check reports it
    routing = live.routings.get(id_map_prefix(table))
    if routing:
        move = replace(move, input_hash_size=routing.input_hash_size, buckets=routing.buckets)
        table = table.with_record(decay_exponent=routing.decay_exponent)
    with resources.context() as context:
        return move_ids(catalog, table, move, context)


def _stay(catalog: TableCatalog, table: Table, index: KeyIndex, live: LiveState) -> TableEdit:
    """Lets a table that cannot be sliced freely be loaded under its saved shards, or where its kind allows."""
    weight = index.wanted_as(table.key)
    for key in (table.key, *table.kind.buffers.values(), *table.unclaimed):
        target = live.tensors.get(index.wanted_as(key) or "")
        if target is None or (target.shape == catalog.tensor(key).shape and _has_same_shards(catalog, key, target)):
            continue
        if weight in live.tables:
            table.move(live.tables[weight])
        else:
            refuse(table, table.refusal)
    missing = table.kind.missing_rows()
    if weight and missing:
        return TableEdit(table, notes=[Note("dropped", table.full_name, f"{missing}; load them with its own library")])
    return TableEdit(table)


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
