"""A tensor that is stored as chunks, each a strided array somewhere in a file. Every format's reader makes these."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckpt.core import columns
from ckpt.core.arrays import BYTE, Array, DType, copy_into, raw_bytes
from ckpt.core.blobs import Extent, Payload
from ckpt.core.boxes import Box, Shape, Shard, row_major, tiles_exactly
from ckpt.core.context import Context
from ckpt.core.errors import DamagedError
from ckpt.core.reader import Reader
from ckpt.core.tensors import LazyTensor
from ckpt.core.text import KiB, format_shape

_SMALL_CHUNK = 512 * KiB  # fetched whole, with its headers and its neighbours
_FRAMING = 4 * KiB
_WORTH_SKIPPING = 32 * KiB  # a smaller gap is cheaper to read than to seek over


class Elements(NamedTuple):
    """Where a chunk's elements lie in their payload. Offset and strides count elements."""

    payload: Payload
    strides: Shape
    offset: int = 0
    conjugated: bool = False
    negated: bool = False


class Chunk:
    """`extent` is the part of a file that it takes, headers included."""

    __slots__ = ("_elements", "box", "extent", "rank")

    def __init__(self, box: Box, rank: int, extent: Extent, elements: Elements | None = None) -> None:
        self.box, self.rank, self.extent, self._elements = box, rank, extent, elements

    @staticmethod
    def plain(box: Box, rank: int, payload: Payload) -> Chunk:
        extent = Extent(payload.blob, payload.start, payload.start + payload.size)
        return Chunk(box, rank, extent, Elements(payload, row_major(box.sizes)))

    def elements(self, tensor: StoredTensor, reader: Reader) -> Elements:
        """Parses the chunk's own headers on first use, so that opening a checkpoint reads metadata only."""
        if self._elements is None:
            self._elements = self._parse(tensor, reader)
        return self._elements

    def framing(self) -> list[Extent]:
        """Where its headers are likely to be, if they are still to be read."""
        blob, start, stop = self.extent
        ends = [Extent(blob, start, min(start + _FRAMING, stop)), Extent(blob, max(stop - _FRAMING, start), stop)]
        return ends * (self._elements is None)

    def _parse(self, tensor: StoredTensor, reader: Reader) -> Elements:
        raise NotImplementedError


class StoredTensor(LazyTensor):
    """Of chunks with the same box the first is read, and the others are kept as `replicas`."""

    def __init__(self, key: str, dtype: DType, shape: Shape, chunks: Iterable[Chunk], banded: bool = False) -> None:
        super().__init__(dtype, shape)
        self.key, self._banded = key, banded
        self.replicas: list[tuple[Chunk, Chunk]] = []
        self._empty: list[Chunk] = []
        unique: dict[Box, Chunk] = {}
        for chunk in chunks:
            if 0 in chunk.box.sizes:
                self._empty.append(chunk)
            elif unique.setdefault(chunk.box, chunk) is not chunk:
                self.replicas.append((unique[chunk.box], chunk))
        self.chunks = [unique[box] for box in sorted(unique)]

    @staticmethod
    def of_payloads(key: str, payloads: Sequence[Payload]) -> StoredTensor:
        """Consecutive byte ranges as one uint8 tensor, which the engine can copy like any other."""
        starts = [0, *itertools.accumulate(payload.size for payload in payloads)]
        chunks = (Chunk.plain(Box((start,), (p.size,)), 0, p) for start, p in zip(starts, payloads))
        return StoredTensor(key, BYTE, (starts[-1],), chunks)

    def payload(self, chunk: Chunk, reader: Reader) -> Payload:
        return chunk.elements(self, reader).payload

    def all_chunks(self) -> list[Chunk]:
        return [*self.chunks, *self._empty, *(replica for _, replica in self.replicas)]

    @functools.cached_property
    def shards(self) -> Sequence[Shard]:
        shards = [Shard(chunk.box, chunk.rank) for chunk in (*self.chunks, *self._empty)]
        return (_joined_bands(shards) if self._banded and self.shape else shards) or super().shards

    def check_coverage(self) -> None:
        self._reach  # noqa: B018

    @functools.cached_property
    def _reach(self) -> tuple[list[int], list[int]]:
        """Each chunk's first row, and the last row reached so far: two sorted lists to bisect."""
        boxes = [chunk.box for chunk in self.chunks]
        if not tiles_exactly(boxes, self.shape):
            files = sorted({str(chunk.extent.blob) for chunk in self.chunks})[:3]
            raise DamagedError(
                f"The chunks of {self.key!r} (in {', '.join(files) or 'no file'}) leave a hole or overlap: they hold "
                f"{sum(box.numel for box in boxes):,} elements for a shape of {format_shape(self.shape)}. "
                "A rank's part is probably missing; use another checkpoint."
            )
        rows = [box.rows for box in boxes]
        return [r.start for r in rows], list(itertools.accumulate((r.stop for r in rows), max))

    def _under(self, box: Box) -> Iterator[tuple[Chunk, Box]]:
        (starts, reach), rows = self._reach, box.rows
        for chunk in self.chunks[bisect.bisect_right(reach, rows.start) : bisect.bisect_left(starts, rows.stop)]:
            if part := chunk.box.intersect(box):
                yield chunk, part

    @functools.cached_property
    def _column_ranges(self) -> set[tuple[int, int]]:
        return {(chunk.box.offsets[1], chunk.box.offsets[1] + chunk.box.sizes[1]) for chunk in self.chunks}

    def has_seam(self, column: int) -> bool:
        return not any(start < column < stop for start, stop in self._column_ranges)

    @property
    def column_blocks(self) -> int:
        return len(self._column_ranges) if len(self.shape) > 1 else 1

    def read(self, box: Box, out: Array, context: Context) -> None:
        under = list(self._under(box))
        if columns.are_many_columns([part for _, part in under], box, out):
            with columns.blocks_of(out, len(under), context) as blocks:
                for (chunk, part), block in zip(under, blocks):
                    self.read_chunk(chunk, part, block, context)
                columns.join(out, blocks)
            return
        for chunk, part in under:
            self.read_chunk(chunk, part, out if part == box else out[part.within(box)], context)

    def read_chunk(self, chunk: Chunk, part: Box, out: Array, context: Context) -> None:
        elements = chunk.elements(self, context.reader)
        size = self.dtype.itemsize
        for span, start, stop, first in self._spans(chunk, elements, part, context.block_bytes):
            target = out if span is part else out[span.within(part)]
            strides = tuple([stride * size for stride in elements.strides])
            if stop - start == target.nbytes and target.flags.c_contiguous and target.strides == strides:
                context.reader.read_payload(elements.payload, start, raw_bytes(target))
                continue
            with context.buffers.borrow((stop - start,)) as data:
                context.reader.read_payload(elements.payload, start, data)
                copy_into(target, np.ndarray(span.sizes, self.dtype, data, first - start, strides))
        if elements.conjugated:
            np.conjugate(out, out=out)
        if elements.negated:
            np.negative(out, out=out)

    def extents(self, box: Box, context: Context) -> Iterator[Extent]:
        for chunk, part in self._under(box):
            if chunk.extent.stop - chunk.extent.start <= _SMALL_CHUNK:
                yield chunk.extent
                continue
            (blob, first, last), size = chunk.extent, chunk.box.numel * self.dtype.itemsize
            if (framing := chunk.framing()) and 0 <= (slack := last - first - size) <= _FRAMING:
                yield from framing  # and a guess, since reading them now would wait for the store
                elements = Elements(Payload(blob, first, size, None, self.key), row_major(chunk.box.sizes))
            else:
                elements, slack = chunk.elements(self, context.reader), 0
            blob, base = elements.payload.blob, elements.payload.start
            for _, start, stop, _ in self._spans(chunk, elements, part, context.block_bytes):
                yield Extent(blob, base + start, base + stop + slack)

    def _spans(self, chunk: Chunk, at: Elements, part: Box, limit: int) -> Iterator[tuple[Box, int, int, int]]:
        """Cuts a part into runs of bytes: (box, start, stop, position of the box's first element)."""
        size, strides = self.dtype.itemsize, at.strides
        first = last = at.offset
        outer = outer_stride = 0
        for dim, (offset, count, base, stride) in enumerate(zip(*part, chunk.box.offsets, strides)):
            first += (offset - base) * stride
            last += (offset - base + count - 1) * stride
            if count > 1 and stride > outer_stride:
                outer, outer_stride = dim, stride
        start, stop = first * size, (last + 1) * size
        if stop - start <= part.numel * size:
            yield part, start, stop, start
            return
        low, count, step = part.offsets[outer], part.sizes[outer], outer_stride * size
        gap = step - part.numel * size // count
        per_read = 1 if gap > _WORTH_SKIPPING else max(1, limit // step)
        if count > per_read:
            for row in range(low, low + count, per_read):
                yield from self._spans(chunk, at, part.along(outer, row, min(row + per_read, low + count)), limit)
            return
        # Whole rows, so that one block's bytes join up with the next one's for the checksum.
        row_start = start - (start - at.offset * size) % step
        yield part, row_start, max(stop, min(row_start + count * step, at.payload.size)), start


def _joined_bands(chunks: list[Shard]) -> list[Shard]:
    """We store a large shard as several row bands. This gives the shards back."""
    shards: list[Shard] = []
    for box, rank in sorted(chunks, key=lambda shard: (shard.box.offsets[1:], shard.box.offsets[0])):
        last = shards[-1].box if shards and shards[-1].rank == rank and box.numel else None
        if last and last.along(0, last.rows.stop, box.rows.stop) == box:
            shards[-1] = Shard(last.along(0, last.rows.start, box.rows.stop), rank)
        else:
            shards.append(Shard(box, rank))
    return shards
