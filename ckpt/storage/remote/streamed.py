"""Uploads through the files of fsspec."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from fsspec.spec import AbstractBufferedFile

from ckpt.storage.store import PART_BYTES, Upload


class AttemptCall(Protocol):
    """`RemoteStore.attempt`, which repeats a call after a transient failure."""

    def __call__(self, verb: str, path: str, call: Callable[[], Any], can_repeat: bool = True) -> Any: ...


class Streamed(Upload):
    """A file that fits a part is sent at the end, in a call that can be repeated. A larger one cannot be.

    Args:
        open_file: returns a new fsspec file at `path`.
    """

    def __init__(self, attempt: AttemptCall, path: str, size: int, open_file: Callable[[], Any]) -> None:
        self._attempt = attempt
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
            self._file = self._attempt("write", self._path, self._open_file)
        self._attempt("write", self._path, lambda: self._file.write(data), can_repeat=False)

    def rewrite_head(self, data: bytes) -> None:
        assert self._size <= PART_BYTES, "the head has been sent"
        self._small[: len(data)] = data

    def publish(self) -> None:
        if self._file is None:
            self._attempt("write", self._path, self._send_whole)
        else:
            self._attempt("write", self._path, self._file.close, can_repeat=False)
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
        if isinstance(file, AbstractBufferedFile):  # which is what object stores give
            with suppress(Exception):
                file.discard()
            file.closed = True
        elif file:
            with suppress(Exception):
                file.close()
