"""`ls`: the steps of a run, and the state that each is in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone

from ckpt.checkpoint.parents import parents_of
from ckpt.checkpoint.registry import require_existing
from ckpt.checkpoint.status import Committed, HostPart
from ckpt.core.notes import Note
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.formats.manifest import Metrics
from ckpt.runs.lines.history import History
from ckpt.runs.steps.health import Health, HealthCheck
from ckpt.runs.steps.patterns import parse_pattern
from ckpt.runs.steps.recorded_metrics import RecordedMetrics
from ckpt.runs.steps.run import SavedStep, files_of, find_run
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.storage.store import Info


@dataclass(frozen=True)
class StepSummary:
    """One of the `steps` that `ls` lists, or one that `follow` yields.

    Attributes:
        status: `committed`, `part`, `incomplete`, `unreadable`, `foreign` or `empty`. A `part` is what one host has:
            `bytes` of `step_bytes`.
        complete: whether it is committed, has all its side files, and has failed no checksum.
        non_finite: the weights that were saved with NaN or infinity.
        metrics: numbers by name, with None for NaN and infinity.
        saved_at: when its metadata was written here, in UTC and ISO 8601, or None.
    """

    step: int
    name: str
    path: str
    complete: bool
    bytes: int
    problem: str
    status: str
    parent: str | None = None
    non_finite: list[str] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)
    abandoned: bool = False
    step_bytes: int | None = None
    saved_at: str | None = None


@dataclass(frozen=True)
class Listing:
    """What `ls` has found: the `steps`, their total `bytes`, and `notes` on what else lies in the root."""

    steps: list[StepSummary]
    notes: list[Note]
    bytes: int = 0


def ls(
    root: PathLike, *, pattern: str | None = None, allow: Allow = (), storage_options: StorageOptions = None
) -> Listing:
    """Lists the steps of a run, oldest first, and says which are complete. It reads metadata only.

    Args:
        pattern: their names, as "model.ckpt-{step}". By default `step-N`, or else the names of known trainers.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    step_pattern = None if pattern is None else parse_pattern(pattern)
    location = locate(root, storage_options)
    require_existing(location)
    allowed = resolve(allow)
    run = find_run(location, step_pattern, allowed)
    check = HealthCheck(allowed)
    history = History([run], allowed)
    steps = history.all_steps()
    if len(run.patterns) > 1:  # they are listed family by family
        steps = [*run.steps, *(step for step in steps if step.name in run.others)]
    recorded = RecordedMetrics([location], history.save_id)
    summaries = [summarize(step, check.of(step.location), history, recorded) for step in steps]
    listed = {summary.name for summary in summaries}
    notes = run.passed_over([name for name in run.others if name not in listed], allowed)
    if any(summary.status == "part" for summary in summaries):
        message = f"this is one host's root; `ckpt sync {location} DST` on each host joins the parts at DST"
        notes.append(Note("inferred", "", message))
    doubt = run.doubt(allowed)
    if doubt:
        notes.append(Note("inferred", "", doubt))
    return Listing(summaries, notes, bytes=sum(summary.bytes for summary in summaries))


def summarize(step: SavedStep, health: Health, history: History, recorded: RecordedMetrics) -> StepSummary:
    """Returns what `ls` and `follow` say of a step."""
    status = health.status
    files = files_of(step.location)
    size = sum(info.size for info in files.values())
    source = status.source if isinstance(status, (Committed, HostPart)) else None
    parents = source.parents if source else parents_of(step.location)
    manifest = source.manifest if source else None
    step_bytes = None
    if isinstance(status, HostPart):
        step_bytes = size + sum(status.source.data_files[name] for name in status.files.elsewhere)
    return StepSummary(
        step=step.number,
        name=step.name,
        path=str(step.location),
        complete=not health.problem,
        bytes=size,
        problem=health.problem,
        status="part" if isinstance(status, HostPart) else type(status).__name__.lower(),
        parent=next((str(link.location) for link in parents), None),
        non_finite=list(health.non_finite),
        metrics={**(manifest.metrics if manifest else {}), **recorded.of(step.location)},
        abandoned=history.is_abandoned(step.location),
        step_bytes=step_bytes,
        saved_at=_saved_at(files, source.markers) if source else None,
    )


def _saved_at(files: Mapping[str, Info], markers: Iterable[str]) -> str | None:
    """Returns the time of the files that complete a step. Others may have been added since."""
    infos = [files[name] for name in markers if name in files] or files.values()
    modified = max((info.modified for info in infos), default=0)
    return datetime.fromtimestamp(modified, timezone.utc).isoformat(timespec="seconds") if modified else None
