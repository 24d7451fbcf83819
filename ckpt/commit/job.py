"""Runs a writing job from its first check to its commit."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.status import Committed
from ckpt.checkpoint.together import fetch_chunks
from ckpt.commit.destination import Destination
from ckpt.commit.journal import Identity, Journal, cannot_resume, unfinished_jobs
from ckpt.commit.room import require_room
from ckpt.core.boxes import Box
from ckpt.core.errors import (
    CheckpointError,
    DamagedError,
    ExistsError,
    MissingFileError,
    SourceChangedError,
    StorageError,
)
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.pool import Progress, Unit, run_units
from ckpt.engine.ranks.team import RankLostError, Team
from ckpt.engine.receipts import Receipt, in_order, settle
from ckpt.engine.resources import Resources
from ckpt.engine.writing import WriteUnit
from ckpt.formats.codecs.unpickle import paused_gc
from ckpt.formats.digest import digest_of
from ckpt.formats.names import new_save_id
from ckpt.formats.output import Attempt, Output

_log = logging.getLogger("ckpt")


@dataclass
class JobOptions:
    """What the user may choose for any job that writes."""

    overwrite: bool = False
    dry_run: bool = False
    resume: bool = False
    resources: Resources = field(default_factory=Resources)
    progress: Progress | None = None
    team: Team = field(default_factory=Team)


class _Share(NamedTuple):
    """One worker's units: their numbers, and their records if the output hands them over. `digest` is that of all."""

    digest: str
    numbers: list[int]
    records: list[object]


@dataclass(kw_only=True)
class Job:
    """Rank 0 begins, deals out the units that are not done, and commits. Every worker runs its share.

    Attributes:
        source: the files that the units read. They must not change before the commit.
        nbytes: the least that the units write.
        admit: raises if the job may not write to its destination. It runs on rank 0.
        before_units: runs on every worker once the destination is ready, and may do some of the units' work.
        before_commit: gets all receipts on rank 0, before the output is finished.
        reads_side_files: whether the units read side files of the source, although they copy none.
    """

    output: Output
    destination: Destination
    source: StoredFiles
    identity: Identity
    options: JobOptions
    nbytes: int
    admit: Callable[[], None]
    before_commit: Callable[[Sequence[Receipt]], None]
    before_units: Callable[[Attempt], None] | None = None
    reads_side_files: bool = False
    _finished: dict[int, Receipt] = field(default_factory=dict, init=False)

    def run(self) -> None:
        team = self.options.team
        begun = team.gather_and_broadcast(lambda: self.identity, self._begin)
        if begun is None:
            return
        save_id, replaces, can_remove = begun
        attempt = Attempt(save_id, self.options.resources, replaces, self._before_upload, can_remove)
        try:
            if self.before_units:
                self.before_units(attempt)
            with paused_gc():
                journal, units = self._own_units(attempt)
            fetch_chunks(lambda: _reads(units.values()), self.source.source, team)
            team.gather_and_broadcast(
                lambda: self._run_units(journal if can_remove else None, units),
                lambda shares: self._commit(attempt, shares),
            )
        except BaseException as error:
            if team.rank == 0:
                self._clean_up(error, save_id)
            raise

    def _begin(self, identities: list[Identity]) -> tuple[str, bool, bool] | None:
        """Returns the save id, `Attempt.replaces` and `Attempt.can_remove`, or None if there is nothing to do."""
        options = self.options
        if len(set(identities)) > 1:
            raise CheckpointError(
                "The workers see different sources or options. Give all the same storage and command."
            )
        if (options.resume or options.team.is_restart) and self._has_committed_before():
            if not options.dry_run:
                self.destination.tidy()
            return None
        self.admit()
        save_id = self._unfinished_save_id() if options.resume or options.team.resumes else None
        found = self.destination.at_start.files
        written = sum(info.size for name, info in found.items() if save_id and save_id in name)
        require_room(self.destination.location, self.nbytes, written=written)
        if options.dry_run:
            return None
        self.destination.begin()
        can_remove = self.destination.can_remove
        if save_id is None:
            save_id = new_save_id()
            if can_remove:  # otherwise the journal would stay for good
                Journal(self.output.footprint, save_id).start(self.identity)
            self.destination.close_scratch(save_id)
        return save_id, bool(self.destination.at_start.markers), can_remove

    def _has_committed_before(self) -> bool:
        status = self.destination.at_start.status
        manifest = status.source.manifest if isinstance(status, Committed) else None
        return manifest is not None and manifest.job == self.identity.job

    def _unfinished_save_id(self) -> str | None:
        started = unfinished_jobs(self.output.footprint, self.destination.at_start.files)
        for save_id, identity in started.items():
            if identity == self.identity:
                return save_id
        if started and self.options.resume:
            raise cannot_resume(self.destination.location, self.identity, started.values())
        return None

    def _own_units(self, attempt: Attempt) -> tuple[Journal, dict[int, Unit]]:
        """Returns the units that this worker is to run, by their numbers."""
        team = self.options.team
        output = self.output
        makes_all = team.rank == 0 or not output.hands_over_units
        units: list[Unit] = []

        def make_all() -> None:
            units.extend(output.units(attempt) if makes_all else ())

        def take_share() -> dict[int, Unit]:
            if makes_all:
                return {number: units[number] for number in share.numbers}
            return dict(zip(share.numbers, output.units_from(attempt, share.records)))

        share = team.gather_and_scatter(make_all, lambda _: self._deal_out(attempt, units))
        return Journal(output.footprint, attempt.save_id, share.digest), team.run_on_all(take_share)

    def _deal_out(self, attempt: Attempt, units: Sequence[Unit]) -> list[_Share]:
        """Returns what each worker is to run."""
        count = len(units)
        digest = digest_of([unit.nbytes for unit in units])
        journal = Journal(self.output.footprint, attempt.save_id, digest)
        if self.output.is_resumable:
            self._finished = journal.receipts(self.destination.at_start.files)
        if self._finished:
            _log.info("Resuming: %d of %d units are done.", len(self._finished), count)
        left = [index for index in range(count) if index not in self._finished]
        workers = self.options.team.size
        shares = [_Share(digest, left[rank::workers], []) for rank in range(workers)]
        if self.output.hands_over_units:
            for share in shares[1:]:
                share.records.extend(self.output.record_of(units[number]) for number in share.numbers)
        return shares

    def _run_units(self, journal: Journal | None, units: dict[int, Unit]) -> dict[int, Receipt]:
        def record(index: int, receipt: Receipt) -> None:
            if journal and self.output.is_resumable:
                journal.record(index, receipt)
            self._finished[index] = receipt

        return run_units(units, self.options.resources, self.options.progress, record)

    def _check_source(self) -> None:
        """Raises if the source was saved again. Its side files count only where some are read."""
        footprint = self.output.footprint
        copies_side_files = bool(footprint.other_files) and not footprint.is_file
        self.source.check_unchanged(side_files=copies_side_files or self.reads_side_files)

    def _before_upload(self) -> None:
        self._check_source()
        self.destination.before_upload()

    def _commit(self, attempt: Attempt, shares: list[dict[int, Receipt]]) -> None:
        receipts = in_order([self._finished, *shares])
        with self.options.resources.context() as context:
            settle(receipts, self.source.source.stored_tensors(), context)
        last = self.output.last_unit(attempt, receipts)
        if last:
            receipts = [*receipts, *run_units({0: last}, self.options.resources, self.options.progress).values()]
        self.before_commit(receipts)
        with paused_gc():
            publication = self.output.finish(attempt, receipts)
        if publication is None:
            self.destination.tidy()
            return
        self._check_source()
        self.destination.commit(publication)

    def _clean_up(self, error: BaseException, save_id: str) -> None:
        """Keeps the finished units if another attempt could succeed. Raises the true cause if `error` hides it."""
        may_pass = isinstance(error, (StorageError, RankLostError, KeyboardInterrupt))
        has_lost = isinstance(error, ExistsError)
        keeps_work = may_pass and not has_lost and bool(self._finished or self.options.team.size > 1)
        try:
            self.destination.explain(error)
            if isinstance(error, (DamagedError, MissingFileError)):
                with suppress(StorageError):
                    self._check_source()
        except (ExistsError, SourceChangedError) as cause:
            has_lost = isinstance(cause, ExistsError)
            keeps_work = False
            raise
        finally:
            if keeps_work:
                _log.warning("The finished work is kept. Run the same command with --resume to go on from there.")
            else:
                self.destination.discard(save_id, keep_job_record=self.output.writes_fixed_names and not has_lost)


def _reads(units: Iterable[Unit]) -> Iterator[tuple[LazyTensor, Box]]:
    for unit in units:
        if isinstance(unit, WriteUnit):
            yield from ((piece.tensor, piece.box) for piece in unit.places if piece.box.numel)
