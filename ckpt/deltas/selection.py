"""The flat tensors that a delta stores: of each key its changed rows, and of each family their ids."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from ckpt.core.arrays import Array, DType, copy_into
from ckpt.core.boxes import Box, Shard, ceil_div
from ckpt.core.errors import UsageError
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.deltas.changes import GroupChanges
from ckpt.deltas.families import Group
from ckpt.deltas.records import ID, IDS, FamilyRecord, ids_key, row_numel

C = TypeVar("C", bound=Catalog)


class FlatPlacement(NamedTuple):
    """Where a group goes in the flat tensors of its family.

    Attributes:
        boxes: its part of each, by key. The ids come last.
        numels: the length of each, by key.
        rank: the rank that it is recorded for.
    """

    boxes: dict[str, Box]
    numels: dict[str, int]
    rank: int


def placements(record: FamilyRecord) -> Iterator[FlatPlacement]:
    """Yields the placement of each shard of a family."""
    numels = {key: record.stored_numel(key) for key in record.shapes}
    numels[record.ids_key] = record.row_count
    starts = dict.fromkeys(numels, 0)
    for shard in record.shards:
        boxes = {}
        for key, width in zip(numels, [*map(row_numel, shard.boxes), 1]):
            boxes[key] = Box((starts[key],), (sum(shard.counts) * width,))
            starts[key] += boxes[key].numel
        yield FlatPlacement(boxes, numels, shard.rank)


class _FlatSegment:
    """The part of a flat tensor that comes from one shard."""

    def __init__(self, box: Box, rank: int, values: Array | None = None) -> None:
        self.box = box
        self.rank = rank
        self.values = values

    def read(self, start: int, out: Array, context: Context) -> None:
        """Fills `out` from this position of the segment on."""
        assert self.values is not None
        copy_into(out, self.values[start : start + len(out)])


class _Gathered(_FlatSegment):
    """The changed rows of a shard, which are fetched from it when they are asked for."""

    def __init__(self, box: Box, rank: int, source: LazyTensor, shard: Box, changes: GroupChanges) -> None:
        super().__init__(box, rank)
        self._source = source
        self._shard = shard
        self._changes = changes

    def read(self, start: int, out: Array, context: Context) -> None:
        if self.values is not None:
            super().read(start, out, context)
            return
        width = row_numel(self._shard)
        stop = start + len(out)
        rows = self._changes.rows(start // width, ceil_div(stop, width))
        shape = (len(rows), *self._shard.sizes[1:])
        if len(rows) * width == len(out):
            self._source.take(self._shard, rows, out.reshape(shape), context)
            return
        with context.buffers.borrow(shape, out.dtype) as values:  # the engine has cut through a row
            self._source.take(self._shard, rows, values, context)
            copy_into(out, values.reshape(-1)[start % width :][: len(out)])


class FlatTensor(LazyTensor):
    """One of the flat tensors, as far as this process has its segments."""

    def __init__(self, dtype: DType, numel: int) -> None:
        super().__init__(dtype, (numel,))
        self._segments: list[_FlatSegment] = []

    def add(self, segment: _FlatSegment) -> None:
        """Adds a segment that lies behind all the others."""
        if segment.box.numel:
            self._segments.append(segment)

    @property
    def shards(self) -> Sequence[Shard]:
        return [Shard(segment.box, segment.rank) for segment in self._segments]

    def _overlapping(self, box: Box) -> Iterator[tuple[_FlatSegment, Box]]:
        first = bisect.bisect_right(self._segments, box.offsets, key=lambda segment: segment.box.stops)
        for segment in self._segments[first:]:
            part = segment.box.intersect(box)
            if part is None:
                return
            yield segment, part

    def view(self, box: Box) -> Array | None:
        for segment, part in self._overlapping(box):
            if part == box and segment.values is not None:
                return segment.values[part.within(segment.box)]
        return None

    def read(self, box: Box, out: Array, context: Context) -> None:
        for segment, part in self._overlapping(box):
            segment.read(part.offsets[0] - segment.box.offsets[0], out[part.within(box)], context)

    def stage(self, context: Context) -> None:
        """Copies the rows into host memory, so that their source may change."""
        for segment in self._segments:
            if segment.values is None:
                values = np.empty(segment.box.sizes, self.dtype)
                step = context.move_bytes // self.dtype.itemsize
                for start in range(0, len(values), step):
                    segment.read(start, values[start : start + step], context)
                segment.values = values


def flat_tensors(
    tensors: Mapping[str, LazyTensor], changes: Mapping[Group, GroupChanges], placed: Mapping[Group, FlatPlacement]
) -> dict[str, FlatTensor]:
    """Returns what is stored in place of these groups' keys, and their ids. The groups come in their records' order."""
    flat: dict[str, FlatTensor] = {}
    for group, (boxes, numels, rank) in placed.items():
        for key, shard, _ in group:
            tensor = flat.setdefault(key, FlatTensor(tensors[key].dtype, numels[key]))
            tensor.add(_Gathered(boxes[key], rank, tensors[key], shard, changes[group]))
        key = ids_key(group[0].key)
        ids = flat.setdefault(key, FlatTensor(ID, numels[key]))
        ids.add(_FlatSegment(boxes[key], rank, changes[group].ids))
    return flat


def as_stored(catalog: C, flat: Mapping[str, LazyTensor]) -> C:
    """Returns the catalog with flat tensors in place of their keys' own, and with the ids."""
    if not flat:
        return catalog
    if any(key.startswith(f"{IDS}.") for key in catalog.entries):
        raise UsageError(f"In a delta, the top-level name {IDS!r} is reserved. Rename it.")
    paths = {key: (key,) for key in flat if key not in catalog.paths}
    return replace(catalog, entries={**catalog.entries, **flat}, paths={**catalog.paths, **paths})
