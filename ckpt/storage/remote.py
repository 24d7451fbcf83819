"""Any fsspec file system, with retries, fresh listings, and writes that appear whole or not at all."""

from __future__ import annotations

import datetime
import errno
import os
import posixpath
import random
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from ckpt.core.arrays import Array
from ckpt.core.blobs import Handle
from ckpt.core.boxes import ceil_div
from ckpt.core.errors import CheckpointError, ExistsError, MissingFileError, StorageError
from ckpt.core.text import MiB
from ckpt.storage.store import Info, Staged, Store, Upload

T = TypeVar("T")
ATTEMPTS = 7
FIRST_DELAY = 0.1  # seconds; it doubles with each attempt
PART_BYTES = 8 * MiB
MAX_PARTS = 10_000  # S3's count, which is the lowest of the three large stores
_PERMANENT = (FileNotFoundError, FileExistsError, PermissionError, NotImplementedError, ValueError, TypeError)
_SIGN_IN = "Check the credentials: the store's usual environment variables and files, or --storage-option KEY=VALUE."
_exclusive_moves = threading.Lock()


def part_bytes(size: int) -> int:
    """Returns the size of an upload's parts. It is in whole MiB, which suits Google's multiples of 256 KiB too."""
    return max(PART_BYTES, ceil_div(size, MAX_PARTS * MiB) * MiB)


class RemoteStore(Store):
    """A store on an fsspec file system that has real folders.

    Args:
        fs: the file system.
        prefix: what makes a URL of a path, such as `s3://`.
        secrets: the texts that no message may show.
    """

    def __init__(self, fs: Any, prefix: str, secrets: Collection[str]) -> None:
        self.fs = fs
        self._prefix = prefix
        self._secrets = secrets

    def url(self, path: str) -> str:
        if self._prefix.endswith("/"):
            path = path.lstrip("/")
        return self._prefix + path

    def canonical(self, path: str) -> str:
        """Sees through the file systems that only wrap another, such as `simplecache` and `dir`."""
        fs = self.fs
        inner_path = path
        while True:
            inner = getattr(fs, "fs", None) or getattr(fs, "sync_fs", None)
            if not isinstance(inner, AbstractFileSystem):
                break
            if isinstance(fs, DirFileSystem):
                inner_path = fs._join(inner_path)
            fs = inner
            inner_path = fs._strip_protocol(inner_path)
        if isinstance(fs, LocalFileSystem):
            return os.path.realpath(inner_path)
        if fs is self.fs:
            return self.url(path)
        protocol = fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0]
        return f"{protocol}://{inner_path.lstrip('/')}"

    def attempt(self, verb: str, path: str, call: Callable[[], T], attempts: int | None = None) -> T:
        """Makes a call, and repeats it after a transient failure. `verb` and `path` go into the last error."""
        attempts_left = attempts or ATTEMPTS
        delay = FIRST_DELAY
        while True:
            try:
                return call()
            except CheckpointError:
                raise
            except Exception as error:
                attempts_left -= 1
                if not attempts_left or not self.is_transient(error):
                    raise self.failure(verb, path, error) from None  # the cause may hold credentials
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1))  # the job's own generator must not move
            delay *= 2

    def is_transient(self, error: Exception) -> bool:
        """Whether the same call may succeed later."""
        if isinstance(error, _PERMANENT) or _is_about_credentials(error):
            return False
        return getattr(error, "errno", None) not in (errno.EINVAL, errno.ENOSPC)

    def failure(self, verb: str, path: str, error: Exception) -> StorageError:
        """Returns our own error for one of the file system's."""
        what = f"Cannot {verb} {self.url(path)}"
        if isinstance(error, FileNotFoundError):
            return MissingFileError(f"{what}: it does not exist. Check the path, and that its bucket exists.")
        if isinstance(error, FileExistsError):
            return ExistsError(f"{what}: it already exists.")
        if isinstance(error, UnicodeEncodeError):
            return StorageError(f"{what}: this store takes only names that are UTF-8. Rename the file.")
        cause = hidden(f"{type(error).__name__}: {error}", self._secrets)[:300].rstrip(".")
        advice = _SIGN_IN if _is_about_credentials(error) else "Check the store's address and state, and run it again."
        return StorageError(f"{what}: {cause}. {advice}")

    def info(self, path: str) -> Info | None:
        self.fs.invalidate_cache()
        with suppress(MissingFileError):
            return _info(self.attempt("look at", path, lambda: self.fs.info(path)))
        return None

    def list(self, path: str) -> dict[str, Info]:
        self.fs.invalidate_cache()
        try:
            entries = self.attempt("list", path, lambda: self.fs.ls(path, detail=True))
        except MissingFileError:
            return {}
        children = {}
        for entry in entries:
            if entry["name"].strip("/") != path.strip("/"):
                name = posixpath.basename(entry["name"].rstrip("/"))
                children[name] = _info(entry)
        return dict(sorted(children.items()))

    def open(self, path: str) -> Handle:
        return _RangeHandle(self, path)

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        data: bytes = self.attempt("read", path, lambda: self.fs.cat_file(path, start=start, end=stop))
        return data

    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        return Staged(self, path, exclusive, lambda scratch: _InRealFolders(self, scratch, size, "wb"))

    def upload_memory(self, size: int) -> int:
        return min(size, 2 * part_bytes(size))

    def remove(self, path: str) -> None:
        with suppress(MissingFileError):
            self.attempt("remove", path, lambda: self.fs.rm_file(path))

    def remove_folder(self, path: str) -> None:
        info = self.info(path)
        if info is None:
            return
        remove = self.fs.rmdir if info.is_folder else self.fs.rm_file
        with suppress(MissingFileError):
            self.attempt("remove", path, lambda: remove(path))

    def move(self, source: str, target: str, exclusive: bool) -> None:
        with _exclusive_moves:  # fsspec has no conditional move, so this guards against our own threads only
            if exclusive:
                self.refuse_taken(target)
            self.attempt("write", target, lambda: self._rename(source, target))
        self.remove(source)

    def refuse_taken(self, path: str) -> None:
        """Raises ExistsError if something is at this path."""
        if self.info(path):
            raise self.failure("write", path, FileExistsError())

    def _rename(self, source: str, target: str) -> None:
        self.fs.makedirs(posixpath.dirname(target), exist_ok=True)
        try:
            self.fs.cp_file(source, target)  # `mv` would take the names as globs
        except NotImplementedError:
            self.fs.mv(source, target)


def hidden(text: str, secrets: Collection[str]) -> str:
    """Returns the text with stars in place of each secret."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _is_about_credentials(error: Exception) -> bool:
    if isinstance(error, PermissionError):
        return True
    text = f"{type(error).__name__} {error}".lower()
    return any(word in text for word in ("credential", "authent", "forbidden", "anonymous caller"))


def _info(entry: dict[str, Any]) -> Info:
    """Reads an entry of fsspec, whose fields have other names in each file system."""
    if entry["type"] == "directory":
        return Info(True)
    modified = _first_of(entry, ("mtime", "LastModified", "last_modified", "created"))
    stamp = _first_of(entry, ("generation", "etag", "ETag")) or modified
    if isinstance(modified, datetime.datetime):
        seconds = modified.timestamp()
    elif isinstance(modified, (int, float)):
        seconds = modified
    else:
        seconds = time.time() // 3600 * 3600  # recent, so that nothing prunes it, and the same from look to look
    return Info(False, int(entry["size"]), str(stamp), seconds)


def _first_of(entry: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((entry[name] for name in names if entry.get(name)), None)


class _RangeHandle(Handle):
    """Makes a request for each read."""

    def __init__(self, store: RemoteStore, path: str) -> None:
        self._store = store
        self._path = path

    def read_at(self, offset: int, size: int) -> bytes:
        if not size:
            return b""  # a request for an empty range would get the whole file
        return self._store.read_range(self._path, offset, offset + size)

    def read_into(self, offset: int, out: Array) -> int:
        data = self.read_at(offset, len(out))
        out.data[: len(data)] = data
        return len(data)


class Streamed(Upload):
    """An upload through an fsspec file. One that fits a part is sent at the end, in a call that can be repeated."""

    def __init__(self, store: RemoteStore, path: str, size: int, mode: str) -> None:
        self._store = store
        self._path = path
        self._size = size
        self._mode = mode
        self._small = bytearray()
        self._file: Any = None

    def _open(self) -> Any:
        return self._store.fs.open(self._path, self._mode, block_size=part_bytes(self._size))

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if self._size <= PART_BYTES:
            self._small += data
            return
        if self._file is None:
            self._file = self._store.attempt("write", self._path, self._open)
        self._store.attempt("write", self._path, lambda: self._file.write(data), attempts=1)

    def publish(self) -> None:
        if self._file is None:
            self._store.attempt("write", self._path, self._send_whole)
        else:
            self._store.attempt("write", self._path, self._file.close, attempts=1)
        self._file = None

    def _send_whole(self) -> None:
        self.abort()  # what an earlier attempt has left
        self._file = self._open()
        self._file.write(self._small)
        self._file.close()

    def abort(self) -> None:
        # Closing would publish what has been written, and so would garbage collection.
        file = self._file
        self._file = None
        if hasattr(file, "forced"):  # fsspec's buffered file, which is what object stores give
            with suppress(Exception):
                file.discard()
            file.closed = True
        elif file:
            with suppress(Exception):
                file.close()


class _InRealFolders(Streamed):
    """An upload that first makes its folder."""

    def _open(self) -> Any:
        self._store.fs.makedirs(posixpath.dirname(self._path), exist_ok=True)
        return super()._open()
