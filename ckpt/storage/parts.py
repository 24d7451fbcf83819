"""Uploads in parts that overlap in time, as S3 and Azure take them."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait

from ckpt.core import background
from ckpt.storage.store import Upload, part_bytes

_PARTS_UNDER_WAY = 2


def parts_memory(size: int) -> int:
    """Returns the most memory that such an upload holds."""
    return min(size, _PARTS_UNDER_WAY * part_bytes(size))


class PartUpload(Upload):
    """One request for a file that fits a part, and otherwise one for each part and a last one that joins them."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._part_bytes = part_bytes(size)
        self._buffer = bytearray()
        self._filled = 0
        self._parts: list[Future[str]] = []
        self._under_way: deque[tuple[Future[str], bytearray]] = deque()

    @abstractmethod
    def send_whole(self, data: bytearray) -> None:
        """Writes the object in one request."""

    def begin(self) -> None:
        """Is called before the first part."""

    @abstractmethod
    def send_part(self, number: int, data: bytearray) -> str:
        """Sends a part, of which the first has the number 1, and returns what the store calls it."""

    @abstractmethod
    def join(self, parts: list[str]) -> None:
        """Makes the object of these parts."""

    def write(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            if not self._filled:
                self._buffer = self._free_buffer()
            count = min(len(rest), len(self._buffer) - self._filled)
            assert count, "more is written than was announced"
            memoryview(self._buffer)[self._filled : self._filled + count] = rest[:count]
            rest = rest[count:]
            self._filled += count
            if self._filled == len(self._buffer) and self._size > self._part_bytes:
                self._start_part(self.send_part, self._buffer)
                self._filled = 0

    def _free_buffer(self) -> bytearray:
        """Returns the buffer of a part that has arrived, if it can. New ones would fragment the heap."""
        buffer = self._wait_for_room()
        size = min(self._part_bytes, self._size - len(self._parts) * self._part_bytes)
        if len(buffer) < size:
            return bytearray(size)
        return buffer if len(buffer) == size else buffer[:size]

    def _wait_for_room(self) -> bytearray:
        if len(self._under_way) < _PARTS_UNDER_WAY:
            return bytearray()
        part, buffer = self._under_way.popleft()
        part.result()
        return buffer

    def add_part(self, send: Callable[[int], str]) -> None:
        """Adds a part whose bytes do not pass through here. `send` takes its number."""
        self._wait_for_room()
        self._start_part(lambda number, _: send(number), bytearray())

    def _start_part(self, send: Callable[[int, bytearray], str], data: bytearray) -> None:
        if not self._parts:
            self.begin()
        part = background.start(send, len(self._parts) + 1, data)
        self._parts.append(part)
        self._under_way.append((part, data))

    def publish(self) -> None:
        buffer = self._buffer
        self._buffer = bytearray()
        self._under_way.clear()
        if self._parts:
            self.join([part.result() for part in self._parts])
        else:
            self.send_whole(buffer)

    def abort(self) -> None:
        wait(self._parts)
