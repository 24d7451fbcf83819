"""Uploads in parts that overlap in time, as S3 and Azure take them."""

import io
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


class PartBuffer(io.BytesIO):
    """The body of a request. The clients send a file piece by piece, while they copy plain bytes several times."""

    size = 0

    def start(self, size: int) -> None:
        """Makes room for so many bytes, in one allocation."""
        self.size = size
        self.truncate(size)
        self.seek(size - 1)
        self.write(b"\0")
        self.seek(0)

    def close(self) -> None:
        """A client closes what it has sent, but the request may have to be repeated."""


class PartUpload(Upload):
    """One request for a file that fits a part, and otherwise one for each part and a last one that joins them."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._part_bytes = part_bytes(size)
        self._part: PartBuffer | None = None  # the one that is being filled
        self._keeps_head = False
        self._head: PartBuffer | None = None  # the first part, if it is full and waits to be sent last
        self._count = 0  # of the parts that are full
        self._parts: dict[int, Future[str]] = {}  # by their numbers
        self._under_way: deque[tuple[Future[str], PartBuffer]] = deque()

    @abstractmethod
    def send_whole(self, data: PartBuffer) -> None:
        """Writes the object in one request."""

    def begin(self) -> None:
        """Is called before the first part."""

    @abstractmethod
    def send_part(self, number: int, data: PartBuffer) -> str:
        """Sends a part, of which the first has the number 1, and returns what the store calls it."""

    @abstractmethod
    def join(self, parts: list[str]) -> None:
        """Makes the object of these parts."""

    def write(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            if self._part is None:
                unsent = self._size - self._count * self._part_bytes
                assert unsent > 0, "more is written than was announced"
                self._part = self._wait_for_room()
                self._part.start(min(self._part_bytes, unsent))
            count = self._part.write(rest[: self._part.size - self._part.tell()])
            assert count, "more is written than was announced"
            rest = rest[count:]
            if self._part.tell() == self._part.size and self._size > self._part_bytes:
                self._count += 1
                if self._keeps_head and self._count == 1:
                    self._head = self._part
                else:
                    self._start_part(self.send_part, self._count, self._part)
                self._part = None

    def keep_head(self) -> None:
        self._keeps_head = True

    def rewrite_head(self, data: bytes) -> None:
        first = self._head or self._part
        assert first is not None and len(data) <= first.size, "the head has been sent"
        first.seek(0)
        first.write(data)
        first.seek(first.size)
        if self._head:
            self._start_part(self.send_part, 1, self._head)
            self._head = None

    def _wait_for_room(self) -> PartBuffer:
        """Returns the buffer of a part that has arrived, if one has to be waited for. New ones fragment the heap."""
        if len(self._under_way) < _PARTS_UNDER_WAY:
            return PartBuffer()
        sent, part = self._under_way.popleft()
        sent.result()
        return part

    def add_part(self, send: Callable[[int], str]) -> None:
        """Adds a part whose bytes do not pass through here. `send` takes its number."""
        self._wait_for_room()
        self._count += 1
        self._start_part(lambda number, _: send(number), self._count, PartBuffer())

    def _start_part(self, send: Callable[[int, PartBuffer], str], number: int, data: PartBuffer) -> None:
        if not self._parts:
            self.begin()
        part = background.start(send, number, data)
        self._parts[number] = part
        self._under_way.append((part, data))

    def publish(self) -> None:
        whole = self._part or PartBuffer()
        self._part = None
        self._under_way.clear()
        if self._parts:
            self.join([self._parts[number].result() for number in range(1, self._count + 1)])
        else:
            self.send_whole(whole)

    def abort(self) -> None:
        wait(self._parts.values())
