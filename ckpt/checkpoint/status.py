"""What lies at a path, as a type. Whoever might replace or remove something asks here first."""

from dataclasses import dataclass

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.folder import FolderListing
from ckpt.checkpoint.registry import markers_in, read_folder, read_source
from ckpt.checkpoint.undo_log import UNDO_LOG
from ckpt.core.errors import CheckpointError, IncompleteError, MissingFileError, NotACheckpointError, StorageError
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.dcp.format import DCP
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.names import REMOVING, has_save_id, is_leftover, is_scratch
from ckpt.formats.safetensors.index import SHARD_FILE
from ckpt.formats.source import Parent, Source
from ckpt.storage.location import Location


@dataclass(frozen=True)
class Committed:
    """A checkpoint whose metadata opens, and whose files are all there."""

    source: Source
    files: StoredFiles


@dataclass(frozen=True)
class HostPart:
    """What one host has of a step: all the metadata, but not every data file of the step and its ancestors.

    One host cannot tell whether the others still have the rest. So it is neither damage nor unfinished work.
    """

    error: CheckpointError
    source: Source
    files: StoredFiles


@dataclass(frozen=True)
class Incomplete:
    """A save or a copy that has not finished, or that has lost a file.

    Attributes:
        is_ours: whether it is work of ours that was never committed, which may be replaced unasked.
        orphan: the checkpoint, if it is a delta that lacks nothing but an ancestor.
    """

    error: CheckpointError
    is_ours: bool
    orphan: Source | None = None


@dataclass(frozen=True)
class Unreadable:
    """A checkpoint that may be whole, but that does not open here: damaged, too new, or past a limit."""

    error: CheckpointError


@dataclass(frozen=True)
class Foreign:
    """Files that are no checkpoint, or that are several."""

    error: CheckpointError


@dataclass(frozen=True)
class Empty:
    """Nothing, or an empty folder."""

    error: CheckpointError


Status = Committed | HostPart | Incomplete | Unreadable | Foreign | Empty


class Lineage:
    """Checks the ancestors of deltas, each only once. So a look at a whole run takes no longer for long chains."""

    def __init__(self) -> None:
        self._problems: dict[tuple[Location, str], str] = {}  # by a parent's place and id; empty if it is sound

    def check(self, source: Source) -> None:
        """Raises IncompleteError unless all that a checkpoint builds on is there."""
        for parent in source.parents:
            problem = self.problem(parent)
            if problem:
                raise IncompleteError(problem)

    def problem(self, first: Parent) -> str:
        """Says what is wrong with a parent or one of its ancestors. Empty if nothing is."""
        names = []
        waiting = [first]
        problem = ""
        while waiting and not problem:
            parent = waiting.pop()
            name = (parent.location, parent.record.id)
            if name in self._problems:
                problem = self._problems[name]
                continue
            names.append(name)
            try:
                source = parent.source
                with parent.named_in_errors():
                    StoredFiles(source).check_own()
                waiting += source.parents
            except IncompleteError as error:
                problem = str(error)
        self._problems.update(dict.fromkeys(names, problem))
        return problem


def probe(
    location: Location, allow: Globals, listing: FolderListing | None = None, lineage: Lineage | None = None
) -> Status:
    """Says what lies at a path, from its metadata. It raises only if the store fails, since then nothing is known.

    A caller that has just listed the folder passes that `listing`, which saves two requests. One that probes
    many steps passes the same `lineage` for all.
    """
    if listing is None or not listing.children:
        info = location.info()
        if info is None:
            return Empty(MissingFileError(f"{location} does not exist. Check the path."))
        listing = FolderListing(location) if info.is_folder else None
    try:
        source = read_folder(listing, allow) if listing else read_source(location, allow)
        files = StoredFiles(source)
        if files.elsewhere:
            return HostPart(files.part_error(), source, files)
        files.check_own()
    except (IncompleteError, MissingFileError) as error:
        return Incomplete(error, is_ours=listing is not None and _is_our_work(listing))
    except NotACheckpointError as error:
        return Empty(error) if listing and not listing.children else Foreign(error)
    except StorageError:
        raise
    except CheckpointError as error:
        return Unreadable(error)
    try:
        (lineage or Lineage()).check(source)
    except IncompleteError as error:
        if files.is_on_a_host:
            return HostPart(files.part_error(), source, files)
        return Incomplete(error, is_ours=False, orphan=source)  # it is whole again once its parent is put back
    except StorageError:
        raise
    except CheckpointError as error:
        return Unreadable(error)
    return Committed(source, files)


def _is_our_work(listing: FolderListing) -> bool:
    """Whether a job of ours has been here, and nobody has left a checkpoint or a part of one."""
    if REMOVING in listing.files or UNDO_LOG in listing.files:
        return True
    if has_committed(listing):
        return False
    for files in (listing.files, *listing.subfolders.values()):
        if markers_in(files) or not all(map(has_save_id, DCP.data_files(files))):
            return False
    return any(map(is_leftover, listing.all_files()))


def has_committed(listing: FolderListing) -> bool:
    """Whether the files show that a job of ours has committed here, even if its marker is lost.

    The manifest's readable copy comes after the commit. Shards have none, but their job's scratch goes only then.
    """
    if any(READABLE_COPY in files for files in (listing.files, *listing.subfolders.values())):
        return True
    return any(map(SHARD_FILE.fullmatch, listing.files)) and not any(map(is_scratch, listing.files))
