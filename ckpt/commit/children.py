"""Keeps a job from replacing a checkpoint that deltas build on."""

import functools
from contextlib import suppress

from ckpt.checkpoint.identity import content_id, has_id
from ckpt.checkpoint.parents import ParentLink, parents_below
from ckpt.checkpoint.status import Committed, HostPart, Incomplete, Status
from ckpt.commit.survey import Survey
from ckpt.core.background import overlapped
from ckpt.core.errors import CheckpointError, ExistsError, some
from ckpt.formats.names import is_scratch
from ckpt.formats.source import Source
from ckpt.storage.location import Location


def refuse_replacing_a_parent(found: Survey, copy_of: Source | None = None) -> None:
    """Raises if a checkpoint beside the destination is a delta of the one that is there.

    Args:
        found: what is at the destination.
        copy_of: the new checkpoint, if it is a copy. One of the same save takes nothing from the deltas.
    """
    old = _whole_source(found.status)
    if old is None:
        return
    location = found.footprint.location.resolved()
    is_old = functools.cache(functools.partial(has_id, old))  # it may have to read every chunk's header

    def leads_here(link: ParentLink) -> bool:
        if link.location == location:
            return is_old(link.id)
        return location.contains(link.location)  # one part of it

    neighbours = _neighbours(location)
    links = overlapped(_links_in, neighbours, location.requests)
    children = [neighbour for neighbour, own in zip(neighbours, links) if any(map(leads_here, own))]
    if children and (copy_of is None or not is_old(content_id(copy_of))):
        raise ExistsError(
            f"{found.footprint.location} is not replaced, because these deltas would be lost with it: "
            f"{some(children, 3)}. Remove them first, make them whole with `ckpt convert`, or save under another name."
        )


def _whole_source(status: Status) -> Source | None:
    """Returns the checkpoint unless it has lost a file. One whose ancestor is away may be needed again."""
    if isinstance(status, (Committed, HostPart)):
        return status.source
    return status.orphan if isinstance(status, Incomplete) else None


def _neighbours(location: Location) -> list[Location]:
    """Returns the folders beside it. For a part such as `step-1/model`, also those of the steps beside its own."""
    neighbours = _folders_beside(location)
    if not _has_number(location.parent):
        return neighbours
    steps = _folders_beside(location.parent)
    if _has_number(location):
        # It may as well be a step of a numbered run, and then all the steps of all runs are too many to look at.
        return [*neighbours, *(step / location.name for step in steps)]
    return [*neighbours, *steps]


def _has_number(location: Location) -> bool:
    return any(character.isdigit() for character in location.name)


def _folders_beside(location: Location) -> list[Location]:
    with suppress(CheckpointError):  # the right to write a checkpoint need not reach beyond it
        children = location.parent.children()
        names = [name for name, info in children.items() if info.is_folder and not is_scratch(name)]
        return [location.parent / name for name in names if name != location.name]
    return []


def _links_in(folder: Location) -> list[ParentLink]:
    with suppress(CheckpointError):
        return parents_below(folder, levels=1)
    return []
