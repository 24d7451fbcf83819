"""A run: a root of `step-N` folders."""

import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ckpt.core.errors import UsageError
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.formats.names import is_scratch
from ckpt.formats.parents import parents_below, parents_of
from ckpt.formats.registry import require_existing
from ckpt.formats.status import Committed, Lineage, probe
from ckpt.storage.location import Location, PathLike, StorageOptions, locate

_STEP = re.compile(r"step-([0-9]+)")


class Step(NamedTuple):
    number: int
    folder: Location


class Run:
    """One look at a root.

    Attributes:
        steps: its `step-N` folders, oldest first.
        others: the names of all else in it.
    """

    def __init__(self, root: Location) -> None:
        self.root = root
        self.steps: list[Step] = []
        self.others: list[str] = []
        for name, info in root.children().items():
            match = _STEP.fullmatch(name)
            if match and info.is_folder:
                self.steps.append(Step(int(match[1]), root / name))
            elif not is_scratch(name):
                self.others.append(name)
        self.steps.sort(key=lambda step: step.number)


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


def step_folder(root: Location, step: int) -> Location:
    if type(step) is not int or step < 0:
        raise UsageError(f"The step comes first, and is a whole number from 0, not {reprlib.repr(step)}.")
    return root / f"step-{step}"


@dataclass(frozen=True)
class StepSummary:
    """`status` is `committed`, `incomplete`, `unreadable`, `foreign` or `empty`. A delta has a `parent`."""

    step: int
    path: str
    complete: bool
    bytes: int
    problem: str
    status: str
    parent: str | None = None


@dataclass(frozen=True)
class Listing:
    steps: list[StepSummary]


def ls(root: PathLike, *, allow: Allow = (), storage_options: StorageOptions = None) -> Listing:
    """Lists the `step-N` folders of a run, oldest first, and says which are complete. It reads metadata only.

    Args:
        root: the folder that holds the steps.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    location = locate(root, storage_options)
    require_existing(location)
    allowed = resolve(allow)
    summaries = []
    lineage = Lineage()
    for number, folder in Run(location).steps:
        status = probe(folder, allowed, lineage=lineage)
        problem = "" if isinstance(status, Committed) else str(status.error)
        size = sum(info.size for info in folder.walk().values())
        parent = next((str(link.location) for link in parents_of(folder)), None)
        kind = type(status).__name__.lower()
        summaries.append(StepSummary(number, str(folder), not problem, size, problem, kind, parent))
    return Listing(summaries)
