"""Cuts the shards that a job is to deliver into steps."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ckpt.core.boxes import Box, Shard
from ckpt.core.tensors import LazyTensor, Origin
from ckpt.core.text import KiB
from ckpt.engine.resources import BAND_BYTES
from ckpt.engine.steps import Piece, SharedStep, Step

_SMALL_STEP = 256 * KiB


class Wanted(NamedTuple):
    """The shards need not cover the tensor."""

    key: str
    tensor: LazyTensor
    shards: Sequence[Shard]

    @staticmethod
    def whole(key: str, tensor: LazyTensor) -> "Wanted":
        return Wanted(key, tensor, [Shard(Box.whole(tensor.shape), 0)] * bool(tensor.nbytes))


def cut_steps(wanted: Iterable[Wanted], max_bytes: int) -> Iterator[Step]:
    families: dict[Origin, list[Wanted]] = {}
    for key, tensor, shards in wanted:
        filled = [shard for shard in shards if 0 not in shard.box.sizes]
        if len(filled) < len(shards):
            yield from _empty_steps(key, tensor, shards, filled)
        if origin := tensor.origin:
            families.setdefault(origin, []).append(Wanted(key, tensor, filled))
            filled = [Shard(part, rank) for box, rank in filled for part in origin.rest(box)]
        yield from _plain_steps(key, tensor, filled, max_bytes)
    for origin, family in families.items():
        yield from _family_steps(origin, family, max_bytes)


def _family_steps(origin: Origin, family: list[Wanted], max_bytes: int) -> Iterator[Step]:
    row_bytes = sum(tensor.nbytes // tensor.shape[0] for _, tensor, _ in family)
    bands = list(_equal_bands(range(origin.source.shape[0]), max_bytes // row_bytes))
    candidates: list[list[Piece]] = [[] for _ in bands]
    for piece in (Piece(key, tensor, box, rank) for key, tensor, shards in family for box, rank in shards):
        reach, height = origin.reach(piece.box), len(bands[0])
        for index in range(reach.start // height, -(-reach.stop // height)):
            candidates[index].append(piece)
    for rows, pieces in zip(bands, candidates):
        yield from _shared_steps(origin, rows, pieces)


def in_units(steps: Iterable[Step], size: int) -> list[list[Step]]:
    """Groups of about `size` bytes, and at least one."""
    units: list[list[Step]] = [[]]
    filled = 0
    for step in steps:
        if filled >= size:
            units.append([])
            filled = 0
        units[-1].append(step)
        filled += step.nbytes
    return units


def _shared_steps(origin: Origin, rows: range, candidates: list[Piece]) -> Iterator[Step]:
    pieces = [Piece(p.key, p.tensor, part, p.rank) for p in candidates for part in origin.parts(p.box, rows)]
    if len(rows) > 1 and (largest := max((piece.nbytes for piece in pieces), default=0)) > BAND_BYTES:
        for band in _equal_bands(rows, len(rows) * BAND_BYTES // largest):
            yield from _shared_steps(origin, band, pieces)
    elif pieces:
        yield SharedStep(pieces, origin, rows)


def _empty_steps(key: str, tensor: LazyTensor, shards: Sequence[Shard], filled: list[Shard]) -> Iterator[Step]:
    """DCP finds a chunk by its offsets, so empty shards at one place can be stored only once."""
    taken = {shard.box.offsets for shard in filled}
    for box, rank in shards:
        if box.offsets not in taken:
            taken.add(box.offsets)
            yield Step([Piece(key, tensor, box, rank)])


def _plain_steps(key: str, tensor: LazyTensor, shards: list[Shard], max_bytes: int) -> Iterator[Step]:
    for group in _column_groups(tensor, shards):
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


def _equal_bands(rows: range, limit: int) -> Iterator[range]:
    """Not full ones and a sliver."""
    height = -(-len(rows) // -(-len(rows) // max(1, limit)))
    return (rows[low : low + height] for low in range(0, len(rows), height))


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
            limit = min(BAND_BYTES // max(row_bytes), max_bytes // sum(row_bytes))
            for rows in _equal_bands(range(start, stop), limit):
                yield [Shard(box.along(0, rows.start, rows.stop), rank) for box, rank in members]
