"""The handlers for a manager's `save_on`. They put a signal off until the job has saved, and drop none."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ckpt.core.errors import UsageError
from ckpt.live.compat.loader_workers import shelter_workers


class Signals:
    """Catches signals until `close`. A handler only takes note, since it interrupts a job that may hold any lock.

    A signal that a save has answered goes on to the job's own earlier handler, if there is one. A signal that no save
    has answered gets the effect that it would have had without the manager.
    """

    def __init__(self, numbers: list[int]) -> None:
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}
        self._pending: list[int] = []
        self._answered: list[int] = []  # and not yet passed on
        self._received = 0
        self._has_answered = False
        self._end_shelter: Callable[[], None] | None = None
        if not numbers:
            return
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("Python handles signals only in its main thread. Make a manager with save_on there.")
        self._end_shelter = shelter_workers()
        for number in numbers:
            try:
                self._previous.setdefault(number, signal.signal(number, self._handle))
            except (OSError, TypeError, ValueError) as error:
                self.close()
                raise UsageError(f"save_on takes signals such as signal.SIGTERM, and not {number!r}.") from error

    @property
    def is_installed(self) -> bool:
        return bool(self._previous)

    @property
    def is_pending(self) -> bool:
        """Whether a signal has come that no save has answered."""
        return bool(self._pending)

    def answer(self) -> None:
        """Takes note that a save is due. A launcher tells every rank, and one save answers them all."""
        self._has_answered = True
        while self._pending:
            self._answered.append(self._pending.pop(0))

    def pass_on_answered(self) -> None:
        """Calls the job's own handlers. They may well exit, so the job must have had its turn to save."""
        while self._answered:
            number = self._answered.pop(0)
            handler = self._previous[number]
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, sys._getframe())

    def close(self) -> None:
        """Puts the earlier handlers back, and passes on the signals that they have not seen."""
        if self._end_shelter:
            self._end_shelter()
        self._restore()
        if self._has_answered and self._received == 1:
            self.answer()  # the launcher's one signal may have reached this rank just after the others
        try:
            self.pass_on_answered()
        finally:
            while self._pending:
                _deliver(self._pending.pop(0))
            self._previous = {}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._process:
            self._received += 1
            self._pending.append(number)
            return
        self._restore()  # a forked child has inherited the handler, and must still be able to end
        signal.raise_signal(number)

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None was not set from Python


def _deliver(number: int) -> None:
    """Raises a signal again. Its default action ends the process at once, so all that is to be said is said first."""
    if signal.getsignal(number) is signal.SIG_DFL:
        if sys.exc_info()[1] is not None:
            traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
    signal.raise_signal(number)
