"""Stored bytes as a Python file, and compressed bytes as a blob."""

from __future__ import annotations

import functools
import io
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt.core.arrays import BYTE, Array
from ckpt.core.errors import UnsupportedError, parsing
from ckpt.core.reading.blobs import Extent, Handle
from ckpt.core.reading.reader import Reader
from ckpt.core.text import KiB, MiB


class ExtentFile(io.RawIOBase):
    """An extent as a file to read, for libraries that take one."""

    def __init__(self, extent: Extent, reader: Reader) -> None:
        self._extent = extent
        self._reader = reader
        self._position = extent.start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: self._extent.start, io.SEEK_CUR: self._position, io.SEEK_END: self._extent.stop}
        position = origins[whence] + offset
        if position < self._extent.start:
            raise ValueError(f"a position in it lies {self._extent.start - position:,} bytes before its start")
        self._position = position
        return self.tell()

    def tell(self) -> int:
        return self._position - self._extent.start

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, BYTE)[: max(0, self._extent.stop - self._position)]
        if len(out):
            self._reader.read_into(self._extent.blob, self._position, out)
        self._position += len(out)
        return len(out)


Read = Callable[[int], bytes]  # returns at most so many bytes, and none only at the end


def zstd(compressed: ExtentFile, what: object) -> Read:
    """Decompresses a zstd frame, as DCP's `ZStandard` extension writes it."""
    try:
        import zstandard
    except ImportError:
        raise UnsupportedError(f"{what} is compressed. Install torchrec-ckpt[zstd].") from None
    return zstandard.ZstdDecompressor().stream_reader(compressed, read_size=MiB).read


def deflate(compressed: ExtentFile, what: object) -> Read:
    """Decompresses a member of a zip."""
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)

    def read(size: int) -> bytes:
        while not decompressor.eof:
            pending = decompressor.unconsumed_tail or compressed.read(256 * KiB) or b""
            data = decompressor.decompress(pending, size)
            if data or not pending:
                return data
        return b""

    return read


@dataclass(frozen=True)
class Decompressed:
    """The blob that a compressed extent holds."""

    compressed: Extent
    codec: Callable[[ExtentFile, object], Read]
    is_remote = False  # it can only be read in order, so fetching ahead would not help

    def __str__(self) -> str:
        return str(self.compressed.blob)

    def open(self) -> Handle:
        return _Stream(self)

    @functools.cached_property
    def extent(self) -> Extent:
        """All of it. DCP's frames do not record their size, so finding it takes a pass."""
        stream = self.open()
        scratch = np.empty(MiB, BYTE)
        size = 0
        try:
            while True:
                count = stream.read_into(size, scratch)
                if count == 0:
                    return Extent(self, 0, size)
                size += count
        finally:
            stream.close()


class _Stream(Handle):
    """Seeks forward by decompressing, and backward by starting again."""

    def __init__(self, blob: Decompressed) -> None:
        self._blob = blob
        self._reader = Reader()
        self._rewind()

    def _rewind(self) -> None:
        self._read = self._blob.codec(ExtentFile(self._blob.compressed, self._reader), self._blob)
        self._position = 0

    def _next(self, size: int) -> bytes:
        data = self._read(min(size, MiB))
        self._position += len(data)
        return data

    def read_into(self, offset: int, out: Array) -> int:
        if offset < self._position:
            self._rewind()
        done = 0
        with parsing(self._blob):
            while self._position < offset:
                if not self._next(offset - self._position):
                    return 0
            while done < len(out):
                data = self._next(len(out) - done)
                if not data:
                    break
                out.data[done : done + len(data)] = data
                done += len(data)
        return done

    def close(self) -> None:
        self._reader.close()
