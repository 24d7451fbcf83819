"""Keeps a follower's hold alive for as long as it reads a step."""

import logging
import secrets
import threading
from contextlib import suppress

from ckpt.core.errors import StorageError
from ckpt.runs.keeping.holds import FollowerHold, place_hold, remove_hold, write_hold
from ckpt.storage.location import Location

HOLD_SECONDS = 600.0  # long enough for a store's outage, and for clocks that differ by minutes
_RENEWALS = 10  # within one such time

_log = logging.getLogger("ckpt")


class RenewedHold:
    """A hold on one save of a step. A thread renews it from `take` to `release`, so it expires if the process dies."""

    def __init__(self, step: Location, save_id: str) -> None:
        self._root = step.parent
        self._hold = FollowerHold(step.name, save_id, follower=secrets.token_hex(8), seconds=HOLD_SECONDS)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="ckpt-hold", daemon=True)

    def take(self) -> None:
        """Raises IncompleteError if a prune has come first, and StorageError if the root takes no hold."""
        try:
            place_hold(self._root, self._hold)
        except BaseException:
            self.release()
            raise
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        if self._thread.is_alive():
            self._thread.join()  # a renewal that is under way would bring the hold back
        with suppress(StorageError):  # it expires, then
            remove_hold(self._root, self._hold)

    def _renew(self) -> None:
        while not self._released.wait(self._hold.seconds / _RENEWALS):
            try:
                write_hold(self._root, self._hold)
            except StorageError as error:
                _log.warning("The hold on %s could not be renewed, and may expire: %s", self._hold.step, error)
