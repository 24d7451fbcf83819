"""Whether a step is good. `ls`, `prune`, `sync` and the manager all ask here.

A good step has every file that it lists (side files, dumps and ancestors too), no NaN in its weights or running
statistics, and no known failure. The metadata shows most of that. The rest shows only when the data is read, and a
failure that is found so is recorded in the step, so that nobody has to find it again.
"""

import logging
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.status import Committed, HostPart, Lineage, Status
from ckpt.core.errors import CheckpointError, DamagedError, LimitError, MissingFileError, StorageError, some
from ckpt.core.tensors.catalog import Globals
from ckpt.core.text import MiB
from ckpt.dynamic.opening import open_dump
from ckpt.formats.digest import digest_of
from ckpt.formats.names import FAILED
from ckpt.formats.source import Source
from ckpt.runs.steps.reading import is_state_file, read_step
from ckpt.runs.steps.run import probe_step
from ckpt.storage.location import Location
from ckpt.tables.dumps import find_dumps

_log = logging.getLogger("ckpt")
_MAX_PROBLEM = 2000  # characters in a record


@dataclass(frozen=True)
class Health:
    """What is known about one copy of a step.

    Attributes:
        status: what lies at its path.
        problem: why it is not whole and sound, as a sentence. Empty if nothing says so.
        has_failed: whether the problem is one that only reading shows, such as a wrong checksum, here or in an
            ancestor. Its files then look right, so a copy that mends it must not go by their sizes.
        non_finite: the weights and running statistics that are known to hold NaN or infinity.
    """

    status: Status
    problem: str = ""
    has_failed: bool = False
    non_finite: Sequence[str] = ()

    @property
    def is_good(self) -> bool:
        return not self.problem and not self.non_finite


class _Failure(msgspec.Struct):
    """The record in a step. It holds only while the step's files and its ancestors' have this `version`."""

    version: str
    problem: str


@dataclass(frozen=True)
class _Chain:
    """What holds for a checkpoint together with its ancestors."""

    version: str
    failure: str
    is_checked: bool


class HealthCheck:
    """One look at any number of steps, in any roots. It looks at each ancestor once, so make a new one to look afresh.

    Args:
        checked: the steps that the caller has just written, loaded, or copied with checksums. `read` takes their
            bytes for sound. A copy that a server has made is not one of them.
    """

    def __init__(self, allow: Globals, checked: Iterable[Location] = ()) -> None:
        self.lineage = Lineage()
        self._allow = allow
        self._checked = {location.resolved() for location in checked}
        self._chains: dict[Location, _Chain] = {}

    def of(self, step: Location) -> Health:
        """Returns what the metadata and the records say. It reads no tensor, and raises only if the store fails."""
        status = probe_step(step, self._allow, self.lineage)
        if isinstance(status, HostPart):
            assert status.source.manifest
            return Health(status, str(status.error), non_finite=status.source.manifest.non_finite or ())
        if not isinstance(status, Committed):
            return Health(status, str(status.error))
        manifest = status.source.manifest
        failure = self._chain(status.files).failure
        problem = failure or _problem_of_side_files(status.files)
        return Health(status, problem, bool(failure), (manifest.non_finite or ()) if manifest else ())

    def read(self, step: Location, *, record: bool = True) -> Health:
        """Does what `of` does, and then reads as much as it takes to know that the step is good.

        Args:
            record: whether a failure is recorded in the step.
        """
        health = self.of(step)
        if not health.is_good:
            return health
        assert isinstance(health.status, Committed)
        manifest = health.status.source.manifest
        has_checked_values = manifest is not None and not manifest.job and manifest.non_finite is not None
        has_checked_bytes = self._chain(health.status.files).is_checked
        found = read_step(step, self._allow, checksums=not has_checked_bytes, values=not has_checked_values)
        if found.damage and record:
            record_failure(step, found.damage, self._allow)
            self._chains.clear()
        return replace(health, problem=found.damage, has_failed=bool(found.damage), non_finite=found.non_finite)

    def _chain(self, files: StoredFiles) -> _Chain:
        """Works from the oldest ancestor that is new to it, since a chain may be longer than the stack is deep."""
        waiting = [files]
        while waiting:
            source = waiting[-1].source
            unknown = [parent for parent in source.parents if parent.location not in self._chains]
            if unknown:
                waiting.append(StoredFiles(unknown[0].source))
                continue
            chain = self._extended(waiting.pop())
            if waiting:
                parent = next(one for one in waiting[-1].source.parents if one.location not in self._chains)
                self._chains[parent.location] = chain
        return chain

    def _extended(self, files: StoredFiles) -> _Chain:
        parents = [self._chains[parent.location] for parent in files.source.parents]
        version = digest_of([files.digest(), *(parent.version for parent in parents)])
        failures = [_recorded_failure(files, version), *(parent.failure for parent in parents)]
        is_checked = _place_of(files.source).resolved() in self._checked
        is_checked = is_checked and all(parent.is_checked for parent in parents)
        return _Chain(version, next(filter(None, failures), ""), is_checked)


def record_failure(step: Location, problem: str, allow: Globals) -> None:
    """Records that this copy of a step has failed a checksum. The record is void once one of its files is replaced.

    It never raises: without a record, as in a step that is one file or on a full disk, the failure is found again.
    """
    try:
        status = probe_step(step, allow)
        if isinstance(status, Committed) and status.source.owns_folder:
            version = HealthCheck(allow)._chain(status.files).version
            text = problem[:_MAX_PROBLEM].encode(errors="backslashreplace").decode()
            (step / FAILED).write_bytes(msgspec.json.encode(_Failure(version, text)))
    except CheckpointError as error:
        _log.warning("The failure of %s is not recorded: %s", step, error)


def forget_failure(step: Location) -> None:
    """Removes the record from a step that has been mended."""
    with suppress(StorageError):
        (step / FAILED).remove()


def _place_of(source: Source) -> Location:
    return source.folder if source.owns_folder else source.folder / source.markers[0]


def _recorded_failure(files: StoredFiles, version: str) -> str:
    if FAILED not in files.listing:
        return ""
    try:
        failure = msgspec.json.decode((files.source.folder / FAILED).read_bytes(MiB), type=_Failure)
    except (msgspec.DecodeError, UnicodeDecodeError, MissingFileError, LimitError):
        return ""
    return failure.problem if failure.version == version else ""


def _problem_of_side_files(files: StoredFiles) -> str:
    """A checkpoint opens without its side files, but its job may not resume without them."""
    folder = files.source.folder
    missing = [name for name in files.recorded_side_files if name not in files.listing]
    if missing:
        return f"{folder} has lost {some(missing, 3)}, which its manifest lists. Restore that from another copy."
    side_files = files.side_files
    empty = [name for name, size in side_files.items() if not size and is_state_file(posixpath.basename(name))]
    if empty:
        return f"{folder} is incomplete: nothing has been written to {some(empty, 3)}."
    try:
        for dump in find_dumps(side_files):
            open_dump(dump, folder, side_files, files.source.side_payloads)
    except DamagedError as error:
        return str(error)
    except StorageError:
        raise
    except CheckpointError:
        pass  # a kind of dump that cannot be read here may well be whole
    return ""
