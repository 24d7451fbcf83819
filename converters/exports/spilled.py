"""Rows that an export has chosen wait in a temporary file, since their number must be known before it writes."""

import math

from ckpt.core.arrays import ID, Array, DType
from ckpt.core.boxes import Box, Shape
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.storage.spill import SpillFile
from converters.exports.table_rows import RowPart, TableRows


class SpilledTensor(LazyTensor):
    """A tensor that grows by rows."""

    def __init__(self, dtype: DType, row_shape: Shape) -> None:
        super().__init__(dtype, (0, *row_shape))
        self._row_bytes = math.prod(row_shape) * dtype.itemsize
        self._file = SpillFile()

    def append(self, rows: Array) -> None:
        if len(rows):
            self._file.append(rows)
            self.shape = (self.shape[0] + len(rows), *self.shape[1:])

    def read(self, box: Box, out: Array, context: Context) -> None:
        with context.buffers.borrow((box.sizes[0], *self.shape[1:]), self.dtype) as rows:
            self._file.read_into(box.rows.start * self._row_bytes, rows)
            out[...] = rows[(slice(None), *box.within(Box.whole(self.shape))[1:])]

    def has_seam(self, column: int) -> bool:
        return False

    def close(self) -> None:
        self._file.close()


class SpilledRows:
    """Ids of a table with their vectors, and other ids that it no longer has."""

    def __init__(self, table: TableRows) -> None:
        self._name = table.name
        self._ids = SpilledTensor(ID, ())
        self._embeddings = SpilledTensor(table.dtype, (table.dim,))
        self.removed = SpilledTensor(ID, ())

    def append(self, ids: Array, embeddings: Array) -> None:
        self._ids.append(ids)
        self._embeddings.append(embeddings)

    @property
    def table(self) -> TableRows:
        return TableRows(self._name, [RowPart(self._name, self._embeddings)], ids=self._ids)

    def close(self) -> None:
        for tensor in (self._ids, self._embeddings, self.removed):
            tensor.close()
