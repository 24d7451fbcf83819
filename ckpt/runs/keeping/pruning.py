"""Removes the old steps of a run."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckpt.checkpoint.files import is_host_root
from ckpt.checkpoint.registry import require_existing
from ckpt.checkpoint.status import Committed, Unreadable
from ckpt.core.errors import CheckpointError, UsageError, some, suggestion
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.formats.manifest import Metrics
from ckpt.formats.names import name_before_abandoning, split_run
from ckpt.runs.keeping.holds import Holds
from ckpt.runs.keeping.removal import may_remove, remove_steps, without_needed
from ckpt.runs.keeping.retention import Best, Contents, KeptSteps, Retention, metrics_of_steps
from ckpt.runs.lines.history import History
from ckpt.runs.steps.health import Health, HealthCheck
from ckpt.runs.steps.patterns import parse_pattern
from ckpt.runs.steps.recorded_metrics import RecordedMetrics
from ckpt.runs.steps.records import StepRecords
from ckpt.runs.steps.run import Run, SavedStep, find_run, oldest_first
from ckpt.storage.location import Location, PathLike, StorageOptions, locate

_log = logging.getLogger("ckpt")


@dataclass(frozen=True)
class PruneResult:
    """What `prune` has done."""

    removed: list[str]
    dry_run: bool
    notes: list[Note]


def prune(
    root: PathLike,
    *,
    keep: int | None = None,
    keep_every: int | None = None,
    keep_best: str | None = None,
    abandoned: bool = False,
    verify: bool = True,
    pattern: str | None = None,
    dry_run: bool = False,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> PruneResult:
    """Removes a run's old steps.

    A step goes only if `keep` newer, complete steps can replace it, and one of those has neither damage nor NaN.

    Args:
        keep: how many of the newest complete steps stay. It is required, except with `abandoned`.
        keep_every: each step that is a multiple of this stays too.
        keep_best: "max:METRIC" or "min:METRIC". The step with that value stays too.
        abandoned: whether to remove the steps that a rollback has abandoned, too.
        verify: whether to check a step that stays for damage and NaN first, by reading it.
        pattern: the steps' names, as "model.ckpt-{step}". By default `step-N`, or else the names of known trainers.
        dry_run: whether only to report what would be removed.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    if keep is None and (keep_every or keep_best or not abandoned):
        raise UsageError("Say what is to stay with --keep N. Only --abandoned works without it.")
    retention = Retention(keep, keep_every, Best.parse(keep_best))
    step_pattern = None if pattern is None else parse_pattern(pattern)
    location = locate(root, storage_options)
    require_existing(location)
    allowed = resolve(allow)
    run = find_run(location, step_pattern, allowed)
    # Only the job finds the parents of deltas among the steps that lie beside another run's.
    renamed = [step.name for step in run.steps if run.id and split_run(step.name)[1]]
    result = prune_run(
        run, retention, allowed, protected=renamed, dry_run=dry_run, verify=verify, remove_abandoned=abandoned
    )
    others = [name for name in run.others if name_before_abandoning(name) is None]
    notes = [*result.notes, *run.passed_over(others, allowed)]
    if is_host_root(location):
        message = "a host's parts of steps stay, and count towards no --keep; the job prunes them, as it sees all hosts"
        notes.append(Note("skipped", "", message))
    return replace(result, notes=notes)


def prune_run(
    run: Run,
    retention: Retention,
    allow: Globals,
    *,
    own_only: bool = False,
    protected: Collection[str] = (),
    checked: Collection[str] = (),
    verify: bool = True,
    abandoned: Collection[str] | None = None,
    remove_abandoned: bool = False,
    also_linked_from: Location | None = None,
    dry_run: bool = False,
    arriving: Mapping[SavedStep, Contents | None] | None = None,
) -> PruneResult:
    """Prunes a run.

    Args:
        own_only: whether to leave the checkpoints that have no manifest of ours.
        protected: the names of steps that stay in any case.
        checked: the names of steps that the caller has written, loaded, or copied with checksums.
        verify: whether a step that is not among those is read before it pushes out the last older one.
        abandoned: the names of the steps that are not on the run's current line, if the caller has seen other roots
            too. By default this root alone says which they are.
        remove_abandoned: whether those go.
        also_linked_from: another folder, whose links must not be broken.
        arriving: for a dry run, the steps that the real one would have copied here first.
    """
    if retention.keep is None and not remove_abandoned:
        return PruneResult([], dry_run, [])
    run.require_certain(allow)
    arriving = arriving or {}
    health = HealthCheck(allow, checked=[run.root / name for name in checked])
    looks = _Looks(health, arriving, own_only, verify=verify, record=not dry_run)
    saved = run.steps
    if abandoned is None:
        off_the_line = History([run], allow).abandoned()
        saved = [*saved, *off_the_line]  # some have given up their names
        abandoned = [step.name for step in off_the_line]
    left_behind = set(abandoned) - {step.name for step in arriving}
    # A link stays, and does not count: it may be an older step under a new name.
    steps = [step for step in oldest_first({*saved, *arriving}) if not _is_link(step)]
    current = [step for step in steps if step.name not in left_behind]

    recorded = RecordedMetrics([run.root], StepRecords(allow).save_id)
    best = retention.best.among(current, looks.contents_of, recorded, allow) if retention.best else None
    expired, notes = _expired_steps(current, retention, looks, set(protected), best)
    unscored: set[Location] = set()
    if expired and retention.best:
        metrics = dict(metrics_of_steps(current, looks.contents_of, recorded, allow))
        _require_metric(run.root, metrics.values(), retention.best, is_yet_to_come=own_only)
        if best and retention.best.metric in recorded.of(best.location):  # so an evaluator is at work
            unscored = {step.location for step, names in metrics.items() if retention.best.metric not in names}
    if remove_abandoned:
        unprotected = left_behind.difference(protected)
        expired += _removable_abandoned([step for step in steps if step.name in unprotected], current, looks, notes)
    notes += looks.notes()

    holds = Holds(run.root, recorded if retention.best else None)
    going = [step.location for step in oldest_first(expired)]
    if going:
        going = without_needed(run, going, holds.look(), also_linked_from, notes)
    if not dry_run:
        going = remove_steps(going, holds, notes)
        holds.remove_ended()
        recorded.remove_orphans([*(step.name for step in run.steps), *run.others])
        for folder in filter(unscored.__contains__, going):
            _log.warning("%s has been pruned before it was scored. Keep more steps if the evaluator lags.", folder)
    return PruneResult([str(folder) for folder in going], dry_run, notes)


def _is_link(step: SavedStep) -> bool:
    return step.location.store.is_link(step.location.path)


class _Look(NamedTuple):
    """What a prune remembers of a step. Its metadata would be too large to keep for a whole run.

    Attributes:
        contents: None unless it is committed.
        problem: why it stands in for no other step.
    """

    contents: Contents | None
    problem: str = ""
    may_remove: bool = False
    is_unreadable: bool = False


class _Looks:
    """Opens each step of a prune at most once, and reads it at most once."""

    def __init__(
        self,
        health: HealthCheck,
        arriving: Mapping[SavedStep, Contents | None],
        own_only: bool,
        *,
        verify: bool,
        record: bool,
    ) -> None:
        self._health = health
        self._own_only = own_only
        self._verify = verify
        self._record = record
        self._looks = {step.location: _Look(contents) for step, contents in arriving.items()}
        self._read = set(self._looks)

    def at(self, step: Location) -> _Look:
        if step not in self._looks:
            self._remember(step, self._health.of(step))
        return self._looks[step]

    def contents_of(self, step: Location) -> Contents | None:
        """Returns what the step could stand in with."""
        look = self.at(step)
        return None if look.problem else look.contents

    def proves_good(self, step: Location) -> bool:
        """Reads the step if it has to. What that shows is part of every later answer."""
        contents = self.contents_of(step)
        if contents and not contents.non_finite and self._verify and step not in self._read:
            self._read.add(step)
            try:
                self._remember(step, self._health.read(step, record=self._record))
            except CheckpointError as error:
                message = f"Nothing is removed, since {step} could not be checked: {error} --no-verify skips the check."
                raise type(error)(message) from error
            contents = self.contents_of(step)
        return contents is not None and not contents.non_finite

    def notes(self) -> list[Note]:
        """Returns one for each step that looks complete and is not."""
        damaged = {step: look.problem for step, look in self._looks.items() if look.contents and look.problem}
        return [Note("damaged", step.name, problem) for step, problem in damaged.items()]

    def _remember(self, step: Location, health: Health) -> None:
        status = health.status
        contents = replace(Contents.of(status), non_finite=health.non_finite) if isinstance(status, Committed) else None
        is_removable = may_remove(step, status, self._own_only)
        self._looks[step] = _Look(contents, health.problem, is_removable, isinstance(status, Unreadable))


def _expired_steps(
    steps: list[SavedStep], retention: Retention, looks: _Looks, protected: Collection[str], best: SavedStep | None
) -> tuple[list[SavedStep], list[Note]]:
    """Returns the steps that newer ones displace, and notes on those that stay although they are old."""
    kept = KeptSteps(retention.keep, looks.contents_of, looks.proves_good)
    expired = []
    notes = []
    for step in reversed(steps):
        stays = retention.pins(step.number) or step.name in protected
        if not stays and kept.displace(step, Contents()):
            look = looks.at(step.location)
            contents = look.contents or Contents()
            reason = ""
            if not kept.displace(step, contents):
                reason = f"too few newer steps have its {some(kept.lack(contents))}"
            elif step == best:
                reason = "it is the best step"
            elif look.is_unreadable:
                reason = f"it does not open: {look.problem}"
            elif look.may_remove and kept.is_last_good(step, look.contents):
                reason = "newer steps are damaged, or hold NaN or infinity"
            elif look.may_remove and kept.displace(step, contents):  # reading may have shown damage
                expired.append(step)
                continue
            if reason:
                notes.append(Note("skipped", step.name, f"it stays, because {reason}"))
        kept.add(step)
    return expired, notes


def _removable_abandoned(
    abandoned: list[SavedStep], current: list[SavedStep], looks: _Looks, notes: list[Note]
) -> list[SavedStep]:
    """Even abandoned steps stay if the run has no good step beside them."""
    removable = [step for step in abandoned if looks.at(step.location).may_remove]
    if not removable or any(looks.proves_good(step.location) for step in reversed(current)):
        return removable
    notes += [Note("skipped", step.name, "it stays, because the run has no good step here") for step in removable]
    return []


def _require_metric(root: Location, of_steps: Iterable[Metrics], best: Best, *, is_yet_to_come: bool) -> None:
    """A mistyped name would cost the best step. A running job, though, may not have evaluated anything so far."""
    names: set[str] = set()
    for metrics in of_steps:
        if best.metric in metrics:
            return
        names.update(metrics)
    if names or not is_yet_to_come:
        advice = suggestion(best.metric, sorted(names)) or " Save them with metrics=, or leave out --keep-best."
        raise CheckpointError(f"Nothing is removed: no step in {root} has the metric {best.metric!r}.{advice}")
