"""Writes a checkpoint that is one file."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.reading.checksums import crc32, crc32_combine
from ckpt.core.reading.context import Context
from ckpt.core.reading.stats import Stats
from ckpt.core.tensors.file_layout import FileLayout, Frame, Section
from ckpt.core.tensors.lazy import ArrayTensor
from ckpt.engine.cutting import Wanted, cut_steps, in_units
from ckpt.engine.pool import Advance, Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import unit_bytes
from ckpt.engine.steps import Sink, Step, StepPiece, stream
from ckpt.engine.writing import OutFile, PlaceInFile, WriteUnit
from ckpt.formats.in_order import InOrderUnit, reading_once
from ckpt.formats.output import Attempt, Footprint, Output, Publication
from ckpt.storage.local import InPlace
from ckpt.storage.store import part_bytes

LayOut = Callable[[str], FileLayout]  # takes the save id


def file_output(footprint: Footprint, lay_out: LayOut) -> Output:
    if not footprint.location.is_remote:
        return _LocalFile(footprint, lay_out)
    if footprint.other_files:
        return _StagedFile(footprint, lay_out)
    return _UploadedFile(footprint, lay_out)


class _UploadedFile(Output):
    """An object store takes a file in order and shows it only when it is whole, so one unit is also the commit."""

    is_resumable = False

    def __init__(self, footprint: Footprint, lay_out: LayOut) -> None:
        super().__init__(footprint)
        self._lay_out = lay_out

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        location = self.footprint.location
        file = OutFile(
            location.parent, location.name, exclusive=not attempt.replaces, before_publish=attempt.before_publish
        )
        return [_upload_unit(file, self._lay_out(attempt.save_id))]

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> None:
        return None


class _StagedFile(Output):
    """An upload that must not be seen before the files beside it are, and so waits under a scratch name."""

    def __init__(self, footprint: Footprint, lay_out: LayOut) -> None:
        super().__init__(footprint)
        self._lay_out = lay_out

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        self._file = attempt.scratch_file(self.footprint, "file")
        return [_upload_unit(self._file, self._lay_out(attempt.save_id))]

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication:
        return Publication({self._file.name: self._file.size}, moves={self._file.name: self.footprint.location.name})


def _upload_unit(file: OutFile, layout: FileLayout) -> Unit:
    if layout.header is None:
        return InOrderUnit({file: layout})
    if not file.folder.store.can_rewrite_head(layout.size, layout.sections[0].size):
        return _HeaderFirst(file, layout.sections[1:], layout.header, layout.size)
    unit = InOrderUnit({file: layout})
    unit.memory += min(layout.size, part_bytes(layout.size))  # the part with the header waits until the end
    return unit


class _HeaderFirst:
    """For a store that takes a file only from front to back. The header has the tensors' CRCs, so it reads twice."""

    def __init__(
        self, file: OutFile, sections: list[Section], header: Callable[[Sequence[int]], bytes], size: int
    ) -> None:
        file.size = size
        self.nbytes = size + sum(section.size for section in sections)
        self.memory = file.folder.store.upload_memory(size)
        self._file = file
        self._sections = sections
        self._header = header

    def run(self, context: Context, advance: Advance) -> Receipt:
        with reading_once([FileLayout(self._sections)]) as (layout,):
            pieces = [StepPiece(key, tensor, Box.whole(tensor.shape)) for key, tensor, _ in layout.sections]
            sink = _CrcSink(pieces)
            uncounted = replace(context, stats=Stats())
            stream([Step([piece]) for piece in pieces], uncounted, sink, advance)
        header = Section("", ArrayTensor.of_bytes(self._header(list(sink.crcs.values()))))
        return InOrderUnit({self._file: FileLayout([header, *self._sections])}).run(context, advance)


class _CrcSink(Sink):
    """Takes the CRC of each piece."""

    def __init__(self, pieces: Sequence[StepPiece]) -> None:
        self.crcs = dict.fromkeys(pieces, 0)

    def deliver(self, piece: StepPiece, box: Box, values: Array) -> None:
        self.crcs[piece] = crc32(raw_bytes(np.ascontiguousarray(values)).data, self.crcs[piece])


class _LocalFile(Output):
    """Units write their bands side by side into a scratch file. The headers follow, once the CRCs are known."""

    def __init__(self, footprint: Footprint, lay_out: LayOut) -> None:
        super().__init__(footprint)
        self._lay_out = lay_out

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        self._layout = self._lay_out(attempt.save_id)
        self._file = replace(attempt.scratch_file(self.footprint, "file"), size=self._layout.size, shared=True)
        self._units: list[WriteUnit] = []
        size = unit_bytes(self._file.size)
        starts = self._layout.payload_starts()
        wanted = (Wanted.whole(section.key, section.tensor) for section in self._layout.sections)
        for steps in in_units(cut_steps(wanted, size), size):
            unit = WriteUnit()
            for step in steps:
                offsets = [starts[piece.tensor] + _offset_in_tensor(piece) for piece in step.pieces]
                unit.add(step, [PlaceInFile(self._file, offset, Frame()) for offset in offsets])
            self._units.append(unit)
        return self._units

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication:
        target = self.footprint.location
        with InPlace(self._file.location.path, str(target)).published() as upload:
            for offset, data in self._layout.framing(self._section_crcs(receipts)):
                upload.write(offset, data)
        return Publication({self._file.name: self._file.size}, moves={self._file.name: target.name})

    def _section_crcs(self, receipts: Sequence[Receipt]) -> list[int]:
        """Combines the CRCs of each tensor's bands, from top to bottom."""
        written: list[tuple[StepPiece, int]] = []
        for unit, receipt in zip(self._units, receipts, strict=True):
            written.extend(zip(unit.places, receipt.crcs))
        crcs = {section.tensor: 0 for section in self._layout.sections}
        for piece, crc in sorted(written, key=lambda pair: pair[0].box):
            crcs[piece.tensor] = crc32_combine(crcs[piece.tensor], crc, piece.nbytes)
        return list(crcs.values())


def _offset_in_tensor(piece: StepPiece) -> int:
    row_bytes = piece.nbytes // len(piece.box.rows)
    return piece.box.rows.start * row_bytes
