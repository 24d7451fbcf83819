"""Finds the members of a `torch.save` zip that lies anywhere in a file.

The standard `zipfile` hides where a member's bytes start, and takes several times as long for each of the hundred
thousand small zips in a DCP checkpoint.
"""

import copy
import struct
from typing import NamedTuple

from ckpt.core.blobs import Extent, Payload
from ckpt.core.checksums import crc32, mismatch
from ckpt.core.errors import CheckpointError
from ckpt.core.reader import Reader
from ckpt.core.text import GiB

MAGIC = b"PK\x03\x04"
_TAIL = 1024  # holds the whole directory of a one-tensor zip
_MAX_DIRECTORY = GiB
_END = struct.Struct("<4s6xHII2x")
_END64 = struct.Struct("<4s28xQQQ")
_CENTRAL = struct.Struct("<4s6xH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")


class Member(NamedTuple):
    header: int
    size: int
    crc: int


class Archive:
    """Members go by their names without the top folder. Use it inside `parsing()`."""

    def __init__(self, extent: Extent, key: str, reader: Reader) -> None:
        self.extent, self._key, self._reader = extent, key, reader
        self._size = extent.stop - extent.start
        self._cached = (0, b"")
        self.members = self._directory()

    def payload(self, name: str, key: str | None = None) -> Payload:
        header, size, crc = self.members[name]
        magic, name_size, extra_size = _LOCAL.unpack(self._read(header, _LOCAL.size))
        start = header + _LOCAL.size + name_size + extra_size
        if magic != MAGIC or start + size > self._size:
            raise ValueError(f"zip member {name} is not where the directory says")
        # torch writes zeros when its CRCs are switched off.
        return Payload(self.extent.blob, self.extent.start + start, size, crc or None, key or self._key)

    def span(self, name: str) -> Extent:
        """Holds the member with its header, and is known without reading that."""
        header, size, _ = self.members[name]
        if header + size > self._size:
            raise ValueError(f"zip member {name} lies outside the zip")
        start = self.extent.start + header
        return Extent(self.extent.blob, start, min(start + _TAIL + size, self.extent.stop))

    def using(self, reader: Reader) -> "Archive":
        """For another thread."""
        other = copy.copy(self)
        other._reader = reader
        return other

    def read(self, name: str, limit: int) -> bytes:
        payload = self.payload(name)
        if payload.size > limit:
            raise ValueError(f"zip member {name} is past the limit of {limit:,} bytes")
        data = self._read(payload.start - self.extent.start, payload.size)
        if payload.crc not in (None, crc32(data)):
            raise mismatch(payload)
        return data

    def check_byte_order(self) -> None:
        if "byteorder" in self.members and self.read("byteorder", 16) != b"little":
            raise CheckpointError(f"{self.extent.blob} is big-endian. Save it again on a little-endian machine.")

    def _read(self, start: int, size: int) -> bytes:
        """Reads a little more than asked for, since headers follow one another."""
        if start < 0 or start + size > self._size:
            raise ValueError("a zip record lies outside the zip")
        base, data = self._cached
        if start < base or start + size > base + len(data):
            base, length = start, min(max(size, _TAIL), self._size - start)
            data = self._reader.read(self.extent.blob, self.extent.start + start, length)
            self._cached = base, data
        return data[start - base : start - base + size]

    def _directory(self) -> dict[str, Member]:
        tail = self._read(max(0, self._size - _TAIL), min(_TAIL, self._size))
        magic, count, size, start = _END.unpack(tail[-_END.size :])
        if magic != b"PK\x05\x06":
            raise ValueError("the zip has no end record")
        if tail[-42:-38] == b"PK\x06\x07":
            _, count, size, start = _END64.unpack(tail[-42 - _END64.size : -42])
        if size > _MAX_DIRECTORY or count * _CENTRAL.size > size:
            raise ValueError("the zip directory has an impossible size")
        directory, position, members = self._read(start, size), 0, {}
        for _ in range(count):
            magic, method, crc, packed, length, names, extras, comments, header = _CENTRAL.unpack_from(
                directory, position
            )
            position += _CENTRAL.size + names
            name = directory[position - names : position].decode().partition("/")[2]
            if magic != b"PK\x01\x02" or method or packed != length:
                raise ValueError(f"zip member {name} is compressed or wrongly described")
            if 0xFFFFFFFF in (length, header):
                length, header = _widened(directory[position : position + extras], length, header)
            members[name] = Member(header, length, crc)
            position += extras + comments
        return members


def _widened(extra: bytes, size: int, header: int) -> tuple[int, int]:
    """Zip64 keeps the numbers that overflowed in an extra field: the two sizes, then the offset."""
    while extra[:2] != b"\x01\x00":
        extra = extra[4 + struct.unpack_from("<H", extra, 2)[0] :]
    position = 4
    if size == 0xFFFFFFFF:
        size, position = struct.unpack_from("<Q", extra, position)[0], position + 16
    if header == 0xFFFFFFFF:
        header = struct.unpack_from("<Q", extra, position)[0]
    return size, header
