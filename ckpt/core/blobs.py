"""Stored bytes, as much of them as a reader needs to know."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ckpt.core.arrays import Array


class Handle(Protocol):
    def read_into(self, offset: int, out: Array) -> int:
        """Fills `out` (flat, uint8) and returns the count, which is short only at the end of the blob."""

    def close(self) -> None: ...


class Blob(Protocol):
    """A file, or something that acts as one. `str()` names it in messages."""

    def open(self) -> Handle: ...


class MemoryBlob:
    def __init__(self, data: bytes, name: str) -> None:
        self.data, self._name = data, name

    def __str__(self) -> str:
        return self._name

    def open(self) -> Handle:
        return self

    def read_into(self, offset: int, out: Array) -> int:
        part = memoryview(self.data)[offset : offset + len(out)]
        out.data[: len(part)] = part
        return len(part)

    def close(self) -> None:
        pass


class Extent(NamedTuple):
    blob: Blob
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Payload:
    """The bytes that one stored checksum covers. `crc` is None where the format has none."""

    blob: Blob
    start: int
    size: int
    crc: int | None
    key: str
