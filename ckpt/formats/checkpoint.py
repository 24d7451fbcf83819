"""An opened checkpoint: its files, and what its keys mean."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import replace

from ckpt.core.errors import CheckpointError, DamagedError, StorageError, some
from ckpt.core.notes import INEXACT, Note
from ckpt.core.topology import Topology
from ckpt.formats.codecs.unpickle import Allow, paused_gc, resolve
from ckpt.formats.names import is_checkpoint_file
from ckpt.formats.registry import read_source
from ckpt.formats.replicas import divergence
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.storage.store import Info
from ckpt.tables.recognize import recognize
from ckpt.tables.table import TableCatalog


class Checkpoint:
    def __init__(self, location: Location, allow: Allow = ()) -> None:
        self.location, self.allow = location, resolve(allow)
        self.source = read_source(location, self.allow)
        self.manifest = self.source.manifest

    @functools.cached_property
    def catalog(self) -> TableCatalog:
        manifest = self.manifest
        with paused_gc():
            if manifest is None:
                return recognize(self.source.catalog, Topology(self.source.world_size))
            catalog = recognize(self.source.catalog, manifest.topology, manifest.known_tables())
        tensors = catalog.tensors()
        dense = {k: dim for k, dim in manifest.sharded_dense.items() if k in tensors and dim < len(tensors[k].shape)}
        return replace(catalog, topology=manifest.topology, sharded_dense=dense, settings=manifest.optimizers)

    @property
    def history(self) -> list[Note]:
        """The inexact steps that led to it."""
        return [note for note in self.manifest.notes if note.kind in INEXACT] if self.manifest else []

    def divergence(self, keys: Iterable[str]) -> list[Note]:
        """Names those of the keys that several ranks have stored with different values.

        It reads data, so it checks the files first. `reshard`, `convert` and `load_model` count on that check.
        """
        self.check_files()
        return divergence(self.source, [key for key in keys if key in self.source.catalog.entries])

    @functools.cached_property
    def listing(self) -> dict[str, Info]:
        source = self.source
        if source.owns_folder:
            return source.folder.walk()
        names = {*source.markers, *source.data_files}
        return {name: info for name in sorted(names) if (info := (source.folder / name).info())}

    @property
    def side_files(self) -> dict[str, int]:
        """Whatever else lies in its folder, with sizes."""
        own, parts = {*self.source.markers, *self.source.data_files}, ("", *self.source.parts)
        return {
            name: info.size
            for name, info in self.listing.items()
            if name not in own and not (is_checkpoint_file(name) and name.rpartition("/")[0] in parts)
        }

    def file_problem(self, name: str) -> str:
        needed, info = self.source.data_files[name], self.listing.get(name)
        if info is None:
            return "is missing"
        return f"is cut short: it has {info.size:,} bytes of {needed:,}" if info.size < needed else ""

    def keys_in(self, name: str) -> list[str]:
        file = self.source.folder / name
        return [key for key, extent in self.source.extents() if extent.blob == file]

    def check_files(self) -> None:
        """Finds the damage that shows without reading data, before a long job starts."""
        for name in self.source.data_files:
            if problem := self.file_problem(name):
                raise DamagedError(
                    f"{self.source.folder / name} {problem}. It holds {some(dict.fromkeys(self.keys_in(name)), 3)}. "
                    "Restore it from another copy, or use an earlier checkpoint."
                )

    def digest(self) -> str:
        """Changes whenever a file of the checkpoint does."""
        files = [(name, self.listing.get(name)) for name in (*self.source.markers, *self.source.data_files)]
        return digest_of([files, self.side_files])


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def committed(location: Location) -> Source | None:
    """Raises only if the store fails, since then nothing is known."""
    try:
        return read_source(location, {})
    except CheckpointError as error:
        if type(error) is StorageError:
            raise
        return None
