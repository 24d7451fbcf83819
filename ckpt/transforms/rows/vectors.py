"""A table as other systems want it: a vector for each id, and no row without an id."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckpt.core.arrays import ID, Array
from ckpt.core.boxes import Box
from ckpt.core.errors import UnsupportedError, UsageError, some
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.transforms.id_maps.raw_ids import used_rows
from ckpt.transforms.id_maps.saved_ids import SavedIds


@dataclass(frozen=True)
class Vectors:
    """Row i of `embeddings` is the vector of `ids[i]`.

    Attributes:
        table: The table's name, for messages.
        ids: None if each id is the number of its row.
        removed: Set if these are the changes since another checkpoint: the ids that are gone.
    """

    table: str
    embeddings: LazyTensor
    ids: LazyTensor | None = None
    removed: LazyTensor | None = None

    @property
    def count(self) -> int:
        return self.embeddings.shape[0]

    @property
    def dim(self) -> int:
        return self.embeddings.shape[1]

    def ids_of(self, rows: range, context: Context) -> Array:
        """Returns the ids of these rows."""
        if self.ids is None:
            return np.arange(rows.start, rows.stop, dtype=ID)
        return self.ids.numpy(context, Box((rows.start,), (len(rows),)))


def unique_raw_ids(saved: SavedIds) -> tuple[Array, Array]:
    """Returns the rows of a managed-collision table that an id has, and the id of each. No id may have two."""
    table = saved.table
    rows, ids = used_rows(saved)
    in_order = np.sort(ids)
    repeated = in_order[1:][in_order[1:] == in_order[:-1]]
    del in_order
    if len(repeated):
        raise UnsupportedError(
            f"Table {table.full_name!r} has several rows for the id {repeated[0]}, so its id map does not hold raw "
            "ids, or mixes the shards of different jobs. Read its rows and its id map with ckpt.open."
        )
    return rows, ids


def select_ids(vectors: Vectors, ids: Array, context: Context) -> Vectors:
    """Returns the vectors of these ids, in their order and as often as they are given."""
    if vectors.ids is None:
        rows = np.where(ids < vectors.count, ids, -1)
        holds = f"Its ids are 0 to {vectors.count - 1}."
    else:
        rows = _search(vectors, ids, context)
        holds = f"It holds {vectors.count:,} raw ids, which an export without --ids lists."
    missing = dict.fromkeys(ids[rows < 0].tolist())
    if missing:
        raise UsageError(f"Table {vectors.table!r} has no id {some(missing, 20)}. {holds}")
    return Vectors(vectors.table, _Picked(vectors.embeddings, rows), ArrayTensor(ids))


def _search(vectors: Vectors, ids: Array, context: Context) -> Array:
    """Returns the row of each id, or -1. It holds only a block of the table's ids at a time."""
    if not len(ids):
        return ids
    wanted, positions = np.unique(ids, return_inverse=True)
    rows = np.full(len(wanted), -1)
    height = context.block_bytes // ID.itemsize
    for start in range(0, vectors.count, height):
        stored = vectors.ids_of(range(start, min(start + height, vectors.count)), context)
        nearest = wanted.searchsorted(stored).clip(max=len(wanted) - 1)
        hits = np.flatnonzero(wanted[nearest] == stored)
        rows[nearest[hits]] = start + hits
    return np.asarray(rows[positions])


class Compacted(LazyTensor):
    """A tensor without some of its rows.

    The rows that are left out are read too. Their CRC needs them anyway, and so the reads have no gaps.
    """

    def __init__(self, source: LazyTensor, rows: Array) -> None:
        super().__init__(source.dtype, (len(rows), source.shape[1]))
        self._source = source
        self._rows = rows

    def _source_blocks(self, box: Box, context: Context) -> Iterator[Box]:
        start = int(self._rows[box.rows.start - 1]) + 1 if box.rows.start else 0
        stop = int(self._rows[box.rows.stop - 1]) + 1
        height = max(1, context.block_bytes // (box.sizes[1] * self.dtype.itemsize))
        for low in range(start, stop, height):
            yield box.along(0, low, min(low + height, stop))

    def read(self, box: Box, out: Array, context: Context) -> None:
        rows = self._rows[box.rows.start : box.rows.stop]
        for block in self._source_blocks(box, context):
            low, high = rows.searchsorted((block.rows.start, block.rows.stop)).tolist()
            with context.buffers.borrow(block.sizes, self.dtype) as values:
                self._source.read(block, values, context)
                values.take(rows[low:high] - block.rows.start, 0, out[low:high], mode="clip")

    def extents(self, box: Box, context: Context) -> Iterator[Extent]:
        for block in self._source_blocks(box, context):
            yield from self._source.extents(block, context)

    def take(self, box: Box, rows: Array, out: Array, context: Context) -> None:
        self._source.take(box.along(0, 0, self._source.shape[0]), self._rows[box.rows.start + rows], out, context)


class _Picked(LazyTensor):
    """A few rows of a tensor, in any order and with repeats."""

    def __init__(self, source: LazyTensor, rows: Array) -> None:
        super().__init__(source.dtype, (len(rows), source.shape[1]))
        self._source = source
        self._rows = rows

    def read(self, box: Box, out: Array, context: Context) -> None:
        ascending, positions = np.unique(self._rows[box.rows.start : box.rows.stop], return_inverse=True)
        with context.buffers.borrow((len(ascending), box.sizes[1]), self.dtype) as values:
            self._source.take(box.along(0, 0, self._source.shape[0]), ascending, values, context)
            out[...] = values[positions]
