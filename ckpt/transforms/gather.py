"""A table whose shards each take some rows of another, in the order in which they lie there."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.blobs import Extent
from ckpt.core.boxes import Box
from ckpt.core.context import Context
from ckpt.core.tensors import LazyTensor, Origin

Fill = Callable[[Box, Array, Context], None]


def zeros(box: Box, out: Array, context: Context) -> None:
    out[...] = 0


class RowOrder(NamedTuple):
    """Shard s starts with `counts[s]` rows whose sources ascend. New rows follow, and its last row is a copy again."""

    edges: list[int]
    counts: list[int]
    sources: Array  # for each row

    def stretches(self, box: Box) -> Iterator[tuple[Box | None, Box | None, Box | None]]:
        """What a box has of each shard's ascending rows, new rows and last row."""
        first, last = (bisect.bisect_right(self.edges, row) - 1 for row in (box.rows.start, box.rows.stop - 1))
        for shard in range(first, last + 1):
            start, stop = self.edges[shard : shard + 2]
            cuts = (start, start + self.counts[shard], stop - 1, stop)
            taken, new, final = (box.intersect(box.along(0, low, high)) for low, high in zip(cuts, cuts[1:]))
            yield taken, new, final

    def of(self, box: Box) -> Array:
        return self.sources[box.rows.start : box.rows.stop]


class _Scattered(Origin):
    def __init__(self, source: LazyTensor, order: RowOrder) -> None:
        super().__init__(source)
        self._order = order

    def reach(self, box: Box) -> range:
        return range(self.source.shape[0])

    def parts(self, box: Box, rows: range) -> Iterator[Box]:
        for taken in filter(None, (taken for taken, _, _ in self._order.stretches(box))):
            low, high = self._order.of(taken).searchsorted((rows.start, rows.stop)).tolist()
            if low < high:
                yield taken.along(0, taken.rows.start + low, taken.rows.start + high)

    def rest(self, box: Box) -> list[Box]:
        ends = ([part for part in others if part] for _, *others in self._order.stretches(box))
        return [Box.around(parts) for parts in ends if parts]


class Gathered(LazyTensor):
    origin: _Scattered

    def __init__(self, source: LazyTensor, order: RowOrder, fill: Fill = zeros) -> None:
        super().__init__(source.dtype, (order.edges[-1], *source.shape[1:]))
        self.origin, self._order, self._fill = _Scattered(source, order), order, fill

    def read(self, box: Box, out: Array, context: Context) -> None:
        for taken, new, final in self._order.stretches(box):
            for part, rows in self._spans((taken, final), context):
                with self.origin.values(rows, context) as values:
                    columns = values[(slice(None), *box.within(Box.whole(self.shape))[1:])]
                    columns.take(self._order.of(part) - rows.start, 0, out[part.within(box)], mode="clip")
            if new:
                self._fill(new, out[new.within(box)], context)

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        for taken, _, final in self._order.stretches(box):
            for _, rows in self._spans((taken, final), context):
                yield from self.origin.source.extents(self.origin.box(rows), context)

    def has_seam(self, column: int) -> bool:
        return False

    def _spans(self, boxes: Iterable[Box | None], context: Context) -> Iterator[tuple[Box, range]]:
        """Parts whose source rows fit a block, each with those rows."""
        height = self.origin.height(context.block_bytes)
        for box in filter(None, boxes):
            sources, done = self._order.of(box), 0
            while done < len(sources):
                stop = int(np.searchsorted(sources, sources[done] + height))
                part = box.along(0, box.rows.start + done, box.rows.start + stop)
                yield part, range(int(sources[done]), int(sources[stop - 1]) + 1)
                done = stop
