"""One look at a destination."""

from __future__ import annotations

import functools
import posixpath

from ckpt.checkpoint.folder import FolderListing
from ckpt.checkpoint.registry import markers_in
from ckpt.checkpoint.status import Committed, Incomplete, Lineage, Status, has_committed, probe
from ckpt.checkpoint.undo_log import UNDO_LOG, UndoLog
from ckpt.commit.replaced import interrupted_files, old_dump_files, old_state_files, replaced_files
from ckpt.core.errors import some
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.names import has_save_id, is_leftover
from ckpt.formats.output import Footprint
from ckpt.storage.store import Info


class Survey:
    """What lies at a destination at one moment, and what a new checkpoint would replace of it.

    Args:
        footprint: where the new checkpoint will lie.
        allow: the classes that the old checkpoint's metadata may use.
        earlier: a survey of the same place. If its checkpoint is still there, the metadata is not read again.
        lineage: what is known about the ancestors of deltas around it.
        replaces_state: whether the old checkpoint's side files of state go with it.

    Attributes:
        files: the files in the folder, one level below it, and wherever else the new checkpoint has some.
    """

    def __init__(
        self,
        footprint: Footprint,
        allow: Globals,
        earlier: Survey | None = None,
        lineage: Lineage | None = None,
        replaces_state: bool = False,
    ) -> None:
        self._replaces_state = replaces_state
        self.footprint = footprint
        self._earlier = earlier
        self._allow = allow
        self._lineage = lineage
        self.listing = FolderListing(footprint.folder)
        self.files = self.listing.files if footprint.is_file else self.listing.all_files()
        for subfolder in {posixpath.dirname(name) for name in footprint.names if name.count("/") > 1}:
            for name, info in (footprint.folder / subfolder).children().items():
                self.files[f"{subfolder}/{name}"] = info
        self._old_dumps = old_dump_files(footprint)
        self.files.update(self._old_dumps)

    @functools.cached_property
    def status(self) -> Status:
        if self.footprint.is_file:
            return probe(self.footprint.location, self._allow)
        earlier = self._earlier
        was_committed = earlier and earlier.markers and isinstance(earlier.status, Committed)
        if earlier and was_committed and earlier._settled_files() == self._settled_files():
            return earlier.status
        return probe(self.footprint.location, self._allow, self.listing, self._lineage)

    def _settled_files(self) -> dict[str, Info]:
        return {name: info for name, info in self.files.items() if not is_leftover(name)}

    @property
    def is_our_unfinished_work(self) -> bool:
        if self._old_dumps and not self.undo_log:  # ours gets its names only in a commit
            return False
        return isinstance(self.status, Incomplete) and self.status.is_ours

    @property
    def unmarked_data(self) -> list[str]:
        """The data files of a checkpoint that has lost its marker. By their names alone they would be leftovers."""
        if self.footprint.is_file or self.markers or not has_committed(self.listing):
            return []
        is_lost = isinstance(self.status, Incomplete) and not self.status.is_ours
        return list(filter(has_save_id, self.replaced)) if is_lost else []

    @property
    def is_between_checkpoints(self) -> bool:
        """Whether a job has stopped after it set files of the old checkpoint aside."""
        return bool(self.undo_log and self.undo_log.set_aside)

    @functools.cached_property
    def undo_log(self) -> UndoLog | None:
        is_there = UNDO_LOG in self.files and not self.footprint.is_file
        return UndoLog.read(self.footprint.folder) if is_there else None

    @functools.cached_property
    def replaced(self) -> set[str]:
        """The old checkpoint's files, and those that a reader would take for a part of the new one."""
        names = self._old_checkpoint | self._old_dumps.keys() | self.old_state
        if self.undo_log:
            names |= interrupted_files(self.listing, self.undo_log) & self.files.keys()
        return names

    @functools.cached_property
    def _old_checkpoint(self) -> set[str]:
        if self.footprint.is_file or not self.files:
            return set()
        return replaced_files(self.footprint, self.listing, self.status)

    @functools.cached_property
    def old_state(self) -> set[str]:
        """The side files that go with the old checkpoint, although no manifest lists them."""
        if not self._replaces_state or all(map(is_leftover, self._old_checkpoint)):
            return set()
        names = old_state_files(self.footprint.folder, self._old_checkpoint) - self._old_checkpoint
        return {name for name in names if name not in self.footprint.parts and not is_leftover(name)}

    @property
    def markers(self) -> dict[str, Info]:
        """The files that change when any job commits here."""
        names = self.footprint.names[-1:]
        if not self.footprint.is_file:
            names = [*self.footprint.markers, *markers_in(self.listing.files)]
        return {name: self.files[name] for name in names if name in self.files}

    @property
    def scratch(self) -> list[str]:
        """The scratch files of all jobs that have written to this destination."""
        prefix = self.footprint.scratch
        folders = {"", *self.footprint.parts}
        return [
            name
            for name in self.files
            if posixpath.dirname(name) in folders and posixpath.basename(name).startswith(prefix)
        ]

    def notes_on_old_state(self) -> list[Note]:
        """Names the side files that go, and that no new one takes the place of."""
        names = sorted(self.old_state.difference(self.footprint.names))
        message = f"{some(names)} at the destination belonged to the old checkpoint, and went with it"
        return [Note("changed", "", message)] if names else []

    def staying(self) -> list[str]:
        """Returns the files that are nobody's, and will lie beside the new checkpoint."""
        if self.footprint.is_file:
            return []
        gone = {*self.replaced, *self.footprint.names}
        return [name for name in self.files if name not in gone and not is_leftover(name)]
