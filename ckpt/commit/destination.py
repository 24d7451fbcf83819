"""The place that a job writes to, and the commit protocol.

A checkpoint exists once its markers do (`.metadata`, an index, or the one file), and they are written last. Data files
carry the save id, so until then the old checkpoint is untouched. To commit, a job

1. takes the claim, which only one job can,
2. checks that the markers are still the ones that it saw at its start, and that its own files are all there,
3. publishes, and
4. only then removes the old files and the claim.

Credentials that may not delete could never take a claim back. With those a job only adds files, each exclusively,
and the first to write a marker has won.
"""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Collection, Mapping
from contextlib import suppress

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.registry import markers_in
from ckpt.checkpoint.status import Committed, Lineage
from ckpt.commit.children import refuse_replacing_a_parent
from ckpt.commit.claim import Claim
from ckpt.commit.cleanup import abort_uploads, remove_after_commit, remove_empty_folders, remove_files
from ckpt.commit.permissions import Permissions
from ckpt.commit.publishing import Change, publish, publish_by_adding, publish_with_neighbours, sync_folders, undo
from ckpt.commit.refusals import refuse_obstacles, refuse_taken, refuse_wrong_type
from ckpt.commit.replaced import is_loose
from ckpt.commit.survey import Survey
from ckpt.core.errors import CheckpointError, ExistsError, StorageError, some
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.names import OVERWRITING, has_save_id, is_leftover, is_scratch
from ckpt.formats.output import Footprint, Publication, cannot_remove
from ckpt.formats.safetensors.format import SINGLE_FILE
from ckpt.storage.local import LOCAL
from ckpt.storage.location import Location
from ckpt.storage.privacy import Privacy
from ckpt.storage.store import Info


class Destination:
    """Used by one process of a job, in this order: `refuse_existing`, `begin`, and `commit` or `discard`.

    Args:
        footprint: where the new checkpoint will lie.
        overwrite: whether it may replace another.
        allow: the classes that the old checkpoint's metadata may use.
        lineage: shared by the destinations of one run, so that each ancestor of its deltas is opened once.
        source: the checkpoint that the new one is made from, and as private as.
        at_least: the privacy of whatever else it comes from: the source's run, or the rows of `--set`.
        replaces_state: whether the old checkpoint's side files of state go with it. Not so in a training job, which
            may just have written them.
    """

    def __init__(
        self,
        footprint: Footprint,
        overwrite: bool,
        allow: Globals,
        lineage: Lineage | None = None,
        *,
        source: StoredFiles | None = None,
        at_least: Privacy | None = None,
        replaces_state: bool = False,
    ) -> None:
        self.footprint = footprint
        self.location = footprint.location
        self.folder = footprint.folder
        self.overwrite = overwrite
        self._allow = allow
        self._lineage = lineage
        self._source = source
        self._at_least = at_least or Privacy()
        self._replaces_state = replaces_state
        self._claim = Claim(footprint)
        self._has_published = False
        self._makes_folder = False

    def survey(self, earlier: Survey | None = None) -> Survey:
        """Takes a fresh look. `earlier` is as for `Survey`."""
        return Survey(self.footprint, self._allow, earlier, self._lineage, self._replaces_state)

    @functools.cached_property
    def _permissions(self) -> Permissions:
        return Permissions(self.at_start, self._source, self._at_least)

    @functools.cached_property
    def at_start(self) -> Survey:
        """What this job found here. It commits only if the markers are still the same."""
        refuse_wrong_type(self.footprint)
        return self.survey()

    @functools.cached_property
    def can_remove(self) -> bool:
        """Finding out is a request to delete, so a dry run must not ask."""
        return self.folder.store.can_remove(self.folder.path)

    def refuse_existing(self, others_allowed: bool = False) -> None:
        """Refuses to replace anything unasked, except for unfinished work of ours.

        Args:
            others_allowed: whether the folder may hold files that are no part of a checkpoint.
        """
        if not self.overwrite:
            refuse_taken(self.at_start, others_allowed)
        refuse_replacing_a_parent(self.at_start)
        refuse_obstacles(self.at_start, self.footprint.names)

    def is_private_enough(self, file: Location) -> bool:
        """Whether a data file could lie here with the mode that this one has: that, or the folder, closes it."""
        needed = self._permissions.of_data
        if self.folder.is_remote or file.privacy().covers(needed):
            return True
        return self.folder.info() is None or self.folder.privacy().covers(needed)  # `begin` closes a new folder

    def begin(self) -> None:
        """Prepares for the first write, so that the old checkpoint opens until the commit."""
        self.folder.store.check_destination(self.folder.path)
        found = self.at_start
        self._makes_folder = not self.footprint.is_file and not self.folder.is_remote and self.folder.info() is None
        privacy = self._permissions.of_data
        if self._makes_folder and privacy.withheld:
            LOCAL.create_private(self.folder.path, privacy, is_folder=True)
        if not self.can_remove:
            if self.overwrite and found.markers and not self.footprint.is_file:
                raise cannot_remove(self.location, "it replaces a checkpoint")
            return
        # A claim is held for moments, so one that is there at the start belongs to a job that died.
        if self._claim.file.name in found.files:
            self._claim.file.remove()
        if self.footprint.is_file or not found.files:
            return
        # Without a marker at its top, a folder that holds unfinished files is taken for incomplete. That would hide
        # the old checkpoint until the commit, or the new one until the clean-up.
        always_has_marker = markers_in(found.listing.files) and markers_in(self.footprint.markers)
        if not always_has_marker and isinstance(found.status, Committed):
            markers = set(found.status.source.markers)
            if markers <= {*found.replaced, *self.footprint.names}:
                (self.folder / OVERWRITING).write_bytes(b"")

    def close_scratch(self, save_id: str) -> None:
        """Makes the scratch of a private single file ahead of its first byte, since no folder of ours protects it."""
        privacy = self._permissions.of_data
        if self.footprint.is_file and privacy.withheld and not self.folder.is_remote:
            LOCAL.create_private((self.folder / f"{self.footprint.scratch}{save_id}-file").path, privacy)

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
        if self.can_remove:
            self._commit_under_claim(publication)
        else:
            self._commit_by_adding(publication)

    def _commit_by_adding(self, publication: Publication) -> None:
        now = self.survey(earlier=self.at_start)
        self._check_unchanged(now)
        self._check_present(publication.written, now.files)
        old = self._removable(now) - publication.final_names - set(self.footprint.names)
        if self._withdrawn(old) or now.undo_log or not now.files.keys().isdisjoint(publication.contents):
            raise cannot_remove(self.location, "files of another checkpoint are in the way")
        self._has_published = True
        publish_by_adding(Change(self.folder, publication, self.footprint.markers, existing=(), withdrawn=[]))

    def _commit_under_claim(self, publication: Publication) -> None:
        with self._claim.held():
            # Listed before the commit, so that the files of a job that starts after it are safe.
            now = self.survey(earlier=self.at_start)
            self._check_unchanged(now)
            if now.undo_log:
                undo(self.folder)
                now = self.survey()
            self._check_present(publication.written, now.files)
            kept = {*publication.final_names, *self.footprint.names}
            old = self._removable(now) - kept - set(publication.written)
            withdrawn = self._withdrawn(old)
            for name in publication.written.keys() - publication.clones:
                (self.folder / name).restrict(self._permissions.of(publication.moves.get(name, name)))
            sync_folders(self.folder, publication.written)
            abort_uploads(self.footprint)
            self._has_published = True
            markers = self.footprint.markers or [self.location.name]
            change = Change(self.folder, publication, markers, kept.intersection(now.files), withdrawn)
            if self.footprint.is_file and self.footprint.other_files:
                publish_with_neighbours(change)
            else:
                publish(change)
            for name in publication.contents:
                (self.folder / name).restrict(self._permissions.of(name))
            remove_after_commit(self.footprint, old)

    def _removable(self, found: Survey) -> set[str]:
        """Returns the old checkpoint's files and all scratch."""
        names = found.replaced
        if not self.overwrite and not (names and found.is_our_unfinished_work):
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
            # A new marker hides the old files of its format, except one: Hugging Face prefers that to any index.
            is_owned = self.footprint.format.owned_files([basename]) and basename != SINGLE_FILE
            is_superseded = subfolder in marked_folders and is_owned
            if markers_in([basename]):
                markers.append(name)
            elif (is_loose(self.footprint) and not is_scratch(name)) or (not is_superseded and not is_leftover(name)):
                others.append(name)
        return [*markers, *others]

    def tidy(self) -> None:
        """Finishes the clean-up of a job that has committed, or was killed just after that."""
        abort_uploads(self.footprint)
        now = self.survey()
        old = set(now.scratch)
        if not self.footprint.is_file and isinstance(now.status, Committed):
            in_use = {*now.status.source.data_files, *now.status.source.markers, *now.status.files.recorded_side_files}
            manifest = now.status.source.manifest
            if manifest:
                in_use.update(manifest.files)
            for name in now.replaced - now.old_state - in_use - set(self.footprint.names):
                if (self.overwrite or has_save_id(name)) and posixpath.basename(name) != READABLE_COPY:
                    old.add(name)
        remove_after_commit(self.footprint, old)

    def discard(self, save_id: str, keep_job_record: bool = False) -> None:
        """Removes a failed job's files, unless they may have become a checkpoint after all."""
        with suppress(CheckpointError):
            if self._has_published or not self.can_remove:
                return
            now = self.survey()
            manifest = now.status.source.manifest if isinstance(now.status, Committed) else None
            if self._claim.file.name in now.files or (manifest and manifest.save_id == save_id):
                return
            names = [name for name in now.files if save_id in name and not (keep_job_record and name.endswith("-job"))]
            if set(now.scratch) - set(names) == {OVERWRITING}:  # no other job needs it
                names.append(OVERWRITING)
            remove_files(self.folder, names)
            if self._makes_folder:
                remove_empty_folders(self.folder)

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

    def _check_present(self, sizes: Mapping[str, int], files: Mapping[str, Info]) -> None:
        absent = [name for name, size in sizes.items() if name not in files or files[name].size != size]
        if absent:
            raise StorageError(
                f"{some(absent, 3)} was written, but is not in {self.folder}. Nothing is committed. "
                "Check that every worker sees the same storage, and that nothing else removes files there."
            )
