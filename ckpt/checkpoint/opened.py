"""An opened checkpoint: its files, and what its keys mean."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from ckpt.checkpoint.dump_folder import DUMP_FOLDER, neighbouring_dump_files
from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.registry import read_source
from ckpt.checkpoint.replicas import divergence, is_learned, no_single_value, replicated_keys, with_rank_copies
from ckpt.core.errors import CheckpointError, IncompleteError, StorageError
from ckpt.core.notes import INEXACT, Note
from ckpt.core.reading.checksums import check_whole, crc32
from ckpt.core.tensors.catalog import Catalog, Globals
from ckpt.core.tensors.records import copied_key
from ckpt.core.text import MiB
from ckpt.core.topology import Topology
from ckpt.dynamic.opening import open_dump
from ckpt.dynamic.reader import StoredDump
from ckpt.formats.codecs.unpickle import Allow, paused_gc, resolve
from ckpt.formats.manifest import non_finite_notes
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.tables.dumps import Dump, find_dumps
from ckpt.tables.infer import confirmed_by_chunks
from ckpt.tables.parameters import with_positional_states
from ckpt.tables.recognize import recognize
from ckpt.tables.sharding import DATA_PARALLEL, TableSharding
from ckpt.tables.table import Table, TableCatalog
from ckpt.tables.trainer_plan import TRAINER_PLAN, TrainerPlan
from ckpt.transforms.keys.container_edits import containers_of

_MAX_PLAN_BYTES = 256 * MiB


class Recognition(NamedTuple):
    """What a checkpoint's keys mean, in a form that can be sent to other ranks: the catalog has no entries."""

    catalog: TableCatalog
    notes: list[Note]


class Checkpoint:
    """A checkpoint in any format. Opening it reads its metadata, and none of its tensors.

    Args:
        or_dumps: whether a folder that holds only the dumps of dynamic tables will do. It has no keys.
    """

    def __init__(self, location: Location, allow: Allow = (), *, or_dumps: bool = False) -> None:
        self.location = location
        self.allow = resolve(allow)
        self.source = _read_with_dumps(location, self.allow) if or_dumps else read_source(location, self.allow)
        self.manifest = self.source.manifest
        self.files = StoredFiles(self.source)
        self._agreeing: frozenset[str] = frozenset()  # keys whose copies are known to be equal

    @property
    def catalog(self) -> TableCatalog:
        """Its keys, with the tables that they belong to."""
        return self._recognized[0]

    def recognition(self) -> Recognition:
        catalog, notes = self._recognized
        return Recognition(replace(catalog, entries={}, paths={}), notes)

    def adopt(self, recognition: Recognition) -> None:
        """Takes over what another rank has made of the same files, which saves a look at every shard."""
        stored = self.source.catalog
        self._recognized = (replace(recognition.catalog, entries=stored.entries, paths=stored.paths), recognition.notes)

    def with_only(self, catalog: TableCatalog) -> Checkpoint:
        """Returns the checkpoint as if it held no more than this selection from its catalog."""
        narrowed = copy.copy(self)
        narrowed._recognized = (catalog, self._recognized[1])
        kept = catalog.dump_files()
        narrowed.dumps = [dump for dump in self.dumps if not kept.isdisjoint(dump.files)]
        return narrowed

    @property
    def notes(self) -> list[Note]:
        """What the reader and the recognition of tables had to assume."""
        return [*self.source.notes, *self._recognized[1]]

    @property
    def non_finite_notes(self) -> list[Note]:
        """One for each weight in which its save has found NaN or infinity."""
        return non_finite_notes(self.manifest.non_finite or ()) if self.manifest else []

    @property
    def history(self) -> list[Note]:
        """The inexact steps that led to it."""
        if self.manifest is None:
            return []
        return [note for note in self.manifest.notes if note.kind in INEXACT]

    @functools.cached_property
    def _recognized(self) -> tuple[TableCatalog, list[Note]]:
        stored = self.source.catalog
        manifest = self.manifest
        # Some ranks' copy of a key may look like a table or its state, and is neither.
        originals = [key for key in stored.entries if copied_key(key) is None]
        if len(originals) == len(stored.entries):
            catalog, notes = self._with_tables(stored)
        else:
            catalog, notes = self._with_tables(
                Catalog.of((stored.paths[key], stored.entries[key]) for key in originals)
            )
            catalog = replace(catalog, entries={**stored.entries, **catalog.entries}, paths=stored.paths)
        containers = self.source.structure.containers
        if manifest is not None and manifest.containers:
            containers = manifest.containers
        return with_positional_states(replace(catalog, containers=containers_of(containers, stored.entries))), notes

    def _with_tables(self, stored: Catalog) -> tuple[TableCatalog, list[Note]]:
        manifest = self.manifest
        side_files = list(self.files_beside)
        if manifest is None:
            with paused_gc():
                return recognize(stored, Topology(self.source.world_size), side_files=side_files, stated=self._stated)

        tensors = stored.tensors()
        known = manifest.known_tables()
        if manifest.roles is None:
            for key in manifest.inferred_tables.keys() & tensors.keys():
                known[key] = confirmed_by_chunks(known[key], tensors[key])
        with paused_gc():
            catalog, notes = recognize(
                stored,
                manifest.topology,
                known,
                roles=manifest.roles,
                roles_are_complete=manifest.roles_are_complete,
                side_files=side_files,
                stated=self._stated,
            )
        owned = catalog.table_keys()
        sharded_dense = {}
        for key, dim in manifest.sharded_dense.items():
            if key in tensors and key not in owned and dim < len(tensors[key].shape):
                sharded_dense[key] = dim
        catalog = replace(
            catalog,
            topology=manifest.topology,
            sharded_dense=sharded_dense,
            settings=manifest.optimizers,
            ranks=manifest.ranks,
            parameters=manifest.parameters,
            non_finite=frozenset(manifest.non_finite or ()),
        )
        return catalog, notes

    @property
    def trainer_plan(self) -> TrainerPlan | None:
        """TorchEasyRec's plan, if it lies in the step. Any other file of its name is a side file like the rest."""
        return self._trainer_plan if isinstance(self._trainer_plan, TrainerPlan) else None

    @property
    def trainer_plan_problem(self) -> str:
        """Why the file of that name is no such plan, or an empty text."""
        return str(self._trainer_plan) if isinstance(self._trainer_plan, Exception) else ""

    @functools.cached_property
    def _trainer_plan(self) -> TrainerPlan | Exception | None:
        size = self.files.side_files.get(TRAINER_PLAN)
        if size is None or size > _MAX_PLAN_BYTES:
            return None
        data = (self.source.folder / TRAINER_PLAN).read_bytes(limit=_MAX_PLAN_BYTES)
        check_whole(self.files.payload(TRAINER_PLAN), crc32(data))
        try:
            return TrainerPlan(json.loads(data))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            return error

    def _stated(self, table: Table) -> TableSharding | None:
        step = self.source.trainer_step
        if step and table.key in step.whole_keys:
            return TableSharding(DATA_PARALLEL)
        return self.trainer_plan.sharding_of(table.record.module, table.name) if self.trainer_plan else None

    @functools.cached_property
    def dumps(self) -> list[Dump]:
        """The dumps of dynamic tables in and beside it."""
        return find_dumps(self.files_beside)

    def open_dump(self, dump: Dump) -> StoredDump:
        """Returns the reader of one of its dumps, or raises if its files do not fit together."""
        return open_dump(dump, self.source.folder, self.files_beside, self.source.side_payloads)

    @functools.cached_property
    def files_beside(self) -> dict[str, int]:
        """The sizes of its side files, and of the files of neighbouring dumps."""
        if self.source.format == DUMP_FOLDER.name:
            return self.files.side_files
        return {**self.files.side_files, **neighbouring_dump_files(self.source.folder)}

    def divergence(self, keys: Iterable[str]) -> list[Note]:
        """Returns a note for those of the keys that several ranks have stored with different values.

        It reads data, so it checks the files first. `reshard`, `convert` and `load_model` count on that check.
        """
        self.files.check()
        stored = self.source.catalog.entries
        return divergence(self.source, [key for key in keys if key in stored and key not in self._agreeing])

    def with_rank_copies(self) -> Checkpoint:
        """Returns the checkpoint with an entry for each rank's own value, wherever the ranks' files differ."""
        replicated = replicated_keys(self.source)
        if not replicated:
            return self
        diverged = [note.key for note in self.divergence(replicated)]
        whole = copy.copy(self)
        whole._agreeing = frozenset(replicated).difference(diverged)
        whole.source, records = with_rank_copies(self.source, diverged)
        catalog = self.catalog
        stored = whole.source.catalog
        own = {key: entry for key, entry in stored.entries.items() if (copied_key(key) or key) in records}
        catalog = replace(
            catalog,
            entries={**catalog.entries, **own},
            paths={**catalog.paths, **{key: stored.paths[key] for key in own}},
            ranks={**catalog.ranks, **records},
        )
        whole._recognized = (catalog, self._recognized[1])
        return whole

    def require_all_copies(self, keys: Iterable[str]) -> None:
        """Refuses keys of which some rank has stored values that no entry holds, even after `with_rank_copies`."""
        lost = [note.key for note in self.divergence(keys)]
        if lost:
            raise no_single_value(self.location, lost)

    def one_copy_of(self, keys: Iterable[str]) -> list[Note]:
        """For a reader that takes the lowest rank's values. It refuses weights that differ, and notes other keys."""
        keys = list(keys)
        records = self.catalog.ranks
        differing = [note.key for note in self.divergence(keys)]
        recorded = [key for key in keys if key in records and len(records[key].groups) > 1]
        weights = [key for key in (*differing, *recorded) if is_learned(key, self.catalog.entries[key])]
        if weights:
            raise no_single_value(self.location, weights)
        return [Note("diverged", key, "it differs between ranks, and the lowest rank's is used") for key in differing]


def _read_with_dumps(location: Location, allow: Globals) -> Source:
    try:
        return read_source(location, allow)
    except (IncompleteError, StorageError):
        raise
    except CheckpointError:  # of any kind, since raw keys may happen to start as some format's file does
        if not DUMP_FOLDER.is_at(location):
            raise
        return DUMP_FOLDER.read(location, allow)
