"""Reads what two checkpoints have in the rows where they may differ. Along a chain of deltas, it reads no others."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.arrays import Array, any_in_row, bits_differ
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.deltas.patched import Layer, Patched, StoredBand
from ckpt.deltas.records import row_numel
from ckpt.formats.source import Source
from converters.exports.scattered import read_runs, runs_of
from converters.exports.table_rows import RowPart, TableRows

_Index = tuple[Array | slice, ...]  # some rows, and then the columns


def layers_of(checkpoint: Checkpoint, new: TableRows, earlier: Checkpoint, old: TableRows) -> list[list[Layer]]:
    """Returns for each part of a table the layers that make it from the earlier one. It has none if no chain does."""
    if [part.key for part in new.parts] != [part.key for part in old.parts]:
        return [[] for _ in new.parts]
    ancestors = _ancestors_that_are(checkpoint, earlier)
    of_earlier = {tensor for source in ancestors for tensor in source.catalog.tensors().values()}
    return [_layers_over(part.tensor, of_earlier) for part in new.parts]


def _layers_over(tensor: LazyTensor, of_earlier: set[LazyTensor]) -> list[Layer]:
    layers: list[Layer] = []
    while isinstance(tensor, Patched):
        layers.insert(0, tensor.layer)
        tensor = tensor.in_parent()
        if tensor in of_earlier:
            return layers
    return []


def _ancestors_that_are(checkpoint: Checkpoint, earlier: Checkpoint) -> Iterator[Source]:
    """Yields those that lie where `earlier` or one of its parts does, or of which it is a copy."""
    source = earlier.source
    places = [earlier.location.resolved(), *((source.folder / part).resolved() for part in source.parts)]
    for parent in checkpoint.source.ancestors():
        # Only a DCP save of ours goes by its save id. Naming any other by its content could mean reading it.
        is_copy = source.format == "dcp" and source.manifest is not None and source.manifest.save_id == parent.record.id
        if is_copy or parent.location.resolved() in places:
            yield parent.source


class PartChanges(ABC):
    """One part of a table in both checkpoints, which is gone through window by window."""

    @abstractmethod
    def enter(self, window: range) -> Array:
        """Moves on to a window, and returns for each of its rows whether it may have changed."""

    @abstractmethod
    def at(self, positions: Array) -> tuple[Array, Array]:
        """Returns the new and the old values of some of the window's rows, which include all that may have changed."""


class ComparedPart(PartChanges):
    """Both tensors are read whole."""

    def __init__(self, new: RowPart, old: RowPart, context: Context) -> None:
        self._parts = (new, old)
        self._context = context

    def enter(self, window: range) -> Array:
        self._new, self._old = (part.read(window, self._context) for part in self._parts)
        return rows_differ(self._new, self._old)

    def at(self, positions: Array) -> tuple[Array, Array]:
        return self._new[positions], self._old[positions]


def rows_differ(new: Array, old: Array) -> Array:
    """Returns for each row whether any of its bits differ."""
    return any_in_row(bits_differ(new, old))


class _Stored(NamedTuple):
    """The rows that a layer stores of one band within a window.

    Attributes:
        start: The place of the first of them among the band's stored rows.
        positions: Where they are in the window.
        columns: The index of the band's columns.
    """

    band: StoredBand
    start: int
    positions: Array
    columns: tuple[slice, ...]


class _LayerWalk:
    """Goes through a layer in ascending windows, and reads the ids of each band once."""

    def __init__(self, layer: Layer, context: Context) -> None:
        self.values = layer.values
        self._layer = layer
        self._context = context
        self._rows: dict[StoredBand, Array] = {}

    def stored_in(self, box: Box) -> list[_Stored]:
        known = self._rows
        self._rows = {}
        found = []
        for band, part in self._layer.bands_in(box):
            rows = known[band] if band in known else self._layer.rows_of(band, self._context)
            self._rows[band] = rows
            start, stop = rows.searchsorted((box.rows.start, box.rows.stop)).tolist()
            if start < stop:
                found.append(_Stored(band, start, rows[start:stop] - box.rows.start, part.within(box)[1:]))
        return found


class ChainedPart(PartChanges):
    """The new tensor is the old one with some layers over it. Those are read whole, and the old one where they lie.

    A CRC covers a whole chunk, so single old rows cannot be checked. They are only compared: damage in one makes an
    export list an id needlessly. The exception is a row of which the layers do not store every column.

    Args:
        unchecked: Reads the old rows. Its reader is never settled.

    Attributes:
        unchecked_rows: How many new rows have had old values in them.
    """

    def __init__(self, old: RowPart, layers: Sequence[Layer], context: Context, unchecked: Context) -> None:
        self._old = old
        self._context = context
        self._unchecked = unchecked
        self._base, old_layers = old.tensor.chain if isinstance(old.tensor, Patched) else (old.tensor, [])
        self._old_layers = [_LayerWalk(layer, unchecked) for layer in old_layers]
        self._new_layers = [_LayerWalk(layer, context) for layer in layers]
        self.unchecked_rows = 0

    def enter(self, window: range) -> Array:
        self._box = self._old.box(window)
        self._stored = [(layer, stored) for layer in self._new_layers for stored in layer.stored_in(self._box)]
        is_stored = np.zeros(len(window), bool)
        for _, stored in self._stored:
            is_stored[stored.positions] = True
        return is_stored

    def at(self, positions: Array) -> tuple[Array, Array]:
        old = self._old_rows(positions)
        new = old.copy()
        is_filled = np.zeros(new.shape, bool)
        for layer, (band, start, own, columns) in self._stored:
            values = layer.values.numpy(self._context, band.values(start, start + len(own)))
            index: _Index = (positions.searchsorted(own), *columns)
            new[index] = values.reshape(len(own), *band.box.sizes[1:])
            is_filled[index] = True
        self.unchecked_rows += int(np.count_nonzero(any_in_row(~is_filled)))
        return new, old

    def _old_rows(self, positions: Array) -> Array:
        """Reads each row from the newest of the old checkpoints that has it."""
        out = np.empty((len(positions), *self._box.sizes[1:]), self._base.dtype)
        is_filled = np.zeros(out.shape, bool)
        places = np.full(self._box.sizes[0], -1)
        places[positions] = np.arange(len(positions))

        def fill(index: _Index, values: Array) -> None:
            out[index] = np.where(is_filled[index], out[index], values)
            is_filled[index] = True

        for layer in reversed(self._old_layers):
            if is_filled.all():
                break
            for band, start, own, columns in layer.stored_in(self._box):
                hits = np.flatnonzero(places[own] >= 0)
                index: _Index = (places[own[hits]], *columns)
                hits = hits[any_in_row(~is_filled[index])]
                elements = band.first_value + runs_of(start + hits) * row_numel(band.box)
                values = read_runs(layer.values, elements, self._unchecked)
                fill((places[own[hits]], *columns), values.reshape(len(hits), *band.box.sizes[1:]))
        missing = np.flatnonzero(any_in_row(~is_filled))
        fill((missing,), read_runs(self._base, runs_of(self._box.rows.start + positions[missing]), self._unchecked))
        return out
