"""Runs a writing job from its first check to its commit."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ckpt.commit.journal import Identity, Journal, mismatch
from ckpt.core.errors import CheckpointError, ExistsError, StorageError
from ckpt.core.stored import StoredTensor
from ckpt.engine.pool import Progress, Unit, run_units
from ckpt.engine.receipts import Receipt, in_order, settle
from ckpt.engine.resources import Resources
from ckpt.engine.team import RankLostError, Team
from ckpt.formats.codecs.unpickle import paused_gc
from ckpt.formats.files import digest_of
from ckpt.formats.names import new_save_id
from ckpt.formats.output import Output
from ckpt.formats.registry import committed

_log = logging.getLogger("ckpt")


@dataclass
class JobOptions:
    overwrite: bool = False
    dry_run: bool = False
    resume: bool = False
    resources: Resources = field(default_factory=Resources)
    progress: Progress | None = None
    team: Team = field(default_factory=Team)


class Job:
    """Rank 0 begins and commits. Every member makes the same units, and runs its share of those that are not done."""

    def __init__(
        self,
        output: Output,
        identity: Identity,
        sources: Callable[[], Iterable[StoredTensor]],
        options: JobOptions,
        before_commit: Callable[[Sequence[Receipt]], None] = lambda receipts: None,
    ) -> None:
        self._output, self._destination, self._identity = output, output.destination, identity
        self._sources, self._options, self._before_commit = sources, options, before_commit
        self._finished: dict[int, Receipt] = {}

    def run(self) -> None:
        options, team = self._options, self._options.team
        save_id = team.gather_and_broadcast(lambda: self._identity, self._begin)
        if save_id is None:
            return
        try:
            with paused_gc():
                units = self._output.units(save_id, options.resources)
            journal = Journal(self._destination, save_id, digest_of([unit.nbytes for unit in units]))
            share = team.gather_and_scatter(lambda: None, lambda _: self._deal(journal, len(units)))
            team.gather_and_broadcast(
                lambda: self._work(journal, {n: units[n] for n in share}), lambda done: self._commit(save_id, done)
            )
        except BaseException as error:
            if team.rank == 0:
                self._fail(error, save_id)
            raise

    def _begin(self, identities: list[Identity]) -> str | None:
        """The save id, or None if there is nothing to do."""
        options, destination = self._options, self._destination
        if len(set(identities)) > 1:
            raise CheckpointError(
                "The workers see different sources or options. Give all the same storage and command."
            )
        destination.observe()
        if (options.resume or options.team.is_restart) and self._is_committed():
            return None
        if not self._output.admit(options.overwrite):
            return None
        save_id = self._unfinished() if options.resume or options.team.resumes else None
        if options.dry_run:
            return None
        destination.begin()
        if save_id is None:
            Journal(destination, save_id := new_save_id()).start(self._identity)
        return save_id

    def _is_committed(self) -> bool:
        """Whether an earlier attempt got as far as its commit."""
        source = committed(self._destination.location)
        if not (source and source.manifest and source.manifest.job == self._identity.job):
            return False
        if not self._options.dry_run:
            self._destination.tidy(kept={*source.markers, *source.data_files})
        return True

    def _unfinished(self) -> str | None:
        started = Journal.unfinished(self._destination)
        save_id = next((save_id for save_id, identity in started.items() if identity == self._identity), None)
        if started and not save_id and self._options.resume:
            raise mismatch(self._destination, self._identity, list(started.values()))
        return save_id

    def _deal(self, journal: Journal, count: int) -> list[list[int]]:
        self._finished = journal.receipts() if self._output.is_resumable else {}
        if self._finished:
            _log.info("Resuming: %d of %d units are done.", len(self._finished), count)
        left, size = [index for index in range(count) if index not in self._finished], self._options.team.size
        return [left[rank::size] for rank in range(size)]

    def _work(self, journal: Journal, units: dict[int, Unit]) -> dict[int, Receipt]:
        def record(index: int, receipt: Receipt) -> None:
            if self._output.is_resumable:
                journal.record(index, receipt)
            self._finished[index] = receipt

        return run_units(units, self._options.resources, self._options.progress, record)

    def _commit(self, save_id: str, shares: list[dict[int, Receipt]]) -> None:
        receipts = in_order([self._finished, *shares])
        with self._options.resources.context() as context:
            settle(receipts, self._sources(), context)
        self._before_commit(receipts)
        with paused_gc():
            finished = self._output.finish(save_id, receipts)
        if finished:
            self._destination.commit(finished.data_files, finished.publish)
        else:
            self._destination.tidy(kept=())

    def _fail(self, error: BaseException, save_id: str) -> None:
        """Finished units stay if another attempt could succeed."""
        is_passing = isinstance(error, (StorageError, RankLostError, KeyboardInterrupt))
        keep = is_passing and not isinstance(error, ExistsError) and bool(self._finished or self._options.team.size > 1)
        try:
            self._destination.explain(error)
        except ExistsError:
            keep = False
            raise
        finally:
            if keep:
                _log.warning("The finished work is kept. Run the same command with --resume to go on from there.")
            else:
                with suppress(StorageError):
                    self._destination.discard(save_id)
