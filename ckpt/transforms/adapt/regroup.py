"""Optimizer state under other column blocks: a block's value is the width-weighted mean of the ones it covers."""

import bisect
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, Shape, boundaries
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.tables.table import Form, Table


@dataclass(frozen=True)
class Blocks:
    """State seen as one value for each row and column block. Element-wise state has blocks one column wide."""

    form: Form
    rows: int
    widths: Shape

    @staticmethod
    def of(table: Table, form: Form) -> "Blocks":
        """Returns the blocks of a table's state. For row-wise state, the table's blocks must be known."""
        if form is Form.ELEMENT_WISE:
            return Blocks(form, table.rows, (1,) * table.dim)
        if form is Form.COLUMN:
            return Blocks(form, table.rows, (table.dim,))
        assert table.has_known_blocks, table.key
        return Blocks(form, table.rows, table.sharding.widths)

    @functools.cached_property
    def edges(self) -> list[int]:
        """The first column of each block, and then the number of columns."""
        return boundaries(self.widths)

    @property
    def shape(self) -> Shape:
        return (self.rows * len(self.widths),) if self.form is Form.ROW_WISE else (self.rows, len(self.widths))

    def box(self, rows: range, block: int) -> Box:
        if self.form is Form.ROW_WISE:
            return Box((block * self.rows + rows.start,), (len(rows),))
        return Box((rows.start, block), (len(rows), 1))

    def overlaps(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """Returns each block under these columns, and the columns that it shares with them."""
        edges = self.edges
        blocks = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
        return [(block, max(edges[block], start), min(edges[block + 1], stop)) for block in blocks]


def changes(old: Blocks, new: Blocks) -> list[str]:
    """Returns the inexact steps between two sets of blocks. Edges decide: 16+16 and 8+24 have the same shape."""
    before = set(old.edges)
    after = set(new.edges)
    steps = []
    if before - after:
        steps.append("merged")
    if after - before:
        steps.append("split")
    return steps


class Regrouped(LazyTensor):
    """State that was kept for the old blocks, as it is for the new ones."""

    def __init__(self, source: LazyTensor, old: Blocks, new: Blocks) -> None:
        super().__init__(source.dtype, new.shape)
        self.source = source
        self.old = old
        self.new = new

    def read(self, box: Box, out: Array, context: Context) -> None:
        for rows, start, stop, index in self.strips(box):
            values = self._mean(rows, start, stop, context)
            out[index] = values if out.ndim == 1 else values[:, None]

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        for rows, start, stop, _ in self.strips(box):
            for part, _ in self._parts(rows, start, stop):
                yield from self.source.extents(part, context)

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        for rows, start, stop, _ in self.strips(box):
            for part, _ in self._parts(rows, start, stop):
                yield from self.source.stored_under(part)

    def strips(self, box: Box) -> Iterator[tuple[range, int, int, tuple[slice, ...]]]:
        """Yields the parts of a box that have one value for each row: rows, table columns, and index in the box."""
        new = self.new
        wanted = box.rows
        if new.form is Form.ELEMENT_WISE:
            first = box.offsets[1]
            for _, start, stop in self.old.overlaps(first, box.stops[1]):
                yield wanted, start, stop, (slice(None), slice(start - first, stop - first))
            return
        edges = new.edges
        for block in range(wanted.start // new.rows, (wanted.stop - 1) // new.rows + 1):
            base = block * new.rows
            low = max(wanted.start, base)
            high = min(wanted.stop, base + new.rows)
            index = (slice(low - wanted.start, high - wanted.start),)
            yield range(low - base, high - base), edges[block], edges[block + 1], index

    def _parts(self, rows: range, start: int, stop: int) -> list[tuple[Box, int]]:
        """Returns the source's boxes under a strip, each with the number of columns that one value stands for."""
        if self.old.form is Form.ELEMENT_WISE:
            return [(Box((rows.start, start), (len(rows), stop - start)), 1)]
        return [(self.old.box(rows, block), high - low) for block, low, high in self.old.overlaps(start, stop)]

    def _mean(self, rows: range, start: int, stop: int, context: Context) -> Array:
        parts = self._parts(rows, start, stop)
        if len(parts) == 1 and parts[0][0].numel == len(rows):
            return self.source.numpy(context, parts[0][0]).reshape(-1)  # inside one old block: the same bits
        total = np.zeros(len(rows))
        for part, width in parts:
            for block in part.blocks(context.block_bytes // 8):
                values = self.source.numpy(context, block).astype(np.float64).reshape(block.sizes[0], -1)
                total[block.within(part)[0]] += values.sum(axis=1) * width
        return (total / (stop - start)).astype(self.dtype)
