"""Restores the damaged files of a step from a copy of the same save, on another host or in another root."""

import logging
from collections.abc import Mapping
from contextlib import suppress

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.parents import parents_of
from ckpt.checkpoint.registry import read_source
from ckpt.core.errors import CheckpointError, DamagedError
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Globals
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.formats.names import REMOVING
from ckpt.runs.lines.history import History
from ckpt.runs.lines.moving import copy_file
from ckpt.runs.steps.health import HealthCheck, forget_failure
from ckpt.runs.steps.records import StepRecords
from ckpt.storage.location import Location
from ckpt.storage.store import Info

_log = logging.getLogger("ckpt")


def mend(step: Location, history: History, allow: Globals, *, from_failed: bool) -> list[Location]:
    """Mends a step and its ancestors as far as it can, and returns the files that it has written.

    Each file is replaced whole, and only by one that matches the manifest's checksum. So readers may be at work, and a
    kill does no harm. It never raises: an evaluator may have no right to write.

    Args:
        from_failed: whether to look into copies with a recorded failure too, which may lie in another file.
    """
    restored = _mend_from_copies(step)
    if restored:
        return restored
    others = [other.location for other in history.all_steps() if other.location.parent != step.parent]
    if not others:
        return []
    mended: list[Location] = []
    check = HealthCheck(allow)
    try:
        recorded = [(other, history.recorded_id(other)) for other in others]
        # A step that does not open may be the half of an abandoned one, which must not come back to life as the head.
        on_line = [save_id for other, save_id in recorded if not history.is_abandoned(other)]
        waiting = [(step, history.save_id(step) or _id_in_names(step, on_line))]
        seen = set()
        while waiting:
            location, save_id = waiting.pop()
            if location in seen or not save_id or not step.parent.contains(location):
                continue
            seen.add(location)
            for twin in [other for other, other_id in recorded if other_id == save_id]:
                if _may_hold(location, save_id, allow) and (from_failed or not check.of(twin).has_failed):
                    mended += _mend_files(location, twin, allow)
            waiting += parents_of(location)
    except CheckpointError as error:
        _log.warning("%s is not mended: %s", step, error)
    if mended:
        forget_failure(step)
    return mended


def _mend_from_copies(step: Location) -> list[Location]:
    """Mends a step that lies on several hosts from its own other copies, and returns the files. It never raises."""
    try:
        restored = step.store.restore_copies(step.path) or []
    except DamagedError:
        return []
    except CheckpointError as error:
        _log.warning("%s is not mended: %s", step, error)
        return []
    if restored:
        forget_failure(step)
    return [Location(step.store, path) for path in restored]


def _id_in_names(step: Location, save_ids: list[str]) -> str:
    """Tells which save a step is that does not open. Our data files have its id in their names."""
    names = step.children()
    return next((save_id for save_id in save_ids if save_id and any(save_id in name for name in names)), "")


def _may_hold(location: Location, save_id: str, allow: Globals) -> bool:
    """Whether this save's files can go there without touching another save, or one that is being removed."""
    names = location.children()
    if not names:
        return True
    found = StepRecords(allow).save_id(location) or _id_in_names(location, [save_id])
    return found == save_id and REMOVING not in names


def _record_of_side_file(twin: StoredFiles, name: str, present: Mapping[str, Info]) -> FileRecord | None:
    """Returns what a side file was written as, unless it has been edited in one of the two copies."""
    assert twin.source.manifest
    record = twin.source.manifest.side_file_records.get(name)
    sizes = {listing[name].size for listing in (twin.listing, present) if name in listing}
    return record if record and sizes == {record.size} else None


def _mend_files(location: Location, twin: Location, allow: Globals) -> list[Location]:
    source = read_source(twin, allow)
    assert source.manifest
    files = StoredFiles(source)
    present = location.walk()
    names = [name for name in (*files.own, *files.side_files) if name in files.listing and name not in source.markers]
    mended = []
    with Reader() as reader:
        for name in [*names, *source.markers]:
            record = source.manifest.files.get(name) or _record_of_side_file(files, name, present)
            size = record.size if record else files.listing[name].size
            if record is None and name not in source.markers and name in present:
                continue  # nothing says which of the two is right
            crc = record.crc32 if record else reader.crc(twin / name, 0, size)
            if name in present and present[name].size == size and reader.crc(location / name, 0, size) == crc:
                continue
            with suppress(DamagedError):  # the other copy of this file is no better
                copy_file(twin / name, location / name, size, crc)
                mended.append(location / name)
    return mended
