"""Finds the row of each id that a file lists."""

from collections.abc import Iterable

import numpy as np

from ckpt.core.arrays import ID, Array
from ckpt.core.errors import UsageError
from ckpt.core.reading.context import Context
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.id_maps.raw_ids import used_rows
from ckpt.transforms.id_maps.saved_ids import SavedIds


class RowFinder:
    """An id is the number of its row, or for a managed-collision table a raw id in its id map.

    Args:
        name: The file that lists the ids.
    """

    def __init__(self, catalog: TableCatalog, table: Table, name: str, context: Context) -> None:
        self._table = table
        self._name = name
        self._id_map = _sorted_id_map(catalog, table, context) if id_map_of(table) else None

    def mark(self, batches: Iterable[Array]) -> Array:
        """Returns for each row whether one of the ids is its own. It refuses an id without a row, or a repeated one."""
        is_given = np.zeros(self._table.rows, bool)
        for ids in batches:
            rows = self.rows_of(ids)
            ascending = np.sort(rows)
            repeated = np.concatenate([ascending[is_given[ascending]], ascending[1:][ascending[1:] == ascending[:-1]]])
            if len(repeated):
                repeated_id = ids[rows == repeated[0]][0]
                raise UsageError(f"The id {repeated_id} is repeated in {self._name}. Keep one row for each id.")
            is_given[ascending] = True
        return is_given

    def rows_of(self, ids: Array) -> Array:
        """Returns the rows as int64. The ids may have any integer dtype."""
        wide = ids.astype(ID, copy=False)
        if self._id_map is None:
            is_outside = (wide < 0) | (wide >= self._table.rows)
            if is_outside.any():
                raise UsageError(
                    f"The id {ids[is_outside][0]} in {self._name} is out of range: table {self._table.full_name!r} has "
                    f"the rows 0 to {self._table.rows - 1}. Leave it out, or add rows with --resize."
                )
            return wide
        known, rows = self._id_map
        first = known.searchsorted(wide)
        slots = known.searchsorted(wide, side="right") - first
        if (slots != 1).any():
            index = np.flatnonzero(slots != 1)[0]
            raise UsageError(
                f"The id {ids[index]} in {self._name} has {'several slots' if slots[index] else 'no slot'} in the "
                f"managed-collision table {self._table.full_name!r}. Leave it out: only ids that it holds can be set."
            )
        return rows.take(first)


def _sorted_id_map(catalog: TableCatalog, table: Table, context: Context) -> tuple[Array, Array]:
    """Returns the raw ids that the table holds in ascending order, and the row of each."""
    rows, ids = used_rows(SavedIds(catalog, table, context))
    context.reader.settle()
    order = np.argsort(ids)
    return ids[order], rows[order]
