"""Uploads a manager's steps in the background. It lives on rank 0."""

import threading
import warnings
from concurrent import futures
from datetime import timedelta

from ckpt.commit.job import JobOptions
from ckpt.core.errors import CheckpointError, CheckpointWarning, DamagedError
from ckpt.core.tensors.catalog import Globals
from ckpt.core.unheard import WatchedFuture, start_watched
from ckpt.runs.keeping.pruning import prune_run
from ckpt.runs.keeping.retention import Retention
from ckpt.runs.lines.history import History
from ckpt.runs.steps.patterns import StepPattern
from ckpt.runs.steps.recorded_metrics import copy_metrics
from ckpt.runs.steps.run import Run
from ckpt.runs.sync.rounds import Round, Syncer
from ckpt.runs.sync.uploaders import Uploaders
from ckpt.storage.local import LOCAL
from ckpt.storage.location import Location
from ckpt.training.managing.backlog import Backlog


class Mirror:
    """Keeps a second root up to date with a manager's, as `ckpt sync` would, and prunes both. Only rank 0 calls it.

    One round of uploads runs at a time, and at most one more waits. A save never waits for the mirror.

    Args:
        every: how many saves there are to one upload.
        retention: the root's.
        mirror_retention: the mirror's. A step that this would remove is not uploaded.

    Attributes:
        turn: held by whoever removes or renames steps in the root. A round copes with that, as `ckpt sync` does.
    """

    def __init__(
        self,
        root: Location,
        mirror: Location,
        pattern: StepPattern,
        *,
        every: int,
        retention: Retention,
        mirror_retention: Retention,
        options: JobOptions,
        allow: Globals,
        uploaders: Uploaders,
    ) -> None:
        self._backlog = Backlog(retention, allow, is_all_due=every == 1)
        self.turn = self._backlog.turn
        self._root = root
        self._mirror = mirror
        self._pattern = pattern
        self._every = every
        self._retention = retention
        self._mirror_retention = mirror_retention
        self._allow = allow
        self._syncer = Syncer(root, mirror, options, allow, is_mirror=True, uploaders=uploaders)
        self._saves = 0
        self._saved: frozenset[str] = frozenset()  # by this job; it is replaced, since a round may be reading it
        self._current = ""  # the step that the job goes on from, and that its next delta builds on
        self._state = threading.RLock()  # for all below
        self._passed_over: str | None = None  # the last save, if it was not its turn
        self._is_behind = False  # whether the last round has failed
        self._is_round_queued = False
        self._has_put_off_pruning = False
        self._last: WatchedFuture[None] | None = None
        self._running = threading.Lock()  # held by the one round that runs

    def update(self, saved: str, *, is_urgent: bool) -> None:
        """Prunes the root now that the step of this name is saved, and starts its upload if it is due or urgent."""
        self._saves += 1
        self._saved |= {saved}
        self._current = saved
        with self._state:
            is_due = is_urgent or self._saves % self._every == 0
            self._passed_over = None if is_due else saved
            if is_due:
                self._backlog.add(saved)
        # An evaluator may have found the best step in the mirror. A round that can start at once asks there first.
        if self._retention.best and is_due and not self._is_behind and not self._is_busy():
            self._has_put_off_pruning = True
        else:
            self._prune_root()
        if is_due or self._is_behind:
            self._queue_round()

    def catch_up(self, loaded: str) -> None:
        """Starts a round after a resume. The last job may have died before its upload, and this one may never save."""
        self._current = loaded
        self._backlog.add(loaded)
        self._queue_round()

    def send_last(self) -> None:
        """Starts the upload of the last save, if that was passed over. The job may not make another."""
        with self._state:
            if self._passed_over:
                self._backlog.add(self._passed_over)
                self._passed_over = None
                self._queue_round()

    def wait(self) -> None:
        """Waits for the last save's upload. A round does all that is left, so only the last one's failure counts."""
        self.send_last()
        last = self._last
        self._last = None
        if last:
            last.result()
        with self._running:
            if self._saved and not self._is_behind:
                # Metrics may have come since the last round. The hosts' inventory has none since the last commit.
                own_root = self._root if self._root.is_remote else Location(LOCAL, self._root.path)
                copy_metrics(own_root, self._mirror)

    def join(self, patience: timedelta) -> None:
        """Waits a while for the rounds so far, and leaves their failure for `wait`."""
        last = self._last
        if last:
            futures.wait([last], patience.total_seconds())

    def _is_busy(self) -> bool:
        return self._is_round_queued or self._running.locked()

    def _queue_round(self) -> None:
        with self._state:
            if self._is_round_queued:
                return
            self._is_round_queued = True
            if self._last:
                self._last.dismiss()  # the new round does all that it has left
            self._last = start_watched("the last upload to the mirror", self._run)

    def _run(self) -> None:
        with self._running:
            with self._state:
                self._is_round_queued = False
            try:
                with self._backlog.round():
                    self._fetch_metrics()
                    sent = self._upload()
                # A job that has only loaded may be an evaluator. It prunes only to finish the round of one that died.
                if self._saved or sent.result.copied:
                    if self._prune_mirror(sent):
                        self._upload()  # this may be the job's last round, so what pruning has found is mended now
                    self._prune_root()
            except CheckpointError as error:
                self._is_behind = True
                _warn(f"The mirror is behind, and will be tried again after the next save: {error}")
                raise
            self._is_behind = False

    def _fetch_metrics(self) -> None:
        """Brings what has been recorded in the mirror to the root, and prunes that if it has waited for them."""
        try:
            copy_metrics(self._mirror, self._root)
        finally:
            if self._has_put_off_pruning:
                self._has_put_off_pruning = False
                self._prune_root()

    def _upload(self) -> Round:
        """Raises unless the mirror has all that it can get. An older step that has rotted here holds nothing up."""
        current = self._current
        sent = self._syncer.send(
            Run(self._root, [self._pattern], children={}),
            self._mirror_retention,
            saved=self._saved,
            is_due=self._backlog.is_for_round,
            is_overtaken=self._backlog.has_news,
        )
        damaged = {name: error for name, error in sent.failures.items() if isinstance(error, DamagedError)}
        self._backlog.note_settled(sent.settled | damaged.keys())
        for name, error in sent.failures.items():
            if name not in damaged or (name == current and name in self._saved):
                raise error
        for name, error in damaged.items():
            _warn(f"{name} is damaged, and is not in the mirror: {error}")
        if current in self._saved and current in sent.abandoned:
            self._require_abandoned_here(current)
        return sent

    def _require_abandoned_here(self, name: str) -> None:
        """The job may have gone back itself. Otherwise it has not seen the mirror's line, and would upload nothing."""
        if not History([Run(self._root, [self._pattern])], self._allow).is_abandoned(self._root / name):
            raise CheckpointError(
                f"{name} is not uploaded, since {self._mirror} holds another run, or has gone on from another step. "
                f"To keep this job's steps, `ckpt sync` them from {self._root} to another mirror."
            )

    def _prune_root(self) -> None:
        if self._retention.keep is None:
            return
        try:
            with self.turn:
                root = Run(self._root, [self._pattern])
                self._backlog.prune(root, in_use=[self._current, self._syncer.sending], checked=self._saved)
        except CheckpointError as error:  # the step is saved, so this must not end the job
            _warn(f"Old steps are left in {self._root}: {error}")

    def _prune_mirror(self, sent: Round) -> bool:
        """Returns whether pruning has shown damage in a step that the mirror needs."""
        if self._mirror_retention.keep is None:
            return False
        try:
            root = Run(self._root, [self._pattern])
            mirror = root.at(self._mirror)
            history = History([root, mirror], self._allow, is_one_run=True, records=self._syncer.records)
            pruned = prune_run(
                mirror,
                self._mirror_retention,
                self._allow,
                own_only=True,
                protected=[self._current, *sent.needed],
                checked=self._syncer.checked,
                abandoned=[step.name for step in history.abandoned(self._mirror)],
            )
        except CheckpointError as error:
            _warn(f"The mirror is up to date, but old steps are left: {error}")
            return False
        return any(note.kind == "damaged" and note.key in sent.needed for note in pruned.notes)


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=1)
