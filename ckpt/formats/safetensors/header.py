"""The header of a safetensors blob. The safetensors library gives no byte ranges, and writes only from memory."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt.core.arrays import DType, dtype_named
from ckpt.core.blobs import Blob, Extent
from ckpt.core.boxes import Shape
from ckpt.core.errors import CheckpointError, parsing
from ckpt.core.file_layout import FileLayout, Section
from ckpt.core.reader import Reader
from ckpt.core.tensors import ArrayTensor, LazyTensor
from ckpt.formats.codecs.standins import checked_shape

MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"

_NAMES = (
    "bool=BOOL uint8=U8 int8=I8 uint16=U16 int16=I16 uint32=U32 int32=I32 uint64=U64 int64=I64 float16=F16 "
    "bfloat16=BF16 float32=F32 float64=F64 complex64=C64 float8_e4m3fn=F8_E4M3 float8_e5m2=F8_E5M2 "
    "float8_e4m3fnuz=F8_E4M3FNUZ float8_e5m2fnuz=F8_E5M2FNUZ float8_e8m0fnu=F8_E8M0"
)
CODES = dict(pair.split("=") for pair in _NAMES.split())
_DTYPES = {code: dtype for dtype, code in CODES.items()}


class Described(NamedTuple):
    dtype: DType
    shape: Shape
    extent: Extent


class Header(NamedTuple):
    tensors: dict[str, Described]
    metadata: dict[str, str]
    stop: int


def read_header(blob: Blob, start: int, reader: Reader) -> Header:
    with parsing(blob):
        size = int.from_bytes(reader.read(blob, start, 8), "little")
        if size > MAX_HEADER_BYTES:
            raise ValueError(f"its header is past the limit of {MAX_HEADER_BYTES:,} bytes")
        tree = json.loads(reader.read(blob, start + 8, size).decode())
        metadata = {str(name): str(text) for name, text in (tree.pop(METADATA, None) or {}).items()}
        position = base = start + 8 + size
        tensors = {key: _described(key, entry, blob, base) for key, entry in tree.items()}
        for _, low, high in sorted((tensor.extent for tensor in tensors.values()), key=lambda extent: extent[1:]):
            if low != position:
                raise ValueError("its tensors overlap or leave a gap")
            position = high
        return Header(tensors, metadata, position)


def _described(key: str, entry: dict[str, Any], blob: Blob, base: int) -> Described:
    if entry["dtype"] not in _DTYPES:
        raise CheckpointError(f"{key!r} in {blob} has dtype {entry['dtype']!r}, which is not supported.")
    dtype, shape = dtype_named(_DTYPES[entry["dtype"]]), checked_shape(entry["shape"])
    start, stop = entry["data_offsets"]
    if type(start) is not int or type(stop) is not int or stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the size of {key!r} does not fit its shape")
    return Described(dtype, shape, Extent(blob, base + start, base + stop))


def safetensors_layout(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> FileLayout:
    """Wider dtypes come first, which aligns every tensor."""
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header = Section("", ArrayTensor.of_bytes(_encode_header(ordered, metadata)))
    return FileLayout([header, *(Section(key, tensor) for key, tensor in ordered.items())])


def _encode_header(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> bytes:
    """For tensors that follow one another in the order given."""
    tree: dict[str, Any] = {METADATA: dict(metadata)}
    position = 0
    for key, tensor in tensors.items():
        offsets = [position, position := position + tensor.nbytes]
        tree[key] = {"dtype": CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(tree, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError("There are too many tensors for one safetensors header. Lower --max-shard-size.")
    return len(text).to_bytes(8, "little") + text
