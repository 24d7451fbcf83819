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


def allocate_pageable(nbytes: int) -> Array:
    return np.empty(nbytes, BYTE)


class Buffers:
    """Lends out memory and takes it back, because touching fresh pages costs more than the copy that follows.

    Args:
        allocate: returns so many bytes of new memory. A job with tensors on a GPU has them pinned.
    """

    def __init__(self, allocate: Callable[[int], Array] = allocate_pageable) -> None:
        self.held_rows: HeldRows | None = None
        self._allocate = allocate
        self._spare: list[Array] = []

    @contextmanager
    def borrow(self, shape: Shape, dtype: DType = BYTE) -> Iterator[Array]:
        """Yields an array with arbitrary contents, which is valid until the block ends."""
        size = math.prod(shape) * dtype.itemsize
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) < size:
            memory = self._allocate(size)
        yield np.ndarray(shape, dtype, memory)
        self._spare.append(memory)
