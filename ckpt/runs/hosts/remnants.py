"""Removes what is left of old steps that the hosts no longer have whole. A prune leaves damaged steps alone.

A host that was away brings back its part of steps that have been pruned since, and those would fill its disk.
"""

from ckpt.checkpoint.status import Committed, Incomplete
from ckpt.core.errors import CheckpointError
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.dcp.reader import read_dcp
from ckpt.formats.manifest import Manifest, Metrics
from ckpt.runs.keeping.holds import Holds
from ckpt.runs.keeping.removal import remove_steps, without_needed
from ckpt.runs.keeping.retention import Best, Retention
from ckpt.runs.lines.history import History
from ckpt.runs.steps.health import HealthCheck
from ckpt.runs.steps.recorded_metrics import RecordedMetrics
from ckpt.storage.location import Location


def remove_remnants(history: History, retention: Retention, allow: Globals) -> bool:
    """Removes those that would go if they were whole, and returns whether others may go later.

    Any other stays, since the hosts that have the rest of it may come back.
    """
    if retention.keep is None:
        return False
    run = history.runs[0]
    check = HealthCheck(allow)
    recorded = RecordedMetrics([run.root], history.save_id)
    good = {}
    remnants = {}
    for step in history.steps():
        if not history.recorded_id(step.location):
            continue
        health = check.of(step.location)
        if health.is_good and isinstance(health.status, Committed):
            good[step] = _score(health.status.source.manifest, recorded.of(step.location), retention.best)
        elif isinstance(health.status, Incomplete) and not retention.pins(step.number):
            remnants[step] = _score(_manifest_of(step.location, allow), recorded.of(step.location), retention.best)

    best = max(filter(None, good.values()), default=())
    expired = [
        step.location
        for step, score in remnants.items()
        if sum(other.number > step.number for other in good) >= retention.keep and score <= best
    ]
    holds = Holds(run.root)
    removed = remove_steps(without_needed(run, expired, holds.look(), None, []), holds, [])
    return len(removed) < len(remnants)


def _manifest_of(step: Location, allow: Globals) -> Manifest | None:
    try:
        return read_dcp(step, [METADATA], allow).manifest
    except CheckpointError:
        return None


def _score(manifest: Manifest | None, recorded: Metrics, best: Best | None) -> tuple[float, ...]:
    """Returns something that is greater for a better step, and empty for one without the metric."""
    value = {**manifest.metrics, **recorded}.get(best.metric) if manifest and best else None
    if value is None or best is None:
        return ()
    return (value if best.is_highest else -value,)
