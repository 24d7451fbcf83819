"""How one rank reaches the hosts of its job."""

import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from ckpt.core.background import overlapped
from ckpt.engine.ranks.channel import Channel
from ckpt.engine.ranks.hosts import Hosts
from ckpt.formats.dcp.reader import writer_of

T = TypeVar("T")


@dataclass(frozen=True)
class Peers:
    """The hosts, and the channel to their ranks.

    Attributes:
        copies: how many hosts are to hold each file. It is at most their number.
    """

    channel: Channel
    hosts: Hosts
    copies: int

    @property
    def all(self) -> range:
        return range(len(self.hosts))

    def rank_on(self, host: int, turn: int = 0) -> int:
        """Returns one of a host's ranks. Callers that give different turns spread their work over all of them."""
        ranks = self.hosts.ranks[host]
        return ranks[turn % len(ranks)]

    def ask(self, host: int, request: object, turn: int = 0) -> Any:
        return self.channel.ask(self.rank_on(host, turn), request)

    def ask_each(self, hosts: Iterable[int], request_for: Callable[[int], object]) -> list[Any]:
        """Asks several hosts at once. A failure is raised when all have answered."""
        return overlapped(lambda host: self.ask(host, request_for(host)), hosts)

    def ring_for(self, path: str) -> list[int]:
        """Returns all hosts, in the order in which they should hold a file.

        A data file's name has the rank that wrote it, which will need it again if the job restarts unchanged. That
        is a preference only: files are found by asking who has them.
        """
        rank = (writer_of(posixpath.basename(path)) or 0) % self.channel.size
        return self.hosts.ring_from(next(host for host in self.all if rank in self.hosts.ranks[host]))
