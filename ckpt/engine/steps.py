"""A step reads one row band once, and scatters it to every shard in the band."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, Shard
from ckpt.core.reader import Reader
from ckpt.core.tensors import LazyTensor
from ckpt.core.text import KiB
from ckpt.engine.resources import BAND_BYTES

_SMALL_STEP = 256 * KiB
_PIECES_PER_BLOCK = 16  # beyond this many, blocks grow so that each write stays worth a system call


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
    tensor: LazyTensor
    box: Box
    pieces: list[Piece]


class Step:
    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.nbytes = sum(piece.nbytes for piece in pieces)

    def blocks(self, block_bytes: int) -> Iterator[Block]:
        """In an order that gives each piece its elements in row-major order."""
        tensor = self.pieces[0].tensor
        budget = block_bytes * min(3, -(-len(self.pieces) // _PIECES_PER_BLOCK))
        for box in Box.around([piece.box for piece in self.pieces]).blocks(budget // tensor.dtype.itemsize):
            yield Block(tensor, box, self.pieces)


def cut_steps(key: str, tensor: LazyTensor, shards: Sequence[Shard], max_bytes: int) -> Iterator[Step]:
    """The shards need not cover the tensor."""
    filled = [shard for shard in shards if 0 not in shard.box.sizes]
    for group in _column_groups(tensor, filled):
        small: list[Piece] = []
        size = 0
        for band in _bands(group, tensor.dtype.itemsize, max_bytes):
            pieces = [Piece(key, tensor, box, rank) for box, rank in band]
            nbytes = sum(piece.nbytes for piece in pieces)
            if small and (size + nbytes > _SMALL_STEP or not _follows(small[-1], pieces[0])):
                yield Step(small)
                small, size = [], 0
            small += pieces
            size += nbytes
        yield Step(small)
    if len(filled) < len(shards):
        # DCP finds a chunk by its offsets, so empty shards at one place can be stored only once.
        taken = {shard.box.offsets for shard in filled}
        for box, rank in shards:
            if box.offsets not in taken:
                taken.add(box.offsets)
                yield Step([Piece(key, tensor, box, rank)])


def _follows(earlier: Piece, later: Piece) -> bool:
    return earlier.box.rows.stop == later.box.rows.start


def _column_groups(tensor: LazyTensor, shards: list[Shard]) -> Iterator[list[Shard]]:
    """Shards whose columns come from different source chunks have no reason to be read together."""
    if len(tensor.shape) < 2 or len(shards) < 2:
        yield from [shards] * bool(shards)
        return
    by_columns: dict[tuple[int, int], list[Shard]] = {}
    for shard in shards:
        by_columns.setdefault((shard.box.offsets[1], shard.box.sizes[1]), []).append(shard)
    group: list[Shard] = []
    reach = 0
    for (start, width), members in sorted(by_columns.items()):
        if group and start >= reach and (tensor.has_seam(start) or tensor.has_seam(reach)):
            yield group
            group = []
        group += members
        reach = max(reach, start + width)
    yield group


def _bands(shards: list[Shard], itemsize: int, max_bytes: int) -> Iterator[list[Shard]]:
    spans = [shard.box.rows for shard in shards]
    edges = sorted({edge for rows in spans for edge in (rows.start, rows.stop)})
    covering: list[list[Shard]] = [[] for _ in edges[1:]]
    for shard, rows in zip(shards, spans):
        for index in range(bisect.bisect_left(edges, rows.start), bisect.bisect_left(edges, rows.stop)):
            covering[index].append(shard)
    for start, stop, members in zip(edges, edges[1:], covering):
        if members:
            row_bytes = [box.numel // len(box.rows) * itemsize for box, _ in members]
            limit = max(1, min(BAND_BYTES // max(row_bytes), max_bytes // sum(row_bytes)))
            height = -((start - stop) // -((start - stop) // limit))  # equal bands, not full ones and a sliver
            for low in range(start, stop, height):
                yield [Shard(box.along(0, low, min(low + height, stop)), rank) for box, rank in members]


def stream(
    steps: Iterable[Step],
    reader: Reader,
    deliver: Callable[[Piece, Box, Array], None],
    advance: Callable[[int], None],
    window: Callable[[Piece, Box], Array | None] = lambda piece, box: None,
) -> None:
    """Hands each piece its values, block by block. Where `window` gives its memory, they are read straight into it."""
    blocks = (block for step in steps for block in step.blocks(reader.block_bytes))
    for tensor, box, pieces in reader.ahead(blocks, lambda b: b.tensor.extents(b.box, reader) if b.box.numel else ()):
        if not box.numel:
            deliver(pieces[0], box, np.empty(box.sizes, tensor.dtype))
        elif len(pieces) == 1 and (target := window(pieces[0], box)) is not None:
            tensor.read(box, target, reader)
            advance(target.nbytes)
        elif (data := tensor.view(box)) is not None:
            advance(_scatter(data, box, pieces, deliver))
        else:
            with reader.buffer(box.sizes, tensor.dtype) as data:
                tensor.read(box, data, reader)
                advance(_scatter(data, box, pieces, deliver))


def _scatter(data: Array, box: Box, pieces: list[Piece], deliver: Callable[[Piece, Box, Array], None]) -> int:
    delivered = 0
    for piece in pieces:
        if part := piece.box.intersect(box):
            values = data[part.within(box)]
            deliver(piece, part, values)
            delivered += values.nbytes
    return delivered
