"""`sync` from a host's own root. Each host sends what it has, and whichever completes a step commits it."""

import logging
import random
from collections.abc import Collection
from dataclasses import replace

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.outlines import using
from ckpt.checkpoint.parents import parents_of
from ckpt.checkpoint.status import Committed, HostPart, Status, probe
from ckpt.commit.job import JobOptions
from ckpt.commit.permissions import privacy_of_data
from ckpt.commit.refusals import refuse_overlap
from ckpt.core.errors import CheckpointError, DamagedError, ExistsError, StorageError, UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Globals
from ckpt.engine.pool import Advance, run_units
from ckpt.engine.receipts import Receipt, files_of
from ckpt.engine.writing import OutFile
from ckpt.formats.names import split_run
from ckpt.runs.keeping.retention import Contents, KeptSteps, Retention
from ckpt.runs.lines.history import History
from ckpt.runs.steps.health import HealthCheck
from ckpt.runs.steps.recorded_metrics import RecordedMetrics, copy_metrics
from ckpt.runs.steps.records import StepRecords
from ckpt.runs.steps.run import Run, SavedStep, oldest_first, probe_step
from ckpt.runs.sync.copier import Copier
from ckpt.runs.sync.copy_unit import CopyUnit
from ckpt.runs.sync.joined_step import JoinedStep
from ckpt.runs.sync.looks import Looks
from ckpt.runs.sync.result import SyncResult
from ckpt.runs.sync.rounds import Round
from ckpt.storage.location import Location

_log = logging.getLogger("ckpt")


class Joiner:
    """Sends one host's parts, and adds what it does to `result`. The hosts never talk, and may run at the same time."""

    def __init__(self, options: JobOptions, allow: Globals, result: SyncResult) -> None:
        self._options = options
        self._allow = allow
        self._result = result
        self._history: History | None = None
        self._records = StepRecords(allow)
        self._sent: dict[Location, StoredFiles] = {}  # by their targets
        self._changed: set[Location] = set()  # the targets that this host has added to
        self._damage: dict[Location, DamagedError] = {}  # of this host's files, which matters until the step is whole

    def send_single(self, source: Location, target: Location) -> None:
        """Sends a step that was given by itself. If it keeps its name, its ancestors are sent beside it."""
        refuse_overlap(source, target)
        if split_run(source.name)[0] == target.name:
            for ancestor in self._with_ancestors(source)[:-1]:
                self._send(ancestor, target.parent / split_run(ancestor.name)[0])
        self._send(source, target)
        for error in self._conclude().values():
            raise error

    def send_run(self, run: Run, destination: Location, retention: Retention) -> Round:
        """Sends the steps of the current line that the destination would keep, newest first. Nothing is pruned."""
        refuse_overlap(run.root, destination)
        history = History([run, run.at(destination)], self._allow, records=self._records)
        self._history = history
        if not self._options.dry_run:
            history.write_forks(destination)
        for step in history.abandoned(run.root):
            message = "it is abandoned: the run has gone on from another step"
            self._result.notes.append(Note("skipped", step.name, message))

        this = Round(self._result)
        ours = history.steps(run.root)
        recorded = RecordedMetrics([run.root, destination], history.save_id)
        best = retention.best.among(ours, self._contents_of_part, recorded, self._allow) if retention.best else None
        looks = Looks(self._allow)
        for step in reversed(ours):
            stays = retention.pins(step.number) or step == best
            if not stays and self._is_displaced(step, run.at(destination), retention, looks):
                continue
            this.chosen.append(step.name)
            for source in self._with_ancestors(step.location):
                name, _ = split_run(source.name)
                if name in this.needed:
                    continue
                this.needed.append(name)
                try:
                    self._send(source, destination / name)
                except CheckpointError as error:
                    if isinstance(error, (StorageError, UsageError)) and not isinstance(error, ExistsError):
                        raise  # the other steps would fail alike
                    this.failures[name] = error

        # A delta may have waited for an ancestor only, and this host need not have a part of it.
        for step in run.at(destination).steps:
            if step.name not in this.failures:
                self._commit(step.location)
        this.failures.update(self._conclude())
        if not self._options.dry_run:
            copy_metrics(run.root, destination)
        return this

    def _with_ancestors(self, step: Location) -> list[Location]:
        """Returns a step after those of its ancestors that this host has a part of, under whichever name."""
        chain = [step]
        line = self._records.line(step)
        while links := parents_of(chain[0]):
            name = links[0].location.name
            places = [step.parent / name, *([step.parent / f"{name}.run-{line.run}"] if line else [])]
            found = [place for place in places if place not in chain and self._records.save_id(place) == links[0].id]
            if not found:
                break
            chain.insert(0, found[0])
        return chain

    def _contents_of_part(self, step: Location) -> Contents | None:
        status = probe_step(step, self._allow)
        return Contents.of(status) if isinstance(status, (Committed, HostPart)) else None

    def _is_displaced(self, step: SavedStep, destination: Run, retention: Retention, looks: Looks) -> bool:
        """Only whole steps displace an older one, since the other parts of a newer step may be lost."""
        assert self._history
        history = self._history

        def contents_of(folder: Location) -> Contents | None:
            look = looks.at(folder)
            return look.contents if look.is_sound else None

        looks.refresh()
        kept = KeptSteps(retention.keep, contents_of)
        for newer in reversed(oldest_first(destination.steps)):
            is_current = newer.location in self._changed or not history.is_abandoned(newer.location)
            if newer.position > step.position and is_current:
                kept.add(newer)
        contents = self._contents_of_part(step.location)
        return kept.displace(step, contents or Contents()) and not kept.is_last_good(step, contents)

    def _send(self, source: Location, target: Location) -> None:
        with using(None):  # reading the metadata is what checks it, before it is copied
            status = probe_step(source, self._allow)
        if not isinstance(status, (Committed, HostPart)) or not status.files.is_on_a_host:
            self._send_other(source, status, target)
            return
        files = status.files
        assert files.source.manifest
        joined = self._joined(target, files)
        joined.admit()
        self._sent[target] = files
        there = target.children()
        wanted = [name for name in joined.lacks(files.source.manifest) if name in files.listing]
        wanted += self._rotten(files, target)
        if self._options.dry_run:
            self._count(files, wanted, target)
            return
        target.store.check_destination(target.path)
        joined.announce(files.source, privacy_of_data(StoredFiles(replace(files.source, parents=[]))))
        self._upload(files, wanted, target, wrong=there)
        self._commit(target)

    def _send_other(self, source: Location, status: Status, target: Location) -> None:
        """Whatever else lies in the root is copied as it always is."""
        if Looks(self._allow).at(source).is_finished or self._history is None:
            Copier(self._options, self._allow, self._result).copy(source, target, source.name)
        else:
            assert not isinstance(status, Committed)
            self._result.notes.append(Note("skipped", source.name, str(status.error)))

    def _rotten(self, files: StoredFiles, target: Location) -> list[str]:
        """Returns those of this host's files whose copies are wrong, in a step that is known to have failed a check."""
        manifest = files.source.manifest
        assert manifest
        if not HealthCheck(self._allow).of(target).has_failed:
            return []
        there = target.children()
        records = {name: record for name, record in manifest.files.items() if name in files.listing and name in there}
        with self._options.resources.context() as context:
            crcs = {name: context.reader.crc(target / name, 0, there[name].size) for name in records}
        return [name for name, record in records.items() if crcs[name] != record.crc32]

    def _upload(self, files: StoredFiles, names: list[str], target: Location, wrong: Collection[str] = ()) -> None:
        """`wrong` are the names that are taken by a damaged copy."""
        units = [_SendUnit(files, name, target, replaces=name in wrong) for name in names]
        random.SystemRandom().shuffle(units)  # so hosts that have the same files mostly begin with different ones
        resources = self._options.resources.for_copies(max((unit.memory for unit in units), default=0))
        receipts = run_units(dict(enumerate(units)), resources, self._options.progress)
        self._count(files, list(files_of(receipts.values())), target)
        for unit in units:
            if unit.damage:
                self._damage[target] = unit.damage

    def _count(self, files: StoredFiles, names: list[str], target: Location) -> None:
        self._result.files += len(names)
        self._result.bytes += sum(files.listing[name].size for name in names)
        if names:
            self._changed.add(target)

    def _joined(self, target: Location, files: StoredFiles | None) -> JoinedStep:
        history = self._history
        position = history.runs[0].patterns[0].position(target.name) if history else None
        return JoinedStep(
            target,
            self._options,
            self._allow,
            number=position.step if position else None,
            line=history.line if history else None,
            own=files.source.manifest if files else None,
        )

    def _commit(self, target: Location) -> None:
        if not self._options.dry_run and self._joined(target, self._sent.get(target)).commit(self._result.notes):
            self._changed.add(target)
            if target not in self._sent:
                self._result.copied.append(str(target))
            _log.info("Joined %s.", target)

    def _conclude(self) -> dict[str, CheckpointError]:
        """Lists each step as copied, unchanged or waiting. Returns the damage that keeps a step waiting, by name."""
        result = self._result
        failures: dict[str, CheckpointError] = {}
        for target, files in self._sent.items():
            damage = self._damage.get(target)
            if self._is_whole(files, target):
                self._send_side_files(files, target)
                (result.copied if target in self._changed else result.unchanged).append(str(target))
                if damage:
                    result.notes.append(Note("damaged", target.name, f"another host's copy was taken: {damage}"))
                continue
            result.waiting.append(str(target))
            if files.side_files:
                result.notes.append(Note("skipped", target.name, "run this again for its side files, once it is whole"))
            if damage:
                advice = "The other files are sent. Run this on the other hosts too, which may have a sound copy."
                failures[target.name] = DamagedError(f"{damage} {advice}")
        result.waiting.sort()
        return failures

    def _is_whole(self, files: StoredFiles, target: Location) -> bool:
        """In a dry run: whether it would be."""
        manifest = files.source.manifest
        assert manifest
        if self._options.dry_run:
            parents = [str(target.parent / parent.location.name) for parent in files.source.parents]
            lacking = self._joined(target, files).lacks(manifest)
            return files.listing.keys() >= set(lacking) and set(parents).isdisjoint(self._result.waiting)
        status = probe(target, self._allow)
        theirs = status.source.manifest if isinstance(status, Committed) else None
        return theirs is not None and theirs.save_id == manifest.save_id

    def _send_side_files(self, files: StoredFiles, target: Location) -> None:
        """They have no save id in their names, so they go only into a step that is known to be theirs."""
        names = [name for name in files.side_files if (target / name).info() is None]
        if self._options.dry_run:
            self._count(files, names, target)
        elif names:
            self._upload(files, names, target)


class _SendUnit:
    """Copies a file unless another host has done so. It appears under its name only once its CRC has been checked.

    Attributes:
        damage: set if this host's copy is wrong. That holds up no other file.
    """

    def __init__(self, files: StoredFiles, name: str, folder: Location, *, replaces: bool) -> None:
        self.nbytes = files.listing[name].size
        self.memory = folder.store.upload_memory(self.nbytes)
        self.damage: DamagedError | None = None
        self._files = files
        self._name = name
        # Having a `before_publish` is what makes the check come first.
        self._target = OutFile(folder, name, exclusive=not replaces, before_publish=lambda: None)

    def run(self, context: Context, advance: Advance) -> Receipt:
        target = self._target
        if target.exclusive and target.location.info():
            advance(self.nbytes)
            return Receipt()
        try:
            return self._copy(context, advance)
        except DamagedError as error:
            self.damage = error
        except StorageError:
            # A host that was faster has taken the name, and may have ended this upload with its commit.
            if not (target.exclusive and target.location.info()):
                raise
        return Receipt()

    def _copy(self, context: Context, advance: Advance) -> Receipt:
        source = self._files.source
        file = source.folder / self._name
        record = source.manifest.files.get(self._name) if source.manifest else None
        if record and record.size != self.nbytes:
            raise DamagedError(f"{file} has {self.nbytes:,} bytes, and was written with {record.size:,}.")
        receipt = CopyUnit(self._files, self._name, self._target).run(context, advance)
        self._target.location.restrict(file.privacy())
        return receipt
