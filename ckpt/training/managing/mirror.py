"""Uploads a manager's steps in the background. It lives on rank 0."""

import threading
import warnings

from ckpt.checkpoint.status import Committed
from ckpt.commit.job import JobOptions
from ckpt.core.errors import CheckpointError, CheckpointWarning, DamagedError
from ckpt.core.tensors.catalog import Globals
from ckpt.core.unheard import WatchedFuture, start_watched
from ckpt.runs.keeping.pruning import prune_run
from ckpt.runs.keeping.retention import Retention
from ckpt.runs.lines.history import History
from ckpt.runs.steps.patterns import StepPattern
from ckpt.runs.steps.run import Run, probe_step
from ckpt.runs.sync.rounds import Round, Syncer
from ckpt.storage.location import Location


class Mirror:
    """Keeps a second root up to date with a manager's, as `ckpt sync` would, and prunes both. Only rank 0 calls it.

    Args:
        retention: the root's.
        mirror_retention: the mirror's. A step that this would remove is not uploaded.

    Attributes:
        turn: held by the one round that runs, or by whoever else changes the roots.
    """

    def __init__(
        self,
        root: Location,
        mirror: Location,
        pattern: StepPattern,
        retention: Retention,
        mirror_retention: Retention,
        options: JobOptions,
        allow: Globals,
    ) -> None:
        self.turn = threading.Lock()
        self._root = root
        self._mirror = mirror
        self._pattern = pattern
        self._retention = retention
        self._mirror_retention = mirror_retention
        self._allow = allow
        self._syncer = Syncer(root, mirror, options, allow, is_mirror=True)
        self._saved: frozenset[str] = frozenset()  # by this job; it is replaced, since a round may be reading it
        self._current = ""  # the step that the job goes on from, and that its next delta builds on
        self._last: WatchedFuture[None] | None = None

    def update(self, saved: str) -> None:
        """Starts a round, now that the step of this name is saved."""
        self._saved |= {saved}
        self._start(saved)

    def catch_up(self, loaded: str) -> None:
        """Starts a round after a resume. The last job may have died before its upload, and this one may never save."""
        self._start(loaded)

    def wait(self) -> None:
        """Waits for all rounds. Each does all that is left, so only the last one's failure is raised."""
        last = self._last
        self._last = None
        if last:
            last.result()
        with self.turn:
            pass

    def _start(self, current: str) -> None:
        self._current = current
        if self._last:
            self._last.dismiss()  # the new round does all that it has left
        self._last = start_watched("the last upload to the mirror", self._run)

    def _run(self) -> None:
        with self.turn:
            try:
                sent = self._upload()
            except CheckpointError as error:
                _warn(f"The mirror is behind, and no step is pruned until it has caught up: {error}")
                raise
            # A job that has only loaded may be an evaluator. It prunes only to finish the round of one that died.
            if (self._saved or sent.result.copied) and self._prune(sent):
                self._upload()  # this may be the job's last round, so what pruning has found is mended now

    def _upload(self) -> Round:
        """Raises unless the mirror has all that it can get. An older step that has rotted here holds nothing up."""
        current = self._current
        sent = self._syncer.send(Run(self._root, [self._pattern], children={}), self._mirror_retention, self._saved)
        for name, error in sent.failures.items():
            if not isinstance(error, DamagedError) or (name == current and name in self._saved):
                raise error
        for name, error in sent.failures.items():
            _warn(f"{name} is damaged, and is not in the mirror: {error}")
        return sent

    def _prune(self, sent: Round) -> bool:
        """Prunes both roots, and returns whether that has shown damage in a step that the mirror needs."""
        is_damaged = False
        root = Run(self._root, [self._pattern])
        mirror = root.at(self._mirror)
        waiting = [step.name for step in root.steps if self._awaits_upload(step.location, sent)]
        sides = [
            (root, self._retention, waiting, self._saved),
            (mirror, self._mirror_retention, sent.needed, self._syncer.checked),
        ]
        for run, retention, protected, checked in sides:
            if retention.keep is None:
                continue
            try:
                history = History([root, mirror], self._allow, is_one_run=True, records=self._syncer.records)
                pruned = prune_run(
                    run,
                    retention,
                    self._allow,
                    own_only=True,
                    protected=[self._current, *protected],
                    checked=checked,
                    abandoned=[step.name for step in history.abandoned(run.root)],
                )
                damaged = {note.key for note in pruned.notes if note.kind == "damaged"}
                is_damaged |= run is mirror and not damaged.isdisjoint(sent.needed)
            except CheckpointError as error:  # every step is uploaded, so this must not end the job
                _warn(f"The mirror is up to date, but old steps are left: {error}")
        return is_damaged

    def _awaits_upload(self, step: Location, sent: Round) -> bool:
        """Whether it is a step that was saved while the round ran."""
        if step.name in sent.settled or step.name in sent.failures:
            return False
        return isinstance(probe_step(step, self._allow), Committed)


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=1)
