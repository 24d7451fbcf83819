"""What `--set`, `--remap` and `--resize` have in common: what they ask of a table, and what they take along."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ckpt.core.arrays import is_float
from ckpt.core.boxes import Shape
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.tables.classify import follows_ids
from ckpt.tables.parameters import StateOwners, with_embeddings, with_owned_states
from ckpt.tables.table import Plain, Table, TableCatalog
from ckpt.transforms.edits import TableEdit, apply_edits
from ckpt.transforms.rows.sparse_state import RowMove, as_sparse, with_moved_rows
from ckpt.transforms.rows.ties import tie_again, with_found_ties, with_tied_tables


def ready_for_edits(catalog: TableCatalog, named: list[Table], context: Context) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog in which these are tables, torch's own embeddings too, with their ties and state."""
    if not named:
        return catalog, []
    catalog = with_embeddings(catalog, named)
    catalog, notes = with_found_ties(catalog, {table.key: table for table in named}, context)
    return with_owned_states(catalog, [table.key for table in with_tied_tables(catalog, named)]), notes


def apply_row_edits(
    catalog: TableCatalog, edits: Iterable[tuple[TableEdit, RowMove | None]], context: Context
) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog after these edits, which also reach sparse state and tied keys.

    Args:
        edits: Each with the way in which its rows move, or None if they move by id.

    Raises:
        UsageError: If state that may be an edited table's would stay on the old rows.
    """
    moves = list(edits)
    if not moves:
        return catalog, []
    owners = StateOwners(catalog)
    edited, notes = apply_edits(catalog, [edit for edit, _ in moves])
    entries = dict(edited.entries)
    for edit, move in moves:
        table = catalog.tables[edit.table.key]
        _refuse_other_shapes(catalog, table)
        for key, is_certain in _other_states(catalog, owners, table):
            entry = catalog.entries[key]
            sparse = as_sparse(entry, context)
            if sparse and move and is_certain and sparse.shape[:1] == (table.rows,):
                entries[key] = with_moved_rows(sparse, edit.table.rows, move, context)
            elif sparse:
                _refuse_if_by_row(table, key, sparse.shape, is_certain)
            elif isinstance(entry, LazyTensor):
                _refuse_if_by_row(table, key, entry.shape, is_certain)
    edited, tie_notes = tie_again(replace(edited, entries=entries), [edit.table.key for edit, _ in moves])
    return edited, [*notes, *tie_notes]


def _other_states(catalog: TableCatalog, owners: StateOwners, table: Table) -> Iterator[tuple[str, bool]]:
    """Yields the state that may be the table's and is not among its `states`, and whether it certainly is."""
    weights = {table.key, *catalog.parameters.tied_to(table.key)}
    taken = catalog.table_keys()
    candidates: Mapping[str, list[str]] = {**owners.parameters, **{key: [] for key in owners.unnamed}}
    for key, parameters in candidates.items():
        if key not in taken and (not parameters or not weights.isdisjoint(parameters)):
            for stored_key in catalog.with_copies(key):
                yield stored_key, bool(parameters) and weights.issuperset(parameters)


def _refuse_if_by_row(table: Table, key: str, shape: Shape, is_certain: bool) -> None:
    if is_certain and shape[:1] not in ((), (1,)):
        raise UsageError(
            f"The optimizer state {key!r} belongs to table {table.full_name!r}, and cannot follow its rows. "
            "Leave that optimizer out with --exclude."
        )
    if not is_certain and shape in (table.sharding.shape, (table.rows, 1), (table.rows,)):
        raise UsageError(
            f"The optimizer state {key!r} may belong to table {table.full_name!r}, and would stay on its old rows: "
            "the checkpoint does not say which parameter has that position. Leave that optimizer out with --exclude, "
            "or give `ckpt.save` the model and the optimizer themselves, not their state dicts."
        )


def _refuse_other_shapes(catalog: TableCatalog, table: Table) -> None:
    for key in catalog.row_keys(table):
        if len({catalog.tensor(stored_key).shape for stored_key in catalog.with_copies(key)}) > 1:
            raise UsageError(f"The ranks saved {key!r} in different shapes. Leave it out with --exclude.")


def require_float_rows(catalog: TableCatalog, table: Table, action: str, or_copies: bool = False) -> None:
    """Refuses a table unless its weight holds its vectors as floats, and all that goes with a row is understood.

    Args:
        action: What cannot be done otherwise, as in "be remapped".
        or_copies: Whether the ranks may have saved different values of it.
    """
    reason = table.refusal
    fix = "Do that with the library that trains it."
    if not reason and not is_float(catalog.tensor(table.key).dtype):
        reason = "it is quantized"
        fix = "Use the checkpoint that it was quantized from."
    if not reason and isinstance(table.kind, Plain) and follows_ids(table.key):
        reason = "it is a managed-collision or pruned table, and its id map is not here"
        fix = "Give or --include the id map too."
    has_copies = any(len(catalog.ranks[key].groups) > 1 for key in catalog.row_keys(table) if key in catalog.ranks)
    if not reason and has_copies and not or_copies:
        reason = "its ranks saved different values of it"
        fix = "Save it from ranks that agree."
    if reason:
        raise UsageError(f"Table {table.full_name!r} cannot {action}: {reason}. {fix}")
