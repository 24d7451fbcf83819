"""Removes what no reader looks at any more: the old checkpoint's files, and those of jobs that have ended."""

import logging
import posixpath
from collections.abc import Collection
from contextlib import suppress

from ckpt.checkpoint.undo_log import SET_ASIDE
from ckpt.commit.publishing import remove_clone
from ckpt.core.background import overlapped
from ckpt.core.errors import CheckpointError, StorageError
from ckpt.formats.names import OVERWRITING, is_leftover
from ckpt.formats.output import Footprint
from ckpt.storage.location import Location

_log = logging.getLogger("ckpt")


def remove_files(folder: Location, names: Collection[str]) -> None:
    """`OVERWRITING` goes last, since it is what tells readers to pass over the others."""
    overlapped(Location.remove, [folder / name for name in names if name != OVERWRITING], folder.requests)
    if OVERWRITING in names:
        (folder / OVERWRITING).remove()


def remove_empty_folders(folder: Location) -> None:
    """Removes a local folder that holds no file, at any depth. If another job adds one meanwhile, it raises."""
    if folder.walk() or folder.store.is_link(folder.path):
        return
    for name, info in folder.children().items():
        if info.is_folder:
            remove_empty_folders(folder / name)
    folder.remove()


def remove_after_commit(new: Footprint, names: Collection[str]) -> None:
    """Removes these files and the folders that they leave empty. A failure only warns: the job has succeeded."""
    folder = new.folder
    try:
        remove_files(folder, names)
        if new.is_file:
            return
        for subfolder in sorted({posixpath.dirname(name) for name in names} - {""}, reverse=True):
            if not (folder / subfolder).walk():
                (folder / subfolder).remove_tree()
        if (folder / SET_ASIDE).info():
            (folder / SET_ASIDE).remove_tree()
        remove_clone(folder)
    except CheckpointError as error:
        _log.warning("Old files are left in %s, which do no harm: %s", folder, error)


def abort_uploads(new: Footprint) -> None:
    """Ends the uploads that killed jobs have left open here, which a bucket would keep and bill."""

    def is_ours(name: str) -> bool:
        is_in_folder = not new.is_file and posixpath.dirname(name) in {"", *new.parts}
        is_owned = is_leftover(name) or new.format.owned_files([posixpath.basename(name)])
        return name in new.names or bool(is_in_folder and is_owned)

    with suppress(StorageError):  # it needs a permission that a job may lack
        new.folder.store.abort_uploads(new.folder.path, is_ours)
