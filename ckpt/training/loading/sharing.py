"""Replicas each read a share of what they all need, and pass the shares round in a ring."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import BYTE, Array, dtype_named
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.text import MiB
from ckpt.engine.ranks.team import Team
from ckpt.engine.resources import local_world_size
from ckpt.live.tensors import LiveTensor
from ckpt.training.replicas import ReplicaExchange

_MESSAGE_BYTES = 8 * MiB
_ALIGNMENT = 16  # the size of the largest dtype
_MANY_REPLICAS = 4
_NO_MESSAGE: list[ContentPart] = []


class Content(NamedTuple):
    """Names values in the same way on all ranks: by a key of the checkpoint or of a table, and the target's dtype."""

    key: str
    is_adapted: bool
    dtype: str


class ContentPart(NamedTuple):
    """A box of some content."""

    content: Content
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.numel * dtype_named(self.content.dtype).itemsize


class Ring(NamedTuple):
    """Ranks that all need these parts."""

    ranks: tuple[int, ...]
    parts: list[ContentPart]


class Needs(NamedTuple):
    """What one rank could share, and with how many replicas that begins to pay."""

    parts: list[ContentPart]
    min_replicas: int

    @staticmethod
    def of(parts: list[ContentPart], is_remote: bool, team: Team) -> Needs:
        """gloo is faster than a bucket or a busy file server, but slower than the page cache of one host."""
        if is_remote:
            return Needs(parts, 2)
        is_one_host = team.size <= local_world_size()
        return Needs([] if is_one_host else parts, _MANY_REPLICAS)


def plan_rings(needs: Sequence[Needs]) -> list[list[Ring]]:
    """Returns the rings of each rank. All have them in the same order, so that none waits for another for ever."""
    holders: dict[ContentPart, list[int]] = {}
    for rank, (parts, _) in enumerate(needs):
        for part in parts:
            holders.setdefault(part, []).append(rank)
    shared: dict[tuple[int, ...], list[ContentPart]] = {}
    for part, ranks in holders.items():
        if len(ranks) >= needs[0].min_replicas:
            shared.setdefault(tuple(ranks), []).append(part)
    rings: list[list[Ring]] = [[] for _ in needs]
    for members, parts in shared.items():
        for rank in members:
            rings[rank].append(Ring(members, parts))
    return rings


class Sharing:
    """One rank's part in its rings. It reads its own shares, and then every rank must call `exchange`."""

    def __init__(self, rings: Sequence[Ring], targets: Mapping[Content, LiveTensor], team: Team) -> None:
        self._rings = [(ring.ranks, _shares(ring)) for ring in rings]
        self._targets = targets
        self._team = team
        self._boxes_to_read: dict[Content, dict[Box, list[Box]]] = {}
        for ring, (ranks, shares) in zip(rings, self._rings):
            self._note_own_share(ring, shares[ranks.index(team.rank)])
        size = _MESSAGE_BYTES if rings else 0
        self._sent = np.empty(size, BYTE)
        self._received = np.empty(size, BYTE)

    def _note_own_share(self, ring: Ring, share: list[ContentPart]) -> None:
        for content, box in ring.parts:
            self._boxes_to_read.setdefault(content, {})[box] = []
        for content, block in share:
            by_box = self._boxes_to_read[content]
            whole = next(box for box in by_box if box.intersect(block) == block)
            by_box[whole].append(block)

    def boxes_to_read(self, content: Content, box: Box) -> list[Box]:
        """Returns what this rank itself reads of one of its boxes."""
        return self._boxes_to_read.get(content, {}).get(box, [box])

    def exchange(self, context: Context) -> None:
        """Fills the rest of the targets. Every rank must have read its own shares."""
        exchange = ReplicaExchange(self._team)
        for ranks, shares in self._rings:
            place = ranks.index(self._team.rank)
            for turn in range(len(ranks) - 1):  # each turn passes on what the turn before has brought
                outgoing = _messages(shares[place - turn])
                incoming = _messages(shares[place - turn - 1])
                for sent, received in itertools.zip_longest(outgoing, incoming, fillvalue=_NO_MESSAGE):
                    exchange.pass_on(
                        self._sent[: _size_of(sent)],
                        self._received[: _size_of(received)],
                        ranks,
                        fill=partial(self._pack, sent, context),
                        take=partial(self._unpack, received, context),
                    )
        exchange.raise_failure()

    def _pack(self, message: list[ContentPart], context: Context, memory: Array) -> None:
        for part, values in _laid_out(message, memory):
            self._targets[part.content].read(part.box, values, context)

    def _unpack(self, message: list[ContentPart], context: Context, memory: Array) -> None:
        for part, values in _laid_out(message, memory):
            self._targets[part.content].write(part.box, values, context)


def _shares(ring: Ring) -> list[list[ContentPart]]:
    """Returns the blocks that each member reads. They are consecutive, so that its requests can be merged."""
    total = sum(part.nbytes for part in ring.parts)
    shares: list[list[ContentPart]] = [[] for _ in ring.ranks]
    position = 0
    for content, box in ring.parts:
        for block in box.blocks(_MESSAGE_BYTES // dtype_named(content.dtype).itemsize):
            part = ContentPart(content, block)
            shares[position * len(shares) // total].append(part)
            position += part.nbytes
    return shares


def _messages(share: list[ContentPart]) -> Iterator[list[ContentPart]]:
    """Yields the blocks of a share in groups that each fit one message."""
    message: list[ContentPart] = []
    size = 0
    for part in share:
        if size + _padded(part) > _MESSAGE_BYTES:
            yield message
            message = []
            size = 0
        message.append(part)
        size += _padded(part)
    if message:
        yield message


def _padded(part: ContentPart) -> int:
    return part.nbytes + -part.nbytes % _ALIGNMENT


def _size_of(message: list[ContentPart]) -> int:
    return sum(_padded(part) for part in message)


def _laid_out(message: list[ContentPart], memory: Array) -> Iterator[tuple[ContentPart, Array]]:
    """Yields each part with its place in the memory of a message."""
    offset = 0
    for part in message:
        yield part, np.ndarray(part.box.sizes, dtype_named(part.content.dtype), memory, offset)
        offset += _padded(part)
