"""Plain values that are stored as a `torch.save` zip of their own, as DCP stores them."""

from typing import Any

from ckpt.core.arrays import BYTE
from ckpt.core.blobs import Extent, MemoryBlob, Payload
from ckpt.core.boxes import Box
from ckpt.core.catalog import Globals, Value
from ckpt.core.checksums import mismatch
from ckpt.core.errors import parsing
from ckpt.core.reader import Reader
from ckpt.core.stored import Chunk, Elements, StoredTensor
from ckpt.formats.codecs.standins import VALUE_GLOBALS, Storage, View, check_tensor_limits
from ckpt.formats.codecs.streams import Decompressed
from ckpt.formats.codecs.trees import check_tree, map_leaves
from ckpt.formats.codecs.unpickle import MAX_PICKLE_BYTES, unpickle
from ckpt.formats.codecs.unsupported import Unsupported, UnsupportedValue
from ckpt.formats.codecs.zip_reader import Archive

BARE_STORAGE = Unsupported("a storage without a tensor")


def elements_of(view: View, payload: Payload) -> Elements:
    """Returns where a view's elements lie in the payload of its storage. Use it inside `parsing()`."""
    if payload.size < view.storage.nbytes:
        raise ValueError(f"storage {view.storage.name} has {payload.size} bytes of its {view.storage.nbytes}")
    return Elements(payload, view.strides, view.offset, view.conjugated, view.negated)


def chunk_of(view: View, payload: Payload, box: Box, rank: int) -> Chunk:
    """Returns a view as the chunk that holds this box of a tensor."""
    extent = Extent(payload.blob, payload.start, payload.start + payload.size)
    return Chunk(box, rank, extent, elements_of(view, payload))


class PickledValue(Value):
    """A value that is copied as opaque bytes, and decoded only when somebody asks for it."""

    def __init__(self, key: str, stored: Extent, decompressed: Decompressed | None = None) -> None:
        self.key = key
        self.stored = stored
        self._decompressed = decompressed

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
            check_tree(tree, what)
            return map_leaves(tree, lambda leaf: self._converted(leaf, archive))

    def _converted(self, leaf: Any, archive: Archive) -> Any:
        """Returns a view as a lazy tensor, and any other leaf as it is."""
        if isinstance(leaf, Storage):
            leaf = BARE_STORAGE
        if isinstance(leaf, Unsupported):
            UnsupportedValue(self.key, self.stored.blob, leaf).refuse()
        if not isinstance(leaf, View):
            return leaf
        check_tensor_limits(self.key, self.stored.blob, leaf.shape)
        chunk = chunk_of(leaf, archive.payload(f"data/{leaf.storage.name}"), Box.whole(leaf.shape), 0)
        return StoredTensor(self.key, leaf.dtype, leaf.shape, [chunk])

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
            if "data.pkl" not in archive.members or len(archive.members) != len(archive.names):
                raise ValueError("its zip has no pickle, or a misplaced member")
            for name in archive.members:
                payload = archive.payload(name)
                if payload.crc not in (None, reader.crc(payload.blob, payload.start, payload.start + payload.size)):
                    raise mismatch(payload)
        return Elements(Payload(blob, start, stop - start, None, tensor.key), (1,))
