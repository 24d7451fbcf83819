"""Any fsspec file system, with retries, fresh listings, and writes that appear whole or not at all."""

from __future__ import annotations

import datetime
import errno
import os
import posixpath
import threading
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from ckpt.core.arrays import Array
from ckpt.core.credentials import without_credentials
from ckpt.core.errors import CheckpointError, DeniedError, ExistsError, MissingFileError, StorageError
from ckpt.core.reading.blobs import Handle
from ckpt.storage.remote.retries import Responsiveness, Retries
from ckpt.storage.remote.streamed import Streamed
from ckpt.storage.store import PART_BYTES, Info, Staged, Store, Upload, part_bytes

T = TypeVar("T")
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_PERMANENT = (FileNotFoundError, FileExistsError, PermissionError, NotImplementedError, ValueError, TypeError)
_SIGN_IN = (
    "Check the credentials and what they allow: the store's usual environment variables and files, or "
    "--storage-option KEY=VALUE."
)
_exclusive_moves = threading.Lock()


class _PastTheEndError(StorageError):
    """A range starts after the end of its object."""


class RemoteStore(Store):
    """A store on an fsspec file system that has real folders.

    Args:
        connect: returns a new client of the file system.
        prefix: what makes a URL of a path, such as `s3://`.
        secrets: the texts that no message may show.
    """

    def __init__(self, connect: Callable[[], Any], prefix: str, secrets: Collection[str]) -> None:
        self._connect = connect
        self._prefix = prefix
        self._secrets = secrets
        self.responsiveness = Responsiveness()
        self.has_succeeded = False
        # By process id. A child keeps its parent's client, since closing that would close the parent's connections.
        self._clients = {os.getpid(): self.new_client()}

    @property
    def fs(self) -> Any:
        """This process's client. One from before a fork has lost its thread, and shares its sockets."""
        pid = os.getpid()
        if pid not in self._clients:
            try:
                self._clients.setdefault(pid, self.new_client())
            except Exception as error:
                raise self.failure("connect to", "", error) from None
        return self._clients[pid]

    def new_client(self) -> Any:
        return self._connect()

    def disown_clients(self) -> None:
        """Is called in a forked child. At its exit, their finalizers would wait for a thread that it does not have."""
        for client in self._clients.values():
            for reference in weakref.getweakrefs(client):
                finalizer = getattr(reference, "__callback__", None)
                if isinstance(finalizer, weakref.finalize):
                    finalizer.detach()

    @staticmethod
    def client_options(options: dict[str, Any]) -> dict[str, Any]:
        """Returns the options for its file system, from those that the user has given."""
        return options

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

    def attempt(self, verb: str, path: str, call: Callable[[], T], can_repeat: bool = True) -> T:
        """Makes a call, and repeats it after a transient failure. `verb` and `path` go into the last error."""
        retries = Retries(self.responsiveness)
        while True:
            try:
                result = call()
            except CheckpointError:
                raise
            except Exception as error:
                pause = self.pause_after(error, retries) if can_repeat else None
                if pause is None:
                    raise self.failure(verb, path, error) from None  # the cause may hold credentials
            else:
                self.responsiveness.has_answered = True
                self.has_succeeded = True
                return result
            time.sleep(pause)

    def pause_after(self, error: Exception, retries: Retries) -> float | None:
        """Returns the seconds to wait before a failed request is made again, or None if it is not to be."""
        if self.status_of(error) or isinstance(error, FileNotFoundError):
            self.responsiveness.has_answered = True
        if not self.is_transient(error):
            return None
        return retries.next_pause(f"A request to {self._prefix} has failed: {self._cause(error)}")

    def status_of(self, error: BaseException) -> int | None:
        """Returns the HTTP status behind an error, if it has one."""
        return None

    def is_transient(self, error: Exception) -> bool:
        """Whether the same call may succeed later."""
        status = self.status_of(error)
        if status and status >= 300:  # an answer with a lower one has been cut off
            return status in _TRANSIENT_STATUSES
        if isinstance(error, _PERMANENT) or self._is_denial(error):
            return False
        return getattr(error, "errno", None) not in (errno.EINVAL, errno.ENOSPC)

    def _is_denial(self, error: Exception) -> bool:
        status = self.status_of(error)
        if isinstance(error, PermissionError) or status in (401, 403):
            return True
        text = f"{type(error).__name__} {error}".lower()
        return not status and any(word in text for word in ("credential", "authent", "forbidden", "anonymous caller"))

    def failure(self, verb: str, path: str, error: Exception) -> StorageError:
        """Returns our own error for one of the file system's."""
        what = f"Cannot {verb} {self.url(path)}"
        status = self.status_of(error)
        if isinstance(error, FileNotFoundError) or status == 404:
            return MissingFileError(f"{what}: it does not exist. Check the path, and that its bucket exists.")
        if isinstance(error, FileExistsError) or status == 412:
            return ExistsError(f"{what}: it already exists. Check that no other job writes there.")
        if status == 416:
            return _PastTheEndError(f"{what}: it is shorter than it was. Run it again once nothing writes there.")
        if isinstance(error, UnicodeEncodeError):
            return StorageError(f"{what}: this store takes only names that are UTF-8. Rename the file.")
        if self._is_denial(error):
            return DeniedError(f"{what}: {self._cause(error)}. {_SIGN_IN}")
        return StorageError(f"{what}: {self._cause(error)}. Check the store's address and state, and run it again.")

    def _cause(self, error: Exception) -> str:
        first_lines = " ".join(str(error).splitlines()[:2])
        return hidden(f"{type(error).__name__}: {first_lines}", self._secrets)[:300].rstrip(". ")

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
        try:
            return self.attempt("read", path, lambda: self.fetch(path, start, stop))
        except _PastTheEndError:
            return b""

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        """Makes one attempt to read a range."""
        data: bytes = self.fs.cat_file(path, start=start, end=stop)
        return data

    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        def start(scratch: str) -> Upload:
            return Streamed(self.attempt, scratch, size, lambda: self._open_for_writing(scratch, size))

        return Staged(self, path, exclusive, start)

    def _open_for_writing(self, path: str, size: int) -> Any:
        self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        return self.fs.open(path, "wb", block_size=part_bytes(size))

    def can_rewrite_head(self, size: int, head_bytes: int) -> bool:
        return size <= PART_BYTES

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
    """Returns the text with stars in place of each secret, and with its URLs in their printable form."""
    text = without_credentials(text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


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
