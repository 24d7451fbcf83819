"""Keeps a job from replacing a checkpoint that deltas build on."""

from contextlib import suppress

from ckpt.commit.survey import Survey
from ckpt.core.background import overlapped
from ckpt.core.errors import CheckpointError, ExistsError, some
from ckpt.formats.identity import content_id
from ckpt.formats.names import is_scratch
from ckpt.formats.parents import parents_of
from ckpt.formats.source import Source
from ckpt.formats.status import Committed
from ckpt.storage.location import Location


def refuse_replacing_a_parent(found: Survey, copy_of: Source | None = None) -> None:
    """Raises if a checkpoint beside the destination is a delta of the one that is there.

    Args:
        found: what is at the destination.
        copy_of: the new checkpoint, if it is a copy. One of the same save takes nothing from the deltas.
    """
    if not found.files or not isinstance(found.status, Committed):
        return
    location = found.footprint.location.resolved()
    neighbours = _neighbours(location)
    parent_ids: dict[Location, str] = {}
    children = []
    for neighbour, parents in zip(neighbours, overlapped(_parents_of, neighbours, location.requests)):
        for parent, parent_id in parents.items():
            if parent == location:
                parent_ids[neighbour] = parent_id
            elif location.contains(parent):  # one part of it
                children.append(neighbour)
    if parent_ids:
        old_id = content_id(found.status.source)
        children += [neighbour for neighbour, parent_id in parent_ids.items() if parent_id == old_id]
    if children and (copy_of is None or content_id(copy_of) != content_id(found.status.source)):
        raise ExistsError(
            f"{found.footprint.location} is not replaced, because these deltas would be lost with it: "
            f"{some(children, 3)}. Remove them first, make them whole with `ckpt convert`, or save under another name."
        )


def _neighbours(location: Location) -> list[Location]:
    """Returns the folders beside it. For a part such as `step-1/model`, also the steps beside its own."""
    folders = [location.parent]
    if any(character.isdigit() for character in location.parent.name) and not any(map(str.isdigit, location.name)):
        folders.append(location.parent.parent)
    neighbours = []
    for folder in folders:
        with suppress(CheckpointError):  # the right to write a checkpoint need not reach beyond it
            names = [name for name, info in folder.children().items() if info.is_folder and not is_scratch(name)]
            neighbours += [folder / name for name in names]
    return [neighbour for neighbour in neighbours if neighbour != location]


def _parents_of(folder: Location) -> dict[Location, str]:
    with suppress(CheckpointError):
        return parents_of(folder)
    return {}
