"""Which host holds which file of a run."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckpt.core.tensors.file_layout import FileRecord
from ckpt.runs.hosts.names import Detours, belongs_everywhere, is_data_file
from ckpt.runs.hosts.scanning import HostFile
from ckpt.runs.hosts.settling import OwnFolders
from ckpt.storage.store import Info


class SpreadFile(NamedTuple):
    """One file of the run.

    Attributes:
        crc: None if nothing says what it should be.
        holders: the hosts that have it.
        differing: those that have other bytes under its name, as far as that shows without reading data.
    """

    size: int
    modified: float
    crc: int | None
    holders: tuple[int, ...]
    differing: tuple[int, ...] = ()

    def info(self, name: str) -> Info:
        """The stamp comes from the content, so that a further copy does not look like a change."""
        return Info(False, self.size, "" if is_data_file(name) else str(self.crc), self.modified)

    def also_on(self, host: int) -> SpreadFile:
        differing = tuple(other for other in self.differing if other != host)
        return self._replace(holders=tuple(sorted({*self.holders, host})), differing=differing)


FolderEntries = dict[str, SpreadFile | None]  # by name; None is a subfolder


class Inventory:
    """The hosts' roots as one tree. Paths are relative to the root, as the run names them.

    Args:
        data_files: what the manifest lists, for each step that has one.
    """

    def __init__(self, own: OwnFolders, data_files: Mapping[str, Mapping[str, FileRecord]]) -> None:
        self.detours: Detours = own.detours
        self.data_files = data_files
        self._folders: dict[str, FolderEntries] = {"": {}}
        found: dict[str, dict[int, HostFile]] = {}
        for host, report in enumerate(own.reports):
            for folder, files in report.items():
                self._add_folder(folder)
                for name, file in files.items():
                    found.setdefault(f"{folder}/{name}", {})[host] = file
        for path, copies in found.items():
            folder, _, name = path.partition("/")
            self.put(path, _joined(path, copies, data_files.get(folder, {}).get(name)))

    def entries(self, folder: str) -> FolderEntries | None:
        """Returns a copy of what a folder holds, or None if there is no such folder."""
        entries = self._folders.get(folder)
        return None if entries is None else dict(entries)

    def file(self, path: str) -> SpreadFile | None:
        folder, name = posixpath.split(path)
        return self._folders.get(folder, {}).get(name)

    def files_below(self, folder: str) -> dict[str, SpreadFile]:
        """Returns all files in a folder and its subfolders, by their paths."""
        files = {}
        for name, file in (self.entries(folder) or {}).items():
            path = posixpath.join(folder, name)
            files.update({path: file} if file else self.files_below(path))
        return files

    def lost_files(self, step: str) -> dict[str, FileRecord]:
        """Returns the data files of a step that no host has at their size, by their paths."""
        records = {f"{step}/{name}": record for name, record in self.data_files.get(step, {}).items()}
        sizes = {path: file.size for path, file in self.files_below(step).items()}
        return {path: record for path, record in records.items() if sizes.get(path) != record.size}

    def put(self, path: str, file: SpreadFile) -> None:
        folder, name = posixpath.split(path)
        self._add_folder(folder)
        self._folders[folder][name] = file

    def drop(self, path: str) -> None:
        """Forgets a file, or an empty folder."""
        folder, name = posixpath.split(path)
        self._folders.get(folder, {}).pop(name, None)
        self._folders.pop(path, None)

    def _add_folder(self, path: str) -> None:
        if path not in self._folders:
            self._folders[path] = {}
            parent, name = posixpath.split(path)
            self._add_folder(parent)
            self._folders[parent][name] = None


def _joined(path: str, copies: Mapping[int, HostFile], record: FileRecord | None) -> SpreadFile:
    """Chooses among the versions of a file. Ours go by the manifest or the majority, and a user's by their age."""
    versions: dict[tuple[int, int | None], list[int]] = {}
    for host, copy in copies.items():
        versions.setdefault((copy.size, copy.crc), []).append(host)

    def merit(hosts: Sequence[int]) -> tuple[bool, int, float]:
        copy = copies[hosts[0]]
        if is_data_file(path):
            return record is not None and copy.size == record.size, copy.size, 0
        return not copy.is_damaged, len(hosts) if belongs_everywhere(path) else 0, copy.modified

    holders = max(versions.values(), key=merit)
    chosen = copies[holders[0]]
    return SpreadFile(
        size=chosen.size,
        modified=min(copies[host].modified for host in holders),
        crc=record.crc32 if record else chosen.crc,
        holders=tuple(holders),
        differing=tuple(host for host in copies if host not in holders),
    )
