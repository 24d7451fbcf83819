"""`sync`: one checkpoint, or the steps of a run, to another store."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from ckpt.checkpoint.files import is_host_root
from ckpt.checkpoint.status import Committed, probe
from ckpt.commit.job import JobOptions
from ckpt.core.errors import CheckpointError, MissingFileError, StorageError, UsageError
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals
from ckpt.engine.pool import Progress
from ckpt.engine.ranks.launch import team_of
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.formats.names import name_before_abandoning
from ckpt.runs.keeping.pruning import PruneResult, prune_run
from ckpt.runs.keeping.retention import Best, Contents, Retention
from ckpt.runs.lines.history import History
from ckpt.runs.steps.patterns import StepPattern, parse_pattern
from ckpt.runs.steps.recorded_metrics import RecordedMetrics, copy_metrics_of_step
from ckpt.runs.steps.run import Run, SavedStep, find_run, may_be_step
from ckpt.runs.steps.run_files import copy_run_files, run_files
from ckpt.runs.steps.trainer_metrics import TrainerMetrics
from ckpt.runs.sync.copier import Copier
from ckpt.runs.sync.joining import Joiner
from ckpt.runs.sync.result import SyncResult
from ckpt.runs.sync.rounds import Round, Syncer
from ckpt.storage.location import Location, PathLike, StorageOptions, locate

_log = logging.getLogger("ckpt")


def sync(
    src: PathLike,
    dst: PathLike,
    *,
    keep: int | None = None,
    keep_every: int | None = None,
    keep_best: str | None = None,
    verify: bool = True,
    pattern: str | None = None,
    watch: bool = False,
    interval: float = 5,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    engine: str = "threads",
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> SyncResult:
    """Copies the complete checkpoints at `src`, skipping the files that `dst` already has.

    From a host's own root it sends that host's parts. A step appears at `dst` once all its parts are there.

    Args:
        src: one checkpoint, or the root of a run.
        keep: how many of the newest complete steps `dst` keeps. Nothing is pruned after an error.
        keep_every: each step that is a multiple of this stays too.
        keep_best: "max:METRIC" or "min:METRIC". The step with that value stays too.
        verify: whether to read a copy that is still unchecked, before the last older step is removed.
        pattern: the steps' names, as "model.ckpt-{step}". By default `step-N`, or else the names of known trainers.
        watch: whether to look again until interrupted. Failures are then logged instead of raised.
        interval: the seconds between two looks.
        overwrite: whether files at `dst` may be replaced.
        dry_run: whether only to report what would be done.
        resume: whether to go on with an interrupted sync of the same source.
        engine: "threads", or "torchrun" to work as one of that launcher's workers.
        memory: the budget for buffers, in bytes or as "512MiB".
        workers: the number of threads.
        progress: called with the bytes done and the bytes in all.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if a path is a URL.
    """
    retention = Retention(keep, keep_every, Best.parse(keep_best))
    if interval <= 0 or ((keep_every or keep_best) and not keep):
        raise UsageError("--interval must be above zero, and --keep-every and --keep-best need --keep.")
    step_pattern = None if pattern is None else parse_pattern(pattern)
    source = locate(src, storage_options)
    destination = locate(dst, storage_options)
    resources = Resources.of(memory, workers).between(source, destination)
    options = JobOptions(overwrite, dry_run, resume, resources, progress, team_of(engine))
    job = _Sync(source, destination, step_pattern, retention, verify, options, resolve(allow))
    if watch:
        _watch(job.once, interval)
    return job.once()


def _watch(once: Callable[[], SyncResult], interval: float) -> None:
    """Runs until it is interrupted. What stays the same from look to look is reported once."""
    last_failure = ""
    reported: set[Note] = set()
    while True:
        try:
            notes = once().notes
            last_failure = ""
            for note in notes:
                if note not in reported:
                    _log.info("%s", note)
            reported = set(notes)
        except UsageError:
            raise
        except CheckpointError as error:
            message = str(error)
            if message != last_failure:
                _log.warning("%s It will be tried again.", message)
            last_failure = message
        time.sleep(interval)


@dataclass
class _Sync:
    """What a user has asked for. Every worker has one, and rank 0 decides and prunes."""

    source: Location
    destination: Location
    pattern: StepPattern | None
    retention: Retention
    verify: bool
    options: JobOptions
    allow: Globals

    def __post_init__(self) -> None:
        self._syncer = Syncer(self.source, self.destination, self.options, self.allow)
        self._run = Run(self.source, [], children={})  # as it was at the last look, on rank 0

    def once(self) -> SyncResult:
        team = self.options.team
        notes: list[Note] = []
        if not team.run_on_rank0(lambda: self._find_run(notes)):
            result = SyncResult(str(self.source), str(self.destination), self.options.dry_run, notes=notes)
            if self._joins(self.source.resolved().parent):
                Joiner(self.options, self.allow, result).send_single(self.source, self.destination)
            else:
                Copier(self.options, self.allow, result).copy_single(self.source, self.destination)
            result.notes += team.run_on_rank0(self._copy_metrics_of_single)
            return result

        if self._joins(self.source):
            result = SyncResult(str(self.source), str(self.destination), self.options.dry_run)
            sent = Joiner(self.options, self.allow, result).send_run(self._run, self.destination, self.retention)
        else:
            sent = self._syncer.send(self._run, self.retention)
        result = sent.result
        result.notes[:0] = [note for note in notes if note.key not in sent.needed]  # an ancestor is not skipped
        sizes = team.run_on_rank0(lambda: copy_run_files(self._run, self.destination, self.options, result.notes))
        result.files += len(sizes)
        result.bytes += sum(sizes)
        sent.raise_failures()
        if self.retention.keep:
            pruned = team.run_on_rank0(lambda: self._prune(sent))
            result.removed = pruned.removed
            result.notes += pruned.notes
        return result

    def _copy_metrics_of_single(self) -> list[Note]:
        """They lie beside the step on both sides, where the credentials need not reach."""
        step = self.source.resolved()
        if self.options.dry_run or not may_be_step(step) or not may_be_step(self.destination):
            return []
        try:
            copy_metrics_of_step(step, self.destination)
        except StorageError as error:
            return [Note("skipped", step.name, f"any metrics that were recorded for it are left behind: {error}")]
        return []

    def _joins(self, root: Location) -> bool:
        """Whether other hosts may send the same steps. The workers of one sync must all see the same files."""
        return self.options.team.size == 1 and is_host_root(root)

    def _find_run(self, notes: list[Note]) -> bool:
        """Returns whether the source is to be copied step by step, and not as one checkpoint."""
        run = find_run(self.source, self.pattern, self.allow)
        self._run = run
        keep = self.retention.keep
        if not run.steps:
            if self.pattern:
                text = self.pattern.text
                raise MissingFileError(f"{self.source} has no step by the pattern {text!r}. Check both.")
            if keep and isinstance(probe(self.source, self.allow), Committed):
                raise UsageError(f"--keep is for the root of a run, and {self.source} is one checkpoint.")
            return False
        if keep:
            run.require_certain(self.allow)
        elif run.is_guess and run.is_one_checkpoint(self.allow):
            message = "it is copied with the checkpoint that it lies in; to copy only the steps, give --pattern"
            notes += [Note("inferred", step.name, message) for step in run.steps]
            return False
        copied_along = run_files(run)
        left = [name for name in run.others if name not in copied_along and not name_before_abandoning(name)]
        notes += run.passed_over(left, self.allow, advice="; a checkpoint can be synced by its own name")
        return True

    def _prune(self, sent: Round) -> PruneResult:
        """Prunes the destination of all but the steps that were sent."""
        run = self._run.at(self.destination)
        history = History([self._run.at(self.source), run], self.allow, records=self._syncer.records)
        return prune_run(
            run,
            self.retention,
            self.allow,
            protected=sent.needed,
            checked=self._syncer.checked,
            verify=self.verify,
            abandoned=[step.name for step in history.abandoned(self.destination)],
            also_linked_from=self.source,
            dry_run=self.options.dry_run,
            arriving=self._arriving(sent) if self.options.dry_run else None,
        )

    def _arriving(self, sent: Round) -> dict[SavedStep, Contents | None]:
        """For a dry run: returns the steps that the real one would find at the destination."""
        of_trainer = TrainerMetrics(self.allow)
        recorded = RecordedMetrics([self.source, self.destination], self._syncer.records.save_id)
        chosen = set(sent.chosen)
        arriving = {}
        for step in self._run.steps:
            if step.name in chosen:
                look = self._syncer.looks.at(step.location)
                contents = look.contents if look.is_sound else None
                if contents and self.retention.best:  # the files of metrics have not arrived either
                    metrics = {**of_trainer.of(step), **contents.metrics, **recorded.of(step.location)}
                    contents = replace(contents, metrics=metrics)
                arriving[SavedStep(step.position, self.destination / step.name)] = contents
        return arriving
