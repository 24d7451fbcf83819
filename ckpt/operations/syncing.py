"""`sync`: one checkpoint, or a root of `step-N` folders, to another store."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ckpt.commit.destination import Destination
from ckpt.commit.job import Job, JobOptions
from ckpt.commit.journal import Identity
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.core.notes import Note
from ckpt.engine.launch import team_of
from ckpt.engine.pool import Progress
from ckpt.engine.receipts import Receipt, total_stats
from ckpt.engine.resources import Resources
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.codecs.unpickle import Allow
from ckpt.operations.copying import CopyOutput
from ckpt.operations.runs import Retention, examine, prune, step_folders
from ckpt.storage.location import Location, PathLike, StorageOptions, locate

_log = logging.getLogger("ckpt")


@dataclass
class SyncResult:
    source: str
    destination: str
    dry_run: bool
    copied: list[str] = field(default_factory=list)  # checkpoints, as they are called at the destination
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    files: int = 0
    bytes: int = 0
    notes: list[Note] = field(default_factory=list)


def sync(
    src: PathLike,
    dst: PathLike,
    *,
    keep: int | None = None,
    keep_every: int | None = None,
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
    """Copies the complete checkpoints at SRC, and of them only the files that DST lacks.

    `keep` and `keep_every` prune DST's steps, last and never after an error. With `watch` it looks again every
    `interval` seconds until it is interrupted, and logs failures instead of raising them.
    """
    source, destination = locate(src, storage_options), locate(dst, storage_options)
    resources = Resources.of(memory, workers).between(source, destination)
    syncer = Syncer(
        source, destination, JobOptions(overwrite, dry_run, resume, resources, progress, team_of(engine)), allow
    )
    retention = Retention(keep, keep_every)
    if interval <= 0 or (keep_every and not keep):
        raise UsageError("--interval must be above zero, and --keep-every needs --keep.")
    reported = ""
    while watch:
        try:
            syncer.run(retention)
            reported = ""
        except UsageError:
            raise
        except CheckpointError as error:
            if reported != (reported := str(error)):
                _log.warning("%s It will be tried again.", error)
        time.sleep(interval)
    return syncer.run(retention)


class Syncer:
    """Remembers what it has copied, so that looking again is cheap."""

    def __init__(self, source: Location, destination: Location, options: JobOptions, allow: Allow = ()) -> None:
        self._source, self._destination, self._options, self._allow = source, destination, options, allow
        self._copied: dict[Location, object] = {}

    def run(self, retention: Retention) -> SyncResult:
        team, result = self._options.team, SyncResult(str(self._source), str(self._destination), self._options.dry_run)
        names = team.run_on_rank0(lambda: self._steps(retention, result))
        if names is None:
            self.copy("", result)
            return result
        failures = []
        for name in names:
            try:
                self.copy(name, result)
            except CheckpointError as error:  # one bad step must not hold up the others
                failures.append(error)
        if failures:
            raise type(failures[0])(" ".join(map(str, failures[:5])))
        result.removed = team.run_on_rank0(lambda: prune(self._destination, retention, dry_run=result.dry_run))
        return result

    def _steps(self, retention: Retention, result: SyncResult) -> list[str] | None:
        """The steps to copy, newest first, or None if the source is no root. None is copied only to be pruned."""
        steps = dict(step_folders(self._source))
        if not steps:
            if retention.keep and not isinstance(examine(self._source), str):
                raise UsageError(f"--keep is for a root of step-N folders, and {self._source} is one checkpoint.")
            return None
        Destination(self._destination).refuse_overlap(self._source)
        there, names, kept = dict(step_folders(self._destination)), [], 0
        for step in sorted({*steps, *there}, reverse=True):
            if not retention.pins(step) and kept >= (retention.keep or 0):
                continue
            folder = steps.get(step) or there[step]
            if not self.has_copied(folder) and isinstance(problem := examine(folder), str):
                result.notes += [Note("skipped", folder.name, problem)] * (step in steps)
                continue
            kept += 1
            names += [folder.name] * (step in steps)
        return names

    def has_copied(self, folder: Location) -> bool:
        return folder in self._copied and self._copied[folder] == folder.children()

    def _open(self, source: Location) -> tuple[object, Checkpoint]:
        state, checkpoint = source.children(), Checkpoint(source, self._allow)
        checkpoint.files.check()
        return state, checkpoint

    def copy(self, name: str, result: SyncResult) -> None:
        source, target, team = self._source / name, self._destination / name, self._options.team
        if team.run_on_rank0(lambda: self.has_copied(source)):
            result.unchanged.append(str(target))
            return
        state, checkpoint = team.run_on_all(lambda: self._open(source))
        output = CopyOutput(checkpoint, target, self._options.resources)
        output.destination.refuse_overlap(source)
        Job(output, Identity(checkpoint.files.digest(), "sync"), list, self._options, _noting(name, result)).run()
        files = team.run_on_rank0(lambda: output.wanted)
        (result.copied if files else result.unchanged).append(str(target))
        result.files += len(files)
        result.bytes += sum(checkpoint.files.listing[file].size for file in files)
        if not result.dry_run and state:
            self._copied[source] = state
        if files and not result.dry_run and team.rank == 0:
            _log.info("Copied %s.", target)


def _noting(name: str, result: SyncResult) -> Callable[[Sequence[Receipt]], None]:
    def note(receipts: Sequence[Receipt]) -> None:
        if count := total_stats(receipts).unchecked:
            message = f"{count:,.0f} files have no checksum or never left the server; `ckpt verify` reads the copy"
            result.notes.append(Note("unchecked", name, message))

    return note
