"""Tensors whose values are produced on demand, one box at a time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from ckpt.core.arrays import BYTE, Array, DType, copy_into
from ckpt.core.blobs import Extent
from ckpt.core.boxes import Box, Shape, Shard
from ckpt.core.reader import Reader


class LazyTensor(ABC):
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
    def read(self, box: Box, out: Array, reader: Reader) -> None:
        """Fills `out`, which has the shape of the box and need not be contiguous. The box is never empty."""

    def view(self, box: Box) -> Array | None:
        """The values without a copy, if they are in memory."""
        return None

    def extents(self, box: Box, reader: Reader) -> Iterable[Extent]:
        """The stored bytes that `read` will ask for, as a hint for fetching ahead."""
        return ()

    def has_seam(self, column: int) -> bool:
        """Whether the two sides of this column can be read apart without reading any byte twice."""
        return True

    def numpy(self, reader: Reader, box: Box | None = None) -> Array:
        box = box or Box.whole(self.shape)
        out = np.empty(box.sizes, self.dtype)
        if out.size:
            blocks = box.blocks(reader.block_bytes // self.dtype.itemsize)
            for block in reader.ahead(blocks, lambda block: self.extents(block, reader)):
                self.read(block, out[block.within(box)], reader)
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

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        copy_into(out, self.view(box))


class DerivedTensor(LazyTensor):
    """Made from one source, box for box. Subclasses override what they change."""

    def __init__(self, source: LazyTensor) -> None:
        super().__init__(source.dtype, source.shape)
        self.source = source

    @property
    def shards(self) -> Sequence[Shard]:
        return self.source.shards

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        self.source.read(box, out, reader)

    def extents(self, box: Box, reader: Reader) -> Iterable[Extent]:
        return self.source.extents(box, reader)

    def has_seam(self, column: int) -> bool:
        return self.source.has_seam(column)
