"""Puts the files with fixed names in place, so that the destination is never seen as a mix of old and new.

- Where one file decides, as a marker usually does, writing that file is the whole change.
- Otherwise, on a file system that can, the change is made in a clone of the folder, and the two are swapped.
- Otherwise it is made step by step under an undo log. Readers refuse the folder while that log is there.
"""

import logging
import os
import posixpath
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from ckpt.checkpoint.undo_log import SET_ASIDE, UNDO_LOG, UndoLog
from ckpt.core.errors import StorageError
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.names import is_scratch
from ckpt.formats.output import Publication, scratch_beside
from ckpt.storage.links import clone_folder, inodes_below
from ckpt.storage.location import Location, locate

_log = logging.getLogger("ckpt")


@dataclass(frozen=True)
class Change:
    """What a commit does to the names in a folder.

    Attributes:
        markers: the files that complete the new checkpoint.
        existing: those of the publication's final names that are taken.
        withdrawn: the old checkpoint's files that must not be seen beside the new one, with its markers first.
    """

    folder: Location
    publication: Publication
    markers: Collection[str]
    existing: Collection[str]
    withdrawn: list[str]

    @property
    def names(self) -> list[str]:
        """The names that get a new file, with the markers last."""
        names = [*self.publication.moves.values(), *self.publication.contents]
        return sorted(names, key=lambda name: name in self.markers)

    @property
    def decisive_names(self) -> list[str]:
        """Without the manifest's readable copies, which no reader looks at."""
        return [name for name in self.names if posixpath.basename(name) != READABLE_COPY]


def publish(change: Change) -> None:
    """Makes the change in the first of the three ways that is possible."""
    names = change.decisive_names
    replaces = bool(change.withdrawn) or any(name in change.existing for name in names)
    if len(names) <= 1 and not change.withdrawn:
        _place(change, change.folder, names, exclusive=not replaces)
    elif not (replaces and _publish_by_swap(change)):
        _publish_under_undo_log(change)
    _place_readable_copies(change)


def publish_with_neighbours(change: Change) -> None:
    """Publishes one file with those that belong beside it, in a folder that is not ours to swap or to block.

    The old file goes first and the new one comes last, so neither is ever seen beside the other's neighbours.
    """
    for name in sorted(change.existing, key=lambda name: name not in change.markers):
        (change.folder / name).remove()
    sync_folders(change.folder, change.existing)
    _place(change, change.folder, change.names, exclusive=True)


def publish_by_adding(change: Change) -> None:
    """Publishes where nothing can be removed. Readers take the folder for incomplete until its last marker is there."""
    _place(change, change.folder, change.decisive_names, exclusive=True)
    _place_readable_copies(change)


def _place_readable_copies(change: Change) -> None:
    try:
        _place(change, change.folder, sorted(set(change.names) - set(change.decisive_names)))
    except StorageError as error:
        _log.warning("The checkpoint is complete, but has no readable copy of its manifest: %s", error)


def _place(change: Change, folder: Location, names: list[str], exclusive: bool = False) -> None:
    """Gives each name its new file. All else is durable before a marker is written."""
    staged = {name: scratch for scratch, name in change.publication.moves.items()}
    others = [name for name in names if name not in change.markers]
    markers = [name for name in names if name in change.markers]
    for batch in (others, markers):
        for name in batch:
            if name in staged:
                (folder / staged[name]).move_to(folder / name, exclusive=exclusive)
            else:
                (folder / name).write_bytes(change.publication.contents[name], exclusive=exclusive)
        sync_folders(folder, batch)


def sync_folders(folder: Location, names: Collection[str]) -> None:
    """Makes the names of these files durable."""
    for subfolder in sorted({posixpath.dirname(name) for name in names}):
        (folder / subfolder).sync_folder()


def clone_of(folder: Location) -> Location:
    folder = folder.resolved()
    return folder.parent / f"{scratch_beside(folder)}clone"


def _publish_by_swap(change: Change) -> bool:
    """Returns False, with nothing changed, where the folder cannot be cloned or swapped."""
    folder = change.folder.resolved()
    touched = {posixpath.dirname(name) for name in (*change.names, *change.withdrawn)}
    if folder.is_remote or any((folder / name).resolved() != folder / name for name in touched):
        return False  # a change behind a link would be seen before the swap
    if folder.contains(locate(os.curdir)):
        return False  # the swap would leave this process, and the user's shell, in a removed folder
    clone = clone_of(folder)
    remove_clone(folder)
    try:
        if not clone_folder(folder, clone):
            return False
        cloned = inodes_below(clone)
        for name in change.withdrawn:
            (clone / name).remove()
        _place(change, clone, change.decisive_names)
        sync_folders(clone, inodes_below(clone))
        if not folder.store.exchange(folder.path, clone.path):
            return False
        folder.parent.sync_folder()
        ours = {*change.names, *change.withdrawn}
        for name, inode in inodes_below(clone).items():
            is_somebody_elses = name not in ours and not is_scratch(name)
            if is_somebody_elses and cloned.get(name) != inode:  # it was made or replaced in the meantime
                (clone / name).move_to(folder / name)
        return True
    finally:
        with suppress(StorageError):
            remove_clone(folder)


def remove_clone(folder: Location) -> None:
    """Removes the clone beside a folder, if there is one. After a swap, it holds the old files."""
    if not folder.is_remote and clone_of(folder).info():
        clone_of(folder).remove_tree()


def _publish_under_undo_log(change: Change) -> None:
    folder = change.folder
    names = change.decisive_names
    replaced = [name for name in reversed(names) if name in change.existing]
    log = UndoLog(
        added=[name for name in names if name not in change.existing], set_aside=[*replaced, *change.withdrawn]
    )
    if (folder / SET_ASIDE).info():  # left by a job that was killed after its commit
        (folder / SET_ASIDE).remove_tree()
    try:
        log.write(folder)
        for name in log.set_aside:
            (folder / name).move_to(folder / SET_ASIDE / name)
        sync_folders(folder / SET_ASIDE, log.set_aside)
        _place(change, folder, names)
        (folder / UNDO_LOG).remove()
        folder.sync_folder()
    except BaseException as error:
        try:
            undo(folder)
        except StorageError:
            raise StorageError(f"{error} {log.advice(folder)}") from error
        raise


def undo(folder: Location) -> None:
    """Takes back a commit that has not finished, if there is one. It can be repeated after any failure."""
    log = UndoLog.read(folder)
    if log is None:
        return
    for name in reversed(log.added):
        (folder / name).remove()
    for name in reversed(log.set_aside):
        if (folder / SET_ASIDE / name).info():
            (folder / SET_ASIDE / name).move_to(folder / name)
    sync_folders(folder, log.set_aside)
    (folder / UNDO_LOG).remove()
