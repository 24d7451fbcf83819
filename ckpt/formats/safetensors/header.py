"""The header of a safetensors blob. The safetensors library gives no byte ranges, and writes only from memory."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckpt.core.arrays import DType, dtype_named
from ckpt.core.boxes import Shape
from ckpt.core.errors import LimitError, UnsupportedError, check_limit, parsing
from ckpt.core.reading.blobs import Blob, Extent
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.file_layout import FileLayout, Section
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.formats.codecs.standins import check_tensor_limits, checked_shape
from ckpt.formats.codecs.unsupported import Unsupported
from ckpt.formats.safetensors.checksums import CRC_ATTRIBUTE, crcs_in, with_crcs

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
        crc: That of the header's own bytes, as they were read.
        tensor_crcs: Those that it records, by key.
    """

    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]
    stop: int
    unsupported: dict[str, Unsupported]
    crc: int
    tensor_crcs: dict[str, int]


def read_header(blob: Blob, start: int, reader: Reader) -> Header:
    """Returns the header that lies at this position of a blob."""
    with parsing(blob):
        size = int.from_bytes(reader.read(blob, start, 8), "little")
        data_start = start + 8 + size
        if size > MAX_HEADER_BYTES:
            reader.read(blob, data_start - 1, 1)  # a size that the file is too short for is damage instead
            check_limit(blob, "bytes of header", size, MAX_HEADER_BYTES)
        encoded = reader.read(blob, start + 8, size)
        crcs = crcs_in(encoded, blob)
        tree = json.loads(encoded.decode())
        metadata = {str(name): str(text) for name, text in (tree.pop(METADATA, None) or {}).items()}
        metadata.pop(CRC_ATTRIBUTE, None)
        tensor_crcs = {} if crcs is None else dict(zip(tree, crcs, strict=True))
        stop = data_start + _data_size(tree)
        tensors = {}
        unsupported = {}
        for key, entry in tree.items():
            if entry["dtype"] in _PACKED_CODES:
                unsupported[key] = Unsupported.dtype(entry["dtype"])
            else:
                tensors[key] = _tensor_info(key, entry, blob, data_start)
        crc = crc32(encoded, crc32(size.to_bytes(8, "little")))
        return Header(tensors, metadata, stop, unsupported, crc, tensor_crcs)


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


def safetensors_layout(
    tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str], *, holds_crcs: bool
) -> FileLayout:
    """Returns the layout of a safetensors file. Wider dtypes come first, which aligns every tensor.

    Args:
        holds_crcs: whether its header is to have the CRCs. Those of a shard go into the index instead.
    """
    ordered = dict(sorted(tensors.items(), key=lambda item: -_alignment(item[1])))
    text = _encode_header(ordered, metadata)

    def header(crcs: Sequence[int]) -> bytes:
        return _framed(with_crcs(text, crcs) if holds_crcs else text)

    first = Section("", ArrayTensor.of_bytes(header([0] * len(ordered))))
    sections = [first, *(Section(key, tensor) for key, tensor in ordered.items())]
    return FileLayout(sections, header=header if holds_crcs else None)


def _alignment(tensor: LazyTensor) -> int:
    """Quantized rows stay ahead of their fp16 scales if they can, so that only the scales wait to be written."""
    if tensor.origin and tensor.nbytes % 2 == 0:
        return max(2, tensor.dtype.itemsize)
    return tensor.dtype.itemsize


def _encode_header(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> bytes:
    """Returns the JSON for tensors that follow one another in the order given."""
    tree: dict[str, Any] = {METADATA: dict(metadata)}
    position = 0
    for key, tensor in tensors.items():
        offsets = [position, position + tensor.nbytes]
        position += tensor.nbytes
        tree[key] = {"dtype": CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": offsets}
    return json.dumps(tree, separators=(",", ":")).encode()


def _framed(text: bytes) -> bytes:
    """Returns the JSON of a header after its size, and padded so that the tensors are aligned."""
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise LimitError("There are too many tensors for one safetensors header. Lower --max-shard-size.")
    return len(text).to_bytes(8, "little") + text
