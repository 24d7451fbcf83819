"""Writes files from front to back, and still reads a quantized table only once for its rows, scales and biases."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from ckpt.core.arrays import Array, copy_into
from ckpt.core.boxes import Box
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.tensors.file_layout import FileLayout
from ckpt.core.tensors.lazy import LazyTensor, Origin
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.storage.spill import SpillFile


def row_origin(tensor: LazyTensor) -> Origin | None:
    """Returns the tensor's origin if each of its rows is made from the row of the same number there."""
    return tensor.origin if type(tensor.origin) is Origin and tensor.nbytes else None


class InOrderUnit:
    """Writes whole files, one after the other. Its receipt has the CRCs of all their sections."""

    def __init__(self, layouts: Mapping[OutFile, FileLayout]) -> None:
        for file, layout in layouts.items():
            file.size = layout.size
        self.nbytes = sum(file.size for file in layouts)
        self.memory = sum(file.folder.store.upload_memory(file.size) for file in layouts)
        self._layouts = layouts

    def run(self, context: Context, advance: Advance) -> Receipt:
        unit = WriteUnit()
        with reading_once(list(self._layouts.values())) as layouts:
            for file, layout in zip(self._layouts, layouts):
                unit.add_file(file, layout)
            return unit.run(context, advance)


@contextmanager
def reading_once(layouts: Sequence[FileLayout]) -> Iterator[list[FileLayout]]:
    """Lends layouts with the same bytes, whose sections must be read whole and in order.

    Of the tensors that share an origin, the first makes the others too, and those wait in a temporary file.
    """
    by_origin: dict[Origin, list[LazyTensor]] = {}
    for layout in layouts:
        for section in layout.sections:
            origin = row_origin(section.tensor)
            if origin:
                by_origin.setdefault(origin, []).append(section.tensor)

    with closing(SpillFile()) as spill:
        stand_ins: dict[LazyTensor, LazyTensor] = {}
        for origin, (first, *later) in by_origin.items():
            waiting = [_Waiting(tensor, spill) for tensor in later]
            stand_ins.update(zip(later, waiting))
            stand_ins[first] = _First(first, origin, waiting)
        yield [_with_tensors(layout, stand_ins) for layout in layouts]


def _with_tensors(layout: FileLayout, stand_ins: Mapping[LazyTensor, LazyTensor]) -> FileLayout:
    sections = [section._replace(tensor=stand_ins.get(section.tensor, section.tensor)) for section in layout.sections]
    return replace(layout, sections=sections)


class _Waiting(LazyTensor):
    """A tensor whose rows are made ahead of their turn."""

    is_direct = True

    def __init__(self, source: LazyTensor, spill: SpillFile) -> None:
        super().__init__(source.dtype, source.shape)
        self._source = source
        self._spill = spill
        self._start = spill.reserve(self.nbytes)
        self._row_bytes = self.nbytes // self.shape[0]

    def _whole_rows(self, rows: range) -> Box:
        return Box.whole(self.shape).along(0, rows.start, rows.stop)

    def make(self, rows: range, context: Context) -> None:
        box = self._whole_rows(rows)
        with context.buffers.borrow(box.sizes, self.dtype) as values:
            self._source.read(box, values, context)
            self._spill.write(self._start + rows.start * self._row_bytes, values)

    def read(self, box: Box, out: Array, context: Context) -> None:
        rows = self._whole_rows(box.rows)
        with context.buffers.borrow(rows.sizes, self.dtype) as values:
            self._spill.read_into(self._start + box.rows.start * self._row_bytes, values)
            copy_into(out, values[box.within(rows)])


class _First(LazyTensor):
    """A tensor that makes the same rows of the waiting ones whenever it is read."""

    def __init__(self, source: LazyTensor, origin: Origin, waiting: Sequence[_Waiting]) -> None:
        super().__init__(source.dtype, source.shape)
        self._source = source
        self._shared = origin
        self._waiting = waiting

    def read(self, box: Box, out: Array, context: Context) -> None:
        height = self._shared.height(context.block_bytes)
        for start in range(0, len(out), height):
            rows = box.rows[start : start + height]
            with self._shared.held(rows, context):
                self._source.read(box.along(0, rows.start, rows.stop), out[start : start + height], context)
                for tensor in self._waiting:
                    tensor.make(rows, context)

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        return self._source.extents(box, context)
