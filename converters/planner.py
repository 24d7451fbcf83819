"""Chooses each table's sharding: as the user says, else as it was, on the ranks that hold the fewest bytes."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from ckpt.core.arrays import Array
from ckpt.core.boxes import Shape
from ckpt.core.errors import UsageError, suggestion
from ckpt.core.text import Overrides, format_shape, pairs
from ckpt.core.topology import Topology
from ckpt.tables import sharding as types
from ckpt.tables.plan import Plan
from ckpt.tables.sharding import TableSharding
from ckpt.tables.table import Table, TableCatalog


def choose_plan(catalog: TableCatalog, target: Topology, overrides: Overrides, plan: Plan | None) -> dict[str, Table]:
    """The tables as they are to be, with their old state. The catalog gets a note for each choice made for the user."""
    explicit = _from_plan(catalog, plan, target) if plan else {}
    groups = {table.record.module: table.topology for table in explicit.values()}  # also for the tables left out
    chosen = {key: replace(t, topology=groups.get(t.record.module, target)) for key, t in catalog.tables.items()}
    for pattern, text in pairs(overrides):
        for table in catalog.match(pattern) if catalog.tables or pattern != "*" else ():
            explicit[table.key] = replace(chosen[table.key], sharding=_parse(text, table))
    for key, old in catalog.tables.items():
        new = explicit.get(key) or replace(chosen[key], sharding=_kept(old, chosen[key].topology, catalog))
        chosen[key] = replace(new, sharding=_completed(new, old), inferred=False)
    return _placed(chosen, catalog)


def _parse(text: str, table: Table) -> TableSharding:
    name, _, blocks = text.partition(":")
    kind = types.sharding_type(name)
    if not blocks:
        return TableSharding(kind)
    try:
        numbers = tuple(map(int, blocks.split("+")))
    except ValueError:
        raise UsageError(f"In {text!r}, give the blocks as a count (2) or as widths (8+24).") from None
    if kind not in types.CUTS_COLUMNS:
        raise UsageError(f"{kind} has no column blocks. Write it without ':{blocks}'.")
    widths = numbers if len(numbers) > 1 else types.equal_blocks(table.name, table.dim, numbers[0])
    return TableSharding(kind, column_blocks=widths)


def _from_plan(catalog: TableCatalog, plan: Plan, target: Topology) -> dict[str, Table]:
    by_name: dict[str, list[Table]] = {}
    for table in catalog.tables.values():
        by_name.setdefault(table.name, []).append(table)
    tables, groups = {}, {module.topology(plan.world_size).group_size for module in plan.modules.values()}
    for path, module in plan.modules.items():
        topology = _module_topology(path, module.topology(plan.world_size), groups, target)
        for name, sharding in module.tables.items():
            named = by_name.get(name, [])
            found = [t for t in named if t.record.module == path]
            found = found or [t for t in named if f".{t.record.module}".endswith(f".{path}")]
            if not found:
                known = suggestion(f"{path}.{name}", (t.full_name for t in catalog.tables.values()))
                raise UsageError(f"The plan has a table {name!r} in module {path!r}; the checkpoint has not.{known}")
            tables.update({t.key: replace(t, sharding=sharding, topology=topology) for t in found})
    return tables


def _module_topology(path: str, own: Topology, groups: set[int], target: Topology) -> Topology:
    """`groups` has the group sizes of all the plan's modules."""
    if own.group_size == target.group_size:  # ranks count within the group, so the number of groups is free
        is_2d = target.sharding_group_size is not None and own.sharding_group_size is not None
        inter_host = target.inter_host or (is_2d and own.inter_host)
        return replace(target, node_size=target.node_size or own.node_size, inter_host=inter_host)
    if own.world_size == target.world_size and target.group_size in groups:
        return own
    raise UsageError(
        f"The plan places module {path!r} on {own}, but the target is {target}. Make a plan for the target."
    )


def _kept(table: Table, target: Topology, catalog: TableCatalog) -> TableSharding:
    kind, nodes = table.sharding.sharding_type, target.group_size // target.ranks_per_node
    if kind == types.GRID_SHARD and (len(table.sharding.widths) > nodes or len(set(table.sharding.widths)) > 1):
        message = "a grid needs a node for each column block, so it becomes column_wise with the same blocks"
        catalog.note("changed", table.full_name, message)
        kind = types.COLUMN_WISE
    if table.id_map:  # uneven buckets must stay as they are
        heights = table.sharding.row_blocks
        return TableSharding(types.ROW_WISE, row_blocks=heights if len(heights) == target.group_size else ())
    return TableSharding(kind, column_blocks=table.sharding.widths if kind in types.CUTS_COLUMNS else ())


def _completed(new: Table, old: Table) -> TableSharding:
    """Fills in all but the ranks, and refuses what TorchRec could not run."""
    wish, kind, shape = new.sharding, types.sharding_type(new.sharding.sharding_type), old.sharding.shape
    if wish.shape not in ((), shape):
        sizes = f"{format_shape(wish.shape)} in the plan and {format_shape(shape)} in the checkpoint"
        raise UsageError(f"Table {old.name!r} is {sizes}. `ckpt convert --resize` changes the rows.")
    if old.id_map and kind != types.ROW_WISE:
        raise UsageError(
            f"Table {old.name!r} is a managed-collision table, which TorchRec shards only by rows. "
            f"Add --sharding {old.name}=row_wise."
        )
    widths = wish.column_blocks
    if not widths and kind in types.CUTS_COLUMNS:
        count = len(wish.ranks) // (new.topology.ranks_per_node if kind == types.GRID_SHARD else 1)
        default = old.sharding.column_blocks or types.default_blocks(old.dim)
        widths = default if count in (0, len(default)) else types.equal_blocks(old.name, old.dim, count)
    if widths and widths != old.sharding.widths:
        types.check_blocks(old.name, old.dim, widths)
    stays = (kind == types.DATA_PARALLEL) == (old.sharding.sharding_type == types.DATA_PARALLEL)
    sharding = TableSharding(
        kind,
        shape,
        widths if len(widths) > 1 else (),
        wish.row_blocks,
        () if kind == types.DATA_PARALLEL else wish.ranks,
        "" if kind == types.DATA_PARALLEL else wish.compute_kernel or old.sharding.compute_kernel * stays,
        wish.kernel_options or (old.sharding.kernel_options if stays else {}),
    )
    types.check_ranks(old.name, sharding, new.topology)
    return sharding


def _placed(tables: dict[str, Table], catalog: TableCatalog) -> dict[str, Table]:
    """Largest shards first, each on the emptiest ranks. Tables whose place is given count before all others."""
    sizes = {key: catalog.bytes_of(table) for key, table in tables.items()}
    free = {key for key, table in tables.items() if _needs_ranks(table.sharding)}
    loads: dict[int, Array] = {}
    for key in sorted(tables, key=lambda key: (key in free, -sizes[key] / len(tables[key].sharding.widths))):
        table, topology = tables[key], tables[key].topology
        load = loads.setdefault(topology.group_size, np.zeros(topology.group_size))
        if key in free:
            ranks = _emptiest(table.sharding, load, topology.ranks_per_node)
            table = tables[key] = replace(table, sharding=structs.replace(table.sharding, ranks=ranks))
        load += table.sharding.share_by_rank(topology) * sizes[key]
    return tables


def _needs_ranks(sharding: TableSharding) -> bool:
    return not sharding.ranks and sharding.sharding_type not in (types.DATA_PARALLEL, types.ROW_WISE)


def _emptiest(sharding: TableSharding, load: Array, node_size: int) -> Shape:
    kind, count = sharding.sharding_type, len(sharding.widths)
    if kind in (types.TABLE_WISE, types.COLUMN_WISE):
        return _least(load, count)
    by_node = load.reshape(-1, node_size)
    if kind == types.TABLE_COLUMN_WISE:
        (node,) = _least(by_node.sum(axis=1), 1)
        return tuple(node * node_size + rank for rank in _least(by_node[node], count))
    return tuple(node * node_size + rank for node in _least(by_node.sum(axis=1), count) for rank in range(node_size))


def _least(load: Array, count: int) -> Shape:
    """The emptiest places, in order; round again if there are fewer places than shards."""
    if count == 1:
        return (int(load.argmin()),)
    order = np.argsort(load, kind="stable")[:count]
    return tuple(np.resize(np.sort(order) if count <= len(load) else order, count).tolist())
