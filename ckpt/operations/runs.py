"""A root of `step-N` folders: which are complete, and which may go."""

import re
import reprlib
import time
from collections.abc import Collection
from dataclasses import dataclass

from ckpt.core.errors import CheckpointError, StorageError, UsageError
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.names import SCRATCH, is_leftover, is_marker
from ckpt.formats.registry import existing
from ckpt.storage.location import Location

_STEP = re.compile(r"step-([0-9]+)")
_REMOVING = f"{SCRATCH}removing"
_NOTE = b"being removed\n"
_ABANDONED_SECONDS = 6 * 3600  # no save goes this long without finishing a file


@dataclass(frozen=True)
class StepFolder:
    step: int
    path: str
    complete: bool
    bytes: int
    problem: str = ""


@dataclass(frozen=True)
class Retention:
    """The newest `keep` complete steps stay, and so does each multiple of `keep_every`."""

    keep: int | None = None
    keep_every: int | None = None

    def __post_init__(self) -> None:
        if any(number is not None and number < 1 for number in (self.keep, self.keep_every)):
            raise UsageError("The number of checkpoints to keep, and the interval, must be at least 1.")

    def pins(self, step: int) -> bool:
        return self.keep is None or bool(self.keep_every and step % self.keep_every == 0)


def step_folder(root: Location, step: int) -> Location:
    if type(step) is not int or step < 0:
        raise UsageError(f"The step comes first, and is a whole number from 0, not {reprlib.repr(step)}.")
    return root / f"step-{step}"


def step_folders(root: Location) -> list[tuple[int, Location]]:
    """Oldest first."""
    matches = (_STEP.fullmatch(name) for name, info in root.children().items() if info.is_folder)
    return sorted((int(match[1]), root / match[0]) for match in matches if match)


def examine(folder: Location) -> Checkpoint | str:
    """The checkpoint if its metadata opens and all its files are there, else the reason. A failing store raises."""
    try:
        checkpoint = Checkpoint(folder)
        checkpoint.files.check()
    except CheckpointError as error:
        if type(error) is StorageError:
            raise
        return str(error)
    return checkpoint


def list_steps(root: Location) -> list[StepFolder]:
    return [_described(step, folder) for step, folder in step_folders(existing(root))]


def _described(step: int, folder: Location) -> StepFolder:
    problem = seen if isinstance(seen := examine(folder), str) else ""
    return StepFolder(step, str(folder), not problem, sum(info.size for info in folder.walk().values()), problem)


def prune(
    root: Location,
    retention: Retention,
    *,
    own_only: bool = False,
    protected: Collection[int] = (),
    dry_run: bool = False,
) -> list[str]:
    """Removes old steps, and returns their paths. With `own_only`, only those that have our manifest."""
    kept, doomed = 0, []
    for step, folder in reversed(step_folders(root) if retention.keep else []):
        if kept < (retention.keep or 0):
            kept += not isinstance(examine(folder), str)
        elif not retention.pins(step) and step not in protected and _may_remove(folder, own_only):
            doomed.append(folder)
    for folder in () if dry_run else reversed(doomed):
        _remove(folder)
    return [str(folder) for folder in reversed(doomed)]


def _may_remove(folder: Location, own_only: bool) -> bool:
    if folder.store.is_link(folder.path):
        return False
    files = folder.walk()
    if _REMOVING in files:
        return True
    is_recent = any(time.time() - info.modified < _ABANDONED_SECONDS for info in files.values())
    seen = examine(folder)
    if isinstance(seen, str):
        return bool(files) and all(map(is_leftover, files)) and not is_recent
    # The size tells another job's work from the note of a prune that failed before the note had its name.
    others = (name for name, info in files.items() if name not in seen.source.data_files and info.size > len(_NOTE))
    being_written = is_recent and any(map(is_leftover, others))
    return not being_written and (seen.manifest is not None or not own_only)


def _remove(folder: Location) -> None:
    """The markers go first, so it never looks complete with files gone. A note says that the rest may follow."""
    (folder / _REMOVING).write_bytes(_NOTE)
    for name in filter(is_marker, folder.walk()):
        if not (folder / name).parent.store.is_link((folder / name).parent.path):
            (folder / name).remove()
    for name in folder.children().keys() - {_REMOVING}:
        (folder / name).remove_tree()
    folder.remove_tree()
