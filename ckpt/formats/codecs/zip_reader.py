"""Finds the members of a `torch.save` zip that lies anywhere in a file.

The standard `zipfile` hides where a member's bytes start, and takes several times as long for each of the hundred
thousand small zips in a DCP checkpoint.
"""

import copy
import struct
import zipfile
from typing import NamedTuple

from ckpt.core.errors import UnsupportedError, check_limit
from ckpt.core.reading.blobs import Extent, Payload
from ckpt.core.reading.checksums import crc32, mismatch
from ckpt.core.reading.reader import Reader
from ckpt.formats.codecs.streams import Decompressed, deflate

MAGIC = b"PK\x03\x04"
_END_MAGIC = b"PK\x05\x06"
_TAIL = 1024  # holds the whole directory of a one-tensor zip
_MAX_COMMENT = 0xFFFF
_OVERFLOW = 0xFFFFFFFF
_ENCRYPTED = 1
_END = struct.Struct("<4s6xHII2x")
_END64 = struct.Struct("<4s28xQQQ")
_LOCATOR64_SIZE = 20
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")


class ZipMember(NamedTuple):
    """A member as the directory describes it. `header` and `record` are the positions of its two entries."""

    header: int
    stored_size: int
    size: int
    crc: int
    method: int
    flags: int
    record: int


class Archive:
    """The directory of a zip. Use it inside `parsing()`.

    Attributes:
        members: Those in the first member's top folder, which is the one that torch reads, by their names within it.
        names: The full names of all members.
    """

    def __init__(self, extent: Extent, key: str, reader: Reader) -> None:
        self.extent = extent
        self.members: dict[str, ZipMember] = {}
        self.names: list[str] = []
        self._key = key
        self._reader = reader
        self._size = extent.stop - extent.start
        self._cached = (0, b"")
        self._read_directory()

    def payload(self, name: str, key: str | None = None) -> Payload:
        """Returns where a member's bytes are. `key` names them in errors."""
        header, stored_size, size, crc, method, flags, _ = self.members[name]
        magic, name_size, extra_size = _LOCAL.unpack(self._read(header, _LOCAL.size))
        start = header + _LOCAL.size + name_size + extra_size
        if magic != MAGIC or start + stored_size > self._size:
            raise ValueError(f"zip member {name} is not where the directory says")
        blob = self.extent.blob
        start += self.extent.start
        if flags & _ENCRYPTED or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(
                f"{blob} was zipped again, with a password or a compression that torch cannot read either. "
                "Unzip it, and zip its folder with `zip -0 -r`."
            )
        if method == zipfile.ZIP_DEFLATED:
            blob = Decompressed(Extent(blob, start, start + stored_size), deflate)
            start = 0
        elif stored_size != size:
            raise ValueError(f"zip member {name} has two different sizes")
        # torch writes zeros when its CRCs are switched off.
        return Payload(blob, start, size, crc or None, key or self._key)

    def span(self, name: str) -> Extent:
        """Returns an extent that holds a member with its header, without reading that header."""
        member = self.members[name]
        if member.header + member.stored_size > self._size:
            raise ValueError(f"zip member {name} lies outside the zip")
        start = self.extent.start + member.header
        return Extent(self.extent.blob, start, min(start + _TAIL + member.stored_size, self.extent.stop))

    def using(self, reader: Reader) -> "Archive":
        """Returns a copy for the thread that owns this reader."""
        other = copy.copy(self)
        other._reader = reader
        return other

    def read(self, name: str, limit: int) -> bytes:
        """Returns the bytes of a member, checked against their CRC."""
        payload = self.payload(name)
        check_limit(self.extent.blob, f"bytes in {name}", payload.size, limit)
        if payload.blob is self.extent.blob:
            data = self._read(payload.start - self.extent.start, payload.size)
        else:
            data = self._reader.read(payload.blob, payload.start, payload.size)
        if payload.crc not in (None, crc32(data)):
            raise mismatch(payload)
        return data

    def check_byte_order(self) -> None:
        if "byteorder" in self.members and self.read("byteorder", _TAIL) != b"little":
            raise big_endian(self.extent.blob)

    def _read(self, start: int, size: int) -> bytes:
        """Reads a little more than asked for, since headers follow one another."""
        if start < 0 or start + size > self._size:
            raise ValueError("a zip record lies outside the zip")
        base, data = self._cached
        if start < base or start + size > base + len(data):
            base = start
            length = min(max(size, _TAIL), self._size - start)
            data = self._reader.read(self.extent.blob, self.extent.start + start, length)
            self._cached = (base, data)
        return data[start - base : start - base + size]

    def _find_directory(self) -> tuple[int, int, int]:
        """Returns the number of members, the size of the directory and its position."""
        tail = self._read(max(0, self._size - _TAIL), min(_TAIL, self._size))
        end = len(tail) - _END.size
        if not tail.startswith(_END_MAGIC, end):  # a comment follows the end record
            length = min(_TAIL + _MAX_COMMENT, self._size)
            tail = self._read(self._size - length, length)
            end = tail.rfind(_END_MAGIC)
        if end < 0:
            raise ValueError("the zip has no end record")
        _, count, size, start = _END.unpack_from(tail, end)
        locator = end - _LOCATOR64_SIZE
        if locator >= _END64.size and tail.startswith(b"PK\x06\x07", locator):
            _, count, size, start = _END64.unpack_from(tail, locator - _END64.size)
        return count, size, start

    def _read_directory(self) -> None:
        count, size, start = self._find_directory()
        directory = self._read(start, size)
        position = 0
        top_folder = None
        for _ in range(count):
            fields = _CENTRAL.unpack_from(directory, position)
            magic, flags, method, crc, stored_size, size, name_size, extra_size, comment_size, header = fields
            if magic != b"PK\x01\x02":
                raise ValueError("the zip directory is not where the end record says")
            record = start + position
            position += _CENTRAL.size + name_size
            full_name = directory[position - name_size : position].decode("utf-8", "replace")
            if _OVERFLOW in (size, stored_size, header):
                extra = directory[position : position + extra_size]
                size, stored_size, header = _widened(extra, [size, stored_size, header])
            position += extra_size + comment_size
            self.names.append(full_name)
            folder, _, name = full_name.partition("/")
            if top_folder is None:
                top_folder = folder
            if folder == top_folder:
                self.members[name] = ZipMember(header, stored_size, size, crc, method, flags, record)


def big_endian(file: object) -> UnsupportedError:
    """Returns the error for a file from a big-endian machine."""
    return UnsupportedError(f"{file} is big-endian. Save it again on a little-endian machine.")


def _widened(extra: bytes, numbers: list[int]) -> list[int]:
    """Replaces the numbers that overflowed with their true values, which Zip64 keeps in an extra field."""
    while extra[:2] != b"\x01\x00":
        (length,) = struct.unpack_from("<H", extra, 2)
        extra = extra[4 + length :]
    position = 4
    for index, number in enumerate(numbers):
        if number == _OVERFLOW:
            (numbers[index],) = struct.unpack_from("<Q", extra, position)
            position += 8
    return numbers
