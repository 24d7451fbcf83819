"""Removes the old steps of a run."""

import functools
import posixpath
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath

from ckpt.checkpoint.parents import parents_below
from ckpt.checkpoint.registry import markers_in, require_existing
from ckpt.checkpoint.status import Committed, Incomplete, Lineage, Status, Unreadable
from ckpt.core.background import overlapped
from ckpt.core.errors import CheckpointError, some, suggestion
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.formats.names import REMOVING, is_leftover
from ckpt.runs.retention import Best, Contents, ContentsOf, KeptSteps, Retention
from ckpt.runs.run import Run, SavedStep, files_of, find_run, oldest_first, probe_step
from ckpt.runs.step_patterns import parse_pattern
from ckpt.storage.links import link_targets
from ckpt.storage.location import Location, PathLike, StorageOptions, locate

_ABANDONED_SECONDS = 6 * 3600  # no save goes this long without finishing a file


@dataclass(frozen=True)
class PruneResult:
    """`notes` name the old steps that stay although their number would let them go, and what is not a step."""

    removed: list[str]
    dry_run: bool
    notes: list[Note]


def prune(
    root: PathLike,
    *,
    keep: int,
    keep_every: int | None = None,
    keep_best: str | None = None,
    pattern: str | None = None,
    dry_run: bool = False,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> PruneResult:
    """Removes each step for which `keep` newer, complete steps can stand in.

    Args:
        root: the folder that holds the steps.
        keep: how many of the newest complete steps stay.
        keep_every: each step that is a multiple of this stays too.
        keep_best: "max:METRIC" or "min:METRIC". The step with that value stays too.
        pattern: the steps' names, as "model.ckpt-{step}". By default `step-N`, or else the names of known trainers.
        dry_run: whether only to report what would be removed.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    retention = Retention(keep, keep_every, Best.parse(keep_best))
    step_pattern = None if pattern is None else parse_pattern(pattern)
    location = locate(root, storage_options)
    require_existing(location)
    allowed = resolve(allow)
    run = find_run(location, step_pattern, allowed)
    result = prune_run(run, retention, allowed, dry_run=dry_run)
    return replace(result, notes=[*result.notes, *run.passed_over(run.others)])


def prune_run(
    run: Run,
    retention: Retention,
    allow: Globals,
    *,
    own_only: bool = False,
    protected: Collection[str] = (),
    also_linked_from: Location | None = None,
    dry_run: bool = False,
    arriving: Mapping[SavedStep, Contents | None] | None = None,
) -> PruneResult:
    """Prunes a run.

    Args:
        own_only: whether to leave the checkpoints that have no manifest of ours.
        protected: the names of steps that stay in any case.
        also_linked_from: another folder, whose links must not be broken.
        arriving: for a dry run, the steps that the real one would have copied here first.
    """
    if retention.keep is None:
        return PruneResult([], dry_run, [])
    if len(run.patterns) > 1 or len(run.steps) > retention.keep:
        run.require_certain(allow)
    notes: list[Note] = []
    expired = _expired_steps(run, retention, allow, own_only, protected, arriving or {}, notes)
    if expired:
        expired = _without_needed(run, expired, also_linked_from, notes)
    if not dry_run:
        for folder in reversed(expired):  # deltas go before their parents, so that a kill leaves no orphan
            _remove_step(folder)
    return PruneResult([str(folder) for folder in expired], dry_run, notes)


def _expired_steps(
    run: Run,
    retention: Retention,
    allow: Globals,
    own_only: bool,
    protected: Collection[str],
    arriving: Mapping[SavedStep, Contents | None],
    notes: list[Note],
) -> list[Location]:
    """Returns the steps that newer ones displace, oldest first."""
    expected = {step.location: contents for step, contents in arriving.items()}
    lineage = Lineage()

    @functools.cache
    def contents_of(folder: Location) -> Contents | None:
        if folder in expected:
            return expected[folder]
        status = probe_step(folder, allow, lineage)
        return Contents.of(status) if isinstance(status, Committed) else None

    kept = KeptSteps(retention.keep, contents_of)
    steps = oldest_first({*run.steps, *arriving})
    best = retention.best.among(steps, contents_of) if retention.best else None
    expired = []
    for step in reversed(steps):
        folder = step.location
        if folder.store.is_link(folder.path):
            continue  # it stays, and does not count: it may be an older step under a new name
        stays = retention.pins(step.number) or step.name in protected or folder in expected
        if not stays and kept.displace(step, Contents()):
            status = probe_step(folder, allow, lineage)
            contents = Contents.of(status) if isinstance(status, Committed) else Contents()
            if not kept.displace(step, contents):
                message = f"it stays, because too few newer steps have its {some(kept.lack(contents))}"
                notes.append(Note("skipped", folder.name, message))
            elif step == best:
                notes.append(Note("skipped", folder.name, "it stays, because it is the best step"))
            elif isinstance(status, Committed) and kept.is_last_good(step, contents):
                notes.append(Note("skipped", folder.name, "it stays, because newer steps hold NaN or infinity"))
            elif _may_remove(folder, status, own_only):
                expired.append(folder)
                continue
            elif isinstance(status, Unreadable):
                notes.append(Note("skipped", folder.name, f"it stays, because it does not open: {status.error}"))
        kept.add(step)
    if expired and retention.best and best is None:
        _require_metric(run, retention.best, contents_of, is_yet_to_come=own_only)
    return expired[::-1]


def _require_metric(run: Run, best: Best, contents_of: ContentsOf, is_yet_to_come: bool) -> None:
    """A mistyped name would cost the best step. A running job, though, may not have evaluated anything so far."""
    complete = filter(None, (contents_of(step.location) for step in run.steps))
    names = sorted({name for contents in complete for name in contents.metrics})
    if best.metric not in names and (names or not is_yet_to_come):
        advice = suggestion(best.metric, names) or " Save them with metrics=, or leave out --keep-best."
        raise CheckpointError(f"Nothing is removed: no step in {run.root} has the metric {best.metric!r}.{advice}")


def _may_remove(folder: Location, status: Status, own_only: bool) -> bool:
    """Only a complete checkpoint that nobody is writing to may go, or abandoned work of ours."""
    files = status.files.listing if isinstance(status, Committed) else files_of(folder)
    if REMOVING in files:
        return True
    is_recent = any(time.time() - info.modified < _ABANDONED_SECONDS for info in files.values())
    if isinstance(status, Incomplete):
        return all(map(is_leftover, files)) and not is_recent
    if not isinstance(status, Committed) or (own_only and status.source.manifest is None):
        return False
    known = {*status.files.own, *status.files.side_files}
    # An empty one is no job's work. It may be the note of a prune that failed before the note had its name.
    has_unfinished_files = any(name not in known and info.size for name, info in files.items())
    return not (is_recent and has_unfinished_files)


def _without_needed(
    run: Run, expired: list[Location], also_linked_from: Location | None, notes: list[Note]
) -> list[Location]:
    """Spares each step that anything in the run needs, if that stays: as an ancestor, or by a link to or through it."""
    candidates = {folder.resolved().path: folder for folder in expired}
    going = set(expired)
    holders = [step.location for step in run.steps if step.location not in going]
    holders += [run.root / name for name in run.others]
    linking = [also_linked_from] if also_linked_from and not run.root.is_remote else []

    def spare(target: str, reason: str) -> None:
        for path in (PurePath(target), *PurePath(target).parents):
            folder = candidates.pop(str(path), None)
            if folder:
                notes.append(Note("skipped", folder.name, f"it stays, because {reason}"))
                holders.append(folder)

    seen_parents: set[Location] = set()
    while candidates and (holders or linking):
        looked_at = list(holders)
        holders.clear()
        for holder in [] if run.root.is_remote else [*looked_at, *linking]:
            for target in link_targets(holder):
                spare(target, f"a link at {holder} leads into it")
        linking = []
        for holder, links in zip(looked_at, overlapped(parents_below, looked_at, run.root.requests)):
            for parent in {link.location for link in links} - seen_parents:
                seen_parents.add(parent)
                spare(parent.resolved().path, f"the delta {holder.name} builds on it")
                if parent.parent != run.root.resolved():  # a chain may leave the run, and come back
                    holders.append(parent)
    return list(candidates.values())


def _remove_step(folder: Location) -> None:
    """The markers go first, so that no reader finds it complete with files gone. A note says that the rest follows."""
    info = folder.info()
    if info and not info.is_folder:
        folder.remove()
        return
    (folder / REMOVING).write_bytes(b"")  # empty, so that it fits on a full disk
    real_folder = folder.resolved()
    for name in folder.walk():
        subfolder, basename = posixpath.split(name)
        if markers_in([basename]) and (folder / subfolder).resolved() == real_folder / subfolder:
            (folder / name).remove()
    for name in folder.children().keys() - {REMOVING}:
        (folder / name).remove_tree()
    folder.remove_tree()
