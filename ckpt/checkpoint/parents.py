"""The link from a delta to its parent."""

from __future__ import annotations

import functools
import math
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ckpt.checkpoint.folder import FolderListing
from ckpt.checkpoint.identity import content_id, has_id
from ckpt.checkpoint.outlines import recall, remember
from ckpt.core.boxes import tiles_exactly
from ckpt.core.errors import (
    DamagedError,
    IncompleteError,
    MissingFileError,
    NotACheckpointError,
    SourceChangedError,
    UsageError,
    parsing,
)
from ckpt.core.tensors.catalog import Catalog, Entry
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.stored import StoredTensor
from ckpt.deltas.patched import Layer, Patched
from ckpt.deltas.records import ID, DeltaRecord, FamilyRecord, ParentRecord, band_count
from ckpt.formats.dcp.metadata import METADATA, parent_in
from ckpt.formats.manifest import fits_json
from ckpt.formats.names import MOVING, abandoned_name, is_scratch
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.storage.store import Info

Read = Callable[[Location], Source]


class StoredParent:
    """A delta's `Parent` as it lies in a store. It is opened when it is first needed.

    Args:
        child: the delta's folder.
        record: how the delta names it.
        read: opens a checkpoint in any format.
    """

    def __init__(self, child: Location, record: ParentRecord, read: Read) -> None:
        self.child = child
        self.record = record
        self.location = parent_location(child, record)
        self._read = read

    @functools.cached_property
    def source(self) -> Source:
        with self.named_in_errors():
            source = self._read(self.location)
            is_same = has_id(source, self.record.id)
        if not is_same:
            raise IncompleteError(
                f"{self.child} is a delta, and its parent {self.location} has been replaced by another save. "
                "Put the original back, or use another checkpoint."
            )
        return source

    def for_copy_at(self, child: Location) -> StoredParent:
        """Returns the parent that a copy of the delta in this folder would have."""
        return StoredParent(child, self.record, self._read)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Turns a parent that is missing or damaged into a child that is incomplete."""
        try:
            yield
        except (DamagedError, MissingFileError, NotACheckpointError) as error:
            # A parent's name was not typed, so a name that is like it would be no help.
            is_gone = isinstance(error, MissingFileError) and self.location.info() is None
            cause = "it does not exist. Put it back there, or use another checkpoint." if is_gone else error
            raise IncompleteError(
                f"{self.child} is a delta, and cannot be read without its parent {self.location}: {cause}"
            ) from error

    def tensor(self, key: str, like: Patched) -> LazyTensor:
        entries = self.source.catalog.entries
        with self.named_in_errors():  # those of an outline are read only now
            entry = entries.get(key)
        if not isinstance(entry, LazyTensor) or (entry.shape, entry.dtype) != (like.shape, like.dtype):
            raise DamagedError(f"{self.child} needs {key!r} of its parent {self.location}, which lacks it. Restore it.")
        return entry


def parent_location(child: Location, record: ParentRecord) -> Location:
    """Links are followed first, as they were when the path was recorded. So `latest` may lead to a delta."""
    path = posixpath.normpath(posixpath.join(child.resolved().path, record.path))
    if "\0" in path or (child.is_remote and _bucket(path) != _bucket(child.path)):
        raise IncompleteError(
            f"{child} is a delta, and its parent {record.path!r} would lie outside the bucket. Copy the whole run."
        )
    named = Location(child.store, path)
    if not record.id.isalnum():
        return named
    # An abandoned parent may have given its name to another save.
    moved = Location(child.store, abandoned_name(path, record.id))
    files = moved.children()
    return moved if files and MOVING not in files else named


def _bucket(path: str) -> str:
    return path.lstrip("/").partition("/")[0]


def next_record(child: Location, location: Location, parent: Source) -> DeltaRecord:
    """Returns the record, as yet without families, of a new delta at `child` whose parent was opened at `location`."""
    if parent.owns_folder and posixpath.basename(location.path) not in parent.markers:
        location = parent.folder
    start = child.resolved()
    path = posixpath.relpath(f"/{location.resolved().path}", f"/{start.path}")
    is_apart = child.is_remote and _bucket(child.path) != _bucket(location.path)
    if is_apart or not Location(child.store, location.path).contains(location) or not fits_json(path):
        raise UsageError(
            f"The delta {child} cannot refer to its parent {location}. Both must lie on local disks or in one "
            "bucket, and the path between them must be UTF-8. Copy the parent there with `ckpt sync`."
        )
    record = ParentRecord(path, content_id(parent))
    earlier = parent.manifest.delta if parent.manifest else None
    if earlier is None:
        return DeltaRecord(record, depth=1, seed=record.id)
    return DeltaRecord(record, earlier.depth + 1, earlier.seed)


def with_parent(source: Source, read: Read) -> Source:
    """Returns a delta with whole tensors in place of its flat ones. Any other checkpoint is returned as it is."""
    if source.manifest is None or source.manifest.delta is None:
        return source
    parent = _parent_of(source, read)
    return replace(source, catalog=_whole_catalog(source, parent), parents=[parent])


def from_outline(outline: Source, read_own: Callable[[], Source], read: Read) -> Source:
    """Returns what `with_parent` does, but calls `read_own` for the metadata only once an entry is needed."""
    parents = [_parent_of(outline, read)] if outline.manifest and outline.manifest.delta else []

    def read_entries() -> Mapping[str, Entry]:
        source = read_own()
        if content_id(source) != content_id(outline):
            raise SourceChangedError(f"{source.folder} has been replaced while it was read. Run it again.")
        return (_whole_catalog(source, parents[0]) if parents else source.catalog).entries

    return replace(outline, catalog=Catalog(_LazyEntries(read_entries), outline.catalog.paths), parents=list(parents))


class _LazyEntries(Mapping[str, Entry]):
    """Entries that are read on first use."""

    def __init__(self, read: Callable[[], Mapping[str, Entry]]) -> None:
        self._read = read

    @functools.cached_property
    def _entries(self) -> Mapping[str, Entry]:
        return self._read()

    def __getitem__(self, key: str) -> Entry:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _delta_of(source: Source) -> DeltaRecord:
    assert source.manifest
    assert source.manifest.delta
    return source.manifest.delta


def _parent_of(source: Source, read: Read) -> StoredParent:
    delta = _delta_of(source)
    return StoredParent(source.folder, delta.parent, functools.partial(_read_older, read, delta.depth))


def _whole_catalog(source: Source, parent: StoredParent) -> Catalog:
    delta = _delta_of(source)
    entries = dict(source.catalog.entries)
    with parsing(f"The manifest in {source.folder / METADATA}"):
        for family in delta.families:
            ids = _flat(entries.pop(family.ids_key), family.row_count)
            _check_shards(family, ids)
            for position, (key, shape) in enumerate(family.shapes.items()):
                values = _flat(entries[key], family.stored_numel(key))
                layer = Layer(family, position, delta.seed, values, ids)
                entries[key] = _patched(key, layer, shape, parent)
    return Catalog(entries, {key: source.catalog.paths[key] for key in entries})


def _read_older(read: Read, depth: int, location: Location) -> Source:
    """A chain cannot lead back to itself, since each of its deltas is less deep than the one after it."""
    source = read(location)
    delta = source.manifest.delta if source.manifest else None
    if delta and delta.depth >= depth:
        raise DamagedError("it has been replaced by a later save. Put the original back.")
    remember(source)
    return source


def _patched(key: str, layer: Layer, shape: tuple[int, ...], parent: StoredParent) -> Patched:
    tensor: Patched = Patched(layer, shape, lambda: parent.tensor(key, tensor))
    return tensor


def _flat(entry: object, numel: int) -> StoredTensor:
    if not isinstance(entry, StoredTensor) or entry.shape != (numel,):
        raise ValueError("a tensor of changed rows has another length than is recorded")
    return entry


def _check_shards(family: FamilyRecord, ids: StoredTensor) -> None:
    for position, shape in enumerate(family.shapes.values()):
        boxes = [shard.boxes[position] for shard in family.shards]
        has_all_bands = all(len(shard.counts) == band_count(box) for shard, box in zip(family.shards, boxes))
        if ids.dtype != ID or not has_all_bands or not tiles_exactly(boxes, shape):
            raise ValueError(f"the shards of {ids.key!r} do not add up")


class ParentLink(NamedTuple):
    """Where a delta expects its parent, and the id that it expects there."""

    location: Location
    id: str


def parents_of(folder: Location) -> list[ParentLink]:
    """Returns the parent of a delta, or of each part that is one, without opening it."""
    listing = FolderListing(folder)
    by_folder = {"": listing.files} if METADATA in listing.files else listing.subfolders
    return [link for name, files in by_folder.items() for link in _link_in(folder / name, files)]


def parents_below(folder: Location, levels: float = math.inf) -> list[ParentLink]:
    """Returns the parent of every delta in a folder, and in those up to `levels` below it.

    Behind a symbolic link it looks as far as a checkpoint's parts, since a link may lead to a whole dataset.
    """
    links = []
    waiting = [(folder, levels)]
    while waiting:
        folder, levels = waiting.pop()
        children = folder.children()
        links += _link_in(folder, children)
        if folder.store.is_link(folder.path):
            levels = min(levels, 1)
        if levels:
            names = [name for name, info in children.items() if info.is_folder and not is_scratch(name)]
            waiting += [(folder / name, levels - 1) for name in names]
    return links


def _link_in(folder: Location, files: Mapping[str, Info]) -> list[ParentLink]:
    if METADATA not in files or files[METADATA].is_folder:
        return []
    outline = recall(folder, files)
    if outline and outline.manifest and outline.manifest.delta is None:
        return []
    try:
        record = _delta_of(outline).parent if outline else parent_in(folder / METADATA, files[METADATA].size)
        return [ParentLink(parent_location(folder, record), record.id)] if record else []
    except (DamagedError, MissingFileError):
        return []  # it has just been removed, or no parent could help it
