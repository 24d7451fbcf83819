"""Stored bytes, as much of them as a reader needs to know."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ckpt.core.arrays import BYTE, Array


class Handle(ABC):
    """An open blob, which is read by position."""

    @abstractmethod
    def read_into(self, offset: int, out: Array) -> int:
        """Fills `out` (flat, uint8) and returns the count, which is short only at the end of the blob."""

    def read_at(self, offset: int, size: int) -> bytes:
        """Returns `size` bytes, or fewer at the end of the blob."""
        out = np.empty(size, BYTE)
        count = self.read_into(offset, out)
        return out[:count].tobytes()

    def close(self) -> None:  # noqa: B027
        pass


class Blob(Protocol):
    """A file, or something that acts as one. `str()` names it in messages."""

    @property
    def is_remote(self) -> bool:
        """Whether each read is a request that is worth making early."""

    def open(self) -> Handle: ...


class MemoryBlob(Handle):
    """A blob whose bytes are in memory. It is its own handle."""

    is_remote = False

    def __init__(self, data: bytes, name: str) -> None:
        self.data = data
        self._name = name

    def __str__(self) -> str:
        return self._name

    def open(self) -> Handle:
        return self

    def read_into(self, offset: int, out: Array) -> int:
        part = memoryview(self.data)[offset : offset + len(out)]
        out.data[: len(part)] = part
        return len(part)


class Extent(NamedTuple):
    """The bytes of a blob from `start` up to `stop`."""

    blob: Blob
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Payload:
    """The bytes that one stored checksum covers.

    Attributes:
        blob: the file that holds them.
        start: their position in it.
        size: how many there are.
        crc: their stored CRC32, or None where the format has none.
        key: the entry that they belong to, for messages.
        is_shared: whether other entries lie in them too, so that `key` need not be the damaged one.
    """

    blob: Blob
    start: int
    size: int
    crc: int | None
    key: str
    is_shared: bool = False
