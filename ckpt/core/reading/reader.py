"""One worker's means of reading: its open files, and its record of checksums."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from ckpt.core.arrays import BYTE, Array
from ckpt.core.errors import DamagedError
from ckpt.core.reading.blobs import Blob, Extent, Handle, Payload
from ckpt.core.reading.buffers import Buffers
from ckpt.core.reading.checksums import Ledger, check_whole, crc32
from ckpt.core.reading.prefetch import Prefetcher
from ckpt.core.text import KiB, MiB

T = TypeVar("T")
_MAX_HANDLES = 128
_MIN_COUNTED_SLICE = 8 * KiB  # the ledger would need too much memory for shorter ones


class Reader:
    """Reads from blobs, and checks what it reads against their CRCs. It belongs to one thread.

    Args:
        block_bytes: how much it reads at a time, where it chooses the size itself.
        prefetch_bytes: how much it may fetch ahead from a remote store.
        fetches_gaps: whether it may then fetch bytes that it does not need, to save requests.

    Attributes:
        holds_tiny_chunks: whether a tiny chunk is read whole with its headers. That suits all who want most of it.
    """

    holds_tiny_chunks = True

    def __init__(self, block_bytes: int = MiB, prefetch_bytes: int = 0, fetches_gaps: bool = True) -> None:
        self._prefetcher = Prefetcher(prefetch_bytes, fetches_gaps) if prefetch_bytes else None
        self.block_bytes = block_bytes
        self.ledger = Ledger()
        self._handles: dict[Blob, Handle] = {}
        self._scratch = Buffers()
        self._held_blob: Blob | None = None
        self._held_start = 0
        self._held_data = memoryview(b"")

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def close(self) -> None:
        while self._handles:
            _, handle = self._handles.popitem()
            handle.close()

    def hold(self, extent: Extent) -> memoryview:
        """Reads an extent in one call, for the several small reads that follow. Each call would hand the GIL on."""
        blob, start, stop = extent
        held = self._from_held(blob, start, stop - start)
        if held:
            return held
        data = np.empty(stop - start, BYTE)
        self.read_into(blob, start, data)
        self._held_data = data.data
        self._held_blob = blob
        self._held_start = start
        return self._held_data

    def _from_held(self, blob: Blob, start: int, size: int) -> memoryview | None:
        offset = start - self._held_start
        if blob is self._held_blob and 0 <= offset <= len(self._held_data) - size:
            return self._held_data[offset : offset + size]
        return None

    def read_into(self, blob: Blob, start: int, out: Array) -> None:
        """Fills `out`, which is flat and of uint8, or raises DamagedError if the blob ends too early."""
        held = self._from_held(blob, start, len(out))
        if held:
            out.data[:] = held
            return
        done = self._prefetcher.read_into(blob, start, out) if self._prefetcher else 0
        if done < len(out):
            done += self._handle(blob).read_into(start + done, out[done:])
        if done < len(out):
            raise _cut_short(blob, start + len(out))

    def read(self, blob: Blob, start: int, size: int) -> bytes:
        """Returns exactly `size` bytes."""
        held = self._from_held(blob, start, size)
        if held:
            return bytes(held)
        out = np.empty(size, BYTE)
        self.read_into(blob, start, out)
        return out.tobytes()

    def read_payload(self, payload: Payload, start: int, out: Array) -> None:
        """Reads from position `start` of a payload, and counts the bytes towards its checksum."""
        self.read_into(payload.blob, payload.start + start, out)
        self.ledger.record(payload, start, out)

    def read_payload_slices(self, payload: Payload, start: int, step: int, out: Array) -> None:
        """Fills the rows of `out` from the positions `start`, `start + step` and so on of a payload."""
        positions = range(start, start + len(out) * step, step)
        length = out.shape[1]
        if length >= _MIN_COUNTED_SLICE:
            for position, row in zip(positions, out):
                self.read_payload(payload, position, row)
            return
        self.ledger.postpone(payload)
        if payload.blob.is_remote:
            for position, row in zip(positions, out):
                self.read_into(payload.blob, payload.start + position, row)
            return
        handle = self._handle(payload.blob)  # the slices are many, so the blob is looked up only once
        for position, row in zip(positions, out):
            if handle.read_into(payload.start + position, row) < length:
                raise _cut_short(payload.blob, payload.start + position + length)

    def crc(self, blob: Blob, start: int, stop: int) -> int:
        """Reads a range of a blob, and returns its CRC32."""
        crc = 0
        blocks = (Extent(blob, low, min(low + self.block_bytes, stop)) for low in range(start, stop, self.block_bytes))
        for _, low, high in self.ahead(blocks, lambda extent: [extent]):
            with self._scratch.borrow((high - low,)) as data:
                self.read_into(blob, low, data)
                crc = crc32(data.data, crc)
        return crc

    def checked_crc(self, payload: Payload) -> int:
        """Reads a whole payload, and returns its CRC32. Raises if another one is stored."""
        crc = self._crc_within(payload, 0, payload.size)
        check_whole(payload, crc)
        return crc

    def settle(self, payloads: Iterable[Payload] | None = None) -> None:
        """Finishes the check of payloads that were read in part, by reading the rest."""
        if payloads is None:
            payloads = self.ledger.unsettled()
        for payload in payloads:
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
                oldest = next(iter(self._handles))
                self._handles.pop(oldest).close()
            handle = blob.open()
            self._handles[blob] = handle
        return handle


def _cut_short(blob: Blob, position: int) -> DamagedError:
    return DamagedError(f"{blob} is cut short: it ends before byte {position}. Restore it from another copy.")
