"""`CheckpointManager`: a job's checkpoints as numbered folders."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import closing, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from ckpt.checkpoint.outlines import using
from ckpt.commit.job import JobOptions
from ckpt.core.errors import CheckpointError, CheckpointWarning, DamagedError, DeniedError, StorageError, UsageError
from ckpt.core.notes import Note
from ckpt.engine.ranks.hosts import require_shared
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.runs.hosts.names import Detours
from ckpt.runs.keeping.pruning import prune_run
from ckpt.runs.keeping.retention import Best, Retention
from ckpt.runs.lines.forking import JobHistory, NextSave
from ckpt.runs.resuming import StepSearch, complete_steps
from ckpt.runs.steps.patterns import step_number, writable_pattern
from ckpt.runs.sync.uploaders import Uploaders
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.training.costs import Stopwatch
from ckpt.training.loading.request import LoadRequest
from ckpt.training.loading.warm_start import Edits
from ckpt.training.managing.agreement import new_agreement
from ckpt.training.managing.disks import HostDisks
from ckpt.training.managing.mirror import Mirror
from ckpt.training.managing.origins import report_resumed
from ckpt.training.managing.resume import resume
from ckpt.training.managing.schedule import Schedule
from ckpt.training.managing.upload_team import UploadTeam
from ckpt.training.report import Report
from ckpt.training.runner import DEFAULT_TIMEOUT, Participants, Runner
from ckpt.training.saving.request import SaveOptions, SaveRequest
from ckpt.transforms.keys.renaming import Renames

T = TypeVar("T")


class CheckpointManager:
    """Saves a job's steps under one root, prunes them, and resumes from the newest. Every rank makes the same calls.

    As a context manager it waits for background work at the end.

    Args:
        pattern: their names, as "model.ckpt-{step}" or "{step:08d}". Folders of other names are left alone.
        max_to_keep: how many of the newest steps stay. By default all do.
        keep_every: each step that is a multiple of this stays too.
        keep_best: "max:METRIC" or "min:METRIC". The step that was saved or recorded with that value stays too.
        save_every: for `should_save`, a number of steps or a timedelta.
        save_on: signals that make `should_save` true. A handler that you installed earlier runs after the save.
        full_every: every so many saves, one is whole. Each of the others is a delta of the save before it.
        copies: for a root on each host's own disk: how many hosts keep each file, or all if there are fewer. Making the
            manager then waits for all ranks.
        mirror: another root, for uploads in the background. If they fall behind, some steps are skipped.
        mirror_every: uploads one in so many saves, and also the job's last save and one for a signal.
        mirror_keep: how many of the newest steps the mirror keeps. By default `max_to_keep`.
        overwrite, on_divergence, allow, memory, workers, storage_options: as for `ckpt.save`.
        process_group, timeout, collective: as for `Checkpointer`.

    Attributes:
        report: the last load's `Report`.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        pattern: str = "step-{step}",
        max_to_keep: int | None = None,
        keep_every: int | None = None,
        keep_best: str | None = None,
        save_every: int | timedelta | None = None,
        save_on: Iterable[int] = (),
        full_every: int | None = None,
        copies: int | None = None,
        mirror: PathLike | None = None,
        mirror_every: int | None = None,
        mirror_keep: int | None = None,
        overwrite: bool = False,
        on_divergence: str = "mean",
        allow: Allow = (),
        memory: int | str | None = None,
        workers: int | None = None,
        storage_options: StorageOptions = None,
        process_group: dist.ProcessGroup | None = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
        collective: bool = True,
    ) -> None:
        _check_count("full_every", full_every, of="saves")
        _check_count("mirror_every", mirror_every, of="saves")
        _check_count("copies", copies, of="hosts")
        if mirror_every is not None and not mirror:
            raise UsageError("mirror_every is the number of saves to one upload. Give mirror= too.")
        if mirror_keep is not None and not mirror:
            raise UsageError("mirror_keep is the number of steps that stay in the mirror. Give mirror= too.")
        self.report: Report | None = None
        self._pattern = writable_pattern(pattern)
        self._full_every = full_every or 1
        self._written: set[str] = set()  # the steps that pruning need not read
        self._participants = Participants(process_group=process_group, timeout=timeout, collective=collective)
        self._runner = Runner(self._participants)
        self._retention = Retention(max_to_keep, keep_every, Best.parse(keep_best))
        self._allow = resolve(allow)
        own_root = locate(root, storage_options)
        mirror_root = locate(mirror, storage_options) if mirror else None
        self._is_root_shared = False  # whether the ranks have made sure of that
        self._disks: HostDisks | None = None
        resources = Resources.of(memory, workers)
        for_copies = resources.memory // 2 if copies else 0  # they run beside an upload, which gets the rest
        if copies is not None:
            self._disks = HostDisks(
                own_root, mirror_root, self._pattern, copies=copies, allow=self._allow, memory=for_copies
            )
        self._root = self._disks.store.root if self._disks else own_root
        self._roots = [self._root]
        self._options = SaveOptions(
            overwrite=overwrite,
            on_divergence=on_divergence,
            allow=allow,
            memory=memory,
            workers=workers,
            storage_options=storage_options,
        )
        self._mirror: Mirror | None = None
        self._upload_team: UploadTeam | None = None
        if mirror_root:
            self._roots.append(mirror_root)
            for_uploads = replace(resources, memory=resources.memory - for_copies)
            uploading = JobOptions(overwrite, resources=for_uploads.between(*self._roots))
            in_mirror = self._retention if mirror_keep is None else replace(self._retention, keep=mirror_keep)
            uploaders = Uploaders(own_root, mirror_root, uploading.resources)
            self._mirror = Mirror(
                self._root,
                mirror_root,
                self._pattern,
                every=mirror_every or 1,
                retention=self._retention,
                mirror_retention=in_mirror,
                options=uploading,
                allow=self._allow,
                uploaders=uploaders,
            )
            self._upload_team = UploadTeam(self._runner, self._mirror, uploaders, timeout)
        self._job = JobHistory(
            self._roots, self._pattern, self._allow, full_every=self._full_every, overwrite=overwrite
        )
        if self._disks and self._participants.group():
            self._disks.meet(self._runner)  # so that one rank alone can ask for the steps
        # This comes last, so that a refused argument leaves no handler installed.
        self._schedule = Schedule(save_every, save_on, partial(new_agreement, self._participants))

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        with closing(self._schedule), closing(self._runner):
            if failure is None:  # after a failure on this rank alone, the others would not join a collective wait
                self.wait()
            elif self._upload_team:
                self._upload_team.leave(failure)

    def should_save(self, step: int) -> bool:
        """Returns whether `save_every` or `save_on` asks for a save now. Every rank calls it after every step.

        All ranks get the same answer. While nothing is due, it waits neither for them nor for the GPU.
        """
        return self._schedule.is_due(step)

    @property
    def preempted(self) -> bool:
        """Whether a signal has come. It turns true on all ranks together, when `should_save` asks for its save."""
        return self._schedule.preempted

    def save(self, step: int, state: Mapping[str, Any], *, metrics: Mapping[str, Any] | None = None) -> Report:
        """Saves a step, and then prunes. `metrics` are numbers for `keep_best` and `ls`."""
        report = self._run_save(self._runner.save, self._prepare_save(step, state, metrics))
        if self._disks:
            self._disks.remember_steps(self._runner)
        self._schedule.note_stored(step)
        return report

    def async_save(
        self, step: int, state: Mapping[str, Any], *, metrics: Mapping[str, Any] | None = None
    ) -> Future[Report]:
        """Does what `save` does, but returns a future once the state is copied."""
        pending = self._run_save(self._runner.async_save, self._prepare_save(step, state, metrics))
        self._schedule.note_stored(step)
        return pending

    def steps(self) -> list[int]:
        """Returns the complete steps in the root and the mirror, oldest first, without the abandoned ones.

        One rank may call it alone.
        """
        if self._disks:
            if not self._disks.has_met and self._participants.group() is None:
                self._disks.meet(self._runner)
            return self._disks.steps(self._job)
        return complete_steps(self._job.look(), self._allow)

    def wait(self) -> None:
        """Waits until the last save is stored and mirrored, and raises any background failure."""
        if self._upload_team:
            self._upload_team.wait()
        else:
            self._runner.wait()
        if self._disks:
            self._disks.wait(self._runner)

    def load(
        self,
        state: Mapping[str, Any],
        *,
        step: int | None = None,
        strict: bool = True,
        include: Iterable[str] = (),
        exclude: Iterable[str] = (),
        rename: Renames = (),
        resize: bool = False,
        drop_overflow: bool = False,
        allow: Allow | None = None,
        memory: int | str | None = None,
        workers: int | None = None,
        collective: bool | None = None,
    ) -> int | None:
        """Loads a step from the root or the mirror, and returns its number, or None in a new run.

        It skips damaged copies and steps with NaN. It raises if steps exist and none loads.

        Args:
            state: as for `ckpt.load`.
            step: the step to load. By default the newest good one. The job's next save abandons all later steps.
            strict, include, exclude, rename, resize, drop_overflow: as for `ckpt.load`.
            allow, memory, workers, collective: in place of the manager's own.
        """
        stopwatch = self._start("search")
        runner = self._runner
        if collective is not None and collective != self._participants.collective:
            runner = Runner(replace(self._participants, collective=collective))
        if runner is self._runner or (self._disks and self._participants.group() is None):
            self._open_root()
        if self._disks:
            self._disks.begin_load(runner)
        own = self._options
        allow = own.allow if allow is None else allow

        edits = Edits.of(include, exclude, rename, resize)
        needed = [] if edits else [str(name) for name in state]  # a warm start may ask for other names than were saved

        request = LoadRequest(
            path=self._root,
            state=state,
            strict=strict,
            drop_overflow=drop_overflow,
            allow=allow,
            memory=memory or own.memory,
            workers=workers or own.workers,
            storage_options=None,  # the root is open already
            edits=edits,
            stopwatch=stopwatch,
        )
        start_search = partial(self._start_search, step, needed, allow)
        with self._disks.naming_lost_hosts() if self._disks else nullcontext():
            found = resume(runner, request, self._roots, self._job, start_search)
        if self._disks and runner is self._runner:
            stopwatch.begin("replicate")
            self._disks.finish_load(runner, found.name if found else None)
        if found is None:
            return None
        self.report = runner.run_with_team(partial(report_resumed, found.report, stopwatch))
        self._schedule.note_stored(found.step)
        if self._mirror and self._upload_team and step is None and runner is self._runner:
            self._upload_team.connect()
            runner.run_on_rank0(partial(self._mirror.catch_up, self._pattern.name_of(found.step)))
        return found.step

    def _start(self, phase: str) -> Stopwatch:
        """Waits for the background save, and returns the stopwatch of a new call, in this phase."""
        stopwatch = Stopwatch()
        self._runner.start(stopwatch)
        self._runner.wait()
        stopwatch.begin(phase)
        return stopwatch

    def _start_search(self, step: int | None, names: list[str], allow: Allow) -> StepSearch:
        """Runs on rank 0. With `copies` the hosts outlast a loss, so they can do without a mirror that is down."""
        allowed = resolve(allow)
        look = partial(self._job.look, allow=None if allow is self._options.allow else allowed)
        try:
            return StepSearch(look(), step, names, allowed)
        except StorageError as error:
            if not (self._disks and self._mirror) or isinstance(error, DeniedError):  # that would not pass by itself
                raise
            return StepSearch(look([self._root]), step, names, allowed, mirror_failure=error)

    def _open_root(self) -> None:
        """Has the hosts meet, or else makes sure that all ranks see one root. Every rank must call it."""
        if self._disks:
            self._disks.meet(self._runner)
        elif not self._is_root_shared:
            self._runner.run_with_team(partial(require_shared, self._root))
            self._is_root_shared = True

    def _prepare_save(self, step: int, state: Mapping[str, Any], metrics: Mapping[str, Any] | None) -> SaveRequest:
        """Finds a step's place in the run's history, and returns the request to save it. Every rank must call it."""
        stopwatch = self._start("prepare")
        step = self._runner.run_on_all(partial(step_number, step))
        self._open_root()
        if self._upload_team:
            self._upload_team.connect()
        begun, detours = self._runner.run_on_rank0(partial(self._begin_save, step))
        for message in begun.warnings:
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        name = self._pattern.name_of(step)
        return SaveRequest(
            self._root / name,
            state,
            self._options,
            parent=self._root / begun.parent if begun.parent else None,
            metrics=metrics,
            line=begun.line,
            after_commit=partial(self._after_commit, step, stopwatch, is_urgent=self._schedule.answers_signal),
            keeps_hashes=self._full_every > 1,
            on_hosts=self._disks.new_step(name, detours) if self._disks else None,
            notes=[Note("whole", "", f"stored whole, since {begun.why_whole}")] if begun.why_whole else [],
            stopwatch=stopwatch,
        )

    def _run_save(self, run: Callable[[SaveRequest], T], request: SaveRequest) -> T:
        """A delta may read a copy of its parent that the load has not. If that is damaged, it is replaced."""
        try:
            return run(request)
        except DamagedError:
            if not (self._disks and self._disks.mend_parent(self._runner, request)):
                raise
        return run(request)

    def _begin_save(self, step: int) -> tuple[NextSave, Detours]:
        """Runs on rank 0, while training stands still."""
        with using(self._runner.outlines):
            begun = self._job.begin_save(step, self._mirror.turn if self._mirror else None)
        return begun, self._disks.begin_save(begun.line) if self._disks else Detours()

    def _after_commit(self, step: int, stopwatch: Stopwatch, *, is_urgent: bool) -> None:
        """Runs on rank 0, in the background if the save does. It prunes, and starts the upload."""
        stopwatch.begin("prune")
        self._job.note_saved(step)
        name = self._pattern.name_of(step)
        self._written.add(name)
        if self._mirror:
            self._mirror.update(name, is_urgent=is_urgent)
        elif self._retention.keep is not None:
            self._prune(step, name)
        if self._disks:
            self._disks.after_commit(self._retention, self._mirror.turn if self._mirror else nullcontext())

    def _prune(self, step: int, name: str) -> None:
        try:
            history = self._job.look([self._root])  # which opens no step that it has seen before
            prune_run(
                history.runs[0],
                self._retention,
                self._allow,
                own_only=True,
                protected=[name],
                checked=self._written,
                abandoned=[step.name for step in history.abandoned()],
            )
        except CheckpointError as error:
            warnings.warn(f"Step {step} is saved, but old steps are left: {error}", CheckpointWarning, stacklevel=1)


def _check_count(option: str, value: int | None, *, of: str) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise UsageError(f"{option} is a number of {of}, and at least 1, not {value!r}.")
