"""`rollback`: makes an earlier step the head of a run, without its job."""

from dataclasses import dataclass

from ckpt.checkpoint.registry import require_existing
from ckpt.checkpoint.status import HostPart
from ckpt.core.errors import CheckpointError, MissingFileError, UsageError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.runs.lines.history import History
from ckpt.runs.lines.moving import restore_names
from ckpt.runs.steps.health import HealthCheck
from ckpt.runs.steps.patterns import parse_pattern
from ckpt.runs.steps.run import SavedStep, find_run
from ckpt.storage.location import Location, PathLike, StorageOptions, locate


@dataclass(frozen=True)
class RollbackResult:
    """What `rollback` has done."""

    step: int
    abandoned: list[str]
    dry_run: bool
    notes: list[Note]


def rollback(
    root: PathLike,
    *,
    to: int,
    pattern: str | None = None,
    dry_run: bool = False,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> RollbackResult:
    """Abandons the steps after `to`, so that the job's next start resumes from there. It removes nothing.

    Stop the job first: its next save would undo the rollback.

    Args:
        root: the job's root, or its mirror.
        to: the step to go on from. It may be an abandoned one, which undoes an earlier rollback.
        pattern: the steps' names, as "model.ckpt-{step}". By default `step-N`, or else the names of known trainers.
        dry_run: whether only to report what would be abandoned.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    if isinstance(to, bool) or not hasattr(to, "__index__"):
        raise UsageError(f"The step to go back to is a whole number, not {to!r}.")
    step_pattern = None if pattern is None else parse_pattern(pattern)
    location = locate(root, storage_options)
    require_existing(location)
    allowed = resolve(allow)
    run = find_run(location, step_pattern, allowed)
    history = History([run], allowed)
    head = _good_step(history, location, int(to), allowed)

    before = history.steps()
    start = history.line_through(history.base(head))
    history.adopt(history.fork(head.number, goes_back=True, start=start))
    abandoned = [str(step.location) for step in before if history.is_abandoned(step.location)]
    if not dry_run:
        history.write_forks(location)
        restore_names(location, history, allowed)
    notes = []
    if run.is_guess:
        notes.append(Note("skipped", "", "another trainer does not read this record: tell it the step to resume from"))
    return RollbackResult(head.number, abandoned, dry_run, notes)


def _good_step(history: History, root: Location, number: int, allow: Globals) -> SavedStep:
    """Refuses a step that the job would pass over, since it would then resume from another than was asked for."""
    steps = [step for step in history.steps() if step.number == number and history.save_id(step.location)]
    steps = steps or history.latest_abandoned(number)
    if not steps:
        known = some(sorted({step.number for step in history.all_steps()} - {number}, reverse=True)) or "none"
        raise MissingFileError(
            f"{root} has no finished step {number}. It has: {known}. If only the job's mirror has it, give that."
        )
    health = HealthCheck(allow).of(steps[0].location)
    # Only the job sees whether the other hosts have the rest of a part.
    problem = "" if isinstance(health.status, HostPart) else health.problem
    if problem or health.non_finite:
        problem = problem or f"it holds NaN or infinity in {some(health.non_finite, 3)}."
        raise CheckpointError(f"No job would resume from step {number}: {problem} Choose another with `ckpt ls`.")
    return steps[0]
