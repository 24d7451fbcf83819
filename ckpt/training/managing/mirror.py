"""Uploads a manager's steps in the background. It lives on rank 0."""

import threading
import warnings

from ckpt.commit.job import JobOptions
from ckpt.core.errors import CheckpointError, CheckpointWarning
from ckpt.core.tensors.catalog import Globals
from ckpt.core.unheard import WatchedFuture, start_watched
from ckpt.runs.pruning import prune_run
from ckpt.runs.retention import Retention
from ckpt.runs.run import Run
from ckpt.runs.step_patterns import StepPattern
from ckpt.runs.sync.syncing import Syncer, SyncResult
from ckpt.storage.location import Location


class Mirror:
    """Copies the steps of a root to a second root, and prunes both. Only rank 0 calls it.

    Attributes:
        turn: held by the one round that runs, or by whoever else changes the roots.
    """

    def __init__(
        self,
        root: Location,
        mirror: Location,
        pattern: StepPattern,
        retention: Retention,
        options: JobOptions,
        allow: Globals,
    ) -> None:
        self._root = root
        self._mirror = mirror
        self._pattern = pattern
        self._retention = retention
        self._syncer = Syncer(root, mirror, options, allow)
        self.turn = threading.Lock()
        self._allow = allow
        self._last: WatchedFuture[None] | None = None

    def update(self, saved: str) -> None:
        """Starts a round, now that the step of this name is saved."""
        if self._last:
            self._last.dismiss()  # the new round does all that it has left
        self._last = start_watched("the last upload to the mirror", self._run, saved)

    def wait(self) -> None:
        """Waits for all rounds. Each does all that is left, so only the last one's failure is raised."""
        last = self._last
        self._last = None
        if last:
            last.result()
        with self.turn:
            pass

    def _run(self, saved: str) -> None:
        with self.turn:
            try:
                self._upload_and_prune(saved)
            except CheckpointError as error:
                message = f"The mirror is behind, and no step is pruned until it has caught up: {error}"
                warnings.warn(message, CheckpointWarning, stacklevel=1)
                raise

    def _upload_and_prune(self, saved: str) -> None:
        result = SyncResult(str(self._root), str(self._mirror), dry_run=False)
        self._syncer.look_afresh()
        steps = Run(self._root, [self._pattern]).steps
        names = [step.name for step in reversed(steps) if self._syncer.is_complete(step.location)]
        for name in self._syncer.in_order(names):
            self._syncer.copy(name, result)
        run = Run(self._root, [self._pattern])  # a step may have been saved in the meantime
        waiting = [
            step.name
            for step in run.steps
            if not self._syncer.has_copied(step.location) and self._syncer.is_complete(step.location)
        ]
        self._prune(run, protected=[saved, *waiting])
        self._prune(run.at(self._mirror), protected=[saved])

    def _prune(self, run: Run, protected: list[str]) -> None:
        """Prunes one root. Every step is uploaded by now, so a failure here must not end the job."""
        try:
            prune_run(run, self._retention, self._allow, own_only=True, protected=protected)
        except CheckpointError as error:
            warnings.warn(f"The mirror is up to date, but old steps are left: {error}", CheckpointWarning, stacklevel=1)
