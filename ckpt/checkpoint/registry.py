"""The formats, and the one place that decides which of them lies at a path."""

from collections.abc import Collection

from ckpt.checkpoint.folder import FolderListing
from ckpt.checkpoint.outlines import recall, remember
from ckpt.checkpoint.parents import from_outline, with_parent
from ckpt.checkpoint.trainers import dlrm_v3, hugging_face, recsys_examples
from ckpt.checkpoint.undo_log import UNDO_LOG, UndoLog
from ckpt.core.errors import CheckpointError, IncompleteError, MissingFileError, NotACheckpointError, some, suggestion
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.base import Format, head_of
from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.parts import join_parts
from ckpt.formats.loose_files import LooseFiles, several_checkpoints
from ckpt.formats.names import CLAIM, FAILED, JOINING, REMOVING, is_leftover, is_scratch_beside
from ckpt.formats.safetensors.format import SAFETENSORS, refuse_lfs_pointer
from ckpt.formats.safetensors.index import is_index
from ckpt.formats.source import Source
from ckpt.formats.torch_save.format import TORCH_SAVE
from ckpt.formats.torchsnapshot.format import TORCHSNAPSHOT
from ckpt.storage.location import Location
from ckpt.storage.store import TEMPORARY, Info

FORMATS: dict[str, Format] = {format.name: format for format in (DCP, SAFETENSORS, TORCH_SAVE, TORCHSNAPSHOT)}
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_READABLE = "DCP, safetensors, torch.save and TorchSnapshot can be read"


def format_of(source: Source) -> Format:
    return FORMATS[source.format]


def markers_in(listing: Collection[str]) -> list[str]:
    """Returns the markers of all formats among the names in one folder."""
    return [marker for format in FORMATS.values() for marker in format.markers(listing)]


def files_of_trainers(listing: FolderListing) -> list[str]:
    """Returns the `torch.save` files that a reader would take for a part of a trainer's step in this folder."""
    if markers_in(listing.files):
        return []
    if dlrm_v3.is_step(listing):
        return [dlrm_v3.NON_SPARSE_FILE]
    return recsys_examples.rank_files(listing.all_files()) if recsys_examples.is_step(listing) else []


def require_existing(location: Location) -> Info:
    info = location.info()
    if info is not None:
        return info
    nearby = "" if location.is_remote else suggestion(location.name, location.parent.children())
    advice = nearby if "Did you mean" in nearby else " Check the path."
    raise MissingFileError(f"{location} does not exist.{advice}")


def read_source(location: Location, allow: Globals) -> Source:
    """Reads the metadata of the checkpoint at a path: a folder, a file, or any one file of a checkpoint."""
    info = require_existing(location)
    if info.is_folder:
        return read_folder(FolderListing(location), allow)
    return _read_file(location, info, allow)


def read_folder(listing: FolderListing, allow: Globals, chosen: Format | None = None) -> Source:
    """`chosen` settles it where several formats have a marker in the folder."""
    _refuse_while_changing(listing)
    source = _read(chosen, listing.location, allow) if chosen else _read_marked(listing, allow)
    if source is None:
        source = _read_unmarked(listing, allow)
    # These were listed before the metadata was read, so a save that began in between shows later.
    before = listing.all_files() if "/" in source.markers[0] else listing.files
    source.marker_infos = {name: before.get(name) for name in source.markers}
    if source.manifest and source.manifest.line:
        remember(source)
    return source


def _read(format: Format, folder: Location, allow: Globals) -> Source:
    return with_parent(format.read(folder, allow), lambda parent: read_source(parent, allow))


def _recalled(listing: FolderListing, allow: Globals) -> Source | None:
    """Returns a checkpoint that this job has saved or opened before, without reading it again."""
    folder = listing.location
    outline = recall(folder, listing.files)
    if outline is None:
        return None
    source = from_outline(outline, lambda: DCP.read(folder, allow), lambda parent: read_source(parent, allow))
    if listing.files == listing.children:
        source.listing = listing.files
    return source


def _read_file(file: Location, info: Info, allow: Globals) -> Source:
    for folder_format in (DCP, TORCHSNAPSHOT):
        if folder_format.owned_files([file.name]):
            return read_folder(FolderListing(file.parent), allow, folder_format)
    head = head_of(file, info.size)
    for format in FORMATS.values():
        if format.recognizes(head, file.name):
            source = format.read(file, allow)
            source.owns_folder = is_index(head, file.name)
            source.marker_infos = {file.name: info}
            return source
    refuse_lfs_pointer(file, head)
    raise NotACheckpointError(f"{file} is not a checkpoint, or its start is damaged. {_READABLE}.")


def _refuse_while_changing(listing: FolderListing) -> None:
    folder = listing.location
    if REMOVING in listing.files:
        raise IncompleteError(f"{folder} is incomplete: a prune has begun to remove it. Use another checkpoint.")
    log = UndoLog.read(folder) if UNDO_LOG in listing.files else None
    if log:
        error = CheckpointError if log.set_aside else IncompleteError
        raise error(log.advice(folder))


def _read_marked(listing: FolderListing, allow: Globals) -> Source | None:
    folder = listing.location
    marked = [format for format in FORMATS.values() if format.markers(listing.files)]
    if not marked:
        return None
    source = _recalled(listing, allow) or _read(marked[0], folder, allow)
    # Format version 1 may have copied another format's marker along, and then says so.
    copied_along = source.manifest.side_files if source.manifest else []
    markers = [format.markers(listing.files)[0] for format in marked]
    if any(marker not in copied_along for marker in markers[1:]):
        raise CheckpointError(
            f"{folder} holds checkpoints of several formats ({some(format.name for format in marked)}). "
            f"Name the one that you mean by its marker: {' or '.join(str(folder / marker) for marker in markers)}."
        )
    return source


def _read_unmarked(listing: FolderListing, allow: Globals) -> Source:
    folder = listing.location
    files = listing.without_overwriting_job(listing.files)
    if any(name.startswith(JOINING) for name in files):
        raise IncompleteError(f"{folder} lacks some hosts' parts, or a delta's parent. Run `ckpt sync` on each host.")
    if DCP.is_begun(files):
        return DCP.read(folder, allow)  # which says what is missing
    if dlrm_v3.is_step(listing):
        return dlrm_v3.read_step(listing, _read(DCP, folder / dlrm_v3.SPARSE, allow), allow)
    if recsys_examples.is_step(listing):
        return recsys_examples.read_step(listing, allow)
    parts = listing.dcp_subfolders()
    is_numbered = any(character.isdigit() for name in parts for character in name)
    if is_numbered and not hugging_face.is_step(files):
        raise several_checkpoints(folder, parts)
    if parts:
        return join_parts(folder, {name: _read(DCP, folder / name, allow) for name in parts})
    whole_files = {name: info for name, info in files.items() if not _is_passing(name)}
    source = None if any(map(is_leftover, whole_files)) else _read_loose(folder, whole_files, allow)
    if source:
        return source
    if any(map(is_leftover, listing.files)):
        raise IncompleteError(f"{folder} is incomplete: the job that writes it has not finished. Run it again.")
    inner = [name for name, inner_files in listing.subfolders.items() if looks_like_checkpoint(inner_files)]
    if inner:
        raise several_checkpoints(folder, inner)
    held = f"it holds {some(listing.children, 5)}" if listing.children else "it is empty"
    raise NotACheckpointError(f"{folder} is not a checkpoint: {held}. {_READABLE}.")


def _read_loose(folder: Location, files: dict[str, Info], allow: Globals) -> Source | None:
    model = hugging_face.model_file(files)
    if model:
        return (SAFETENSORS if ".safetensors" in model else TORCH_SAVE).read(folder / model, allow)
    return LooseFiles(folder, files).read(allow)


def _is_passing(name: str) -> bool:
    """Whether it is scratch that says nothing about the checkpoint in its folder.

    A job that replaces that checkpoint has a temporary file there before `OVERWRITING`, and its claim after it.
    Other jobs write one file, or a subfolder, and keep their scratch beside that.
    """
    return name.startswith((TEMPORARY, CLAIM, FAILED)) or is_scratch_beside(name)


def looks_like_checkpoint(listing: Collection[str]) -> bool:
    """Whether one of the names is that of a marker, or of a file of weights."""
    return bool(markers_in(listing)) or any(name.endswith(WEIGHT_SUFFIXES) for name in listing)
