"""Removes steps that retention has let go, unless something else still needs them."""

import posixpath
import time
from pathlib import PurePath

from ckpt.checkpoint.parents import parents_below
from ckpt.checkpoint.registry import markers_in
from ckpt.checkpoint.status import Committed, Incomplete, Status
from ckpt.core.background import overlapped
from ckpt.core.notes import Note
from ckpt.formats.names import FAILED, REMOVING, is_leftover
from ckpt.runs.keeping.holds import IDLE_SECONDS, Holds, removal_note
from ckpt.runs.steps.run import Run, files_of
from ckpt.storage.links import link_targets
from ckpt.storage.location import Location


def may_remove(folder: Location, status: Status, own_only: bool) -> bool:
    """Only a complete checkpoint that nobody is writing to may go, or unfinished work of ours that is idle."""
    files = status.files.listing if isinstance(status, Committed) else files_of(folder)
    if REMOVING in files:
        return True
    is_recent = any(time.time() - info.modified < IDLE_SECONDS for info in files.values())
    if isinstance(status, Incomplete):
        return all(map(is_leftover, files)) and not is_recent
    if not isinstance(status, Committed) or (own_only and status.source.manifest is None):
        return False
    known = {FAILED, *status.files.own, *status.files.side_files, *status.files.unrelated}
    # An empty one is no job's work. It may be the note of a prune that failed before the note had its name.
    has_unfinished_files = any(name not in known and info.size for name, info in files.items())
    return not (is_recent and has_unfinished_files)


def without_needed(
    run: Run, expired: list[Location], held: dict[str, str], also_linked_from: Location | None, notes: list[Note]
) -> list[Location]:
    """Spares the `held` steps, and each that the run needs: as an ancestor, or by a link to or through it."""
    candidates = {folder.resolved().path: folder for folder in expired}
    going = set(expired)
    holders = [step.location for step in run.steps if step.location not in going]
    holders += [run.root / name for name in run.others if run.root / name not in going]
    linking = [also_linked_from] if also_linked_from and not run.root.is_remote else []

    def spare(target: str, reason: str) -> None:
        for path in (PurePath(target), *PurePath(target).parents):
            folder = candidates.pop(str(path), None)
            if folder:
                notes.append(Note("skipped", folder.name, f"it stays, because {reason}"))
                holders.append(folder)

    for name, reason in held.items():
        spare((run.root / name).resolved().path, reason)
    seen_parents: set[Location] = set()
    while candidates and (holders or linking):
        looked_at = list(holders)
        holders.clear()
        for holder in [] if run.root.is_remote else [*looked_at, *linking]:
            for target in link_targets(holder):
                spare(target, f"a link at {holder} leads into it")
        linking = []
        for holder, links in zip(looked_at, overlapped(parents_below, looked_at, run.root.requests)):
            for parent in {link.location for link in links} - seen_parents:
                seen_parents.add(parent)
                spare(parent.resolved().path, f"the delta {holder.name} builds on it")
                if parent.parent != run.root.resolved():  # a chain may leave the run, and come back
                    holders.append(parent)
    return list(candidates.values())


def remove_steps(steps: list[Location], holds: Holds, notes: list[Note]) -> list[Location]:
    """Removes steps from the last to the first, and returns those that have gone.

    So deltas go before their parents, and a kill leaves no orphan. It stops at a step that a reader has held in the
    meantime, since the rest may be its ancestors.
    """
    held: dict[str, str] = {}
    for index in reversed(range(len(steps))):
        step = steps[index]
        info = step.info()
        if info is None:
            continue  # another prune has been here
        note = removal_note(step, is_folder=info.is_folder)
        was_whole = not info.is_folder or note.info() is None
        if was_whole:
            note.write_bytes(b"")  # empty, so that it fits on a full disk
        held.update(holds.look())
        if step.name in held:
            if was_whole:
                note.remove()
            notes.append(Note("skipped", step.name, f"it stays with the older steps, because {held[step.name]}"))
            return steps[index + 1 :]
        if info.is_folder:
            _remove_folder(step)
        else:
            step.remove()
            note.remove()
    return steps


def _remove_folder(folder: Location) -> None:
    """The markers go first, so that no reader finds it complete with files gone. The note of its removal goes last."""
    real_folder = folder.resolved()
    for name in folder.walk():
        subfolder, basename = posixpath.split(name)
        if markers_in([basename]) and (folder / subfolder).resolved() == real_folder / subfolder:
            (folder / name).remove()
    for name in folder.children().keys() - {REMOVING}:
        (folder / name).remove_tree()
    folder.remove_tree()
