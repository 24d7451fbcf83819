"""Plain values that are stored as a `torch.save` zip of their own, as DCP stores them."""

from collections.abc import Callable
from typing import Any

from ckpt.core.arrays import BYTE
from ckpt.core.blobs import Extent, MemoryBlob, Payload
from ckpt.core.boxes import Box
from ckpt.core.catalog import Globals, Value
from ckpt.core.checksums import mismatch
from ckpt.core.errors import parsing
from ckpt.core.reader import Reader
from ckpt.core.stored import Chunk, Elements, StoredTensor
from ckpt.formats.codecs.standins import VALUE_GLOBALS, Storage, View
from ckpt.formats.codecs.trees import check_tree, map_leaves
from ckpt.formats.codecs.unpickle import MAX_PICKLE_BYTES, unpickle
from ckpt.formats.codecs.zip_reader import Archive
from ckpt.formats.codecs.zstd import Decompressed


def elements_of(view: View, payload: Payload) -> Elements:
    if payload.size < view.storage.nbytes:
        raise ValueError(f"storage {view.storage.name} has {payload.size} bytes of its {view.storage.nbytes}")
    return Elements(payload, view.strides, view.offset, view.conjugated, view.negated)


def chunk_of(view: View, payload: Payload, box: Box, rank: int) -> Chunk:
    extent = Extent(payload.blob, payload.start, payload.start + payload.size)
    return Chunk(box, rank, extent, elements_of(view, payload))


def with_tensors(tree: Any, key: str, payload_of: Callable[[Storage], Payload]) -> Any:
    """Turns the views in an unpickled object into lazy tensors."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, View):
            return leaf
        chunk = chunk_of(leaf, payload_of(leaf.storage), Box.whole(leaf.shape), 0)
        return StoredTensor(key, leaf.dtype, leaf.shape, [chunk])

    return map_leaves(tree, convert)


class PickledValue(Value):
    """Copied as opaque bytes, and decoded only when somebody asks for it."""

    def __init__(self, key: str, stored: Extent, decompressed: Decompressed | None = None) -> None:
        self.key, self.stored, self._decompressed = key, stored, decompressed

    @staticmethod
    def of_bytes(key: str, data: bytes) -> "PickledValue":
        return PickledValue(key, Extent(MemoryBlob(data, "memory"), 0, len(data)))

    def _zip(self) -> Extent:
        return self._decompressed.extent if self._decompressed else self.stored

    def decode(self, reader: Reader, allow: Globals) -> Any:
        extent = self._zip()
        what = f"The value {self.key!r} in {extent.blob}"
        with parsing(what):
            archive = Archive(extent, self.key, reader)
            pickled = archive.read("data.pkl", MAX_PICKLE_BYTES)
            tree = unpickle(pickled, what, {**VALUE_GLOBALS, **allow}, Storage.from_id)
            check_tree(tree)
            return with_tensors(tree, self.key, lambda storage: archive.payload(f"data/{storage.name}"))

    def encoded(self) -> StoredTensor:
        extent = self._zip()
        shape = (extent.stop - extent.start,)
        return StoredTensor(self.key, BYTE, shape, [_OpaqueChunk(Box.whole(shape), 0, extent)])


class _OpaqueChunk(Chunk):
    """A whole zip as bytes. No checksum covers all of it, so its members are checked before it is copied."""

    def _parse(self, tensor: StoredTensor, reader: Reader) -> Elements:
        blob, start, stop = self.extent
        with parsing(f"The value {tensor.key!r} in {blob}"):
            archive = Archive(self.extent, tensor.key, reader)
            for payload in map(archive.payload, dict.fromkeys(["data.pkl", *archive.members])):
                if payload.crc not in (None, reader.crc(blob, payload.start, payload.start + payload.size)):
                    raise mismatch(payload)
        return Elements(Payload(blob, start, stop - start, None, tensor.key), (1,))
