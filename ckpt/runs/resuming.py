"""Which copy of which step a job resumes from."""

import posixpath
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ckpt.checkpoint.registry import markers_in
from ckpt.checkpoint.status import Committed, HostPart, Unreadable
from ckpt.core.errors import (
    CheckpointError,
    DamagedError,
    IncompleteError,
    MissingFileError,
    SourceChangedError,
    StorageError,
    UsageError,
    some,
)
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.manifest import READABLE_COPY
from ckpt.runs.keeping.retention import Contents, top_level_name
from ckpt.runs.lines.history import History
from ckpt.runs.lines.mending import mend
from ckpt.runs.steps.health import Health, HealthCheck, record_failure
from ckpt.runs.steps.run import Run, SavedStep, families_in, files_of
from ckpt.storage.location import Location

COPY_FAILURES = (DamagedError, StorageError, SourceChangedError)  # another copy may load; after any other, none would


class FoundStep(NamedTuple):
    """A copy to load, in a form that can be sent to other ranks.

    Attributes:
        root: an index into the roots that were searched.
        names: its top-level names.
        lacks: the keys that it does not have, and that a failed load before it may have written.
    """

    step: int
    root: int
    name: str
    names: Sequence[str]
    lacks: Sequence[str]


class StepSearch:
    """Walks the current line from its head, and each step's copies from the nearest. It runs on rank 0.

    Call `next`, load what it returns, and after a failure call `note_failure` and `next` again.

    Args:
        wanted: the only step to consider, or None for all. It may be abandoned, or hold NaN.
        names: the job's top-level names. A step that lacks some comes after the older ones that have them all.
        mirror_failure: why the history lacks the mirror. It is raised unless the root's newest finished step loads.

    Attributes:
        found: the copy that `next` has returned last.
        partial: the steps that were passed over for lacking such names.
    """

    def __init__(
        self,
        history: History,
        wanted: int | None,
        names: Collection[str],
        allow: Globals,
        *,
        mirror_failure: StorageError | None = None,
    ) -> None:
        self.history = history
        self.found: SavedStep | None = None
        self.partial: list[SavedStep] = []
        self._wanted = wanted
        self._needed = Contents(frozenset(map(top_level_name, names)))
        self._allow = allow
        self._roots = [run.root for run in history.runs]
        self._check = HealthCheck(allow)
        self._warnings: list[str] = []
        if mirror_failure:
            self._warnings.append(
                "The job goes on without the mirror, and so without any step or rollback that only the mirror has: "
                f"{mirror_failure}"
            )
        self._mirror_failure = mirror_failure
        self._problems: list[str] = []
        self._failure: CheckpointError | None = None
        self._obstacle: CheckpointError | None = None
        self._touched: set[str] = set()
        self._candidates = self._search()

    def next(self) -> tuple[FoundStep | None, list[str]]:
        """Returns the next copy to try, or None in a new run, and warnings. Raises if steps exist and none is left."""
        step, status = next(self._candidates, (None, None))
        warnings = self._warnings
        self._warnings = []
        self.found = step
        if step is None or status is None:
            self._require_new_run()
            return None, warnings
        keys = status.source.catalog.entries
        lacks = sorted(self._touched.difference(keys))
        self._touched.update(keys)
        names = sorted(Contents.of(status).names)
        return FoundStep(step.number, self._roots.index(step.location.parent), step.name, names, lacks), warnings

    def note_failure(self, error: CheckpointError) -> None:
        """Takes note that the copy has not loaded, with one of `COPY_FAILURES`."""
        self._failure = error

    def _search(self) -> Iterator[tuple[SavedStep, Committed]]:
        for copies in self._copies_by_step():
            for step in copies:
                yield from self._attempts(step, self._needed)
            # The step may be sound. To go on from an older one would lose the progress that it holds.
            if self._obstacle and not self.partial:
                raise self._obstacle
        partial = self.partial
        self.partial = []
        self._warnings = [message for message in self._problems if message in self._warnings]
        for step in partial:
            yield from self._attempts(step, Contents())

    def _copies_by_step(self) -> list[list[SavedStep]]:
        """Returns the newest step's copies first. In one root, that with the name that the pattern gives is first."""
        pattern = self.history.runs[0].patterns[0]
        steps = [step for step in self.history.steps() if self._wanted in (None, step.number)]
        if self._wanted is not None and not any(self.history.save_id(step.location) for step in steps):
            steps += self.history.latest_abandoned(self._wanted)

        def order(step: SavedStep) -> tuple[int, int, bool]:
            return -step.number, self._roots.index(step.location.parent), step.name != pattern.name_of(step.number)

        return [list(copies) for _, copies in groupby(sorted(steps, key=order), key=lambda step: step.number)]

    def _attempts(self, step: SavedStep, needed: Contents) -> Iterator[tuple[SavedStep, Committed]]:
        """Yields a copy if it is worth loading, and once more if that has failed and it could be mended."""
        health = self._health(step)
        if health.problem and self._mend(step, health.problem, from_failed=not health.has_failed):
            health = self._health(step)
        if not self._is_worth_loading(step, health, needed):
            return
        assert isinstance(health.status, Committed)
        yield step, health.status
        if self._is_damage(step) and self._mend(step, str(self._failure), from_failed=True):
            yield step, health.status
            self._is_damage(step)
        self._pass_over(step, str(self._failure))

    def _health(self, step: SavedStep) -> Health:
        """Reads the values of a step whose save has not looked for NaN, as another library's has not."""
        health = self._check.of(step.location)
        manifest = health.status.source.manifest if isinstance(health.status, Committed) else None
        if self._wanted is not None or not health.is_good or (manifest and manifest.non_finite is not None):
            return health
        return HealthCheck(self._allow, checked=[step.location]).read(step.location)

    def _is_worth_loading(self, step: SavedStep, health: Health, needed: Contents) -> bool:
        status = health.status
        if isinstance(status, Unreadable) and not isinstance(status.error, DamagedError):
            self._obstacle = status.error
        if isinstance(status, HostPart):
            self._obstacle = status.error
        if not isinstance(status, Committed) or (health.problem and self._wanted is None):
            self._pass_over(step, health.problem)
            return False
        non_finite = f"NaN or infinity in {some(health.non_finite, 3)}."
        if health.non_finite and self._wanted is None:
            self._pass_over(step, f"it holds {non_finite}", is_of_copy=False)
            return False
        lacking = Contents.of(status).lacks(needed)
        if lacking:
            self.partial.append(step)
            self._warnings.append(f"Step {step.number} is passed over: it has no {some(lacking)}.")
            return False
        if health.non_finite:
            self._warnings.append(f"Step {step.number} holds {non_finite}")
        return True

    def _is_damage(self, step: SavedStep) -> bool:
        """Whether the last failure lies in the copy's bytes. If so it is recorded, unless the metadata shows it."""
        failure = self._failure
        if isinstance(failure, DamagedError) and not isinstance(failure, IncompleteError):
            record_failure(step.location, str(failure), self._allow)
            return True
        # A store that fails, or a rank that misses a file which is there, says nothing against the step.
        self._check = HealthCheck(self._allow)
        if not self._check.of(step.location).problem:
            self._obstacle = failure
            return False
        return True

    def _mend(self, step: SavedStep, problem: str, from_failed: bool) -> bool:
        mended = mend(step.location, self.history, self._allow, from_failed=from_failed)
        if mended:
            self._check = HealthCheck(self._allow)
            self._warnings.append(f"{some(mended, 3)} was damaged, and has been restored from another copy: {problem}")
        return bool(mended)

    def _pass_over(self, step: SavedStep, problem: str, is_of_copy: bool = True) -> None:
        if is_of_copy and self._mirror_failure and _was_finished(step.location):
            raise self._mirror_failure  # the mirror may have a sound copy
        where = f" in {step.location.parent}" if is_of_copy and len(self._roots) > 1 else ""
        message = f"Step {step.number}{where} is passed over: {problem}"
        if message not in self._problems:
            self._problems.append(message)
            self._warnings.append(message)

    def _require_new_run(self) -> None:
        """Raises unless no step has ever been finished here. A job that starts afresh would hide that work is lost."""
        if self._mirror_failure:
            raise self._mirror_failure
        run = self.history.runs[0]
        problems = " ".join(self._problems[:3])
        if not run.steps and markers_in(run.others):
            raise UsageError(f"{run.root} is one checkpoint. Give the folder above it, or use ckpt.load.")
        if self._wanted is not None:
            error_type = type(self._failure) if self._failure else MissingFileError
            raise error_type(problems or f"{run.root} has no step {self._wanted}. `ckpt ls` lists them.")
        if self.history.line or any(_was_finished(step.location) for step in self.history.all_steps()):
            raise DamagedError(
                f"No step of the run in {run.root} can be resumed from. {problems or 'Its current line has none.'} "
                "A step with NaN loads by its number, with load(state, step=N). To start afresh, use another folder."
            )
        for run in self.history.runs:
            _refuse_other_names(run, self._allow)


def _was_finished(step: Location) -> bool:
    """The manifest's readable copy is written after the commit, so it shows a step that has lost its metadata."""
    names = [posixpath.basename(name) for name in files_of(step)]
    return bool(markers_in(names)) or READABLE_COPY in names


def _refuse_other_names(run: Run, allow: Globals) -> None:
    for family in families_in(run.root, run.others, allow):
        names = some((step.name for step in Run(run.root, [family], children=run.others).steps), 3)
        raise UsageError(
            f"{run.root} has no step by the pattern {run.patterns[0].text!r}, but it has {names}. To resume from "
            "those, give the manager their `pattern`, or use ckpt.load. To start afresh, give it another folder."
        )


def complete_steps(history: History, allow: Globals) -> list[int]:
    """Returns the numbers of the current line's steps that have a copy with no known damage, oldest first."""
    check = HealthCheck(allow)
    numbers: set[int] = set()
    for step in history.steps():
        if step.number not in numbers and not check.of(step.location).problem:
            numbers.add(step.number)
    return sorted(numbers)
