"""A run: a root that holds steps, each under a name with its number."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckpt.checkpoint.files import is_host_root
from ckpt.checkpoint.parents import parents_below
from ckpt.checkpoint.registry import looks_like_checkpoint, markers_in
from ckpt.checkpoint.status import Committed, Empty, Foreign, Lineage, Status, probe
from ckpt.core.errors import MissingFileError, NotACheckpointError, UsageError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.names import is_scratch, split_run
from ckpt.runs.steps.patterns import BARE_NUMBERS, OTHER_TRAINERS, STEP_N, Position, StepPattern
from ckpt.runs.steps.records import StepRecords
from ckpt.storage.location import Location
from ckpt.storage.store import Info


class SavedStep(NamedTuple):
    """A folder, or a single file. Several may have the same position, as `step-7` and `step-007` do."""

    position: Position
    location: Location

    @property
    def number(self) -> int:
        return self.position.step

    @property
    def name(self) -> str:
        return self.location.name


def oldest_first(steps: Iterable[SavedStep]) -> list[SavedStep]:
    """At one position the longer name comes later, as Lightning's `-v1` does."""
    return sorted(steps, key=lambda step: (step.position, len(step.name), step.name))


class Run:
    """One look at a root.

    Args:
        patterns: the families of names that are steps. There are several only where that is a guess.
        is_guess: whether they are taken from the names alone, and are not ours.
        children: what the root holds, if it has just been listed.

    Attributes:
        steps: family by family, and oldest first in each.
        others: all else in the root, by name.
        id: the run's id, in a host's own root. Other jobs may have left files there.
        strangers: the names of those jobs' steps, which are in neither `steps` nor `others`.
    """

    def __init__(
        self,
        root: Location,
        patterns: Sequence[StepPattern],
        *,
        is_guess: bool = False,
        children: dict[str, Info] | None = None,
    ) -> None:
        self.root = root
        self.patterns = patterns
        self.is_guess = is_guess
        if children is None:
            children = root.children()
        self.steps = [step for pattern in patterns for step in _steps_among(children, root, pattern)]
        names = {step.name for step in self.steps}
        self.others = {name: info for name, info in children.items() if name not in names and not is_scratch(name)}
        self.id: str | None = None
        self.strangers: list[str] = []

    def at(self, root: Location) -> "Run":
        """Returns the steps of the same families in another root."""
        return Run(root, self.patterns, is_guess=self.is_guess)

    def passed_over(self, names: Iterable[str], allow: Globals, advice: str = "") -> list[Note]:
        """Returns a note for each of these names in the root, which are not steps."""
        if not self.steps and self._is_no_run(allow):
            message = "it is one checkpoint, not a folder of steps; `ckpt inspect` shows what it holds"
            return [Note("skipped", str(self.root), message)]
        families = " or ".join(repr(pattern.text) for pattern in self.patterns)
        message = f"it is not a step by the pattern {families}" if self.steps else "it is not named as a step"
        if not self.steps:
            advice = "; for steps of other names give --pattern, as in 'snapshot_{step}'"
        notes = [Note("skipped", name, message + advice) for name in names]
        of_stranger = "it is of another run, which has used this host earlier"
        return [*notes, *(Note("skipped", name, of_stranger) for name in self.strangers)]

    def _is_no_run(self, allow: Globals) -> bool:
        """Whether the root is a checkpoint. A lone `ckpt_100.pt` in it may be a run's first step instead."""
        if any(char.isdigit() for name in self.others for char in name):
            return self.has_own_save()
        return isinstance(probe(self.root, allow), Committed)

    def doubt(self, allow: Globals) -> str:
        """Says why a guess is not good enough to remove anything by it, and what to do. Empty if it is."""
        if not self.is_guess or not self.steps:
            return ""
        names = some((step.name for step in self.steps), 5)
        if len(self.patterns) > 1:
            choices = " or ".join(f"--pattern '{pattern.text}'" for pattern in self.patterns)
            return f"{self.root} has steps with several kinds of names ({names}). Choose one: {choices}."
        fix = f"If they are the steps of one run, give --pattern '{self.patterns[0].text}'."
        is_bare = self.patterns[0] is BARE_NUMBERS
        if self.has_own_save() or (is_bare and self.is_one_checkpoint(allow)):
            return f"{self.root} is a checkpoint itself, and {names} may belong to it. {fix}"
        if is_bare:
            return f"The numbers in {self.root} ({names}) may be dates, seeds, widths or the ids of jobs. {fix}"
        return ""

    def require_certain(self, allow: Globals) -> None:
        """Raises unless it is known which names are the steps of one run."""
        doubt = self.doubt(allow)
        if doubt:
            raise UsageError(f"Nothing is removed. {doubt}")

    def is_one_checkpoint(self, allow: Globals) -> bool:
        """Whether the root is a checkpoint that has more in it than the names that look like steps."""
        return self.has_own_save() or (bool(self.others) and isinstance(probe(self.root, allow), Committed))

    def has_own_save(self) -> bool:
        """Whether a checkpoint has been saved or begun in the root itself."""
        return bool(markers_in(self.others)) or DCP.is_begun(self.others)


def _steps_among(children: dict[str, Info], root: Location, pattern: StepPattern) -> list[SavedStep]:
    steps = []
    for name, info in children.items():
        position = pattern.position(name)
        if position is not None and (info.is_folder or pattern.takes_files):
            steps.append(SavedStep(position, root / name))
    return oldest_first(steps)


def find_run(root: Location, pattern: StepPattern | None, allow: Globals) -> Run:
    """Returns the steps with a user's pattern. Without one, the `step-N` folders, or else those of other trainers."""
    children = root.children()
    run = Run(root, [pattern or STEP_N], children=children)
    if is_host_root(root):
        run = _last_run_on_host(run, children, allow)
    if pattern:
        _check_pattern(run, allow)
    if pattern or run.steps:
        return run
    return Run(root, families_in(root, children, allow), is_guess=True, children=children)


def _last_run_on_host(found: Run, children: dict[str, Info], allow: Globals) -> Run:
    """Returns the run that has saved on a host last. One host has one clock, so the times can tell."""
    root = found.root
    records = StepRecords(allow)
    numbered = [name for name, info in children.items() if info.is_folder and any(map(str.isdigit, name))]
    lines = {name: records.line(root / name) for name in numbered}
    run_ids = {name: line.run for name, line in lines.items() if line}
    times = {name: info.modified for name in run_ids if (info := (root / name / METADATA).info())}
    if not times:
        return found
    run_id = run_ids[max(times, key=times.__getitem__)]
    own = {name: info for name, info in children.items() if run_ids.get(name, run_id) == run_id}
    run = Run(root, found.patterns, children=own)
    run.id = run_id
    run.strangers = sorted(children.keys() - own.keys())
    for name in list(run.others):
        plain_name, named_run = split_run(name)
        position = run.patterns[0].position(plain_name)
        if named_run == run_id and position is not None:
            run.steps = oldest_first([*run.steps, SavedStep(position, root / name)])
            del run.others[name]
    return run


def families_in(root: Location, children: dict[str, Info], allow: Globals) -> list[StepPattern]:
    """Returns the known families that have a step in a root. A bare number alone is no sign of one."""
    families = [pattern for pattern in (STEP_N, *OTHER_TRAINERS) if _steps_among(children, root, pattern)]
    numbered = _steps_among(children, root, BARE_NUMBERS)
    if any(not isinstance(probe(step.location, allow), (Foreign, Empty)) for step in numbered):
        families.append(BARE_NUMBERS)
    return families


def _check_pattern(run: Run, allow: Globals) -> None:
    """Refuses a pattern that misses all that could be steps, or that takes a checkpoint's own folders for steps."""
    text = run.patterns[0].text
    if not run.steps:
        numbered = [name for name in run.others if any(character.isdigit() for character in name)]
        likely = [name for name in numbered if run.others[name].is_folder or looks_like_checkpoint([name])]
        if likely:
            raise MissingFileError(f"Nothing in {run.root} matches the pattern {text!r}. It holds {some(likely, 5)}.")
    elif markers_in(run.others):
        status = probe(run.root, allow)
        own = {name.partition("/")[0] for name in status.files.own} if isinstance(status, Committed) else set()
        if any(step.name in own for step in run.steps):
            raise UsageError(f"{run.root} is one checkpoint, and {text!r} matches its data. Give the folder above it.")


def probe_step(location: Location, allow: Globals, lineage: Lineage | None = None) -> Status:
    """Says what a step is. A file is one only if it is a checkpoint by itself, unlike one rank's file."""
    status = probe(location, allow, lineage=lineage)
    if not isinstance(status, Committed) or status.source.folder != location.parent:
        return status
    if status.files.own != [location.name]:
        return Foreign(NotACheckpointError(f"{location} is only one of the files of a checkpoint."))
    return status


def may_be_step(location: Location) -> bool:
    """No pattern takes a name without a number for a step."""
    return any(character.isdigit() for character in location.name)


def files_of(location: Location) -> dict[str, Info]:
    """Returns the files in a step, or the one that it is."""
    files = location.walk()
    info = None if files else location.info()
    return {location.name: info} if info and not info.is_folder else files


def with_ancestors(root: Location, names: Iterable[str]) -> list[str]:
    """Returns these names in a root, each after those of its ancestors that lie in the root too."""
    inside = f"{root.resolved().path.rstrip('/')}/"
    ordered: dict[str, None] = {}
    entered = set()
    waiting = list(names)[::-1]
    while waiting:
        name = waiting[-1]
        if name in entered:
            ordered.setdefault(waiting.pop())
            continue
        entered.add(name)
        for parent, _ in parents_below(root / name):
            ancestor = parent.path.removeprefix(inside).partition("/")[0]
            if parent.path.startswith(inside) and ancestor not in entered and parent.info():
                waiting.append(ancestor)
    return list(ordered)
