"""Lays out a `torch.save` zip for streaming: sizes are known at the start, CRCs only at the end."""

import functools
import math
import struct
from collections.abc import Sequence

from ckpt.core.arrays import DType
from ckpt.core.boxes import Shape
from ckpt.core.reading.checksums import crc32
from ckpt.core.tensors.file_layout import Frame
from ckpt.formats.codecs import pickling

_ALIGNMENT = 64  # torch's own, which lets `mmap=True` use the bytes in place
_OVERFLOW = 0xFFFFFFFF
_FLAGS = 0x808  # a descriptor follows the data; names are UTF-8
_DATE = 0x21  # 1980-01-01, so that equal content gives equal bytes

# `.format_version` is left out: given that, torch computes offsets from its own layout instead of reading them.
FIXED_MEMBERS = {"byteorder": b"little", "version": b"3\n"}


class ZipLayout:
    """Places members one after the other, and then gives the directory for them."""

    def __init__(self) -> None:
        self._position = 0
        self._members: list[tuple[bytes, int, int]] = []

    def add(self, name: str, size: int) -> Frame:
        """Appends a member, and returns what surrounds its bytes."""
        path = f"archive/{name}".encode()
        wide = size >= _OVERFLOW
        extra = struct.pack("<HH16x", 1, 16) if wide else b""
        if name.startswith("data/"):
            padding = -(self._position + 30 + len(path) + len(extra) + 4) % _ALIGNMENT
            extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        header = struct.pack("<4sHH4xH12xHH", b"PK\x03\x04", 45 if wide else 20, _FLAGS, _DATE, len(path), len(extra))
        frame = Frame(header + path + extra, (b"PK\x07\x08", struct.pack("<QQ" if wide else "<II", size, size)))
        self._members.append((path, size, self._position))
        self._position += len(frame.head) + size + frame.tail_size
        return frame

    def directory(self, crcs: Sequence[int]) -> bytes:
        """Returns what ends the zip, given the CRC of each member."""
        records = b"".join(_central(*member, crc) for member, crc in zip(self._members, crcs, strict=True))
        count = len(self._members)
        size = len(records)
        start = self._position
        if count >= 0xFFFF or start + size >= _OVERFLOW:
            records += struct.pack("<4sQHH8xQQQQ", b"PK\x06\x06", 44, 45, 45, count, count, size, start)
            records += struct.pack("<4s4xQI", b"PK\x06\x07", start + size, 1)
        count = min(count, 0xFFFF)
        return records + struct.pack("<4s4xHHII2x", b"PK\x05\x06", count, count, size, min(start, _OVERFLOW))


def _central(path: bytes, size: int, offset: int, crc: int) -> bytes:
    """Returns a member's record in the directory. Numbers that overflow go into a Zip64 extra field."""
    wide = [number for number in (size, size, offset) if number >= _OVERFLOW]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    size = min(size, _OVERFLOW)
    offset = min(offset, _OVERFLOW)
    version = 45 if wide else 20
    fields = (version, version, _FLAGS, _DATE, crc, size, size, len(path), len(extra), offset)
    return struct.pack("<4sHHH4xHIIIHH10xI", b"PK\x01\x02", *fields) + path + extra


@functools.lru_cache(maxsize=4096)
def tensor_frame(dtype: DType, shape: Shape) -> Frame:
    """Returns what turns a tensor's row-major bytes into a whole `torch.save` zip: one item of a DCP data file."""
    members = {"data.pkl": pickling.START + pickling.tensor(dtype, shape, "0") + pickling.STOP, **FIXED_MEMBERS}
    layout = ZipLayout()
    head = b""
    crcs = []
    for name, data in members.items():
        frame = layout.add(name, len(data))
        crcs.append(crc32(data))
        head += frame.head + data + frame.tail(crcs[-1])
    frame = layout.add("data/0", math.prod(shape) * dtype.itemsize)
    directory = layout.directory([*crcs, 0])
    crc_start = directory.rindex(b"archive/data/0") - 30  # in the last member's record
    before_crc, after_crc = frame.tail_parts
    tail_parts = (before_crc, after_crc + directory[:crc_start], directory[crc_start + 4 :])
    return Frame(head + frame.head, tail_parts)
