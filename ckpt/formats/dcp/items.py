"""The items of DCP's data files. Each is a `torch.save` zip of one chunk, or a part of a safetensors blob."""

from __future__ import annotations

from ckpt.core.arrays import DType
from ckpt.core.boxes import Shape, row_major
from ckpt.core.errors import parsing
from ckpt.core.reading.blobs import Blob, Payload
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Globals
from ckpt.core.tensors.stored import Chunk, Elements, StoredTensor
from ckpt.core.text import KiB, format_shape
from ckpt.formats.codecs.standins import VALUE_GLOBALS, Storage, View
from ckpt.formats.codecs.streams import Decompressed, zstd
from ckpt.formats.codecs.unpickle import MAX_PICKLE_BYTES, unpickle
from ckpt.formats.codecs.unsupported import Unsupported, UnsupportedValue
from ckpt.formats.codecs.values import elements_of
from ckpt.formats.codecs.zip_reader import Archive
from ckpt.formats.codecs.zip_template import ZipTemplate
from ckpt.formats.safetensors.header import Header, read_header
from ckpt.storage.location import Location

_TINY_ITEM = 64 * KiB
_MAX_TEMPLATES = 10_000


class ItemCache:
    """What the items of one opened checkpoint have in common, parsed once.

    Attributes:
        templates: of tiny items, by their length, shape and dtype.
    """

    def __init__(self, allow: Globals) -> None:
        self.templates: dict[tuple[int, Shape, DType], ZipTemplate] = {}
        self._allow = allow
        self._views: dict[bytes, View] = {}
        self._headers: dict[tuple[Blob, int], Header] = {}

    def view(self, pickled: bytes, key: str, blob: Blob) -> View:
        """Returns the tensor in an item's pickle. Chunks of equal shape have equal pickles."""
        if pickled in self._views:
            return self._views[pickled]
        view = unpickle(pickled, f"The item of {key!r} in {blob}", {**VALUE_GLOBALS, **self._allow}, Storage.from_id)
        if isinstance(view, Unsupported):
            UnsupportedValue(key, blob, view).refuse()
        if not isinstance(view, View):
            raise ValueError("it is not a tensor")
        if len(pickled) <= _TINY_ITEM:
            self._views[pickled] = view
        return view

    def header(self, blob: Blob, start: int, reader: Reader) -> Header:
        """Returns the safetensors header that all the items of a file share."""
        if (blob, start) not in self._headers:
            header = read_header(blob, start, reader)
            # DCP writes the tensors last. They have no checksum, so only the size shows that they have been shifted.
            if isinstance(blob, Location) and blob.size() > header.stop:
                raise ValueError("the file has bytes after its last tensor")
            self._headers[blob, start] = header
        return self._headers[blob, start]


class StoredItem(Chunk):
    """A chunk whose headers are parsed on first use. Set `cache` after making one, which is faster than passing it."""

    __slots__ = ("cache",)
    cache: ItemCache

    def checked_bytes(self, tensor: StoredTensor, reader: Reader) -> memoryview | None:
        _, start, stop = self.extent
        template = self.cache.templates.get((stop - start, self.box.sizes, tensor.dtype))
        return template.payload_of(reader.hold(self.extent)) if template else None

    def _parse(self, tensor: StoredTensor, reader: Reader) -> Elements:
        blob, start, stop = self.extent
        with parsing(f"The item of {tensor.key!r} in {blob}"):
            # Nothing marks SerializationFormat.SAFETENSORS, but a zip is always longer than its payload.
            if stop - start == self.box.numel * tensor.dtype.itemsize:
                dtype, shape, extent = self.cache.header(blob, start, reader).tensors[tensor.key]
                self._check(tensor, dtype, shape)
                payload = Payload(blob, extent.start, extent.stop - extent.start, None, tensor.key)
                return Elements(payload, row_major(shape))
            is_held = reader.holds_tiny_chunks and stop - start <= _TINY_ITEM
            data = reader.hold(self.extent) if is_held else None
            archive = Archive(self.extent, tensor.key, reader)
            elements = self._parse_zip(archive, tensor)
            if data is not None:
                self._keep_template(bytes(data), archive, elements, tensor.dtype)
            return elements

    def _keep_template(self, data: bytes, archive: Archive, elements: Elements, dtype: DType) -> None:
        """Lets `checked_bytes` take the items that are like this one, if it is an ordinary one."""
        name = (len(data), self.box.sizes, dtype)
        member = archive.members.get("data/0")
        if name in self.cache.templates or len(self.cache.templates) >= _MAX_TEMPLATES or member is None:
            return
        payload = archive.payload("data/0")
        start = payload.start - self.extent.start
        members = list(archive.members.values())
        is_row_major = elements == Elements(payload, row_major(self.box.sizes))
        is_whole = payload.blob is self.extent.blob and payload.size == self.box.numel * dtype.itemsize
        parsed = [archive.members[name] for name in ("data.pkl", "byteorder") if name in archive.members]
        is_in_order = all(one.header + one.stored_size < member.header for one in parsed)
        if is_row_major and is_whole and is_in_order and start + payload.size <= members[0].record:
            self.cache.templates[name] = ZipTemplate(data, members, member, start)

    def _parse_zip(self, archive: Archive, tensor: StoredTensor) -> Elements:
        view = self.cache.view(archive.read("data.pkl", MAX_PICKLE_BYTES), tensor.key, archive.extent.blob)
        archive.check_byte_order()
        if self.box.numel:
            self._check(tensor, view.dtype, view.shape)
        return elements_of(view, archive.payload(f"data/{view.storage.name}"))

    def _check(self, tensor: StoredTensor, dtype: DType, shape: Shape) -> None:
        if (dtype, shape) != (tensor.dtype, self.box.sizes):
            wanted = f"{format_shape(self.box.sizes)} {tensor.dtype}"
            raise ValueError(f"it holds {format_shape(shape)} {dtype}, where the metadata says {wanted}")


class CompressedItem(StoredItem):
    """An item that was written through DCP's `ZStandard` extension."""

    __slots__ = ()

    def _parse(self, tensor: StoredTensor, reader: Reader) -> Elements:
        with parsing(f"The item of {tensor.key!r} in {self.extent.blob}"):
            return self._parse_zip(Archive(Decompressed(self.extent, zstd).extent, tensor.key, reader), tensor)
