"""What `--set` and `--remap` read beside the checkpoint: how it is opened, prepared and checked."""

import copy
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.opened import Checkpoint
from ckpt.commit.permissions import privacy_of_data
from ckpt.commit.refusals import refuse_overlap, refuse_overlap_with
from ckpt.core.errors import DamagedError, MissingFileError, NotACheckpointError, UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.reading.stats import Stats
from ckpt.core.tensors.stored import StoredTensor
from ckpt.core.text import MiB, Overrides, pairs
from ckpt.engine.pool import Advance, CallUnit, run_units
from ckpt.engine.receipts import Receipt, settle, total_stats
from ckpt.engine.resources import Resources, own_cores
from ckpt.formats.codecs.unpickle import Allow
from ckpt.formats.source import Source
from ckpt.storage.location import Location, PathLike, StorageOptions, locate
from ckpt.storage.privacy import Privacy
from ckpt.table_files.reading.files import RowFiles, is_row_file
from ckpt.table_files.reading.npy import open_npy
from ckpt.tables.table import TableCatalog
from ckpt.transforms.rows.remap import RowMap, require_remappable
from ckpt.transforms.rows.set_rows import RowSource
from ckpt.transforms.rows.set_table import SavedRows
from ckpt.transforms.rows.shuffle import Shuffles, Task
from ckpt.transforms.rows.ties import with_tied_tables

TablePaths = Mapping[str, PathLike] | Iterable[str]

_MAX_THREADS = 4  # more would share the memory in smaller batches, and all write to one file
_MAX_BATCH_BYTES = 16 * MiB


class Inputs:
    """The further inputs of one job. Closing it removes their temporary file.

    Attributes:
        shuffles: The tensors that `prepare` makes readable.
        notes: What had to be assumed in opening the inputs.
        settings: Which input each table has, and its version, for `--resume`.
    """

    def __init__(self, allow: Allow = (), storage_options: StorageOptions = None) -> None:
        self.shuffles = Shuffles()
        self.notes: list[Note] = []
        self.settings: list[tuple[str, str, object]] = []
        self._allow = allow
        self._storage_options = storage_options
        self._files: list[RowFiles] = []
        self._checkpoints: dict[Location, Checkpoint] = {}

    def close(self) -> None:
        self.shuffles.close()

    def open_maps(self, catalog: TableCatalog, paths: TablePaths, context: Context) -> dict[str, RowMap]:
        """Returns the maps from `TABLE=FILE`, by the key of the weight."""
        maps = {}
        for key, location in self._locations(catalog, paths, "--remap", "FILE").items():
            table = catalog.tables[key]
            require_remappable(catalog, table)
            files = self._watch("remap", key, RowFiles(location))
            maps[key] = RowMap(str(location), open_npy(files.location), table, context)
        return maps

    def open_sources(self, catalog: TableCatalog, paths: TablePaths, id_columns: Overrides) -> dict[str, RowSource]:
        """Returns the sources from `TABLE=SOURCE`, by the key of the weight."""
        locations = self._locations(catalog, paths, "--set", "SOURCE")
        opened = {key: self._open_source(location) for key, location in locations.items()}
        files = {key: source for key, source in opened.items() if isinstance(source, RowFiles)}
        may_need_a_name = [key for key, source in files.items() if source.is_parquet or source.may_hide_ids]
        columns = _id_columns(catalog, id_columns, may_need_a_name)
        self.settings += [("id_column", key, column) for key, column in columns.items()]
        sources: dict[str, RowSource] = {}
        for key, source in opened.items():
            if isinstance(source, Checkpoint):
                sources[key] = self._saved_rows(catalog, key, source)
            else:
                names = [table.name for table in with_tied_tables(catalog, [catalog.tables[key]])]
                sources[key] = self._watch("set", key, source).rows(names, columns.get(key))
        return sources

    def _locations(self, catalog: TableCatalog, paths: TablePaths, option: str, value: str) -> dict[str, Location]:
        locations: dict[str, Location] = {}
        for pattern, path in table_paths(catalog, paths):
            if not pattern or not path:
                raise UsageError(f"Write {option} as TABLE={value}, as in {option} user=rows.npy.")
            location = locate(path, self._storage_options)
            for table in with_tied_tables(catalog, catalog.match(pattern)):
                if locations.setdefault(table.key, location) != location:
                    raise UsageError(f"{option} names table {table.full_name!r} twice. Give it one {value}.")
        return locations

    def _open_source(self, location: Location) -> RowFiles | Checkpoint:
        info = location.info()
        if info is None:
            raise MissingFileError(f"{location} is missing. Check the path.")
        if not info.is_folder and is_row_file(location):
            return RowFiles(location)
        if location not in self._checkpoints:
            try:
                self._checkpoints[location] = Checkpoint(location, self._allow)
            except NotACheckpointError as error:
                files = RowFiles(location)
                if info.is_folder and files.listing:
                    return files
                raise NotACheckpointError(f"--set takes a .npy file, Parquet or a checkpoint. {error}") from None
        return self._checkpoints[location]

    def _saved_rows(self, catalog: TableCatalog, key: str, checkpoint: Checkpoint) -> SavedRows:
        source = SavedRows(str(checkpoint.location), checkpoint.catalog)
        self.notes += checkpoint.one_copy_of(checkpoint.catalog.keys_of(source.same_table(catalog.tables[key])))
        self.settings.append(
            ("set", key, [files.digest() for files in (checkpoint.files, *checkpoint.files.ancestors)])
        )
        return source

    def _watch(self, edit: str, key: str, files: RowFiles) -> RowFiles:
        self._files.append(files)
        self.settings.append((edit, key, files.digest()))
        return files

    def keep_only(self, keys: Collection[str]) -> None:
        """Spares the work on tensors that a later edit has dropped."""
        self.shuffles.tensors = [tensor for tensor in self.shuffles.tensors if tensor.key in keys]

    def privacy(self) -> Privacy:
        """Returns whom any of the inputs are closed to."""
        privacy = Privacy()
        for files in self._files:
            for place in (files.location, *files.listing):
                privacy |= place.privacy()
        for checkpoint in self._checkpoints.values():
            privacy |= privacy_of_data(checkpoint.files)
        return privacy

    def refuse_overlap(self, destination: Location) -> None:
        for files in self._files:
            for place in (files.location, *files.listing):
                refuse_overlap(place, destination)
        for checkpoint in self._checkpoints.values():
            refuse_overlap_with(checkpoint.files, destination)

    def resources_for(self, resources: Resources) -> Resources:
        """Returns the resources of a job that also reads these inputs."""
        places = [*self._checkpoints, *(files.location for files in self._files)]
        return replace(resources, reads_remote=resources.reads_remote or any(place.is_remote for place in places))

    def check_unchanged(self) -> None:
        for files in self._files:
            files.check_unchanged()
        for checkpoint in self._checkpoints.values():
            checkpoint.files.check_unchanged(side_files=False)

    def joined_with(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the checkpoint as a job is to see it: the checks of its CRCs and files cover the inputs too."""
        if not self.settings:
            return checkpoint
        joined = copy.copy(checkpoint)
        joined.source = _JoinedSource(checkpoint.source, [other.source for other in self._checkpoints.values()])
        joined.files = _JoinedFiles(joined.source, checkpoint.files, self.check_unchanged)
        return joined

    def prepare(self, checkpoint: Checkpoint, resources: Resources) -> Stats:
        """Sorts the rows that come out of order, and returns what the transforms have counted on them."""
        threads = min(resources.threads, _MAX_THREADS, resources.threads if resources.reads_remote else own_cores())
        # Half of the memory is for the readers. Of the other half, each thread holds two batches.
        batch_bytes = min(_MAX_BATCH_BYTES, resources.memory // 2 // threads // 2)
        reading = replace(resources, memory=max(MiB, resources.memory // 2), workers=threads)
        receipts: list[Receipt] = []
        try:
            for tensor in self.shuffles.tensors:
                for tasks in tensor.stages(batch_bytes):
                    receipts += run_units(dict(enumerate(map(_task_unit, tasks))), reading).values()
            with reading.context() as context:
                settle(receipts, checkpoint.source.stored_tensors(), context)
        except (DamagedError, MissingFileError):
            checkpoint.files.check_unchanged(side_files=False)  # that would be the true cause
            raise
        return total_stats(receipts)


def table_paths(catalog: TableCatalog, paths: TablePaths) -> list[tuple[str, PathLike]]:
    """Returns the pattern and the path of each `TABLE=PATH`, or of each item of a mapping."""
    if isinstance(paths, Mapping):
        return list(paths.items())
    texts = [paths] if isinstance(paths, (str, os.PathLike)) else paths
    return [_split(catalog, str(text)) for text in texts]


def _split(catalog: TableCatalog, text: str) -> tuple[str, PathLike]:
    """Both a name and a path may have `=`, as Hive's folders do. The longest start that is a table's name counts."""
    ends = [index for index, character in enumerate(text) if character == "="] or [len(text)]
    end = next((end for end in reversed(ends) if catalog.exactly_named(text[:end])), ends[0])
    return text[:end], text[end + 1 :]


def _id_columns(catalog: TableCatalog, options: Overrides, keys: Collection[str]) -> dict[str, str]:
    """Returns the names from `[TABLE=]NAME`, for those of the tables with these keys that have one."""
    columns: dict[str, str] = {}
    for pattern, column in sorted(pairs(options), key=lambda pair: pair[0] != "*"):  # a table's own comes last
        named = [table.key for table in with_tied_tables(catalog, catalog.match(pattern)) if table.key in keys]
        if not named:
            raise UsageError(f"The id column {column!r} is for no table that is set from Parquet. Leave it out.")
        columns.update(dict.fromkeys(named, column))
    return columns


def _task_unit(task: Task) -> CallUnit:
    """Returns a task of a shuffle as the pool runs it. Its memory has been set aside."""

    def run_task(context: Context, advance: Advance) -> None:
        task(context, lambda: advance(0))

    return CallUnit(run_task, _MAX_BATCH_BYTES)


class _JoinedSource(Source):
    """A source whose catalog has taken tensors from others."""

    def __init__(self, source: Source, others: Sequence[Source]) -> None:
        vars(self).update(vars(source), _others=others)

    _others: Sequence[Source]

    def stored_tensors(self) -> Iterator[StoredTensor]:
        yield from super().stored_tensors()
        for other in self._others:
            yield from other.stored_tensors()


class _JoinedFiles(StoredFiles):
    """A checkpoint's files, which count as changed if a further input has."""

    def __init__(self, source: Source, own: StoredFiles, check_others: Callable[[], None]) -> None:
        super().__init__(source)
        self._own_files = own
        self._check_others = check_others

    def check_unchanged(self, side_files: bool = True) -> None:
        self._own_files.check_unchanged(side_files)
        self._check_others()
