"""Tensors whose values are produced on demand, one box at a time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from ckpt.core.arrays import BYTE, Array, DType, copy_into
from ckpt.core.boxes import Box, Shape, Shard
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.buffers import HeldRows
from ckpt.core.reading.context import Context


class StoredPart(Protocol):
    """A box of a tensor, and the part of a file that holds it."""

    box: Box
    extent: Extent


class LazyTensor(ABC):
    """A tensor whose values are read or computed only when a box of them is asked for.

    Attributes:
        dtype: the type of its elements.
        shape: its global shape.
        origin: set if its rows are best made in the order of another tensor's.
        is_direct: whether reading it only moves bytes, so that a larger box takes no more scratch memory.
    """

    origin: Origin | None = None
    is_direct = False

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
        """Returns the values without a copy, if they are in memory."""
        return None

    def stored_as(self, box: Box) -> StoredPart | None:
        """Returns the stored chunk whose values, unchanged, are exactly this box."""
        return None

    def as_stored(self, box: Box, context: Context) -> Iterator[tuple[Box, Array]]:
        """Yields parts of a box without rearranging their bytes, so in any order and with any strides.

        Each part's values lie in a buffer of the context, and are valid until the next is asked for.
        """
        with context.buffers.borrow(box.sizes, self.dtype) as values:
            self.read(box, values, context)
            yield box, values

    def take(self, box: Box, rows: Array, out: Array, context: Context) -> None:
        """Fills `out` with some rows of a box. They ascend, and count from its first row."""
        view = self.view(box)
        if view is not None and view.flags.c_contiguous:
            np.take(view, rows, axis=0, out=out, mode="clip")  # any other mode copies twice
            return
        height = max(1, context.block_bytes * box.sizes[0] // (box.numel * self.dtype.itemsize))
        first = box.offsets[0]
        cuts = [0, *(np.flatnonzero(np.diff(rows // height)) + 1).tolist(), len(rows)]
        blocks = [
            (slice(start, stop), box.along(0, first + int(rows[start]), first + int(rows[stop - 1]) + 1))
            for start, stop in zip(cuts, cuts[1:])
        ]
        for part, block in context.reader.ahead(blocks, lambda item: self.extents(item[1], context)):
            with context.buffers.borrow(block.sizes, self.dtype) as values:
                self.read(block, values, context)
                out[part] = values[rows[part] - rows[part.start]]

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        """Returns the stored bytes that `read` will ask for, as a hint for fetching ahead."""
        return ()

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        """Returns the boxes of stored tensors that `read` will ask for. It is only a hint, and reads nothing."""
        return ()

    def has_seam(self, column: int) -> bool:
        """Whether the two sides of this column can be read apart without reading any byte twice."""
        return True

    @property
    def column_blocks(self) -> int:
        """From how many places a whole row is read."""
        return 1

    def permuted_dims(self, box: Box, context: Context) -> list[int] | None:
        """Returns the dimensions from the smallest stride up, if the box is not stored in row-major order."""
        return None

    def tiling_dims(self, box: Box, max_numel: int, context: Context) -> list[int] | None:
        """Returns `permuted_dims` if blocks of whole rows would be slow to read, and otherwise None."""
        if box.numel <= max_numel or math.prod(box.sizes[1:]) <= math.isqrt(max_numel):
            return None  # a block of narrow rows is tall, and so has long runs in any order
        return self.permuted_dims(box, context)

    def blocks(self, box: Box, max_numel: int, context: Context) -> Iterator[Box]:
        """Cuts a box into parts of at most `max_numel` elements, in the order in which they are cheapest to read."""
        dims = self.tiling_dims(box, max_numel, context)
        if dims is None:
            return box.blocks(max_numel)
        return box.tiles(max_numel, dims, run_numel=max_numel)

    def numpy(self, context: Context, box: Box | None = None) -> Array:
        """Returns a new array with the values of a box, or of the whole tensor."""
        box = box or Box.whole(self.shape)
        out = np.empty(box.sizes, self.dtype)
        if out.size:
            blocks = self.blocks(box, context.block_bytes // self.dtype.itemsize, context)
            for block in context.reader.ahead(blocks, lambda block: self.extents(block, context)):
                self.read(block, out[block.within(box)], context)
        return out


class ArrayTensor(LazyTensor):
    """Values that are in memory."""

    is_direct = True

    def __init__(self, array: Array) -> None:
        super().__init__(array.dtype, array.shape)
        self.array = array

    @staticmethod
    def of_bytes(data: bytes) -> ArrayTensor:
        return ArrayTensor(np.frombuffer(data, BYTE))

    @staticmethod
    def full(shape: Shape, value: float, dtype: DType) -> ArrayTensor:
        """Returns a tensor of one repeated value, which takes no memory whatever its shape."""
        return ArrayTensor(np.broadcast_to(np.array(value, dtype), shape))

    def view(self, box: Box) -> Array:
        return self.array[box.within(Box.whole(self.shape))]

    def read(self, box: Box, out: Array, context: Context) -> None:
        copy_into(out, self.view(box))


class DerivedTensor(LazyTensor):
    """A tensor that is made from one source, box for box. Subclasses override what they change."""

    def __init__(self, source: LazyTensor) -> None:
        super().__init__(source.dtype, source.shape)
        self.source = source
        self.origin = source.origin

    @property
    def shards(self) -> Sequence[Shard]:
        return self.source.shards

    def read(self, box: Box, out: Array, context: Context) -> None:
        self.source.read(box, out, context)

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        return self.source.extents(box, context)

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        return self.source.stored_under(box if self.shape == self.source.shape else Box.whole(self.source.shape))

    def has_seam(self, column: int) -> bool:
        return self.source.has_seam(column)

    @property
    def column_blocks(self) -> int:
        return self.source.column_blocks

    def permuted_dims(self, box: Box, context: Context) -> list[int] | None:
        return self.source.permuted_dims(box, context)


class Region(LazyTensor):
    """One box of a tensor, as a tensor of its own."""

    def __init__(self, source: LazyTensor, box: Box) -> None:
        super().__init__(source.dtype, box.sizes)
        self.is_direct = source.is_direct
        self._source = source
        self._offsets = box.offsets

    def _in_source(self, box: Box) -> Box:
        return Box(tuple(start + offset for start, offset in zip(self._offsets, box.offsets)), box.sizes)

    def read(self, box: Box, out: Array, context: Context) -> None:
        self._source.read(self._in_source(box), out, context)

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        return self._source.extents(self._in_source(box), context)

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        return self._source.stored_under(self._in_source(box))


class Origin:
    """A source whose rows each feed several shards or tensors. The engine reads a block once, for all of them.

    In this base class a row is made from the source's row of the same number.
    """

    def __init__(self, source: LazyTensor) -> None:
        self.source = source

    def reach(self, box: Box) -> range:
        """Returns the source's rows outside which `parts` gives nothing of a box."""
        return box.rows

    def parts(self, box: Box, rows: range) -> Iterable[Box]:
        """Returns the parts of a box that are made from these rows of the source."""
        part = box.intersect(box.along(0, rows.start, rows.stop))
        return [part] if part else []

    def rest(self, box: Box) -> list[Box]:
        """Returns the parts of a box that are made from no row of the source."""
        return []

    def box(self, rows: range) -> Box:
        """Returns the source's box for these whole rows."""
        return Box.whole(self.source.shape).along(0, rows.start, rows.stop)

    def height(self, nbytes: int) -> int:
        """Returns how many of the source's rows fit in `nbytes`, and at least one."""
        return max(1, nbytes * self.source.shape[0] // max(1, self.source.nbytes))

    @contextmanager
    def values(self, rows: range, context: Context) -> Iterator[Array]:
        """Lends whole rows of the source, which are read only if they are not held."""
        held = context.buffers.held_rows
        if held and held.origin is self and held.rows.start <= rows.start and rows.stop <= held.rows.stop:
            yield held.values[rows.start - held.rows.start : rows.stop - held.rows.start]
            return
        with context.buffers.borrow(self.box(rows).sizes, self.source.dtype) as values:
            self.source.read(self.box(rows), values, context)
            yield values

    @contextmanager
    def held(self, rows: range, context: Context) -> Iterator[None]:
        """Reads rows once, and lets `values` give them out until the block ends."""
        with self.values(rows, context) as values:
            context.buffers.held_rows = HeldRows(self, rows, values)
            try:
                yield
            finally:
                context.buffers.held_rows = None
