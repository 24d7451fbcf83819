"""Frees the name of a step that is abandoned or damaged, without losing the step."""

import posixpath

from ckpt.checkpoint.registry import markers_in
from ckpt.core.background import overlapped
from ckpt.core.errors import CannotCopyError, DamagedError, DeniedError
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.names import MOVING, REMOVING, abandoned_name, name_before_abandoning, new_save_id
from ckpt.runs.lines.history import History
from ckpt.runs.lines.leftovers import is_unfinished_work
from ckpt.storage.location import Location
from ckpt.storage.store import part_bytes


def free_name(location: Location, history: History) -> Location:
    """Moves a step to another name in its root, and returns where it lies now.

    An abandoned one becomes `NAME.abandoned-ID`. It is still listed, and its deltas still find it. Any other is taken
    for damaged, and becomes `NAME.broken-ID`.
    """
    if history.is_abandoned(location):
        target = location.parent / abandoned_name(location.name, history.save_id(location))
        is_taken = target.info() and not location.is_remote  # in a bucket, a killed move is simply made again
        if is_taken:
            target = location.parent / abandoned_name(location.name, new_save_id())
    else:
        target = location.parent / f"{location.name}.broken-{new_save_id()}"
    move_step(location, target)
    return target


def restore_names(root: Location, history: History, allow: Globals) -> bool:
    """Gives their names back to the moved steps that are on the current line, and returns whether there were any.

    The save that needed the name may have been killed, or the run may have gone back to the abandoned line.
    """
    has_moved = False
    for step in history.steps(root):
        name = name_before_abandoning(step.name)
        if name is None or not history.save_id(step.location) or MOVING in step.location.children():
            continue
        target = root / name
        if is_unfinished_work(target, allow):
            target.remove_tree()
        elif history.is_abandoned(target):
            free_name(target, history)
        else:
            continue
        move_step(step.location, target)
        has_moved = True
    return has_moved


def move_step(step: Location, target: Location) -> None:
    """Renames a step. In a bucket that takes many requests, and after each of them one of the two is whole."""
    info = step.info()
    if not step.is_remote or (info and not info.is_folder):
        step.move_to(target)
        step.parent.sync_folder()
        return
    if not step.store.can_remove(step.path):
        raise DeniedError(f"{step} is in the way, and these credentials cannot move it. Allow them to delete.")
    (target / MOVING).write_bytes(b"")
    data, markers = _data_and_markers(step)
    for names in (data, markers):
        overlapped(lambda name: _copy_in_store(step / name, target / name), names, step.requests)
    (target / MOVING).remove()
    _remove_moved(step)


def _remove_moved(step: Location) -> None:
    """The note makes what a kill leaves our own unfinished work, which the next save replaces."""
    (step / REMOVING).write_bytes(b"")
    data, markers = _data_and_markers(step)
    for names in (markers, data):
        overlapped(Location.remove, [step / name for name in names], step.requests)
    step.remove_tree()


def _data_and_markers(step: Location) -> tuple[list[str], list[str]]:
    names = [name for name in step.walk() if name != REMOVING]
    markers = {name for name in names if markers_in([posixpath.basename(name)])}
    return [name for name in names if name not in markers], sorted(markers)


def _copy_in_store(file: Location, target: Location) -> None:
    size = file.size()
    try:
        file.store.copy(file.path, target.path, size, exclusive=False)
    except CannotCopyError:
        copy_file(file, target, size)


def copy_file(file: Location, target: Location, size: int, crc: int | None = None) -> None:
    """Copies a file through this process. The target is replaced whole, and not at all if the bytes miss `crc`."""
    found = 0
    with Reader() as reader, target.create(size).published() as upload:
        for start in range(0, size, part_bytes(size)):
            data = reader.read(file, start, min(part_bytes(size), size - start))
            found = crc32(data, found)
            upload.write(start, data)
        if crc is not None and found != crc:
            raise DamagedError(f"{file} is corrupt: it does not match its CRC.")
    target.restrict(file.privacy())
