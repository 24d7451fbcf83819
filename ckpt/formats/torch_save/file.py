"""Reads one `torch.save` file: a zip, or the stream that torch wrote before 1.6."""

from collections.abc import Iterator
from typing import Any

from ckpt.core.blobs import Extent, Payload
from ckpt.core.boxes import Box
from ckpt.core.catalog import Globals, KeyPath, key_of
from ckpt.core.errors import CheckpointError, parsing
from ckpt.core.reader import Reader
from ckpt.core.stored import Chunk, Elements, StoredTensor
from ckpt.core.text import GiB, MiB
from ckpt.formats.codecs import zip_reader
from ckpt.formats.codecs.standins import VALUE_GLOBALS, Storage, View
from ckpt.formats.codecs.trees import IntKey, check_tree, map_leaves
from ckpt.formats.codecs.unpickle import MAX_PICKLE_BYTES, pickle_end, unpickle
from ckpt.formats.manifest import READABLE_COPY, Manifest, parse_manifest
from ckpt.formats.merging import Merger
from ckpt.formats.torch_save.objects import ObjectValue
from ckpt.formats.torch_save.sharded_standins import MARK, SHARDED_GLOBALS, Local, OnMeta
from ckpt.formats.torch_save.values import chunk_of, elements_of
from ckpt.storage.location import Location

_STREAM_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
MAX_STREAM_PICKLES = 256 * MiB


def is_torch(head: bytes) -> bool:
    return head.startswith(zip_reader.MAGIC) or (head.startswith(b"\x80") and _STREAM_MAGIC in head[:24])


class TorchFile:
    def __init__(self, file: Location, size: int, allow: Globals) -> None:
        self.file, self.size, self._allow = file, size, allow
        self.manifest: Manifest | None = None
        self._archive: zip_reader.Archive | None = None
        self._storages: dict[str, Storage] = {}
        self._starts: dict[str, int] = {}
        self._owners: dict[str, str] = {}
        with parsing(file), Reader() as reader:
            is_zip = reader.read(file, 0, len(zip_reader.MAGIC)) == zip_reader.MAGIC
            self._pickled = self._open_zip(reader) if is_zip else self._open_stream(reader)
        self.is_sharded = MARK in self._pickled

    def _open_zip(self, reader: Reader) -> bytes:
        archive = self._archive = zip_reader.Archive(Extent(self.file, 0, self.size), "its pickle", reader)
        if "constants.pkl" in archive.members:
            raise CheckpointError(f"{self.file} is a TorchScript program. Load it, and save its state_dict().")
        archive.check_byte_order()
        if READABLE_COPY in archive.members:
            self.manifest = parse_manifest(archive.read(READABLE_COPY, GiB), self.file)
        return archive.read("data.pkl", MAX_PICKLE_BYTES)

    def _open_stream(self, reader: Reader) -> bytes:
        """Five pickles of unknown length: a magic number, a version, the machine, the object, its storages' order."""
        length = MiB
        while True:
            data, edges = reader.read(self.file, 0, min(length, self.size)), [0]
            try:
                while len(edges) <= 5:
                    edges.append(pickle_end(data, edges[-1]))
                break
            except (EOFError, ValueError):
                if length >= min(self.size, MAX_STREAM_PICKLES):
                    raise
                length *= 4
        if not unpickle(data[edges[2] : edges[3]], self.file, {})["little_endian"]:
            raise CheckpointError(f"{self.file} is big-endian. Save it again on a little-endian machine.")
        self._order, self._data_start = unpickle(data[edges[4] : edges[5]], self.file, {}), edges[5]
        return data[edges[3] : edges[4]]

    def leaves(self) -> list[tuple[KeyPath, Any]]:
        """Taken apart by DCP's rule, so the keys are the ones that `dcp.save` would give."""
        with parsing(self.file):
            tree = unpickle(
                self._pickled, self.file, {**VALUE_GLOBALS, **SHARDED_GLOBALS, **self._allow}, self._storage
            )
            check_tree(tree)
            if self._archive is None:
                self._place_storages()
            tree = list(tree) if type(tree) is tuple else tree
            return list(_flatten((), tree)) if _has_structure(tree) else [] if tree == {} else [(("value",), tree)]

    def _storage(self, pid: tuple[Any, ...]) -> Storage:
        storage = Storage.from_id(pid)
        self._storages.setdefault(storage.name, storage)
        return storage

    def _place_storages(self) -> None:
        position = self._data_start
        for name in self._order:
            self._starts[name] = position + 8  # after its count of elements
            position += 8 + self._storages[name].nbytes
        if position != self.size:
            raise ValueError(f"it has {self.size:,} bytes, where its pickle describes {position:,}")

    def add_to(self, merger: Merger, leaves: list[tuple[KeyPath, Any]], rank: int) -> None:
        with parsing(self.file):
            for path, leaf in leaves:
                key = key_of(path)
                if isinstance(leaf, View):
                    merger.add_whole(
                        path, rank, leaf.dtype, leaf.shape, [self._chunk(key, Box.whole(leaf.shape), leaf, rank)]
                    )
                elif isinstance(leaf, Local):
                    dtype = leaf.parts[0][1].dtype if leaf.parts else leaf.dtype
                    if any(view.dtype != dtype for _, view in leaf.parts):
                        raise ValueError(f"the shards of {key!r} differ in dtype")
                    merger.add_shards(path, dtype, leaf.shape, [self._chunk(key, *part, rank) for part in leaf.parts])
                else:
                    merger.add_value(path, ObjectValue(self._with_tensors(key, leaf)))

    def _with_tensors(self, key: str, tree: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, Local):
                raise CheckpointError(f"{key!r} in {self.file} has a sharded tensor inside a tuple. Save it in a dict.")
            if isinstance(leaf, OnMeta):
                raise CheckpointError(f"{key!r} in {self.file} was saved on the meta device, so it has no values.")
            if not isinstance(leaf, View):
                return leaf
            return StoredTensor(key, leaf.dtype, leaf.shape, [self._chunk(key, Box.whole(leaf.shape), leaf, 0)])

        return map_leaves(tree, convert)

    def _chunk(self, key: str, box: Box, view: View, rank: int) -> Chunk:
        # Views of one storage go by its first key, so that its CRC is checked once and not for each.
        name = view.storage.name
        owner = self._owners.setdefault(name, key)
        if self._archive is None:
            return chunk_of(
                view, Payload(self.file, self._starts[name], self._storages[name].nbytes, None, owner), box, rank
            )
        return _Member(box, rank, self._archive, view, owner)


class _Member(Chunk):
    """Its own header is read on first use: a file has thousands, and each is a request to an object store."""

    __slots__ = ("_archive", "_owner", "_view")

    def __init__(self, box: Box, rank: int, archive: zip_reader.Archive, view: View, owner: str) -> None:
        super().__init__(box, rank, archive.span(f"data/{view.storage.name}"))
        self._archive, self._view, self._owner = archive, view, owner

    def _parse(self, tensor: StoredTensor, reader: Reader) -> Elements:
        with parsing(f"The storage of {tensor.key!r} in {self.extent.blob}"):
            return elements_of(
                self._view, self._archive.using(reader).payload(f"data/{self._view.storage.name}", self._owner)
            )


def _has_structure(node: Any) -> bool:
    if type(node) is list:
        return any(isinstance(item, (View, Local, dict)) or _has_structure(item) for item in node)
    return isinstance(node, dict) and bool(node) and all(type(name) in (str, int) for name in node)


def _flatten(path: KeyPath, node: Any) -> Iterator[tuple[KeyPath, Any]]:
    if not _has_structure(node):
        yield path, node
        return
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _flatten((*path, IntKey(name) if isinstance(node, dict) and type(name) is int else name), child)
