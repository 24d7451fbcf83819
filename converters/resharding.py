"""`reshard`: a checkpoint for another topology or plan."""

import re
from dataclasses import replace

from ckpt.commit.job import JobOptions
from ckpt.core.errors import CheckpointError
from ckpt.core.text import Overrides, one_of
from ckpt.core.topology import Topology
from ckpt.engine.launch import team_of
from ckpt.engine.pool import Progress
from ckpt.engine.resources import Resources
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.tables.owners import FUSED_STATE
from ckpt.tables.plan import Plan, read_plan
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.optimizer_state import check_movable
from ckpt.transforms.recut import recut
from converters.formats import Target
from converters.id_maps import IdMover, refuse_strays
from converters.optimizers import note_unnamed_state, with_moved_state
from converters.planner import choose_plan
from converters.result import Result
from converters.writing import write

LAYOUTS = ("sharded", "dtensor")
_DYNAMIC_TABLE = re.compile(r"([^/]+)_emb_keys\.rank_\d+\.world_size_\d+$")


def reshard(
    src: PathLike,
    dst: PathLike,
    topology: Topology,
    *,
    sharding: Overrides = (),
    plan: PathLike | None = None,
    layout: str | None = None,
    dense_optimizer: str | None = None,
    input_hash_size: Overrides = (),
    drop_overflow: bool = False,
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
    """Writes SRC again as a DCP checkpoint for `topology`.

    `sharding` holds `[TABLE=]TYPE[:BLOCKS]` strings, or maps TABLE to `TYPE[:BLOCKS]`; it overrides the file `plan`.
    `input_hash_size` is one number for all managed-collision tables, `TABLE=N` strings, or a mapping.
    `progress` is called with the bytes done and the bytes in all.
    """
    options = JobOptions(overwrite, dry_run, resume, Resources.of(memory, workers), progress, team_of(engine))
    layout, folder = _layout(layout, topology), locate(dst, storage_options)
    checkpoint = Checkpoint(locate(src, storage_options), allow)
    _refuse_dynamic_tables(checkpoint)
    catalog, tables = planned(checkpoint, topology, sharding, plan, storage_options)
    catalog.notes += checkpoint.divergence(catalog.entries)
    mover = IdMover(catalog, input_hash_size, drop_overflow, options.resources.between(checkpoint.location))
    tables = mover.move_all(catalog, tables)
    catalog = recut(with_moved_state(catalog, tables, dense_optimizer))
    return write(
        checkpoint,
        catalog,
        Target(folder),
        options,
        notes=catalog.notes,
        parts=checkpoint.source.parts,
        layout=layout,
        origins=checkpoint.catalog.tables,
        settings=[topology, dense_optimizer, drop_overflow],
    )


def planned(
    checkpoint: Checkpoint,
    topology: Topology,
    sharding: Overrides,
    plan_file: PathLike | None,
    storage_options: StorageOptions,
) -> tuple[TableCatalog, dict[str, Table]]:
    """The catalog with notes on what was assumed, and its tables as they are to be."""
    catalog = checkpoint.catalog.copy()
    for table in catalog.tables.values():
        check_movable(table)
    refuse_strays(catalog)
    _check_strays(catalog)
    note_inferences(catalog)
    plan = read_plan(locate(plan_file, storage_options)) if plan_file else None
    catalog.topology = _filled_in(topology, catalog, plan)
    return catalog, choose_plan(catalog, catalog.topology, sharding, plan)


def _filled_in(target: Topology, catalog: TableCatalog, plan: Plan | None) -> Topology:
    """What the user has left open comes from the plan file, or else from the source."""
    if plan:
        planned = [module.topology(plan.world_size) for module in plan.modules.values()]
        if planned and target == Topology(plan.world_size) and not any(t.group_size == t.world_size for t in planned):
            return planned[0]
        return target
    node = catalog.topology.node_size
    if target.node_size is None and node and node < target.group_size and target.group_size % node == 0:
        catalog.note("inferred", "", f"nodes of {node} ranks, as in the source; --node-size changes it")
        return replace(target, node_size=node)
    return target


def _layout(layout: str | None, topology: Topology) -> str:
    """Both layouts store the same bytes. The manifest records which the job is meant to use."""
    return one_of(layout or LAYOUTS[topology.sharding_group_size is not None], LAYOUTS, "a layout")


def _check_strays(catalog: TableCatalog) -> None:
    """State that no table claims is copied, which is only right if it does not depend on the table's blocks."""
    owned = {state.key for table in catalog.tables.values() for state in table.states}
    for key, tensor in catalog.tensors().items():
        if key not in owned and FUSED_STATE.match(key) and len(tensor.shape) == 1:
            raise CheckpointError(
                f"{key!r} is row-wise optimizer state, but its table is not in the checkpoint, so its column blocks "
                "are unknown. Give the folder that holds both the model and the optimizer."
            )
    note_unnamed_state(catalog, catalog.tables.values())


def _refuse_dynamic_tables(checkpoint: Checkpoint) -> None:
    for match in filter(None, map(_DYNAMIC_TABLE.search, checkpoint.files.side_files)):
        raise CheckpointError(
            f"Table {match[1]!r} is a dynamic table, kept in one file of ids for each rank ({match[0]}). "
            "It cannot be moved by slicing; use its own library to load it on other ranks."
        )


def note_inferences(catalog: TableCatalog) -> None:
    for table in catalog.tables.values():
        if table.inferred:
            catalog.note("inferred", table.full_name, f"{table.sharding.sharding_type}, from its keys and chunks")
