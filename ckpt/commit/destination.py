"""The commit protocol.

A checkpoint exists once its markers do (`.metadata`, an index, or the one file), and they are written last. Data files
carry the save id, so until then the old checkpoint is untouched. To commit, a job

1. creates the claim file, which only one job can,
2. checks that the markers are still the ones that it saw at its start, and that its own files are all there,
3. publishes, and
4. only then removes the old files and the claim.
"""

from __future__ import annotations

import logging
import posixpath
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

from ckpt.core.background import overlapped
from ckpt.core.checksums import crc32
from ckpt.core.errors import CheckpointError, ExistsError, StorageError, UsageError, some
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.names import SCRATCH, is_checkpoint_file, is_leftover, is_marker, is_safetensors_file
from ckpt.formats.registry import committed
from ckpt.formats.safetensors.index import INDEX
from ckpt.storage.location import Location
from ckpt.storage.store import Info

_log = logging.getLogger("ckpt")


class Destination:
    """A folder with these markers, or with none given, a single file."""

    def __init__(self, location: Location, markers: Collection[str] = (), subfolders: Iterable[str] = ()) -> None:
        self.location, self.owns_folder = location, bool(markers)
        self.folder = location if markers else location.parent
        self.markers = list(markers) or [location.name]
        # Jobs that write single files share a folder, so their scratch files say whose they are.
        self.scratch = SCRATCH if markers else f"{SCRATCH}{crc32(ascii(location.name).encode()):08x}-"
        self._claim = self.folder / f"{self.scratch}claim"
        self._subfolders = {"", *subfolders, *map(posixpath.dirname, self.markers)}
        self._base: list[Info | None] = []
        self._has_published = False

    def claims(self, name: str) -> bool:
        """Whether a file of this name would be taken for a part of the checkpoint here."""
        return is_checkpoint_file(name) or (INDEX in self.markers and is_safetensors_file(name))

    def refuse_overlap(self, source: Location) -> None:
        if source.contains(self.location) or self.location.contains(source):
            raise UsageError(
                f"The destination {self.location} and the source {source} are the same, or one lies inside the other. "
                "The source is never changed: choose a destination outside it."
            )

    def observe(self) -> None:
        """Notes the checkpoint that this job would replace."""
        info = self.location.info()
        if info and info.is_folder != self.owns_folder:
            found, needed = ("a folder", "a file") if info.is_folder else ("a file", "a folder")
            raise ExistsError(f"{self.location} is {found}, and this format is {needed}. Choose another destination.")
        self._base = self._marker_infos()

    def listing(self) -> dict[str, Info]:
        """The files beside the markers, in the top folder, and in the subfolders that were named."""
        files = {}
        for subfolder in self._subfolders:
            children = (self.folder / subfolder).children()
            files.update({posixpath.join(subfolder, name): info for name, info in children.items()})
        return files

    def refuse_existing(self, others_allowed: bool = False) -> None:
        """Unfinished work of ours does not count. With `others_allowed`, nor do files that are no checkpoint's."""
        listing = self.listing() if self.owns_folder else {}
        ours = {*self.markers, *map(posixpath.dirname, self.markers)}
        others = [name for name in listing if name not in ours and not is_leftover(name)]
        if all(self._base) or any(map(is_marker, others)):
            raise ExistsError(
                f"{self.location} already exists. Choose another destination, or give --overwrite (overwrite=True)."
            )
        if (others or any(self._base)) and not (others_allowed or self.is_unfinished()):
            raise ExistsError(
                f"{self.location} already exists and is not empty: it holds {some(others or listing, 3)}. "
                "Choose another destination, or give --overwrite to write beside these."
            )

    @property
    def has_markers(self) -> bool:
        return any(self._base)

    def is_unfinished(self) -> bool:
        return any(name.startswith(self.scratch) for name in self.folder.children())

    def begin(self) -> None:
        """A claim is held for moments, so one that is here at the start belongs to a job that died."""
        if self._claim.info():
            self._claim.remove()

    def check_unchanged(self) -> None:
        if self._marker_infos() != self._base:
            raise self._lost()

    def admit_upload(self) -> None:
        """For one file in an object store, whose upload is its commit."""
        self.check_unchanged()
        self._has_published = True

    def commit(self, data_files: Mapping[str, int], publish: Callable[[], Collection[str]]) -> None:
        """`publish` writes the markers last, and returns the other names that it has written."""
        try:
            self._claim.write_bytes(secrets.token_hex(8).encode(), exclusive=True)
        except ExistsError:
            raise self._lost() from None
        try:
            self.check_unchanged()
            listing = self.listing()
            self._check_present(data_files, listing)
            # Listed before the commit, so the files of a job that starts after it are safe.
            old = self._replaced(listing)
            for subfolder in set(map(posixpath.dirname, data_files)):
                (self.folder / subfolder).sync_folder()
            self._abort_uploads()
            self._has_published = True
            kept = {*publish(), *self.markers, *data_files}
            self._remove([name for name in old if name not in kept])
        finally:
            with suppress(StorageError):
                self._claim.remove()

    def write_marker(self, name: str, data: bytes) -> None:
        (self.folder / name).write_bytes(data, exclusive=self.is_new(name))
        (self.folder / name).parent.sync_folder()

    def is_new(self, marker: str) -> bool:
        return self._base[self.markers.index(marker)] is None

    def tidy(self, kept: Collection[str]) -> None:
        """Finishes the clean-up of a job that was killed just after its commit."""
        self._abort_uploads()
        names = [name for name in self._replaced(self.listing()) if name not in kept and self.claims(name)]
        self._remove([name for name in names if posixpath.basename(name) != READABLE_COPY] + [self._claim.name])

    def _abort_uploads(self) -> None:
        with suppress(StorageError):  # which needs a permission that a job may lack
            self.folder.store.abort_uploads(
                self.folder.path,
                lambda name: (
                    name in self.markers
                    or (self.owns_folder and posixpath.dirname(name) in self._subfolders and self.claims(name))
                ),
            )

    def discard(self, save_id: str) -> None:
        """Removes a failed job's files, unless they may have become a checkpoint after all."""
        with suppress(CheckpointError):
            source = committed(self.location)
            if not self._has_published and not self._claim.info() and not (source and source.save_id == save_id):
                self._remove([name for name in self.listing() if save_id in name])

    def explain(self, error: BaseException) -> None:
        """A job whose files vanish has usually lost to another. Says so if it has."""
        if isinstance(error, StorageError) and not self._has_published:
            try:
                self.check_unchanged()
            except ExistsError as lost:
                raise lost from error
            except StorageError:
                pass

    def _marker_infos(self) -> list[Info | None]:
        return [(self.folder / marker).info() for marker in self.markers]

    def _lost(self) -> ExistsError:
        return ExistsError(
            f"Another job has committed to {self.location} while this one ran, so this one's work is discarded. "
            "Give each job its own destination."
        )

    def _check_present(self, data_files: Mapping[str, int], listing: Mapping[str, Info]) -> None:
        if absent := [name for name, size in data_files.items() if name not in listing or listing[name].size != size]:
            raise StorageError(
                f"{some(absent, 3)} was written, but is not in {self.folder}. Nothing is committed. "
                "Check that every worker sees the same storage, and that nothing else removes files there."
            )

    def _replaced(self, listing: Mapping[str, Info]) -> list[str]:
        """The old checkpoint's files and all scratch, markers first. Files that are nobody's stay."""
        if not self.owns_folder:
            return [name for name in listing if name.startswith(self.scratch) and name != self._claim.name]
        names = [name for name, info in listing.items() if self.claims(name) and not info.is_folder]
        if (any(self._base) or any(map(is_marker, names))) and (source := committed(self.location)):
            names += source.manifest.side_files if source.manifest else []
        return sorted(set(names) - {self._claim.name}, key=lambda name: not is_marker(name))

    def _remove(self, names: Collection[str]) -> None:
        try:
            overlapped(Location.remove, [self.folder / name for name in names], self.folder.requests)
        except CheckpointError as error:
            _log.warning("Old files are left in %s, which do no harm: %s", self.folder, error)
