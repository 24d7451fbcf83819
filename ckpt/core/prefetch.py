"""Fetches byte ranges before they are read, merged into few requests that overlap in time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from typing import Generic, TypeVar

from ckpt.core import background
from ckpt.core.arrays import Array
from ckpt.core.blobs import Blob, Extent
from ckpt.core.text import KiB

T = TypeVar("T")
_BATCHES = 4  # in the window
_BATCH_EXTENTS = 4096
_MAX_GAP = 128 * KiB  # cheaper to fetch than to ask again


class _Segment:
    def __init__(self, extent: Extent) -> None:
        self.extent, self.users = extent, 0
        self.data = background.start(_fetch, extent)


def _fetch(extent: Extent) -> bytes:
    handle = extent.blob.open()
    try:
        return handle.read_at(extent.start, extent.stop - extent.start)
    finally:
        handle.close()


class _Batch(Generic[T]):
    def __init__(self) -> None:
        self.items: list[T] = []
        self.segments: list[_Segment] = []


class Prefetcher:
    """Holds about `window` bytes. Whatever it lacks is read directly, so a wrong hint costs only time."""

    def __init__(self, window: int) -> None:
        self._window, self._batch_bytes = window, window // _BATCHES
        self._segments: dict[Blob, list[_Segment]] = {}
        self._held = self._count = 0

    def ahead(self, work: Iterable[T], extents: Callable[[T], Iterable[Extent]]) -> Iterator[T]:
        items, queue = iter(work), deque[_Batch[T]]()
        try:
            while True:
                while (not queue or self._has_room(len(queue))) and (batch := self._next_batch(items, extents)).items:
                    queue.append(batch)
                if not queue:
                    return
                yield from queue[0].items
                self._release(queue.popleft())
        finally:
            for batch in queue:
                self._release(batch)

    def read_into(self, blob: Blob, start: int, out: Array) -> int:
        """Fills as much of the front of `out` as has been fetched, and returns the count."""
        done = 0
        while done < len(out) and (segment := self._holding(blob, start + done, start + done + 1)):
            part = memoryview(segment.data.result())[start + done - segment.extent.start :][: len(out) - done]
            if not part:
                break  # the file is cut short
            out.data[done : done + len(part)] = part
            done += len(part)
        return done

    def _has_room(self, batches: int) -> bool:
        has_bytes = self._held + self._batch_bytes // 2 <= self._window
        return has_bytes and self._count < background.MAX_REQUESTS and batches < background.MAX_REQUESTS

    def _holding(self, blob: Blob, start: int, stop: int) -> _Segment | None:
        return next(
            (s for s in self._segments.get(blob, ()) if s.extent.start <= start and stop <= s.extent.stop), None
        )

    def _next_batch(self, items: Iterator[T], extents: Callable[[T], Iterable[Extent]]) -> _Batch[T]:
        batch, wanted, blobs, size = _Batch[T](), set[Extent](), set[Blob](), 0
        for item in items:
            batch.items.append(item)
            for extent in extents(item):
                if segment := self._holding(*extent):
                    batch.segments.append(segment)
                elif extent not in wanted and extent.blob.is_remote and extent.start < extent.stop:
                    wanted.add(extent)
                    blobs.add(extent.blob)
                    size += extent.stop - extent.start
            is_wide = len(blobs) >= background.MAX_REQUESTS or len(wanted) + len(batch.items) >= _BATCH_EXTENTS
            if size >= self._batch_bytes or is_wide:
                break
        batch.segments += self._request(wanted)
        for segment in batch.segments:
            segment.users += 1
        return batch

    def _request(self, wanted: Iterable[Extent]) -> Iterator[_Segment]:
        for blob, start, stop in _merged(wanted):
            for low in range(start, stop, 2 * self._batch_bytes):
                high = min(stop, low + 2 * self._batch_bytes)
                if self._held + high - low > 3 * self._window // 2 or self._count >= 8 * background.MAX_REQUESTS:
                    return
                self._segments.setdefault(blob, []).append(segment := _Segment(Extent(blob, low, high)))
                self._held, self._count = self._held + high - low, self._count + 1
                yield segment

    def _release(self, batch: _Batch[T]) -> None:
        for segment in batch.segments:
            segment.users -= 1
            if not segment.users:
                wait([segment.data])
                blob, start, stop = segment.extent
                self._segments[blob].remove(segment)
                self._held, self._count = self._held - (stop - start), self._count - 1


def _merged(extents: Iterable[Extent]) -> list[Extent]:
    merged: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: (hash(extent.blob), extent.start)):
        if merged and merged[-1].blob == extent.blob and extent.start <= merged[-1].stop + _MAX_GAP:
            merged[-1] = merged[-1]._replace(stop=max(merged[-1].stop, extent.stop))
        else:
            merged.append(extent)
    return merged
