"""The folder in which hosts put a step together, with no word between them.

A host announces its save by leaving the metadata under a scratch name, and adds its data files. Those have the save id
in their names, so the files of different saves lie side by side and never mix. Then it looks whether all are there,
and if so writes the metadata under its real name. The last host to finish sees every file, so somebody always does.
"""

from contextlib import suppress

import msgspec

from ckpt.checkpoint.parents import StoredParent
from ckpt.checkpoint.registry import markers_in, read_source
from ckpt.checkpoint.status import Committed, Empty, Incomplete, Lineage, probe
from ckpt.commit.children import refuse_replacing_a_parent
from ckpt.commit.job import JobOptions
from ckpt.commit.survey import Survey
from ckpt.core.errors import CheckpointError, DamagedError, ExistsError, MissingFileError, StorageError, parsing
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.codecs.unpickle import MAX_PICKLE_BYTES
from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.metadata import METADATA, read_metadata
from ckpt.formats.lines import Line
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, READABLE_COPY, Manifest, parse_manifest
from ckpt.formats.names import FAILED, JOINING, REMOVING, abandoned_name, has_save_id, is_leftover
from ckpt.formats.output import Footprint
from ckpt.formats.source import Source
from ckpt.runs.sync.copier import Copier
from ckpt.runs.sync.result import SyncResult
from ckpt.storage.local import LOCAL
from ckpt.storage.location import Location
from ckpt.storage.privacy import Privacy


class JoinedStep:
    """One step's folder at the destination. Other hosts may change it at any time, so each call looks afresh.

    Args:
        number: the step's number, or None if it is sent by itself and not as a step of its run.
        line: the run's current line, as far as this host and the destination know.
        own: the manifest of the save that this host sends here, if any.
    """

    def __init__(
        self,
        folder: Location,
        options: JobOptions,
        allow: Globals,
        *,
        number: int | None,
        line: Line | None,
        own: Manifest | None,
    ) -> None:
        self._folder = folder
        self._options = options
        self._allow = allow
        self._number = number
        self._line = line
        self._own = own

    def admit(self) -> None:
        """Refuses a folder that holds anything but this host's save, our unfinished work, or a step that may yield."""
        folder = self._folder
        own = self._own
        assert own
        if (folder / REMOVING).info():
            raise ExistsError(f"A prune has begun to remove {folder}. Let it finish, or run it again, and then sync.")
        status = probe(folder, self._allow)
        if isinstance(status, Empty) or (isinstance(status, Incomplete) and status.is_ours):
            return
        committed = self._manifest_in(METADATA)
        if committed is None:
            if not self._holds_only(own):
                raise ExistsError(f"{folder} exists, and is not this save. Move it, or choose another destination.")
        elif committed.save_id != own.save_id and not self._supersedes(own, committed):
            if not self._options.overwrite:
                raise ExistsError(f"{folder} is another save. Choose another destination, or give --overwrite.")
            refuse_replacing_a_parent(Survey(Footprint(folder, DCP, [METADATA]), self._allow))

    def lacks(self, manifest: Manifest) -> list[str]:
        """Returns the data files of a save that are not here at their size."""
        sizes = {name: info.size for name, info in self._folder.children().items()}
        return [name for name, record in manifest.files.items() if sizes.get(name) != record.size]

    def announce(self, source: Source, privacy: Privacy) -> None:
        """Leaves this host's metadata here, with which any host can commit the save."""
        folder = self._folder
        assert self._own
        file = folder / f"{JOINING}{self._own.save_id}"
        if self._has_committed(self._own) or file.info():
            return
        if privacy.withheld and not folder.is_remote and folder.info() is None:
            LOCAL.create_private(folder.path, privacy, is_folder=True)
        try:
            file.write_bytes((source.folder / METADATA).read_bytes(MAX_PICKLE_BYTES), exclusive=True)
        except StorageError:
            if not file.info() and not self._has_committed(self._own):  # or else another host was faster
                raise
        file.restrict(privacy)

    def commit(self, notes: list[Note]) -> bool:
        """Commits the latest announced save that is whole, with its ancestors. Returns whether this call has."""
        names = [name for name in self._folder.children() if name.startswith(JOINING)]
        announced = {name: manifest for name in names if (manifest := self._manifest_in(name))}
        whole = [name for name, manifest in announced.items() if self._is_whole(manifest)]
        latest = max(whole, key=lambda name: self._standing(announced[name]), default=None)
        has_committed = latest is not None and self._publish(latest, announced[latest], notes)
        if names:
            with suppress(StorageError):  # the credentials need not allow it
                self._tidy(announced)
        return has_committed

    def _is_whole(self, manifest: Manifest) -> bool:
        if self.lacks(manifest):
            return False
        if manifest.delta is None:
            return True
        parent = StoredParent(self._folder, manifest.delta.parent, lambda place: read_source(place, self._allow))
        return not Lineage().problem(parent)

    def _publish(self, name: str, manifest: Manifest, notes: list[Note]) -> bool:
        folder = self._folder
        marker = folder / METADATA
        before = marker.info()
        committed = self._manifest_in(METADATA) if before else None
        if before and not (self._replaces(manifest, committed) if committed else self._holds_only(manifest)):
            return False
        try:
            metadata = (folder / name).read_bytes(MAX_PICKLE_BYTES)
            privacy = (folder / name).privacy()
            if committed and self._supersedes(manifest, committed):
                self._keep_abandoned(committed, notes)
            if committed:
                (folder / READABLE_COPY).remove()
            folder.sync_folder()
            marker.write_bytes(metadata, exclusive=before is None)
        except CheckpointError:
            if marker.info() == before:
                raise
            # Another host has committed, perhaps an earlier save.
            return (folder / name).info() is not None and self._publish(name, manifest, notes)
        marker.restrict(privacy)
        folder.sync_folder()
        return True

    def _keep_abandoned(self, abandoned: Manifest, notes: list[Note]) -> None:
        """Copies the step to the name under which its deltas find it. A move would take the hosts' new files along."""
        folder = self._folder
        kept = folder.parent / abandoned_name(folder.name, abandoned.save_id)
        if not isinstance(probe(folder, self._allow), Committed):
            notes.append(Note("changed", folder.name, f"the earlier {folder} did not open, and is replaced"))
            return
        copier = Copier(JobOptions(resources=self._options.resources), self._allow, SyncResult("", "", dry_run=False))
        copier.copy(folder, kept, folder.name)
        notes.append(Note("changed", folder.name, f"the earlier {folder} is now {kept.name}"))

    def _tidy(self, announced: dict[str, Manifest]) -> None:
        """Ends a commit. The files of other saves go, except those of a later one, which is yet to take this place."""
        folder = self._folder
        committed = self._manifest_in(METADATA)
        if committed is None:
            return
        names = folder.children()
        if READABLE_COPY not in names:
            with suppress(ExistsError):
                (folder / READABLE_COPY).write_bytes(msgspec.json.format(committed.to_json()), exclusive=True)
            (folder / READABLE_COPY).restrict((folder / METADATA).privacy())
        ended = [name for name, manifest in announced.items() if not self._replaces(manifest, committed)]
        if all(name in ended for name in names if name.startswith(JOINING)):
            in_use = {*committed.files, *ended, FAILED, REMOVING}
            for name, info in names.items():  # the job's own upload may have left some, too
                if is_leftover(name) and name not in in_use and not info.is_folder:
                    (folder / name).remove()
            with suppress(StorageError):
                folder.store.abort_uploads(folder.path, has_save_id)  # those of killed hosts would be billed
        for name in ended:
            (folder / name).remove()

    def _replaces(self, new: Manifest, old: Manifest) -> bool:
        """`overwrite` speaks only for this host's own save."""
        overwrites = self._options.overwrite and self._own is not None and self._own.save_id == new.save_id
        return new.save_id != old.save_id and (overwrites or self._supersedes(new, old))

    def _supersedes(self, new: Manifest, old: Manifest) -> bool:
        """Whether the run has left one save of this step behind for another."""
        is_one_run = new.line is not None and old.line is not None and new.line.run == old.line.run
        return is_one_run and self._number is not None and self._standing(new) > self._standing(old)

    def _standing(self, manifest: Manifest) -> tuple[int, ...]:
        """Orders the saves of this step: by the latest known line that has each, and then by its own."""
        own = manifest.line
        if own is None:
            return ()
        line = self._line
        if line is None or self._number is None or not line.includes(own, self._number):
            line = own
        return *max((line.times_back, line.serial), (own.times_back, own.serial)), own.times_back, own.serial

    def _has_committed(self, manifest: Manifest) -> bool:
        committed = self._manifest_in(METADATA)
        return committed is not None and committed.save_id == manifest.save_id

    def _holds_only(self, manifest: Manifest) -> bool:
        """Whether the data files show that it is this save, although its metadata is lost or damaged."""
        names = self._folder.children()
        data = set(DCP.data_files(names))
        return bool(data) and data <= manifest.files.keys() and set(markers_in(names)) <= {METADATA}

    def _manifest_in(self, name: str) -> Manifest | None:
        """Returns the manifest in a file of metadata, or None if that is gone, damaged or another writer's."""
        file = self._folder / name
        try:
            with parsing(file):
                text = vars(read_metadata(file, self._allow)).get(MANIFEST_ATTRIBUTE)
            return parse_manifest(text, file) if text else None
        except (MissingFileError, DamagedError):
            return None
