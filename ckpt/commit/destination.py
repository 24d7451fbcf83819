"""The place that a job writes to, and the commit protocol.

A checkpoint exists once its markers do (`.metadata`, an index, or the one file), and they are written last. Data files
carry the save id, so until then the old checkpoint is untouched. To commit, a job

1. takes the claim, which only one job can,
2. checks that the markers are still the ones that it saw at its start, and that its own files are all there,
3. publishes, and
4. only then removes the old files and the claim.
"""

from __future__ import annotations

import functools
import logging
import posixpath
from collections.abc import Collection, Mapping
from contextlib import suppress

from ckpt.commit.claim import Claim
from ckpt.commit.publishing import Change, publish, remove_clone, sync_folders, undo
from ckpt.commit.replaced import is_loose, rivals
from ckpt.commit.survey import Survey
from ckpt.core.background import overlapped
from ckpt.core.catalog import Globals
from ckpt.core.errors import CheckpointError, ExistsError, StorageError, UsageError, some
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.names import OVERWRITING, has_save_id, is_leftover, is_scratch
from ckpt.formats.output import Footprint, Publication
from ckpt.formats.registry import markers_in
from ckpt.formats.status import Committed, Incomplete, Unreadable
from ckpt.formats.undo_log import SET_ASIDE
from ckpt.storage.location import Location
from ckpt.storage.store import Info

_log = logging.getLogger("ckpt")


class Destination:
    """Used by one process of a job, in this order: `refuse_existing`, `begin`, and `commit` or `discard`.

    Args:
        footprint: where the new checkpoint will lie.
        overwrite: whether it may replace another.
        allow: the classes that the old checkpoint's metadata may use.
    """

    def __init__(self, footprint: Footprint, overwrite: bool, allow: Globals) -> None:
        self.footprint = footprint
        self.location = footprint.location
        self.folder = footprint.folder
        self.overwrite = overwrite
        self._allow = allow
        self._claim = Claim(footprint)
        self._has_published = False

    def survey(self) -> Survey:
        """Takes a fresh look."""
        return Survey(self.footprint, self._allow)

    @functools.cached_property
    def at_start(self) -> Survey:
        """What this job found here. It commits only if the markers are still the same."""
        info = self.location.info()
        if info and info.is_folder == self.footprint.is_file:
            found, needed = ("a folder", "a file") if info.is_folder else ("a file", "a folder")
            raise ExistsError(f"{self.location} is {found}, and this format is {needed}. Choose another destination.")
        return self.survey()

    def refuse_existing(self, others_allowed: bool = False) -> None:
        """Refuses to replace anything unasked, except for unfinished work of ours.

        Args:
            others_allowed: whether the folder may hold files that are no part of a checkpoint.
        """
        found = self.at_start
        self.refuse_rivals()
        if self.overwrite:
            self.refuse_links(self.footprint.names)
            return
        taken = [name for name in self.footprint.names if name in found.files]
        is_ours = not self.footprint.is_file and isinstance(found.status, Incomplete) and found.status.is_ours
        if is_ours:
            placed = found.undo_log.added if found.undo_log else ()
            taken = [name for name in taken if name not in found.replaced and name not in placed]
        else:
            taken += [name for name in found.replaced if not is_leftover(name)]
        if taken or (found.undo_log and found.undo_log.set_aside):
            raise self.exists_error(taken)
        if found.staying() and not others_allowed and not found.scratch:
            raise ExistsError(
                f"{self.location} already exists and is not empty: it holds {some(found.staying(), 3)}. "
                "Choose another destination, or give --overwrite to write beside these."
            )

    def exists_error(self, names: Collection[str]) -> ExistsError:
        """Returns the refusal to replace these files without `overwrite`."""
        fix = "Choose another destination, or give --overwrite (overwrite=True)."
        if self.footprint.is_file:
            return ExistsError(f"{self.location} already exists. {fix}")
        status = self.at_start.status
        if isinstance(status, (Unreadable, Incomplete)):
            return ExistsError(f"{self.location} already exists, and does not open: {status.error} {fix}")
        return ExistsError(f"{self.location} already exists: {some(sorted(set(names)), 3)} would be replaced. {fix}")

    def refuse_rivals(self) -> None:
        """Refuses a folder that would not open as the new checkpoint, because of files that are not ours to remove."""
        found = self.at_start
        names = [] if self.footprint.is_file else rivals(self.footprint, found.listing, found.replaced)
        if names:
            raise ExistsError(
                f"{self.location} holds {some(names, 3)}, beside which the new checkpoint would not open. "
                "Move that away, or choose another destination."
            )

    def refuse_links(self, names: Collection[str]) -> None:
        """Refuses to replace those of these files that lie in a linked folder: they may be another checkpoint's."""
        subfolders = {posixpath.dirname(name) for name in names if name in self.at_start.files}
        for subfolder in sorted(subfolders - {""}):
            target = (self.folder / subfolder).resolved()
            if not self.folder.contains(target):
                raise ExistsError(
                    f"{self.folder / subfolder} leads to {target} by a link, and files there would be replaced. "
                    "Remove the link, or choose another destination."
                )

    def begin(self) -> None:
        """Prepares for the first write, so that the old checkpoint opens until the commit."""
        found = self.at_start
        # A claim is held for moments, so one that is there at the start belongs to a job that died.
        if self._claim.file.name in found.files:
            self._claim.file.remove()
        has_top_marker = bool(markers_in(found.listing.files))
        if not self.footprint.is_file and not has_top_marker and found.files and isinstance(found.status, Committed):
            markers = set(found.status.source.markers)
            if markers <= {*found.replaced, *self.footprint.names}:
                (self.folder / OVERWRITING).write_bytes(b"")

    def _check_unchanged(self, now: Survey) -> None:
        """Raises if another job has committed since this one started, be it in other subfolders than ours."""
        if now.markers != self.at_start.markers:
            raise self._claim.lost()
        appeared = now.files.keys() - self.at_start.files.keys()
        if any(markers_in([posixpath.basename(name)]) and name in now.replaced for name in appeared):
            raise self._claim.lost()

    def before_upload(self) -> None:
        """For one file in an object store, whose upload is its commit."""
        self._check_unchanged(self.survey())
        self._has_published = True

    def commit(self, publication: Publication) -> None:
        """Makes the written files the checkpoint, and removes the old one."""
        with self._claim.held():
            # Listed before the commit, so that the files of a job that starts after it are safe.
            now = self.survey()
            self._check_unchanged(now)
            if now.undo_log:
                undo(self.folder)
                now = self.survey()
            self._check_present(publication.written, now.files)
            kept = {*publication.final_names, *self.footprint.names}
            old = self._removable(now) - kept - set(publication.written)
            withdrawn = self._withdrawn(old)
            sync_folders(self.folder, publication.written)
            self._abort_uploads()
            self._has_published = True
            markers = self.footprint.markers or self.footprint.names
            publish(Change(self.folder, publication, markers, kept.intersection(now.files), withdrawn))
            self._remove(old)

    def _removable(self, found: Survey) -> set[str]:
        """Returns the old checkpoint's files and all scratch."""
        names = found.replaced
        if not self.overwrite and not (names and isinstance(found.status, Incomplete) and found.status.is_ours):
            names = set(filter(is_leftover, names))
        return {*map(self._without_following, names), *found.scratch} - {self._claim.file.name}

    def _without_following(self, name: str) -> str:
        """An old part that is a link loses the link. The files behind it belong to another checkpoint."""
        subfolder = name.partition("/")[0]
        is_link = subfolder not in self.footprint.parts and self.folder.store.is_link((self.folder / subfolder).path)
        return subfolder if is_link else name

    def _withdrawn(self, old: Collection[str]) -> list[str]:
        """Returns the old files that a reader would still notice once the new markers are there, markers first."""
        marked_folders = {posixpath.dirname(marker) for marker in self.footprint.markers}
        markers = []
        others = []
        for name in sorted(old):
            subfolder, basename = posixpath.split(name)
            is_superseded = subfolder in marked_folders and self.footprint.format.owned_files([basename])
            if markers_in([basename]):
                markers.append(name)
            elif (is_loose(self.footprint) and not is_scratch(name)) or (not is_superseded and not is_leftover(name)):
                others.append(name)
        return [*markers, *others]

    def tidy(self) -> None:
        """Finishes the clean-up of a job that has committed, or was killed just after that."""
        self._abort_uploads()
        now = self.survey()
        old = set(now.scratch)
        if not self.footprint.is_file and isinstance(now.status, Committed):
            in_use = {*now.status.source.data_files, *now.status.source.markers, *now.status.files.recorded_side_files}
            manifest = now.status.source.manifest
            if manifest:
                in_use.update(manifest.files)
            for name in now.replaced - in_use - set(self.footprint.names):
                if (self.overwrite or has_save_id(name)) and posixpath.basename(name) != READABLE_COPY:
                    old.add(name)
        self._remove(old)

    def discard(self, save_id: str, keep_job_record: bool = False) -> None:
        """Removes a failed job's files, unless they may have become a checkpoint after all."""
        with suppress(CheckpointError):
            if self._has_published:
                return
            now = self.survey()
            manifest = now.status.source.manifest if isinstance(now.status, Committed) else None
            if self._claim.file.name in now.files or (manifest and manifest.save_id == save_id):
                return
            names = [name for name in now.files if save_id in name and not (keep_job_record and name.endswith("-job"))]
            overlapped(Location.remove, [self.folder / name for name in names], self.folder.requests)
            if OVERWRITING in now.files and set(now.scratch) - set(names) == {OVERWRITING}:
                (self.folder / OVERWRITING).remove()

    def explain(self, error: BaseException) -> None:
        """A job whose files vanish has usually lost to another. Raises that cause, if it has."""
        if not isinstance(error, StorageError) or self._has_published:
            return
        try:
            self._check_unchanged(self.survey())
        except ExistsError as lost:
            raise lost from error
        except StorageError:
            pass

    def _abort_uploads(self) -> None:
        def is_ours(name: str) -> bool:
            is_in_folder = not self.footprint.is_file and posixpath.dirname(name) in {"", *self.footprint.parts}
            is_owned = is_leftover(name) or self.footprint.format.owned_files([posixpath.basename(name)])
            return name in self.footprint.names or bool(is_in_folder and is_owned)

        with suppress(StorageError):  # it needs a permission that a job may lack
            self.folder.store.abort_uploads(self.folder.path, is_ours)

    def _check_present(self, sizes: Mapping[str, int], files: Mapping[str, Info]) -> None:
        absent = [name for name, size in sizes.items() if name not in files or files[name].size != size]
        if absent:
            raise StorageError(
                f"{some(absent, 3)} was written, but is not in {self.folder}. Nothing is committed. "
                "Check that every worker sees the same storage, and that nothing else removes files there."
            )

    def _remove(self, names: Collection[str]) -> None:
        """Removes files that no reader looks at any more, and the folders that they leave empty."""
        try:
            overlapped(Location.remove, [self.folder / name for name in names], self.folder.requests)
            if self.footprint.is_file:
                return
            for subfolder in sorted({posixpath.dirname(name) for name in names} - {""}, reverse=True):
                if not (self.folder / subfolder).walk():
                    (self.folder / subfolder).remove_tree()
            if (self.folder / SET_ASIDE).info():
                (self.folder / SET_ASIDE).remove_tree()
            remove_clone(self.folder)
        except CheckpointError as error:
            _log.warning("Old files are left in %s, which do no harm: %s", self.folder, error)


def refuse_overlap(source: Location, destination: Location) -> None:
    """Raises if writing to the destination could change the source."""
    if source.contains(destination) or destination.contains(source):
        raise UsageError(
            f"The destination {destination} and the source {source} are the same, or one lies inside the other. "
            "The source is never changed: choose a destination outside it."
        )
