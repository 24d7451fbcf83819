"""Builds a catalog's tables from the roles of its keys."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from msgspec import structs

from ckpt.core.boxes import Shape, cut_dims
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.topology import Topology
from ckpt.tables import sharding as types
from ckpt.tables.classify import classify, module_path, record_for
from ckpt.tables.dumps import find_dumps
from ckpt.tables.infer import as_stated, infer_shardings
from ckpt.tables.kinds.dynamic import Dynamic, dump_of
from ckpt.tables.kinds.key_value import KeyValue
from ckpt.tables.kinds.managed_collision import ManagedCollision, id_map_of
from ckpt.tables.kinds.pruned import Pruned
from ckpt.tables.roles import Form, IdMap, OptimizerState, Role, Scale, Unclaimed, Weight, tables_of
from ckpt.tables.table import Candidate, Plain, State, Table, TableCatalog, TableKind, TableRecord, Unknown

# The first that detects a table has it.
KINDS: tuple[type[TableKind], ...] = (Dynamic, KeyValue, Pruned, ManagedCollision)


@dataclass
class _Members:
    """The keys whose roles name one table."""

    kind: str = Plain.name
    states: list[State] = field(default_factory=list)
    buffers: dict[str, str] = field(default_factory=dict)
    scales: list[str] = field(default_factory=list)
    unclaimed: list[str] = field(default_factory=list)


def recognize(
    catalog: Catalog,
    topology: Topology,
    known: Mapping[str, Table] | None = None,
    *,
    roles: Mapping[str, Role] | None = None,
    roles_are_complete: bool = False,
    side_files: Collection[str] = (),
    stated: Callable[[Table], types.TableSharding | None] = lambda table: None,
) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog with its tables, and a note for each thing that had to be assumed.

    Args:
        catalog: The stored keys.
        topology: The ranks that wrote it, as far as they are known.
        known: The tables that a manifest or a live model describes. The sharding of all others is inferred.
        roles: The roles that a manifest records.
        roles_are_complete: Whether keys without a role belong to no table. Otherwise they are classified by their text.
        side_files: The other files in and beside the checkpoint's folder, where dynamic tables keep their vectors.
        stated: Returns what the trainer's own files say about the sharding of a table that is not `known`.
    """
    tensors = catalog.tensors()
    described = {}
    for key, table in (known or {}).items():
        if key in tensors and tensors[key].shape[:1] == (table.rows,):
            described[key] = table
    found: dict[str, Role] = {key: Weight(key) for key in described}
    for key, role in (roles or {}).items():
        # One part of a checkpoint may be opened without the part that has the table.
        if key in tensors and all(table in described for table in tables_of(role)):
            found[key] = role
    notes: list[Note] = []
    if not roles_are_complete:
        found, notes = classify(catalog, found)

    members = _members_by_table(found)
    undescribed = {key: tensors[key] for key in members if key not in described}
    inferred, seen = _infer_tables(catalog, undescribed, described.values(), topology.world_size)
    for key, table in inferred.items():
        sharding = stated(table)
        confirmed = as_stated(table, sharding, topology.world_size) if sharding else table
        if confirmed is None:
            notes.append(Note("skipped", table.full_name, "its chunks contradict the trainer's plan, and are believed"))
        inferred[key] = confirmed or table
    candidates = []
    for key in tensors:
        if key in members:
            table = _with_members(described.get(key) or inferred[key], members[key], catalog)
            candidates.append(Candidate(table, members[key].kind, members[key].buffers))
    tables = _with_kinds(candidates, catalog, side_files)
    notes += [unknown_blocks_note(table) for table in tables.values() if table.unknown_blocks]

    paired = set(map(dump_of, tables.values()))
    owned = {key for table in tables.values() for key in table.kind.keys(table)}
    result = TableCatalog(
        catalog.entries,
        catalog.paths,
        topology if known else seen,
        tables,
        sharded_dense=_cut_dimensions({key: tensor for key, tensor in tensors.items() if key not in owned}),
        stray_dumps=tuple(dump for dump in find_dumps(side_files) if dump not in paired),
    )
    return result, notes


def unknown_blocks_note(table: Table) -> Note:
    message = (
        f"its row-wise state is for {table.blocks.count} column blocks, whose widths the checkpoint does not record; "
        "--source-blocks states them"
    )
    return Note("unchecked", table.full_name, message)


def _members_by_table(roles: Mapping[str, Role]) -> dict[str, _Members]:
    members = {key: _Members(role.kind) for key, role in roles.items() if isinstance(role, Weight)}
    for key, role in roles.items():
        if isinstance(role, OptimizerState):
            members[role.table].states.append(State.at(key, role.name, role.fused, role.form))
        elif isinstance(role, IdMap):
            members[role.table].buffers[role.name] = key
        elif isinstance(role, Scale):
            members[role.table].scales.append(key)
        elif isinstance(role, Unclaimed):
            for table in role.tables:
                members[table].unclaimed.append(key)
    return members


def _infer_tables(
    catalog: Catalog, weights: Mapping[str, LazyTensor], others: Iterable[Table], world_size: int
) -> tuple[dict[str, Table], Topology]:
    shardings, topology = infer_shardings(weights, world_size)
    records = {key: record_for(key, str(catalog.paths[key][-1])) for key in weights}
    records = _distinct(records, [table.record for table in others])
    tables = {key: Table(key, record, shardings[key], topology, inferred=True) for key, record in records.items()}
    return tables, topology


def _distinct(records: Mapping[str, TableRecord], taken: Iterable[TableRecord] = ()) -> dict[str, TableRecord]:
    """A plan knows a table by its module and name. Where two share both, their modules get more of the key."""
    result = dict(records)
    others = list(taken)
    for own_segments in (3, 2):  # the container's name is kept only if that is all they differ in
        counts = Counter((record.module, record.name) for record in (*result.values(), *others))
        ambiguous = {module for (module, _), count in counts.items() if count > 1}
        for key, record in result.items():
            if record.module in ambiguous:
                result[key] = structs.replace(record, module=module_path(key, own_segments))
    return result


def with_distinct_names(tables: Mapping[str, Table]) -> dict[str, Table]:
    """Returns the tables, with longer module paths for those that a plan could not tell apart."""
    records = _distinct({key: table.record for key, table in tables.items()})
    result = dict(tables)
    for key, record in records.items():
        if record is not tables[key].record:
            result[key] = replace(tables[key], record=record)
    return result


def _with_members(table: Table, members: _Members, catalog: Catalog) -> Table:
    shapes = {state: catalog.tensor(state.key).shape for state in members.states}
    if table.inferred:
        # A plain optimizer is one of an unsharded model too, so its state says nothing about the kernel.
        table = _refined_by_state(table, {state: shape for state, shape in shapes.items() if not state.is_positional})
    states = []
    for state, shape in shapes.items():
        if state.form is Form.ROW_WISE and shape != (table.rows * table.blocks.count,):
            state = replace(state, form=Form.UNKNOWN)
        states.append(state)
    return replace(table, states=tuple(states), scales=tuple(members.scales), unclaimed=tuple(members.unclaimed))


def _refined_by_state(table: Table, shapes: Mapping[State, Shape]) -> Table:
    """Adds to an inferred table what its optimizer state shows, and the weight's chunks do not."""
    sharding = table.sharding
    is_whole = sharding.sharding_type == types.TABLE_WISE
    if shapes and not any(state.fused for state in shapes):
        if is_whole:
            return replace(table, sharding=types.TableSharding(types.DATA_PARALLEL, sharding.shape))
        return replace(table, sharding=structs.replace(sharding, compute_kernel=types.DENSE))
    counts = (shape[0] // table.rows for state, shape in shapes.items() if state.form is Form.ROW_WISE)
    count = next(counts, 1)
    if len(sharding.widths) > 1 or not 1 < count <= table.dim:
        return table
    # The weight was joined since it was trained, and the widths of its blocks were lost with the cuts.
    if is_whole:
        sharding = structs.replace(sharding, sharding_type=types.COLUMN_WISE)
    return replace(table, sharding=sharding, unknown_blocks=Unknown(count))


def _with_kinds(candidates: list[Candidate], catalog: Catalog, side_files: Collection[str]) -> dict[str, Table]:
    tables = {found.table.key: found.table for found in candidates}
    for kind in KINDS:
        detected = kind.detect(candidates, catalog, side_files)
        candidates = [found for found in candidates if found.table.key not in detected]
        for key, own in detected.items():
            table = replace(tables[key], kind=own)
            if id_map_of(table) and table.inferred and table.sharding.sharding_type != types.DATA_PARALLEL:
                # TorchRec shards managed-collision tables in one way only, whatever the chunks suggest.
                table = replace(table, sharding=structs.replace(table.sharding, sharding_type=types.ROW_WISE))
            tables[key] = table
    return tables


def _cut_dimensions(tensors: Mapping[str, LazyTensor]) -> dict[str, int]:
    """Returns the first dimension along which each of the sharded tensors is cut."""
    dimensions = {}
    for key, tensor in tensors.items():
        boxes = [shard.box for shard in tensor.shards]
        if len(boxes) > 1:
            dimensions[key] = min(cut_dims(boxes, tensor.shape), default=0)
    return dimensions
