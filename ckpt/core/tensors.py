"""Tensors whose values are produced on demand, one box at a time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ckpt.core.arrays import BYTE, Array, DType, copy_into
from ckpt.core.blobs import Extent
from ckpt.core.boxes import Box, Shape, Shard
from ckpt.core.buffers import HeldRows
from ckpt.core.context import Context


class LazyTensor(ABC):
    origin: Origin | None = None  # set if its rows are best made in the order of another tensor's

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def shards(self) -> Sequence[Shard]:
        """How it is spread over ranks."""
        return [Shard(Box.whole(self.shape), 0)]

    @abstractmethod
    def read(self, box: Box, out: Array, context: Context) -> None:
        """Fills `out`, which has the shape of the box and need not be contiguous. The box is never empty."""

    def view(self, box: Box) -> Array | None:
        """The values without a copy, if they are in memory."""
        return None

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        """The stored bytes that `read` will ask for, as a hint for fetching ahead."""
        return ()

    def has_seam(self, column: int) -> bool:
        """Whether the two sides of this column can be read apart without reading any byte twice."""
        return True

    @property
    def column_blocks(self) -> int:
        """From how many places a whole row is read."""
        return 1

    def numpy(self, context: Context, box: Box | None = None) -> Array:
        box = box or Box.whole(self.shape)
        out = np.empty(box.sizes, self.dtype)
        if out.size:
            blocks = box.blocks(context.block_bytes // self.dtype.itemsize)
            for block in context.reader.ahead(blocks, lambda block: self.extents(block, context)):
                self.read(block, out[block.within(box)], context)
        return out


class ArrayTensor(LazyTensor):
    """Values that are in memory."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.dtype, array.shape)
        self.array = array

    @staticmethod
    def of_bytes(data: bytes) -> ArrayTensor:
        return ArrayTensor(np.frombuffer(data, BYTE))

    @staticmethod
    def full(shape: Shape, value: float, dtype: DType) -> ArrayTensor:
        """Takes no memory, whatever the shape."""
        return ArrayTensor(np.broadcast_to(np.array(value, dtype), shape))

    def view(self, box: Box) -> Array:
        return self.array[box.within(Box.whole(self.shape))]

    def read(self, box: Box, out: Array, context: Context) -> None:
        copy_into(out, self.view(box))


class DerivedTensor(LazyTensor):
    """Made from one source, box for box. Subclasses override what they change."""

    def __init__(self, source: LazyTensor) -> None:
        super().__init__(source.dtype, source.shape)
        self.source, self.origin = source, source.origin

    @property
    def shards(self) -> Sequence[Shard]:
        return self.source.shards

    def read(self, box: Box, out: Array, context: Context) -> None:
        self.source.read(box, out, context)

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        return self.source.extents(box, context)

    def has_seam(self, column: int) -> bool:
        return self.source.has_seam(column)

    @property
    def column_blocks(self) -> int:
        return self.source.column_blocks


class Origin:
    """A source whose rows each feed several shards or tensors. The engine reads a block once, for all of them.

    In this base class a row is made from the source's row of the same number.
    """

    def __init__(self, source: LazyTensor) -> None:
        self.source = source

    def reach(self, box: Box) -> range:
        """The source's rows outside which `parts` gives nothing of a box."""
        return box.rows

    def parts(self, box: Box, rows: range) -> Iterable[Box]:
        """What of a box is made from these rows of the source."""
        return filter(None, [box.intersect(box.along(0, rows.start, rows.stop))])

    def rest(self, box: Box) -> list[Box]:
        """What of a box `parts` never gives."""
        return []

    def box(self, rows: range) -> Box:
        return Box.whole(self.source.shape).along(0, rows.start, rows.stop)

    def height(self, nbytes: int) -> int:
        return max(1, nbytes * self.source.shape[0] // self.source.nbytes)

    @contextmanager
    def values(self, rows: range, context: Context) -> Iterator[Array]:
        """Whole rows of the source, which are read only if they are not held."""
        held = context.buffers.held_rows
        if held and held.origin is self and held.rows.start <= rows.start and rows.stop <= held.rows.stop:
            yield held.values[rows.start - held.rows.start : rows.stop - held.rows.start]
            return
        with context.buffers.borrow(self.box(rows).sizes, self.source.dtype) as values:
            self.source.read(self.box(rows), values, context)
            yield values

    @contextmanager
    def held(self, rows: range, context: Context) -> Iterator[None]:
        with self.values(rows, context) as values:
            context.buffers.held_rows = HeldRows(self, rows, values)
            try:
                yield
            finally:
                context.buffers.held_rows = None
