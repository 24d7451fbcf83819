"""What `--set` and `--remap` ask of a table before they change its rows."""

from ckpt.core.arrays import is_float
from ckpt.core.errors import UsageError
from ckpt.tables.classify import follows_ids
from ckpt.tables.table import Plain, Table, TableCatalog


def require_float_rows(catalog: TableCatalog, table: Table, action: str) -> None:
    """Refuses a table unless its weight holds its vectors as floats, and all that goes with a row is understood.

    Args:
        action: What cannot be done otherwise, as in "be remapped".
    """
    reason = table.refusal
    fix = "Do that with the library that trains it."
    if not reason and not is_float(catalog.tensor(table.key).dtype):
        reason = "it is quantized"
        fix = "Use the checkpoint that it was quantized from."
    if not reason and isinstance(table.kind, Plain) and follows_ids(table.key):
        reason = "it is a managed-collision or pruned table, and its id map is not here"
        fix = "Give or --include the id map too."
    if not reason and any(
        len(catalog.ranks[key].groups) > 1 for key in catalog.row_keys(table) if key in catalog.ranks
    ):
        reason = "its ranks saved different values of it"
        fix = "Save it from ranks that agree."
    if reason:
        raise UsageError(f"Table {table.full_name!r} cannot {action}: {reason}. {fix}")
