"""Stored bytes, as much of them as a reader needs to know."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ckpt.core.arrays import BYTE, Array


class Handle(ABC):
    @abstractmethod
    def read_into(self, offset: int, out: Array) -> int:
        """Fills `out` (flat, uint8) and returns the count, which is short only at the end of the blob."""

    def read_at(self, offset: int, size: int) -> bytes:
        out = np.empty(size, BYTE)
        return out[: self.read_into(offset, out)].tobytes()

    def close(self) -> None:  # noqa: B027
        pass


class Blob(Protocol):
    """A file, or something that acts as one. `str()` names it in messages."""

    @property
    def is_remote(self) -> bool:
        """Whether each read is a request that is worth making early."""

    def open(self) -> Handle: ...


class MemoryBlob(Handle):
    is_remote = False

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
