"""`sync`: one checkpoint, or the steps of a run, to another store."""

import logging
import posixpath
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.parents import parents_of
from ckpt.checkpoint.registry import read_source
from ckpt.checkpoint.status import Committed, Lineage, Unreadable, probe
from ckpt.commit.destination import Destination
from ckpt.commit.job import Job, JobOptions
from ckpt.commit.journal import Identity
from ckpt.commit.refusals import refuse_overlap
from ckpt.core.errors import CheckpointError, IncompleteError, MissingFileError, UsageError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals
from ckpt.engine.pool import Progress
from ckpt.engine.ranks.launch import team_of
from ckpt.engine.receipts import Receipt, total_stats
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.formats.source import Parent
from ckpt.runs.pruning import PruneResult, prune_run
from ckpt.runs.retention import Best, Contents, KeptSteps, Retention
from ckpt.runs.run import Run, SavedStep, files_of, find_run, oldest_first, probe_step, with_ancestors
from ckpt.runs.run_files import copy_run_files, run_files
from ckpt.runs.step_patterns import StepPattern, parse_pattern
from ckpt.runs.sync.copying import CopyOutput, copy_footprint, plan_copy
from ckpt.storage.location import Location, PathLike, StorageOptions, locate
from ckpt.storage.store import Info

_log = logging.getLogger("ckpt")


@dataclass
class SyncResult:
    """`copied`, `unchanged` and `removed` list checkpoints, as they are called at the destination."""

    source: str
    destination: str
    dry_run: bool
    copied: list[str] = field(default_factory=list)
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
    keep_best: str | None = None,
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
    """Copies the complete checkpoints at `src`, and of them only the files that `dst` lacks.

    Args:
        src: one checkpoint, or the root of a run.
        dst: its place in the same or another store.
        keep: how many of the newest complete steps `dst` keeps. It is pruned last, and never after an error.
        keep_every: each step that is a multiple of this stays too.
        keep_best: "max:METRIC" or "min:METRIC". The step with that value stays too.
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
    syncer = Syncer(source, destination, options, resolve(allow))
    if watch:
        _watch(syncer, step_pattern, retention, interval)
    return syncer.run(step_pattern, retention)


def _watch(syncer: "Syncer", pattern: StepPattern | None, retention: Retention, interval: float) -> None:
    """Runs until it is interrupted. What stays the same from look to look is reported once."""
    last_failure = ""
    reported: set[Note] = set()
    while True:
        try:
            notes = syncer.run(pattern, retention).notes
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


def _is_alias(step: Location) -> bool:
    """Whether it is a link to another folder of its run, and so perhaps an older step under a new name."""
    return step.store.is_link(step.path) and step.parent.contains(step)


class _Look(NamedTuple):
    """What a probe of a step has shown, which holds as long as its files are the same."""

    files: dict[str, Info]
    contents: Contents | None
    problem: str = ""
    is_unreadable: bool = False
    is_orphan: bool = False  # a delta whose parent may come back


class Syncer:
    """Remembers what it has seen and copied, so that looking again is cheap."""

    def __init__(self, source: Location, destination: Location, options: JobOptions, allow: Globals) -> None:
        self._source = source
        self._destination = destination
        self._options = options
        self._allow = allow
        self._looks: dict[Location, _Look] = {}
        self._copied: dict[Location, dict[str, Info]] = {}
        self._lineage = Lineage()
        self._run = Run(source, [], children={})  # as it was at the last look, on rank 0

    def look_afresh(self) -> None:
        """Forgets which ancestors of deltas it has found, at the source and at the destination."""
        self._lineage = Lineage()
        self._looks = {folder: look for folder, look in self._looks.items() if not look.is_orphan}

    def run(self, pattern: StepPattern | None, retention: Retention) -> SyncResult:
        team = self._options.team
        self.look_afresh()
        result = SyncResult(str(self._source), str(self._destination), self._options.dry_run)
        chosen = team.run_on_rank0(lambda: self._choose_steps(pattern, retention, result.notes))
        if chosen is None:
            self._copy_single(result)
            return result
        names = team.run_on_rank0(lambda: self.in_order(chosen))
        result.notes = [note for note in result.notes if note.key not in names]  # an ancestor is not skipped
        failures = []
        for name in names:
            try:
                self.copy(name, result)
            except CheckpointError as error:  # one bad step must not hold up the others
                failures.append(error)
        sizes = team.run_on_rank0(lambda: copy_run_files(self._run, self._destination, self._options, result.notes))
        result.files += len(sizes)
        result.bytes += sum(sizes)
        if failures:
            raise type(failures[0])(" ".join(map(str, failures[:5])))
        pruned = team.run_on_rank0(lambda: self._prune(retention, set(chosen), set(names)))
        result.removed = pruned.removed
        result.notes += pruned.notes
        return result

    def in_order(self, names: Collection[str]) -> list[str]:
        """Returns these steps, each after its ancestors. One that a new delta needs is copied again if it is gone."""
        new_names = [name for name in names if not self.has_copied(self._source / name)]
        for name in with_ancestors(self._source, new_names):
            if self._source / name in self._copied and (self._destination / name).info() is None:
                del self._copied[self._source / name]
        return with_ancestors(self._source, names)

    def _copy_single(self, result: SyncResult) -> None:
        """Copies one checkpoint. If it keeps its name, it goes into a run, and its ancestors are copied beside it."""
        if self._source.name == self._destination.name:
            root = self._source.parent
            names = self._options.team.run_on_rank0(lambda: with_ancestors(root, [self._source.name]))
            for name in names[:-1]:
                self._copy(root / name, self._destination.parent / name, name, result)
        self.copy("", result)

    def _prune(self, retention: Retention, chosen: Collection[str], copied: Collection[str]) -> PruneResult:
        """Prunes the destination of all but the copied steps. A dry run counts the chosen ones as if they were."""
        arriving = {}
        if self._options.dry_run:
            for position, location in self._run.steps:
                if location.name in chosen:
                    arriving[SavedStep(position, self._destination / location.name)] = self._looks[location].contents
        return prune_run(
            self._run.at(self._destination),
            retention,
            self._allow,
            protected=copied,
            also_linked_from=self._source,
            dry_run=self._options.dry_run,
            arriving=arriving,
        )

    def _is_run(self, pattern: StepPattern | None, retention: Retention, notes: list[Note]) -> bool:
        """Whether the source is to be copied step by step, and not as one checkpoint."""
        run = self._run
        if not run.steps:
            if pattern:
                raise MissingFileError(f"{self._source} has no step by the pattern {pattern.text!r}. Check both.")
            if retention.keep and isinstance(probe(self._source, self._allow), Committed):
                raise UsageError(f"--keep is for the root of a run, and {self._source} is one checkpoint.")
            return False
        if run.is_guess and not retention.keep and run.is_one_checkpoint(self._allow):
            message = "it is copied with the checkpoint that it lies in; to copy only the steps, give --pattern"
            notes += [Note("inferred", step.name, message) for step in run.steps]
            return False
        return True

    def _choose_steps(self, pattern: StepPattern | None, retention: Retention, notes: list[Note]) -> list[str] | None:
        """Returns the names of the steps to copy, newest first, or None if the source is no root.

        A step that would be pruned is not copied. One that does not open is returned, so that its copy fails.
        """
        self._run = find_run(self._source, pattern, self._allow)
        if not self._is_run(pattern, retention, notes):
            return None
        refuse_overlap(self._source, self._destination)
        run = self._run
        if retention.keep:
            run.require_certain(self._allow)
        copied_along = run_files(run)
        left = [name for name in run.others if name not in copied_along]
        notes += run.passed_over(left, advice="; a checkpoint can be synced by its own name")
        at_source = {step.name for step in run.steps}
        only_there = [step for step in run.at(self._destination).steps if step.name not in at_source]
        only_there = [step for step in only_there if not step.location.store.is_link(step.location.path)]
        kept = KeptSteps(retention.keep, self._contents_of)
        best = retention.best.among([*only_there, *run.steps], self._contents_of) if retention.best else None
        chosen = []
        for step in reversed(oldest_first([*only_there, *run.steps])):
            if step.name in at_source:
                look = self._look(step.location)
                is_displaced = kept.displace(step, look.contents or Contents())
                stays = retention.pins(step.number) or step == best
                if is_displaced and not stays and not kept.is_last_good(step, look.contents):
                    if step == run.steps[-1]:
                        message = f"{self._destination} has steps with higher numbers, so --keep would remove it"
                        notes.append(Note("skipped", step.name, message))
                    continue
                if look.contents is None and not look.is_unreadable:
                    notes.append(Note("skipped", step.name, look.problem))
                else:
                    chosen.append(step.name)
            if not _is_alias(step.location):
                kept.add(step)
        return chosen

    def _look(self, folder: Location) -> _Look:
        files = files_of(folder)
        if folder not in self._looks or self._looks[folder].files != files or not files:
            status = probe_step(folder, self._allow, self._lineage)
            if isinstance(status, Committed):
                self._looks[folder] = _Look(files, Contents.of(status))
            else:
                is_unreadable = isinstance(status, Unreadable)
                self._looks[folder] = _Look(files, None, str(status.error), is_unreadable, bool(parents_of(folder)))
        return self._looks[folder]

    def _contents_of(self, folder: Location) -> Contents | None:
        return self._look(folder).contents

    def is_complete(self, folder: Location) -> bool:
        return self._look(folder).contents is not None

    def has_copied(self, folder: Location) -> bool:
        return folder in self._copied and self._copied[folder] == files_of(folder)

    def _open(self, location: Location) -> tuple[StoredFiles, list[Parent]]:
        """Returns a checkpoint's own files, which are all that its copy reads, and its parents."""
        source = read_source(location, self._allow)
        files = StoredFiles(replace(source, parents=[]))
        files.check()
        self._lineage.check(source)
        return files, source.parents

    def _require_parents(self, parents: list[Parent], folder: Location, target: Location, result: SyncResult) -> None:
        """Refuses to copy a delta to where it could not be read."""
        for parent in parents:
            part = posixpath.relpath(parent.child.path, folder.path)
            moved = parent.for_copy_at(target if part == "." else target / part)
            if result.dry_run and str(moved.location) in result.copied:
                continue
            problem = self._lineage.problem(moved)
            if problem:
                raise IncompleteError(
                    f"{parent.child} is a delta, and its parent must be at {moved.location} before it is copied. Sync "
                    f"the folder that holds both, or make it whole with `ckpt convert`. As it is: {problem}"
                )

    def copy(self, name: str, result: SyncResult) -> None:
        """Copies the checkpoint of this name below the source, and adds what it did to `result`."""
        self._copy(self._source / name, self._destination / name, name, result)

    def _copy(self, source: Location, target: Location, name: str, result: SyncResult) -> None:
        team = self._options.team
        if team.run_on_rank0(lambda: self.has_copied(source)):
            result.unchanged.append(str(target))
            return
        files, parents = team.run_on_all(lambda: self._open(source))
        team.run_on_rank0(lambda: self._require_parents(parents, files.source.folder, target, result))
        refuse_overlap(files.source.folder if files.source.owns_folder else source, target)
        destination = Destination(copy_footprint(files, target), self._options.overwrite, self._allow)
        plan = team.run_on_rank0(lambda: plan_copy(files, destination, self._options.resources))

        def note_unchecked(receipts: Sequence[Receipt]) -> None:
            count = total_stats(receipts).unchecked
            if count:
                message = f"{count:,} files have no checksum or never left the server; `ckpt verify` reads the copy"
                result.notes.append(Note("unchecked", name, message))

        if plan.needs_commit:
            largest = max((files.listing[file].size for file in plan.wanted), default=0)
            resources = self._options.resources.for_copies(target.store.upload_memory(largest))
            job = Job(
                output=CopyOutput(files, destination.footprint, plan),
                destination=destination,
                source=files,
                identity=Identity(files.digest(), "sync"),
                options=replace(self._options, resources=resources),
                admit=lambda: None,  # the plan has
                before_commit=note_unchecked,
            )
            job.run()
        if plan.staying:
            result.notes.append(
                Note("skipped", name, f"{some(plan.staying)} at {target} is not the source's, and stays")
            )
        (result.copied if plan.wanted else result.unchanged).append(str(target))
        result.files += len(plan.wanted)
        result.bytes += sum(files.listing[file].size for file in plan.wanted)
        if not result.dry_run and (files.source.folder == source or destination.footprint.is_file):
            self._copied[source] = files.listing
        if plan.wanted and not result.dry_run and team.rank == 0:
            _log.info("Copied %s.", target)
