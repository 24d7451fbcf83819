"""The dynamic tables of a reshard: each gets a set of files for every new rank, and a placeholder of their number."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ckpt.checkpoint.opened import Checkpoint
from ckpt.commit.job import JobOptions
from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.tensors.lazy import ArrayTensor
from ckpt.core.text import counted
from ckpt.dynamic import routing
from ckpt.dynamic.key_check import KeyBand, check_keys
from ckpt.dynamic.opening import DamagedDumpError
from ckpt.dynamic.reader import Records, StoredDump
from ckpt.dynamic.scatter import Scatter
from ckpt.engine.pool import Unit
from ckpt.engine.writing import OutFile
from ckpt.formats.output import Attempt
from ckpt.formats.side_files import SideFiles, with_content
from ckpt.tables.dumps import ArrayFile
from ckpt.tables.kinds.dynamic import dump_of
from ckpt.tables.table import Table, TableCatalog
from converters.result import Result, TableChange


class MovedDump(SideFiles):
    """A dump for another world size.

    Args:
        bands: Its records and where they go, as `check_keys` has counted them.
        is_one_process: Whether all units run on one machine. Mounts lose data when several write parts of one file.
    """

    def __init__(
        self, stored: StoredDump, world_size: int, bands: Mapping[str, Sequence[KeyBand]], is_one_process: bool
    ) -> None:
        self.stored = stored
        self.world_size = world_size
        self._bands = bands
        self._is_one_process = is_one_process
        arrays = [array for records in stored.all_records for array in records.columns]
        names = [name for array in arrays for name in self._names(array)]
        super().__init__([*names, stored.dump.meta_file], replaces=stored.dump.files)

    def _names(self, array: str) -> list[str]:
        return [self.stored.dump.path_of(ArrayFile(array, rank, self.world_size)) for rank in range(self.world_size)]

    def units(self, files: Mapping[str, OutFile], attempt: Attempt) -> Sequence[Unit]:
        units = list(with_content(self.stored.dump.meta_file, self.stored.meta_bytes).units(files, attempt))
        for records in self.stored.all_records:
            units += self._units_of(records, files, attempt)
        return units

    def _units_of(self, records: Records, files: Mapping[str, OutFile], attempt: Attempt) -> list[Unit]:
        by_rank = {array: [files[name] for name in self._names(array)] for array in records.columns}
        scatter = Scatter(records, self.stored.dist_type, self.world_size, self._bands[records.key_array], by_rank)
        units: list[Unit] = []
        if self._is_one_process and not attempt.resources.writes_remote:
            units += scatter.units_by_band()
        else:
            units += scatter.units_by_file(attempt.resources.upload_bytes)
        # The library opens the files of every rank, also those that hold nothing.
        counts = scatter.counts()
        for array, column in records.columns.items():
            for name, count in zip(self._names(array), counts):
                if not count * column.width:
                    units += with_content(name, b"").units(files, attempt)
        return units

    def change(self, name: str) -> TableChange:
        stored = self.stored
        before = f"dynamic, {stored.dist_type} on {counted(stored.world_size, 'rank')}"
        after = f"dynamic, {stored.dist_type} on {counted(self.world_size, 'rank')}"
        return TableChange(name, (stored.table.count, stored.dim), sum(stored.bytes_per_rank()), before, after)


def move_dumps(
    checkpoint: Checkpoint, catalog: TableCatalog, options: JobOptions
) -> tuple[list[MovedDump], list[Note]]:
    """Reads the keys of every dump, and returns the dumps for the ranks that `catalog` has their tables on.

    Raises:
        CheckpointError: If a dump is damaged, its keys cannot be routed anew, or its loader would lose some.
    """
    topologies = {dump_of(table): table.topology for table in catalog.tables.values()}
    targets = []
    notes = []
    for dump in catalog.dumps():
        stored = checkpoint.open_dump(dump)
        _refuse_local_keys(stored)
        topology = topologies.get(dump, catalog.topology)
        targets.append((stored, topology.group_size))
        if topology.replicas > 1:
            raise CheckpointError(
                f"The dynamic table {dump.full_name!r} cannot go to 2D: dynamicemb's loader keeps a key by the global "
                "rank and world size, so every sharding group would lose keys. Leave out the sharding group size."
            )

    reports = check_keys(targets, options.resources.between(checkpoint.location), options.team)
    moved = []
    for (stored, world_size), report in zip(targets, reports):
        if report.findings:
            raise DamagedDumpError.of(stored.dump, report.findings)
        for note in report.notes:
            if note.kind == "unloadable":
                raise CheckpointError(f"The dynamic table {note.key!r} is not resharded, since {note.message}.")
        notes += report.notes
        moved.append(MovedDump(stored, world_size, report.bands, is_one_process=options.team.size == 1))
    return moved, notes


def _refuse_local_keys(stored: StoredDump) -> None:
    reason = routing.why_keys_are_not_ids(stored.dist_type)
    if reason:
        raise CheckpointError(
            f"The dynamic table {stored.dump.full_name!r} cannot be moved by key: {reason}. "
            f"Load it on the {counted(stored.world_size, 'rank')} that saved it, "
            "or leave it out with `ckpt convert --exclude`."
        )


def with_placeholders(catalog: TableCatalog, targets: Mapping[str, Table]) -> TableCatalog:
    """Returns the catalog with these dynamic tables as they are to be. The old values were never initialized."""
    entries = dict(catalog.entries)
    for key, table in targets.items():
        entries[key] = ArrayTensor(np.zeros(table.sharding.shape, catalog.tensor(key).dtype))
    return replace(catalog, entries=entries, tables={**catalog.tables, **targets})


def with_dumps(result: Result, catalog: TableCatalog, dumps: Sequence[MovedDump]) -> Result:
    """Returns the result with the keys and bytes of each dump, in place of its placeholder's."""
    names = {dump_of(table): table.full_name for table in catalog.tables.values()}
    changes = {change.table: change for change in result.tables}
    added_bytes = 0
    for moved in dumps:
        dump = moved.stored.dump
        change = moved.change(names.get(dump, dump.full_name))
        changes[change.table if dump in names else dump.meta_file] = change
        added_bytes += change.bytes
    return replace(result, bytes=result.bytes + added_bytes, tables=list(changes.values())) if dumps else result
