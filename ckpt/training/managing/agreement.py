"""Lets ranks agree on a step to save at, without a word between them until one of them asks.

Ranks run ahead of each other, so one cannot simply announce a step: another may have passed it. Instead each rank has
a thread that sleeps on the process group's store. When a rank asks, all these threads wake, keep their ranks from
beginning another step, and tell how many steps those have begun. The next one after the highest count is chosen.
No training thread waits for another, so this cannot deadlock with the model's collectives.
"""

from __future__ import annotations

import atexit
import threading
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from ckpt.engine.ranks.gloo_team import own_store
from ckpt.engine.ranks.team import RankLostError
from ckpt.training.runner import Participants

_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits
_TIME = "time"
_SIGNAL = "signal"
_CLOSE = "close"


class Decision(NamedTuple):
    """Says that a step is chosen for a save, and whether a signal has asked for it."""

    is_signal: bool


class Agreement:
    """Chooses the step to save at in a job of one rank, which is always the next one."""

    rank = 0

    def __init__(self) -> None:
        self._steps = 0
        self._decisions: dict[int, Decision] = {}  # by the count of steps

    def ask(self, is_signal: bool) -> None:
        """Makes sure that one of the next steps is chosen. Any one rank may ask."""
        self._decide(self._steps + 1, is_signal)

    def next_step(self) -> Decision | None:
        """Counts a step, and returns the decision if it is a chosen one. Every rank calls it after every step."""
        self._steps += 1
        return self._decisions.pop(self._steps, None)

    def close(self) -> None:
        """Ends the agreement. With one rank there is nothing to end."""

    def _decide(self, count: int, is_signal: bool) -> None:
        earlier = self._decisions.get(count, Decision(is_signal=False))
        self._decisions[count] = Decision(is_signal or earlier.is_signal)


class GroupAgreement(Agreement):
    """Chooses the step to save at for a process group. Every rank must make one, which waits for no other rank."""

    def __init__(self, group: Any, timeout: timedelta) -> None:
        super().__init__()
        self.rank = dist.get_rank(group)
        self._size = dist.get_world_size(group)
        self._store = own_store(group, "agreement")
        self._waiting_store = self._store.clone()  # a connection serves one call at a time
        self._waiting_store.set_timeout(timeout)
        self._changed = threading.Condition()
        self._round = 0
        self._has_ended = False
        self._failure = ""
        self._thread = threading.Thread(target=self._listen, name="ckpt-agreement", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # a thread that wakes while the interpreter ends would abort the process

    def ask(self, is_signal: bool) -> None:
        with self._changed:
            # Another rank may have begun this round, for another reason.
            while not self._has_ended and not any(one.is_signal or not is_signal for one in self._decisions.values()):
                self._begin_round(_SIGNAL if is_signal else _TIME)

    def next_step(self) -> Decision | None:
        with self._changed:
            if self._failure:
                raise RankLostError(f"The ranks could not agree on a step to save ({self._failure}).")
            return super().next_step()

    def close(self) -> None:
        """Ends the threads of all ranks, since no round could be completed without this one."""
        atexit.unregister(self.close)
        with self._changed:
            while not self._has_ended:
                self._begin_round(_CLOSE)

    def _begin_round(self, reason: str) -> None:
        """Gives the next round this reason, unless it has one, and waits until it is over. The caller has the lock."""
        number = self._round
        try:
            self._store.compare_set(f"{number}/reason", "", reason)
        except RuntimeError as error:
            self._end(str(error))
        self._changed.wait_for(lambda: self._has_ended or self._round > number)

    def _end(self, failure: str) -> None:
        self._failure = failure
        self._has_ended = True
        self._changed.notify_all()

    def _listen(self) -> None:
        failure = ""
        try:
            while (reason := self._next_reason()) != _CLOSE:
                with self._changed:
                    self._decide(self._highest_count() + 1, reason == _SIGNAL)
                    self._round += 1
                    self._changed.notify_all()
        except RuntimeError as error:
            failure = str(error)
        with self._changed:
            self._end(failure)

    def _next_reason(self) -> str:
        key = f"{self._round}/reason"
        while True:
            started = time.monotonic()
            try:
                self._waiting_store.wait([key], _LONGEST_WAIT)
                return str(self._waiting_store.get(key).decode())
            except RuntimeError:
                if time.monotonic() - started < _LONGEST_WAIT.total_seconds():
                    raise

    def _highest_count(self) -> int:
        store = self._waiting_store
        store.set(f"{self._round}/steps/{self.rank}", str(self._steps))
        if self.rank == 0:
            counts = store.multi_get([f"{self._round}/steps/{rank}" for rank in range(self._size)])
            store.set(f"{self._round}/highest", str(max(map(int, counts))))
        return int(store.get(f"{self._round}/highest"))


def new_agreement(participants: Participants) -> Agreement:
    """Returns the means by which these ranks choose a step. Every one of them must call it."""
    group = participants.group()
    return Agreement() if group is None else GroupAgreement(group, participants.timeout)
