"""A tensor that is stored as chunks, each a strided array somewhere in a file. Every format's reader makes these."""

from __future__ import annotations

import bisect
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ckpt.core.arrays import BYTE, Array, DType, copy_into, raw_bytes
from ckpt.core.box_index import BoxIndex
from ckpt.core.boxes import Box, Shape, Shard, boundaries, row_major, tiles_exactly
from ckpt.core.errors import DamagedError
from ckpt.core.reading.blobs import Extent, Payload
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.reading.strided import Elements as Elements
from ckpt.core.reading.strided import Span, permuted_dims, spans
from ckpt.core.tensors import columns
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import KiB, format_shape

_SMALL_CHUNK = 512 * KiB  # fetched whole, with its headers and its neighbours
_FRAMING = 4 * KiB  # what the headers at either end of a chunk usually fit in
_BOX = operator.attrgetter("box")


class Chunk:
    """One stored part of a tensor. A subclass that is not given its `elements` finds them in `_parse`.

    Attributes:
        box: the part of the tensor that it holds.
        rank: the global rank that saved it.
        extent: the part of a file that it takes, headers included.
    """

    __slots__ = ("_elements", "box", "extent", "rank")

    def __init__(self, box: Box, rank: int, extent: Extent, elements: Elements | None = None) -> None:
        self.box = box
        self.rank = rank
        self.extent = extent
        self._elements = elements

    @staticmethod
    def plain(box: Box, rank: int, payload: Payload) -> Chunk:
        """Returns a chunk whose payload is just its elements, in row-major order."""
        extent = Extent(payload.blob, payload.start, payload.start + payload.size)
        return Chunk(box, rank, extent, Elements(payload, row_major(box.sizes)))

    @property
    def is_small(self) -> bool:
        return self.extent.stop - self.extent.start <= _SMALL_CHUNK

    def elements(self, tensor: StoredTensor, reader: Reader) -> Elements:
        """Parses the chunk's own headers on first use, so that opening a checkpoint reads metadata only."""
        if self._elements is None:
            self._elements = self._parse(tensor, reader)
        return self._elements

    def checked_bytes(self, tensor: StoredTensor, reader: Reader) -> memoryview | None:
        """Returns all its elements in row-major order, if it has a quick way to read and check them in one go."""
        return None

    def framing(self) -> list[Extent]:
        """Returns where its headers are likely to be, if they are still to be read."""
        if self._elements is not None:
            return []
        blob, start, stop = self.extent
        return [Extent(blob, start, min(start + _FRAMING, stop)), Extent(blob, max(stop - _FRAMING, start), stop)]

    def _parse(self, tensor: StoredTensor, reader: Reader) -> Elements:
        raise NotImplementedError


class StoredTensor(LazyTensor):
    """A tensor that is read from its chunks.

    Args:
        key: its name in the checkpoint.
        dtype: the type of its elements.
        shape: its global shape.
        chunks: all that is stored of it, in any order.
        banded: whether we wrote it, so that consecutive chunks of one rank are row bands of one shard.

    Attributes:
        chunks: the chunks that are read, sorted by their boxes.
        replicas: pairs of a chunk that is read and a later one with the same box, which is not.
    """

    is_direct = True

    def __init__(self, key: str, dtype: DType, shape: Shape, chunks: Iterable[Chunk], banded: bool = False) -> None:
        super().__init__(dtype, shape)
        self.key = key
        self.replicas: list[tuple[Chunk, Chunk]] = []
        self._banded = banded
        self._empty: list[Chunk] = []
        by_box: dict[Box, Chunk] = {}
        for chunk in chunks:
            if 0 in chunk.box.sizes:
                self._empty.append(chunk)
                continue
            first = by_box.setdefault(chunk.box, chunk)
            if first is not chunk:
                self.replicas.append((first, chunk))
        self.chunks = [by_box[box] for box in sorted(by_box)]

    @staticmethod
    def of_payloads(key: str, payloads: Sequence[Payload]) -> StoredTensor:
        """Returns consecutive byte ranges as one uint8 tensor, which the engine can copy like any other."""
        starts = boundaries([payload.size for payload in payloads])
        chunks = [Chunk.plain(Box((start,), (payload.size,)), 0, payload) for start, payload in zip(starts, payloads)]
        return StoredTensor(key, BYTE, (starts[-1],), chunks)

    def payload(self, chunk: Chunk, reader: Reader) -> Payload:
        return chunk.elements(self, reader).payload

    def all_chunks(self) -> list[Chunk]:
        """Returns its chunks together with the empty ones and the replicas."""
        return [*self.chunks, *self._empty, *(replica for _, replica in self.replicas)]

    @functools.cached_property
    def shards(self) -> Sequence[Shard]:
        shards = [Shard(chunk.box, chunk.rank) for chunk in (*self.chunks, *self._empty)]
        if not shards:
            return super().shards
        if self._banded and self.shape:
            return _joined_bands(shards)
        return shards

    def check_coverage(self) -> None:
        """Raises DamagedError unless the chunks hold each element exactly once."""
        self._index  # noqa: B018

    @functools.cached_property
    def _index(self) -> BoxIndex:
        boxes = [chunk.box for chunk in self.chunks]
        if not tiles_exactly(boxes, self.shape):
            files = sorted({str(chunk.extent.blob) for chunk in self.chunks})[:3]
            raise DamagedError(
                f"The chunks of {self.key!r} (in {', '.join(files) or 'no file'}) leave a hole or overlap: they hold "
                f"{sum(box.numel for box in boxes):,} elements for a shape of {format_shape(self.shape)}. "
                "A rank's part is probably missing; use another checkpoint."
            )
        return BoxIndex(boxes)

    def overlapping(self, box: Box) -> Iterator[tuple[Chunk, Box]]:
        """Yields each chunk that holds a part of the box, with that part."""
        for index in self._index.near(box):
            chunk = self.chunks[index]
            part = chunk.box.intersect(box)
            if part:
                yield chunk, part

    def stored_as(self, box: Box) -> Chunk | None:
        return next((chunk for chunk, _ in self.overlapping(box) if chunk.box == box), None)

    def chunks_under(self, boxes: Iterable[Box]) -> list[Chunk]:
        """Returns the chunks that hold a part of any of the boxes."""
        self.check_coverage()
        chunks = []
        for box in boxes:
            chunk = self._chunk_at(box)
            chunks += [chunk] if chunk else [other for other, _ in self.overlapping(box)]
        return list(dict.fromkeys(chunks))

    def _chunk_at(self, box: Box) -> Chunk | None:
        """Finds the chunk with just this box. A job that keeps its plan asks for no others, so it needs no index."""
        place = bisect.bisect_left(self.chunks, box, key=_BOX)
        return self.chunks[place] if place < len(self.chunks) and self.chunks[place].box == box else None

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        return [(self, box)]

    def has_seam(self, column: int) -> bool:
        return not self._index.columns.near(column, column)

    @property
    def column_blocks(self) -> int:
        return self._column_blocks

    @functools.cached_property
    def _column_blocks(self) -> int:
        if len(self.shape) < 2:
            return 1
        return len({(chunk.box.offsets[1], chunk.box.sizes[1]) for chunk in self.chunks})

    def permuted_dims(self, box: Box, context: Context) -> list[int] | None:
        for chunk, _ in self.overlapping(box):
            if not chunk.is_small:  # the header of a small one is not worth waiting for
                return permuted_dims(chunk.box.sizes, chunk.elements(self, context.reader).strides)
        return None

    def read(self, box: Box, out: Array, context: Context) -> None:
        overlapping = list(self.overlapping(box))
        if columns.are_many_columns([part for _, part in overlapping], box, out):
            with columns.blocks_of(out, len(overlapping), context) as blocks:
                for (chunk, part), block in zip(overlapping, blocks):
                    self.read_chunk(chunk, part, block, context)
                columns.join(out, blocks)
            return
        for chunk, part in overlapping:
            target = out if part == box else out[part.within(box)]
            self.read_chunk(chunk, part, target, context)

    def read_chunk(self, chunk: Chunk, part: Box, out: Array, context: Context) -> None:
        """Fills `out` with a part of one chunk, which may be a replica."""
        data = chunk.checked_bytes(self, context.reader) if part == chunk.box else None
        if data is not None:
            out[...] = np.ndarray(part.sizes, self.dtype, data)
            return
        elements = chunk.elements(self, context.reader)
        strides = self._byte_strides(elements)
        for span in spans(chunk.box, elements, self.dtype.itemsize, part, context.block_bytes):
            target = out if span.box is part else out[span.box.within(part)]
            has_no_gaps = span.repeated_dim is None and span.stop - span.start == target.nbytes
            if has_no_gaps and target.flags.c_contiguous and target.strides == strides:
                context.reader.read_payload(elements.payload, span.start, raw_bytes(target))
                _resolve(target, elements)
                continue
            with self._values_of(elements, span, context) as values:
                copy_into(target, values)

    def as_stored(self, box: Box, context: Context) -> Iterator[tuple[Box, Array]]:
        for chunk, part in self.overlapping(box):
            elements = chunk.elements(self, context.reader)
            for span in spans(chunk.box, elements, self.dtype.itemsize, part, context.move_bytes):
                with self._values_of(elements, span, context) as values:
                    yield span.box, values

    def _byte_strides(self, elements: Elements) -> Shape:
        return tuple([stride * self.dtype.itemsize for stride in elements.strides])

    @contextmanager
    def _values_of(self, elements: Elements, span: Span, context: Context) -> Iterator[Array]:
        """Reads a span into a buffer, and lends its values."""
        box, start, stop, first, dim = span
        strides = self._byte_strides(elements)
        slice_count = 1 if dim is None else box.sizes[dim]
        with context.buffers.borrow((slice_count, stop - start)) as data:
            if dim is None:
                context.reader.read_payload(elements.payload, start, data[0])
            else:
                context.reader.read_payload_slices(elements.payload, start, strides[dim], data)
                strides = (*strides[:dim], stop - start, *strides[dim + 1 :])
            _resolve(np.ndarray(data.size // self.dtype.itemsize, self.dtype, data), elements)
            yield np.ndarray(box.sizes, self.dtype, data, first - start, strides)

    def extents(self, box: Box, context: Context) -> Iterator[Extent]:
        for chunk, part in self.overlapping(box):
            if chunk.is_small:
                yield chunk.extent
            else:
                yield from self._extents_in(chunk, part, context)

    def _extents_in(self, chunk: Chunk, part: Box, context: Context) -> Iterator[Extent]:
        itemsize = self.dtype.itemsize
        nbytes = chunk.box.numel * itemsize
        header_bytes = chunk.extent.stop - chunk.extent.start - nbytes
        framing = chunk.framing()
        if framing and 0 <= header_bytes <= _FRAMING:
            # Reading the headers now would wait for the store. Guess instead, and allow for them in each extent.
            yield from framing
            payload = Payload(chunk.extent.blob, chunk.extent.start, nbytes, None, self.key)
            elements = Elements(payload, row_major(chunk.box.sizes))
            margin = header_bytes
        else:
            elements = chunk.elements(self, context.reader)
            payload = elements.payload
            margin = 0
        for box, start, stop, _, dim in spans(chunk.box, elements, itemsize, part, context.block_bytes):
            count = 1 if dim is None else box.sizes[dim]
            step = 0 if dim is None else elements.strides[dim] * itemsize
            for index in range(count):
                base = payload.start + index * step
                yield Extent(payload.blob, base + start, base + stop + margin)


def _resolve(values: Array, elements: Elements) -> None:
    """Applies what torch keeps as a flag beside the stored values."""
    if elements.conjugated:
        np.conjugate(values, out=values)
    if elements.negated:
        np.negative(values, out=values)


def _joined_bands(bands: list[Shard]) -> list[Shard]:
    """We store a large shard as several row bands. This gives the shards back."""
    shards: list[Shard] = []
    for box, rank in sorted(bands, key=lambda band: (band.box.offsets[1:], band.box.offsets[0])):
        if shards and shards[-1].rank == rank and box.numel:
            previous = shards[-1].box
            if previous.along(0, previous.rows.stop, box.rows.stop) == box:
                shards[-1] = Shard(previous.along(0, previous.rows.start, box.rows.stop), rank)
                continue
        shards.append(Shard(box, rank))
    return shards
