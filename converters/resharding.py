"""`reshard`: a checkpoint for another topology or plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from ckpt.checkpoint.dump_folder import DUMP_FOLDER
from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.together import open_together
from ckpt.commit.job import JobOptions
from ckpt.core.notes import Note
from ckpt.core.text import Overrides, one_of, parse_size
from ckpt.core.topology import Topology
from ckpt.engine.pool import Progress
from ckpt.engine.ranks.launch import team_of
from ckpt.engine.ranks.team import Team
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.tables.plan import Plan, read_plan
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.adapt import moving
from ckpt.transforms.adapt.optimizer_keys import DENSE_OPTIMIZERS, Forms, unnamed_state_notes
from ckpt.transforms.recut import recut
from converters.dynamic_tables import move_dumps, with_dumps, with_placeholders
from converters.formats import OutputTarget
from converters.options import parse_routing, with_source_blocks
from converters.planning.fitting import DeviceMemory, lopsided_notes
from converters.planning.planner import choose_plan
from converters.result import Result
from converters.trainers import in_trainers_layout
from converters.writing import write


class _Planned(NamedTuple):
    """The source's catalog under the target's topology, its tables as they are to be, and what was assumed."""

    catalog: TableCatalog
    tables: Mapping[str, Table]
    notes: list[Note]
    bytes_per_rank: list[int]


def reshard(
    src: PathLike,
    dst: PathLike,
    topology: Topology,
    *,
    sharding: Overrides = (),
    plan: PathLike | None = None,
    device_memory: int | str | None = None,
    source_blocks: Overrides = (),
    dense_optimizer: str | None = None,
    input_hash_size: Overrides = (),
    drop_overflow: bool = False,
    link: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    engine: str = "threads",
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> Result:
    """Writes a checkpoint again, for another topology: as DCP, or as a step of the trainer that wrote it.

    Args:
        src: The checkpoint, in any format.
        topology: That of the job which is to load it.
        sharding: `[TABLE=]TYPE[:BLOCKS]`. It overrides `plan`. By default each table keeps its type and its column
            blocks.
        plan: A file from `ckpt plan` or `ckpt.save_plan`.
        device_memory: A rank's limit for weights and optimizer state, such as "60GiB". Tables that do not fit are cut
            by rows, unless `sharding` or `plan` names them.
        source_blocks: The column blocks that a table was trained with, where the checkpoint does not record them:
            `[TABLE=]WIDTHS` strings or a mapping, with widths such as "8+24" or a count of equal blocks.
        dense_optimizer: That of tables which become data-parallel, if no saved state shows it.
        input_hash_size: Of managed-collision tables, where it is not recorded: one number for all, `TABLE=N`
            strings, or a mapping.
        drop_overflow: Whether a managed-collision table may lose the ids that do not fit their new shard.
        link: Whether to link or clone the files of unchanged shards, without reading them. Only for a checkpoint of
            ours.
        overwrite: Whether a checkpoint at `dst` may be replaced.
        dry_run: Whether to only work out and check the job, and write nothing.
        resume: Whether to continue the same job where it was interrupted.
        engine: "threads", or "torchrun" to share the work among the ranks of a launcher.
        memory: The most memory to use for buffers, in bytes or as text such as "2GiB".
        workers: The number of threads.
        progress: Is called with the bytes done and the bytes in all.
        allow: Classes that a pickled value of the checkpoint may contain, besides the safe ones.
        storage_options: Passed on to fsspec, for `src` and `dst`.

    Returns:
        What was written, with a note for each step that was not exact or had to be assumed.

    Raises:
        CheckpointError: If the job is refused or fails. The message names the cause and the fix.
    """
    resources = Resources.of(memory, workers)
    options = JobOptions(overwrite, dry_run, resume, resources, progress, team_of(engine))
    folder = locate(dst, storage_options)
    source = locate(src, storage_options)
    team = Team() if link else options.team  # to choose the files to reuse, every worker looks at all chunks
    checkpoint = open_together(lambda: Checkpoint(source, allow, or_dumps=True), team).with_rank_copies()
    catalog, tables, notes, bytes_per_rank = _plan(
        checkpoint, topology, sharding, plan, device_memory, source_blocks, storage_options
    )
    checkpoint.require_all_copies(catalog.entries)
    routing = parse_routing(catalog, input_hash_size, drop_overflow)
    dynamic = {key: table for key, table in tables.items() if table.moves_by_key}
    others = {key: table for key, table in tables.items() if key not in dynamic}
    with resources.between(checkpoint.location).context() as context:
        moved, move_notes = moving.move_tables(catalog, others, routing, context, _dense_state(dense_optimizer))
    moved = with_placeholders(moved, dynamic)
    dumps, dump_notes = move_dumps(checkpoint, moved, options)
    target = (
        OutputTarget(folder, DUMP_FOLDER.name) if checkpoint.source.format == DUMP_FOLDER.name else OutputTarget(folder)
    )
    target, layout_notes = in_trainers_layout(target, checkpoint, moved)
    result = write(
        checkpoint,
        recut(moved),
        target,
        options,
        notes=[*notes, *move_notes, *dump_notes, *layout_notes],
        parts=checkpoint.source.arrangement,
        layout="sharded" if topology.sharding_group_size is None else "dtensor",
        origins=catalog.tables,
        settings=[topology, dense_optimizer, drop_overflow, [table.blocks for table in catalog.tables.values()]],
        rewritten=dumps,
        link=link,
    )
    return replace(with_dumps(result, moved, dumps), bytes_per_rank=bytes_per_rank)


def plan_for(
    src: PathLike,
    topology: Topology,
    *,
    sharding: Overrides = (),
    plan: PathLike | None = None,
    device_memory: int | str | None = None,
    source_blocks: Overrides = (),
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> tuple[Plan, list[Note]]:
    """Returns the plan that `reshard` would use with the same arguments, and notes on what it assumed.

    A table whose column blocks are unknown has a rank for each block, and no widths.
    """
    checkpoint = Checkpoint(locate(src, storage_options), allow)
    catalog, tables, notes, _ = _plan(
        checkpoint, topology, sharding, plan, device_memory, source_blocks, storage_options
    )
    shown = []
    for table in tables.values():
        if not table.has_known_blocks:
            table = replace(table, sharding=structs.replace(table.sharding, column_blocks=()))
        shown.append(table)
    return catalog.plan(shown), notes


def _plan(
    checkpoint: Checkpoint,
    topology: Topology,
    sharding: Overrides,
    plan_file: PathLike | None,
    device_memory: int | str | None,
    source_blocks: Overrides,
    storage_options: StorageOptions,
) -> _Planned:
    catalog, notes = with_source_blocks(checkpoint, checkpoint.catalog, source_blocks)
    moving.require_movable_rows(catalog)
    moving.refuse_stray_ids(catalog)
    moving.refuse_stray_state(catalog)
    notes += unnamed_state_notes(catalog, catalog.tables.values())
    for table in catalog.tables.values():
        if table.inferred and not table.moves_by_key:
            notes.append(Note("inferred", table.full_name, f"{table.sharding.sharding_type}, from its keys and chunks"))

    plan = read_plan(locate(plan_file, storage_options), topology) if plan_file else None
    if plan:
        target = _topology_from_plan(topology, plan)
    else:
        target = _with_node_size_of(catalog.topology, topology)
        if target != topology:
            notes.append(
                Note("inferred", "", f"a node size of {target.node_size}, as in the source; --node-size changes it")
            )
    limit = None if device_memory is None else parse_size(device_memory)
    side_files = checkpoint.files.side_files
    memory = DeviceMemory(catalog, target, sum(side_files.get(name, 0) for name in catalog.dump_files()))
    tables, plan_notes = choose_plan(catalog, target, sharding, plan, memory=memory, limit=limit)
    notes += plan_notes
    bytes_per_rank = memory.per_rank(tables)
    if limit is None:
        notes += lopsided_notes(bytes_per_rank)
    return _Planned(replace(catalog, topology=target), tables, notes, bytes_per_rank.tolist())


def _topology_from_plan(target: Topology, plan: Plan) -> Topology:
    """Returns the plan's 2D topology if the user gave only the world size, and the target otherwise."""
    planned = [module.topology(plan.world_size) for module in plan.modules.values()]
    is_all_2d = all(topology.group_size < topology.world_size for topology in planned)
    if planned and is_all_2d and target == Topology(plan.world_size):
        return planned[0]
    return target


def _with_node_size_of(source: Topology, target: Topology) -> Topology:
    """Returns the target with the source's node size, if the user gave none and it fits."""
    size = source.node_size
    if target.node_size is None and size and size < target.group_size and target.group_size % size == 0:
        return replace(target, node_size=size)
    return target


def _dense_state(optimizer: str | None) -> Forms | None:
    if not optimizer:
        return None
    return DENSE_OPTIMIZERS[one_of(optimizer, DENSE_OPTIMIZERS, "a known dense optimizer")]
