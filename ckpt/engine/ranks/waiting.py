"""Measures how long a rank waits for the others, and says for which while it still waits."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ckpt.core.errors import some

_log = logging.getLogger("ckpt")

PATIENCE_SECONDS = 5.0  # until the first line in the log; the next ones come whenever the wait has doubled
_WARNING_SECONDS = 30.0  # a shorter wait is common where the ranks' shares are uneven, and is logged at INFO
_LOOKS = 5  # within the patience


@dataclass
class _Wait:
    """One wait of this rank. `key` is where the ranks sign in that wait in the same round."""

    key: str
    since: float
    next_line_after: float
    is_signed_in: bool = False


class WaitWatch:
    """Watches the waits of one rank of a team.

    A rank cannot tell from its connections who is late: most only wait for rank 0, and gloo cannot be asked during a
    wait. So a thread signs a waiting rank in at the store, and the late ranks are those that have not signed in. Short
    waits cost no request.

    Args:
        store: an empty one, which all ranks share.

    Attributes:
        seconds: the sum of the waits so far.
        round: the number of rounds that the team has finished.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.seconds = 0.0
        self.round = 0
        self._store = store
        self._own_store: Any = None
        self._rank = rank
        self._size = size
        self._wait: _Wait | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ckpt-waits", daemon=True)

    def start(self) -> None:
        """Logs long waits from now on."""
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout=1)  # it may be asking a store that has gone

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Counts the block as one wait, with all the waits inside it."""
        if self._wait:
            yield
            return
        wait = _Wait(f"waiting/{self.round}", since=time.monotonic(), next_line_after=PATIENCE_SECONDS)
        self._wait = wait
        try:
            yield
        finally:
            self._wait = None
            self.seconds += time.monotonic() - wait.since

    def _watch(self) -> None:
        seen: _Wait | None = None
        while not self._stopped.wait(PATIENCE_SECONDS / _LOOKS):
            wait = self._wait
            with suppress(RuntimeError):  # without the store, the wait itself fails or goes on as it would have
                if wait and wait is seen:
                    self._attend_to(wait)
                elif seen and seen.is_signed_in:
                    self._sign(seen.key, "-")
            seen = wait

    def _attend_to(self, wait: _Wait) -> None:
        if not wait.is_signed_in:
            self._sign(wait.key, "+")
            wait.is_signed_in = True
        seconds = time.monotonic() - wait.since
        if seconds < wait.next_line_after:
            return
        late = self._not_signed_in(wait.key)
        if late:
            wait.next_line_after = 2 * seconds
            level = logging.WARNING if seconds >= _WARNING_SECONDS else logging.INFO
            noun = "rank" if len(late) == 1 else "ranks"
            _log.log(level, "Rank %d has waited %.0f s for %s %s", self._rank, seconds, noun, some(late, 16))

    def _sign(self, key: str, sign: str) -> None:
        if self._own_store is None:  # a store's client does one thing at a time, and connecting waits in it
            self._own_store = self._store.clone()
        self._own_store.append(key, f"{sign}{self._rank} ")

    def _not_signed_in(self, key: str) -> list[str]:
        last_signs = {entry[1:]: entry[0] for entry in self._own_store.get(key).decode().split()}
        return [rank for rank in map(str, range(self._size)) if last_signs.get(rank) != "+"]
