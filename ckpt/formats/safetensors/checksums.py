"""The checksums that we add to safetensors, which has none of its own.

A program that edits a file usually passes its metadata on, and with it CRCs that no longer hold. So they count only in
a header that starts with `START`, whose odd space no other writer keeps.
"""

from collections.abc import Sequence

from ckpt.core.errors import DamagedError
from ckpt.core.reading.checksums import crc32

CRC_ATTRIBUTE = "ckpt_crc32"
START = b'{"__metadata__":{"ckpt_crc32" :"'
_DIGITS = 8


def as_hex(crcs: Sequence[int]) -> str:
    """Returns CRCs as text, whose length does not depend on their values."""
    return "".join(f"{crc:08x}" for crc in crcs)


def with_crcs(header: bytes, tensor_crcs: Sequence[int]) -> bytes:
    """Returns the JSON of a header with CRCs first in its metadata: that of the rest of it, and one for each tensor."""
    rest = as_hex(tensor_crcs).encode() + b'",' + header.removeprefix(b'{"__metadata__":{')
    rest += b" " * (-(len(START) + _DIGITS + len(rest)) % 8)
    return START + as_hex([crc32(rest)]).encode() + rest


def crcs_in(header: bytes, file: object) -> list[int] | None:
    """Checks the JSON of a header, and returns the CRC of each tensor in its order. None unless we wrote it."""
    if not header.startswith(START):
        return None
    own_crc = header[len(START) : len(START) + _DIGITS]
    rest = header[len(START) + _DIGITS :]
    if own_crc != as_hex([crc32(rest)]).encode():
        raise DamagedError(f"{file} is corrupt: its header does not match its CRC. Restore it from another copy.")
    digits = rest[: rest.index(b'"')]
    return [int(digits[start : start + _DIGITS], 16) for start in range(0, len(digits), _DIGITS)]
