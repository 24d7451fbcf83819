"""A path in a store."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt.core.background import MAX_REQUESTS, overlapped
from ckpt.core.blobs import Handle
from ckpt.core.errors import DamagedError, ExistsError, MissingFileError, UsageError
from ckpt.core.reader import Reader
from ckpt.core.text import format_size
from ckpt.storage.local import LOCAL
from ckpt.storage.store import Info, Store, Upload

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None
_MAX_DEPTH = 32


class Location(NamedTuple):
    store: Store
    path: str

    def __str__(self) -> str:
        return self.store.url(self.path)

    def __truediv__(self, name: str) -> Location:
        """Names may come from a checkpoint's metadata, so they may not lead out of the folder."""
        if name.startswith("/") or "\0" in name or ".." in name.replace("\\", "/").split("/"):
            raise DamagedError(f"{self} refers to {name!r}, which lies outside it. Such a checkpoint is not opened.")
        return Location(self.store, posixpath.join(self.path, name)) if name else self

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_remote(self) -> bool:
        return not self.store.is_local

    @property
    def requests(self) -> int:
        """How many small operations are worth having under way at once."""
        return MAX_REQUESTS if self.is_remote else 1

    @property
    def parent(self) -> Location:
        return Location(self.store, posixpath.dirname(self.path))

    def contains(self, other: Location) -> bool:
        """Whether `other` is this place or lies inside it."""
        mine, theirs = self.store.canonical(self.path), other.store.canonical(other.path)
        return (theirs + "/").startswith(mine.rstrip("/") + "/")

    def info(self) -> Info | None:
        return self.store.info(self.path)

    def children(self) -> dict[str, Info]:
        return self.store.list(self.path)

    def walk(self, depth: int = 0) -> dict[str, Info]:
        """Every file below this folder, by relative path."""
        if depth > _MAX_DEPTH:
            raise DamagedError(f"{self} lies more than {_MAX_DEPTH} folders deep. Remove the link that loops.")
        files = {}
        for name, info in self.children().items():
            if info.is_folder:
                files.update({f"{name}/{rest}": file for rest, file in (self / name).walk(depth + 1).items()})
            else:
                files[name] = info
        return files

    def size(self) -> int:
        info = self.info()
        if info is None or info.is_folder:
            raise MissingFileError(f"{self} {'is a folder, not a file' if info else 'is missing'}. Check the path.")
        return info.size

    def open(self) -> Handle:
        return self.store.open(self.path)

    def read_bytes(self, limit: int) -> bytes:
        size = self.size()
        if size > limit:
            raise DamagedError(f"{self} has {format_size(size)}, past the limit of {format_size(limit)} for its kind.")
        with Reader() as reader:
            return reader.read(self, 0, size)

    def create(self, size: int, *, exclusive: bool = False) -> Upload:
        return self.store.create(self.path, size, exclusive)

    def write_bytes(self, data: bytes, *, exclusive: bool = False) -> None:
        try:
            with self.create(len(data), exclusive=exclusive).published() as upload:
                upload.write(0, data)
        except ExistsError:
            # A request that was repeated because its answer was lost finds its own file.
            if not self.is_remote or self.size() != len(data) or self.read_bytes(len(data)) != data:
                raise

    def move_to(self, target: Location, *, exclusive: bool = False) -> None:
        self.store.move(self.path, target.path, exclusive)

    def remove(self) -> None:
        self.store.remove(self.path)

    def remove_tree(self) -> None:
        """A link is removed, not followed."""
        if not self.store.is_link(self.path):
            children = self.children()
            overlapped(Location.remove, [self / n for n, info in children.items() if not info.is_folder], self.requests)
            for name in (name for name, info in children.items() if info.is_folder):
                (self / name).remove_tree()
        self.store.remove_folder(self.path)

    def sync_folder(self) -> None:
        self.store.sync_folder(self.path)


def locate(path: PathLike | Location, storage_options: StorageOptions = None) -> Location:
    """Takes a path as people type it."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"A {type(path).__name__} was given as a path. In every call, the paths come first.")
    text = os.fspath(path).removeprefix("file://")
    if not text:
        raise UsageError("The path is empty. Name a file or a folder.")
    if "://" in text:
        from ckpt.storage.urls import open_url  # fsspec takes a while to import

        return Location(*open_url(text, storage_options or {}))
    return Location(LOCAL, os.path.abspath(os.path.expanduser(text)))
