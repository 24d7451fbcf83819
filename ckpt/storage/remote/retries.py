"""The one policy for repeating a failed request. The clients' own retries are turned off, or they would multiply."""

import logging
import math
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

DEADLINE = 90.0  # seconds, which outlast a minute of throttling
FIRST_CONTACT = 5.0  # the deadline at an address that has never answered, since that is most likely a wrong one
SILENCE = 60.0  # after which a request without an answer has failed
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_QUIET = 3.0  # a shorter trouble is not worth a warning
_WIND_DOWN = 10.0

_log = logging.getLogger("ckpt")
_interrupted = threading.Event()


def silence_timeout() -> Any:
    """Returns the timeout for a client of aiohttp. It has no total, since a large transfer may take any time."""
    import aiohttp  # it comes with the clients that use it

    return aiohttp.ClientTimeout(total=None, sock_connect=SILENCE / 2, sock_read=SILENCE)


@contextmanager
def without_retries() -> Iterator[None]:
    """Ends the retries of all threads during a block, so that an interrupted job does not wait for their deadline."""
    _interrupted.set()
    try:
        yield
    finally:
        _interrupted.clear()


class Responsiveness:
    """What the requests to one store have shown so far.

    Attributes:
        has_answered: whether any has got an answer, good or bad.
        gave_up_at: when the last one ran into its deadline.
        warned_at: when the user was last told of trouble.
    """

    def __init__(self) -> None:
        self.has_answered = False
        self.gave_up_at = -math.inf
        self.warned_at = -math.inf


class Retries:
    """The attempts of one request."""

    def __init__(self, responsiveness: Responsiveness) -> None:
        self._responsiveness = responsiveness
        self._started = time.monotonic()
        self._paused = 0.0
        self._pause = _FIRST_PAUSE

    def next_pause(self, trouble: str) -> float | None:
        """Returns the seconds to wait after a transient failure, or None if it is time to give up."""
        responsiveness = self._responsiveness
        now = time.monotonic()
        # A job that has failed still cleans up. Those requests must not each wait for a deadline of their own.
        if self._started < responsiveness.gave_up_at + _WIND_DOWN or _interrupted.is_set():
            return None
        deadline = DEADLINE if responsiveness.has_answered else FIRST_CONTACT
        elapsed = max(now - self._started, self._paused)
        if elapsed >= deadline:
            responsiveness.gave_up_at = now
            return None
        if elapsed > _QUIET and responsiveness.has_answered and now > responsiveness.warned_at + DEADLINE:
            responsiveness.warned_at = now
            _log.warning("%s. Trying again for up to %d seconds.", trouble, deadline)
        jitter = random.SystemRandom().uniform(0.5, 1)  # the job's own generator must not move
        pause = min(self._pause * jitter, deadline - elapsed)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._paused += pause
        return pause
