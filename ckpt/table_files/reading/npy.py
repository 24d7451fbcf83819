"""A `.npy` file as a lazy tensor. Only its header is parsed, so an array of objects is never unpickled."""

import functools
import io
import math
import posixpath
from collections.abc import Iterator

from numpy.lib import format as npy_format

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, row_major
from ckpt.core.errors import IncompleteError, UsageError, parsing
from ckpt.core.reading.blobs import Extent, Payload
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.stored import Chunk, Elements, StoredTensor
from ckpt.core.text import KiB
from ckpt.storage.location import Location
from ckpt.tables.table import Table
from ckpt.transforms.rows.set_rows import ListedRows, require_vectors, width_error
from ckpt.transforms.rows.shuffle import Batch, Feed

ORDER = "@order"  # what the user calls the rows' places in a file, when those are the ids
MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 64 * KiB


def open_npy(file: Location) -> StoredTensor:
    """Returns the array, in the byte order of the file."""
    size = file.size()
    with Reader() as reader:
        head = io.BytesIO(reader.read(file, 0, min(size, _MAX_HEADER_BYTES)))
    if not head.getvalue().startswith(MAGIC):
        raise UsageError(f"{file} is not a .npy file. Write one array with `numpy.save`.")
    with parsing(file):
        major, _ = npy_format.read_magic(head)
        if major > 3:
            raise UsageError(f"{file} has version {major} of the .npy format, and 1 to 3 are known. Save it again.")
        # Version 3 differs from 2 only in how it encodes the names of fields.
        read_header = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(head)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
    if dtype.hasobject:
        raise UsageError(f"{file} holds pickled objects, which are never loaded. Save `numpy.stack(rows)` instead.")
    if dtype.kind == "V":
        raise UsageError(f"{file} holds records or raw bytes, as numpy saves bfloat16. Save it as plain numbers.")

    payload = Payload(file, head.tell(), math.prod(shape) * dtype.itemsize, None, file.name)
    stop = payload.start + payload.size
    if size < stop:
        raise IncompleteError(f"{file} is cut short: it has {size:,} bytes of {stop:,}. Write it again.")
    if size > stop:
        raise UsageError(f"{file} has {size - stop:,} bytes after its array. Save one array in it, with one call.")
    strides = row_major(shape[::-1])[::-1] if is_fortran else row_major(shape)
    chunk = Chunk(Box.whole(shape), 0, Extent(file, payload.start, stop), Elements(payload, strides))
    return StoredTensor(file.name, dtype, shape, [chunk])


def ids_beside(file: Location) -> Location:
    """Returns where the ids of a `.npy` of vectors lie, if they are not its row numbers."""
    stem, suffix = posixpath.splitext(file.name)
    return file.parent / f"{stem}.ids{suffix}"


class NpyRowsWithIds(ListedRows):
    """A `.npy` of vectors, with another that has the id of each. That is how `export` writes rows by id."""

    def __init__(self, file: Location) -> None:
        ids_file = ids_beside(file)
        self.name = str(file)
        self._rows = open_npy(file)
        self._ids = open_npy(ids_file)
        require_vectors(self.name, self._rows)
        self.count = self._rows.shape[0]
        if self._ids.dtype.kind not in "iu" or self._ids.shape != (self.count,):
            raise UsageError(
                f"{ids_file} does not hold one integer for each of the {self.count:,} rows of {file}. Mend it, or "
                "remove it if the rows are in the table's order."
            )
        self.has_ids = True
        self.dtypes = [self._rows.dtype]
        self.assumptions = [f"the ids of the rows are taken from {ids_file}"]

    def require_fit(self, table: Table, context: Context) -> None:
        if self._rows.shape[1] != table.dim:
            raise width_error(table, self.name, self._rows.shape[1])

    def ids(self, context: Context) -> Iterator[Array]:
        for box in Box.whole(self._ids.shape).blocks(context.block_bytes // self._ids.dtype.itemsize):
            yield self._ids.numpy(context, box)

    def feeds(self, table: Table, height: int) -> Iterator[tuple[int, Feed]]:
        for start in range(0, self.count, height):
            rows = range(start, min(start + height, self.count))
            yield len(rows), functools.partial(self._batches, rows)

    def _batches(self, rows: range, context: Context) -> Iterator[Batch]:
        height = max(1, context.block_bytes // (self._rows.shape[1] * self._rows.dtype.itemsize))
        for start in rows[::height]:
            box = Box.whole(self._rows.shape).along(0, start, min(start + height, rows.stop))
            yield self._ids.numpy(context, Box((start,), box.sizes[:1])), self._rows.numpy(context, box)
