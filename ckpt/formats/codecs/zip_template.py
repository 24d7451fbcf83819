"""Recognizes a zip that is laid out like one that has been parsed, which takes a tenth of the time to parse it."""

import struct
from collections.abc import Sequence

from ckpt.core.reading.checksums import crc32
from ckpt.formats.codecs.zip_reader import ZipMember

_CRC_IN_RECORD = 16


class ZipTemplate:
    """Fits the zips that differ from its own only in the contents of one member, and of the members after that one.

    Args:
        data: the whole zip.
        members: all its members.
        payload: the one whose bytes are wanted. It is not compressed.
        start: where those begin.
    """

    def __init__(self, data: bytes, members: Sequence[ZipMember], payload: ZipMember, start: int) -> None:
        self._payload = slice(start, start + payload.size)
        self._crc_start = payload.record + _CRC_IN_RECORD

        # What must be equal: all before the payload, and the directory without the CRCs of the members that may differ.
        position = min(member.record for member in members)
        fields = [f"{start}s{position - start}x"]
        for crc_start in sorted(one.record + _CRC_IN_RECORD for one in members if one.header >= payload.header):
            fields.append(f"{crc_start - position}s4x")
            position = crc_start + 4
        fields.append(f"{len(data) - position}s")
        self._fixed_parts = struct.Struct("<" + "".join(fields))
        self._expected = self._fixed_parts.unpack(data)

    def payload_of(self, data: memoryview) -> memoryview | None:
        """Returns the member's bytes in a zip of the same length, or None unless that fits and they match their CRC."""
        if self._fixed_parts.unpack(data) != self._expected:
            return None
        payload = data[self._payload]
        stored_crc = int.from_bytes(data[self._crc_start : self._crc_start + 4], "little")
        return payload if crc32(payload) == stored_crc else None
