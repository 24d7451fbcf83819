"""Holds: a reader's word that it needs a step. No pruning removes a held step, or its ancestors.

Each hold is a small file in one folder beside the steps, so a step's own files never change, and one listing finds all.
A reader writes its hold and then looks for the note of a removal, and a prune does the two the other way round.
So at least one of them sees the other.
"""

import posixpath
import time
import warnings
from contextlib import suppress

import msgspec

from ckpt.checkpoint.parents import parents_of
from ckpt.checkpoint.status import Committed, probe
from ckpt.core.errors import CheckpointError, CheckpointWarning, IncompleteError, MissingFileError, StorageError
from ckpt.core.text import MiB
from ckpt.formats.digest import digest_of
from ckpt.formats.names import HOLDS, REMOVING, abandoned_name, is_leftover
from ckpt.runs.steps.recorded_metrics import RecordedMetrics
from ckpt.runs.steps.run import files_of, may_be_step
from ckpt.storage.location import Location

IDLE_SECONDS = 6 * 3600  # no save goes this long without finishing a file
_WRITES = 5


class Hold(msgspec.Struct, frozen=True, tag_field="kind"):
    """A hold on the step of this name. Each kind says for itself how long it lasts."""

    step: str

    def held_steps(self, root: Location, age: float) -> dict[str, str]:
        """Returns who needs the step, by the name that it has now. Empty once the hold has ended.

        Args:
            age: the seconds since the hold's file was last written.
        """
        raise NotImplementedError


class DeltaHold(Hold, frozen=True, tag="delta"):
    """Lasts as long as a delta outside the run. `delta` is its path from the run's root."""

    delta: str

    def held_steps(self, root: Location, age: float) -> dict[str, str]:
        root = root.resolved()
        delta = Location(root.store, posixpath.normpath(posixpath.join(root.path, self.delta)))
        try:
            # The delta's own link counts, since it follows a parent that has been abandoned and renamed.
            parents = [link.location for link in parents_of(delta) if root.contains(link.location)]
            names = [posixpath.relpath(parent.resolved().path, root.path).partition("/")[0] for parent in parents]
            if _is_being_written(delta):
                names.append(self.step)
        except StorageError as error:
            return {self.step: f"the delta {delta} may build on it, and cannot be looked at: {error}"}
        return dict.fromkeys(names, f"the delta {delta} builds on it")


class FollowerHold(Hold, frozen=True, tag="follower"):
    """Lasts for `seconds`, and its follower writes it again before they are over. `follower` is random."""

    save_id: str
    follower: str
    seconds: float

    def held_steps(self, root: Location, age: float) -> dict[str, str]:
        if age > self.seconds:
            return {}
        moved = abandoned_name(self.step, self.save_id)
        return {moved if (root / moved).info() else self.step: "a follower is reading it"}


def place_hold(root: Location, hold: Hold) -> None:
    """Leaves a hold, and raises IncompleteError if it has come too late."""
    write_hold(root, hold)
    require_unpruned(root / hold.step)


def write_hold(root: Location, hold: Hold) -> None:
    """Writes a hold's file, which also renews it."""
    content = msgspec.json.encode(hold)
    for _ in range(_WRITES - 1):
        with suppress(MissingFileError):  # another reader has removed the empty folder just then
            return _file_of(root, hold).write_bytes(content)
    return _file_of(root, hold).write_bytes(content)


def remove_hold(root: Location, hold: Hold) -> None:
    _file_of(root, hold).remove()
    _remove_empty_folder(root)


def removal_note(step: Location, *, is_folder: bool) -> Location:
    """Returns the file that says that a step is being pruned. For a step that is one file, it lies beside it."""
    return step / REMOVING if is_folder else step.parent / f"{REMOVING}-{step.name}"


def require_unpruned(step: Location) -> None:
    """Raises IncompleteError if a prune may have missed what the caller has just written about the step."""
    info = step.info()
    # The note goes after the step, so the step is looked for again.
    if info is None or removal_note(step, is_folder=info.is_folder).info() or not files_of(step):
        raise IncompleteError(f"{step} has just been pruned. Use another step.")


def hold_parent(parent: Location, delta: Location) -> None:
    """Holds the parent of a delta that is about to be committed, if the parent's run could not see that delta."""
    step = parent.resolved()
    if not may_be_step(step):
        step = step.parent  # it may be one part of a step
    root = step.parent
    if not may_be_step(step) or root.contains(delta):
        return
    try:
        place_hold(root, DeltaHold(step.name, posixpath.relpath(f"/{delta.resolved().path}", f"/{root.path}")))
    except (StorageError, UnicodeEncodeError) as error:
        message = (
            f"Pruning {root} may remove the parent of the delta {delta}, since no hold could be left there: {error} "
            "Make the delta whole with `ckpt convert`, or copy its parent."
        )
        warnings.warn(message, CheckpointWarning, stacklevel=1)


class Holds:
    """The holds in one root, as a prune sees them.

    Args:
        recorded: the metrics by which the prune has chosen the best step. A step that gets more is held too, since
            its evaluator may have come and gone in the meantime.
    """

    def __init__(self, root: Location, recorded: RecordedMetrics | None = None) -> None:
        self._root = root
        self._recorded = recorded
        self._seen: set[str] = set()
        self._ended: list[Location] = []

    def look(self) -> dict[str, str]:
        """Returns the reason for each held step, by its name. A later call returns only the holds that are new."""
        reasons = {}
        for name in sorted((self._root / HOLDS).children().keys() - self._seen):
            self._seen.add(name)
            file = self._root / HOLDS / name
            held = None if is_leftover(name) else _held_by(file, self._root)
            if held is None:
                continue
            reasons.update(held)
            if not held:
                self._ended.append(file)
        # These come second, since an evaluator records before it lets go.
        if self._recorded:
            reasons.update(dict.fromkeys(self._recorded.news(), "it has just been given metrics"))
        return reasons

    def remove_ended(self) -> None:
        """Removes the holds that have ended, unless their readers have come back, and then their folder if it can."""
        with suppress(StorageError):
            for file in self._ended:
                if _held_by(file, self._root) == {}:
                    file.remove()
            if self._ended:
                _remove_empty_folder(self._root)


def _file_of(root: Location, hold: Hold) -> Location:
    return root / HOLDS / digest_of(repr(hold))


def _remove_empty_folder(root: Location) -> None:
    if not (root / HOLDS).children():
        root.store.remove_folder((root / HOLDS).path)


def _held_by(file: Location, root: Location) -> dict[str, str] | None:
    """Returns the `held_steps` of the hold in a file, or None if that is gone."""
    info = file.info()
    if info is None:
        return None
    try:
        hold: Hold = msgspec.json.decode(file.read_bytes(MiB), type=DeltaHold | FollowerHold)
    except MissingFileError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(
            f"Nothing is removed: the hold {file} is damaged, or of a later release ({error}). "
            "Upgrade torchrec-ckpt, or delete it if nothing needs its step."
        ) from error
    return hold.held_steps(root, age=time.time() - info.modified)


def _is_being_written(folder: Location) -> bool:
    files = folder.walk()
    recent = {name for name, info in files.items() if is_leftover(name) and time.time() - info.modified < IDLE_SECONDS}
    status = probe(folder, {}) if recent else None
    return bool(recent.difference(status.files.own) if isinstance(status, Committed) else recent)
