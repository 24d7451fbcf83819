"""A run's history: which line is the current one, and which steps have been abandoned.

A manager's step records its `Line` in its manifest, so a fork takes effect with the commit of its first step. A fork
that goes back is also noted in the root's `.ckpt-history`. That note is all that `ckpt rollback` writes, and it names
the abandoned steps that have no record of their own: those of other trainers, and of `ckpt.save`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ckpt.core.background import overlapped
from ckpt.core.errors import parsing
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.lines import Fork, Line
from ckpt.formats.names import SCRATCH, is_scratch, name_before_abandoning, new_save_id
from ckpt.runs.steps.records import StepRecords
from ckpt.runs.steps.run import Run, SavedStep, oldest_first
from ckpt.storage.location import Location

HISTORY = f"{SCRATCH}history"
_MAX_NOTE_BYTES = 64 << 20


class ForkNote(msgspec.Struct, frozen=True):
    """A root's note of a fork that went back. `left` has the ids of its abandoned steps without a record, by step."""

    line: Line
    left: dict[int, list[str]] = {}


class Base(NamedTuple):
    """The step that a job goes on from: its number, its id, and the line that it was saved on, if it records one."""

    number: int
    save_id: str
    line: Line | None


class History:
    """One look at the steps of a run, in one root or in several.

    Args:
        runs: a look at each root, the nearest first. A mirror, or the destination of a sync, comes last.
        is_one_run: whether the roots are known to be one job's, as a manager's are. Otherwise a root that holds
            another run than the first is judged by itself.
        records: those of an earlier look, which spare reading the unchanged steps again.

    Attributes:
        line: the current line, or None if nothing records one.
    """

    def __init__(
        self, runs: Sequence[Run], allow: Globals, *, is_one_run: bool = False, records: StepRecords | None = None
    ) -> None:
        self.runs = runs
        self._is_one_run = is_one_run
        self._records = records or StepRecords(allow)
        self._steps = {run.root: oldest_first([*run.steps, *_set_aside(run)]) for run in runs}
        self._by_location = {step.location: step for steps in self._steps.values() for step in steps}
        self._by_number: dict[int, list[SavedStep]] = {}
        for step in self._by_location.values():
            self._by_number.setdefault(step.number, []).append(step)
        self._notes = {run.root: _read_notes(run.root) for run in runs}
        locations = list(self._by_location)
        requests = max(run.root.requests for run in runs)
        self._saved_on = dict(zip(locations, overlapped(self._records.line, locations, requests)))

        self._known = {run.root: self._lines_in(run) for run in runs}
        own = {root: max(lines, key=_age, default=None) for root, lines in self._known.items()}
        first = next(filter(None, own.values()), None)
        strangers = {root: line for root, line in own.items() if first and line and line.run != first.run}
        self._strangers = {} if is_one_run else strangers
        latest = [line for root, line in own.items() if line and root not in self._strangers]
        # Jobs on two disks may have gone on without seeing each other. The one that has reached the mirror came later,
        # or else the other would have seen it there.
        self.line = max(latest, key=lambda line: (line.times_back, line.continues(latest[-1])), default=None)

    def steps(self, root: Location | None = None) -> list[SavedStep]:
        """Returns the steps of the current line in a root or in all, complete or not, oldest first."""
        return [step for step in self.all_steps(root) if not self.is_abandoned(step.location)]

    def abandoned(self, root: Location | None = None) -> list[SavedStep]:
        """Returns the abandoned steps, oldest first. Those that have given up their name are among them."""
        return [step for step in self.all_steps(root) if self.is_abandoned(step.location)]

    def all_steps(self, root: Location | None = None) -> list[SavedStep]:
        """Returns the steps of all lines, oldest first."""
        return self._steps[root] if root else oldest_first(self._by_location.values())

    def save_id(self, location: Location) -> str:
        """Returns the id that a step has in every root. It is empty if the step does not open."""
        return self._records.save_id(location)

    def recorded_id(self, location: Location) -> str:
        """Returns the id of one of the steps if a manager has saved it, and otherwise nothing. It reads nothing."""
        return self.save_id(location) if self._saved_on[location] else ""

    def latest_abandoned(self, number: int) -> list[SavedStep]:
        """Returns the copies of the abandoned step with this number. Of several such steps, the last one counts."""
        steps = [step for step in self._by_number.get(number, []) if self.is_abandoned(step.location)]
        ages = {step: _age(line) for step in steps if (line := self._saved_on[step.location])}
        latest = max(ages.values(), default=None)
        return [step for step in steps if ages.get(step) == latest]

    def base(self, step: SavedStep) -> Base:
        return Base(step.number, self.save_id(step.location), self._saved_on[step.location])

    def is_abandoned(self, location: Location) -> bool:
        """Whether a fork has left the step at this place behind. One that does not open is never known to be."""
        step = self._by_location.get(location)
        line = self._strangers.get(location.parent, self.line)
        if step is None or line is None:
            return False
        saved_on = self._saved_on[location]
        if saved_on is None and self._is_left(step, line):
            return True
        if saved_on is not None and not line.includes(saved_on, step.number):
            return True
        return self._is_one_run and self._is_replaced(step, line)

    def fork(self, after: int, *, goes_back: bool, start: Line | None) -> Line:
        """Returns a line that is later than all known ones, and follows `start` up to a step. Nothing is written."""
        known = [line for lines in self._known.values() for line in lines]
        known += [start] if start else []
        run = start or self.line
        return Line(
            run=run.run if run else new_save_id(),
            forks=(*(start.forks if start else ()), Fork(new_save_id(), after, goes_back)),
            times_back=max((line.times_back for line in known), default=0) + goes_back,
            serial=max((line.serial for line in known), default=0) + 1,
        )

    def line_through(self, base: Base) -> Line | None:
        """Returns the line to fork from at a step: the current one, unless that has abandoned the step."""
        if base.line:
            return self.line if self.line and self.line.includes(base.line, base.number) else base.line
        copies = [step for step in self._by_number.get(base.number, []) if self.save_id(step.location) == base.save_id]
        return None if any(self.is_abandoned(step.location) for step in copies) else self.line

    def adopt(self, line: Line) -> None:
        """Takes a new fork for the current line, in this look only."""
        self.line = line

    def write_forks(self, root: Location) -> None:
        """Notes in one of the roots the last fork that went back, so that the root alone tells what is abandoned.

        Whoever copies steps to a root calls this first. It writes nothing if the root has that note, or another run.
        """
        line = self.line
        backward = [index for index, fork in enumerate(line.forks) if fork.goes_back] if line else []
        if line is None or not backward or root in self._strangers:
            return
        # The forks after it count only where they have a step, since they were not meant to leave anything behind.
        noted = msgspec.structs.replace(line, forks=line.forks[: backward[-1] + 1], serial=0)
        if noted.id in self._notes[root]:
            return
        left: dict[int, list[str]] = {}
        for step in self.abandoned():
            if self._saved_on[step.location] is None:
                left.setdefault(step.number, []).append(self.save_id(step.location))
        note = ForkNote(noted, left)
        (root / HISTORY / f"fork-{noted.id}.json").write_bytes(msgspec.json.encode(note))
        self._notes[root][noted.id] = note

    def _lines_in(self, run: Run) -> list[Line]:
        saved_on = (self._saved_on[step.location] for step in self._steps[run.root])
        noted = (note.line for note in self._notes[run.root].values() if run.id in (None, note.line.run))
        return [*filter(None, saved_on), *noted]

    def _is_left(self, step: SavedStep, line: Line) -> bool:
        """Whether a step without a record was there before a fork that went back behind it."""
        backward = [fork for fork in line.forks if fork.goes_back]
        notes = [own[fork.id] for own in self._notes.values() for fork in backward if fork.id in own]
        left = {save_id for note in notes for save_id in note.left.get(step.number, [])}
        may_be_older = self._precedes_fork(step, backward)
        save_id = self.save_id(step.location) if left or may_be_older else ""
        if not save_id:
            return False
        copies = [other for other in self._by_number[step.number] if self.save_id(other.location) == save_id]
        return save_id in left or all(self._precedes_fork(copy, backward) for copy in copies)

    def _precedes_fork(self, step: SavedStep, backward: Sequence[Fork]) -> bool:
        """Whether it lies beyond a fork of which its root has not heard, as on an old disk that comes back."""
        for fork in reversed(backward):
            if fork.id in self._notes[step.location.parent]:
                break
            if step.number > fork.after:
                return True
        return False

    def _is_replaced(self, step: SavedStep, line: Line) -> bool:
        """Whether a later job of the line has saved this step again, in another root."""
        own = self._saved_on[step.location]
        for other in self._by_number[step.number]:
            saved_on = self._saved_on[other.location]
            if saved_on is None or other.location.parent == step.location.parent:
                continue
            if line.includes(saved_on, step.number) and len(saved_on.forks) > (len(own.forks) if own else 0):
                return bool(self.save_id(step.location))
        return False


def _age(line: Line) -> tuple[int, int, int, str]:
    """Orders the lines of one root. The id only makes every reader decide alike."""
    return line.times_back, line.serial, len(line.forks), line.id


def _set_aside(run: Run) -> list[SavedStep]:
    """Returns the steps that `free_name` has moved."""
    steps = []
    for name in run.others:
        earlier = name_before_abandoning(name)
        positions = [pattern.position(earlier) for pattern in run.patterns] if earlier else []
        position = next((position for position in positions if position is not None), None)
        if position is not None:
            steps.append(SavedStep(position, run.root / name))
    return steps


def _read_notes(root: Location) -> dict[str, ForkNote]:
    """Returns a root's notes by the id of their fork."""
    notes = {}
    for name in (root / HISTORY).children():
        if not is_scratch(name):
            file = root / HISTORY / name
            with parsing(file):
                note = msgspec.json.decode(file.read_bytes(_MAX_NOTE_BYTES), type=ForkNote)
            notes[note.line.id] = note
    return notes
