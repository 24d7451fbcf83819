"""The unit that streams steps into files."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ckpt.core import background
from ckpt.core.arrays import Array, copy_into, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.checksums import crc32, crc32_combine
from ckpt.core.context import Context
from ckpt.core.errors import StorageError
from ckpt.core.file_layout import FileLayout, FileRecord, Frame
from ckpt.core.text import KiB
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.steps import Piece, Step, stream
from ckpt.storage.local import InPlace
from ckpt.storage.location import Location
from ckpt.storage.store import Upload

_JOIN_BELOW = 64 * KiB  # copying this much is cheaper than two more system calls


@dataclass(slots=True, eq=False)
class OutFile:
    folder: Location
    name: str
    size: int = 0
    footer: Callable[[Sequence[int]], bytes] | None = None
    shared: bool = False  # other units write other parts of it, so the job publishes it
    exclusive: bool = False
    # Set for a file that counts as soon as it is seen. Its source's CRCs must then be settled first.
    before_publish: Callable[[], None] | None = None

    @property
    def location(self) -> Location:
        return self.folder / self.name


class Place(NamedTuple):
    file: OutFile
    offset: int
    frame: Frame


class WriteUnit:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.places: dict[Piece, Place] = {}
        self.nbytes = self.memory = 0

    @staticmethod
    def of_layout(file: OutFile, layout: FileLayout) -> WriteUnit:
        """One whole file, written from front to back."""
        unit, offset = WriteUnit(), 0
        file.size, file.footer = layout.size, layout.footer
        for section in layout.sections:
            piece = Piece(section.key, section.tensor, Box.whole(section.tensor.shape))
            unit.add(Step([piece]), [Place(file, offset, section.frame)])
            offset += section.size
        unit.memory = file.folder.store.upload_memory(file.size)
        return unit

    def add(self, step: Step, places: Sequence[Place]) -> None:
        self.steps.append(step)
        self.places.update(zip(step.pieces, places))
        self.nbytes += step.nbytes

    def run(self, context: Context, advance: Advance) -> Receipt:
        writer = _Writer(self.places, context)
        try:
            stream(self.steps, context, writer, advance)
            return writer.finish()
        finally:
            writer.abort()


@dataclass(slots=True)
class _OpenFile:
    upload: Upload
    pieces_left: int
    crcs: list[int]
    crc: int = 0


class _Writer:
    def __init__(self, places: dict[Piece, Place], context: Context) -> None:
        self._places, self._context = places, context
        self._counts: dict[OutFile, int] = {}
        for place in places.values():
            self._counts[place.file] = self._counts.get(place.file, 0) + 1
        self._open: dict[OutFile, _OpenFile] = {}
        self._written: dict[Piece, tuple[int, int]] = {}  # bytes so far, and their CRC
        self._publishing: deque[Future[None]] = deque()
        self._records: dict[str, FileRecord] = {}

    def window(self, piece: Piece, box: Box) -> None:
        return None

    def deliver(self, piece: Piece, box: Box, values: Array) -> None:
        if values.flags.c_contiguous:
            self._write(piece, raw_bytes(values).data)
            return
        with self._context.buffers.borrow(values.shape, values.dtype) as packed:
            copy_into(packed, values)
            self._write(piece, raw_bytes(packed).data)

    def _write(self, piece: Piece, data: memoryview) -> None:
        file, offset, frame = self._places[piece]
        state = self._open.get(file) or self._start(file)
        before, crc = self._written.get(piece, (0, 0))
        done, crc = self._written[piece] = before + len(data), crc32(data, crc)
        head, is_last = b"" if before else frame.head, done == piece.nbytes
        tail = frame.tail(crc) if is_last else b""
        position = offset + len(frame.head) + before - len(head)
        parts: list[bytes | memoryview] = [head, data, tail]
        for part in [b"".join(parts)] if len(data) < _JOIN_BELOW else filter(None, parts):
            state.upload.write(position, part)
            position += len(part)
        if is_last:
            state.crc = crc32(tail, crc32_combine(crc32(frame.head, state.crc), crc, done))
            state.crcs.append(crc)
            state.pieces_left -= 1
            if not state.pieces_left:
                self._publish(file, state)

    def _start(self, file: OutFile) -> _OpenFile:
        location = file.location
        upload = InPlace(location.path) if file.shared else location.create(file.size, exclusive=file.exclusive)
        state = self._open[file] = _OpenFile(upload, self._counts[file], [])
        return state

    def _publish(self, file: OutFile, state: _OpenFile) -> None:
        if file.shared:  # how far it must reach, for a resumed job to trust this unit
            reach = max(place.offset + piece.nbytes for piece, place in self._places.items())
            self._records[file.name] = FileRecord(reach, 0)
        else:
            if file.footer and (footer := file.footer(state.crcs)):
                state.upload.write(file.size - len(footer), footer)
                state.crc = crc32(footer, state.crc)
            self._records[file.name] = FileRecord(file.size, state.crc)
        if file.before_publish:
            self._context.reader.settle()
            file.before_publish()
        if not file.folder.is_remote:
            self._end(file)
            return
        if len(self._publishing) >= background.MAX_REQUESTS:
            self._publishing.popleft().result()
        self._publishing.append(background.start(self._end, file))

    def _end(self, file: OutFile) -> None:
        self._open[file].upload.publish()
        del self._open[file]

    def finish(self) -> Receipt:
        for future in self._publishing:
            future.result()
        assert not self._open, "a step left a piece unfinished"
        return Receipt([self._written[piece][1] for piece in self._places], self._records)

    def abort(self) -> None:
        wait(self._publishing)
        for state in self._open.values():
            with suppress(StorageError):
                state.upload.abort()
