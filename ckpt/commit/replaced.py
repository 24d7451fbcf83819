"""Which of the files at a destination a new checkpoint replaces. All others stay."""

import itertools
import posixpath
import re
from collections.abc import Collection, Iterable

from ckpt.checkpoint.files import hidden_part
from ckpt.checkpoint.folder import FolderListing
from ckpt.checkpoint.registry import FORMATS, files_of_trainers, format_of, markers_in
from ckpt.checkpoint.status import Committed, Foreign, Incomplete, Status
from ckpt.checkpoint.undo_log import UndoLog
from ckpt.commit.journal import job_records
from ckpt.formats.dcp.format import DCP
from ckpt.formats.loose_files import LooseFiles
from ckpt.formats.names import OVERWRITING, SCRATCH, has_save_id, is_leftover
from ckpt.formats.output import Footprint
from ckpt.formats.safetensors.index import SHARD_FILE
from ckpt.formats.torch_save.rank_files import name_pattern
from ckpt.storage.location import Location
from ckpt.storage.store import Info
from ckpt.tables.dumps import DUMP_FOLDERS, find_dumps, is_dump_file, module_of

_RANK_IN_NAME = re.compile(r"rank[-_]?[0-9]")
_STATE_NAME = re.compile(
    r"(?i)(^|[._-])(state|states|position|data_?loader|sampler|rng|optim|optimizer|scheduler|scaler|ckpt_meta)"
    r"([._-]|$)|^(plan|meta)$"
)
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl")
_WRITTEN_FOR_PEOPLE = (".log", ".out", ".err", ".md", ".py", ".sh", ".ipynb", ".png")


def replaced_files(new: Footprint, listing: FolderListing, status: Status) -> set[str]:
    """Returns the old checkpoint's files, and those that a reader would take for a part of the new one."""
    formats = {new.format, *(format for format in FORMATS.values() if format.markers(listing.files))}
    if DCP.is_begun(listing.files):
        formats.add(DCP)
    if isinstance(status, Committed) and not status.source.parts:
        formats.add(format_of(status.source))
    names = {name for format in formats for name in format.owned_files(listing.files)}
    names.update(files_of_trainers(listing))
    if isinstance(status, Incomplete):  # it may have lost the marker that would tell its format
        names.update(name for name in listing.files if has_save_id(name) or SHARD_FILE.fullmatch(name))
    for part in {*new.parts, *_old_parts(new, listing, status), *_unfinished_parts(listing)}:
        names.update(_files_of_part(listing, part))
    if isinstance(status, Committed):
        source = status.source
        # One file of any name may be no more than an `rng.pt`, written ahead of the checkpoint that it belongs to.
        is_whole = not names.isdisjoint(source.markers) or len(source.data_files) > 1 or is_loose(new)
        if is_whole and names.issuperset(marker for marker in source.markers if "/" in marker):
            names.update(status.files.own)
            names.update(name for name in status.files.recorded_side_files if name in status.files.listing)
            names.update(_files_of_other_ranks(new, status.files.side_files))
    return names


def interrupted_files(listing: FolderListing, log: UndoLog) -> set[str]:
    """Returns the files of both checkpoints of a commit that has stopped. The folder does not open to say so."""
    names = {*log.added, *log.set_aside}
    for part in {posixpath.dirname(name) for name in names if markers_in([posixpath.basename(name)])}:
        names.update(_files_of_part(listing, part))
    return names


def old_dump_files(new: Footprint) -> dict[str, Info]:
    """Returns the files of dynamic tables that the library would load along with the new checkpoint's dumps.

    Those are all in their folders and in those of other modules beside them, whatever the table and world size.
    """
    dumps = [] if new.is_file else find_dumps(new.names)
    folders = {dump.folder for dump in dumps}
    for above in {posixpath.dirname(dump.folder) for dump in dumps if dump.module is not None}:
        children = (new.folder / above).children()
        modules = [name for name, info in children.items() if info.is_folder and module_of(name) is not None]
        folders.update(posixpath.join(above, name) for name in modules)
    files = {}
    for folder in sorted(folders):
        if new.folder.contains(new.folder / folder):  # what lies behind a link is another checkpoint's
            for name, info in (new.folder / folder).children().items():
                if is_dump_file(name) and not info.is_folder:
                    files[posixpath.join(folder, name)] = info
    return files


def old_state_files(folder: Location, replaced: Collection[str]) -> set[str]:
    """Returns the side files from which a trainer would resume the old checkpoint: dumps, a data position, and such.

    Notes, logs and configurations are not among them, nor is another checkpoint in a subfolder.

    Args:
        replaced: the old checkpoint's own files.
    """
    own_folders = {"", *(posixpath.dirname(name) for name in replaced if markers_in([posixpath.basename(name)]))}
    # DCP has a folder to itself. Beside a file of weights, another pickle may be another model.
    is_dcp = bool(DCP.owned_files([posixpath.basename(name) for name in replaced]))
    names: set[str] = set()
    for own_folder in own_folders:
        for child, info in (folder / own_folder).children().items():
            path = posixpath.join(own_folder, child)
            if child.startswith(".") or path in own_folders or child.endswith(_WRITTEN_FOR_PEOPLE):
                continue
            is_state = bool(_STATE_NAME.search(child) or _RANK_IN_NAME.search(child))
            if info.is_folder:
                names.update(f"{path}/{name}" for name in _state_in_subfolder(folder / path, is_state))
            elif is_state or is_dump_file(child) or (is_dcp and child.endswith(_PICKLE_SUFFIXES)):
                names.add(path)
    # What lies behind a link is another checkpoint's, so only the link goes.
    return {_up_to_link(folder, name) for name in names}


def _state_in_subfolder(subfolder: Location, is_state: bool) -> list[str]:
    """A dump counts only where a trainer would look for it. One in `backup/` is the user's."""
    if not (is_state or subfolder.name in DUMP_FOLDERS or module_of(subfolder.name) is not None):
        return []
    return [name for name in subfolder.walk() if not hidden_part(name) and (is_state or is_dump_file(name))]


def _up_to_link(folder: Location, name: str) -> str:
    ways = itertools.accumulate(name.split("/"), posixpath.join)
    return next((way for way in ways if folder.store.is_link((folder / way).path)), name)


def _files_of_part(listing: FolderListing, part: str) -> list[str]:
    return [f"{part}/{name}" for name in DCP.owned_files(listing.subfolders.get(part, {}))]


def _files_of_other_ranks(new: Footprint, old_side_files: Iterable[str]) -> list[str]:
    """Returns the old side files that a loader would read along with the new ones, such as a third rank's dump."""
    patterns = {name_pattern(name) for name in new.other_files if _RANK_IN_NAME.search(name)}
    return [name for name in old_side_files if name_pattern(name) in patterns]


def is_loose(new: Footprint) -> bool:
    """Whether the checkpoint has no marker that is known by its name, as rank files have none."""
    return not markers_in([posixpath.basename(marker) for marker in new.markers])


def _old_parts(new: Footprint, listing: FolderListing, status: Status) -> list[str]:
    """Returns the DCP subfolders that together are the checkpoint here.

    A folder that merely has some checkpoint inside it opens too, but that one is nobody's to replace.
    """
    if markers_in(listing.files) or isinstance(status, Foreign):
        return []
    parts = listing.dcp_subfolders()
    manifest = status.source.manifest if isinstance(status, Committed) else None
    is_a_trainers = "model" in parts or files_of_trainers(listing)
    is_one_checkpoint = is_a_trainers or new.parts.intersection(parts) or (manifest and manifest.parts)
    return parts if is_one_checkpoint else []


def _unfinished_parts(listing: FolderListing) -> list[str]:
    """Returns the subfolders that hold nothing but what jobs here have begun to write, or to remove."""
    save_ids = job_records(SCRATCH, listing.files)
    parts = []
    for name, files in listing.subfolders.items():
        is_unfinished = all(map(is_leftover, files))
        is_ours = OVERWRITING in listing.files or any(save_id in file for save_id in save_ids for file in files)
        if is_unfinished and is_ours:
            parts.append(name)
    return parts


def rivals(new: Footprint, listing: FolderListing, gone: set[str]) -> list[str]:
    """Returns what would keep the folder from opening as the new checkpoint, once the files `gone` are."""
    if markers_in(new.markers):
        return []  # a marker in the top folder decides
    kept = {*new.names, *gone}
    names = [
        subfolder
        for subfolder, files in listing.subfolders.items()
        if subfolder not in new.parts and DCP.is_begun([name for name in files if f"{subfolder}/{name}" not in kept])
    ]
    if is_loose(new):
        staying = {name: info for name, info in listing.files.items() if name not in kept and not is_leftover(name)}
        names += LooseFiles(listing.location, staying).checkpoint_files()
    return names
