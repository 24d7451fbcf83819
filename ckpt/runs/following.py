"""`follow`: the steps of a run as they appear, for evaluators and servers."""

import logging
import math
import time
import warnings
from collections.abc import Generator
from contextlib import ExitStack
from datetime import timedelta

from ckpt.checkpoint.files import is_host_root
from ckpt.checkpoint.status import Committed
from ckpt.core.errors import (
    CheckpointWarning,
    DeniedError,
    IncompleteError,
    MissingFileError,
    SourceChangedError,
    StorageError,
    UsageError,
)
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.runs.keeping.renewing import RenewedHold
from ckpt.runs.lines.cursor import Cursor
from ckpt.runs.lines.history import HISTORY, History
from ckpt.runs.listing import StepSummary, summarize
from ckpt.runs.recording import being_read
from ckpt.runs.steps.health import Health, HealthCheck
from ckpt.runs.steps.patterns import StepPattern, parse_pattern
from ckpt.runs.steps.recorded_metrics import RecordedMetrics
from ckpt.runs.steps.records import StepRecords
from ckpt.runs.steps.run import Run, SavedStep, files_of, find_run
from ckpt.runs.sync.looks import is_being_written
from ckpt.storage.location import Location, PathLike, StorageOptions, locate
from ckpt.storage.store import Info

_DISK_SECONDS = 0.2  # between two polls
_BUCKET_SECONDS = 2.0
_FULL_LOOK_SECONDS = 60  # for what no poll shows, such as an older step that has been mended
_WATCHED_STEPS = 3

_log = logging.getLogger("ckpt")


def follow(
    root: PathLike,
    *,
    timeout: timedelta | float | None = None,
    interval: timedelta | float | None = None,
    pattern: str | None = None,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> Generator[StepSummary, None, None]:
    """Yields a run's newest good step, and then each later one that still exists, also after a rollback.

    The step is safe from pruning while the loop's body runs. That needs write access to the root; without it, `follow`
    warns.

    Args:
        root: the run's folder. It need not exist yet.
        timeout: how long to wait for a step before the loop ends: a timedelta, or seconds.
        interval: the time between looks, likewise. By default 0.2 seconds on a disk, and 2 in a bucket.
        pattern: the steps' names, as "model.ckpt-{step}". By default `step-N`, or else the names of known trainers.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    location = locate(root, storage_options)
    patience = _seconds("timeout", timeout, default=math.inf)
    pause = _seconds("interval", interval, default=_BUCKET_SECONDS if location.is_remote else _DISK_SECONDS)
    if not 0 < pause < math.inf:
        raise UsageError(f"interval must be above zero and finite, not {interval!r}.")
    step_pattern = None if pattern is None else parse_pattern(pattern)
    return _Follower(location, step_pattern, resolve(allow)).steps(patience, pause)


def _seconds(name: str, value: timedelta | float | None, *, default: float) -> float:
    if value is None:
        return default
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, (int, float)) or not seconds >= 0:
        raise UsageError(f"{name} is a timedelta or a number of seconds from 0, not {value!r}.")
    return seconds


class _Follower:
    """One loop over a run. While it waits it only polls a few listings, however many steps the run has."""

    def __init__(self, root: Location, pattern: StepPattern | None, allow: Globals) -> None:
        self._root = root
        self._pattern = pattern
        self._allow = allow
        self._records = StepRecords(allow)
        self._cursor: Cursor | None = None
        self._watched: list[Location] = []  # the steps whose files a poll lists
        self._polled: object = None  # what a poll showed before the last look that found nothing
        self._looked_at = -math.inf
        self._not_good: dict[Location, dict[str, Info]] = {}  # the files of the steps that reading has ruled out
        self._said: set[str] = set()

    def steps(self, patience: float, pause: float) -> Generator[StepSummary, None, None]:
        while True:
            with ExitStack() as held:
                summary = self._wait(held, time.monotonic() + patience, pause)
                if summary is None:
                    return
                yield summary

    def _wait(self, held: ExitStack, deadline: float, pause: float) -> StepSummary | None:
        """Returns the next step, with its hold in `held`. A store that fails is tried again until the deadline."""
        self._polled = None
        while True:
            is_last_try = time.monotonic() >= deadline
            try:
                polled = self._poll()
                if is_last_try or polled != self._polled or time.monotonic() - self._looked_at > _FULL_LOOK_SECONDS:
                    self._polled = polled
                    self._looked_at = time.monotonic()
                    summary = self._look(held)
                    if summary:
                        return summary
            except StorageError as error:
                if is_last_try or isinstance(error, DeniedError):
                    raise
                self._polled = None
                self._log_once(f"{error} It will be tried again.")
            if is_last_try:
                if self._cursor is None:
                    _log.warning("No good step has appeared in %s. `ckpt ls` shows what it holds.", self._root)
                return None
            time.sleep(max(0, min(pause, deadline - time.monotonic())))

    def _poll(self) -> object:
        """Returns something that changes with a new step, a commit or a rollback."""
        steps = [files_of(step) for step in self._watched]
        return self._root.children(), (self._root / HISTORY).children(), steps

    def _look(self, held: ExitStack) -> StepSummary | None:
        history = History([self._find_run()], self._allow, records=self._records)
        current = history.steps()
        self._watched = [step.location for step in current[-_WATCHED_STEPS:]]
        candidates = self._cursor.next_steps(history) if self._cursor else current[::-1]
        for step in candidates:
            with ExitStack() as attempt:
                try:
                    summary = self._take(step, history, attempt)
                except (IncompleteError, MissingFileError):
                    self._polled = None  # a prune has come first, and may yet yield to the hold
                    continue
                except SourceChangedError:  # `history` knows another save, or none; it must not be passed over
                    self._records = StepRecords(self._allow)
                    self._polled = None
                    return None
                if summary:
                    held.push(attempt.pop_all())
                    return summary
        return None

    def _find_run(self) -> Run:
        try:
            run = find_run(self._root, self._pattern, self._allow)
        except MissingFileError as error:  # nothing matches the pattern so far
            if self._pattern is None:
                raise
            self._log_once(str(error))
            run = Run(self._root, [self._pattern])
        if len(run.patterns) > 1:
            raise UsageError(run.doubt(self._allow))
        if not run.steps and run.has_own_save():
            raise UsageError(f"{self._root} is one checkpoint. Give the folder above it.")
        if is_host_root(self._root):
            self._log_once(f"{self._root} is one host's root, and may have only parts of steps. Follow the mirror.")
        return run

    def _take(self, step: SavedStep, history: History, held: ExitStack) -> StepSummary | None:
        """Holds a step if it is good, and moves the cursor there."""
        location = step.location
        files = files_of(location)
        is_newest = location == self._watched[-1]
        if self._not_good.get(location) == files or (is_newest and is_being_written(files)):
            return None
        if not HealthCheck(self._allow).of(location).is_good:
            return None

        save_id = history.save_id(location)
        self._hold(location, save_id, held)
        # Only what is seen under the hold is sure to stay so.
        health = self._health(location)
        if not health.is_good:
            self._not_good[location] = files
            return None
        if StepRecords(self._allow).save_id(location) != save_id:
            raise SourceChangedError(f"{location} has been saved since the run was looked at.")
        summary = summarize(step, health, history, RecordedMetrics([self._root], history.save_id))
        held.enter_context(being_read(location, save_id))
        self._cursor = Cursor(step, save_id, files, history.line)
        return summary

    def _health(self, step: Location) -> Health:
        """Our own saves have looked for NaN, and their reader checks the checksums. Another writer's step is read."""
        check = HealthCheck(self._allow)
        health = check.of(step)
        manifest = health.status.source.manifest if isinstance(health.status, Committed) else None
        if manifest and manifest.non_finite is not None:
            return health
        return check.read(step, record=False)

    def _hold(self, step: Location, save_id: str, held: ExitStack) -> None:
        """Tries at every step, since a full disk or a missing right may not last."""
        hold = RenewedHold(step, save_id)
        try:
            hold.take()
        except StorageError as error:
            warning = f"{self._root} is followed without holds, so pruning may remove a step while it is read"
            if warning not in self._said:
                self._said.add(warning)
                message = f"{warning}: {error} Allow this process to write there, or keep more steps."
                warnings.warn(message, CheckpointWarning, stacklevel=1)
        else:
            held.callback(hold.release)

    def _log_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.warning("%s", message)
