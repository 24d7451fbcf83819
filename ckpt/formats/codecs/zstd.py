"""A zstd frame as a blob, for DCP's `ZStandard` extension."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ckpt.core.arrays import BYTE, Array
from ckpt.core.blobs import Extent, Handle
from ckpt.core.errors import CheckpointError, parsing
from ckpt.core.reader import Reader
from ckpt.core.text import MiB

DESCRIPTOR = "stream.zstd/1"


@dataclass(frozen=True)
class Decompressed:
    frame: Extent
    is_remote = False  # it can only be read in order

    def __str__(self) -> str:
        return str(self.frame.blob)

    def open(self) -> _Stream:
        return _Stream(self.frame)

    @functools.cached_property
    def extent(self) -> Extent:
        """The frames do not record their size, so finding it takes a pass."""
        stream, scratch, size = self.open(), np.empty(MiB, BYTE), 0
        try:
            while count := stream.read_into(size, scratch):
                size += count
        finally:
            stream.close()
        return Extent(self, 0, size)


class _Stream(Handle):
    """Seeks forward by decompressing, and backward by starting again."""

    def __init__(self, frame: Extent) -> None:
        self._frame, self._files = frame, Reader()
        self._rewind()

    def _rewind(self) -> None:
        try:
            import zstandard
        except ImportError:
            raise CheckpointError(f"{self._frame.blob} is compressed. Install torchrec-ckpt[zstd].") from None
        self._position = self._frame.start
        self._stream = zstandard.ZstdDecompressor().stream_reader(self, read_size=MiB)  # type: ignore[arg-type]

    def read(self, size: int) -> bytes:
        """Feeds the decompressor."""
        data = self._files.read(self._frame.blob, self._position, min(size, self._frame.stop - self._position))
        self._position += len(data)
        return data

    def read_into(self, offset: int, out: Array) -> int:
        if offset < self._stream.tell():
            self._rewind()
        with parsing(self._frame.blob):
            self._stream.seek(offset)
            done = 0
            while done < len(out) and (count := self._stream.readinto(out.data[done:])):
                done += count
        return done

    def close(self) -> None:
        self._files.close()
