"""The steps that wait on the disk for their upload. It lives on rank 0."""

import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from ckpt.core.tensors.catalog import Globals
from ckpt.runs.keeping.pruning import prune_run
from ckpt.runs.keeping.retention import Retention
from ckpt.runs.lines.history import History
from ckpt.runs.steps.records import StepRecords
from ckpt.runs.steps.run import Run

MAX_WAITING = 3  # enough to ride out a short stall of the mirror without a gap in its steps

_log = logging.getLogger("ckpt")


class Backlog:
    """Knows which steps the mirror is still to get, and prunes the root around the newest of them.

    It never asks the mirror, so a save may call it. The uploads call it from another thread.

    Args:
        is_all_due: whether every step is for the mirror, and not only those given to `add`.

    Attributes:
        turn: held by whoever removes or renames steps in the root.
    """

    def __init__(self, retention: Retention, allow: Globals, *, is_all_due: bool) -> None:
        self.turn = threading.Lock()
        self._retention = retention
        self._allow = allow
        self._records = StepRecords(allow)
        self._is_all_due = is_all_due
        self._lock = threading.Lock()  # for all below
        self._due: set[str] = set()
        self._new: set[str] = set()  # those that have become due since the last round began
        self._settled: set[str] = set()
        self._newest = ""
        self._aim = ""  # the newest step of the running round

    def add(self, name: str) -> None:
        """Makes a step due."""
        with self._lock:
            self._due.add(name)
            self._new.add(name)
            self._settled.discard(name)
            self._newest = name

    def has_news(self) -> bool:
        """Whether a step has become due that the running round does not know of."""
        return bool(self._new)

    @contextmanager
    def round(self) -> Iterator[None]:
        """Keeps the newest due step for a round, which then has one to send however long it takes to choose it."""
        with self._lock:
            self._new = set()
            self._aim = self._newest
        try:
            yield
        finally:
            self._aim = ""

    def is_for_round(self, name: str) -> bool:
        """Whether the step was due when the running round began."""
        return (self._is_all_due or name in self._due) and name not in self._new

    def note_settled(self, settled: set[str]) -> None:
        """Takes note of the steps of which the mirror needs nothing more."""
        with self._lock:
            self._settled = settled - self._new

    def prune(self, root: Run, *, in_use: Collection[str], checked: Collection[str]) -> None:
        """Prunes the root. Beyond its retention only steps in use and the newest waiting ones stay, with ancestors.

        The caller holds `turn`.
        """
        history = History([root], self._allow, records=self._records)
        finished = [step for step in history.steps() if history.save_id(step.location)]
        with self._lock:
            due = [step for step in finished if self._is_all_due or step.name in self._due]
            waiting = [step for step in due if step.name not in self._settled]
        pruned = prune_run(
            root,
            self._retention,
            self._allow,
            own_only=True,
            protected=[*in_use, self._aim, *(step.name for step in waiting[-MAX_WAITING:])],
            checked=checked,
            abandoned=[step.name for step in history.abandoned()],
        )
        for step in waiting:
            if str(step.location) in pruned.removed:
                _log.warning("The mirror is behind, so %s has been pruned without waiting for its upload.", step.name)
