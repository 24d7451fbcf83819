"""Rows in a Parquet file, or in a folder of parts. Importing this module imports pyarrow."""

import functools
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ckpt.core.arrays import Array
from ckpt.core.background import overlapped
from ckpt.core.boxes import boundaries
from ckpt.core.errors import UnsupportedError, UsageError, parsing
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.text import MiB, counted
from ckpt.formats.codecs.streams import ExtentFile
from ckpt.storage.location import Location
from ckpt.table_files.reading.columns import VectorColumn, choose_removed, choose_vectors
from ckpt.table_files.reading.ids import INDEX, IdRequest, Ids, ambiguous_ids, choose_ids
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.table import Table
from ckpt.transforms.rows.set_rows import ListedRows, width_error
from ckpt.transforms.rows.shuffle import Batch, Feed

_BUFFER_BYTES = MiB  # without a buffer, pyarrow reads a row group's column whole, and that may be the whole table
_IDS_IN_A_BATCH = 1 << 17
_SAMPLED_ROWS = 256
_INT128 = pa.binary(16)  # as polars stores it: little-endian, like Arrow's decimals
_BYTES_PER_VALUE = 16  # while it is decoded: the value, and its levels of definition and repetition


class _PartFile(NamedTuple):
    file: Location
    size: int
    metadata: Any
    vectors: VectorColumn
    ids: Ids
    removed: str | None  # the column that marks the ids which are gone, and so have no vector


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
        request: What decides where the ids are.
    """

    def __init__(self, location: Location, sizes: dict[Location, int], request: IdRequest) -> None:
        def open_part(file: Location) -> _PartFile | None:
            folders = file.path.removeprefix(location.path).split("/")[:-1]
            partition_keys = [name.partition("=")[0] for name in folders if "=" in name]
            return _open_part(file, sizes[file], request, partition_keys, is_alone=len(sizes) == 1)

        self.name = str(location)
        self._parts = [part for part in overlapped(open_part, list(sizes), location.requests) if part]
        if not self._parts:
            raise UsageError(f"{location} has no rows. Check the job that wrote it.")
        removed = sum(overlapped(_count_removed, self._parts, location.requests))
        self.count = sum(part.metadata.num_rows for part in self._parts) - removed
        self.has_ids = any(part.ids.are_given for part in self._parts)
        self.dtypes = list(dict.fromkeys(part.vectors.dtype for part in self._parts))
        ids = self._parts[0].ids
        if self.has_ids:
            self._require_like_columns()
            place = "the pandas index" if ids.is_index else f"the column {ids.name!r}"
            assumption = f"{place} is taken for the ids"
        else:
            if len({part.file.parent for part in self._parts}) > 1:
                raise UsageError(
                    f"{location} has parts in several folders, and no ids to order them. Add a column `id`."
                )
            assumption = f"{location} has no id column, so its rows are taken in their order"
        self.assumptions = [] if ids.is_named else [assumption]
        if removed:
            self.assumptions.append(
                f"{counted(removed, 'id is', 'ids are')} marked as removed; such rows stay as they are"
            )

    def _require_like_columns(self) -> None:
        model = next(part for part in self._parts if part.ids.are_given)
        for part in self._parts:
            if part.ids.name.strip().lower() != model.ids.name.strip().lower():
                raise UsageError(f"{part.file} lacks the ids that {model.file} has. Give all parts a column `id`.")

    def require_fit(self, table: Table, context: Context) -> None:
        for part in self._parts:
            if part.vectors.width not in (None, table.dim):
                raise width_error(table, str(part.file), part.vectors.width or 0)
        could_go_by_order = self.count == table.rows and not id_map_of(table)
        if could_go_by_order and any(part.ids.rivals_order for part in self._parts) and not self._is_in_order(context):
            raise ambiguous_ids(self.name, [self._parts[0].ids.name])

    def _is_in_order(self, context: Context) -> bool:
        """Whether each id is the place of its row, so that the two readings agree."""
        place = 0
        for ids in self.ids(context):
            if not np.array_equal(ids, np.arange(place, place + len(ids))):
                return False
            place += len(ids)
        return True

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
        file, _, _, vectors, reading, removed = stretch.part
        names = [name for name in (reading.column, removed) if name is not None]
        if with_vectors:
            names.append(vectors.name)
        implied = range(stretch.place, stretch.place + _count(stretch))
        if self.has_ids and reading.numbers is not None:
            implied = reading.numbers[stretch.first : stretch.first + len(implied)]
        if not names:
            for start in range(0, len(implied), height):
                yield _as_array(implied[start : start + height]), None
            return

        done = 0
        with _opened(stretch.part) as reader:
            for batch in reader.iter_batches(height, stretch.groups, names, use_threads=False):
                if reading.column is None:
                    ids = _as_array(implied[done : done + len(batch)])
                else:
                    ids = _as_ids(batch.column(reading.column), file, stretch.first + done)
                done += len(batch)
                if removed is not None:
                    is_removed = _is_removed(batch.column(removed))
                    ids = ids[~is_removed]
                    batch = batch.filter(pa.array(~is_removed))
                if len(batch):
                    yield ids, batch.column(vectors.name) if with_vectors else None
            if done != len(implied):
                raise ValueError(f"its row groups hold {done:,} rows of {len(implied):,}")


@contextmanager
def _opened(part: _PartFile) -> Iterator[Any]:
    with Reader() as file_reader, _parsing_parquet(part.file):
        stream = ExtentFile(Extent(part.file, 0, part.size), file_reader)
        yield pq.ParquetFile(
            stream, metadata=part.metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )


def _count_removed(part: _PartFile) -> int:
    if part.removed is None:
        return 0
    with _opened(part) as reader:
        batches = reader.iter_batches(_IDS_IN_A_BATCH, columns=[part.removed], use_threads=False)
        return sum(int(_is_removed(batch.column(0)).sum()) for batch in batches)


def _is_removed(column: Any) -> Array:
    """A null marks nothing: a join with a full export leaves those."""
    return _values(column.cast(pa.bool_()).fill_null(False).cast(pa.uint8())).astype(bool)


@contextmanager
def _parsing_parquet(file: Location) -> Iterator[None]:
    """What pyarrow has not implemented is no damage."""
    with parsing(file):
        try:
            yield
        except pa.ArrowNotImplementedError as error:
            raise UnsupportedError(
                f"pyarrow cannot read {file} ({error}). Write it with only int64 ids and lists of floats."
            ) from error


def _open_part(
    file: Location, size: int, request: IdRequest, partition_keys: Sequence[str], *, is_alone: bool
) -> _PartFile | None:
    """Returns None for a part without rows, whose columns need not have types.

    The exception is the empty file that `export --since` writes when nothing has changed.
    """
    with Reader() as file_reader, _parsing_parquet(file):
        stream = ExtentFile(Extent(file, 0, size), file_reader)
        has_int128 = False
        try:
            reader = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except pa.ArrowNotImplementedError as error:
            has_int128 = "more than 64 bits" in str(error)
            metadata = _without_arrow_schema(file, size, file_reader)
            reader = pq.ParquetFile(stream, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        rows = reader.metadata.num_rows
        schema = reader.schema_arrow
        lists_changes = is_alone and schema.names == ["id", "embedding", "removed"]
        if not rows and not lists_changes:
            return None

        def first_values(column: str) -> list[Any]:
            batches = reader.iter_batches(_SAMPLED_ROWS, columns=[column], use_threads=False)
            return list(next(batches).column(0).to_pylist())

        vectors = choose_vectors(str(file), schema)
        others = schema.remove(schema.get_field_index(vectors.name))
        removed = choose_removed(others)
        if removed is not None:
            others = others.remove(others.get_field_index(removed))
        ids = choose_ids(str(file), others, rows, request, partition_keys=partition_keys, first_values=first_values)
        if ids.column is not None:
            _require_integers(file, ids, schema.field(ids.column).type, has_int128)
        return _PartFile(file, size, reader.metadata, vectors, ids, removed)


def _without_arrow_schema(file: Location, size: int, reader: Reader) -> Any:
    """Returns a file's metadata with Parquet's own types. polars records Arrow types that pyarrow does not know."""
    length = int.from_bytes(reader.read(file, size - 8, 4), "little")
    footer = reader.read(file, size - 8 - length, length + 8)
    return pq.read_metadata(io.BytesIO(b"PAR1" + footer.replace(b"ARROW:schema", b"ARROW:unused")))


def _require_integers(file: Location, ids: Ids, kind: Any, has_int128: bool) -> None:
    is_whole_decimal = pa.types.is_decimal(kind) and kind.scale == 0
    if pa.types.is_integer(kind) or is_whole_decimal or (has_int128 and kind == _INT128):
        return
    what = "pandas index" if ids.name == INDEX else f"column {ids.name!r}"
    raise UsageError(
        f"The {what} of {file} holds {kind}, and ids are integers. Cast it to int64, or say where the ids are with "
        "--id-column (in Python, id_column=): in another column, or @order if the rows are in the table's order."
    )


def _count(stretch: _Stretch) -> int:
    return sum(stretch.part.metadata.row_group(group).num_rows for group in stretch.groups)


def _as_array(numbers: range) -> Array:
    return np.arange(numbers.start, numbers.stop, numbers.step)


def _as_ids(column: Any, file: Location, first: int) -> Array:
    if column.null_count:
        raise UsageError(f"The id of row {first + _first_null(column):,} of {file} is null. Leave out such rows.")
    if pa.types.is_integer(column.type):
        return _values(column)
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.decimal128(38, 0))
    low, high = np.frombuffer(column.buffers()[1], "<i8", 2 * len(column), 16 * column.offset).reshape(-1, 2).T
    too_wide = np.flatnonzero(high != low >> 63)
    if len(too_wide):
        raise UsageError(f"The id of row {first + too_wide[0]:,} of {file} is beyond int64. Leave out such rows.")
    return np.array(low, np.int64)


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
