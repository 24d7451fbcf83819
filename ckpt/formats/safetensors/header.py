"""The header of a safetensors blob. The safetensors library gives no byte ranges, and writes only from memory."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt.core.arrays import DType, dtype_named
from ckpt.core.boxes import Shape
from ckpt.core.errors import LimitError, UnsupportedError, check_limit, parsing
from ckpt.core.reading.blobs import Blob, Extent
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.file_layout import FileLayout, Section
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.formats.codecs.standins import check_tensor_limits, checked_shape
from ckpt.formats.codecs.unsupported import Unsupported

MAX_HEADER_BYTES = 100_000_000  # the library's own limit
METADATA = "__metadata__"

_NAMES = (
    "bool=BOOL uint8=U8 int8=I8 uint16=U16 int16=I16 uint32=U32 int32=I32 uint64=U64 int64=I64 float16=F16 "
    "bfloat16=BF16 float32=F32 float64=F64 complex64=C64 float8_e4m3fn=F8_E4M3 float8_e5m2=F8_E5M2 "
    "float8_e4m3fnuz=F8_E4M3FNUZ float8_e5m2fnuz=F8_E5M2FNUZ float8_e8m0fnu=F8_E8M0"
)
CODES = dict(pair.split("=") for pair in _NAMES.split())
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_PACKED_CODES = ("F4", "F6_E2M3", "F6_E3M2")  # their elements are smaller than a byte


class TensorInfo(NamedTuple):
    """A tensor as the header describes it."""

    dtype: DType
    shape: Shape
    extent: Extent


class Header(NamedTuple):
    """A parsed header.

    Attributes:
        stop: Where the last tensor ends in the blob.
        unsupported: The tensors that cannot be read, by key.
    """

    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]
    stop: int
    unsupported: dict[str, Unsupported]


def read_header(blob: Blob, start: int, reader: Reader) -> Header:
    """Returns the header that lies at this position of a blob."""
    with parsing(blob):
        size = int.from_bytes(reader.read(blob, start, 8), "little")
        data_start = start + 8 + size
        if size > MAX_HEADER_BYTES:
            reader.read(blob, data_start - 1, 1)  # a size that the file is too short for is damage instead
            check_limit(blob, "bytes of header", size, MAX_HEADER_BYTES)
        tree = json.loads(reader.read(blob, start + 8, size).decode())
        metadata = {str(name): str(text) for name, text in (tree.pop(METADATA, None) or {}).items()}
        stop = data_start + _data_size(tree)
        tensors = {}
        unsupported = {}
        for key, entry in tree.items():
            if entry["dtype"] in _PACKED_CODES:
                unsupported[key] = Unsupported.dtype(entry["dtype"])
            else:
                tensors[key] = _tensor_info(key, entry, blob, data_start)
        return Header(tensors, metadata, stop, unsupported)


def _data_size(entries: Mapping[str, Any]) -> int:
    """Returns the size of all tensors, which the format requires to follow one another exactly."""
    position = 0
    for start, stop in sorted(checked_shape(entry["data_offsets"]) for entry in entries.values()):
        if start != position:
            raise ValueError("its tensors overlap or leave a gap")
        position = stop
    return position


def _tensor_info(key: str, entry: dict[str, Any], blob: Blob, data_start: int) -> TensorInfo:
    if entry["dtype"] not in _DTYPES:
        raise UnsupportedError(f"{key!r} in {blob} has the unknown dtype {entry['dtype']!r}. Save it in another.")
    dtype = dtype_named(_DTYPES[entry["dtype"]])
    shape = checked_shape(entry["shape"])
    start, stop = entry["data_offsets"]
    if stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the size of {key!r} does not fit its shape")
    check_tensor_limits(key, blob, shape)
    return TensorInfo(dtype, shape, Extent(blob, data_start + start, data_start + stop))


def safetensors_layout(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> FileLayout:
    """Returns the layout of a safetensors file. Wider dtypes come first, which aligns every tensor."""
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header = Section("", ArrayTensor.of_bytes(_encode_header(ordered, metadata)))
    return FileLayout([header, *(Section(key, tensor) for key, tensor in ordered.items())])


def _encode_header(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> bytes:
    """Returns the header for tensors that follow one another in the order given."""
    tree: dict[str, Any] = {METADATA: dict(metadata)}
    position = 0
    for key, tensor in tensors.items():
        offsets = [position, position + tensor.nbytes]
        position += tensor.nbytes
        tree[key] = {"dtype": CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(tree, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise LimitError("There are too many tensors for one safetensors header. Lower --max-shard-size.")
    return len(text).to_bytes(8, "little") + text
