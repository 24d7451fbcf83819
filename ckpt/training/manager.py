"""`CheckpointManager`: a job's checkpoints as `step-N` folders."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from ckpt.commit.job import JobOptions
from ckpt.core.errors import CheckpointError, CheckpointWarning, MissingFileError, UsageError
from ckpt.engine.resources import Resources
from ckpt.formats.dcp.metadata import METADATA
from ckpt.operations.runs import Retention, examine, prune, step_folder, step_folders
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
        self._root = locate(root, self._options.storage_options)
        self._roots = [self._root, *([locate(mirror, self._options.storage_options)] if mirror else [])]
        self._mirror: Mirror | None = None
        if mirror:
            resources = Resources.of(self._options.memory, self._options.workers).between(*self._roots)
            uploading = JobOptions(self._options.overwrite, resources=resources)
            self._mirror = Mirror(self._root, self._roots[1], self._retention, uploading)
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
        found, passed = team_for("load", self._options.collective).run_on_rank0(lambda: self._newest(step))
        for message in passed:
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        if found is None:
            return None
        self.report = load(self._roots[found[1]] / found[2], state, **{**shared, **options})
        return found[0]

    def _newest(self, wanted: int | None) -> tuple[tuple[int, int, str] | None, list[str]]:
        passed: list[str] = []
        folders = [(step, n, folder) for n, root in enumerate(self._roots) for step, folder in step_folders(root)]
        if not folders and (self._root / METADATA).info():
            raise UsageError(f"{self._root} is one checkpoint. Give the folder above it, or use ckpt.load.")
        for step, root, folder in sorted(folders, key=lambda found: (-found[0], found[1])):
            if wanted in (None, step):
                if not isinstance(problem := examine(folder), str):
                    return (step, root, folder.name), passed
                passed.append(f"Step {step} is passed over: {problem}")
        if wanted is not None:
            raise MissingFileError(passed[0] if passed else f"{self._root} has no step {wanted}. `ckpt ls` lists them.")
        return None, passed

    def _options_for(self, step: int) -> SaveOptions:
        """A step that `load` has passed over must not block the job when it gets there again."""
        wait_for_background_save()
        folder, team = step_folder(self._root, step), team_for("save", self._options.collective)
        is_broken = team.run_on_rank0(
            lambda: (folder / METADATA).info() is not None and isinstance(examine(folder), str)
        )
        return replace(self._options, overwrite=self._options.overwrite or is_broken)

    def _saved(self, step: int) -> None:
        if self._mirror:
            self._mirror.update(step)
            return
        try:
            prune(self._root, self._retention, own_only=True, protected=[step])
        except CheckpointError as error:
            warnings.warn(f"Step {step} is saved, but old steps are left: {error}", CheckpointWarning, stacklevel=1)
