"""`CheckpointManager`: a job's checkpoints as `step-N` folders."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from ckpt.commit.job import JobOptions
from ckpt.core.errors import CheckpointError, CheckpointWarning
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import resolve
from ckpt.operations.pruning import prune_run
from ckpt.operations.resuming import make_way, newest_step
from ckpt.operations.retention import Retention
from ckpt.operations.runs import step_folder
from ckpt.storage.location import PathLike, locate
from ckpt.training.loading import load
from ckpt.training.mirror import Mirror
from ckpt.training.report import Report
from ckpt.training.save_job import SaveOptions
from ckpt.training.saving import async_save_then, save_then, wait_for_background_save
from ckpt.training.team import team_for


class CheckpointManager:
    """Keeps the newest `max_to_keep` steps and each multiple of `keep_every`. Every rank makes the same calls.

    With `mirror`, each step is uploaded there in the background, and is not pruned before that. `load` looks in both.
    Further options are those of `save`. As a context manager it waits for background work at the end.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        max_to_keep: int | None = None,
        keep_every: int | None = None,
        mirror: PathLike | None = None,
        **options: Any,
    ) -> None:
        self._options, self._retention = SaveOptions(**options), Retention(max_to_keep, keep_every)
        self._allow = resolve(self._options.allow)
        self._root = locate(root, self._options.storage_options)
        self._roots = [self._root, *([locate(mirror, self._options.storage_options)] if mirror else [])]
        self._mirror: Mirror | None = None
        if mirror:
            resources = Resources.of(self._options.memory, self._options.workers).between(*self._roots)
            uploading = JobOptions(self._options.overwrite, resources=resources)
            self._mirror = Mirror(self._root, self._roots[1], self._retention, uploading, self._allow)
        self.report: Report | None = None  # of the last load

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        # After a failure on this rank alone, the others would not join a collective wait.
        wait_for_background_save() if failure else self.wait()

    def save(self, step: int, state: Mapping[str, Any]) -> Report:
        return save_then(step_folder(self._root, step), state, self._options_for(step), lambda: self._saved(step))

    def async_save(self, step: int, state: Mapping[str, Any]) -> Future[Report]:
        return async_save_then(step_folder(self._root, step), state, self._options_for(step), lambda: self._saved(step))

    def wait(self) -> None:
        """Waits for background work, and raises its failure."""
        wait_for_background_save()
        if self._mirror:
            team_for("save", self._options.collective).run_on_rank0(self._mirror.wait)

    def load(self, state: Mapping[str, Any], *, step: int | None = None, **options: Any) -> int | None:
        """Loads `step`, or the newest complete one, and returns it. None if there is none. Options are `load`'s."""
        wait_for_background_save()
        shared = {name: getattr(self._options, name) for name in ("allow", "memory", "workers", "collective")}
        allow = {**self._allow, **resolve(options.get("allow", ()))}
        team = team_for("load", self._options.collective)
        found, passed = team.run_on_rank0(lambda: newest_step(self._roots, step, list(map(str, state)), allow))
        for message in passed:
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        if found is None:
            return None
        self.report = load(self._roots[found.root] / found.name, state, **{**shared, **options})
        return found.step

    def _options_for(self, step: int) -> SaveOptions:
        wait_for_background_save()
        folder = step_folder(self._root, step)
        if not self._options.overwrite:
            team = team_for("save", self._options.collective)
            message = team.run_on_rank0(lambda: make_way(folder, self._allow))
            if message:
                warnings.warn(message, CheckpointWarning, stacklevel=3)
        return self._options

    def _saved(self, step: int) -> None:
        if self._mirror:
            self._mirror.update(step)
            return
        try:
            prune_run(self._root, self._retention, self._allow, own_only=True, protected=[step])
        except CheckpointError as error:
            warnings.warn(f"Step {step} is saved, but old steps are left: {error}", CheckpointWarning, stacklevel=1)
