"""Rectangular parts of a tensor."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    offsets: Shape
    sizes: Shape

    @staticmethod
    def whole(shape: Shape) -> Box:
        return Box((0,) * len(shape), shape)

    @staticmethod
    def around(boxes: Sequence[Box]) -> Box:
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
        return range(self.offsets[0], self.offsets[0] + self.sizes[0]) if self.sizes else range(1)

    def along(self, dim: int, start: int, stop: int) -> Box:
        """This box, with another extent along one dimension."""
        if not self.sizes:
            return self
        offsets, sizes = self
        return Box((*offsets[:dim], start, *offsets[dim + 1 :]), (*sizes[:dim], stop - start, *sizes[dim + 1 :]))

    def intersect(self, other: Box) -> Box | None:
        offsets, sizes = [], []
        for a, a_size, b, b_size in zip(self.offsets, self.sizes, other.offsets, other.sizes):
            start, stop = max(a, b), min(a + a_size, b + b_size)
            if start >= stop:
                return None
            offsets.append(start)
            sizes.append(stop - start)
        return Box(tuple(offsets), tuple(sizes))

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The index of this box in an array that holds `outer`. It gives a view, also of a scalar."""
        slices = [slice(o - base, o - base + n) for o, n, base in zip(self.offsets, self.sizes, outer.offsets)]
        return (*slices, ...)  # type: ignore[arg-type]

    def blocks(self, max_numel: int, dim: int = 0) -> Iterator[Box]:
        """Parts of at most `max_numel` elements in row-major order: whole rows, unless one row is too large."""
        if self.numel <= max(max_numel, 1):
            yield self
            return
        start, stop = self.offsets[dim], self.offsets[dim] + self.sizes[dim]
        step = max(1, max_numel // math.prod(self.sizes[dim + 1 :]))
        for low in range(start, stop, step):
            yield from self.along(dim, low, min(low + step, stop)).blocks(max_numel, dim + 1)


class Shard(NamedTuple):
    """A box, and the global rank that stores it."""

    box: Box
    rank: int


def row_major(shape: Shape) -> Shape:
    """The strides of a contiguous tensor, in elements."""
    return tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])


def ceil_div(dividend: int, divisor: int) -> int:
    """Divides and rounds up, exactly also for numbers that a float cannot hold."""
    return -(-dividend // divisor)


def even_split(size: int, parts: int) -> Shape:
    """As TorchRec and `torch.chunk` cut: equal parts rounded up, so the last ones may be short or empty."""
    block = ceil_div(size, parts)
    full, rest = divmod(size, block) if block else (0, 0)
    return ((block,) * full + (rest,) + (0,) * (parts - full))[:parts]


def boundaries(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


def cut_dims(boxes: Sequence[Box], shape: Shape) -> list[int]:
    """The dimensions along which some box is smaller than the tensor."""
    return [dim for dim, size in enumerate(shape) if any(box.sizes[dim] != size for box in boxes)]


def tiles_exactly(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether non-empty boxes cover each element once.

    They do exactly when their corners, counted with alternating signs, cancel down to the tensor's own corners.
    That takes linear time, where comparing pairs would not.
    """
    if sum(box.numel for box in boxes) != math.prod(shape):
        return False
    dims = [dim for dim, size in enumerate(shape) if any(b.sizes[dim] != size or b.offsets[dim] for b in boxes)]
    if 2 ** len(dims) > max(4 * len(boxes), 256):
        pairs = itertools.combinations(boxes, 2)
        return all(Box.whole(shape).intersect(b) == b for b in boxes) and not any(a.intersect(b) for a, b in pairs)
    signs = [math.prod(corner) for corner in itertools.product((1, -1), repeat=len(dims))]
    corners: Counter[Shape] = Counter()
    for weight, (offsets, sizes) in [(-1, Box.whole(shape)), *((1, box) for box in boxes)]:
        for sign, corner in zip(signs, itertools.product(*[(offsets[d], offsets[d] + sizes[d]) for d in dims])):
            corners[corner] += weight * sign
    return not boxes or not any(corners.values())
