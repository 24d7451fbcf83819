"""One look at a destination."""

from __future__ import annotations

import functools
import posixpath

from ckpt.commit.replaced import replaced_files
from ckpt.core.catalog import Globals
from ckpt.formats.folder import FolderListing
from ckpt.formats.names import is_leftover
from ckpt.formats.output import Footprint
from ckpt.formats.registry import markers_in
from ckpt.formats.status import Status, probe
from ckpt.formats.undo_log import UNDO_LOG, UndoLog
from ckpt.storage.store import Info


class Survey:
    """What lies at a destination at one moment, and what a new checkpoint would replace of it.

    Attributes:
        files: the files in the folder, one level below it, and wherever else the new checkpoint has some.
    """

    def __init__(self, footprint: Footprint, allow: Globals) -> None:
        self._footprint = footprint
        self._allow = allow
        self.listing = FolderListing(footprint.folder)
        self.files = self.listing.files if footprint.is_file else self.listing.all_files()
        for subfolder in {posixpath.dirname(name) for name in footprint.names if name.count("/") > 1}:
            for name, info in (footprint.folder / subfolder).children().items():
                self.files[f"{subfolder}/{name}"] = info

    @functools.cached_property
    def status(self) -> Status:
        if self._footprint.is_file:
            return probe(self._footprint.location, self._allow)
        return probe(self._footprint.location, self._allow, self.listing)

    @functools.cached_property
    def undo_log(self) -> UndoLog | None:
        is_there = UNDO_LOG in self.files and not self._footprint.is_file
        return UndoLog.read(self._footprint.folder) if is_there else None

    @functools.cached_property
    def replaced(self) -> set[str]:
        """The old checkpoint's files, and those that a reader would take for a part of the new one."""
        if self._footprint.is_file or not self.files:
            return set()
        return replaced_files(self._footprint, self.listing, self.status)

    @property
    def markers(self) -> dict[str, Info]:
        """The files that change when any job commits here."""
        names = self._footprint.names[-1:]
        if not self._footprint.is_file:
            names = [*self._footprint.markers, *markers_in(self.listing.files)]
        return {name: self.files[name] for name in names if name in self.files}

    @property
    def scratch(self) -> list[str]:
        """The scratch files of all jobs that have written to this destination."""
        prefix = self._footprint.scratch
        folders = {"", *self._footprint.parts}
        return [
            name
            for name in self.files
            if posixpath.dirname(name) in folders and posixpath.basename(name).startswith(prefix)
        ]

    def staying(self) -> list[str]:
        """Returns the files that are nobody's, and will lie beside the new checkpoint."""
        if self._footprint.is_file:
            return []
        gone = {*self.replaced, *self._footprint.names, *(self.undo_log.added if self.undo_log else ())}
        return [name for name in self.files if name not in gone and not is_leftover(name)]
