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
from ckpt.formats.names import HOLDS, REMOVING, is_leftover
from ckpt.storage.location import Location

IDLE_SECONDS = 6 * 3600  # no save goes this long without finishing a file


class Hold(msgspec.Struct, frozen=True, tag_field="kind"):
    """A hold on the step of this name. Each kind says for itself how long it lasts."""

    step: str

    def held_steps(self, root: Location) -> dict[str, str]:
        """Returns who needs the step, by the name that it has now. Empty once the hold has ended."""
        raise NotImplementedError


class DeltaHold(Hold, frozen=True, tag="delta"):
    """Lasts as long as a delta outside the run. `delta` is its path from the run's root."""

    delta: str

    def held_steps(self, root: Location) -> dict[str, str]:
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


def place_hold(root: Location, hold: Hold) -> None:
    """Leaves a hold, and raises IncompleteError if it has come too late."""
    (root / HOLDS / digest_of(repr(hold))).write_bytes(msgspec.json.encode(hold))
    step = root / hold.step
    info = step.info()
    if info is None or (info.is_folder and (step / REMOVING).info()):
        raise IncompleteError(f"{step} has just been pruned. Use another step.")


def hold_parent(parent: Location, delta: Location) -> None:
    """Holds the parent of a delta that is about to be committed, if the parent's run could not see that delta."""
    step = parent.resolved()
    if not _has_number(step):
        step = step.parent  # it may be one part of a step
    root = step.parent
    if not _has_number(step) or root.contains(delta):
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
    """The holds in one root, as a prune sees them."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._seen: set[str] = set()
        self._ended: list[Location] = []

    def look(self) -> dict[str, str]:
        """Returns the reason for each held step, by its name. A later call returns only the holds that are new."""
        reasons = {}
        for name in sorted((self._root / HOLDS).children().keys() - self._seen):
            self._seen.add(name)
            file = self._root / HOLDS / name
            hold = None if is_leftover(name) else _read_hold(file)
            if hold is None:
                continue
            held = hold.held_steps(self._root)
            reasons.update(held)
            if not held:
                self._ended.append(file)
        return reasons

    def remove_ended(self) -> None:
        """Removes the holds that have ended, unless their readers have come back, and then their folder if it can."""
        with suppress(StorageError):
            for file in self._ended:
                hold = _read_hold(file)
                if hold and not hold.held_steps(self._root):
                    file.remove()
            if self._ended and not (self._root / HOLDS).children():
                self._root.store.remove_folder((self._root / HOLDS).path)


def _read_hold(file: Location) -> Hold | None:
    try:
        return msgspec.json.decode(file.read_bytes(MiB), type=DeltaHold)
    except MissingFileError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(
            f"Nothing is removed: the hold {file} is damaged, or of a later release ({error}). "
            "Upgrade torchrec-ckpt, or delete it if nothing needs its step."
        ) from error


def _has_number(location: Location) -> bool:
    """No pattern takes a name without a number for a step."""
    return any(character.isdigit() for character in location.name)


def _is_being_written(folder: Location) -> bool:
    files = folder.walk()
    recent = {name for name, info in files.items() if is_leftover(name) and time.time() - info.modified < IDLE_SECONDS}
    status = probe(folder, {}) if recent else None
    return bool(recent.difference(status.files.own) if isinstance(status, Committed) else recent)
