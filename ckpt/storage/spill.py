"""A temporary file for what does not fit into memory."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.errors import StorageError


class SpillFile:
    """It is made on first use, without a name, so that even a killed process leaves nothing. Threads may share it."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._size = 0
        self._lock = threading.Lock()

    def reserve(self, nbytes: int) -> int:
        """Returns the position of a new region. What is reserved and never written takes no room."""
        with self._lock:
            position = self._size
            self._size += nbytes
        return position

    def write(self, position: int, values: Array) -> None:
        """Writes a contiguous array into a reserved region."""
        data = raw_bytes(values).data
        with self._descriptor() as descriptor:
            done = 0
            while done < len(data):
                done += os.pwrite(descriptor, data[done:], position + done)

    def append(self, values: Array) -> int:
        """Writes a contiguous array into a new region, and returns its position."""
        position = self.reserve(values.nbytes)
        self.write(position, values)
        return position

    def read_into(self, position: int, out: Array) -> None:
        """Fills a contiguous array with bytes that have been written."""
        data = raw_bytes(out).data
        assert position + len(data) <= self._size
        with self._descriptor() as descriptor:
            done = 0
            while done < len(data):
                done += os.preadv(descriptor, [data[done:]], position + done)

    def close(self) -> None:
        if self._file:
            self._file.close()

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            with self._lock:
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            yield self._file.fileno()
        except OSError as error:
            raise StorageError(
                f"Cannot use a temporary file: {error.strerror or error}. "
                "Set TMPDIR to a folder with room, or raise --memory."
            ) from error
