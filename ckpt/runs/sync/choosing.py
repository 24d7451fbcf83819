"""Which steps of a run a sync sends: those of the current line that the destination's retention would keep."""

from collections.abc import Callable, Collection

from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals
from ckpt.runs.keeping.retention import Contents, KeptSteps, Retention, metrics_of_steps
from ckpt.runs.lines.history import History
from ckpt.runs.steps.recorded_metrics import RecordedMetrics
from ckpt.runs.steps.run import SavedStep, oldest_first
from ckpt.runs.sync.looks import Looks
from ckpt.storage.location import Location


def choose_steps(
    history: History,
    retention: Retention,
    looks: Looks,
    *,
    is_mirror: bool,
    is_due: Callable[[str], bool] | None,
    failed: Collection[str],
    allow: Globals,
    notes: list[Note],
) -> list[str]:
    """Returns the names of the steps that the destination is to have from the source, newest first.

    A finished step that does not open is among them, so that its copy fails and nobody takes it for backed up.

    Args:
        history: of the source and the destination, in this order.
        is_mirror: whether the source's own job is asking.
        is_due: says by its name whether a step is one to choose from. Others are chosen only if the retention singles
            them out, if the destination has them already, or if no newer one is good.
        failed: the names of steps that have turned out not to be copyable. They stand in for no older one.
        notes: gets one for each step that is left out, unless newer ones displace it.
    """
    source, destination = (run.root for run in history.runs)
    for step in history.abandoned(source):
        notes.append(Note("skipped", step.name, "it is abandoned: the run has gone on from another step"))
    ours = {step.name: step for step in history.steps(source)}
    newest = next(reversed(ours.values()), None)
    steps = dict(ours)
    for step in history.steps(destination):
        if _stands_for_the_step(step, ours.get(step.name), looks):
            steps[step.name] = step

    def contents_of(folder: Location) -> Contents | None:
        look = looks.at(folder)
        return look.contents if look.is_sound and folder.name not in failed else None

    kept = KeptSteps(retention.keep, contents_of)
    recorded = RecordedMetrics([source, destination] if retention.best else [], history.save_id)
    best = retention.best.among(steps.values(), contents_of, recorded, allow) if retention.best else None
    # A prune removes nothing while the steps have other metrics and not that one, and a job's may be yet to come.
    awaits_metric = False
    if is_mirror and retention.best and not best:
        awaits_metric = any(metrics for _, metrics in metrics_of_steps(steps.values(), contents_of, recorded, allow))
    theirs = {step.name for step in history.steps(destination)}

    def is_wanted(step: SavedStep) -> bool:
        if is_due is None or is_due(step.name) or retention.is_milestone(step.number) or step == best:
            return True
        return step.name in theirs and looks.at(destination / step.name).is_finished

    chosen = []
    has_newer = False
    for step in reversed(oldest_first(steps.values())):
        if step == ours.get(step.name):
            look = looks.at(step.location)
            if not is_wanted(step) and not (has_newer and kept.is_last_good(step, contents_of(step.location))):
                continue
            is_displaced = kept.displace(step, look.contents or Contents())
            stays = retention.pins(step.number) or step == best or awaits_metric
            if is_displaced and not stays and not kept.is_last_good(step, contents_of(step.location)):
                if step == newest:
                    message = f"{destination} has steps with higher numbers, so --keep would remove it"
                    notes.append(Note("skipped", step.name, message))
                continue
            if step == newest and look.is_being_written:
                notes.append(Note("skipped", step.name, "its trainer has not finished it"))
                continue
            if look.is_finished:
                chosen.append(step.name)
            else:
                notes.append(Note("skipped", step.name, look.problem))
        elif step.name in ours:
            message = f"{destination} keeps its sound copy. {looks.at(source / step.name).problem}"
            notes.append(Note("skipped", step.name, message))
        if not _is_alias(step.location):
            kept.add(step)
            has_newer = True
    return chosen


def _stands_for_the_step(theirs: SavedStep, ours: SavedStep | None, looks: Looks) -> bool:
    """Whether the destination's step counts: the source has none of that name, or only a damaged copy of it."""
    if ours is None:
        return not theirs.location.store.is_link(theirs.location.path)
    look = looks.at(ours.location)
    if look.is_sound or not looks.at(theirs.location).is_sound:
        return False
    return not look.is_finished or look.shares_a_save_with(looks.at(theirs.location))


def _is_alias(step: Location) -> bool:
    """Whether it is a link to another folder of its run, and so perhaps an older step under a new name."""
    return step.store.is_link(step.path) and step.parent.contains(step)
