"""The metrics that steps have been given after their save.

Each call of `record` adds one small file to a folder beside the steps, and no such file ever changes. So evaluators
need no lock, a step's own files stay as they were copied, and two roots agree once each has the other's files.
"""

import re
import secrets
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ckpt.core.errors import DamagedError, MissingFileError, StorageError
from ckpt.core.text import MiB
from ckpt.formats.manifest import Metrics
from ckpt.formats.names import METRICS, name_before_abandoning, split_run
from ckpt.storage.location import Location

_FILE_NAME = re.compile(r"(.+)\.([0-9A-Za-z]+)\.([0-9]+)-[0-9a-f]+\.json")
_MAX_BYTES = 16 * MiB
_OUTLIVES_SECONDS = 24 * 3600  # a mirror may still have the step, and not yet its metrics


class MetricsFile(NamedTuple):
    """One call of `record`. Its `serial` is above that of each file that the save had then, so no clock matters."""

    save_id: str
    serial: int
    modified: float
    location: Location


class RecordedMetrics:
    """One look at what has been recorded in some roots of a run.

    Args:
        save_id_of: returns a step's id. It is asked only about steps under whose name something is recorded.
    """

    def __init__(self, roots: Iterable[Location], save_id_of: Callable[[Location], str]) -> None:
        self._roots = list(roots)
        self._save_id_of = save_id_of
        self._files = self._look()

    def of(self, step: Location) -> Metrics:
        """Returns those of the save that lies at this place. A later value replaces an earlier one."""
        files = self._files.get(_saved_name(step.name), [])
        save_id = self._save_id_of(step) if files else ""
        metrics: Metrics = {}
        for file in sorted(files, key=lambda file: (file.serial, file.location.name)):
            if file.save_id == save_id:
                metrics.update(_read(file.location))
        return metrics

    def news(self) -> set[str]:
        """Returns the names of the steps that have got metrics since this look."""
        known = {file.location for files in self._files.values() for file in files}
        return {name for name, files in self._look().items() if any(file.location not in known for file in files)}

    def remove_orphans(self, present: Iterable[str]) -> None:
        """Removes the old files of steps that are gone. `present` are the names that the root still has."""
        with suppress(StorageError):
            for name in self._files.keys() - set(map(_saved_name, present)):
                for file in self._files[name]:
                    if time.time() - file.modified > _OUTLIVES_SECONDS:
                        file.location.remove()

    def _look(self) -> dict[str, list[MetricsFile]]:
        by_step: dict[str, list[MetricsFile]] = {}
        for root in self._roots:
            for name, files in _files_in(root).items():
                by_step.setdefault(name, []).extend(files)
        return by_step


def add_metrics(step: Location, save_id: str, metrics: Metrics) -> None:
    """Records metrics for one save of a step."""
    name = _saved_name(step.name)
    serial = 1 + max((file.serial for file in _files_in(step.parent).get(name, [])), default=0)
    file = step.parent / METRICS / f"{name}.{save_id}.{serial}-{secrets.token_hex(8)}.json"
    file.write_bytes(msgspec.json.encode(metrics))


def copy_metrics(source: Location, destination: Location, also_for: Collection[str] = ()) -> None:
    """Gives a root the files that it lacks, for the steps that it has and for those named in `also_for`."""
    ours = _files_in(source)
    if not ours:
        return
    wanted = set(map(_saved_name, [*destination.children(), *also_for]))
    present = (destination / METRICS).children()
    for name in ours.keys() & wanted:
        for file in ours[name]:
            if file.location.name not in present:
                _copy(file.location, destination / METRICS / file.location.name)


def copy_metrics_of_step(step: Location, target: Location) -> None:
    """Does what `copy_metrics` does for one step, whose copy may have another name."""
    name = _saved_name(step.name)
    for file in _files_in(step.parent).get(name, []):
        copy = target.parent / METRICS / (_saved_name(target.name) + file.location.name.removeprefix(name))
        if copy.info() is None:
            _copy(file.location, copy)


def _saved_name(name: str) -> str:
    """Returns the name that a step was saved under."""
    name, _ = split_run(name)
    return name_before_abandoning(name) or name


def _files_in(root: Location) -> dict[str, list[MetricsFile]]:
    """Returns a root's files by the name of their step."""
    by_step: dict[str, list[MetricsFile]] = {}
    for name, info in (root / METRICS).children().items():
        match = _FILE_NAME.fullmatch(name)
        if match:
            file = MetricsFile(match[2], int(match[3]), info.modified, root / METRICS / name)
            by_step.setdefault(match[1], []).append(file)
    return by_step


def _read(file: Location) -> Metrics:
    try:
        metrics: Metrics = msgspec.json.decode(file.read_bytes(_MAX_BYTES), type=Metrics)
    except MissingFileError:
        return {}  # it has been pruned with its step
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"The metrics in {file} are damaged ({error}). Delete it, and record them again.") from error
    return metrics


def _copy(file: Location, target: Location) -> None:
    try:
        content = file.read_bytes(_MAX_BYTES)
    except MissingFileError:
        return
    target.write_bytes(content)
    target.restrict(file.parent.parent.privacy() | file.privacy())
