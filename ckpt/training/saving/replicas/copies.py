"""The copies of one key that the ranks hold, and which of them are equal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckpt.core.boxes import Box, Shard, tiles_exactly
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.training.capture.job_layout import Held, JobLayout


class HeldPiece(NamedTuple):
    """A box of one of a rank's tensors, or with no box one of its plain values."""

    key: str
    box: Box | None


Checksums = Mapping[HeldPiece, int]


@dataclass
class Copy:
    """One whole value of a key: a rank's own, or a sharded tensor that some ranks hold between them.

    Attributes:
        held: its path, dtype and shape.
        ranks: those that have it, or a part of it.
        holders: the ranks that hold each piece.
    """

    held: Held
    ranks: list[int]
    holders: dict[HeldPiece, list[int]]

    @property
    def shards(self) -> list[Shard]:
        return [Shard(piece.box, ranks[0]) for piece, ranks in self.holders.items() if piece.box]


def copies_of(layout: JobLayout, key: str, may_differ: bool) -> list[Copy]:
    """Returns the copies of a key in the order of their ranks, and refuses what cannot be stored under one key.

    Args:
        layout: the keys of all ranks.
        key: one of these.
        may_differ: whether each copy can be kept, as those of pipeline stages and experts are.
    """
    by_rank = {rank: layout.ranks[rank].entries[key] for rank in layout.holders[key]}
    first = layout.entries[key]
    if key not in layout.replicas:
        if not may_differ:
            _require_alike(key, by_rank, first)
        return [_whole_copy(key, rank, held) for rank, held in by_rank.items()]
    # DTensors on different meshes are different tensors. TorchRec's copies of a table are always replicas.
    by_mesh: dict[int | None, dict[int, Held]] = {}
    for rank, held in by_rank.items():
        by_mesh.setdefault(held.mesh_start, {})[rank] = held
    if not may_differ or None in by_mesh:
        return [_sharded_copy(key, by_rank)]
    return [_sharded_copy(key, members) for members in by_mesh.values()]


def _whole_copy(key: str, rank: int, held: Held) -> Copy:
    box = Box.whole(held.shape) if held.dtype else None
    return Copy(held, [rank], {HeldPiece(key, box): [rank]})


def _sharded_copy(key: str, by_rank: Mapping[int, Held]) -> Copy:
    with_shards = [held for held in by_rank.values() if held.is_sharded and held.boxes]
    first = (with_shards or [held for held in by_rank.values() if held.is_sharded])[0]
    _require_alike(key, by_rank, first)
    holders: dict[HeldPiece, list[int]] = {}
    for rank, held in by_rank.items():
        for box in held.boxes:
            holders.setdefault(HeldPiece(key, box), []).append(rank)
    if not tiles_exactly([box for _, box in holders if box and box.numel], first.shape):
        raise CheckpointError(f"The ranks' shards do not add up to {key!r}. Every rank must save it.")
    return Copy(first, list(by_rank), holders)


def _require_alike(key: str, by_rank: Mapping[int, Held], first: Held) -> None:
    for rank, held in by_rank.items():
        if held.is_sharded and not held.boxes:  # without a shard, a rank may not know the dtype
            continue
        if (held.dtype, held.shape, held.is_sharded) != (first.dtype, first.shape, first.is_sharded):
            raise UsageError(f"{key!r} has another shape, dtype or type on rank {rank}. Wrap it in ckpt.PerRank.")


def distinct_copies(copies: Sequence[Copy], checksums: Sequence[Checksums]) -> list[Copy]:
    """Joins the copies that have the same content."""
    by_content: dict[object, list[Copy]] = {}
    for copy in copies:
        pieces = frozenset((piece, checksums[ranks[0]].get(piece)) for piece, ranks in copy.holders.items())
        by_content.setdefault((copy.held.dtype, pieces), []).append(copy)
    return [joined(equal) for equal in by_content.values()]


def joined(copies: Sequence[Copy]) -> Copy:
    """Returns one copy that has the ranks and pieces of all."""
    if len(copies) == 1:
        return copies[0]
    holders: dict[HeldPiece, list[int]] = {}
    for copy in copies:
        for piece, ranks in copy.holders.items():
            holders.setdefault(piece, []).extend(ranks)
    all_ranks = sorted(rank for copy in copies for rank in copy.ranks)
    return Copy(copies[0].held, all_ranks, {piece: sorted(ranks) for piece, ranks in holders.items()})
