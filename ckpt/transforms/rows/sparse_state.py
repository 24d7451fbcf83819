"""Optimizer state that is a sparse tensor, as SGD's momentum is for sparse gradients. It is stored as a plain value."""

from collections.abc import Callable

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Entry, SparseParts, Value
from ckpt.core.tensors.lazy import ArrayTensor

# Takes some old rows. Returns the places in that array of those that are kept, and the new row of each.
RowMove = Callable[[Array], tuple[Array, Array]]


def as_sparse(entry: Entry, context: Context) -> SparseParts | None:
    return entry.sparse_parts(context.reader) if isinstance(entry, Value) else None


def with_moved_rows(sparse: SparseParts, rows: int, move: RowMove, context: Context) -> Value:
    """Returns the tensor with this many rows, and with its entries where `move` puts them."""
    old = sparse.indices.numpy(context)
    places, new_rows = move(old[0])
    indices = np.ascontiguousarray(old[:, places])
    indices[0] = new_rows
    values = sparse.values.numpy(context)[places]
    context.reader.settle()
    return sparse.rebuild(ArrayTensor(indices), ArrayTensor(values), (rows, *sparse.shape[1:]))


def keeping(is_kept: Callable[[Array], Array]) -> RowMove:
    """Returns the move in which these rows stay where they are, and the others are gone."""

    def move(rows: Array) -> tuple[Array, Array]:
        places = np.flatnonzero(is_kept(rows))
        return places, rows[places]

    return move
