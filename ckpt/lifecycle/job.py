"""Runs a writing job from its first check to its commit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ckpt.engine.pool import Progress, Unit, run_units
from ckpt.engine.receipts import Receipt, settle
from ckpt.engine.resources import Resources
from ckpt.engine.team import Team
from ckpt.formats.stored import StoredTensor
from ckpt.formats.unpickle import paused_gc
from ckpt.lifecycle.journal import Identity, Journal
from ckpt.lifecycle.names import new_save_id
from ckpt.lifecycle.outputs import Output


@dataclass
class JobOptions:
    overwrite: bool = False
    dry_run: bool = False
    resources: Resources = field(default_factory=Resources)
    progress: Progress | None = None
    team: Team = field(default_factory=Team)


class Job:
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

    def run(self) -> None:
        team = self._options.team
        save_id = team.lead(self._begin)
        if save_id is None:
            return
        try:
            with paused_gc():
                units = self._output.units(save_id, self._options.resources)
            receipts = self._work(units)
            team.lead(lambda: self._commit(save_id, receipts))
        except BaseException as error:
            if team.rank == 0:
                self._fail(error, save_id)
            raise

    def _begin(self) -> str | None:
        self._destination.observe()
        if not self._options.overwrite:
            self._destination.refuse_existing()
        if self._options.dry_run:
            return None
        self._destination.begin()
        journal = Journal(self._destination, new_save_id())
        journal.start(self._identity)
        return journal.save_id

    def _work(self, units: Sequence[Unit]) -> list[Receipt]:
        options = self._options
        receipts = run_units(dict(enumerate(units)), options.resources, options.progress)
        return [receipts[index] for index in range(len(units))]

    def _commit(self, save_id: str, receipts: Sequence[Receipt]) -> None:
        with self._options.resources.reader() as reader:
            settle(receipts, self._sources(), reader)
        self._before_commit(receipts)
        with paused_gc():
            finished = self._output.finish(save_id, receipts)
        if finished:
            self._destination.commit(finished.data_files, finished.publish)
        else:
            self._destination.tidy(kept=())

    def _fail(self, error: BaseException, save_id: str) -> None:
        try:
            self._destination.explain(error)
        finally:
            self._destination.discard(save_id)
