"""A path in a store, and what can be done with it."""

from __future__ import annotations

import os
import posixpath
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt.core.background import MAX_REQUESTS, overlapped
from ckpt.core.errors import DamagedError, LimitError, MissingFileError, UsageError
from ckpt.core.reading.blobs import Handle
from ckpt.core.reading.reader import Reader
from ckpt.core.text import format_size
from ckpt.storage.local import LOCAL
from ckpt.storage.paths import local_path
from ckpt.storage.privacy import Privacy
from ckpt.storage.store import Info, Store, Upload, with_new_uploads

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None


class Location(NamedTuple):
    """A file or a folder, which need not exist. `str()` gives its path or URL, without credentials."""

    store: Store
    path: str

    def __str__(self) -> str:
        return self.store.url(self.path)

    def __truediv__(self, name: str) -> Location:
        """Returns a place in this folder. Names may come from a checkpoint's metadata, so none may lead out of it."""
        if not name:
            return self
        separated = name.replace("\\", "/") if self.is_remote else name  # some servers take both for separators
        if name.startswith("/") or "\0" in name or ".." in separated.split("/"):
            raise DamagedError(f"{self} refers to {name!r}, which lies outside it. Such a checkpoint is not opened.")
        return Location(self.store, posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_remote(self) -> bool:
        return not self.store.is_local

    @property
    def is_near(self) -> bool:
        """Whether this host reads the file from a disk, and not from a peer or a bucket."""
        return self.store.is_near(self.path)

    @property
    def requests(self) -> int:
        """How many small operations are worth having under way at once."""
        return MAX_REQUESTS if self.is_remote else 1

    @property
    def parent(self) -> Location:
        return Location(self.store, posixpath.dirname(self.path))

    def resolved(self) -> Location:
        """Returns this place with all links followed. An object store has none."""
        return Location(self.store, self.store.resolve(self.path))

    def contains(self, other: Location) -> bool:
        """Whether `other` is this place or lies inside it, however the two are spelled."""
        return _is_inside(other.store.canonical(other.path), self.store.canonical(self.path))

    def info(self) -> Info | None:
        """Returns what is here, with links followed, or None if nothing is."""
        return self.store.info(self.path)

    def children(self) -> dict[str, Info]:
        """Returns what this folder holds, by name. Links that lead nowhere are left out."""
        return self.store.list(self.path)

    def walk(self) -> dict[str, Info]:
        """Returns every file below this folder, by its relative path.

        A link to a folder is followed once, and not at all if it leads back to a folder on the way to it.
        """
        files: dict[str, Info] = {}
        followed: set[str] = set()
        # Each entry has a folder, its relative path, and the real paths of the folders on the way to it.
        waiting = deque([(self, "", [self.resolved().path])])
        while waiting:
            folder, prefix, way = waiting.popleft()
            for name, info in folder.children().items():
                if not info.is_folder:
                    files[prefix + name] = info
                    continue
                child = folder / name
                real_path = posixpath.join(way[-1], name)
                if self.store.is_link(child.path):
                    target = child.resolved().path
                    if real_path in followed or any(_is_inside(passed, target) for passed in way):
                        continue
                    followed.add(real_path)
                    real_path = target
                waiting.append((child, f"{prefix}{name}/", [*way, real_path]))
        return dict(sorted(files.items(), key=lambda item: item[0].split("/")))

    def privacy(self) -> Privacy:
        """Returns whom this file or folder is closed to."""
        return Privacy() if self.is_remote else Privacy.of(self.path)

    def restrict(self, privacy: Privacy) -> None:
        """Closes this file or folder to those users too."""
        if not self.is_remote:
            privacy.apply(self.path)

    def size(self) -> int:
        """Returns the size of this file, which must exist."""
        info = self.info()
        if info is None:
            raise MissingFileError(f"{self} is missing. Check the path.")
        if info.is_folder:
            raise MissingFileError(f"{self} is a folder, not a file. Check the path.")
        return info.size

    def open(self) -> Handle:
        return self.store.open(self.path)

    def read_bytes(self, limit: int) -> bytes:
        """Returns the whole file, or raises LimitError if it has more than `limit` bytes."""
        size = self.size()
        if size > limit:
            raise LimitError(
                f"{self} has {format_size(size)}, past the limit of {format_size(limit)} for a file of its kind, "
                "which is read into memory whole. Check that it is the right file, or save it in several parts."
            )
        with Reader() as reader:
            return reader.read(self, 0, size)

    def create(self, size: int, *, exclusive: bool = False) -> Upload:
        """Starts a file of `size` bytes. An exclusive one never replaces another."""
        return self.store.create(self.path, size, exclusive)

    def write_bytes(self, data: bytes, *, exclusive: bool = False) -> None:
        """Writes the whole file, durably, or leaves what was there."""

        def write() -> None:
            with self.create(len(data), exclusive=exclusive).published() as upload:
                upload.write(0, data)

        with_new_uploads(write)

    def move_to(self, target: Location, *, exclusive: bool = False) -> None:
        self.store.move(self.path, target.path, exclusive)

    def remove(self) -> None:
        self.store.remove(self.path)

    def remove_tree(self) -> None:
        """Removes this folder and all that it holds. A link is removed, not followed."""
        if not self.store.is_link(self.path):
            children = self.children()
            files = [self / name for name, info in children.items() if not info.is_folder]
            files += [self / name for name in self.store.dangling_links(self.path)]
            overlapped(Location.remove, files, self.requests)
            for name, info in children.items():
                if info.is_folder:
                    (self / name).remove_tree()
        self.store.remove_folder(self.path)

    def sync_folder(self) -> None:
        """Makes the names in this folder durable."""
        self.store.sync_folder(self.path)


def _is_inside(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def locate(path: PathLike | Location, storage_options: StorageOptions = None) -> Location:
    """Returns the location of a path or a URL, as people type it."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"A {type(path).__name__} was given as a path. In every call, the paths come first.")
    text = os.fsdecode(path)
    absolute = local_path(text)
    if absolute is not None:
        return Location(LOCAL, absolute)

    from ckpt.storage.remote.urls import open_url  # fsspec takes a while to import

    store, path_in_store = open_url(text, storage_options or {})
    return Location(store, path_in_store)
