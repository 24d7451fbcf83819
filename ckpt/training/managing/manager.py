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

from ckpt.checkpoint.status import Lineage
from ckpt.commit.job import JobOptions
from ckpt.core.errors import CheckpointError, CheckpointWarning, UsageError
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.runs.pruning import prune_run
from ckpt.runs.resuming import abandon_non_finite, complete_steps, make_way, newest_step, parent_for
from ckpt.runs.retention import Best, Retention
from ckpt.runs.run import Run
from ckpt.runs.step_patterns import writable_pattern
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.training.checkpointer import DEFAULT_TIMEOUT, Checkpointer
from ckpt.training.loading.job import LoadRequest
from ckpt.training.loading.warm_start import Edits
from ckpt.training.managing.mirror import Mirror
from ckpt.training.managing.schedule import Schedule
from ckpt.training.report import Report
from ckpt.training.saving.job import SaveRequest
from ckpt.transforms.keys.renaming import Renames

T = TypeVar("T")


class CheckpointManager:
    """Saves a job's steps under one root, prunes them, and resumes from the newest. Every rank makes the same calls.

    As a context manager it waits for background work at the end.

    Args:
        root: the folder for the steps, or its URL.
        pattern: their names, as "model.ckpt-{step}" or "{step:08d}". Folders of other names are left alone.
        max_to_keep: how many of the newest steps stay. By default all do.
        keep_every: each step that is a multiple of this stays too.
        keep_best: "max:METRIC" or "min:METRIC". The step that was saved with that value stays too.
        save_every: for `should_save`, a number of steps or a timedelta.
        save_on: signals that make `should_save` true. Their handlers are replaced until the `with` block ends.
        full_every: the number of saves in a chain: one whole, and then deltas, each of the save before it.
        mirror: another root. Each step is uploaded there in the background, and is not pruned before that.
        overwrite, on_divergence, allow, memory, workers, storage_options: as for `ckpt.save`.
        process_group, timeout, collective: as for `Checkpointer`.

    Attributes:
        report: that of the last load.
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
        mirror: PathLike | None = None,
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
        if full_every is not None and (type(full_every) is not int or full_every < 1):
            raise UsageError(f"full_every is a number of saves, and at least 1, not {full_every!r}.")
        self.report: Report | None = None
        self._pattern = writable_pattern(pattern)
        self._full_every = full_every or 1
        self._last_step: int | None = None  # that was saved or loaded; it is kept up on rank 0 only
        self._went_back_to: int | None = None  # the step that was loaded by its number, until the next save
        self._collective = collective
        self._new_checkpointer = partial(Checkpointer, process_group=process_group, timeout=timeout)
        self._checkpointer = self._new_checkpointer(collective=collective)
        self._retention = Retention(max_to_keep, keep_every, Best.parse(keep_best))
        self._allow = resolve(allow)
        self._root = locate(root, storage_options)
        self._roots = [self._root]
        self._request = SaveRequest(self._root, {}, overwrite, on_divergence, allow, memory, workers, storage_options)
        self._mirror: Mirror | None = None
        if mirror:
            self._roots.append(locate(mirror, storage_options))
            uploading = JobOptions(overwrite, resources=Resources.of(memory, workers).between(*self._roots))
            self._mirror = Mirror(self._root, self._roots[1], self._pattern, self._retention, uploading, self._allow)
        # This comes last, so that a refused argument leaves no handler installed.
        self._schedule = Schedule(save_every, save_on, self._checkpointer._new_agreement)

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with closing(self._schedule), self._checkpointer:
            if not failure:  # after a failure on this rank alone, the others would not join a collective wait
                self.wait()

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
        """Saves `state` as the step's folder, and then prunes. `metrics` are numbers for `keep_best` and `ckpt ls`."""
        report = self._checkpointer._save(self._request_for(step, state, metrics))
        self._schedule.note_stored(step)
        return report

    def async_save(
        self, step: int, state: Mapping[str, Any], *, metrics: Mapping[str, Any] | None = None
    ) -> Future[Report]:
        """Does what `save` does, but returns as soon as the state is copied."""
        pending = self._checkpointer._async_save(self._request_for(step, state, metrics))
        self._schedule.note_stored(step)
        return pending

    def steps(self) -> list[int]:
        """Returns the complete steps in the root and the mirror, oldest first. It looks afresh, on this rank alone."""
        runs = [Run(root, [self._pattern]) for root in self._roots]
        return sorted({number for number, _ in complete_steps(runs, self._allow, Lineage())})

    def wait(self) -> None:
        """Waits for background saves and uploads, and raises their failure."""
        self._checkpointer.wait()
        if self._mirror:
            self._on_rank0(self._mirror.wait)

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
        storage_options: StorageOptions = None,
        collective: bool | None = None,
    ) -> int | None:
        """Loads a step from the root or the mirror, and returns its number. Returns None if there is none.

        Args:
            state: as for `ckpt.load`.
            step: the step to load. By default the newest complete one.
            strict, include, exclude, rename, resize, drop_overflow: as for `ckpt.load`.
            allow, memory, workers, collective: in place of the manager's own.
            storage_options: not used, since the manager's own have opened its roots.
        """
        self._checkpointer.wait()
        checkpointer = self._checkpointer
        if collective is not None and collective != self._collective:
            checkpointer = self._new_checkpointer(collective=collective)
        own = self._request
        allow = own.allow if allow is None else allow

        edits = Edits.of(include, exclude, rename, resize)
        needed = [] if edits else [str(name) for name in state]  # a warm start may ask for other names than were saved

        def find() -> Any:
            return newest_step(self._roots, self._pattern, step, needed, resolve(allow))

        found, passed = checkpointer._together(lambda team: team.run_on_rank0(find))
        for message in passed:
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        if found is None:
            return None
        folder = self._roots[found.root] / found.name
        request = LoadRequest(
            folder, state, strict, drop_overflow, allow, memory or own.memory, workers or own.workers, None, edits
        )
        self.report = checkpointer._load(request)
        self._last_step = found.step
        self._went_back_to = step
        self._schedule.note_stored(found.step)
        return int(found.step)

    def _run(self) -> Run:
        return Run(self._root, [self._pattern])

    def _on_rank0(self, work: Callable[[], T]) -> T:
        return self._checkpointer._together(lambda team: team.run_on_rank0(work))

    def _request_for(self, step: int, state: Mapping[str, Any], metrics: Mapping[str, Any] | None) -> SaveRequest:
        self._checkpointer.wait()
        name = self._checkpointer._together(lambda team: team.run_on_all(lambda: self._pattern.name_of(step)))
        folder = self._root / name
        # Every rank asks, since one may have loaded by itself.
        for message in self._on_rank0(self._abandon_non_finite):
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        self._went_back_to = None
        if not self._request.overwrite:
            message = self._on_rank0(lambda: make_way(folder, self._allow))
            if message:
                warnings.warn(message, CheckpointWarning, stacklevel=3)
        request = replace(
            self._request, path=folder, state=state, metrics=metrics, after_commit=lambda: self._after_commit(step)
        )
        if self._full_every == 1:
            return request
        parent = self._on_rank0(lambda: parent_for(self._run(), step, self._last_step, self._full_every, self._allow))
        return replace(request, parent=self._root / parent if parent else None, keeps_hashes=True)

    def _abandon_non_finite(self) -> list[str]:
        resumed = self._went_back_to
        if resumed is None:
            return []
        with self._mirror.turn if self._mirror else nullcontext():
            runs = [Run(root, [self._pattern]) for root in self._roots]
            return [message for run in runs for message in abandon_non_finite(run, resumed, self._allow)]

    def _after_commit(self, step: int) -> None:
        self._last_step = step
        name = self._pattern.name_of(step)
        if self._mirror:
            self._mirror.update(name)
            return
        if self._retention.keep is None:
            return
        try:
            prune_run(self._run(), self._retention, self._allow, own_only=True, protected=[name])
        except CheckpointError as error:
            warnings.warn(f"Step {step} is saved, but old steps are left: {error}", CheckpointWarning, stacklevel=1)
