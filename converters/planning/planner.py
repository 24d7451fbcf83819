"""Chooses each table's sharding: as the user says, else as it was, on the ranks that hold the fewest bytes."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from ckpt.core.arrays import Array
from ckpt.core.boxes import Shape
from ckpt.core.errors import UsageError, some, suggestion
from ckpt.core.notes import Note
from ckpt.core.text import Overrides, format_shape, pairs
from ckpt.core.topology import Topology
from ckpt.tables import sharding as types
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.plan import Plan
from ckpt.tables.sharding import TableSharding
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.blocks import require_same_count
from converters.options import parse_blocks
from converters.planning.fitting import DeviceMemory


def choose_plan(
    catalog: TableCatalog,
    target: Topology,
    overrides: Overrides = (),
    plan: Plan | None = None,
    *,
    memory: DeviceMemory | None = None,
    limit: int | None = None,
) -> tuple[dict[str, Table], list[Note]]:
    """Returns the tables as they are to be, still with their old state, and a note for each choice made for the user.

    With a `limit`, the tables that the user has not placed are cut until `memory` counts no more on any rank.

    Raises:
        CheckpointError: If a table cannot go where it is asked to, or to the target at all.
    """
    requested = _from_plan(catalog, plan, target) if plan else {}
    # A module's sharding group also holds for those of its tables that the plan leaves out.
    groups = {table.record.module: table.topology for table in requested.values()}
    for pattern, text in pairs(overrides):
        tables = catalog.find(pattern) if pattern == "*" else catalog.match(pattern)
        for table in tables:
            if table.moves_by_key and pattern == "*":
                continue
            topology = groups.get(table.record.module, target)
            requested[table.key] = replace(table, sharding=_parse(text, table), topology=topology)

    chosen = {}
    notes = []
    for key, old in catalog.tables.items():
        new = requested.get(key)
        if old.moves_by_key:
            chosen[key] = _placeholder(old, new, new.topology if new else groups.get(old.record.module, target))
            continue
        if new is None:
            topology = groups.get(old.record.module, target)
            new = replace(old, sharding=_as_before(old, topology), topology=topology)
            if old.sharding.sharding_type == types.GRID_SHARD and new.sharding.sharding_type == types.COLUMN_WISE:
                message = "a grid needs a node for each column block, so it becomes column_wise with the same blocks"
                notes.append(Note("changed", old.full_name, message))
        chosen[key] = replace(new, sharding=_completed(new, old), inferred=False)

    if memory and limit is not None:
        placed, cut_notes = memory.fit(chosen, limit, requested, lambda tables: _placed(tables, catalog))
        notes += cut_notes
    else:
        placed = _placed(chosen, catalog)
    for key, new in placed.items():
        old = catalog.tables[key]
        if not old.moves_by_key:
            old.move(new)
        if new.sharding.kernel != types.DENSE:  # a dense optimizer may have no use for the state
            require_same_count(old, len(new.sharding.widths))
    return placed, notes


def _placeholder(old: Table, requested: Table | None, topology: Topology) -> Table:
    """Returns a dynamic table's placeholder, which has one row for each rank."""
    if requested and types.sharding_type(requested.sharding.sharding_type) != types.ROW_WISE:
        raise UsageError(
            f"Table {old.name!r} is a dynamic table, which dynamicemb shards only by rows. "
            f"Add --sharding {old.name}=row_wise."
        )
    sharding = TableSharding(types.ROW_WISE, (topology.group_size, 1), compute_kernel=types.CUSTOMIZED_KERNEL)
    return replace(old, sharding=sharding, topology=topology, inferred=False)


def _parse(text: str, table: Table) -> TableSharding:
    """Returns the sharding that `TYPE[:BLOCKS]` asks for."""
    name, _, blocks = text.partition(":")
    sharding_type = types.sharding_type(name)
    if not blocks:
        return TableSharding(sharding_type)
    if sharding_type not in types.CUTS_COLUMNS:
        raise UsageError(f"{sharding_type} has no column blocks. Write it without ':{blocks}'.")
    if not table.has_known_blocks and blocks == str(table.blocks.count):
        return TableSharding(sharding_type)
    return TableSharding(sharding_type, column_blocks=parse_blocks(blocks, table))


def _from_plan(catalog: TableCatalog, plan: Plan, target: Topology) -> dict[str, Table]:
    by_name: dict[str, list[Table]] = {}
    for table in catalog.tables.values():
        by_name.setdefault(table.name, []).append(table)
    group_sizes = {module.topology(plan.world_size).group_size for module in plan.modules.values()}
    tables = {}
    for path, module in plan.modules.items():
        topology = _module_topology(path, module.topology(plan.world_size), group_sizes, target)
        for name, sharding in module.tables.items():
            named = by_name.get(name, [])
            found = [table for table in named if table.record.module == path]
            if not found:
                found = [table for table in named if f".{table.record.module}".endswith(f".{path}")]
            if not found:
                known = _plan_suggestion(catalog, path, name)
                raise UsageError(f"The plan has a table {name!r} in module {path!r}; the checkpoint has not.{known}")
            for table in found:
                tables[table.key] = replace(table, sharding=sharding, topology=topology)
    return tables


def _plan_suggestion(catalog: TableCatalog, path: str, name: str) -> str:
    """Suggests a module or a table's own name, since a plan has no place for a full name such as `ebc.user`."""
    tables = catalog.tables.values()
    modules = [table.record.module for table in tables if table.name == name]
    if modules:
        return f" It has that table in module {some(map(repr, modules))}."
    return suggestion(name, (table.name for table in tables))


def _module_topology(path: str, planned: Topology, group_sizes: set[int], target: Topology) -> Topology:
    """Returns where a module of the plan runs in the target. `group_sizes` are those of all the plan's modules."""
    if planned.group_size == target.group_size:  # ranks count within the group, so the number of groups is free
        is_2d = target.sharding_group_size is not None and planned.sharding_group_size is not None
        inter_host = target.inter_host or (is_2d and planned.inter_host)
        return replace(target, node_size=target.node_size or planned.node_size, inter_host=inter_host)
    if planned.world_size == target.world_size and target.group_size in group_sizes:
        return planned
    raise UsageError(
        f"The plan places module {path!r} on {planned}, but the target is {target}. Make a plan for the target."
    )


def _as_before(table: Table, target: Topology) -> TableSharding:
    """Returns the type and the blocks that keep the table's values as they are."""
    sharding = table.sharding
    if id_map_of(table):  # uneven buckets must stay as they are
        keeps_heights = len(sharding.row_blocks) == target.group_size
        return TableSharding(types.ROW_WISE, row_blocks=sharding.row_blocks if keeps_heights else ())
    if not table.has_known_blocks:
        return TableSharding(types.COLUMN_WISE)
    if sharding.sharding_type not in types.CUTS_COLUMNS:
        return TableSharding(sharding.sharding_type)
    nodes = target.group_size // target.ranks_per_node
    fits_a_grid = len(sharding.widths) <= nodes and len(set(sharding.widths)) == 1
    if sharding.sharding_type == types.GRID_SHARD and not fits_a_grid:
        return TableSharding(types.COLUMN_WISE, column_blocks=sharding.widths)
    return TableSharding(sharding.sharding_type, column_blocks=sharding.widths)


def _completed(new: Table, old: Table) -> TableSharding:
    """Fills in all but the ranks, and refuses what TorchRec could not run."""
    asked = new.sharding
    sharding_type = types.sharding_type(asked.sharding_type)
    shape = old.sharding.shape
    if old.refusal and not old.kind.buffers:
        old.move(old)  # its reason says more than what the checks below would make of a placeholder
    if asked.shape not in ((), shape):
        sizes = f"{format_shape(asked.shape)} in the plan and {format_shape(shape)} in the checkpoint"
        raise UsageError(f"Table {old.name!r} is {sizes}. `ckpt convert --resize` changes the rows.")
    if id_map_of(old) and sharding_type != types.ROW_WISE:
        raise UsageError(
            f"Table {old.name!r} is a managed-collision table, which TorchRec shards only by rows. "
            f"Add --sharding {old.name}=row_wise."
        )

    widths = _widths(new, old, sharding_type)
    is_data_parallel = sharding_type == types.DATA_PARALLEL
    kernel = asked.compute_kernel
    kernel_options = asked.kernel_options
    if is_data_parallel == (old.sharding.sharding_type == types.DATA_PARALLEL):
        kernel = kernel or old.sharding.compute_kernel
        kernel_options = kernel_options or old.sharding.kernel_options
    sharding = TableSharding(
        sharding_type,
        shape,
        column_blocks=widths if len(widths) > 1 else (),
        row_blocks=asked.row_blocks,
        ranks=() if is_data_parallel else asked.ranks,
        compute_kernel="" if is_data_parallel else kernel,
        kernel_options=kernel_options,
    )
    types.check_ranks(old.name, sharding, new.topology)
    return sharding


def _widths(new: Table, old: Table, sharding_type: str) -> Shape:
    """Returns the column blocks that were asked for, else the old ones, else TorchRec's default."""
    widths = new.sharding.column_blocks
    if not widths and sharding_type in types.CUTS_COLUMNS:
        row_shards = new.topology.ranks_per_node if sharding_type == types.GRID_SHARD else 1
        count = len(new.sharding.ranks) // row_shards
        if not old.has_known_blocks and count in (0, old.blocks.count):
            # These only make the table count its blocks when it is placed. They are neither stored nor shown.
            width, rest = divmod(old.dim, old.blocks.count)
            return (width + rest,) + (width,) * (old.blocks.count - 1)
        widths = old.sharding.column_blocks or types.default_blocks(old.dim)
        if count not in (0, len(widths)):
            widths = types.equal_blocks(old.name, old.dim, count)
    if widths and widths != old.sharding.widths:
        types.check_blocks(old.name, old.dim, widths)
    return widths


def _placed(tables: dict[str, Table], catalog: TableCatalog) -> dict[str, Table]:
    """Puts the largest shards first, each on the emptiest ranks. Tables whose place is given count first."""
    sizes = {key: catalog.bytes_of(table) for key, table in tables.items()}

    def priority(key: str) -> tuple[bool, float]:
        sharding = tables[key].sharding
        return _needs_ranks(sharding), -sizes[key] / len(sharding.widths)

    placed = dict(tables)
    loads: dict[int, Array] = {}  # by the size of the sharding group
    for key in sorted(tables, key=priority):
        table = tables[key]
        topology = table.topology
        load = loads.setdefault(topology.group_size, np.zeros(topology.group_size))
        if _needs_ranks(table.sharding):
            ranks = _emptiest_ranks(table.sharding, load, topology.ranks_per_node)
            placed[key] = replace(table, sharding=structs.replace(table.sharding, ranks=ranks))
        load += placed[key].sharding.share_by_rank(topology) * sizes[key]
    return placed


def _needs_ranks(sharding: TableSharding) -> bool:
    return not sharding.ranks and sharding.sharding_type not in (types.DATA_PARALLEL, types.ROW_WISE)


def _emptiest_ranks(sharding: TableSharding, load: Array, node_size: int) -> Shape:
    count = len(sharding.widths)
    if sharding.sharding_type in (types.TABLE_WISE, types.COLUMN_WISE):
        return _emptiest(load, count)
    by_node = load.reshape(-1, node_size)
    if sharding.sharding_type == types.TABLE_COLUMN_WISE:
        (node,) = _emptiest(by_node.sum(axis=1), 1)
        return tuple(node * node_size + rank for rank in _emptiest(by_node[node], count))
    nodes = _emptiest(by_node.sum(axis=1), count)
    return tuple(node * node_size + rank for node in nodes for rank in range(node_size))


def _emptiest(load: Array, count: int) -> Shape:
    """Returns the emptiest places, in order. If there are fewer places than shards, it goes round them again."""
    if count == 1:
        return (int(load.argmin()),)
    places = np.argsort(load, kind="stable")[:count]
    if count <= len(load):
        places = np.sort(places)
    return tuple(np.resize(places, count).tolist())
