"""What one host has in its root, in the form in which it reports that to rank 0."""

from typing import NamedTuple

import msgspec

from ckpt.core.errors import CheckpointError, MissingFileError
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Globals
from ckpt.core.text import GiB
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.dcp.reader import read_dcp
from ckpt.formats.lines import Line
from ckpt.formats.manifest import Manifest
from ckpt.runs.hosts.names import belongs_everywhere, is_data_file, is_of_run
from ckpt.runs.lines.history import HISTORY, ForkNote
from ckpt.runs.steps.patterns import StepPattern
from ckpt.storage.location import Location
from ckpt.storage.store import TEMPORARY, Info

_MAX_CHECKED_BYTES = GiB  # of a side file; a larger one is known by its size


class HostFile(NamedTuple):
    """One host's copy of a file.

    Attributes:
        crc: None for a data file, which no save writes twice, and whose CRC is in the manifest.
        save_id, line: what a step's metadata says. A fork's note has a line too.
        is_damaged: whether it is one of those two, and does not open.
    """

    size: int
    modified: float
    crc: int | None = None
    save_id: str = ""
    line: Line | None = None
    is_damaged: bool = False


HostFolder = dict[str, HostFile]  # by the path in the folder
HostReport = dict[str, HostFolder]  # by the folder's name in the root


class Scanner:
    """Looks at one host's root. It reads each file that is no data file once, as long as that stays the same."""

    def __init__(self, root: Location, pattern: StepPattern, allow: Globals) -> None:
        self._root = root
        self._pattern = pattern
        self._allow = allow
        self._known: dict[str, tuple[Info, HostFile]] = {}

    def report(self) -> HostReport:
        """Returns the folders of the run. Links are left out, since they may lead anywhere."""
        report: HostReport = {}
        known = {}
        for name, info in self._root.children().items():
            if not info.is_folder or not is_of_run(name, self._pattern) or self._is_link(name):
                continue
            report[name] = {}
            for file, info in (self._root / name).walk().items():
                path = f"{name}/{file}"
                described = None if self._is_link(path) else self._describe(path, info)
                if described:
                    report[name][file] = described
                    known[path] = (info, described)
        self._known = known
        return report

    def describe(self, path: str) -> HostFile:
        """Returns what a report would say of a file that has just been written."""
        info = (self._root / path).info()
        described = self._describe(path, info) if info else None
        if info is None or described is None:
            raise MissingFileError(f"{self._root / path} is gone. Check that nothing else removes files there.")
        self._known[path] = (info, described)
        return described

    def manifest(self, folder: str) -> Manifest | None:
        return read_dcp(self._root / folder, [METADATA], self._allow).manifest

    def _is_link(self, path: str) -> bool:
        place = self._root / path
        return place.resolved() != place

    def _describe(self, path: str, info: Info) -> HostFile | None:
        """Returns None if the file has gone since it was listed."""
        known_info, known = self._known.get(path, (None, None))
        if known and known_info == info:
            return known
        described = HostFile(info.size, info.modified)
        is_large = info.size > _MAX_CHECKED_BYTES and not belongs_everywhere(path)
        if is_data_file(path) or TEMPORARY in path or is_large:
            return described
        try:
            with Reader() as reader:
                described = described._replace(crc=reader.crc(self._root / path, 0, info.size))
            return self._with_records(path, described)
        except MissingFileError:
            return None
        except (CheckpointError, msgspec.DecodeError, UnicodeDecodeError):
            return described._replace(is_damaged=True)

    def _with_records(self, path: str, described: HostFile) -> HostFile:
        folder, _, name = path.partition("/")
        if folder == HISTORY:
            note = msgspec.json.decode((self._root / path).read_bytes(described.size), type=ForkNote)
            return described._replace(line=note.line)
        if name != METADATA:
            return described
        manifest = self.manifest(folder)
        if manifest is None:
            return described._replace(save_id=f"crc{described.crc}")
        return described._replace(save_id=manifest.save_id, line=manifest.line)
