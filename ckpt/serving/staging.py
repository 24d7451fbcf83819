"""The values in which a served tensor differs from a checkpoint. They are collected first, and put in later."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.text import MiB
from ckpt.deltas.hashing import word_size
from ckpt.live.tensors import LiveTensor, torch_dtype

_JOINED_BYTES = 4 * MiB  # each patch costs a call under the lock, and is held twice for that moment


class Patch(NamedTuple):
    """Values for a box of a tensor: for these global rows, which ascend, or without them for all of the box."""

    target: LiveTensor
    box: Box
    rows: Array | None
    values: Array

    def apply(self, context: Context) -> None:
        if self.rows is None:
            self.target.write(self.box, self.values, context)
        else:
            self.target.put(self.box, self.rows, self.values)

    def inverse(self, context: Context) -> "Patch":
        """Returns the patch that gives the same places the values that they have now."""
        values = np.empty(self.values.shape, self.values.dtype)
        if self.rows is None:
            self.target.read(self.box, values, context)
        else:
            self.target.get(self.box, self.rows, values)
        return self._replace(values=values)


class StagedTensor(LiveTensor):
    """Stands in for a served tensor while a checkpoint is read. It keeps what would change, and changes nothing."""

    is_on_device = False  # values are compared on the host, so they must arrive there as they are to be served

    def __init__(self, target: LiveTensor) -> None:
        self._target = target
        self._blocks: list[Patch] = []
        self._rows_by_columns: dict[Box, list[tuple[Array, Array]]] = {}
        super().__init__(torch_dtype(target.dtype), target.shape, target.local)

    @property
    def boxes(self) -> list[Box]:
        return self._target.boxes

    def view(self, box: Box) -> None:
        return None

    def put(self, box: Box, rows: Array, values: Array) -> None:
        columns = box.along(0, 0, self.shape[0])
        self._rows_by_columns.setdefault(columns, []).append((rows, values))

    def write(self, box: Box, values: Array, context: Context) -> None:
        for block in box.blocks(context.block_bytes // self.dtype.itemsize):
            new = np.array(values[block.within(box)], order="C")
            with context.buffers.borrow(block.sizes, self.dtype) as old:
                self._target.read(block, old, context)
                is_changed = (_words_by_row(new) != _words_by_row(old)).any(axis=1)
            changed = np.flatnonzero(is_changed)
            if len(changed) == len(is_changed):
                self._blocks.append(Patch(self._target, block, None, new))
            elif len(changed):
                self.put(block, changed + block.offsets[0], new[changed])

    def take_patches(self) -> Iterator[Patch]:
        """Yields what has been collected, in few patches, and lets go of it."""
        while self._blocks:
            yield self._blocks.pop()
        for columns, parts in self._rows_by_columns.items():
            parts.sort(key=lambda part: part[0][0], reverse=True)
            while parts:
                rows, values = _pop_joined(parts)
                yield Patch(self._target, columns, rows, values)


def _words_by_row(values: Array) -> Array:
    """Returns the bits of each row, since floats that are equal may differ in them. A scalar is one row."""
    height = len(values) if values.ndim else 1
    size = word_size(values.nbytes // height)
    return raw_bytes(values).view(f"u{size}").reshape(height, -1)


def _pop_joined(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Takes the last few pairs of rows and values from a list, and returns them as one."""
    all_rows = []
    all_values = []
    nbytes = 0
    while parts and nbytes < _JOINED_BYTES:
        rows, values = parts.pop()
        all_rows.append(rows)
        all_values.append(values)
        nbytes += rows.nbytes + values.nbytes
    return np.concatenate(all_rows), np.concatenate(all_values)
