"""Reads one `torch.save` file: a zip, or the stream that torch wrote before 1.6."""

from typing import Any

from ckpt.core.boxes import Box
from ckpt.core.errors import UnsupportedError, parsing
from ckpt.core.reading.blobs import Extent, Payload
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Globals, KeyPath, key_of
from ckpt.core.tensors.stored import Chunk, Elements, StoredTensor
from ckpt.core.text import GiB
from ckpt.formats.codecs import zip_reader
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.formats.codecs.standins import Storage, View, check_tensor_limits, value_globals
from ckpt.formats.codecs.trees import check_tree, map_leaves
from ckpt.formats.codecs.unpickle import MAX_PICKLE_BYTES, unpickle
from ckpt.formats.codecs.unsupported import Unsupported
from ckpt.formats.codecs.values import BARE_STORAGE, chunk_of, elements_of, in_value
from ckpt.formats.manifest import READABLE_COPY, Manifest, parse_manifest
from ckpt.formats.merging import Merger
from ckpt.formats.structure import Structure
from ckpt.formats.torch_save.flatten import Leaves, flatten
from ckpt.formats.torch_save.other_zips import check_is_torch_save
from ckpt.formats.torch_save.sharded_standins import SHARDED_GLOBALS, LocalShards, OnMeta, has_sharded_tensors
from ckpt.formats.torch_save.stream import Stream, is_stream
from ckpt.storage.location import Location

_SHARDED_IN_VALUE = Unsupported("a sharded tensor inside a tuple or another plain value", "save it in a dict")


def is_torch(head: bytes) -> bool:
    """Returns whether a file starts as those of `torch.save` do. Every zip does, and TorchFile refuses the others."""
    return head.startswith(zip_reader.MAGIC) or is_stream(head)


class TorchFile:
    """A file whose pickle has been read, but not yet decoded.

    Attributes:
        manifest: Our manifest, if we wrote the file.
        is_sharded: Whether it has sharded tensors, and so is one rank's file of several.
    """

    def __init__(self, file: Location, size: int, allow: Globals) -> None:
        self.file = file
        self.size = size
        self.manifest: Manifest | None = None
        self._allow = allow
        self._storages: dict[str, Storage] = {}
        self._starts: dict[str, int] = {}  # of the storages in a stream
        self._owners: dict[str, str] = {}
        self._layout: zip_reader.Archive | Stream
        with parsing(file), Reader() as reader:
            if reader.read(file, 0, len(zip_reader.MAGIC)) == zip_reader.MAGIC:
                self._layout = self._open_zip(reader)
                self._pickled = self._layout.read("data.pkl", MAX_PICKLE_BYTES)
            else:
                self._layout = Stream(file, size, reader)
                self._pickled = self._layout.pickled
        self.is_sharded = has_sharded_tensors(self._pickled)

    def _open_zip(self, reader: Reader) -> zip_reader.Archive:
        archive = zip_reader.Archive(Extent(self.file, 0, self.size), "its pickle", reader)
        check_is_torch_save(archive)
        archive.check_byte_order()
        if READABLE_COPY in archive.members:
            self.manifest = parse_manifest(archive.read(READABLE_COPY, GiB), self.file)
        return archive

    def decode(self) -> tuple[Leaves, Structure]:
        """Returns the leaves of the saved object, with stand-ins for its tensors, and its structure."""
        with parsing(self.file):
            # Subclasses of dict are the only allowed classes that are built here, because they are taken apart.
            dicts = {
                name: kind for name, kind in self._allow.items() if isinstance(kind, type) and issubclass(kind, dict)
            }
            allowed = {**value_globals(self._allow), **dicts, **SHARDED_GLOBALS}
            tree = unpickle(self._pickled, self.file, allowed, self._persistent_load)
            check_tree(tree, self.file)
            if isinstance(self._layout, Stream):
                self._starts = self._layout.starts(self._storages)
            value_keys = self.manifest.value_keys if self.manifest else None
            return flatten(tree, None if value_keys is None else set(value_keys))

    def _persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":  # a stream keeps the source code of a module's class beside the class
            return persistent_id[1]
        if isinstance(persistent_id, tuple) and any(persistent_id[5:]):
            raise UnsupportedError(f"{self.file} has storage views from before torch 1.0. Load it, and save it again.")
        storage = Storage.from_id(persistent_id)
        self._storages.setdefault(storage.name, storage)
        return storage

    def add_to(self, merger: Merger, leaves: Leaves, rank: int) -> None:
        """Adds the leaves that `decode` returned as the entries of one rank."""
        with parsing(self.file):
            for path, leaf in leaves:
                if isinstance(leaf, View):
                    chunk = self._chunk(key_of(path), Box.whole(leaf.shape), leaf, rank)
                    merger.add_whole(path, rank, leaf.dtype, leaf.shape, [chunk])
                elif isinstance(leaf, LocalShards):
                    self._add_shards(merger, path, leaf, rank)
                else:
                    self._add_value(merger, path, leaf)

    def _add_shards(self, merger: Merger, path: KeyPath, tensor: LocalShards, rank: int) -> None:
        key = key_of(path)
        dtypes = {view.dtype for _, view in tensor.shards} or {tensor.dtype}
        if len(dtypes) > 1:
            raise ValueError(f"the shards of {key!r} differ in dtype")
        chunks = [self._chunk(key, box, view, rank) for box, view in tensor.shards]
        merger.add_shards(path, dtypes.pop(), tensor.shape, chunks)

    def _add_value(self, merger: Merger, path: KeyPath, value: Any) -> None:
        key = key_of(path)
        unsupported: list[Unsupported] = []

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, View):
                check_tensor_limits(key, self.file, leaf.shape)
                chunk = self._chunk(key, Box.whole(leaf.shape), leaf, 0)
                return in_value(StoredTensor(key, leaf.dtype, leaf.shape, [chunk]), leaf)
            if isinstance(leaf, OnMeta):
                raise UnsupportedError(
                    f"{key!r} in {self.file} was saved on the meta device, so it has no values. "
                    "Save the model after it has been moved to a real device."
                )
            if isinstance(leaf, Unsupported):
                unsupported.append(leaf)
            elif isinstance(leaf, LocalShards):
                unsupported.append(_SHARDED_IN_VALUE)
            elif isinstance(leaf, Storage):
                unsupported.append(BARE_STORAGE)
            return leaf

        tree = map_leaves(value, convert)
        if unsupported:
            merger.add_unsupported(path, unsupported[0])
        else:
            merger.add_value(path, ObjectValue(tree, key))

    def _chunk(self, key: str, box: Box, view: View, rank: int) -> Chunk:
        # Views of one storage go by its first key, so that its CRC is checked once and not for each.
        name = view.storage.name
        owner = self._owners.setdefault(name, key)
        if isinstance(self._layout, Stream):
            payload = Payload(self.file, self._starts[name], self._storages[name].nbytes, None, owner)
            return chunk_of(view, payload, box, rank)
        return _ZipMember(box, rank, self._layout, view, owner)


class _ZipMember(Chunk):
    """A chunk whose zip header is read on first use: a file has thousands, and each is a request to an object store."""

    __slots__ = ("_archive", "_owner", "_view")

    def __init__(self, box: Box, rank: int, archive: zip_reader.Archive, view: View, owner: str) -> None:
        super().__init__(box, rank, archive.span(f"data/{view.storage.name}"))
        self._archive = archive
        self._view = view
        self._owner = owner

    def _parse(self, tensor: StoredTensor, reader: Reader) -> Elements:
        with parsing(f"The storage of {tensor.key!r} in {self.extent.blob}"):
            payload = self._archive.using(reader).payload(f"data/{self._view.storage.name}", self._owner)
            return elements_of(self._view, payload)
