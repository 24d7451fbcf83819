"""Which steps of a run stay. `prune`, `sync` and the manager share this one rule.

A step displaces an older one only if it can stand in for it. To be a valid checkpoint is not enough: `rng.pt` is one,
and so is the `model/` of a step whose `optimizer/` was never written. Nor do steps with NaN in their weights suffice.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckpt.checkpoint.registry import looks_like_checkpoint
from ckpt.checkpoint.status import Committed, HostPart
from ckpt.core.errors import UsageError
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.manifest import Metrics
from ckpt.runs.steps.patterns import Position
from ckpt.runs.steps.recorded_metrics import RecordedMetrics
from ckpt.runs.steps.run import SavedStep, oldest_first
from ckpt.runs.steps.trainer_metrics import TrainerMetrics
from ckpt.storage.location import Location
from ckpt.tables.dumps import find_dumps
from ckpt.tables.keys import unwrapped


class Best(NamedTuple):
    """The metric by which one step is the best."""

    metric: str
    is_highest: bool

    @staticmethod
    def parse(text: str | None) -> Best | None:
        if text is None:
            return None
        mode, _, metric = (part.strip() for part in str(text).partition(":"))
        if mode.lower() not in ("max", "min") or not metric:
            raise UsageError(f"Write the best step to keep as max:METRIC or min:METRIC, not as {text!r}.")
        return Best(metric, mode.lower() == "max")

    def among(
        self, steps: Iterable[SavedStep], contents_of: ContentsOf, recorded: RecordedMetrics, allow: Globals
    ) -> SavedStep | None:
        """Returns the best complete step with finite weights, and of equal ones the newest. A link is none."""
        scores = {}
        for step, metrics in metrics_of_steps(steps, contents_of, recorded, allow):
            contents = contents_of(step.location)
            value = metrics.get(self.metric)
            if value is not None and contents and not contents.non_finite:
                scores[step] = value if self.is_highest else -value
        return max(scores, key=scores.__getitem__, default=None)


def metrics_of_steps(
    steps: Iterable[SavedStep], contents_of: ContentsOf, recorded: RecordedMetrics, allow: Globals
) -> Iterator[tuple[SavedStep, Metrics]]:
    """Yields the complete steps, newest first, with the metrics of their trainer, of their save and of `record`."""
    of_trainer = TrainerMetrics(allow)
    for step in oldest_first(steps)[::-1]:
        contents = None if step.location.store.is_link(step.location.path) else contents_of(step.location)
        if contents:
            yield step, {**of_trainer.of(step), **contents.metrics, **recorded.of(step.location)}


@dataclass(frozen=True)
class Retention:
    """The newest `keep` complete steps stay, and so do each multiple of `keep_every` and the `best` step."""

    keep: int | None = None
    keep_every: int | None = None
    best: Best | None = None

    def __post_init__(self) -> None:
        if any(number is not None and number < 1 for number in (self.keep, self.keep_every)):
            raise UsageError("The number of checkpoints to keep, and the interval, must be at least 1.")

    def pins(self, step: int) -> bool:
        """Whether the step stays, whatever comes after it."""
        return self.keep is None or self.is_milestone(step)

    def is_milestone(self, step: int) -> bool:
        """Whether it is a multiple of `keep_every`."""
        return bool(self.keep_every and step % self.keep_every == 0)


@dataclass(frozen=True)
class Contents:
    """What a step holds, in outline.

    Attributes:
        names: the top-level names of its state.
        files: its parts, and the side files and folders that hold state too. Numbers in their names are left out.
        world_size: the number of ranks that saved it.
        per_rank: the series of side files that have one file for each rank, likewise without numbers.
        non_finite: the weights in which its save has found NaN or infinity.
        metrics: those that were saved with it.
    """

    names: frozenset[str] = frozenset()
    files: frozenset[str] = frozenset()
    world_size: int = 1
    per_rank: frozenset[str] = frozenset()
    non_finite: Sequence[str] = ()
    metrics: Metrics = field(default_factory=dict, hash=False)

    @staticmethod
    def of(status: Committed | HostPart) -> Contents:
        source = status.source
        names = {top_level_name(path[0]) for path in source.catalog.paths.values() if path}
        series = Counter(re.sub("[0-9]+", "N", name) for name in status.files.side_files if _holds_state(name))
        files = {*source.arrangement, *(name.partition("/")[0] for name in series)}
        for dump in find_dumps(status.files.side_files):  # a killed job may have left out a table, or its scores
            files.update(f"{dump.full_name} {file.array}" for file in dump.array_files())
        per_rank = {name for name, count in series.items() if count >= source.world_size}
        contents = Contents(frozenset(names), frozenset(files), source.world_size, frozenset(per_rank))
        if source.manifest is None:
            return contents
        return replace(contents, non_finite=source.manifest.non_finite or (), metrics=source.manifest.metrics)

    def outline(self) -> Contents:
        """Returns only what `lacks` compares, which most steps of a run have in common."""
        return replace(self, non_finite=(), metrics={})

    def lacks(self, other: Contents) -> list[str]:
        """Returns what the other step has and this one has not."""
        lacking = {*(other.names - self.names), *(other.files - self.files)}
        if self.world_size == other.world_size > 1:  # a job that is killed may leave the files of some ranks only
            lacking |= other.per_rank - self.per_rank
        return sorted(lacking)


ContentsOf = Callable[[Location], Contents | None]  # None for a step that is not complete


def top_level_name(step: str | int) -> str:
    """Returns the name in the first step of a key's path. In a flat state dict, that step is the whole key."""
    return unwrapped(str(step)).partition(".")[0]


def _holds_state(side_file: str) -> bool:
    name = posixpath.basename(side_file)
    return looks_like_checkpoint([name]) or ".rank_" in name


@dataclass
class _StandIns:
    """The kept steps that have all of one outline of contents, as far as they have been opened.

    Attributes:
        opened: how many of the kept steps have been looked at.
        positions: how many stand-ins lie at each position.
        finite: those that are not known to hold NaN or infinity, newest first.
    """

    opened: int = 0
    positions: Counter[Position] = field(default_factory=Counter)
    finite: deque[SavedStep] = field(default_factory=deque)


class KeptSteps:
    """The steps that stay, added from the newest to the oldest. Each is opened only if an older one depends on it.

    Older steps with the same outline share their stand-ins, so a whole run takes linear time, whatever `keep` is.

    Args:
        proves_good: reads a step. If that shows damage, `contents_of` must return None for it from then on.
    """

    def __init__(
        self, keep: int | None, contents_of: ContentsOf, proves_good: Callable[[Location], bool] | None = None
    ) -> None:
        self._keep = keep
        self._contents_of = contents_of
        self._proves_good = proves_good
        self._steps: list[SavedStep] = []
        self._contents: dict[Location, Contents | None] = {}
        self._outlines: set[Contents] = set()
        self._stand_ins: dict[Contents, _StandIns] = {}

    def add(self, step: SavedStep) -> None:
        self._steps.append(step)

    def displace(self, older: SavedStep, contents: Contents) -> bool:
        """Whether enough of these steps can stand in for an older one. `Contents()` asks for any complete ones.

        Steps at one position count once, and none of them displaces another: nothing says which is the better.
        """
        if self._keep is None or len(self._steps) < self._keep:
            return False
        found = self._stand_ins.setdefault(contents.outline(), _StandIns())
        while len(found.positions) - (older.position in found.positions) < self._keep:
            if not self._open_next(found, contents):
                return False
        return True

    def is_last_good(self, older: SavedStep, contents: Contents | None) -> bool:
        """Whether an older step has finite weights, and none of those that could stand in for it is good."""
        if contents is None or contents.non_finite:
            return False
        found = self._stand_ins.setdefault(contents.outline(), _StandIns())
        while True:
            newer = next((step for step in found.finite if step.position != older.position), None)
            if newer is None:
                if not self._open_next(found, contents):
                    return True
            elif self._proves_good is None or self._proves_good(newer.location):
                return False
            else:
                self._take_back(newer)

    def lack(self, contents: Contents) -> list[str]:
        """Returns what some of the complete steps that `displace` has opened do not have of an older one."""
        return sorted({name for newer in self._outlines for name in newer.lacks(contents)})

    def _open_next(self, found: _StandIns, contents: Contents) -> bool:
        """Looks at one more of the kept steps. Returns False if there is none."""
        if found.opened == len(self._steps):
            return False
        step = self._steps[found.opened]
        found.opened += 1
        if step.location not in self._contents:
            self._contents[step.location] = self._contents_of(step.location)
        newer = self._contents[step.location]
        if newer is None:
            return True
        self._outlines.add(newer.outline())
        if not newer.lacks(contents):
            found.positions[step.position] += 1
            if not newer.non_finite:
                found.finite.append(step)
        return True

    def _take_back(self, step: SavedStep) -> None:
        """Drops a stand-in that reading has shown not to be good. With NaN it still counts towards `keep`."""
        now = self._contents[step.location] = self._contents_of(step.location)
        for found in self._stand_ins.values():
            if step in found.finite:
                found.finite.remove(step)
                if now is None:
                    found.positions -= Counter([step.position])
