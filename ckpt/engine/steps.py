"""A step reads one row band once, and scatters it to every shard in the band.

A step has a piece for each of those shards. It is read in blocks, each of which fits a worker's buffers.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.box_index import BoxIndex
from ckpt.core.boxes import Box, ceil_div
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.tensors import columns
from ckpt.core.tensors.lazy import LazyTensor, Origin

_PARTS_PER_BLOCK = 4  # beyond this many reads or writes, a block grows


@dataclass(slots=True, eq=False)
class StepPiece:
    """The part of one shard that lies in one step."""

    key: str
    tensor: LazyTensor
    box: Box
    rank: int = 0

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.tensor.dtype.itemsize


class Block(NamedTuple):
    """A box that is read in one go.

    Attributes:
        tensor: what is read.
        box: the part of it that is read.
        parts: the part of each piece that comes from the box.
        origin: set if the pieces are not cut from the box, but made from it.
        is_tile: whether the step's blocks come in the source's order, and not in row-major order.
    """

    tensor: LazyTensor
    box: Box
    parts: list[tuple[StepPiece, Box]]
    origin: Origin | None = None
    is_tile: bool = False


class Step:
    """Pieces of one tensor that are read together."""

    def __init__(self, pieces: list[StepPiece]) -> None:
        self.pieces = pieces
        self.nbytes = sum(piece.nbytes for piece in pieces)

    def blocks(self, context: Context, sink: Sink, allow_tiles: bool = False) -> Iterator[Block]:
        """Yields blocks that give each piece its elements in row-major order, or tiles if those are allowed."""
        tensor = self.pieces[0].tensor
        itemsize = tensor.dtype.itemsize
        boxes = [piece.box for piece in self.pieces]
        band = Box.around(boxes)
        max_numel = context.block_bytes // itemsize
        numel = band.numel
        if numel > max_numel:
            max_numel = self._block_bytes(band, context, sink) // itemsize
        if numel <= max_numel:
            yield Block(tensor, band, list(zip(self.pieces, boxes)))
            return

        dims = tensor.tiling_dims(band, max_numel, context)
        is_tile = allow_tiles and dims is not None
        if dims is None:
            cuts = band.blocks(max_numel)
        elif allow_tiles:
            cuts = band.tiles(max_numel, dims, math.isqrt(max_numel))
        else:
            # Each block of rows is another pass over the stored tensor, so there should be as few as memory allows.
            cuts = band.blocks(max(max_numel, context.max_block_bytes // itemsize))
        index = BoxIndex(boxes)
        for box in cuts:
            yield Block(tensor, box, self._parts_in(box, index), None, is_tile)

    def _block_bytes(self, band: Box, context: Context, sink: Sink) -> int:
        """A block that the CPU computes on or takes apart should stay in its cache. Any other should be large."""
        tensor = self.pieces[0].tensor
        reads = tensor.column_blocks * math.prod(band.sizes[1:]) // math.prod(tensor.shape[1:])
        parts = max(reads, len(self.pieces))
        cached_bytes = _cached_bytes(context, parts)
        if not tensor.is_direct:
            return cached_bytes
        if sink.takes_any_layout(self.pieces[0]):
            return context.move_bytes
        if parts > 1 or tensor.tiling_dims(band, cached_bytes // tensor.dtype.itemsize, context):
            return cached_bytes
        return context.move_bytes

    def _parts_in(self, box: Box, index: BoxIndex) -> list[tuple[StepPiece, Box]]:
        if len(self.pieces) == 1:
            return [(self.pieces[0], box)]
        parts = []
        for number in index.near(box):
            piece = self.pieces[number]
            part = piece.box.intersect(box)
            if part:
                parts.append((piece, part))
        return parts


class SharedStep(Step):
    """Pieces that are made from one band of their origin: gathered rows, or quantized rows with their scales."""

    def __init__(self, pieces: list[StepPiece], origin: Origin, rows: range) -> None:
        super().__init__(pieces)
        self._origin = origin
        self.rows = rows

    def blocks(self, context: Context, sink: Sink, allow_tiles: bool = False) -> Iterator[Block]:
        origin = self._origin
        height = origin.height(_cached_bytes(context, len(self.pieces)))
        for low in range(0, len(self.rows), height):
            rows = self.rows[low : low + height]
            parts = [(piece, part) for piece in self.pieces for part in origin.parts(piece.box, rows)]
            if parts:
                yield Block(origin.source, origin.box(rows), parts, origin)


def _cached_bytes(context: Context, parts: int) -> int:
    """Returns the size of a block that stays in the cache, and is read or written in so many parts."""
    return context.block_bytes * min(context.max_growth, ceil_div(parts, _PARTS_PER_BLOCK))


class Sink(ABC):
    """Where the values of pieces go."""

    def window(self, piece: StepPiece, box: Box) -> Array | None:
        """Returns memory that this part of a piece can be read straight into, if there is any."""
        return None

    def takes_any_layout(self, piece: StepPiece) -> bool:
        """Whether it wants this piece's values as they are stored, because it rearranges them faster than the CPU."""
        return False

    @abstractmethod
    def deliver(self, piece: StepPiece, box: Box, values: Array) -> None:
        """Takes the values of a part of a piece. They are valid only during the call."""


def stream(
    steps: Iterable[Step],
    context: Context,
    sink: Sink,
    advance: Callable[[int], None],
    tile_sink: Sink | None = None,
) -> None:
    """Hands each piece its values, block by block.

    Args:
        steps: what to read.
        context: this worker's reader and buffers.
        sink: gets the parts of each piece in row-major order.
        advance: is told how many bytes each block has delivered.
        tile_sink: takes the parts of a piece in any order. If it is given, it gets the pieces of tensors that are
            stored transposed, which are much cheaper to read in tiles than in rows.
    """

    def extents(block: Block) -> Iterable[Extent]:
        return block.tensor.extents(block.box, context) if block.box.numel else ()

    blocks = (block for step in steps for block in step.blocks(context, sink, tile_sink is not None))
    for block in context.reader.ahead(blocks, extents):
        if block.origin:
            with block.origin.held(block.box.rows, context):
                for piece, part in block.parts:
                    _read_and_deliver(Block(piece.tensor, part, [(piece, part)]), context, sink)
        elif block.is_tile and tile_sink is not None:
            _read_and_deliver(block, context, tile_sink)
        else:
            _read_and_deliver(block, context, sink)
        advance(sum(part.numel * piece.tensor.dtype.itemsize for piece, part in block.parts))


def _read_and_deliver(block: Block, context: Context, sink: Sink) -> None:
    tensor, box, parts, _, _ = block
    if not box.numel:
        _scatter(np.empty(box.sizes, tensor.dtype), block, context, sink)
        return
    if len(parts) == 1 and parts[0][1] == box:
        window = sink.window(*parts[0])
        if window is not None:
            tensor.read(box, window, context)
            return
    if parts and sink.takes_any_layout(parts[0][0]):
        _deliver_as_stored(block, context, sink)
        return
    view = tensor.view(box)
    if view is not None:
        _scatter(view, block, context, sink)
        return
    with context.buffers.borrow(box.sizes, tensor.dtype) as data:
        tensor.read(box, data, context)
        _scatter(data, block, context, sink)


def _deliver_as_stored(block: Block, context: Context, sink: Sink) -> None:
    for box, values in block.tensor.as_stored(block.box, context):
        for piece, part in block.parts:
            common = part.intersect(box)
            if common:
                sink.deliver(piece, common, values[common.within(box)])


def _scatter(data: Array, block: Block, context: Context, sink: Sink) -> None:
    if columns.are_many_columns([part for _, part in block.parts], block.box, data):
        with columns.blocks_of(data, len(block.parts), context) as blocks:
            columns.split(data, blocks)
            for (piece, part), values in zip(block.parts, blocks):
                sink.deliver(piece, part, values)
        return
    for piece, part in block.parts:
        values = data if part is block.box else data[part.within(block.box)]
        sink.deliver(piece, part, values)
