"""The unit that streams steps into files."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckpt.core import background
from ckpt.core.arrays import Array, copy_into, raw_bytes
from ckpt.core.boxes import Box, cut_dims, row_major
from ckpt.core.errors import StorageError
from ckpt.core.reading.checksums import crc32, crc32_combine
from ckpt.core.reading.context import Context
from ckpt.core.tensors.file_layout import FileLayout, FileRecord, Frame
from ckpt.core.text import KiB
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.steps import Sink, Step, StepPiece, stream
from ckpt.storage.local import InPlace
from ckpt.storage.location import Location
from ckpt.storage.store import Upload

_JOIN_BELOW = 64 * KiB  # copying this much is cheaper than two more system calls

Inspect = Callable[[Array], None]  # looks at values, which are valid only during the call


@dataclass(slots=True, eq=False)
class OutFile:
    """A file that a unit writes.

    Attributes:
        folder: the destination's folder.
        name: its path in that folder.
        size: its final size.
        footer: makes its last bytes from the CRCs of its pieces.
        header: makes its first piece anew from the CRCs of the others. Its store must have `can_rewrite_head`, and
            its CRC in the receipt is then that of the piece as it first was.
        shared: whether other units write other parts of it. Then the job publishes it, and not the unit.
        exclusive: whether it must not replace another file.
        before_publish: is called first, for a file that counts as soon as it is seen. The CRCs of its source have
            been checked by then.
    """

    folder: Location
    name: str
    size: int = 0
    footer: Callable[[Sequence[int]], bytes] | None = None
    header: Callable[[Sequence[int]], bytes] | None = None
    shared: bool = False
    exclusive: bool = False
    before_publish: Callable[[], None] | None = None

    @property
    def location(self) -> Location:
        return self.folder / self.name


class PlaceInFile(NamedTuple):
    """Where a piece goes. The head of its frame starts at `offset`."""

    file: OutFile
    offset: int
    frame: Frame


class WriteUnit:
    """Writes the pieces of its steps to their places. Two pieces of one step may share only a shared file.

    Attributes:
        inspectors: by key. Each is shown all values of its key, in blocks that the CRC has just brought into the cache.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.places: dict[StepPiece, PlaceInFile] = {}
        self.nbytes = 0
        self.memory = 0
        self.inspectors: Mapping[str, Inspect] = {}

    @staticmethod
    def of_layout(file: OutFile, layout: FileLayout) -> WriteUnit:
        """Returns a unit that writes one whole file, from front to back."""
        unit = WriteUnit()
        unit.add_file(file, layout)
        return unit

    def add_file(self, file: OutFile, layout: FileLayout) -> None:
        """Adds a step for each section of a whole file."""
        file.size = layout.size
        file.footer = layout.footer
        file.header = layout.header
        offset = 0
        for section in layout.sections:
            piece = StepPiece(section.key, section.tensor, Box.whole(section.tensor.shape))
            self.add(Step([piece]), [PlaceInFile(file, offset, section.frame)])
            offset += section.size
        self.memory += file.folder.store.upload_memory(file.size)

    def add(self, step: Step, places: Sequence[PlaceInFile]) -> None:
        """Adds a step, with a place for each of its pieces."""
        self.steps.append(step)
        self.places.update(zip(step.pieces, places))
        self.nbytes += step.nbytes

    def run(self, context: Context, advance: Advance) -> Receipt:
        writer = _Writer(self.places, self.inspectors, context)
        tile_writer = _TileWriter(writer, self.places) if writer.is_local else None
        try:
            stream(self.steps, context, writer, advance, tile_writer)
            return writer.finish()
        finally:
            writer.abort()


@dataclass(slots=True)
class _OpenFile:
    upload: Upload
    pieces_left: int
    piece_crcs: list[int]
    crc: int = 0  # of the file so far


class _Writer(Sink):
    """The sink that appends to each piece, and publishes each file as soon as its last piece is whole."""

    def __init__(
        self, places: dict[StepPiece, PlaceInFile], inspectors: Mapping[str, Inspect], context: Context
    ) -> None:
        self.inspectors = inspectors
        self._places = places
        self._context = context
        self._pieces: dict[OutFile, list[StepPiece]] = {}
        for piece, place in places.items():
            self._pieces.setdefault(place.file, []).append(piece)
        self._open: dict[OutFile, _OpenFile] = {}
        self._written: dict[StepPiece, tuple[int, int]] = {}  # bytes so far, and their CRC
        self._publishing: deque[Future[None]] = deque()
        self._records: dict[str, FileRecord] = {}

    @property
    def is_local(self) -> bool:
        """Whether all its files take their bytes in any order."""
        return not any(file.folder.is_remote for file in self._pieces)

    def deliver(self, piece: StepPiece, box: Box, values: Array) -> None:
        if values.flags.c_contiguous:
            self._append(piece, values)
            return
        with self._context.buffers.borrow(values.shape, values.dtype) as packed:
            copy_into(packed, values)
            self._append(piece, packed)

    def _checksum(self, piece: StepPiece, values: Array, crc: int) -> int:
        """Continues a CRC over contiguous values, and shows them to their inspector on the way."""
        inspect = self.inspectors.get(piece.key)
        if inspect is None:
            return crc32(raw_bytes(values).data, crc)
        flat = values.reshape(-1)
        step = self._context.block_bytes // flat.itemsize
        for start in range(0, len(flat), step):
            block = flat[start : start + step]
            crc = crc32(raw_bytes(block).data, crc)
            inspect(block)
        return crc

    def _append(self, piece: StepPiece, values: Array) -> None:
        data = raw_bytes(values).data
        file, offset, frame = self._places[piece]
        upload = self.upload(file)
        before, crc = self._written.get(piece, (0, 0))
        done = before + len(data)
        crc = self._checksum(piece, values, crc)
        is_last = done == piece.nbytes

        head = b"" if before else frame.head
        tail = frame.tail(crc) if is_last else b""
        position = offset + len(frame.head) + before - len(head)
        if len(data) < _JOIN_BELOW:
            upload.write(position, b"".join((head, data, tail)))
        else:
            if head:
                upload.write(position, head)
            upload.write(position + len(head), data)
            if tail:
                upload.write(position + len(head) + len(data), tail)

        if is_last:
            self.finish_piece(piece, done, crc, tail)
        else:
            self._written[piece] = (done, crc)

    def upload(self, file: OutFile) -> Upload:
        """Returns the upload of a file, which is started on first use."""
        state = self._open.get(file)
        if state is None:
            location = file.location
            upload = InPlace(location.path) if file.shared else location.create(file.size, exclusive=file.exclusive)
            if file.header:
                upload.keep_head()
            state = _OpenFile(upload, len(self._pieces[file]), [])
            self._open[file] = state
        return state.upload

    def finish_piece(self, piece: StepPiece, nbytes: int, crc: int, tail: bytes) -> None:
        """Accounts for a piece that has been written whole, with its frame."""
        file, _, frame = self._places[piece]
        self._written[piece] = (nbytes, crc)
        state = self._open[file]
        state.crc = crc32(frame.head, state.crc)
        state.crc = crc32_combine(state.crc, crc, nbytes)
        state.crc = crc32(tail, state.crc)
        state.piece_crcs.append(crc)
        state.pieces_left -= 1
        if not state.pieces_left:
            self._finish_file(file, state)

    def _finish_file(self, file: OutFile, state: _OpenFile) -> None:
        if file.shared:
            # The file must be at least this long, for a resumed job to trust this unit.
            size = max(self._places[piece].offset + piece.nbytes for piece in self._pieces[file])
            self._records[file.name] = FileRecord(size, 0)
        else:
            footer = file.footer(state.piece_crcs) if file.footer else b""
            if footer:
                state.upload.write(file.size - len(footer), footer)
                state.crc = crc32(footer, state.crc)
            if file.header:
                state.upload.rewrite_head(file.header(state.piece_crcs[1:]))
            self._records[file.name] = FileRecord(file.size, state.crc)
        if file.before_publish:
            self._context.reader.settle()
            file.before_publish()
        if not file.folder.is_remote:
            self._publish(file)
            return
        if len(self._publishing) >= background.MAX_REQUESTS:
            self._publishing.popleft().result()
        self._publishing.append(background.start(self._publish, file))

    def _publish(self, file: OutFile) -> None:
        self._open[file].upload.publish()
        del self._open[file]

    def finish(self) -> Receipt:
        """Waits until every file is published, and returns the receipt."""
        for future in self._publishing:
            future.result()
        assert not self._open, "a step left a piece unfinished"
        crcs = [self._written[piece][1] for piece in self._places]
        return Receipt(crcs, self._records)

    def abort(self) -> None:
        """Removes the files that are not yet published."""
        wait(self._publishing)
        for state in self._open.values():
            with suppress(StorageError):
                state.upload.abort()


class _TileWriter(Sink):
    """The sink that writes the parts of a piece in any order, which only local files allow."""

    def __init__(self, writer: _Writer, places: dict[StepPiece, PlaceInFile]) -> None:
        self._writer = writer
        self._places = places
        self._written: dict[StepPiece, tuple[int, int]] = {}  # bytes so far, and their share of the CRC

    def deliver(self, piece: StepPiece, box: Box, values: Array) -> None:
        file, offset, frame = self._places[piece]
        upload = self._writer.upload(file)
        payload_start = offset + len(frame.head)
        nbytes = piece.nbytes
        done, crc = self._written.get(piece, (0, 0))

        if piece.key in self._writer.inspectors:
            self._writer.inspectors[piece.key](values)
        data = raw_bytes(np.ascontiguousarray(values)).data
        starts = _run_starts(box, piece.box, values.itemsize)
        length = len(data) // len(starts)
        for index, start in enumerate(starts):
            run = data[index * length : (index + 1) * length]
            upload.write(payload_start + start, run)
            # A CRC is linear: it is the XOR of the CRCs of all runs, each shifted by the bytes that follow the run.
            crc ^= crc32_combine(crc32(run), 0, nbytes - start - length)

        done += len(data)
        self._written[piece] = (done, crc)
        if done == nbytes:
            tail = frame.tail(crc)
            upload.write(offset, frame.head)
            upload.write(payload_start + nbytes, tail)
            self._writer.finish_piece(piece, nbytes, crc, tail)


def _run_starts(box: Box, outer: Box, itemsize: int) -> list[int]:
    """Returns where each run of consecutive elements of `box` starts, among the row-major bytes of `outer`."""
    strides = row_major(outer.sizes)
    first = sum((offset - base) * stride for offset, base, stride in zip(box.offsets, outer.offsets, strides))
    # A run spans the last dimension in which the box is smaller, and all dimensions after it.
    run_dim = max(cut_dims([box], outer.sizes), default=0)
    starts = [first * itemsize]
    for dim in range(run_dim):
        step = strides[dim] * itemsize
        starts = [start + index * step for start in starts for index in range(box.sizes[dim])]
    return starts
