"""What a sync knows about the steps on both sides, from one round to the next."""

import posixpath
import time
from collections import defaultdict
from dataclasses import dataclass

from ckpt.checkpoint.registry import looks_like_checkpoint
from ckpt.checkpoint.status import Committed, Foreign, HostPart, Incomplete, Unreadable
from ckpt.checkpoint.trainers import hugging_face
from ckpt.core.background import overlapped
from ckpt.core.errors import DamagedError
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.names import has_save_id
from ckpt.runs.keeping.retention import Contents
from ckpt.runs.steps.health import HealthCheck
from ckpt.runs.steps.run import files_of
from ckpt.storage.location import Location
from ckpt.storage.store import Info

_WRITING_SECONDS = 600  # a trainer that has touched no file of a step for this long is done with it


@dataclass(frozen=True)
class Look:
    """A step's `Health` in outline, without the metadata, which may take megabytes.

    Attributes:
        files: as they were just before the look.
        contents: None unless it opens.
        problem, has_failed: as in `Health`.
        is_finished: whether its writer is done with it, whether or not it opens here.
        is_damaged: whether it is a checkpoint that has lost a file, or whose metadata is damaged.
        parents: those of a delta that opens.
    """

    files: dict[str, Info]
    contents: Contents | None
    problem: str
    has_failed: bool = False
    is_finished: bool = True
    is_damaged: bool = False
    parents: tuple[Location, ...] = ()

    @property
    def is_sound(self) -> bool:
        """Whether nothing is known against its files. Its weights may still hold NaN."""
        return not self.problem

    @property
    def is_being_written(self) -> bool:
        return is_being_written(self.files)

    def shares_a_save_with(self, other: "Look") -> bool:
        """Whether both have a data file of one save of ours. That shows even if one of them no longer opens."""
        return any(has_save_id(name) and name in other.files for name in self.files)


def is_being_written(files: dict[str, Info]) -> bool:
    """Whether Hugging Face's Trainer is at work in a step. Its model opens long before the step is finished."""
    is_recent = any(time.time() - info.modified < _WRITING_SECONDS for info in files.values())
    return is_recent and hugging_face.is_begun(files)


class Looks:
    """Opens a step again only if its files or an ancestor's have changed, so that a round with no news is cheap."""

    def __init__(self, allow: Globals) -> None:
        self._allow = allow
        self._health = HealthCheck(allow)
        self._looks: dict[Location, Look] = {}

    def refresh(self) -> None:
        """Forgets the steps that have changed or do not open, and the deltas that build on them."""
        self._health = HealthCheck(self._allow)
        opened = [step for step, look in self._looks.items() if look.contents is not None]
        listings = overlapped(files_of, opened, max((step.requests for step in opened), default=1))
        same = [step for step, files in zip(opened, listings) if files == self._looks[step].files]
        places = {step.resolved() for step in same}
        children = defaultdict(list)
        for step in same:
            for parent in self._looks[step].parents:
                children[parent].append(step)
        changed = [parent for parent in children if parent not in places]
        stale = set()
        while changed:
            for child in children.pop(changed.pop(), []):
                stale.add(child)
                changed.append(child.resolved())
        self._looks = {step: self._looks[step] for step in same if step not in stale}

    def at(self, step: Location) -> Look:
        if step not in self._looks:
            self._looks[step] = self._take(step)
        return self._looks[step]

    def _take(self, step: Location) -> Look:
        files = files_of(step)
        health = self._health.of(step)
        status = health.status
        if isinstance(status, Committed):
            parents = tuple(parent.location for parent in status.source.parents)
            return Look(files, Contents.of(status), health.problem, health.has_failed, parents=parents)
        if isinstance(status, HostPart):
            return Look(files, None, health.problem)
        has_weights = looks_like_checkpoint([posixpath.basename(name) for name in files])
        is_finished = isinstance(status, Unreadable) or (isinstance(status, Foreign) and has_weights)
        is_damaged = isinstance(status, Incomplete) or isinstance(status.error, DamagedError)
        return Look(files, None, health.problem, is_finished=is_finished, is_damaged=is_damaged)
