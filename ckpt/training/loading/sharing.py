"""Each rank fetches its share of the bands that several need, and passes the others their parts.

This goes in turns. In one turn a rank fetches at most a message's worth, and then sends to the rank one place ahead
while it receives from the one behind, then two places, and so on. So all ranks send at once, none waits for another
for ever, and each holds three messages.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array, copy_into
from ckpt.core.box_index import BoxIndex
from ckpt.core.boxes import Box
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.engine.filling import Fill
from ckpt.training.loading.bands import Content, Share
from ckpt.training.replicas import ReplicaExchange

_ALIGNMENT = 16  # the size of the largest dtype


class _Part(NamedTuple):
    """A box of some content.

    Attributes:
        block: the fetched box that it is cut from.
        wanted: the box of a fill that it lies in.
    """

    content: Content
    box: Box
    block: Box
    wanted: Box

    @property
    def padded_bytes(self) -> int:
        nbytes = self.box.numel * self.content.itemsize
        return nbytes + -nbytes % _ALIGNMENT


@dataclass
class _Turn:
    """The blocks that a rank fetches in one turn, and what goes to and comes from the rank so many places away."""

    fetched: list[_Part] = field(default_factory=list)
    outgoing: dict[int, list[_Part]] = field(default_factory=dict)
    incoming: dict[int, list[_Part]] = field(default_factory=dict)


class Sharing:
    """One rank's fills of saved tensors. It does `own_fills` by itself, and every rank must call `exchange`."""

    def __init__(self, share: Share, fills: Mapping[Content, Sequence[Fill]], rank: int, size: int) -> None:
        self._share = share
        self._fills = fills
        self._rank = rank
        self._size = size
        self._turns = self._plan_turns()
        self._held: dict[tuple[Content, Box], Array] = {}

    def own_fills(self) -> Iterator[Fill]:
        """Yields what no other rank needs."""
        for content, fills in self._fills.items():
            bands = self._share.alone.get(content)
            if bands is None:
                yield from fills
                continue
            index = BoxIndex(bands)
            for fill in fills:
                parts = [bands[number].intersect(box) for box in fill.boxes for number in index.near(box)]
                yield fill._replace(boxes=[part for part in parts if part])

    def _plan_turns(self) -> list[_Turn]:
        turns: dict[int, _Turn] = {}
        for band in self._share.bands:
            for number, block in enumerate(band.blocks(self._share.message_bytes), band.turn):
                turn = turns.setdefault(number, _Turn())
                if band.fetcher == self._rank:
                    turn.fetched.append(_Part(band.content, block, block, block))
                messages = turn.outgoing if band.fetcher == self._rank else turn.incoming
                for wanted, ranks in band.wanted.items():
                    box = block.intersect(wanted)
                    if box is None:
                        continue
                    part = _Part(band.content, box, block, wanted)
                    for rank in ranks:
                        messages.setdefault((rank - band.fetcher) % self._size, []).append(part)
        return [turns[number] for number in sorted(turns)]

    def exchange(self, exchange: ReplicaExchange, context: Context) -> None:
        """Does the rest of the fills. A failure is kept in `exchange`, for the caller to raise."""
        blocks = (part for turn in self._turns for part in turn.fetched)
        ahead = context.reader.ahead(blocks, partial(self._extents, context))
        for turn in self._turns:
            with context.buffers.borrow((_size_of(turn.fetched),)) as memory:
                self._held = {(part.content, part.box): values for part, values in self._laid_out(turn.fetched, memory)}
                exchange.prepare(memory, fill=partial(self._fetch, turn, ahead, context))
                for places in sorted({*turn.outgoing, *turn.incoming} - {0}):
                    self._pass_on(turn, places, exchange, context)

    def _extents(self, context: Context, part: _Part) -> Iterable[Extent]:
        return self._fills[part.content][0].source.extents(part.box, context)

    def _fetch(self, turn: _Turn, ahead: Iterator[_Part], context: Context, memory: Array) -> None:
        """Reads the turn's blocks into `memory`, and takes this rank's own parts of them."""
        for _ in turn.fetched:
            content, box, _, _ = next(ahead)
            self._fills[content][0].source.read(box, self._held[content, box], context)
        for part in turn.outgoing.get(0, ()):
            self._write(part, self._cut(part), context)

    def _pass_on(self, turn: _Turn, places: int, exchange: ReplicaExchange, context: Context) -> None:
        sent = turn.outgoing.get(places, [])
        received = turn.incoming.get(places, [])
        with (
            context.buffers.borrow((_size_of(sent),)) as outgoing,
            context.buffers.borrow((_size_of(received),)) as incoming,
        ):
            exchange.pass_on(
                outgoing,
                incoming,
                places=places,
                fill=partial(self._pack, sent),
                take=partial(self._unpack, received, context),
            )

    def _cut(self, part: _Part) -> Array:
        return self._held[part.content, part.block][part.box.within(part.block)]

    def _pack(self, message: list[_Part], memory: Array) -> None:
        for part, values in self._laid_out(message, memory):
            copy_into(values, self._cut(part))

    def _unpack(self, message: list[_Part], context: Context, memory: Array) -> None:
        for part, values in self._laid_out(message, memory):
            self._write(part, values, context)

    def _write(self, part: _Part, values: Array, context: Context) -> None:
        for fill in self._fills[part.content]:
            if part.wanted in fill.boxes:
                fill.target.write(part.box, values, context)

    def _laid_out(self, message: list[_Part], memory: Array) -> Iterator[tuple[_Part, Array]]:
        """Yields each part with its place in the memory of a message."""
        offset = 0
        for part in message:
            yield part, np.ndarray(part.box.sizes, self._fills[part.content][0].source.dtype, memory, offset)
            offset += part.padded_bytes


def _size_of(message: list[_Part]) -> int:
    return sum(part.padded_bytes for part in message)
