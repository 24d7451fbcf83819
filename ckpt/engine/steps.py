"""A step reads one row band once, and scatters it to every shard in the band."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ckpt.core import columns
from ckpt.core.arrays import Array
from ckpt.core.boxes import Box
from ckpt.core.context import Context
from ckpt.core.tensors import LazyTensor, Origin

_PARTS_PER_BLOCK = 4  # beyond this many reads or writes, a block grows


@dataclass(slots=True, eq=False)
class Piece:
    """The part of one shard that lies in one step."""

    key: str
    tensor: LazyTensor
    box: Box
    rank: int = 0

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.tensor.dtype.itemsize


class Block(NamedTuple):
    """A box that is read in one go, and the part of each piece that comes from it."""

    tensor: LazyTensor
    box: Box
    parts: list[tuple[Piece, Box]]
    origin: Origin | None = None  # set if the pieces are not cut from the box, but made from it


class Step:
    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.nbytes = sum(piece.nbytes for piece in pieces)

    def _budget(self, context: Context, parts: int) -> int:
        return context.block_bytes * min(context.max_growth, -(-parts // _PARTS_PER_BLOCK))

    def blocks(self, context: Context) -> Iterator[Block]:
        """In an order that gives each piece its elements in row-major order."""
        tensor, around = self.pieces[0].tensor, Box.around([piece.box for piece in self.pieces])
        reads = tensor.column_blocks * math.prod(around.sizes[1:]) // max(1, math.prod(tensor.shape[1:]))
        for box in around.blocks(self._budget(context, max(reads, len(self.pieces))) // tensor.dtype.itemsize):
            if len(self.pieces) == 1:
                yield Block(tensor, box, [(self.pieces[0], box)])
            else:
                parts = [(p, part) for p in self.pieces if (part := p.box if box is around else p.box.intersect(box))]
                yield Block(tensor, box, parts)


class SharedStep(Step):
    """Its pieces are made from one band of their origin: gathered rows, or quantized rows with their scales."""

    def __init__(self, pieces: list[Piece], origin: Origin, rows: range) -> None:
        super().__init__(pieces)
        self._origin, self._rows = origin, rows

    def blocks(self, context: Context) -> Iterator[Block]:
        origin, height = self._origin, self._origin.height(self._budget(context, len(self.pieces)))
        for rows in (self._rows[low : low + height] for low in range(0, len(self._rows), height)):
            if parts := [(piece, part) for piece in self.pieces for part in origin.parts(piece.box, rows)]:
                yield Block(origin.source, origin.box(rows), parts, origin)


class Sink(Protocol):
    def window(self, piece: Piece, box: Box) -> Array | None:
        """Memory that the values can be read straight into."""

    def deliver(self, piece: Piece, box: Box, values: Array) -> None: ...


def stream(steps: Iterable[Step], context: Context, sink: Sink, advance: Callable[[int], None]) -> None:
    """Hands each piece its values, block by block."""
    blocks = (block for step in steps for block in step.blocks(context))
    for block in context.reader.ahead(blocks, lambda b: b.tensor.extents(b.box, context) if b.box.numel else ()):
        if block.origin:
            with block.origin.held(block.box.rows, context):
                for piece, part in block.parts:
                    _pass_on(Block(piece.tensor, part, [(piece, part)]), context, sink)
        else:
            _pass_on(block, context, sink)
        advance(sum(part.numel * piece.tensor.dtype.itemsize for piece, part in block.parts))


def _pass_on(block: Block, context: Context, sink: Sink) -> None:
    tensor, box, parts, _ = block
    if not box.numel:
        _scatter(np.empty(box.sizes, tensor.dtype), block, context, sink)
    elif len(parts) == 1 and parts[0][1] == box and (target := sink.window(*parts[0])) is not None:
        tensor.read(box, target, context)
    elif (data := tensor.view(box)) is not None:
        _scatter(data, block, context, sink)
    else:
        with context.buffers.borrow(box.sizes, tensor.dtype) as data:
            tensor.read(box, data, context)
            _scatter(data, block, context, sink)


def _scatter(data: Array, block: Block, context: Context, sink: Sink) -> None:
    if columns.are_many_columns([part for _, part in block.parts], block.box, data):
        with columns.blocks_of(data, len(block.parts), context) as blocks:
            columns.split(data, blocks)
            for (piece, part), values in zip(block.parts, blocks):
                sink.deliver(piece, part, values)
        return
    for piece, part in block.parts:
        sink.deliver(piece, part, data if part is block.box else data[part.within(block.box)])
