"""A delta's tensor as readers see it: the parent's, with the stored rows laid over it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array, any_in_row, rows_as_elements
from ckpt.core.box_index import BoxIndex
from ckpt.core.boxes import Box, Shard, ceil_div
from ckpt.core.errors import DamagedError
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.stored import StoredTensor
from ckpt.deltas.records import BAND_ROWS, FamilyRecord, band_of, row_numel


class StoredBand(NamedTuple):
    """The rows that a delta stores of one band of a shard.

    Attributes:
        box: the whole band.
        ids: where their ids are in the flat tensor of ids.
        first_value: where their values begin in the flat tensor of values.
    """

    box: Box
    ids: Box
    first_value: int

    def values(self, start: int, stop: int) -> Box:
        """Returns where the stored rows from position `start` up to `stop` are in the flat tensor of values."""
        width = row_numel(self.box)
        return Box((self.first_value + start * width,), ((stop - start) * width,))


class Layer:
    """The rows that one delta stores of one key.

    Attributes:
        record: that of the key's family.
        position: the key's place in that family.
        seed: that of the record's checks.
        values, ids: its flat tensors.
        shards: those of the tensor when it was saved.
    """

    def __init__(self, record: FamilyRecord, position: int, seed: str, values: StoredTensor, ids: StoredTensor) -> None:
        self.record = record
        self.position = position
        self.seed = seed
        self.values = values
        self.ids = ids
        self.shards = [Shard(shard.boxes[position], shard.rank) for shard in record.shards]

    @functools.cached_property
    def _index(self) -> BoxIndex:
        return BoxIndex([shard.box for shard in self.shards])

    @functools.cached_property
    def _bands(self) -> list[list[StoredBand]]:
        """The bands of each shard."""
        bands: list[list[StoredBand]] = []
        first_id = 0
        first_value = 0
        for (box, _), shard in zip(self.shards, self.record.shards):
            bands.append([])
            for number, count in enumerate(shard.counts):
                bands[-1].append(StoredBand(band_of(box, number), Box((first_id,), (count,)), first_value))
                first_id += count
                first_value += count * row_numel(box)
        return bands

    def bands_in(self, box: Box) -> Iterator[tuple[StoredBand, Box]]:
        """Yields each band that has stored rows and meets the box, with their common part."""
        for index in self._index.near(box):
            shard = self.shards[index].box
            first = max(0, box.rows.start - shard.rows.start) // BAND_ROWS
            stop = max(0, ceil_div(box.rows.stop - shard.rows.start, BAND_ROWS))
            for band in self._bands[index][first:stop]:
                part = band.box.intersect(box) if band.ids.numel else None
                if part:
                    yield band, part

    def rows_of(self, band: StoredBand, context: Context) -> Array:
        """Returns the global numbers of a band's stored rows."""
        ids = np.empty(band.ids.sizes, self.ids.dtype)
        self.ids.read(band.ids, ids, context)
        if ids[-1] >= band.box.sizes[0] or (ids[1:] <= ids[:-1]).any():
            file = next(self.ids.extents(band.ids, context)).blob
            raise DamagedError(f"{file} is corrupt: the ids of {self.values.key!r} are out of order. Restore it.")
        return ids.astype(np.int64) + band.box.offsets[0]

    def stored_in(self, box: Box, context: Context) -> Iterator[tuple[Array, Box, Array]]:
        """Yields what is stored of a box: global rows, the box that has their columns, and their values.

        The values are valid until the next are asked for.
        """
        for band, part in self.bands_in(box):
            rows = self.rows_of(band, context)
            start, stop = np.searchsorted(rows, [part.rows.start, part.rows.stop]).tolist()
            columns = (slice(None), *part.within(band.box)[1:])
            height = max(1, context.block_bytes // (row_numel(band.box) * self.values.dtype.itemsize))
            for low in range(start, stop, height):
                high = min(low + height, stop)
                with context.buffers.borrow((high - low, *band.box.sizes[1:]), self.values.dtype) as values:
                    self.values.read(band.values(low, high), values.reshape(-1), context)
                    yield rows[low:high], part, values[columns]

    def extents(self, box: Box, context: Context) -> Iterator[Extent]:
        for band, part in self.bands_in(box):
            yield from self.ids.extents(band.ids, context)
            values = band.values(0, band.ids.numel)
            # Waiting for the ids costs less than fetching many values again for each part of their band.
            if part.rows != band.box.rows and values.numel * self.values.dtype.itemsize > context.block_bytes:
                start, stop = np.searchsorted(self.rows_of(band, context), [part.rows.start, part.rows.stop]).tolist()
                values = band.values(start, stop)
            if values.numel:
                yield from self.values.extents(values, context)


class Patched(LazyTensor):
    """A tensor of which a delta stores only some rows.

    Args:
        layer: those rows.
        shape: that of the whole tensor.
        in_parent: returns the parent's tensor. It is called on first use, so that a delta opens without its parent.
    """

    is_direct = True

    def __init__(self, layer: Layer, shape: tuple[int, ...], in_parent: Callable[[], LazyTensor]) -> None:
        super().__init__(layer.values.dtype, shape)
        self.layer = layer
        self.in_parent = in_parent

    @functools.cached_property
    def chain(self) -> tuple[LazyTensor, list[Layer]]:
        """The last ancestor's tensor that is stored whole, and the layers over it from the oldest to the newest."""
        layers = []
        tensor: LazyTensor = self
        while isinstance(tensor, Patched):
            layers.append(tensor.layer)
            tensor = tensor.in_parent()
        return tensor, layers[::-1]

    @property
    def shards(self) -> Sequence[Shard]:
        return self.layer.shards

    def read(self, box: Box, out: Array, context: Context) -> None:
        base, layers = self.chain
        base.read(box, out, context)
        for layer in layers:
            for rows, part, values in layer.stored_in(box, context):
                columns = (slice(None), *part.within(box)[1:])
                destination, source = rows_as_elements(out[columns], values)
                destination[rows - box.offsets[0]] = source

    def changed_in(self, box: Box, steps: int, context: Context) -> tuple[Array, Array]:
        """Returns the global rows of a box that any of the newest `steps` layers stores, and their values now.

        It reads older checkpoints only for a row of which these layers store just some columns.
        """
        layers = self.chain[1][-steps:]
        stored = [layer.rows_of(band, context) for layer in layers for band, _ in layer.bands_in(box)]
        changed = np.unique(np.concatenate([np.empty(0, np.int64), *stored]))
        changed = changed[(changed >= box.rows.start) & (changed < box.rows.stop)]
        out = np.empty((len(changed), *box.sizes[1:]), self.dtype)
        is_filled = np.zeros(out.shape, bool)
        for layer in layers:
            for rows, part, values in layer.stored_in(box, context):
                columns = (slice(None), *part.within(box)[1:])
                places = np.searchsorted(changed, rows)
                out[columns][places] = values
                is_filled[columns][places] = True
        partial = np.flatnonzero(any_in_row(~is_filled))
        if len(partial):
            whole_rows = np.empty((len(partial), *box.sizes[1:]), self.dtype)
            self.take(box, changed[partial] - box.offsets[0], whole_rows, context)
            out[partial] = whole_rows
        return changed, out

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        base, layers = self.chain
        yield from base.extents(box, context)
        for layer in layers:
            yield from layer.extents(box, context)

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        return self.chain[0].stored_under(box)

    def has_seam(self, column: int) -> bool:
        return self.chain[0].has_seam(column)

    @property
    def column_blocks(self) -> int:
        return self.chain[0].column_blocks
