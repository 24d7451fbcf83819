"""Any fsspec file system, with retries, fresh listings, and writes that appear whole or not at all."""

from __future__ import annotations

import datetime
import errno
import posixpath
import random
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

from ckpt.core.arrays import Array
from ckpt.core.blobs import Handle
from ckpt.core.errors import CheckpointError, ExistsError, MissingFileError, StorageError
from ckpt.core.text import MiB
from ckpt.storage.store import Info, Staged, Store, Upload

T = TypeVar("T")
ATTEMPTS, FIRST_DELAY = 7, 0.1
PART_BYTES, MAX_PARTS = 8 * MiB, 10_000  # S3's count, which is the lowest of the three large stores
_PERMANENT = (FileNotFoundError, FileExistsError, PermissionError, NotImplementedError, ValueError, TypeError)
_SIGN_IN = "Check the credentials: the store's usual environment variables and files, or --storage-option KEY=VALUE."
_exclusive_moves = threading.Lock()


def part_bytes(size: int) -> int:
    """In whole MiB, which suits Google's multiples of 256 KiB too."""
    return max(PART_BYTES, -(-size // (MAX_PARTS * MiB)) * MiB)


class RemoteStore(Store):
    def __init__(self, fs: Any, prefix: str, secrets: Collection[str]) -> None:
        self.fs, self._prefix, self._secrets = fs, prefix, secrets

    def url(self, path: str) -> str:
        return self._prefix + (path.lstrip("/") if self._prefix.endswith("/") else path)

    def attempt(self, verb: str, path: str, call: Callable[[], T], attempts: int | None = None) -> T:
        left, delay = attempts or ATTEMPTS, FIRST_DELAY
        while True:
            try:
                return call()
            except CheckpointError:
                raise
            except Exception as error:
                if not (left := left - 1) or not self.is_passing(error):
                    raise self.failure(verb, path, error) from None  # the cause may hold credentials
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1))  # the job's own generator must not move
            delay *= 2

    def is_passing(self, error: Exception) -> bool:
        is_refusal = getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSPC) or _is_about_credentials(error)
        return not isinstance(error, _PERMANENT) and not is_refusal

    def failure(self, verb: str, path: str, error: Exception) -> StorageError:
        what = f"Cannot {verb} {self.url(path)}"
        if isinstance(error, FileNotFoundError):
            return MissingFileError(f"{what}: it does not exist. Check the path, and that its bucket exists.")
        if isinstance(error, FileExistsError):
            return ExistsError(f"{what}: it already exists.")
        advice = _SIGN_IN if _is_about_credentials(error) else "Check the store's address and state, and run it again."
        return StorageError(
            f"{what}: {hidden(f'{type(error).__name__}: {error}', self._secrets)[:300].rstrip('.')}. {advice}"
        )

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
        children = (entry for entry in entries if entry["name"].strip("/") != path.strip("/"))
        return dict(sorted((posixpath.basename(entry["name"].rstrip("/")), _info(entry)) for entry in children))

    def open(self, path: str) -> Handle:
        return _Ranges(self, path)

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
        if info := self.info(path):
            with suppress(MissingFileError):
                self.attempt("remove", path, lambda: (self.fs.rmdir if info.is_folder else self.fs.rm_file)(path))

    def move(self, source: str, target: str, exclusive: bool) -> None:
        with _exclusive_moves:  # fsspec has no conditional move, so this guards against our own threads only
            if exclusive:
                self.refuse_taken(target)
            self.attempt("write", target, lambda: self._rename(source, target))
        self.remove(source)

    def refuse_taken(self, path: str) -> None:
        if self.info(path):
            raise self.failure("write", path, FileExistsError())

    def _rename(self, source: str, target: str) -> None:
        self.fs.makedirs(posixpath.dirname(target), exist_ok=True)
        try:
            self.fs.cp_file(source, target)  # `mv` would take the names as globs
        except NotImplementedError:
            self.fs.mv(source, target)


def hidden(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _is_about_credentials(error: Exception) -> bool:
    words = ("credential", "authent", "forbidden", "anonymous caller")
    return isinstance(error, PermissionError) or any(
        word in f"{type(error).__name__} {error}".lower() for word in words
    )


def _info(entry: dict[str, Any]) -> Info:
    if entry["type"] == "directory":
        return Info(True)
    when = next((entry[n] for n in ("mtime", "LastModified", "last_modified", "created") if entry.get(n)), None)
    seconds = when.timestamp() if isinstance(when, datetime.datetime) else when
    stamp = next((entry[name] for name in ("generation", "etag", "ETag") if entry.get(name)), when)
    if not isinstance(seconds, (int, float)):
        seconds = time.time() // 3600 * 3600  # recent, so that nothing prunes it, and the same from look to look
    return Info(False, int(entry["size"]), str(stamp), seconds)


class _Ranges(Handle):
    def __init__(self, store: RemoteStore, path: str) -> None:
        self._store, self._path = store, path

    def read_at(self, offset: int, size: int) -> bytes:
        return self._store.read_range(self._path, offset, offset + size) if size else b""  # no range means all

    def read_into(self, offset: int, out: Array) -> int:
        data = self.read_at(offset, len(out))
        out.data[: len(data)] = data
        return len(data)


class Streamed(Upload):
    """Through an fsspec file. One that fits a part is sent at the end, in one call that can be repeated."""

    def __init__(self, store: RemoteStore, path: str, size: int, mode: str) -> None:
        self._store, self._path, self._size, self._mode = store, path, size, mode
        self._small = bytearray()
        self._file: Any = None

    def _open(self) -> Any:
        return self._store.fs.open(self._path, self._mode, block_size=part_bytes(self._size))

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if self._size <= PART_BYTES:
            self._small += data
            return
        file = self._file = self._file or self._store.attempt("write", self._path, self._open)
        self._store.attempt("write", self._path, lambda: file.write(data), attempts=1)

    def publish(self) -> None:
        def whole() -> None:
            self._drop()
            file = self._file = self._open()
            file.write(self._small)
            file.close()

        self._store.attempt("write", self._path, self._file.close if self._file else whole, 1 if self._file else None)
        self._file = None

    def _drop(self) -> None:
        """Closing would publish what has been written, and so would garbage collection."""
        file, self._file = self._file, None
        if hasattr(file, "forced"):  # fsspec's buffered file, which is what object stores give
            with suppress(Exception):
                file.discard()
            file.closed = True
        elif file:
            with suppress(Exception):
                file.close()

    def abort(self) -> None:
        self._drop()


class _InRealFolders(Streamed):
    def _open(self) -> Any:
        self._store.fs.makedirs(posixpath.dirname(self._path), exist_ok=True)
        return super()._open()
