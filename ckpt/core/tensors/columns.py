"""Moves many narrow column blocks in one pass. One at a time, each would take every row through the cache again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, ceil_div
from ckpt.core.reading.context import Context
from ckpt.core.text import KiB

_MIN_BLOCKS = 8
_TILE_BYTES = 256 * KiB  # stays in the cache while each block takes its columns
_PADDING_BYTES = 64  # or all blocks would start in the same cache set


def are_many_columns(parts: Sequence[Box], box: Box, values: Array) -> bool:
    """Whether the parts cut the box into equal column blocks, from left to right."""
    if len(parts) < _MIN_BLOCKS or values.ndim != 2 or values.strides[1] != values.itemsize:
        return False
    row, column = box.offsets
    height, width = parts[0].sizes
    if box.sizes != (height, len(parts) * width):
        return False
    return all(part == ((row, column + index * width), (height, width)) for index, part in enumerate(parts))


@contextmanager
def blocks_of(values: Array, count: int, context: Context) -> Iterator[Array]:
    """Lends scratch memory of the shape [count, rows, columns of a block], in which each block is contiguous."""
    rows = len(values)
    width = values.shape[1] // count
    padding_rows = ceil_div(_PADDING_BYTES, width * values.itemsize)
    with context.buffers.borrow((count, rows + padding_rows, width), values.dtype) as padded:
        yield padded[:, :rows]


def join(out: Array, blocks: Array) -> None:
    """Copies the blocks into `out`, side by side."""
    target, source = _as_cells(out, blocks)
    np.copyto(target, source)


def split(values: Array, blocks: Array) -> None:
    """Copies each block's columns of `values` into that block."""
    source, target = _as_cells(values, blocks)
    height = max(1, _TILE_BYTES // values[0].nbytes)
    for start in range(0, len(values), height):
        np.copyto(target[start : start + height], source[start : start + height])


def _as_cells(values: Array, blocks: Array) -> tuple[Array, Array]:
    """Returns views of both as [rows, count], where an element is one block's part of one row."""
    cell = np.dtype((np.void, blocks.shape[2] * blocks.itemsize))
    return values.view(cell), blocks.view(cell)[:, :, 0].T
