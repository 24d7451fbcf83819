"""One worker's means of reading: its open files, and its record of checksums."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from ckpt.core.arrays import BYTE, Array
from ckpt.core.blobs import Blob, Extent, Handle, Payload
from ckpt.core.buffers import Buffers
from ckpt.core.checksums import Ledger, crc32
from ckpt.core.errors import DamagedError
from ckpt.core.prefetch import Prefetcher
from ckpt.core.text import MiB

T = TypeVar("T")
_MAX_HANDLES = 128


class Reader:
    """Belongs to one thread. It reads at most about `block_bytes` at a time where it chooses the size itself."""

    def __init__(self, block_bytes: int = MiB, prefetch_bytes: int = 0) -> None:
        self._prefetcher = Prefetcher(prefetch_bytes) if prefetch_bytes else None
        self.block_bytes = block_bytes
        self.ledger = Ledger()
        self._handles: dict[Blob, Handle] = {}
        self._scratch = Buffers()
        self._held: tuple[Blob | None, int, bytes] = None, 0, b""

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].close()

    def hold(self, extent: Extent) -> None:
        """Reads it in one call, for the several small reads that follow. Each call would hand the GIL on."""
        self._held = extent.blob, extent.start, self.read(extent.blob, extent.start, extent.stop - extent.start)

    def _from_held(self, blob: Blob, start: int, size: int) -> bytes | None:
        held, base, data = self._held
        is_inside = held is blob and base <= start <= base + len(data) - size
        return data[start - base : start - base + size] if is_inside else None

    def read_into(self, blob: Blob, start: int, out: Array) -> None:
        if data := self._from_held(blob, start, len(out)):
            out.data[:] = data
            return
        done = self._prefetcher.read_into(blob, start, out) if self._prefetcher else 0
        if done < len(out) and done + self._handle(blob).read_into(start + done, out[done:]) < len(out):
            raise DamagedError(
                f"{blob} is cut short: it ends before byte {start + len(out)}. Restore it from another copy."
            )

    def read(self, blob: Blob, start: int, size: int) -> bytes:
        if data := self._from_held(blob, start, size):
            return data
        out = np.empty(size, BYTE)
        self.read_into(blob, start, out)
        return out.tobytes()

    def read_payload(self, payload: Payload, start: int, out: Array) -> None:
        """Reads from position `start` of a payload, and counts the bytes towards its checksum."""
        self.read_into(payload.blob, payload.start + start, out)
        self.ledger.record(payload, start, out)

    def crc(self, blob: Blob, start: int, stop: int) -> int:
        crc = 0
        blocks = (Extent(blob, low, min(low + self.block_bytes, stop)) for low in range(start, stop, self.block_bytes))
        for _, low, high in self.ahead(blocks, lambda extent: [extent]):
            with self._scratch.borrow((high - low,)) as data:
                self.read_into(blob, low, data)
                crc = crc32(data.data, crc)
        return crc

    def settle(self, payloads: Iterable[Payload] | None = None) -> None:
        """Finishes the check of payloads that were read in part, by reading the rest."""
        for payload in self.ledger.unsettled() if payloads is None else payloads:
            self.ledger.settle(payload, functools.partial(self._crc_within, payload))

    def ahead(self, work: Iterable[T], extents: Callable[[T], Iterable[Extent]]) -> Iterator[T]:
        """Yields `work`. From a remote store, what `extents` says that an item needs is fetched before its turn."""
        return self._prefetcher.ahead(work, extents) if self._prefetcher else iter(work)

    def _crc_within(self, payload: Payload, start: int, stop: int) -> int:
        return self.crc(payload.blob, payload.start + start, payload.start + stop)

    def _handle(self, blob: Blob) -> Handle:
        handle = self._handles.get(blob)
        if handle is None:
            if len(self._handles) >= _MAX_HANDLES:
                self._handles.pop(next(iter(self._handles))).close()
            handle = self._handles[blob] = blob.open()
        return handle
