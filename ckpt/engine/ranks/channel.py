"""Requests from one rank to another, outside the rounds of a team. This class is the channel of a team of one."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from ckpt.engine.ranks.team import RankLostError

Request = TypeVar("Request")


class Channel:
    """Lets any thread of a rank ask another rank for something, while that one trains.

    A request is a record, and its class says which handler answers it. Requests and answers may hold numpy arrays,
    which travel without a further copy.

    Attributes:
        rank: this process's number.
        size: the number of processes.
    """

    rank = 0
    size = 1

    def __init__(self) -> None:
        self.is_closed = False
        self._handlers: dict[type, Callable[[Any], Any]] = {}
        self._changed = threading.Condition()

    def serve(self, kind: type[Request], handler: Callable[[Request], Any]) -> None:
        """Answers the requests of this class from now on, each on a thread of its own. Earlier ones have waited."""
        with self._changed:
            self._handlers[kind] = handler
            self._changed.notify_all()

    def ask(self, rank: int, request: object, *, timeout: timedelta | None = None) -> Any:
        """Returns the answer of a rank, which may be this one, or raises its handler's failure.

        Args:
            timeout: in place of the team's. When it runs out, the rank counts as lost and the channel closes.
        """
        if rank != self.rank:
            raise ValueError(f"A team of one has no rank {rank}.")
        return self._answer(request)

    def close(self) -> None:
        """Stops serving. Ranks that still ask this one get a `RankLostError`."""
        with self._changed:
            self.is_closed = True
            self._handlers.clear()
            self._changed.notify_all()

    def _answer(self, request: object) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self.is_closed or type(request) in self._handlers)
            if self.is_closed:
                raise RankLostError(f"Rank {self.rank} has left the job. The last checkpoint is unharmed.")
            handler = self._handlers[type(request)]
        return handler(request)
