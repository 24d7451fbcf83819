"""DCP's `.metadata` pickle, in both directions."""

import functools
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckpt.core.arrays import DTYPE_NAMES
from ckpt.core.boxes import Box, Shape
from ckpt.core.catalog import Catalog
from ckpt.core.checksums import crc32
from ckpt.core.errors import DamagedError
from ckpt.core.tensors import LazyTensor
from ckpt.formats.codecs import pickling as p
from ckpt.formats.codecs.standins import TorchDType
from ckpt.formats.codecs.unpickle import MAX_PICKLE_BYTES, Record, record, unpickle
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, Manifest
from ckpt.storage.location import Location

METADATA = ".metadata"

_DCP = "torch.distributed.checkpoint.metadata"
_SHARD = "torch.distributed._shard.sharded_tensor.metadata"  # the names here load on every torch since 2.0
_STORAGE_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"
_CLASSES = "Metadata TensorStorageMetadata ChunkStorageMetadata BytesStorageMetadata MetadataIndex StorageMeta"

# Our metadata ends in one more attribute, the CRC of all that precedes it. Stock torch ignores it.
_CRC_KEY, _END = p.string("ckpt_crc32") + b"J", b"ub" + p.STOP


class Properties(Record):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = state[0].numpy


def _ignored(*_: Any) -> None:
    return None


_GLOBALS = {
    **{f"{_DCP}.{name}": record(name) for name in _CLASSES.split()},
    **{f"torch.{name}": TorchDType(name) for name in DTYPE_NAMES},
    _STORAGE_INFO: record("StorageInfo"),
    f"{_DCP}.TensorProperties": Properties,
    f"{_SHARD}.TensorProperties": Properties,
    f"{_DCP}._MEM_FORMAT_ENCODING": _ignored,
    f"{_SHARD}.MEM_FORMAT_ENCODING": _ignored,
    "torch.serialization._get_layout": _ignored,
    "torch.Size": tuple,
    **{f"pathlib.{module}{kind}Path": _ignored for module in ("", "_local.") for kind in ("Posix", "Windows")},
}


def read_metadata(file: Location) -> Any:
    data = file.read_bytes(MAX_PICKLE_BYTES)
    body = len(data) - len(_CRC_KEY) - 4 - len(_END)
    if data[body:].startswith(_CRC_KEY) and data.endswith(_END) and data[body:] != _trailer(data[:body]):
        raise DamagedError(f"{file} is corrupt: it does not match its CRC. Restore it from another copy.")
    return unpickle(data, file, _GLOBALS)


def _trailer(body: bytes) -> bytes:
    return _CRC_KEY + struct.pack("<I", crc32(body)) + _END


class Item(NamedTuple):
    """One stored chunk, or with no box a plain value."""

    key: str
    box: Box | None
    file: str
    offset: int
    length: int


def encode_metadata(catalog: Catalog, items: list[Item], manifest: Manifest) -> bytes:
    boxes: dict[str, list[Box]] = {key: [] for key in catalog.entries}
    for item in items:
        if item.box is not None:
            boxes[item.key].append(item.box)
    encoder = _Encoder()
    paths = (
        p.string(key) + p.tuple_of(p.string(s) if isinstance(s, str) else p.integer(s) for s in path)
        for key, path in catalog.paths.items()
    )
    attributes = {
        "state_dict_metadata": p.dict_of(encoder.entries(catalog, boxes)),
        "planner_data": p.dict_of(paths),
        "storage_data": p.dict_of(encoder.storage(items)),
        "storage_meta": p.NONE,
        "version": p.string("1.0.0"),
        MANIFEST_ATTRIBUTE: p.string(manifest.to_json().decode()),
    }
    head = p.START + p.name(f"{_DCP}.Metadata") + b")\x81}("
    body = b"".join([head, *(p.string(name) + value for name, value in attributes.items())])
    return body + _trailer(body)


_string = functools.lru_cache(maxsize=1 << 14)(p.string)
_name = functools.cache(p.name)


@functools.lru_cache(maxsize=1 << 14)
def _size(shape: Shape) -> bytes:
    return p.call("torch.Size", p.integers(shape))


class _Encoder:
    """Sizes, names and file names repeat from chunk to chunk. Sharing them also halves the time to load."""

    def __init__(self) -> None:
        self._memo = p.Memo()

    def _object(self, cls: str, **fields: bytes) -> bytes:
        memo = self._memo
        head = memo(_name(cls))
        state = [memo(_string(name)) + (memo(value) if len(value) > 9 else value) for name, value in fields.items()]
        return p.instance(head, p.dict_of(state))

    def entries(self, catalog: Catalog, boxes: Mapping[str, list[Box]]) -> Iterator[bytes]:
        for key, entry in catalog.entries.items():
            yield self._memo(_string(key))
            if not isinstance(entry, LazyTensor):
                yield self._object(f"{_DCP}.BytesStorageMetadata")
                continue
            chunks = p.list_of(
                self._object(f"{_DCP}.ChunkStorageMetadata", offsets=_size(box.offsets), sizes=_size(box.sizes))
                for box in boxes[key]
            )
            fields = [p.string("properties"), _properties(entry), p.string("size"), _size(entry.shape)]
            yield p.instance(_name(f"{_DCP}.TensorStorageMetadata"), p.dict_of([*fields, p.string("chunks"), chunks]))

    def storage(self, items: list[Item]) -> Iterator[bytes]:
        for key, box, file, offset, length in items:
            where = {} if box is None else {"offset": _size(box.offsets)}
            yield self._object(f"{_DCP}.MetadataIndex", fqn=_string(key), index=p.NONE, **where)
            yield self._object(
                _STORAGE_INFO, relative_path=_string(file), offset=p.integer(offset), length=p.integer(length)
            )


def _properties(tensor: LazyTensor) -> bytes:
    layout = p.call("torch.serialization._get_layout", p.string("torch.strided"))
    contiguous = p.call(f"{_SHARD}.MEM_FORMAT_ENCODING", p.integer(0))
    state = [p.name(f"torch.{tensor.dtype.name}"), layout, p.FALSE, contiguous, p.FALSE]
    return p.instance(p.name(f"{_SHARD}.TensorProperties"), p.tuple_of(state))
