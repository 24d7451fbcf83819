"""The reasons for which a job does not start to write to a destination."""

import posixpath
from collections.abc import Collection
from pathlib import PurePosixPath

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.status import HostPart, Incomplete, Unreadable
from ckpt.commit.replaced import rivals
from ckpt.commit.survey import Survey
from ckpt.core.errors import ExistsError, UsageError, some
from ckpt.formats.names import is_leftover
from ckpt.formats.output import Footprint
from ckpt.storage.location import Location


def refuse_overlap(source: Location, destination: Location) -> None:
    """Raises if writing to the destination could change the source."""
    if source.contains(destination) or destination.contains(source):
        raise UsageError(
            f"The destination {destination} and the source {source} are the same, or one lies inside the other. "
            "The source is never changed: choose a destination outside it."
        )


def refuse_overlap_with(files: StoredFiles, destination: Location) -> None:
    """Raises if writing to the destination could change a checkpoint, or one that it builds on."""
    for own in (files, *files.ancestors):
        source = own.source
        places = [source.folder / name for name in own.listing]
        if source.owns_folder:
            links = [file for file in places if file.store.is_link(file.path)]
            places = [source.folder, *(source.folder / part for part in source.parts), *links]
        for place in places:
            refuse_overlap(place, destination)


def refuse_wrong_type(new: Footprint) -> None:
    """Refuses a folder where a file is to be, a file where a folder is, and a link that leads nowhere."""
    location = new.location
    info = location.info()
    if info is None:
        if location.store.is_link(location.path):
            raise ExistsError(f"{location} is a link that leads nowhere. Remove it, or choose another destination.")
    elif info.is_folder and new.is_file:
        raise ExistsError(f"{location} is a folder, and this format is a file. Choose another destination.")
    elif not info.is_folder and not new.is_file:
        raise ExistsError(f"{location} is a file, and this format is a folder. Choose another destination.")


def refuse_taken(found: Survey, others_allowed: bool) -> None:
    """Refuses to replace anything but unfinished work of ours. This is the one refusal that `overwrite` lifts."""
    new = found.footprint
    taken = [name for name in new.names if name in found.files]
    if not new.is_file and found.is_our_unfinished_work:
        taken = [name for name in taken if name not in found.replaced]
    else:
        taken += [name for name in found.replaced if not is_leftover(name)]
    taken += found.unmarked_data
    if taken or found.is_between_checkpoints:
        raise exists_error(found, taken)
    if found.staying() and not others_allowed and not found.scratch:
        raise not_empty_error(found, found.staying())


def refuse_obstacles(found: Survey, names: Collection[str]) -> None:
    """Refuses what stands in the way of the files `names`, and is not ours to remove even with `overwrite`."""
    if not found.footprint.is_file:
        _refuse_rivals(found)
        _refuse_clashes(found, names)
        _refuse_links(found, names)


def _refuse_rivals(found: Survey) -> None:
    names = rivals(found.footprint, found.listing, found.replaced)
    if names:
        raise ExistsError(
            f"{found.footprint.location} holds {some(names, 3)}, beside which the new checkpoint would not open. "
            "Move that away, or choose another destination."
        )


def _refuse_clashes(found: Survey, names: Collection[str]) -> None:
    """A file cannot take the name of a folder, nor a folder that of a file. The commit would stop halfway."""
    old_folders = {name for name, info in found.listing.children.items() if info.is_folder}
    old_folders |= _folders_above(found.files)
    clashes = old_folders.intersection(names) | _folders_above(names).intersection(found.files)
    if clashes:
        raise ExistsError(
            f"{found.footprint.location} holds {some(sorted(clashes), 3)}: a file where the new checkpoint has a "
            "folder, or a folder where it has a file. Move that away, or choose another destination."
        )


def _folders_above(names: Collection[str]) -> set[str]:
    folders = {PurePosixPath(name) for name in set(map(posixpath.dirname, names))}
    return {str(above) for folder in folders for above in (folder, *folder.parents)}


def _refuse_links(found: Survey, names: Collection[str]) -> None:
    """The files in a linked folder may be those of another checkpoint, or of the source."""
    folder = found.footprint.folder
    subfolders = {posixpath.dirname(name) for name in names if name in found.files}
    for subfolder in sorted(subfolders - {""}):
        if not folder.contains(folder / subfolder):
            raise ExistsError(
                f"{folder / subfolder} leads to {(folder / subfolder).resolved()} by a link, and files there would "
                "be replaced. Remove the link, or choose another destination."
            )


def exists_error(found: Survey, names: Collection[str]) -> ExistsError:
    """Returns the refusal to replace these files without `overwrite`."""
    location = found.footprint.location
    fix = "Choose another destination, or give --overwrite (overwrite=True)."
    if found.footprint.is_file:
        is_beside = names and location.name not in names
        return ExistsError(f"{found.footprint.folder / min(names) if is_beside else location} already exists. {fix}")
    if isinstance(found.status, HostPart):
        return ExistsError(f"{location} already exists: it is one host's part of a step. {fix}")
    if isinstance(found.status, (Unreadable, Incomplete)):
        return ExistsError(f"{location} already exists, and does not open: {found.status.error} {fix}")
    return ExistsError(f"{location} already exists: {some(sorted(set(names)), 3)} would be replaced. {fix}")


def not_empty_error(found: Survey, names: Collection[str]) -> ExistsError:
    """Returns the refusal to write beside these files without `overwrite`."""
    return ExistsError(
        f"{found.footprint.location} already exists and is not empty: it holds {some(names, 3)}. "
        "Choose another destination, or give --overwrite to write beside these."
    )
