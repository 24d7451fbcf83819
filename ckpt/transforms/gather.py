"""A table whose shards each take some rows of another, in the order in which they lie there."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor, Origin

Fill = Callable[[Box, Array, Context], None]  # writes the values of a box of new rows into the array


def zeros(box: Box, out: Array, context: Context) -> None:
    out[...] = 0


class RowOrder(NamedTuple):
    """Where each row of the new table comes from.

    A shard starts with rows that are taken from the source in ascending order. New rows follow, and its last row is
    taken from the source again.

    Attributes:
        edges: The first row of each shard, and then the number of rows.
        counts: How many ascending rows each shard starts with.
        sources: The source row of each row.
    """

    edges: list[int]
    counts: list[int]
    sources: Array

    def stretches(self, box: Box) -> Iterator[tuple[Box | None, Box | None, Box | None]]:
        """Yields what a box has of each shard's ascending rows, new rows and last row."""
        first = bisect.bisect_right(self.edges, box.rows.start) - 1
        last = bisect.bisect_right(self.edges, box.rows.stop - 1) - 1
        for shard in range(first, last + 1):
            start, stop = self.edges[shard : shard + 2]
            first_new = start + self.counts[shard]
            taken = box.intersect(box.along(0, start, first_new))
            new = box.intersect(box.along(0, first_new, stop - 1))
            final = box.intersect(box.along(0, stop - 1, stop))
            yield taken, new, final

    def of(self, box: Box) -> Array:
        return self.sources[box.rows.start : box.rows.stop]


class _Scattered(Origin):
    """The source, whose rows may each go to any shard."""

    def __init__(self, source: LazyTensor, order: RowOrder) -> None:
        super().__init__(source)
        self._order = order

    def reach(self, box: Box) -> range:
        return range(self.source.shape[0])

    def parts(self, box: Box, rows: range) -> Iterator[Box]:
        for taken, _, _ in self._order.stretches(box):
            if not taken:
                continue
            low, high = self._order.of(taken).searchsorted((rows.start, rows.stop)).tolist()
            if low < high:
                yield taken.along(0, taken.rows.start + low, taken.rows.start + high)

    def rest(self, box: Box) -> list[Box]:
        boxes = []
        for _, new, final in self._order.stretches(box):
            parts = [part for part in (new, final) if part]
            if parts:
                boxes.append(Box.around(parts))
        return boxes


class Gathered(LazyTensor):
    """A tensor with its rows in another order."""

    origin: _Scattered

    def __init__(self, source: LazyTensor, order: RowOrder, fill: Fill = zeros) -> None:
        super().__init__(source.dtype, (order.edges[-1], *source.shape[1:]))
        self.origin = _Scattered(source, order)
        self.order = order
        self.fill = fill

    def read(self, box: Box, out: Array, context: Context) -> None:
        for taken, new, final in self.order.stretches(box):
            for part, rows in self._spans((taken, final), context):
                with self.origin.values(rows, context) as values:
                    columns = values[(slice(None), *box.within(Box.whole(self.shape))[1:])]
                    columns.take(self.order.of(part) - rows.start, 0, out[part.within(box)], mode="clip")
            if new:
                self.fill(new, out[new.within(box)], context)

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        for taken, _, final in self.order.stretches(box):
            for _, rows in self._spans((taken, final), context):
                yield from self.origin.source.extents(self.origin.box(rows), context)

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        source = self.origin.source
        return source.stored_under(Box.whole(source.shape))

    def has_seam(self, column: int) -> bool:
        return False

    def _spans(self, boxes: Iterable[Box | None], context: Context) -> Iterator[tuple[Box, range]]:
        """Yields parts whose source rows fit a block, each with those rows."""
        height = self.origin.height(context.block_bytes)
        for box in filter(None, boxes):
            sources = self.order.of(box)
            done = 0
            while done < len(sources):
                stop = int(np.searchsorted(sources, sources[done] + height))
                part = box.along(0, box.rows.start + done, box.rows.start + stop)
                yield part, range(int(sources[done]), int(sources[stop - 1]) + 1)
                done = stop
