"""Transfers of values between replicas, by which saves average and compare them, and loads share what they read."""

from collections.abc import Callable, Sequence

from ckpt.core.arrays import Array, raw_bytes
from ckpt.engine.ranks.rounds import DeferredFailure
from ckpt.engine.ranks.team import Team

Use = Callable[[Array], None]  # fills a message's memory, or takes the values that are in it


class ReplicaExchange:
    """One rank's side of a series of transfers. All ranks of a transfer must make the same call, in the same order.

    A rank whose callback fails goes on sending and receiving, since the others wait for it. What it sends from then on
    is wrong, so it must call `raise_failure` after the last transfer, inside a round. That fails the job on all ranks.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._failure = DeferredFailure()

    def collect(self, memory: Array, ranks: Sequence[int], collector: int, *, fill: Use, take: Use) -> None:
        """Has each rank fill `memory`, and the collector take what each has filled in, in the order of `ranks`."""
        if self._team.rank != collector:
            self._call(fill, memory)
            self._team.send(raw_bytes(memory), collector)
            return
        for rank in ranks:
            if rank == collector:
                self._call(fill, memory)
            else:
                self._team.receive(raw_bytes(memory), rank)
            self._call(take, memory)

    def spread(self, values: Array, ranks: Sequence[int], sender: int, *, take: Use) -> None:
        """Overwrites the other ranks' `values` with the sender's, and has every rank take them."""
        if self._team.rank == sender:
            for rank in ranks:
                if rank != sender:
                    self._team.send(raw_bytes(values), rank)
        else:
            self._team.receive(raw_bytes(values), sender)
        self._call(take, values)

    def prepare(self, memory: Array, *, fill: Use) -> None:
        """Fills memory of which parts will be passed on.

        After a failure it has zeros. Stale bytes could fail a receiver's cast, and that error would hide the cause.
        """
        if not self._failure.has_failed:
            self._call(fill, memory)
        if self._failure.has_failed:
            memory[...] = 0

    def pass_on(self, outgoing: Array, incoming: Array, *, places: int, fill: Use, take: Use) -> None:
        """Fills `outgoing` for the rank so many places ahead, and takes `incoming` from the one as far behind.

        Both are bytes. One that is empty is not transferred, and that other rank need not make this call.
        """
        following = (self._team.rank + places) % self._team.size
        preceding = (self._team.rank - places) % self._team.size
        self._call(fill, outgoing)
        self._team.send_and_receive(outgoing, following, incoming, preceding)
        self._call(take, incoming)

    def raise_failure(self) -> None:
        """Raises the first failure of a callback, if there has been one."""
        self._failure.raise_if_any()

    def _call(self, use: Use, memory: Array) -> None:
        with self._failure.catching():
            use(memory)
