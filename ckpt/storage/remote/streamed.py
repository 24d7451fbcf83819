"""Uploads through the files of fsspec."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ckpt.storage.store import PART_BYTES, Upload

if TYPE_CHECKING:
    from ckpt.storage.remote.base import RemoteStore


class Streamed(Upload):
    """A file that fits a part is sent at the end, in a call that can be repeated. A larger one cannot be.

    Args:
        open_file: returns a new fsspec file at `path`.
    """

    def __init__(self, store: RemoteStore, path: str, size: int, open_file: Callable[[], Any]) -> None:
        self._store = store
        self._path = path
        self._size = size
        self._open_file = open_file
        self._small = bytearray()
        self._file: Any = None

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if self._size <= PART_BYTES:
            self._small += data
            return
        if self._file is None:
            self._file = self._store.attempt("write", self._path, self._open_file)
        self._store.attempt("write", self._path, lambda: self._file.write(data), can_repeat=False)

    def publish(self) -> None:
        if self._file is None:
            self._store.attempt("write", self._path, self._send_whole)
        else:
            self._store.attempt("write", self._path, self._file.close, can_repeat=False)
        self._file = None

    def _send_whole(self) -> None:
        self.abort()  # what an earlier attempt has left
        self._file = self._open_file()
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
