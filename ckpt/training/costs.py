"""What a save, a load or an update costs: each rank times its phases, and the ranks agree on one account."""

import logging
import posixpath
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpt.core.text import format_size
from ckpt.engine.ranks.team import RankLostError, Team
from ckpt.formats.dcp.metadata import METADATA
from ckpt.storage.location import Location
from ckpt.storage.metered import MeteredStore
from ckpt.training.report import Report

_log = logging.getLogger("ckpt")


class Stopwatch:
    """Times the phases of one call on one rank, and logs each at DEBUG. A phase lasts until the next begins.

    Attributes:
        phases: the seconds of each that has ended. One that comes twice is added up.
        pause_seconds: for how long the caller was held up, if the job has gone on without it.
    """

    def __init__(self) -> None:
        self.phases: dict[str, float] = {}
        self.pause_seconds: float | None = None
        self._phase: str | None = None
        self._since = 0.0

    @property
    def has_begun(self) -> bool:
        return self._phase is not None or bool(self.phases)

    def begin(self, phase: str) -> None:
        """Ends the phase that runs, and begins this one, unless they are the same."""
        if phase == self._phase:
            return
        self.stop()
        self._phase = phase
        self._since = time.perf_counter()
        _log.debug("Phase %s begins", phase)

    def stop(self) -> None:
        """Ends the phase that runs, if there is one."""
        if self._phase is None:
            return
        seconds = time.perf_counter() - self._since
        self.phases[self._phase] = self.phases.get(self._phase, 0.0) + seconds
        _log.debug("Phase %s took %.3f s", self._phase, seconds)
        self._phase = None

    def end_pause(self) -> None:
        """Takes note that training goes on from here."""
        self.stop()
        self.pause_seconds = sum(self.phases.values())


class ReadMeter:
    """Counts what this rank reads of a checkpoint, apart from DCP's metadata.

    Attributes:
        location: the view of the checkpoint through which to read.
    """

    def __init__(self, location: Location) -> None:
        self._store = MeteredStore(location.store, _account_of)
        self.location = Location(self._store, location.path)

    @property
    def bytes(self) -> int:
        return self._store.counts.total()


def _account_of(path: str) -> str | None:
    return None if posixpath.basename(path) == METADATA else "data"


class _RankCost(NamedTuple):
    """One rank's figures. `waited_seconds` is the part of its phases in which it has waited for other ranks."""

    rank: int
    phases: dict[str, float]
    pause_seconds: float | None
    waited_seconds: float
    nbytes: int


def with_costs(report: Report, stopwatch: Stopwatch, team: Team, *, own_bytes: int) -> Report:
    """Stops the watch, and returns the report with the figures of the whole job. Every rank must call it."""
    stopwatch.stop()
    own = _RankCost(team.rank, stopwatch.phases, stopwatch.pause_seconds, team.waited_seconds, own_bytes)
    try:
        costs = team.gather_and_broadcast(lambda: own, _joined)
    except RankLostError:  # the job has succeeded all the same, and the next call will miss that rank
        costs = _joined([own])
    return replace(report, **costs._asdict())


class _JobCost(NamedTuple):
    """The fields of a `Report` that say what the job has cost."""

    seconds: float
    pause_seconds: float
    bytes: int
    slowest_rank: int
    phases: dict[str, float]


def _joined(ranks: Sequence[_RankCost]) -> _JobCost:
    """The phases are rank 0's, which has the most. All ranks end together, so a longer total has begun earlier."""
    phases = dict(ranks[0].phases)
    late_by = max(sum(rank.phases.values()) for rank in ranks) - sum(phases.values())
    if late_by:
        phases["wait"] = phases.get("wait", 0.0) + late_by
    seconds = sum(phases.values())
    pauses = [rank.pause_seconds for rank in ranks if rank.pause_seconds is not None]
    return _JobCost(
        seconds=seconds,
        pause_seconds=max(pauses, default=seconds),
        bytes=sum(rank.nbytes for rank in ranks),
        slowest_rank=min(ranks, key=lambda rank: rank.waited_seconds).rank,
        phases=phases,
    )


def log_costs(verb: str, report: Report, team: Team) -> None:
    """Has rank 0 log one line at INFO, which begins with the verb."""
    if team.rank != 0:
        return
    phases = ", ".join(f"{name} {seconds:.2f}" for name, seconds in report.phases.items())
    line = f"{verb} {report.path}: {format_size(report.bytes)} in {report.seconds:.2f} s ({phases})"
    if report.pause_seconds < report.seconds:
        line += f", with a pause of {report.pause_seconds:.2f} s"
    if team.size > 1:
        line += f"; rank {report.slowest_rank} was the slowest"
    _log.info("%s", line)
