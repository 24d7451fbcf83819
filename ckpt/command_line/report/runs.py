"""Reports on a run's steps as lines of plain text. Whoever prints them passes each through `printable`."""

import posixpath
from collections.abc import Iterable, Iterator
from datetime import datetime

from ckpt.command_line.report.render import columns
from ckpt.core.errors import some
from ckpt.core.text import counted, format_size
from ckpt.runs.keeping.pruning import PruneResult
from ckpt.runs.lines.rolling_back import RollbackResult
from ckpt.runs.listing import Listing
from ckpt.runs.sync.result import SyncResult


def _removed_lines(paths: Iterable[str], dry_run: bool) -> list[str]:
    verb = "would remove" if dry_run else "removed"
    return [f"{verb} {path}" for path in paths]


def sync_lines(result: SyncResult) -> Iterator[str]:
    yield from _removed_lines(result.removed, result.dry_run)
    verb = "would copy" if result.dry_run else "copied"
    amounts = f"{counted(result.files, 'file')}, {format_size(result.bytes)}"
    copied = counted(len(result.copied), "checkpoint")
    unchanged = f"; {counted(len(result.unchanged), 'was', 'were')} there already" if result.unchanged else ""
    yield f"{verb} {copied} ({amounts}){unchanged}"
    for path in result.waiting:
        yield f"{path} is not whole yet: run this on the job's other hosts too"


def prune_lines(result: PruneResult) -> list[str]:
    return _removed_lines(result.removed, result.dry_run) or ["nothing to remove"]


def rollback_lines(result: RollbackResult) -> list[str]:
    verb, goes_on = ("would abandon", "would go on") if result.dry_run else ("abandoned", "goes on")
    return [*(f"{verb} {path}" for path in result.abandoned), f"the run {goes_on} from step {result.step}"]


def listing_lines(listing: Listing) -> Iterable[str]:
    has_metrics = any(step.metrics for step in listing.steps)
    rows = []
    for step in listing.steps:
        word = {"unreadable": "unreadable", "committed": "damaged"}.get(step.status, "incomplete")
        state = "complete" if step.complete else f"{word}: {step.problem}"
        if step.step_bytes is not None:
            state = f"this host's part of {format_size(step.step_bytes)}"
        if step.abandoned:
            state = "abandoned" if step.complete else f"abandoned, {state}"
        if step.parent and (step.complete or step.status == "part"):
            state += f", a delta of {posixpath.basename(step.parent)}"
        if step.non_finite:
            state += f", NaN or infinity in {some(step.non_finite, 2)}"
        metrics = [f"{name}={'nan' if value is None else f'{value:g}'}" for name, value in step.metrics.items()]
        cells = [step.name, _local_time(step.saved_at), format_size(step.bytes)]
        rows.append([*cells, *([" ".join(metrics)] if has_metrics else []), state])
    if not rows:
        return ["there are no steps"]
    return [*columns(rows), f"total: {format_size(listing.bytes)} in {counted(len(rows), 'step')}"]


def _local_time(moment: str | None) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}" if moment else ""
