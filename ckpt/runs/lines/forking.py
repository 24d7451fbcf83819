"""Where a job stands in its run's history, and what its next save does to that history."""

import logging
from collections.abc import Collection, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ckpt.checkpoint.outlines import forget
from ckpt.checkpoint.status import Committed, Incomplete, Unreadable
from ckpt.core import background
from ckpt.core.errors import CheckpointError, DamagedError, StorageError, some
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.lines import Line
from ckpt.formats.names import name_before_abandoning
from ckpt.runs.lines.history import Base, History
from ckpt.runs.lines.leftovers import Leftovers
from ckpt.runs.lines.moving import free_name, restore_names
from ckpt.runs.steps.health import HealthCheck
from ckpt.runs.steps.patterns import StepPattern
from ckpt.runs.steps.records import StepRecords
from ckpt.runs.steps.run import Run, SavedStep
from ckpt.storage.location import Location

_PATIENCE_SECONDS = 1

_log = logging.getLogger("ckpt")


class NextSave(NamedTuple):
    """What all ranks need to know of a save: its line, the name of its parent if it is a delta, and warnings.

    `why_whole` is the reason if a delta was due, and the save has no parent all the same.
    """

    line: Line
    parent: str | None
    warnings: list[str]
    why_whole: str = ""


class _Parent(NamedTuple):
    """The name of a save's parent, or the reason why a delta that is due cannot have one."""

    name: str | None = None
    why_none: str = ""


class JobHistory:
    """One job's place in its run. It lives on rank 0, and its calls never overlap.

    A fork takes effect with the commit of its first step, so a save that fails or is killed abandons nothing.

    Args:
        roots: the job's own root, and then its mirror.
        full_every: the length of a chain of deltas, with its whole checkpoint.
        overwrite: whether a save may replace a step of the current line.
    """

    def __init__(
        self, roots: Sequence[Location], pattern: StepPattern, allow: Globals, *, full_every: int, overwrite: bool
    ) -> None:
        self._roots = roots
        self._pattern = pattern
        self._allow = allow
        self._full_every = full_every
        self._overwrite = overwrite
        self._records = StepRecords(allow)
        self._base: Base | None = None  # the step that was loaded or saved last
        self._line: Line | None = None  # that of the last save
        self._at_load: History | None = None  # until the next save
        self._partial: set[Location] = set()
        self._begun: tuple[History, Leftovers] | None = None

    def look(self, roots: Sequence[Location] | None = None, allow: Globals | None = None) -> History:
        """Returns the history in these roots, by default in all. `allow` stands in for the job's own."""
        runs = [Run(root, [self._pattern]) for root in roots or self._roots]
        records = self._records if allow is None else None
        return History(runs, self._allow if allow is None else allow, is_one_run=True, records=records)

    def note_loaded(self, history: History, step: SavedStep, partial: Collection[SavedStep]) -> None:
        """Remembers the step that the job goes on from. `partial` are later ones that hold only a part of its state."""
        self._base = history.base(step)
        self._at_load = history
        self._partial = {one.location for one in partial}

    def note_new_run(self, history: History) -> None:
        """Remembers the look of a load that has found no step to go on from."""
        self._at_load = history

    def begin_save(self, step: int, turn: AbstractContextManager[object] | None) -> NextSave:
        """Chooses a step's line and parent, and frees its name. `turn` keeps other pruning away meanwhile."""
        history = self._look_before_save()
        warnings: list[str] = []
        line = self._line_for(step, history, warnings)
        history.adopt(line)
        root = self._roots[0]
        if self._make_room(root / self._pattern.name_of(step), history, turn or nullcontext(), warnings):
            history = self.look([root])
            history.adopt(line)
        self._begun = history, Leftovers(history, root, step, self._allow, after_restart=self._line is None)
        parent = self._parent_for(step, history)
        return NextSave(line, parent.name, warnings, why_whole=parent.why_none)

    def note_saved(self, step: int) -> None:
        """Takes note of the commit of the save that was begun last. It never raises, since the step is saved."""
        assert self._begun
        history, leftovers = self._begun
        self._line = history.line
        self._base = Base(step, "", history.line)
        self._at_load = None
        self._partial = set()
        try:
            history.write_forks(self._roots[0])
            leftovers.remove()
        except CheckpointError as error:
            _log.warning("Step %s is saved, and %s will be tidied after the next: %s", step, self._roots[0], error)

    def _make_room(
        self, folder: Location, history: History, turn: AbstractContextManager[object], warnings: list[str]
    ) -> bool:
        """Frees the name of a new step. Returns whether other steps have got theirs back, which outdates `history`."""
        root = folder.parent
        # This also reads the ids of the steps without a record, which the fork's note needs once they have moved.
        is_abandoned = any(step.location == folder for step in history.abandoned(root))
        problem = "" if is_abandoned or self._overwrite else _damage(folder, self._allow)
        has_moved_steps = any(name_before_abandoning(step.name) for step in history.steps(root))
        if not (is_abandoned or problem or has_moved_steps):
            return False
        with turn:
            # Whoever had the turn may have pruned it.
            if is_abandoned and folder.info():
                _log.info("The abandoned %s has been moved to %s.", folder, free_name(folder, history))
            elif problem and folder.info():
                moved = free_name(folder, history)
                warnings.append(f"{folder} was in the way, and has been moved to {moved}: {problem}")
            return restore_names(root, history, self._allow)

    def _look_before_save(self) -> History:
        """Only the first save after a start or a load asks the mirror, and none fails for want of it."""
        if self._line and self._at_load is None:
            return self.look(self._roots[:1])
        try:
            if self._at_load is None or len(self._roots) == 1:
                return self.look()
            # The load has seen the mirror, and training does not wait long for what may have happened there since.
            return background.start(self.look).result(_PATIENCE_SECONDS)
        except (StorageError, futures.TimeoutError):
            return self._at_load or self.look(self._roots[:1])

    def _line_for(self, step: int, history: History, warnings: list[str]) -> Line:
        base = self._base
        start = history.line_through(base) if base else history.line
        on_line = history.steps()
        after = min(base.number, step) if base else step
        partial = [one.number for one in on_line if one.location in self._partial and after < one.number < step]
        later = [one for one in on_line if one.number > after and one.number not in partial]
        numbers = sorted({one.number for one in later if history.save_id(one.location)})
        is_off_line = history.line is not None and (start is None or start.id != history.line.id)
        if not numbers and not is_off_line:
            if self._line and start and start.id == self._line.id:
                return self._line
            return history.fork(max([after, *partial]), goes_back=False, start=start)

        if numbers:
            message = (
                f"This save of step {step} abandons what was saved earlier as {some(numbers, 5)}. "
                "`ckpt rollback` undoes that."
            )
            if self._at_load and base:
                _log.warning("%s", message)
            else:  # the job has not asked for an earlier step, so this may be a mistake
                warnings.append(message)
        return history.fork(min(after, step - 1), goes_back=True, start=start)

    def _parent_for(self, step: int, history: History) -> _Parent:
        """Returns the step that the job has loaded or saved last, if the new one is to be its delta."""
        if self._full_every == 1:
            return _Parent()
        last = self._base.number if self._base else None
        named = history.runs[0].steps
        earlier = [one for one in named if one.number < step and last in (None, one.number)]
        earlier = [one for one in earlier if not history.is_abandoned(one.location)]
        if not earlier:
            if last is None:
                return _Parent()
            return _Parent(why_none=f"the job goes on from step {last}, which is no earlier step in the root")
        parent = earlier[-1].location
        if parent.store.is_link(parent.path):
            # The delta would name the link's target, which no copy of the run has.
            return _Parent(why_none=f"{parent.name} is a link")
        forget(parent)  # no delta may build on metadata that nobody has read back
        health = HealthCheck(self._allow).of(parent)
        if health.problem or not isinstance(health.status, Committed):
            return _Parent(why_none=f"{parent.name} cannot be a parent: {health.problem}")
        manifest = health.status.source.manifest
        depth = manifest.delta.depth if manifest and manifest.delta else 0
        return _Parent(parent.name if depth + 1 < self._full_every else None)


def _damage(folder: Location, allow: Globals) -> str:
    """Says why a step is one that resuming passes over, and that a save would refuse to replace. Empty if it is not."""
    health = HealthCheck(allow).of(folder)
    status = health.status
    if isinstance(status, Unreadable):
        return health.problem if isinstance(status.error, DamagedError) else ""
    if isinstance(status, Incomplete):
        return "" if status.is_ours else health.problem
    return health.problem if isinstance(status, Committed) else ""
