"""A table as it is stored, which is read in windows of rows and gives the ids and vectors that an export lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import ID, Array, DType
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.transforms.rows.dequantize import Dequantized
from ckpt.transforms.rows.vectors import Compacted, Vectors


class RowPart(NamedTuple):
    """A stored tensor that has something for each row of a table, from its own row `first` on.

    Row-wise optimizer state gives one part for each column block.
    """

    key: str
    tensor: LazyTensor
    first: int = 0

    def box(self, window: range) -> Box:
        return Box.whole(self.tensor.shape).along(0, self.first + window.start, self.first + window.stop)

    def read(self, window: range, context: Context) -> Array:
        return self.tensor.numpy(context, self.box(window))


class Listed(NamedTuple):
    """Some of the rows that an export lists, in ascending order, each with its id and its vector."""

    rows: Array
    ids: Array
    embeddings: Array


@dataclass(frozen=True)
class TableRows:
    """One table of one checkpoint.

    Attributes:
        name: What messages call it.
        weight: Its weight, and after that its scales and biases if it is quantized.
        bits: Set if it is quantized.
        ids: The id of each used row. None if that is the row's number.
        used: The rows that have an id, in ascending order, unless all have one.
        state: If it is given, only the rows in which it is not all zero are listed.
    """

    name: str
    weight: Sequence[RowPart]
    bits: int | None = None
    ids: LazyTensor | None = None
    used: Array | None = None
    state: Sequence[RowPart] = ()

    @property
    def parts(self) -> list[RowPart]:
        return [*self.weight, *self.state]

    @property
    def floats(self) -> LazyTensor:
        """The vector in each row, whether or not the row has an id."""
        return self._as_floats([part.tensor for part in self.weight])

    @property
    def height(self) -> int:
        return self.weight[0].tensor.shape[0]

    @property
    def dim(self) -> int:
        return self.floats.shape[1]

    @property
    def dtype(self) -> DType:
        return self.floats.dtype

    @property
    def vectors(self) -> Vectors:
        """All rows that have an id, trained or not."""
        embeddings = self.floats if self.used is None else Compacted(self.floats, self.used)
        return Vectors(self.name, embeddings, self.ids)

    def windows(self, nbytes: int) -> Iterator[range]:
        """Cuts its rows into ranges of which the vectors, state and ids take about so many bytes."""
        state_bytes = sum(part.box(range(1)).numel * part.tensor.dtype.itemsize for part in self.state)
        row_bytes = self.dim * max(4, self.dtype.itemsize) + state_bytes + 2 * ID.itemsize
        step = max(1, nbytes // row_bytes)
        for start in range(0, self.height, step):
            yield range(start, min(start + step, self.height))

    def slots(self, window: range, context: Context) -> tuple[Array, Array]:
        """Returns the id of each row of a window, and whether the row has one."""
        if self.used is None:
            return self.vectors.ids_of(window, context), np.ones(len(window), bool)
        start, stop = self.used.searchsorted((window.start, window.stop)).tolist()
        is_used = np.zeros(len(window), bool)
        is_used[self.used[start:stop] - window.start] = True
        ids = np.zeros(len(window), ID)
        ids[is_used] = self.vectors.ids_of(range(start, stop), context)
        return ids, is_used

    def ids_at(self, rows: Array, context: Context) -> Array:
        """Returns the ids of some used rows, which ascend."""
        if self.ids is None:
            return rows
        ids = np.empty(len(rows), ID)
        self.ids.take(
            Box.whole(self.ids.shape), rows if self.used is None else self.used.searchsorted(rows), ids, context
        )
        return ids

    def read(self, window: range, context: Context) -> Listed:
        """Returns all that is listed of a window."""
        values = [part.read(window, context) for part in self.parts]
        return self.listed(window, np.arange(len(window)), values, context)

    def listed(self, window: range, positions: Array, values: Sequence[Array], context: Context) -> Listed:
        """Returns what is listed of the rows at these positions in a window, given what each of `parts` has there."""
        ids, is_used = self.slots(window, context)
        is_listed = is_used[positions]
        weight = values[: len(self.weight)]
        if self.state:
            is_listed &= largest_of_each_row(values[len(self.weight) :]) != 0
        if not is_listed.all():
            positions = positions[is_listed]
            weight = [part[is_listed] for part in weight]
        embeddings = self._as_floats([ArrayTensor(part) for part in weight]).numpy(context) if self.bits else weight[0]
        return Listed(window.start + positions, ids[positions], embeddings)

    def _as_floats(self, tensors: Sequence[LazyTensor]) -> LazyTensor:
        if self.bits is None:
            return tensors[0]
        levels, scales, biases = tensors
        return Dequantized(levels, scales, biases, self.bits)


def largest_of_each_row(state: Sequence[Array]) -> Array:
    """Returns the largest magnitude that any of these parts has in a row."""
    by_part = [np.abs(part).max(axis=tuple(range(1, part.ndim))) for part in state]
    return np.asarray(np.max(by_part, axis=0))
