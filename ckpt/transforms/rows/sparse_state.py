"""Optimizer state that is a sparse tensor, as SGD's momentum is for sparse gradients. It is stored as a plain value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.boxes import Shape
from ckpt.core.errors import CheckpointError, DamagedError
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Entry, Value
from ckpt.core.tensors.lazy import ArrayTensor
from ckpt.formats.codecs.calls import Call
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.formats.codecs.standins import Size

# Takes some old rows. Returns the places in that array of those that are kept, and the new row of each.
RowMove = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class SparseState:
    """A sparse tensor in COO layout, as the call that torch rebuilds it with."""

    call: Call

    @staticmethod
    def of(entry: Entry, context: Context) -> SparseState | None:
        """Returns the entry as a sparse tensor, or None if it is something else."""
        if not isinstance(entry, Value):
            return None
        try:
            value = entry.decode(context.reader, {})
        except DamagedError:
            raise
        except CheckpointError:  # it has a class of the user's, which a sparse tensor does not need
            return None
        is_sparse = isinstance(value, Call) and value.name == "torch._utils._rebuild_sparse_tensor"
        return SparseState(value) if is_sparse and isinstance(value.arguments[1][2], tuple) else None

    @property
    def shape(self) -> Shape:
        return tuple(self.call.arguments[1][2])

    def moved(self, key: str, rows: int, move: RowMove, context: Context) -> Value:
        """Returns the tensor with this many rows, and with its entries where `move` puts them."""
        layout, (indices, values, *_) = self.call.arguments
        old = indices.numpy(context)
        places, new_rows = move(old[0])
        new = np.ascontiguousarray(old[:, places])
        new[0] = new_rows
        parts = (ArrayTensor(new), ArrayTensor(values.numpy(context)[places]), Size((rows, *self.shape[1:])), False)
        context.reader.settle()
        return ObjectValue(type(self.call)(layout, parts), key)


def keeping(is_kept: Callable[[Array], Array]) -> RowMove:
    """Returns the move in which these rows stay where they are, and the others are gone."""

    def move(rows: Array) -> tuple[Array, Array]:
        places = np.flatnonzero(is_kept(rows))
        return places, rows[places]

    return move
