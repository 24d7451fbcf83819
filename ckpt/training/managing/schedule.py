"""When a manager's job is to save: every so many steps, every so much time, and on a signal."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from datetime import timedelta

from ckpt.core.errors import UsageError
from ckpt.runs.steps.patterns import step_number
from ckpt.training.managing.agreement import Agreement
from ckpt.training.managing.signals import Signals


class Schedule:
    """Says at which steps a save is due. Every rank asks after every step, and all get the same answer.

    Args:
        agreement: makes the ranks' means to agree on a step. It is called at the first question, if at all.

    Attributes:
        preempted: whether a signal has made a save due, or was still waiting for one at the end.
        answers_signal: whether the next save is for a signal.
    """

    def __init__(
        self, every: int | timedelta | None, signals: Iterable[int] | int, agreement: Callable[[], Agreement]
    ) -> None:
        is_steps = type(every) is int and every > 0
        is_time = isinstance(every, timedelta) and every > timedelta(0)
        if every is not None and not is_steps and not is_time:
            raise UsageError(f"save_every is a number of steps from 1, or a positive timedelta, not {every!r}.")
        self.preempted = False
        self.answers_signal = False
        self._steps = every if isinstance(every, int) else 0
        self._seconds = every.total_seconds() if isinstance(every, timedelta) else math.inf
        self._deadline = time.monotonic() + self._seconds
        self._signals = Signals([signals] if isinstance(signals, int) else list(signals))
        self._needs_agreement = is_time or self._signals.is_installed
        self._new_agreement = agreement
        self._agreement: Agreement | None = None
        self._step: int | None = None
        self._answer = False

    def is_due(self, step: int) -> bool:
        """Returns whether to save at this step. The answer for one step stays the same until it has been saved."""
        step = step_number(step)
        if step != self._step:
            self._signals.pass_on_answered()
            is_agreed = self._needs_agreement and self._is_agreed()
            self._answer = is_agreed or bool(self._steps and step and step % self._steps == 0)
            self._step = step
        return self._answer

    def _is_agreed(self) -> bool:
        if self._agreement is None:
            self._agreement = self._new_agreement()
        if self._signals.is_pending:
            self._agreement.ask(is_signal=True)
        elif self._agreement.rank == 0 and time.monotonic() >= self._deadline:  # one clock decides
            self._agreement.ask(is_signal=False)
        decision = self._agreement.next_step()
        if decision is None:
            return False
        if decision.is_signal:
            self.preempted = True
            self.answers_signal = True
            self._signals.answer()
        self._restart_clock()
        return True

    def note_stored(self, step: int) -> None:
        """Takes note that a step has just been saved or loaded, so that it is not due, nor the next one at once."""
        self._step = step_number(step)
        self._answer = False
        self.answers_signal = False
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def close(self) -> None:
        """Ends the agreement on all ranks, and gives the signals back to their earlier handlers."""
        try:
            if self._agreement:
                self._agreement.close()
                self._agreement = None
        finally:
            self.preempted = self.preempted or self._signals.is_pending
            self._signals.close()
