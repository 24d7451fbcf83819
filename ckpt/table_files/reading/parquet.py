"""Rows in a Parquet file, or in a folder of parts. Importing this module imports pyarrow."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ckpt.core.arrays import Array
from ckpt.core.background import overlapped
from ckpt.core.boxes import boundaries
from ckpt.core.errors import UsageError, parsing
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.text import MiB
from ckpt.formats.codecs.streams import ExtentFile
from ckpt.storage.location import Location
from ckpt.table_files.reading.columns import Columns, choose_columns
from ckpt.tables.table import Table
from ckpt.transforms.rows.set_rows import ListedRows, width_error
from ckpt.transforms.rows.shuffle import Batch, Feed

_BUFFER_BYTES = MiB  # without a buffer, pyarrow reads a row group's column whole, and that may be the whole table
_IDS_IN_A_BATCH = 1 << 17
_BYTES_PER_VALUE = 16  # while it is decoded: the value, and its levels of definition and repetition


class _PartFile(NamedTuple):
    file: Location
    size: int
    metadata: Any
    columns: Columns


class _Stretch(NamedTuple):
    """Consecutive row groups of one part. `first` counts in the part, and `place` in all parts together."""

    part: _PartFile
    groups: list[int]
    first: int
    place: int


class ParquetRows(ListedRows):
    """The rows of some Parquet files.

    Args:
        location: The file, or the folder that holds them.
        sizes: The size of each file, in the order in which rows without ids follow each other.
    """

    def __init__(self, location: Location, sizes: dict[Location, int]) -> None:
        self.name = str(location)
        parts = overlapped(lambda file: _open_part(file, sizes[file]), list(sizes), location.requests)
        self._parts = [part for part in parts if part]
        if not self._parts:
            raise UsageError(f"{location} has no rows. Check the job that wrote it.")
        self.count = sum(part.metadata.num_rows for part in self._parts)
        self.has_ids = any(part.columns.has_ids for part in self._parts)
        self.dtypes = list(dict.fromkeys(part.columns.dtype for part in self._parts))
        if self.has_ids:
            self._require_like_columns()
            self.assumptions = sorted({part.columns.assumption for part in self._parts} - {""})
        else:
            if len({part.file.parent for part in self._parts}) > 1:
                raise UsageError(
                    f"{location} has parts in several folders, and no ids to order them. Add a column `id`."
                )
            self.assumptions = [f"{location} has no id column, so its rows are taken in their order"]

    def _require_like_columns(self) -> None:
        model = next(part for part in self._parts if part.columns.has_ids)
        for part in self._parts:
            has_any = part.columns.id is not None or part.columns.id_range is not None
            if not has_any or part.columns.assumption != model.columns.assumption:
                raise UsageError(f"{part.file} lacks the ids that {model.file} has. Give all parts a column `id`.")

    def require_width(self, table: Table) -> None:
        for part in self._parts:
            if part.columns.width not in (None, table.dim):
                raise width_error(table, str(part.file), part.columns.width or 0)

    def ids(self, context: Context) -> Iterator[Array]:
        for stretch in self._stretches(_IDS_IN_A_BATCH):
            for ids, _ in self._read(stretch, _IDS_IN_A_BATCH, with_vectors=False):
                yield ids

    def feeds(self, table: Table, height: int) -> Iterator[tuple[int, Feed]]:
        stretches = []
        count = 0
        for stretch in self._stretches(height):
            stretches.append(stretch)
            count += _count(stretch)
            if count >= height:
                yield count, functools.partial(self._batches, stretches, table)
                stretches = []
                count = 0
        if stretches:
            yield count, functools.partial(self._batches, stretches, table)

    def _stretches(self, min_rows: int) -> Iterator[_Stretch]:
        """Yields all row groups, with small ones together."""
        for part, place in zip(self._parts, boundaries([part.metadata.num_rows for part in self._parts])):
            groups = []
            first = stop = 0
            for group in range(part.metadata.num_row_groups):
                groups.append(group)
                stop += part.metadata.row_group(group).num_rows
                if stop - first >= min_rows:
                    yield _Stretch(part, groups, first, place + first)
                    groups = []
                    first = stop
            if stop > first:
                yield _Stretch(part, groups, first, place + first)

    def _batches(self, stretches: Sequence[_Stretch], table: Table, context: Context) -> Iterator[Batch]:
        height = max(1, 2 * context.block_bytes // (table.dim * _BYTES_PER_VALUE))
        for stretch in stretches:
            for ids, vectors in self._read(stretch, height, with_vectors=True):
                yield ids, _as_rows(vectors, ids, stretch.part.file, table)

    def _read(self, stretch: _Stretch, height: int, *, with_vectors: bool) -> Iterator[tuple[Array, Any]]:
        """Yields ids, and their vectors as an Arrow array if those are wanted."""
        file, size, metadata, columns = stretch.part
        names = [] if columns.id is None else [columns.id]
        if with_vectors:
            names.append(columns.vector)
        implied = range(stretch.place, stretch.place + _count(stretch))
        if self.has_ids and columns.id_range is not None:
            implied = columns.id_range[stretch.first : stretch.first + len(implied)]
        if not names:
            for start in range(0, len(implied), height):
                yield _as_array(implied[start : start + height]), None
            return

        done = 0
        with Reader() as file_reader, parsing(file):
            stream = ExtentFile(Extent(file, 0, size), file_reader)
            reader = pq.ParquetFile(
                stream, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            for batch in reader.iter_batches(height, stretch.groups, names, use_threads=False):
                if columns.id is None:
                    ids = _as_array(implied[done : done + len(batch)])
                else:
                    ids = _as_ids(batch.column(columns.id), file, stretch.first + done)
                done += len(batch)
                if len(batch):
                    yield ids, batch.column(columns.vector) if with_vectors else None
            if done != len(implied):
                raise ValueError(f"its row groups hold {done:,} rows of {len(implied):,}")


def _open_part(file: Location, size: int) -> _PartFile | None:
    """Returns None for a part without rows, whose columns need not have types."""
    with Reader() as file_reader, parsing(file):
        stream = ExtentFile(Extent(file, 0, size), file_reader)
        reader = pq.ParquetFile(stream)
        if not reader.metadata.num_rows:
            return None
        return _PartFile(
            file, size, reader.metadata, choose_columns(str(file), reader.schema_arrow, reader.metadata.num_rows)
        )


def _count(stretch: _Stretch) -> int:
    return sum(stretch.part.metadata.row_group(group).num_rows for group in stretch.groups)


def _as_array(numbers: range) -> Array:
    return np.arange(numbers.start, numbers.stop, numbers.step)


def _as_ids(column: Any, file: Location, first: int) -> Array:
    if column.null_count:
        raise UsageError(f"The id of row {first + _first_null(column):,} of {file} is null. Leave out such rows.")
    return _values(column)


def _as_rows(vectors: Any, ids: Array, file: Location, table: Table) -> Array:
    if isinstance(vectors, pa.ExtensionArray):
        vectors = vectors.storage
    if vectors.null_count:
        raise UsageError(
            f"The vector of id {ids[_first_null(vectors)]} in {file} is null. Leave out such ids, and their rows stay."
        )
    if not pa.types.is_fixed_size_list(vectors.type):
        widths = np.diff(_values(vectors.offsets))
        wrong = np.flatnonzero(widths != table.dim)
        if len(wrong):
            raise width_error(table, f"The vector of id {ids[wrong[0]]} in {file}", widths[wrong[0]])
    values = vectors.flatten()
    if values.null_count:
        owner = ids[_first_null(values) // table.dim]
        raise UsageError(f"The vector of id {owner} in {file} has a null value. Give a number in its place.")
    return _values(values).reshape(len(ids), table.dim)


def _values(array: Any) -> Array:
    """Returns a view of numbers without nulls. Arrow's own `to_numpy` would import pandas."""
    kind = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    dtype = np.dtype(f"{kind}{array.type.bit_width // 8}")
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _first_null(array: Any) -> int:
    return int(array.is_null().to_pylist().index(True))
