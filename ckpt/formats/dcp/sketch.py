"""What one rank tells the others of a DCP folder, so that they need not read its metadata."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt.core.arrays import dtype_named
from ckpt.core.boxes import Box, Shape
from ckpt.core.errors import DamagedError, SourceChangedError
from ckpt.core.reading.blobs import Extent
from ckpt.core.tensors.catalog import Catalog, Entry, Globals, KeyPath, Value
from ckpt.core.tensors.sketched import SketchedTensor, TensorSketch
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.formats.codecs.streams import Decompressed, zstd
from ckpt.formats.codecs.unsupported import Unsupported, UnsupportedValue, unsupported_notes
from ckpt.formats.codecs.values import PickledValue
from ckpt.formats.dcp.items import CompressedItem, ItemCache, StoredItem
from ckpt.formats.dcp.reader import markers_of, read_dcp
from ckpt.formats.manifest import Manifest
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.storage.store import Info

# These two are plain tuples, which are made and pickled several times as fast as named ones.
Place = tuple[str, int, int, bool]  # a file's name, the start and the stop in it, and whether the item is compressed
ChunkRecord = tuple[Shape, Shape, int, Place]  # offsets, sizes and rank


class Version(NamedTuple):
    """A folder, with the name, size and stamp of each metadata file. Ranks that find the same one see the same save."""

    folder: str
    markers: tuple[tuple[str, int, str], ...]

    @staticmethod
    def of(folder: Location, listing: Mapping[str, Info]) -> Version:
        markers = tuple((name, listing[name].size, listing[name].stamp) for name in markers_of(folder, listing))
        return Version(str(folder), markers)


class _Listed(NamedTuple):
    """A tensor that is sent with all its chunks."""

    dtype: str
    shape: Shape
    chunks: list[ChunkRecord]


@dataclass(frozen=True, kw_only=True)
class Sketch:
    """A DCP folder's `Source` as plain data, without the chunks of its sharded tensors.

    Attributes:
        entries: for a plain value, the place of each rank's copy.
    """

    entries: dict[str, TensorSketch | _Listed | list[Place] | Unsupported]
    paths: Mapping[str, KeyPath]
    markers: list[str]
    data_files: dict[str, int]
    world_size: int
    manifest: Manifest | None

    @staticmethod
    def of(source: Source) -> Sketch:
        return Sketch(
            entries={key: _describe(key, source) for key in source.catalog.entries},
            paths=source.catalog.paths,
            markers=source.markers,
            data_files=source.data_files,
            world_size=source.world_size,
            manifest=source.manifest,
        )


@dataclass
class Sketches:
    """While it is in use, it stands between this thread and the metadata of every DCP folder: parts and parents too.

    Attributes:
        given: what another rank has read.
        read: what this rank had to read by itself.
    """

    given: Mapping[Version, Sketch] = field(default_factory=dict)
    read: dict[Version, Source] = field(default_factory=dict)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def for_others(self) -> dict[Version, Sketch]:
        """Returns the sketches of what was read. A record has no room for a data file's subfolder."""
        flat = [item for item in self.read.items() if not any("/" in name for name in item[1].data_files)]
        return {version: Sketch.of(source) for version, source in flat}


_in_use: ContextVar[Sketches | None] = ContextVar("sketches", default=None)


def open_dcp(folder: Location, allow: Globals) -> Source:
    """Returns the checkpoint in a folder, from its sketch if this rank has that, and otherwise from its metadata."""
    listing = folder.children()
    sketches = _in_use.get()
    if sketches is None:
        return read_dcp(folder, listing, allow)
    version = Version.of(folder, listing)
    if version in sketches.given:
        return _SketchedFolder(folder, version, sketches.given[version], allow).source()
    sketches.read[version] = read_dcp(folder, listing, allow)
    return sketches.read[version]


def chunk_record(chunk: Chunk) -> ChunkRecord:
    return (*chunk.box, chunk.rank, _place(chunk.extent, isinstance(chunk, CompressedItem)))


def _place(extent: Extent, is_compressed: bool) -> Place:
    file, start, stop = extent
    assert isinstance(file, Location)
    return file.path.rpartition("/")[2], start, stop, is_compressed


def _describe(key: str, source: Source) -> TensorSketch | _Listed | list[Place] | Unsupported:
    entry = source.catalog.entries[key]
    if isinstance(entry, UnsupportedValue):
        return entry.content
    if not isinstance(entry, StoredTensor):
        copies = [copy for copy in source.value_replicas[key] if isinstance(copy, PickledValue)]
        return [_place(copy.stored, copy.is_compressed) for copy in copies]
    # Which of a delta's chunks a rank needs shows only as it reads the ids.
    is_delta = source.manifest is not None and source.manifest.delta is not None
    if not is_delta and _is_divided(entry):
        return TensorSketch.of(entry)
    return _Listed(entry.dtype.name, entry.shape, [chunk_record(chunk) for chunk in entry.all_chunks()])


def _is_divided(tensor: StoredTensor) -> bool:
    """Whether a rank can do with some of its chunks. All ranks look at replicas, and at a counter of each shard."""
    if len(tensor.chunks) < 2 or tensor.replicas or tensor.shape == (len(tensor.chunks),):
        return False
    try:
        tensor.check_coverage()
    except DamagedError:  # which concerns only the ranks that load this key
        return False
    return True


class _SketchedFolder:
    """Makes a source from a sketch, with this rank's own way to the files."""

    def __init__(self, folder: Location, version: Version, sketch: Sketch, allow: Globals) -> None:
        self._folder = folder
        self._version = version
        self._sketch = sketch
        self._allow = allow
        self._cache = ItemCache(allow)
        self._file = functools.cache(folder.__truediv__)
        self._lock = threading.Lock()
        self._whole: Source | None = None

    def source(self) -> Source:
        sketch = self._sketch
        entries: dict[str, Entry] = {}
        values: dict[str, list[Value]] = {}
        for key, entry in sketch.entries.items():
            if isinstance(entry, TensorSketch):
                entries[key] = SketchedTensor(entry, self._chunk, functools.partial(self._read_whole, key))
            elif isinstance(entry, _Listed):
                chunks = map(self._chunk, entry.chunks)
                is_banded = sketch.manifest is not None
                entries[key] = StoredTensor(key, dtype_named(entry.dtype), entry.shape, chunks, is_banded)
            elif isinstance(entry, Unsupported):
                values[key] = [UnsupportedValue(key, self._folder, entry)]
                entries[key] = values[key][0]
            else:
                values[key] = [self._value(key, place) for place in entry]
                entries[key] = values[key][0]
        catalog = Catalog(entries, sketch.paths)
        return Source(
            "dcp",
            self._folder,
            catalog,
            sketch.markers,
            sketch.data_files,
            sketch.world_size,
            sketch.manifest,
            value_replicas=values,
            notes=unsupported_notes(catalog),
        )

    def _chunk(self, record: ChunkRecord) -> Chunk:
        offsets, sizes, rank, (name, start, stop, is_compressed) = record
        kind = CompressedItem if is_compressed else StoredItem
        item = kind(Box(offsets, sizes), rank, Extent(self._file(name), start, stop))
        item.cache = self._cache
        return item

    def _value(self, key: str, place: Place) -> Value:
        name, start, stop, is_compressed = place
        extent = Extent(self._file(name), start, stop)
        return PickledValue(key, extent, Decompressed(extent, zstd) if is_compressed else None)

    def _read_whole(self, key: str) -> StoredTensor:
        with self._lock:
            if self._whole is None:
                self._whole = self._read_metadata()
        tensor = self._whole.catalog.entries[key]
        assert isinstance(tensor, StoredTensor)
        return tensor

    def _read_metadata(self) -> Source:
        source = read_dcp(self._folder, self._sketch.markers, self._allow)
        if Version.of(self._folder, self._folder.children()) != self._version:
            raise SourceChangedError(
                f"{self._folder} changed while it was read, so the result could mix two saves. "
                "Run it again once nothing writes there, or work on a step that is not saved again."
            )
        return source
