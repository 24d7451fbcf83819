"""Plain values that are stored as a `torch.save` zip of their own, as DCP stores them."""

import collections
from typing import Any, NoReturn

from ckpt.core.arrays import BYTE, Array
from ckpt.core.boxes import Box
from ckpt.core.errors import CheckpointError, DamagedError, parsing
from ckpt.core.reading.blobs import Extent, MemoryBlob, Payload
from ckpt.core.reading.checksums import mismatch
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Globals, SparseParts, Value
from ckpt.core.tensors.stored import Chunk, Elements, StoredTensor
from ckpt.formats.codecs.calls import deferred
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.formats.codecs.standins import PARAMETER, Storage, View, check_tensor_limits, value_globals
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


def in_value(tensor: StoredTensor, view: View) -> Any:
    """Returns the node for a tensor inside a plain value. There, unlike as an entry, a Parameter stays one."""
    if PARAMETER not in view.extras:
        return tensor
    return deferred("torch._utils._rebuild_parameter")(tensor, view.requires_grad, collections.OrderedDict())


class PickledValue(Value):
    """A value that is copied as opaque bytes, and decoded only when somebody asks for it."""

    def __init__(self, key: str, stored: Extent, decompressed: Decompressed | None = None) -> None:
        self.key = key
        self.stored = stored
        self._decompressed = decompressed
        self._opened: Archive | None = None

    @staticmethod
    def of_bytes(key: str, data: bytes) -> "PickledValue":
        return PickledValue(key, Extent(MemoryBlob(data, "memory"), 0, len(data)))

    @property
    def is_compressed(self) -> bool:
        return self._decompressed is not None

    def _zip(self) -> Extent:
        return self._decompressed.extent if self._decompressed else self.stored

    def decode(self, reader: Reader, allow: Globals) -> Any:
        tree = self.load(reader, value_globals(allow))
        with parsing(self._description()):
            check_tree(tree, self._description())
            return map_leaves(tree, lambda leaf: self._converted(leaf, reader))

    def sparse_parts(self, reader: Reader) -> SparseParts | None:
        try:
            tree = self.decode(reader, {})
        except DamagedError:
            raise
        except CheckpointError:  # it has a class of the user's, which a sparse tensor does not need
            return None
        return ObjectValue(tree, self.key).sparse_parts(reader)

    def load(self, reader: Reader, allowed: Globals) -> Any:
        """Returns what its pickle builds out of these callables. Storages are stand-ins."""
        with parsing(self._description()):
            pickled = self._archive(reader).read("data.pkl", MAX_PICKLE_BYTES)
            return unpickle(pickled, self._description(), allowed, Storage.from_id)

    def read_storage(self, storage: Storage, context: Context) -> Array:
        """Returns the bytes of a storage that its pickle refers to."""
        view = View(storage, BYTE, 0, (storage.nbytes,), (1,), conjugated=False, negated=False)
        return self._tensor(view, context.reader).numpy(context)

    def refuse(self, content: Unsupported) -> NoReturn:
        """Raises the error for something inside it that cannot be read."""
        UnsupportedValue(self.key, self.stored.blob, content).refuse()

    def _description(self) -> str:
        return f"The value {self.key!r} in {self._zip().blob}"

    def _archive(self, reader: Reader) -> Archive:
        if self._opened is None:
            self._opened = Archive(self._zip(), self.key, reader)
        return self._opened.using(reader)

    def _converted(self, leaf: Any, reader: Reader) -> Any:
        """Returns a view as a lazy tensor, and any other leaf as it is."""
        if isinstance(leaf, Storage):
            self.refuse(BARE_STORAGE)
        if isinstance(leaf, Unsupported):
            self.refuse(leaf)
        return in_value(self._tensor(leaf, reader), leaf) if isinstance(leaf, View) else leaf

    def _tensor(self, view: View, reader: Reader) -> StoredTensor:
        check_tensor_limits(self.key, self.stored.blob, view.shape)
        payload = self._archive(reader).payload(f"data/{view.storage.name}")
        return StoredTensor(self.key, view.dtype, view.shape, [chunk_of(view, payload, Box.whole(view.shape), 0)])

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
