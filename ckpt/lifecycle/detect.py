"""Works out what lies at a path."""

from collections.abc import Mapping

from ckpt.core.errors import CheckpointError, DamagedError, MissingFileError, some, suggestion
from ckpt.formats.dcp import is_dcp, read_dcp
from ckpt.formats.source import Source
from ckpt.lifecycle.names import is_checkpoint_file, is_leftover
from ckpt.lifecycle.parts import join_parts
from ckpt.storage.location import Location
from ckpt.storage.store import Info


class NotACheckpointError(CheckpointError):
    """The path exists, but holds no checkpoint, or several."""


def existing(location: Location) -> Location:
    if location.info() is None:
        nearby = suggestion(location.name, location.parent.children()) if location.store.is_local else ""
        raise MissingFileError(f"{location} does not exist.{nearby if 'mean' in nearby else ' Check the path.'}")
    return location


def read_source(location: Location) -> Source:
    if children := existing(location).children():
        return _read_folder(location, children)
    if (info := location.info()) and info.is_folder:
        return _read_folder(location, {})
    if is_checkpoint_file(location.name):
        return read_source(location.parent)
    raise NotACheckpointError(f"{location} is not a checkpoint. Give the folder that holds `.metadata`.")


def _read_folder(folder: Location, children: Mapping[str, Info]) -> Source:
    files = [name for name, info in children.items() if not info.is_folder]
    if is_dcp(files):
        return read_dcp(folder, files)
    listings = {name: (folder / name).children() for name, info in children.items() if info.is_folder}
    if inner := [name for name, listing in listings.items() if is_dcp(listing)]:
        if any(character.isdigit() for name in inner for character in name):
            raise several(folder, inner)
        return join_parts(folder, {name: read_dcp(folder / name, listings[name]) for name in inner})
    if any(map(is_leftover, files)):
        raise DamagedError(f"{folder} is incomplete: the job that writes it has not finished. Run it again.")
    held = f"it holds {some(children, 5)}" if children else "it is empty"
    raise NotACheckpointError(f"{folder} is not a checkpoint: {held}. Give the folder that holds `.metadata`.")


def several(folder: Location, names: list[str]) -> NotACheckpointError:
    return NotACheckpointError(
        f"{folder} is a folder of checkpoints ({some(names)}). Name one of them, such as {folder / names[-1]}."
    )
