"""An opened checkpoint: its files, and what its keys mean."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

from ckpt.core.catalog import Globals
from ckpt.core.notes import INEXACT, Note
from ckpt.core.topology import Topology
from ckpt.formats.codecs.unpickle import Allow, paused_gc, resolve
from ckpt.formats.files import StoredFiles
from ckpt.formats.registry import read_source
from ckpt.formats.replicas import divergence
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.tables.recognize import recognize
from ckpt.tables.table import TableCatalog


class Checkpoint:
    def __init__(self, location: Location, allow: Allow = ()) -> None:
        allowed = resolve(allow)
        self._open(location, read_source(location, allowed), allowed)

    @classmethod
    def of(cls, location: Location, source: Source, allow: Allow = ()) -> Checkpoint:
        """Returns the checkpoint of a source that has been read already."""
        checkpoint = cls.__new__(cls)
        checkpoint._open(location, source, resolve(allow))
        return checkpoint

    def _open(self, location: Location, source: Source, allow: Globals) -> None:
        self.location = location
        self.allow = allow
        self.source = source
        self.manifest = source.manifest
        self.files = StoredFiles(source)

    @functools.cached_property
    def catalog(self) -> TableCatalog:
        manifest = self.manifest
        stored = replace(self.source.catalog, notes=list(self.source.notes))
        with paused_gc():
            if manifest is None:
                return recognize(stored, Topology(self.source.world_size))
            catalog = recognize(stored, manifest.topology, manifest.known_tables())
        tensors = catalog.tensors()
        dense = {k: dim for k, dim in manifest.sharded_dense.items() if k in tensors and dim < len(tensors[k].shape)}
        return replace(catalog, topology=manifest.topology, sharded_dense=dense, settings=manifest.optimizers)

    @property
    def notes(self) -> list[Note]:
        """What the reader and the recognition of tables had to assume."""
        return list(self.catalog.notes)

    @property
    def history(self) -> list[Note]:
        """The inexact steps that led to it."""
        return [note for note in self.manifest.notes if note.kind in INEXACT] if self.manifest else []

    def divergence(self, keys: Iterable[str]) -> list[Note]:
        """Names those of the keys that several ranks have stored with different values.

        It reads data, so it checks the files first. `reshard`, `convert` and `load_model` count on that check.
        """
        self.files.check()
        return divergence(self.source, [key for key in keys if key in self.source.catalog.entries])
