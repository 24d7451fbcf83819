"""DCP's `.metadata` pickle, in both directions."""

import functools
import pickle
import pickletools
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from ckpt.core.boxes import Box, Shape
from ckpt.core.errors import DamagedError, parsing
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Catalog, Globals, KeyPath
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.deltas.records import ParentRecord
from ckpt.formats.codecs import pickling
from ckpt.formats.codecs.standins import VALUE_GLOBALS, Record, record
from ckpt.formats.codecs.unpickle import MAX_PICKLE_BYTES, unpickle
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, Manifest
from ckpt.storage.location import Location

METADATA = ".metadata"

_DCP = "torch.distributed.checkpoint.metadata"
_SHARD = "torch.distributed._shard.sharded_tensor.metadata"  # the names here load on every torch since 2.0
_STORAGE_INFO = "torch.distributed.checkpoint.filesystem._StorageInfo"
_CLASSES = "Metadata TensorStorageMetadata ChunkStorageMetadata BytesStorageMetadata MetadataIndex StorageMeta"

# Our metadata ends in one more attribute, the CRC of all that precedes it. Stock torch ignores it.
_CRC_KEY = pickling.string("ckpt_crc32") + b"J"
_END = b"ub" + pickling.STOP
_MEMO_ABOVE = 9  # bytes; for a shorter value, a memo entry would save nothing

# A delta's metadata begins by asking torch for a layout that does not exist. So stock DCP fails whichever keys it
# wants, with this text. The parent's record follows, for those who need no more than that.
_DELTA_ADVICE = "This is a delta checkpoint. Load it with ckpt.load, or make it whole with `ckpt convert`."
_DELTA_HEAD = pickling.call("torch.serialization._get_layout", pickling.string(_DELTA_ADVICE)) + pickle.POP
_MAX_HEAD_BYTES = 1 << 14


class Properties(Record):
    """Stands in for `TensorProperties`, of which only the dtype matters."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = state[0]


def _ignored(*_: Any) -> None:
    return None


_GLOBALS = {
    **{f"{_DCP}.{name}": record(name) for name in _CLASSES.split()},
    _STORAGE_INFO: record("StorageInfo"),
    f"{_DCP}.TensorProperties": Properties,
    f"{_SHARD}.TensorProperties": Properties,
    f"{_DCP}._MEM_FORMAT_ENCODING": _ignored,
    f"{_SHARD}.MEM_FORMAT_ENCODING": _ignored,
    "torch.serialization._get_layout": _ignored,
    "torch.Size": tuple,
}


def read_metadata(file: Location, allow: Globals) -> Any:
    """Returns the `Metadata` in a file, made of stand-ins. A planner may have put any plain value into it."""
    data = file.read_bytes(MAX_PICKLE_BYTES)
    body_size = len(data) - len(_CRC_KEY) - 4 - len(_END)
    trailer = data[body_size:]
    if trailer.startswith(_CRC_KEY) and trailer.endswith(_END) and trailer != _trailer(data[:body_size]):
        raise DamagedError(f"{file} is corrupt: it does not match its CRC. Restore it from another copy.")
    return unpickle(data, file, {**allow, **VALUE_GLOBALS, **_GLOBALS})


def _trailer(body: bytes) -> bytes:
    return _CRC_KEY + struct.pack("<I", crc32(body)) + _END


class Item(NamedTuple):
    """One stored chunk, or with no box a plain value."""

    key: str
    box: Box | None
    file: str
    offset: int
    length: int


class EncodedChunks(NamedTuple):
    """The bulk of a `.metadata`, which stays the same for as long as the keys and the places of their chunks do.

    Attributes:
        entries, paths: the pickles of two attributes.
        storage: the chunks' keys and values in a third. Its only texts are field names, file names and short keys.
        slots: how many of the pickle's memo these take.
    """

    entries: bytes
    paths: bytes
    storage: bytes
    slots: int

    def with_save_id(self, save_id: str) -> "EncodedChunks":
        """Returns the same for one save, if the files were named by `without_save_id`."""
        return self._replace(storage=self.storage.replace(_blank(save_id).encode(), save_id.encode()))


def without_save_id(items: list[Item], save_id: str) -> list[Item]:
    """Returns the items with a blank in their files' names, so that those of two saves can be equal."""
    names = {name: name.replace(save_id, _blank(save_id), 1) for name in {item.file for item in items}}
    return [Item(key, box, names[file], offset, length) for key, box, file, offset, length in items]


def _blank(save_id: str) -> str:
    """It is longer than a short key, and than any number in the pickle."""
    return "#" * len(save_id)


def encode_chunks(catalog: Catalog, items: list[Item]) -> EncodedChunks:
    """Encodes the catalog's keys, and those of the items that are chunks."""
    chunks = [item for item in items if item.box is not None]
    boxes: dict[str, list[Box]] = {key: [] for key in catalog.entries}
    for item in chunks:
        assert item.box is not None
        boxes[item.key].append(item.box)
    memo = pickling.Memo()
    encoder = _Encoder(memo)
    return EncodedChunks(
        entries=pickling.dict_of(encoder.entries(catalog, boxes)),
        paths=pickling.dict_of(pickling.string(key) + _path(path) for key, path in catalog.paths.items()),
        storage=b"".join(encoder.storage(chunks)),
        slots=memo.next_slot,
    )


def encode_metadata(chunks: EncodedChunks, items: list[Item], manifest: Manifest) -> bytes:
    """Returns a `.metadata` that stock DCP reads, with the manifest and a CRC as attributes of our own.

    Of the items, it takes the plain values.
    """
    values = _Encoder(pickling.Memo(first_slot=chunks.slots)).storage([item for item in items if item.box is None])
    attributes = {
        "state_dict_metadata": chunks.entries,
        "planner_data": chunks.paths,
        "storage_data": pickling.dict_of([chunks.storage, *values]),
        "storage_meta": pickling.NONE,
        "version": pickling.string("1.0.0"),
        MANIFEST_ATTRIBUTE: pickling.string(manifest.to_json().decode()),
    }
    head = pickling.START + _delta_head(manifest) + pickling.name(f"{_DCP}.Metadata") + b")\x81}("
    body = b"".join([head, *(pickling.string(name) + value for name, value in attributes.items())])
    return body + _trailer(body)


def _delta_head(manifest: Manifest) -> bytes:
    if manifest.delta is None:
        return b""
    parent = pickling.string(msgspec.json.encode(manifest.delta.parent).decode())
    return _DELTA_HEAD + parent + pickle.POP


def parent_in(file: Location, size: int) -> ParentRecord | None:
    """Returns the parent that a `.metadata` of this size names, or None if it is no delta's. It reads its start."""
    with Reader() as reader:
        head = reader.read(file, 0, min(size, _MAX_HEAD_BYTES))
    if not head.startswith(pickling.START + _DELTA_HEAD):
        return None
    with parsing(file):
        _, text, _ = next(pickletools.genops(head.removeprefix(pickling.START + _DELTA_HEAD)))
        return msgspec.json.decode(str(text), type=ParentRecord)


def _path(path: KeyPath) -> bytes:
    steps = [pickling.string(step) if isinstance(step, str) else pickling.integer(step) for step in path]
    return pickling.tuple_of(steps)


_string = functools.lru_cache(maxsize=1 << 14)(pickling.string)
_name = functools.cache(pickling.name)


@functools.lru_cache(maxsize=1 << 14)
def _size(shape: Shape) -> bytes:
    return pickling.call("torch.Size", pickling.integers(shape))


class _Encoder:
    """Sizes, names and file names repeat from chunk to chunk. Sharing them also halves the time to load."""

    def __init__(self, memo: pickling.Memo) -> None:
        self._memo = memo

    def _object(self, cls: str, **fields: bytes) -> bytes:
        memo = self._memo
        head = memo(_name(cls))
        state = []
        for name, value in fields.items():
            state.append(memo(_string(name)))
            state.append(memo(value) if len(value) > _MEMO_ABOVE else value)
        return pickling.instance(head, pickling.dict_of(state))

    def entries(self, catalog: Catalog, boxes: Mapping[str, list[Box]]) -> Iterator[bytes]:
        for key, entry in catalog.entries.items():
            yield self._memo(_string(key))
            if not isinstance(entry, LazyTensor):
                yield self._object(f"{_DCP}.BytesStorageMetadata")
                continue
            chunks = pickling.list_of(
                self._object(f"{_DCP}.ChunkStorageMetadata", offsets=_size(box.offsets), sizes=_size(box.sizes))
                for box in boxes[key]
            )
            fields = {"properties": _properties(entry), "size": _size(entry.shape), "chunks": chunks}
            state = pickling.dict_of(_string(name) + value for name, value in fields.items())
            yield pickling.instance(_name(f"{_DCP}.TensorStorageMetadata"), state)

    def storage(self, items: list[Item]) -> Iterator[bytes]:
        for key, box, file, offset, length in items:
            where = {} if box is None else {"offset": _size(box.offsets)}
            yield self._object(f"{_DCP}.MetadataIndex", fqn=_string(key), index=pickling.NONE, **where)
            yield self._object(
                _STORAGE_INFO,
                relative_path=_string(file),
                offset=pickling.integer(offset),
                length=pickling.integer(length),
            )


def _properties(tensor: LazyTensor) -> bytes:
    layout = pickling.call("torch.serialization._get_layout", pickling.string("torch.strided"))
    contiguous = pickling.call(f"{_SHARD}.MEM_FORMAT_ENCODING", pickling.integer(0))
    state = [pickling.name(f"torch.{tensor.dtype.name}"), layout, pickling.FALSE, contiguous, pickling.FALSE]
    return pickling.instance(pickling.name(f"{_SHARD}.TensorProperties"), pickling.tuple_of(state))
