"""A `.npy` file as a lazy tensor. Only its header is parsed, so an array of objects is never unpickled."""

import io
import math

from numpy.lib import format as npy_format

from ckpt.core.blobs import Extent, Payload
from ckpt.core.boxes import Box, row_major
from ckpt.core.errors import IncompleteError, UsageError, parsing
from ckpt.core.reader import Reader
from ckpt.core.stored import Chunk, Elements, StoredTensor
from ckpt.core.text import KiB
from ckpt.storage.location import Location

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
