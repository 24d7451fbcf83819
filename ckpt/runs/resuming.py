"""Which step of a run a job resumes from, and what becomes of those that it passes over."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ckpt.checkpoint.registry import markers_in
from ckpt.checkpoint.status import Committed, Incomplete, Lineage, Unreadable, probe
from ckpt.core.errors import DamagedError, MissingFileError, UsageError, some
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.names import new_save_id
from ckpt.runs.retention import Contents, top_level_name
from ckpt.runs.run import Run, families_in, oldest_first, probe_step
from ckpt.runs.step_patterns import StepPattern
from ckpt.storage.location import Location


class FoundStep(NamedTuple):
    """`root` is an index into the roots that were searched."""

    step: int
    root: int
    name: str


def newest_step(
    roots: Sequence[Location], pattern: StepPattern, wanted: int | None, names: Collection[str], allow: Globals
) -> tuple[FoundStep | None, list[str]]:
    """Returns the step to load, and warnings: for each newer one that is passed over, and for weights with NaN.

    A step is passed over if it is unfinished or damaged, or if it lacks some of the job's top-level `names` and an
    older one has them all. One that may be sound and does not open raises, since the job would lose its progress.

    Args:
        roots: the places to look in. Of equal steps, that in the first root is taken.
        pattern: the steps' names. Of equal steps in one root, that with the name that it gives is taken.
        wanted: the only step to consider, or None for all.
    """
    runs = [Run(root, [pattern]) for root in roots]
    steps = [FoundStep(step.number, index, step.name) for index, run in enumerate(runs) for step in run.steps]
    steps.sort(key=lambda found: (-found.step, found.root, found.name != pattern.name_of(found.step)))
    if not steps and markers_in(runs[0].others):
        raise UsageError(f"{roots[0]} is one checkpoint. Give the folder above it, or use ckpt.load.")
    needed = Contents(frozenset(map(top_level_name, names)))
    passed: list[str] = []
    lineage = Lineage()
    fallback: tuple[FoundStep, list[str]] | None = None
    for found in steps:
        if wanted not in (None, found.step):
            continue
        status = probe_step(roots[found.root] / found.name, allow, lineage)
        if isinstance(status, Committed):
            contents = Contents.of(status)
            lacking = contents.lacks(needed)
            if not lacking:
                return found, [*passed, *_non_finite_warning(found, contents, runs, allow, needed)]
            if fallback is None:
                fallback = (found, [*passed, *_non_finite_warning(found, contents, runs, allow, Contents())])
            passed.append(f"Step {found.step} is passed over: it has no {some(lacking)}.")
        elif isinstance(status, Unreadable) and not isinstance(status.error, DamagedError) and not fallback:
            raise status.error
        else:
            passed.append(f"Step {found.step} is passed over: {status.error}")
    if fallback:
        return fallback
    if not steps:
        passed = [message for run in runs for message in _other_names(run, allow)]
    if wanted is not None:
        raise MissingFileError(passed[0] if passed else f"{roots[0]} has no step {wanted}. `ckpt ls` lists them.")
    return None, passed


def complete_steps(runs: Sequence[Run], allow: Globals, lineage: Lineage) -> Iterator[tuple[int, Contents]]:
    """Yields the number and the contents of each complete step, newest first. Each is opened when its turn comes."""
    for step in oldest_first(step for run in runs for step in run.steps)[::-1]:
        status = probe_step(step.location, allow, lineage)
        if isinstance(status, Committed):
            yield step.number, Contents.of(status)


def _non_finite_warning(
    found: FoundStep, contents: Contents, runs: Sequence[Run], allow: Globals, needed: Contents
) -> list[str]:
    if not contents.non_finite:
        return []
    steps = complete_steps(runs, allow, Lineage())
    good = next((number for number, other in steps if not other.non_finite and not other.lacks(needed)), None)
    advice = f"The newest step without is {good}: load(state, step={good}) resumes from it."
    if good is None:
        advice = "So do all other steps of the run."
    return [f"Step {found.step} holds NaN or infinity in {some(contents.non_finite, 3)}. {advice}"]


def _other_names(run: Run, allow: Globals) -> list[str]:
    """Returns a message for each other family of steps in a root, since the job may be meant to resume from them."""
    messages = []
    for family in families_in(run.root, run.others, allow):
        names = some((step.name for step in Run(run.root, [family], children=run.others).steps), 3)
        messages.append(
            f"{run.root} has no step by the pattern {run.patterns[0].text!r}. These are passed over: {names}. "
            "To resume from those, give the manager their `pattern`, or use ckpt.load."
        )
    return messages


def make_way(folder: Location, allow: Globals) -> str:
    """Sets a step aside that `newest_step` passes over and that a save may not replace, so that the job can go on.

    Returns a message if it has done so.
    """
    status = probe(folder, allow)
    is_damaged = isinstance(status, Unreadable) and isinstance(status.error, DamagedError)
    if not is_damaged and not (isinstance(status, Incomplete) and not status.is_ours):
        return ""
    assert not isinstance(status, Committed)
    return f"{folder} was in the way, and has been moved to {_set_aside(folder)}: {status.error}"


def abandon_non_finite(run: Run, resumed: int, allow: Globals) -> list[str]:
    """Sets aside the steps with NaN at the end of a run, now that its job has gone back to an earlier one.

    They would refuse the job's saves, and a restart would resume from them. Returns a message for each.
    """
    messages = []
    for step in reversed(run.steps):
        if step.number <= resumed:
            break
        status = probe_step(step.location, allow)
        if not isinstance(status, Committed) or step.location.store.is_link(step.location.path):
            continue
        if not Contents.of(status).non_finite:
            break  # it may be a delta of those before it
        aside = _set_aside(step.location)
        messages.append(f"Step {step.number} holds NaN or infinity, and has been moved to {aside}. You may delete it.")
    return messages


def _set_aside(folder: Location) -> Location:
    aside = folder.parent / f"{folder.name}.broken-{new_save_id()}"
    if folder.is_remote:
        for name in folder.walk():
            (folder / name).move_to(aside / name)
    else:
        folder.move_to(aside)
    return aside


def parent_for(run: Run, step: int, last: int | None, full_every: int, allow: Globals) -> str | None:
    """Returns the name of the step that a new one is to be a delta of, or None if it is to be whole.

    Args:
        last: the step that the job has saved or loaded last. Without it, the newest one before `step` is taken.
        full_every: the length of a chain, with its whole checkpoint.
    """
    earlier = [one for one in run.steps if one.number < step and last in (None, one.number)]
    if not earlier:
        return None
    parent = earlier[-1].location
    if parent.store.is_link(parent.path):
        return None  # the delta would name the link's target, which no copy of the run has
    status = probe_step(parent, allow)
    if not isinstance(status, Committed):
        return None
    manifest = status.source.manifest
    depth = manifest.delta.depth if manifest and manifest.delta else 0
    return parent.name if depth + 1 < full_every else None
