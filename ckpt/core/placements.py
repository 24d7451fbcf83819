"""Which parts of a DTensor one rank holds. A DTensor records no offsets, so they follow from its placements."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ckpt.core.boxes import Box, Shape, boundaries, even_split


class Cut(NamedTuple):
    """A `Shard` or `_StridedShard` placement, as one rank sees it.

    Attributes:
        dim: The dimension of the tensor that is cut.
        ranks: The size of the mesh's dimension.
        coordinate: This rank's place along it.
        split_factor: `_StridedShard` first cuts the tensor into this many pieces, and then shards each.
    """

    dim: int
    ranks: int
    coordinate: int
    split_factor: int = 1


class LocalPart(NamedTuple):
    """A box of the whole tensor, and the box of the local tensor that holds it."""

    whole: Box
    local: Box


def local_parts(shape: Shape, cuts: Sequence[Cut], local_shape: Shape) -> list[LocalPart] | None:
    """Returns the non-empty parts that a local tensor holds, or None if the cuts do not give it this shape.

    Args:
        shape: The shape of the whole tensor.
        cuts: One for each dimension of the mesh that shards the tensor, in order.
        local_shape: The shape of this rank's local tensor.
    """
    # FSDP2 and `distribute_tensor` mean the same by `_StridedShard`, except for a few uneven sizes.
    for order in (_in_fsdp_order(cuts), cuts):
        ranges = [[range(size)] for size in shape]  # for each dimension, the indices that this rank has
        for cut in order:
            ranges[cut.dim] = _shard_of(ranges[cut.dim], cut)
        expected = tuple(_count(own) for own in ranges)
        if math.prod(expected) == 0 and math.prod(local_shape) == 0:
            return []
        if expected == local_shape:
            return _parts(ranges)
    return None


def _in_fsdp_order(cuts: Sequence[Cut]) -> list[Cut]:
    """Returns the cuts as FSDP2 makes them. It shards last, and its split factor counts the shards that it found."""
    ordered: list[Cut] = []
    for cut in reversed(cuts):
        found = math.prod(other.ranks for other in ordered if other.dim == cut.dim)
        if cut.split_factor > 1 and cut.split_factor == found:
            ordered.append(cut._replace(split_factor=1))
        else:
            ordered.insert(0, cut)
    return ordered


def _shard_of(ranges: list[range], cut: Cut) -> list[range]:
    shard: list[range] = []
    for start, stop in itertools.pairwise(_chunk_edges(ranges, cut.split_factor)):
        piece = _slice(ranges, start, stop)
        edges = _chunk_edges(piece, cut.ranks)
        for indices in _slice(piece, edges[cut.coordinate], edges[cut.coordinate + 1]):
            if shard and shard[-1].stop == indices.start:
                shard[-1] = range(shard[-1].start, indices.stop)
            else:
                shard.append(indices)
    return shard


def _count(ranges: list[range]) -> int:
    return sum(map(len, ranges))


def _chunk_edges(ranges: list[range], chunks: int) -> list[int]:
    """Returns where `torch.chunk` would cut the indices in these ranges."""
    return boundaries(even_split(_count(ranges), chunks))


def _slice(ranges: list[range], start: int, stop: int) -> list[range]:
    """Slices the ranges as if they were one list of indices."""
    parts = []
    position = 0
    for indices in ranges:
        part = indices[max(start - position, 0) : max(stop - position, 0)]
        if part:
            parts.append(part)
        position += len(indices)
    return parts


def _parts(ranges: list[list[range]]) -> list[LocalPart]:
    """Returns a part for each way to take one range of each dimension. In the local tensor they lie end to end."""
    placed = [list(zip(own, boundaries([len(indices) for indices in own]))) for own in ranges]
    parts = []
    for choice in itertools.product(*placed):
        sizes = tuple(len(indices) for indices, _ in choice)
        whole_offsets = tuple(indices.start for indices, _ in choice)
        local_offsets = tuple(start for _, start in choice)
        parts.append(LocalPart(Box(whole_offsets, sizes), Box(local_offsets, sizes)))
    return parts
