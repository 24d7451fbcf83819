"""Traces a fill back to the saved tensor that it reads.

A lazy tensor pulls its values, so every rank would read for itself. Here the transforms of a load are turned round:
each becomes a target, which is handed saved values by whoever has fetched them, and writes what it makes of them.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.core.text import KiB
from ckpt.engine.filling import Fill, Target
from ckpt.tables.table import Form
from ckpt.transforms.adapt.regroup import Regrouped
from ckpt.transforms.cast import Cast
from ckpt.transforms.gather import Gathered
from ckpt.transforms.rows.resize import Resized

_MAX_ROW_BYTES = 64 * KiB  # no block is smaller, so such a row is never handed over in parts


class WholeRows(LazyTensor):
    """A saved tensor that is handed over in whole rows only.

    Args:
        source: the saved tensor.
        blocks: set for row-wise state, which is stored block after block. It is then seen with a column for each.
    """

    def __init__(self, source: LazyTensor, blocks: int | None = None) -> None:
        super().__init__(source.dtype, source.shape if blocks is None else (source.shape[0] // blocks, blocks))
        self.source = source
        self._blocks = blocks

    def read(self, box: Box, out: Array, context: Context) -> None:
        if self._blocks is None:
            self.source.read(box, out, context)
            return
        for column, part in enumerate(self._in_source(box)):
            self.source.read(part, out[:, column], context)

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        for part in self._in_source(box):
            yield from self.source.extents(part, context)

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        for part in self.whole_rows_in_source(box):
            yield from self.source.stored_under(part)

    def whole_rows_in_source(self, box: Box) -> list[Box]:
        """Returns the boxes of the source that hold all columns of this box's rows."""
        return self._in_source(Box.whole(self.shape).along(0, box.rows.start, box.rows.stop))

    def _in_source(self, box: Box) -> list[Box]:
        if self._blocks is None:
            return [box]
        return [Box((block * self.shape[0] + box.rows.start,), box.sizes[:1]) for block in box.columns]


def traced(fill: Fill, in_whole_rows: bool = False) -> Iterator[Fill]:
    """Yields fills that together do the same, and of which each reads a saved tensor as it is, or nothing saved."""
    source, target, boxes = fill
    boxes = [box for box in boxes if box.numel]
    if not boxes:
        return
    if isinstance(source, Cast):
        yield from traced(Fill(source.source, _Casting(source, target), boxes), in_whole_rows)
    elif isinstance(source, Resized):
        yield from _trace_resized(source, target, boxes, in_whole_rows)
    elif isinstance(source, Gathered) and _has_short_rows(source.origin.source.shape, source):
        yield from _trace_gathered(source, target, boxes)
    elif isinstance(source, Regrouped) and _has_short_rows((source.old.rows, len(source.old.widths)), source):
        yield from _trace_regrouped(source, target, boxes)
    elif in_whole_rows and not isinstance(source, WholeRows):
        yield Fill(WholeRows(source), target, boxes)
    else:
        yield Fill(source, target, boxes)


def _has_short_rows(shape: tuple[int, ...], tensor: LazyTensor) -> bool:
    return math.prod(shape[1:]) * tensor.dtype.itemsize <= _MAX_ROW_BYTES


def _trace_resized(source: Resized, target: Target, boxes: list[Box], in_whole_rows: bool) -> Iterator[Fill]:
    for box in boxes:
        for part, old in source.parts(box):
            if old is None:
                yield Fill(WholeRows(source) if in_whole_rows else source, target, [part])
                continue
            shifted = _Shifting(target, part.rows.start - old.rows.start)
            yield from traced(Fill(source.source, shifted, [old]), in_whole_rows)


def _trace_gathered(source: Gathered, target: Target, boxes: list[Box]) -> Iterator[Fill]:
    ascending = []
    for box in boxes:
        for taken, new, final in source.order.stretches(box):
            ascending += [part for part in (taken, final) if part]
            if new:
                yield Fill(WholeRows(source), target, [new])
    if not ascending:
        return
    first = min(int(source.order.of(part)[0]) for part in ascending)
    last = max(int(source.order.of(part)[-1]) for part in ascending)
    wanted = source.origin.box(range(first, last + 1))
    gathering = _Gathering(source, target, ascending)
    yield from traced(Fill(source.origin.source, gathering, [wanted]), in_whole_rows=True)


def _trace_regrouped(source: Regrouped, target: Target, boxes: list[Box]) -> Iterator[Fill]:
    is_flat = source.old.form is Form.ROW_WISE
    by_row = _by_row(source.source, len(source.old.widths)) if is_flat else source.source
    regrouping = _Regrouping(source, target, boxes)
    wanted = Box.whole(by_row.shape).along(0, regrouping.rows.start, regrouping.rows.stop)
    yield from traced(Fill(by_row, regrouping, [wanted]), in_whole_rows=True)


def _by_row(state: LazyTensor, blocks: int) -> LazyTensor:
    """Returns row-wise state with a column for each block. Edits of its rows stay outermost, to be traced."""
    if isinstance(state, Resized) and state.shape[0] == blocks * state.rows:
        return Resized(_by_row(state.source, blocks), state.old_rows, state.rows, state.fill)
    if isinstance(state, Gathered) and blocks == 1:
        return Gathered(_by_row(state.origin.source, blocks), state.order, state.fill)
    return WholeRows(state, blocks)


class _Shifting:
    """Passes values on to other rows."""

    def __init__(self, target: Target, rows: int) -> None:
        self.is_on_device = target.is_on_device
        self._target = target
        self._rows = rows

    def view(self, box: Box) -> Array | None:
        return self._target.view(self._shifted(box))

    def write(self, box: Box, values: Array, context: Context) -> None:
        self._target.write(self._shifted(box), values, context)

    def _shifted(self, box: Box) -> Box:
        return box.along(0, box.rows.start + self._rows, box.rows.stop + self._rows)


class _Computing:
    """A target that makes other values on the host from those that it is handed."""

    is_on_device = False

    def __init__(self, target: Target) -> None:
        self._target = target

    def view(self, box: Box) -> None:
        return None

    def _write_from(self, source: LazyTensor, source_box: Box, box: Box, context: Context) -> None:
        """Fills a box of the target with a box of the same size from a tensor in memory."""
        window = self._target.view(box)
        if window is not None:
            source.read(source_box, window, context)
            return
        with context.buffers.borrow(box.sizes, source.dtype) as values:
            source.read(source_box, values, context)
            self._target.write(box, values, context)


class _Casting(_Computing):
    def __init__(self, cast: Cast, target: Target) -> None:
        super().__init__(target)
        self._cast = cast

    def write(self, box: Box, values: Array, context: Context) -> None:
        for block in box.blocks(context.block_bytes // self._cast.dtype.itemsize):
            cast = Cast(self._cast.key, ArrayTensor(values[block.within(box)]), self._cast.dtype)
            self._write_from(cast, Box.whole(block.sizes), block, context)


class _Gathering(_Computing):
    """Picks a managed-collision table's rows. In each of its `parts` of the target, the saved rows ascend."""

    def __init__(self, gathered: Gathered, target: Target, parts: list[Box]) -> None:
        super().__init__(target)
        self._order = gathered.order
        self._parts = parts

    def write(self, box: Box, values: Array, context: Context) -> None:
        for part in self._parts:
            sources = self._order.of(part)
            low, high = sources.searchsorted((box.rows.start, box.rows.stop)).tolist()
            if low == high:
                continue
            found = part.along(0, part.rows.start + low, part.rows.start + high)
            columns = values[(slice(None), *part.within(box)[1:])]
            with context.buffers.borrow(found.sizes, values.dtype) as picked:
                np.take(columns, sources[low:high] - box.rows.start, axis=0, out=picked, mode="clip")
                self._target.write(found, picked, context)


class _Regrouping(_Computing):
    """Makes optimizer state for the new column blocks from rows that have a value for each old block.

    Attributes:
        rows: the table's rows that it needs.
    """

    def __init__(self, regrouped: Regrouped, target: Target, boxes: list[Box]) -> None:
        super().__init__(target)
        self._old = regrouped.old
        self._new = regrouped.new
        self._boxes = boxes
        strips = [rows for box in boxes for rows, _, _, _ in regrouped.strips(box)]
        self.rows = range(min(rows.start for rows in strips), max(rows.stop for rows in strips))

    def write(self, box: Box, values: Array, context: Context) -> None:
        row_numel = max(len(self._old.widths), len(self._new.widths))
        height = max(1, context.block_bytes // (row_numel * values.itemsize))
        for low in range(0, len(values), height):
            self._write_rows(box.rows[low : low + height], values[low : low + height], context)

    def _write_rows(self, rows: range, values: Array, context: Context) -> None:
        """Regroups these rows as if they were a table of their own."""
        old = replace(self._old, rows=len(rows))
        new = replace(self._new, rows=len(rows))
        saved = values.T.reshape(-1) if old.form is Form.ROW_WISE else values
        regrouped = Regrouped(ArrayTensor(saved), old, new)
        if new.form is Form.ROW_WISE:
            places = [(self._new.box(rows, block), block * len(rows)) for block in range(len(new.widths))]
        else:
            places = [(Box.whole(self._new.shape).along(0, rows.start, rows.stop), 0)]
        for place, first in places:
            for box in self._boxes:
                part = box.intersect(place)
                if part:
                    start = first + part.rows.start - place.rows.start
                    self._write_from(regrouped, part.along(0, start, start + len(part.rows)), part, context)
