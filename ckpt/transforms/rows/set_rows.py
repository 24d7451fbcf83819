"""Gives a table other rows: those of an array, or those that a file lists by id."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array, DType, is_finite, is_float
from ckpt.core.boxes import Box
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import ArrayTensor, DerivedTensor, LazyTensor
from ckpt.core.text import counted, format_shape
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.table import COUNTERS, Table, TableCatalog
from ckpt.transforms.cast import Cast
from ckpt.transforms.edits import TableEdit
from ckpt.transforms.rows.row_edits import apply_row_edits, require_float_rows
from ckpt.transforms.rows.row_finder import RowFinder
from ckpt.transforms.rows.shuffle import Batch, Feed, Shuffles
from ckpt.transforms.rows.sparse_state import keeping


class NewRows(NamedTuple):
    """The edit of one table.

    Attributes:
        non_finite: Whether its weight is then known to hold NaN or infinity.
        is_given: Which rows are replaced, unless all are.
    """

    edit: TableEdit
    non_finite: bool
    is_given: Array | None = None

    def stay(self, rows: Array) -> Array:
        """Returns for each of these rows whether it is as it was."""
        return np.zeros(len(rows), bool) if self.is_given is None else ~self.is_given[rows]


class RowSource(ABC):
    """Where a table's new rows come from.

    Attributes:
        name: What notes and errors call it.
    """

    name: str

    @abstractmethod
    def edit(self, catalog: TableCatalog, table: Table, shuffles: Shuffles, context: Context) -> NewRows:
        """Returns the table with these rows, or raises a UsageError if they do not fit it."""


def set_rows(
    catalog: TableCatalog, sources: Mapping[str, RowSource], shuffles: Shuffles, context: Context
) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog with the rows of these sources, by the key of the weight."""
    tables = [catalog.tables[key] for key in sources]
    results = {}
    for table in tables:
        require_float_rows(catalog, table, "take other rows")
        results[table.key] = sources[table.key].edit(catalog, table, shuffles, context)
    edited, notes = apply_row_edits(catalog, [(own.edit, keeping(own.stay)) for own in results.values()], context)
    message = "the new rows come without this sparse state, so theirs starts at zero"
    for key, value in edited.values().items():
        if value is not catalog.entries.get(key):
            notes.append(Note("invented", key, message))
    non_finite = catalog.non_finite.difference(results).union(key for key, own in results.items() if own.non_finite)
    return replace(edited, non_finite=non_finite), notes


class ArrayRows(RowSource):
    """All rows in their order, without optimizer state."""

    def __init__(self, name: str, rows: LazyTensor) -> None:
        self.name = name
        self._rows = rows

    def edit(self, catalog: TableCatalog, table: Table, shuffles: Shuffles, context: Context) -> NewRows:
        weight, notes = whole_weight(catalog, table, self.name, self._rows)
        states, state_notes = zeroed_states(catalog, table, self.name)
        return NewRows(TableEdit(table, {table.key: weight, **states}, notes=[*notes, *state_notes]), non_finite=False)


class ListedRows(RowSource):
    """Rows with their ids, in any order and without optimizer state. The table keeps the rows that are not listed.

    Attributes:
        count: How many there are.
        has_ids: False if the ids are only the places of the rows in the list.
        dtypes: The dtypes that the rows come in.
        assumptions: What had to be guessed to read them.
    """

    count: int
    has_ids: bool
    dtypes: list[DType]
    assumptions: list[str]

    @abstractmethod
    def require_fit(self, table: Table, context: Context) -> None:
        """Refuses rows that do not fit the table, as far as that shows without reading their vectors."""

    @abstractmethod
    def ids(self, context: Context) -> Iterator[Array]:
        """Yields all ids, some at a time, in any integer dtype."""

    @abstractmethod
    def feeds(self, table: Table, height: int) -> Iterator[tuple[int, Feed]]:
        """Yields feeds of about `height` rows or more, each with its count. Their batches are small, and as stored."""

    def edit(self, catalog: TableCatalog, table: Table, shuffles: Shuffles, context: Context) -> NewRows:
        self.require_fit(table, context)
        if not self.has_ids:
            _require_whole(table, f"{self.name}, which has no id column,", self.count)
        finder = RowFinder(catalog, table, self.name, context)
        is_given = finder.mark(self.ids(context))
        old = catalog.tensor(table.key)

        def feeds(height: int) -> Iterator[Feed]:
            for count, feed in self.feeds(table, height):
                yield functools.partial(_batches, self.name, table.key, old, finder, feed, min(count, height))

        is_whole = self.count == table.rows
        weight = shuffles.add(table.key, old, is_given, feeds)
        states, state_notes = zeroed_states(catalog, table, self.name, None if is_whole else is_given)
        notes = [Note("inferred", table.key, assumption) for assumption in self.assumptions]
        notes.append(_replaced_note(table, self.name, self.count))
        for dtype in self.dtypes:
            notes += cast_notes(table.key, self.name, dtype, old.dtype)
        edit = TableEdit(table, {table.key: weight, **states}, notes=[*notes, *state_notes])
        return NewRows(edit, non_finite=not is_whole and table.key in catalog.non_finite, is_given=is_given)


def _batches(
    name: str, key: str, weight: LazyTensor, finder: RowFinder, feed: Feed, height: int, context: Context
) -> Iterator[Batch]:
    """Collects a feed's small batches into ones of `height` rows, with row numbers and in the weight's dtype."""
    numbers = np.empty(height, np.int64)
    count = 0
    with context.buffers.borrow((height, *weight.shape[1:]), weight.dtype) as rows:
        for ids, values in feed(context):
            while len(ids):
                taken = min(len(ids), height - count)
                numbers[count : count + taken] = finder.rows_of(ids[:taken])
                part = in_dtype(key, ArrayTensor(values[:taken]), weight.dtype)
                part.read(Box.whole(part.shape), rows[count : count + taken], context)
                _require_finite(name, rows[count : count + taken], ids, "the vector of id")
                count += taken
                ids = ids[taken:]
                values = values[taken:]
                if count == height:
                    yield numbers, rows
                    count = 0
        if count:
            yield numbers[:count], rows[:count]


def whole_weight(catalog: TableCatalog, table: Table, name: str, rows: LazyTensor) -> tuple[LazyTensor, list[Note]]:
    """Returns `rows` as the table's weight, with notes, or refuses them if they have another shape."""
    require_vectors(name, rows)
    if rows.shape[1] != table.dim:
        raise width_error(table, name, rows.shape[1])
    _require_whole(table, name, rows.shape[0])
    dtype = catalog.tensor(table.key).dtype
    notes = [_replaced_note(table, name, table.rows), *cast_notes(table.key, name, rows.dtype, dtype)]
    return FiniteRows(name, in_dtype(table.key, rows, dtype)), notes


class FiniteRows(DerivedTensor):
    """Rows that come into a checkpoint from `name`. Reading one with NaN or infinity is an error."""

    def __init__(self, name: str, source: LazyTensor) -> None:
        super().__init__(source)
        self._name = name

    def read(self, box: Box, out: Array, context: Context) -> None:
        self.source.read(box, out, context)
        _require_finite(self._name, out, box.rows, "row")


def _require_finite(name: str, rows: Array, numbers: Array | range, called: str) -> None:
    if not is_finite(rows):
        first = np.isfinite(rows).reshape(len(rows), -1).all(axis=1).argmin()
        raise UsageError(f"{name} holds NaN or infinity in {called} {numbers[int(first)]}. Give finite values.")


def require_vectors(name: str, rows: LazyTensor) -> None:
    if not is_float(rows.dtype):
        raise UsageError(f"{name} holds {rows.dtype.name}, and a table's rows are floats. Save it as float32.")
    if len(rows.shape) != 2:
        raise UsageError(
            f"{name} has the shape {format_shape(rows.shape)}. Save it with two dimensions, as a table has."
        )


def width_error(table: Table, what: str, width: int) -> UsageError:
    return UsageError(
        f"{what} has a width of {width}, and table {table.full_name!r} has {table.dim} columns. "
        "Give rows of the table's width."
    )


def _require_whole(table: Table, name: str, count: int) -> None:
    """Refuses rows without ids, unless each row of the table has one, and its id is its number."""
    if id_map_of(table):
        raise UsageError(
            f"Table {table.full_name!r} is a managed-collision table, and {name} does not say which id each row is "
            "for. Give a Parquet file with the raw ids in a column `id`, as `ckpt export` writes it."
        )
    if count != table.rows:
        raise UsageError(
            f"{name} has {counted(count, 'row')}, and table {table.full_name!r} has {table.rows:,}. Add --resize "
            f"{table.name}={count} to take its height, or give a Parquet file with a column `id` to set some rows."
        )


def _replaced_note(table: Table, name: str, count: int) -> Note:
    if count == table.rows:
        return Note("replaced", table.key, f"all {count:,} rows are from {name}")
    verb = "is" if count == 1 else "are"
    return Note("replaced", table.key, f"{count:,} of {table.rows:,} rows {verb} from {name}, and the others stay")


def in_dtype(key: str, tensor: LazyTensor, dtype: DType) -> LazyTensor:
    return tensor if tensor.dtype == dtype else Cast(key, tensor, dtype)


def cast_notes(key: str, name: str, source: DType, dtype: DType) -> list[Note]:
    """Returns a note if values of the source's dtype may round."""
    if source.name == dtype.name or (dtype.itemsize >= 4 and dtype.itemsize > source.itemsize):
        return []
    return [Note("cast", key, f"from {source.name} in {name} to {dtype.name}")]


def zeroed_states(
    catalog: TableCatalog, table: Table, name: str, is_given: Array | None = None
) -> tuple[dict[str, LazyTensor], list[Note]]:
    """Returns the table's optimizer state with zeros for these rows, by default for all. Step counts stay."""
    tensors: dict[str, LazyTensor] = {}
    for state in table.states:
        old = catalog.tensor(state.key)
        if state.form not in COUNTERS:
            tensors[state.key] = (
                ArrayTensor.full(old.shape, 0, old.dtype) if is_given is None else _Zeroed(old, is_given)
            )
    message = f"the rows from {name} come without this state, so theirs starts at zero"
    return tensors, [Note("invented", key, message) for key in tensors]


class _Zeroed(DerivedTensor):
    """Optimizer state with zeros for some rows. Row-wise state has the rows once for each column block."""

    def __init__(self, source: LazyTensor, is_zero: Array) -> None:
        super().__init__(source)
        self._is_zero = is_zero

    def read(self, box: Box, out: Array, context: Context) -> None:
        self.source.read(box, out, context)
        done = 0
        while done < len(out):
            first = (box.rows.start + done) % len(self._is_zero)
            is_zero = self._is_zero[first : first + len(out) - done]
            out[done : done + len(is_zero)][is_zero] = 0
            done += len(is_zero)
