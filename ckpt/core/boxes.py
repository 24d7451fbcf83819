"""Rectangular parts of a tensor."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A part of a tensor, with offsets and sizes as in torch's ShardMetadata."""

    offsets: Shape
    sizes: Shape

    @staticmethod
    def whole(shape: Shape) -> Box:
        """Returns the box that covers a tensor of this shape."""
        return Box((0,) * len(shape), shape)

    @staticmethod
    def around(boxes: Sequence[Box]) -> Box:
        """Returns the smallest box that holds all of these."""
        if len(boxes) == 1:
            return boxes[0]
        starts = tuple(map(min, zip(*(box.offsets for box in boxes))))
        stops = map(max, zip(*(box.stops for box in boxes)))
        return Box(starts, tuple(stop - start for start, stop in zip(starts, stops)))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def stops(self) -> Shape:
        return tuple([offset + size for offset, size in zip(self.offsets, self.sizes)])

    @property
    def rows(self) -> range:
        """The extent along dimension 0. A scalar counts as one row."""
        if not self.sizes:
            return range(1)
        return range(self.offsets[0], self.offsets[0] + self.sizes[0])

    @property
    def columns(self) -> range:
        """The extent along dimension 1, which it must have."""
        return range(self.offsets[1], self.offsets[1] + self.sizes[1])

    def along(self, dim: int, start: int, stop: int) -> Box:
        """Returns this box with another extent along one dimension."""
        if not self.sizes:
            return self
        offsets, sizes = self
        return Box((*offsets[:dim], start, *offsets[dim + 1 :]), (*sizes[:dim], stop - start, *sizes[dim + 1 :]))

    def is_inside(self, other: Box) -> bool:
        """Whether this box has elements, and the other holds them all."""
        for offset, size, other_offset, other_size in zip(self.offsets, self.sizes, other.offsets, other.sizes):
            if not other_offset <= offset < offset + size <= other_offset + other_size:
                return False
        return True

    def intersect(self, other: Box) -> Box | None:
        """Returns the elements that both boxes hold, or None if there are none."""
        if self.is_inside(other):
            return self
        offsets = []
        sizes = []
        for offset, size, other_offset, other_size in zip(self.offsets, self.sizes, other.offsets, other.sizes):
            start = max(offset, other_offset)
            stop = min(offset + size, other_offset + other_size)
            if start >= stop:
                return None
            offsets.append(start)
            sizes.append(stop - start)
        return Box(tuple(offsets), tuple(sizes))

    def within(self, outer: Box) -> tuple[slice, ...]:
        """Returns the index of this box in an array that holds `outer`. It gives a view, also of a scalar."""
        slices = [
            slice(offset - base, offset - base + size)
            for offset, size, base in zip(self.offsets, self.sizes, outer.offsets)
        ]
        return (*slices, ...)  # type: ignore[arg-type]

    def blocks(self, max_numel: int, dim: int = 0) -> Iterator[Box]:
        """Yields parts of at most `max_numel` elements in row-major order: whole rows, unless one is too large."""
        if self.numel <= max(max_numel, 1):
            yield self
            return
        start = self.offsets[dim]
        stop = start + self.sizes[dim]
        step = max(1, max_numel // math.prod(self.sizes[dim + 1 :]))
        for low in range(start, stop, step):
            yield from self.along(dim, low, min(low + step, stop)).blocks(max_numel, dim + 1)

    def tiles(self, max_numel: int, stored_dims: Sequence[int], run_numel: int) -> Iterator[Box]:
        """Yields parts of a non-empty box that suit both a permuted source and a row-major destination.

        Args:
            max_numel: the most elements in one part.
            stored_dims: the source's dimensions, from the smallest stride to the largest. Parts come in this order.
            run_numel: how many of a part's elements should be consecutive in the source, at most `max_numel`.
        """
        last_to_first = list(reversed(range(len(self.sizes))))
        tile = [1] * len(self.sizes)
        for dims, numel in ((stored_dims, run_numel), (last_to_first, max_numel)):
            for dim in dims:
                room = numel * tile[dim] // math.prod(tile)
                tile[dim] = min(self.sizes[dim], max(tile[dim], room))
                if tile[dim] < self.sizes[dim]:
                    break

        outer_to_inner = [dim for dim in range(len(tile)) if dim not in stored_dims] + list(reversed(stored_dims))
        stops = self.stops
        starts = [range(self.offsets[dim], stops[dim], tile[dim]) for dim in outer_to_inner]
        for corner in itertools.product(*starts):
            part = self
            for dim, start in zip(outer_to_inner, corner):
                part = part.along(dim, start, min(start + tile[dim], stops[dim]))
            yield part


class Shard(NamedTuple):
    """A box, and the global rank that stores it."""

    box: Box
    rank: int


def row_major(shape: Shape) -> Shape:
    """Returns the strides of a contiguous tensor, in elements."""
    return tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])


def ceil_div(dividend: int, divisor: int) -> int:
    """Divides and rounds up, exactly also for numbers that a float cannot hold."""
    return -(-dividend // divisor)


def even_split(size: int, parts: int) -> Shape:
    """Returns sizes as TorchRec and `torch.chunk` cut: rounded up, so that the last ones may be short or empty."""
    block = ceil_div(size, parts)
    full, rest = divmod(size, block) if block else (0, 0)
    # Repeating tuples takes no Python for each part, of which a plan may have millions.
    sizes = (block,) * full + (rest,) + (0,) * (parts - full)
    return sizes[:parts]


def boundaries(sizes: Sequence[int]) -> list[int]:
    """Returns where each of these consecutive parts starts, and then where the last one ends."""
    return [0, *itertools.accumulate(sizes)]


def cut_dims(boxes: Sequence[Box], shape: Shape) -> list[int]:
    """Returns the dimensions along which some box is smaller than the tensor."""
    return [dim for dim, size in enumerate(shape) if any(box.sizes[dim] != size for box in boxes)]


def tiles_exactly(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether non-empty boxes cover each element once.

    They do exactly when their corners, counted with alternating signs, cancel down to the tensor's own corners.
    That takes linear time, where comparing pairs would not.
    """
    if sum(box.numel for box in boxes) != math.prod(shape):
        return False
    if not boxes:
        return True
    whole = Box.whole(shape)
    if len(boxes) == 1:
        return boxes[0] == whole
    dims = []
    for dim, size in enumerate(shape):
        if any(sizes[dim] != size or offsets[dim] for offsets, sizes in boxes):
            dims.append(dim)
    if len(dims) == 1:  # the common case, in which each box must start where another stops
        intervals = sorted((offsets[dims[0]], sizes[dims[0]]) for offsets, sizes in boxes)
        return [start for start, _ in intervals] == boundaries([size for _, size in intervals])[:-1]
    if 2 ** len(dims) > max(4 * len(boxes), 256):  # each box has more corners than there are boxes
        are_inside = all(whole.intersect(box) == box for box in boxes)
        return are_inside and not any(first.intersect(second) for first, second in itertools.combinations(boxes, 2))

    signs = [math.prod(corner) for corner in itertools.product((1, -1), repeat=len(dims))]
    counts: Counter[Shape] = Counter()
    weighted = [(-1, whole), *((1, box) for box in boxes)]
    for weight, (offsets, sizes) in weighted:
        edges = [(offsets[dim], offsets[dim] + sizes[dim]) for dim in dims]
        for sign, corner in zip(signs, itertools.product(*edges)):
            counts[corner] += weight * sign
    return not any(counts.values())
