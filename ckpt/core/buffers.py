"""One worker's scratch memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import BYTE, Array, DType
from ckpt.core.boxes import Shape


class HeldRows(NamedTuple):
    """Rows that have been read once, and that several tensors are now made from."""

    origin: object
    rows: range
    values: Array


class Buffers:
    """Lends out memory and takes it back, because touching fresh pages costs more than the copy that follows."""

    def __init__(self) -> None:
        self.held_rows: HeldRows | None = None
        self._spare: list[Array] = []
        self._pinned: Array | None = None

    @contextmanager
    def borrow(self, shape: Shape, dtype: DType = BYTE) -> Iterator[Array]:
        """Yields an array with arbitrary contents, which is valid until the block ends."""
        size = math.prod(shape) * dtype.itemsize
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) < size:
            memory = np.empty(size, BYTE)
        yield np.ndarray(shape, dtype, memory)
        self._spare.append(memory)

    def pinned(self, size: int, allocate: Callable[[int], Array]) -> Array:
        """Returns `size` bytes through which a GPU tensor can pass. Only torch can pin memory, hence `allocate`."""
        if self._pinned is None or len(self._pinned) < size:
            self._pinned = allocate(size)
        return self._pinned[:size]
