"""Fetches byte ranges before they are read, merged into few requests that overlap in time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from typing import Generic, TypeVar

from ckpt.core import background
from ckpt.core.arrays import Array
from ckpt.core.reading.blobs import Blob, Extent
from ckpt.core.text import KiB, MiB

T = TypeVar("T")
_BATCHES = 4  # in the window
_MAX_BATCH_BYTES = 8 * MiB  # a larger window is better spent on more requests
_BATCH_EXTENTS = 4096
_MAX_HELD_REQUESTS = 8 * background.MAX_REQUESTS  # this also bounds the search for each read
_MAX_GAP = 128 * KiB  # cheaper to fetch than to ask again
_PADDING = 64  # what formats leave between neighbours


class _Request:
    """An extent that is being fetched, and is kept as long as some batch uses it."""

    def __init__(self, extent: Extent) -> None:
        self.extent = extent
        self.users = 0
        self.data = background.start(_fetch, extent)


def _fetch(extent: Extent) -> bytes:
    handle = extent.blob.open()
    try:
        return handle.read_at(extent.start, extent.stop - extent.start)
    finally:
        handle.close()


class _Batch(Generic[T]):
    """Consecutive items of work, and the requests that they need."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.requests: list[_Request] = []


class Prefetcher:
    """Holds about `window` bytes. Whatever it lacks is read directly, so a wrong hint costs only time.

    With `fetches_gaps`, it saves requests by also fetching what lies between ranges that are close together.
    """

    def __init__(self, window: int, fetches_gaps: bool = True) -> None:
        self._window = window
        self._batch_bytes = min(window // _BATCHES, _MAX_BATCH_BYTES)
        self._max_gap = _MAX_GAP if fetches_gaps else _PADDING
        self._requests: dict[Blob, list[_Request]] = {}
        self._held_bytes = 0
        self._held_requests = 0

    def ahead(self, work: Iterable[T], extents: Callable[[T], Iterable[Extent]]) -> Iterator[T]:
        """Yields the items of `work`, and meanwhile fetches the extents of those that follow."""
        items = iter(work)
        batches: deque[_Batch[T]] = deque()
        try:
            while True:
                while not batches or self._has_room(len(batches)):
                    batch = self._next_batch(items, extents)
                    if not batch.items:
                        break
                    batches.append(batch)
                if not batches:
                    return
                yield from batches[0].items
                self._release(batches.popleft())
        finally:
            for batch in batches:
                self._release(batch)

    def read_into(self, blob: Blob, start: int, out: Array) -> int:
        """Fills as much of the front of `out` as has been fetched, and returns the count."""
        done = 0
        while done < len(out):
            position = start + done
            request = self._request_holding(blob, position, position + 1)
            if request is None:
                break
            offset = position - request.extent.start
            part = memoryview(request.data.result())[offset : offset + len(out) - done]
            if not part:
                break  # the file is cut short
            out.data[done : done + len(part)] = part
            done += len(part)
        return done

    def _has_room(self, batches: int) -> bool:
        has_bytes = self._held_bytes + self._batch_bytes // 2 <= self._window
        return has_bytes and self._held_requests < background.MAX_REQUESTS and batches < background.MAX_REQUESTS

    def _request_holding(self, blob: Blob, start: int, stop: int) -> _Request | None:
        for request in self._requests.get(blob, ()):
            if request.extent.start <= start and stop <= request.extent.stop:
                return request
        return None

    def _next_batch(self, items: Iterator[T], extents: Callable[[T], Iterable[Extent]]) -> _Batch[T]:
        batch: _Batch[T] = _Batch()
        wanted: set[Extent] = set()
        blobs: set[Blob] = set()
        nbytes = 0
        for item in items:
            batch.items.append(item)
            for extent in extents(item):
                request = self._request_holding(*extent)
                if request:
                    batch.requests.append(request)
                elif extent not in wanted and extent.blob.is_remote and extent.start < extent.stop:
                    wanted.add(extent)
                    blobs.add(extent.blob)
                    nbytes += extent.stop - extent.start
            is_wide = len(blobs) >= background.MAX_REQUESTS or len(wanted) + len(batch.items) >= _BATCH_EXTENTS
            if nbytes >= self._batch_bytes or is_wide:
                break
        batch.requests += self._start_requests(wanted)
        for request in batch.requests:
            request.users += 1
        return batch

    def _start_requests(self, wanted: Iterable[Extent]) -> Iterator[_Request]:
        """Starts to fetch as many of the extents as there is room for."""
        request_bytes = 2 * self._batch_bytes
        max_bytes = 3 * self._window // 2
        for blob, start, stop in _merged(wanted, self._max_gap):
            for low in range(start, stop, request_bytes):
                high = min(stop, low + request_bytes)
                if self._held_bytes + high - low > max_bytes or self._held_requests >= _MAX_HELD_REQUESTS:
                    return
                request = _Request(Extent(blob, low, high))
                self._requests.setdefault(blob, []).append(request)
                self._held_bytes += high - low
                self._held_requests += 1
                yield request

    def _release(self, batch: _Batch[T]) -> None:
        for request in batch.requests:
            request.users -= 1
            if not request.users:
                wait([request.data])
                blob, start, stop = request.extent
                self._requests[blob].remove(request)
                self._held_bytes -= stop - start
                self._held_requests -= 1


def _merged(extents: Iterable[Extent], max_gap: int) -> list[Extent]:
    """Joins the extents of one blob that overlap or lie close together."""
    merged: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: (hash(extent.blob), extent.start)):
        if merged and merged[-1].blob == extent.blob and extent.start <= merged[-1].stop + max_gap:
            merged[-1] = merged[-1]._replace(stop=max(merged[-1].stop, extent.stop))
        else:
            merged.append(extent)
    return merged
