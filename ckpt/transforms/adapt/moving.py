"""Takes tables to other shardings, each as its kind says, with their optimizer state."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.tables.classify import follows_ids, is_fused_state
from ckpt.tables.sharding import DENSE
from ckpt.tables.table import Form, Method, Table, TableCatalog, refusal_error
from ckpt.transforms.adapt.optimizer_keys import planned_layout
from ckpt.transforms.adapt.to_layout import adapt
from ckpt.transforms.blocks import without_cuts
from ckpt.transforms.edits import TableEdit, apply_edits
from ckpt.transforms.gather import Fill, zeros
from ckpt.transforms.id_maps.collisions import IdMove, move_ids


@dataclass(frozen=True)
class IdRouting:
    """What the user says about moving managed-collision tables.

    Attributes:
        input_hash_sizes: By the key of a table's weight, where the checkpoint does not record it.
        drop_overflow: Whether ids that do not fit their new shard may be dropped.
    """

    input_hash_sizes: Mapping[str, int] = field(default_factory=dict)
    drop_overflow: bool = False

    def input_hash_size_of(self, table: Table) -> int | None:
        """Returns the size that the user gives for this table, or else the recorded one."""
        return self.input_hash_sizes.get(table.key, table.record.input_hash_size)


def move_tables(
    catalog: TableCatalog,
    targets: Mapping[str, Table],
    routing: IdRouting,
    context: Context,
    dense_optimizer: Mapping[str, Form] | None = None,
) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog with `targets` in place of its tables. `recut` then gives the tensors their new shards.

    Args:
        catalog: The tables as they are.
        targets: Some or all of the tables as they are to be, by the key of their weight.
        routing: How managed-collision tables move.
        context: For reading id maps.
        dense_optimizer: The state that the dense optimizer keeps, by name, if the catalog does not show it.
    """
    changed = {}
    for key, target in targets.items():
        table = catalog.tables[key]
        if table.move(target) is Method.BY_ID:
            changed[key] = target.with_record(input_hash_size=routing.input_hash_size_of(table))
        elif not _is_only_recut(table, target):
            changed[key] = target
    if not changed:
        return replace(catalog, tables={**catalog.tables, **targets}), []

    layout = planned_layout(catalog, changed, dense_optimizer)
    adapted = adapt(catalog, layout, context, drop_overflow=routing.drop_overflow)
    if adapted.errors:
        raise adapted.errors[0]
    tables = {**catalog.tables, **targets}
    for key in changed:
        table = adapted.catalog.tables[key]
        tables[key] = table if table.has_known_blocks else _as_stored(table, adapted.origins)
    return replace(adapted.catalog, tables=tables), adapted.notes


def _is_only_recut(table: Table, target: Table) -> bool:
    """Returns whether a table that moves by position keeps every tensor as it is, so that nothing is to be adapted."""
    if not table.has_known_blocks or table.sharding.widths != target.sharding.widths:
        return False
    if (table.sharding.kernel == DENSE) != (target.sharding.kernel == DENSE):
        return False
    return all(state.form is not Form.PER_SHARD for state in table.states)


def _as_stored(table: Table, copied: Collection[str]) -> Table:
    """Column blocks stay unknown for as long as row-wise state that was kept for them is copied along."""
    if any(state.form is Form.ROW_WISE and state.key in copied for state in table.states):
        return without_cuts(table)
    return replace(table, unknown_blocks=None)


def move_by_id(
    catalog: TableCatalog, table: Table, target: Table, routing: IdRouting, context: Context, fill: Fill = zeros
) -> TableEdit:
    """Returns the edit that takes a managed-collision table's ids to the target's shards, and records its routing."""
    size = routing.input_hash_size_of(table)
    edit = move_ids(catalog, table, IdMove(target.heights, size, routing.drop_overflow, fill=fill), context)
    return replace(edit, table=table.with_record(input_hash_size=size))


def record_input_hash_sizes(
    catalog: TableCatalog, routing: IdRouting, context: Context
) -> tuple[TableCatalog, list[Note]]:
    """Checks the given input hash sizes against the saved ids, and returns the catalog with them on record."""
    tables = [catalog.tables[key] for key in routing.input_hash_sizes]
    return apply_edits(catalog, [move_by_id(catalog, table, table, routing, context) for table in tables])


def require_rows(catalog: TableCatalog, *, with_side_files: bool) -> None:
    """Refuses tables whose vectors a copy of the catalog would leave behind.

    Args:
        catalog: What is to be copied.
        with_side_files: Whether the checkpoint's side files go along, and will mean what they meant.
    """
    for table in catalog.tables.values():
        if not (with_side_files and table.kind.has_rows_in_side_files):
            table.kind.require_rows(table)
    for dump in catalog.stray_dumps:
        if not (with_side_files and dump.is_inside):
            raise refusal_error(dump.table, dump.describe())


def require_movable_rows(catalog: TableCatalog) -> None:
    """Refuses tables whose vectors a reshard would leave behind: they are in no weight, and in no dump here."""
    for dump in catalog.dumps():
        if not dump.is_inside:
            raise CheckpointError(
                f"Table {dump.table!r} cannot be moved from here: {dump.describe()}. "
                "Give the step's folder, which holds both, or leave it out with `ckpt convert --exclude`."
            )
    for table in catalog.tables.values():
        if not table.moves_by_key:
            table.kind.require_rows(table)


def refuse_stray_ids(catalog: TableCatalog, *, sharded_only: bool = False) -> None:
    """Refuses an id map without its rows, and rows without their id map, since they can only move together."""
    owned = {key for table in catalog.tables.values() if table.kind.buffers for key in catalog.keys_of(table)}
    for key, tensor in catalog.tensors().items():
        if key in owned or not tensor.shape or not follows_ids(key):
            continue
        if len(tensor.shards) > 1 or not sharded_only:
            raise CheckpointError(
                f"{key!r} belongs to a managed-collision or pruned table, whose ids and rows are not both in the "
                "checkpoint, so it cannot be moved. Use a checkpoint with them all, or leave it out with "
                "`ckpt convert --exclude`."
            )


def refuse_stray_state(catalog: TableCatalog) -> None:
    """Refuses row-wise state that no table claims. Copying it would be right only if the table kept its blocks."""
    owned = catalog.table_keys()
    for key, tensor in catalog.tensors().items():
        if key not in owned and len(tensor.shape) == 1 and is_fused_state(key):
            raise CheckpointError(
                f"{key!r} is row-wise optimizer state, but its table is not in the checkpoint, so its column blocks "
                "are unknown. Give the folder that holds both the model and the optimizer."
            )
