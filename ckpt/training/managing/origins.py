"""Counts where the bytes of a manager's load come from."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ckpt.engine.ranks.team import Team
from ckpt.formats.dcp.metadata import METADATA
from ckpt.runs.hosts.store import HostsStore
from ckpt.storage.location import Location
from ckpt.storage.metered import MeteredStore
from ckpt.training.costs import Stopwatch, log_costs, with_costs
from ckpt.training.loading.job import run_load
from ckpt.training.loading.request import LoadRequest
from ckpt.training.report import Report

ORIGINS = ("disk", "peer", "mirror")


def load_and_count(request: LoadRequest, step: Location, team: Team, *, is_mirror: bool, read: Counter[str]) -> Report:
    """Loads a copy of a step, and fills in the report's `bytes_from`. Every rank must call it.

    Args:
        read: this rank's bytes in the attempts so far, by origin. Those of this one are added, also if it fails.
    """
    store = step.store
    if isinstance(store, HostsStore):
        store.restored = team.run_on_rank0(lambda: store.restored)

    def origin_of(path: str) -> str | None:
        if posixpath.basename(path) == METADATA:
            return None
        if isinstance(store, HostsStore):
            return store.origin_of(path)
        return "mirror" if is_mirror else "disk"

    metered = MeteredStore(store, origin_of)
    try:
        report = run_load(replace(request, path=Location(metered, step.path)), team)
    finally:
        read.update(metered.counts)
    return replace(report, bytes_from=team.gather_and_broadcast(lambda: read, _summed))


def report_resumed(report: Report, stopwatch: Stopwatch, team: Team) -> Report:
    """Returns a load's report with the costs of the whole search, failed copies included. Every rank must call it."""
    report = replace(with_costs(report, stopwatch, team, own_bytes=0), bytes=sum(report.bytes_from.values()))
    log_costs("Loaded", report, team)
    return report


def _summed(by_rank: Sequence[Counter[str]]) -> dict[str, int]:
    return {origin: sum(counts[origin] for counts in by_rank) for origin in ORIGINS}
