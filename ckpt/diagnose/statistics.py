"""`stats`: what a checkpoint's values look like. It reads each of them once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.arrays import is_float
from ckpt.core.boxes import ceil_div
from ckpt.core.errors import CheckpointError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.records import copied_key
from ckpt.diagnose.compare_unit import ByRow
from ckpt.diagnose.id_maps import ids_in_rows
from ckpt.diagnose.including import only_included
from ckpt.diagnose.row_counts import (
    DumpScan,
    NonFiniteValues,
    RowNorms,
    RowScan,
    TensorScan,
    UntrainedRows,
    count_units,
)
from ckpt.dynamic.reader import StoredDump
from ckpt.engine.pool import Progress, run_units
from ckpt.engine.receipts import settle
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.tables.classify import is_running_statistic, is_weight_name, keys_that_keep_their_dtype
from ckpt.tables.dumps import OPTIMIZER_VALUES, VALUES
from ckpt.tables.kinds.dynamic import is_placeholder
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.parameters import StateOwners
from ckpt.tables.table import Form, State, Table, TableCatalog
from ckpt.transforms.rows.dequantize import dequantize

_MOST_BINS = 8
_PER_ROW = (Form.ROW_WISE, Form.COLUMN, Form.ELEMENT_WISE)  # the smallest first


@dataclass(frozen=True)
class Bin:
    """So many rows have a norm from `low` up to `high`."""

    low: float
    high: float
    rows: int


@dataclass(frozen=True)
class TableStatistics:
    """The rows of one table.

    Attributes:
        non_finite_ids: the first few rows with NaN or infinity, as raw ids if the table has those.
        untrained_rows: those whose optimizer state is all zero. None if it has no state for each row.
        min_norm, mean_norm, max_norm, histogram: of the rows that are finite and not zero.
    """

    table: str
    key: str | None
    rows: int
    non_finite_rows: int
    non_finite_ids: list[int]
    zero_rows: int
    untrained_rows: int | None
    min_norm: float | None
    mean_norm: float | None
    max_norm: float | None
    histogram: list[Bin]


@dataclass(frozen=True)
class NonFiniteTensor:
    """A tensor that is no table's weight, with the number of its values that are NaN and infinite."""

    key: str
    nan: int
    infinite: int
    is_weight: bool


@dataclass(frozen=True)
class Statistics:
    """What `stats` has found.

    Attributes:
        ok: whether all weights are finite. Masks and optimizer state do not count.
        non_finite: the tensors with NaN or infinity, other than tables' weights.
    """

    path: str
    ok: bool
    tables: list[TableStatistics]
    non_finite: list[NonFiniteTensor]
    notes: list[Note]


def stats(
    path: PathLike,
    *,
    include: Iterable[str] = (),
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> Statistics:
    """Counts each table's rows that are zero, untrained or not finite, and finds NaN and infinity elsewhere.

    Args:
        include: the only keys to read: each a key, its leading segments, a glob or a table's name.
        memory: the budget for buffers, in bytes or as "512MiB".
        workers: the number of threads.
        progress: called with the bytes done and the bytes in all.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    whole = Checkpoint(locate(path, storage_options), allow, or_dumps=True).with_rank_copies()
    resources = Resources.of(memory, workers).between(whole.location)
    whole.files.check()
    (checkpoint,) = only_included([whole], include)
    catalog = checkpoint.catalog
    notes = list(whole.source.notes)
    tables = []
    of_weights = set()
    for table in catalog.tables.values():
        weight = _floats_of(catalog, table)
        if weight is None:
            message = "its rows are not counted, since the checkpoint does not say how they were quantized"
            notes.append(Note("unchecked", table.key, message))
            continue
        of_weights.update([table.key, *table.scales])
        if not is_placeholder(table):
            tables.append(_scans_of_table(catalog, table, weight))
    tables += [_scans_of_dump(checkpoint.open_dump(dump)) for dump in checkpoint.dumps]
    others: dict[str, RowScan] = {table.state_key: table.state for table in tables if table.state}
    others.update(
        _value_scans(catalog, [key for key in catalog.entries if key not in of_weights and key not in others])
    )
    _run([*(table.weight for table in tables), *others.values()], checkpoint, resources, progress)

    summaries = [_summary(table, whole.catalog, resources) for table in tables]
    non_finite = _non_finite_tensors(whole, others)
    is_ok = not any(table.non_finite_rows for table in summaries) and not any(one.is_weight for one in non_finite)
    return Statistics(str(whole.location), is_ok, summaries, non_finite, notes)


def require_finite_dense_weights(checkpoint: Checkpoint, catalog: TableCatalog, resources: Resources) -> None:
    """Reads those of a checkpoint's dense tensors that are in `catalog`, and refuses weights that are not finite."""
    left_out = {*catalog.table_keys(), *keys_that_keep_their_dtype(catalog)}
    scans = _value_scans(catalog, [key for key in catalog.entries if key not in left_out])
    _run(list(scans.values()), checkpoint, resources, progress=None)
    keys = [tensor.key for tensor in _non_finite_tensors(checkpoint, scans) if tensor.is_weight]
    if keys:
        raise CheckpointError(
            f"{checkpoint.location} holds NaN or infinity in {some(keys)}, so its export could not be served. "
            "Use an earlier checkpoint, or exclude what the served model does not need."
        )


@dataclass(frozen=True)
class _TableScans:
    """A table's weight, and the optimizer state that shows which of its rows were trained."""

    name: str
    key: str | None
    rows: int
    weight: RowScan
    state_key: str = ""
    state: RowScan | None = None


def _floats_of(catalog: TableCatalog, table: Table) -> LazyTensor | None:
    """Returns a table's vectors, or None if it was quantized by another library, which does not record how."""
    stored = catalog.tensor(table.key)
    if is_float(stored.dtype):
        return stored
    return dequantize(catalog, table, None) if table.record.bits else None


def _scans_of_table(catalog: TableCatalog, table: Table, vectors: LazyTensor) -> _TableScans:
    weight = TensorScan(vectors, RowNorms)
    states = [state for state in table.states if state.form in _PER_ROW and is_float(catalog.tensor(state.key).dtype)]
    if not states:
        return _TableScans(table.full_name, table.key, table.rows, weight)
    state = min(states, key=_fitness)
    tensor: LazyTensor = catalog.tensor(state.key)
    if state.form is Form.ROW_WISE:
        tensor = ByRow(tensor, table.rows)
    return _TableScans(table.full_name, table.key, table.rows, weight, state.key, TensorScan(tensor, UntrainedRows))


def _fitness(state: State) -> tuple[int, bool]:
    """A second moment decays far more slowly than a first one, which may have reached zero again."""
    return _PER_ROW.index(state.form), state.name not in ("exp_avg_sq", "momentum2")


def _scans_of_dump(stored: StoredDump) -> _TableScans:
    records = stored.table
    name = stored.dump.full_name
    weight = DumpScan(records, VALUES, RowNorms)
    if OPTIMIZER_VALUES not in records.columns or not records.columns[OPTIMIZER_VALUES].width:
        return _TableScans(name, None, records.count, weight)
    state = DumpScan(records, OPTIMIZER_VALUES, UntrainedRows)
    return _TableScans(name, None, records.count, weight, f"{name}.{OPTIMIZER_VALUES}", state)


def _value_scans(catalog: TableCatalog, keys: Iterable[str]) -> dict[str, RowScan]:
    tensors = catalog.tensors()
    floats = [key for key in keys if key in tensors and is_float(tensors[key].dtype)]
    return {key: TensorScan(tensors[key], NonFiniteValues) for key in floats}


def _run(scans: Sequence[RowScan], checkpoint: Checkpoint, resources: Resources, progress: Progress | None) -> None:
    units = count_units(scans)
    receipts = run_units(dict(enumerate(units)), resources, progress)
    with resources.context() as context:
        settle(list(receipts.values()), checkpoint.source.stored_tensors(), context)
    checkpoint.files.check_unchanged(side_files=bool(checkpoint.dumps))
    for unit in units:
        unit.add_up()


def _summary(table: _TableScans, catalog: TableCatalog, resources: Resources) -> TableStatistics:
    norms = table.weight.counts
    assert isinstance(norms, RowNorms)
    ids = norms.first_non_finite
    if ids and table.key and id_map_of(catalog.tables[table.key]):
        with resources.context() as context:
            ids = ids_in_rows(catalog, catalog.tables[table.key], ids, context)
    state = table.state.counts if table.state else None
    measured = int(norms.bins.sum())
    return TableStatistics(
        table=table.name,
        key=table.key,
        rows=table.rows,
        non_finite_rows=norms.non_finite,
        non_finite_ids=ids,
        zero_rows=norms.zero,
        untrained_rows=state.untrained if isinstance(state, UntrainedRows) else None,
        min_norm=norms.smallest if measured else None,
        mean_norm=norms.total / measured if measured else None,
        max_norm=norms.largest if measured else None,
        histogram=_histogram(norms) if measured else [],
    )


def _histogram(norms: RowNorms) -> list[Bin]:
    """Joins the fine bins into a few, of which each spans about the same factor."""
    used = np.flatnonzero(norms.bins).tolist()
    width = ceil_div(used[-1] + 1 - used[0], _MOST_BINS)
    histogram = []
    for start in range(used[0], used[-1] + 1, width):
        stop = min(start + width, used[-1] + 1)
        low = max(norms.edge(start), norms.smallest)
        high = min(norms.edge(stop), norms.largest)
        histogram.append(Bin(low, high, int(norms.bins[start:stop].sum())))
    return histogram


def _non_finite_tensors(checkpoint: Checkpoint, scans: dict[str, RowScan]) -> list[NonFiniteTensor]:
    found = {}
    for key, scan in scans.items():
        assert isinstance(scan.counts, NonFiniteValues)
        if scan.counts.nan or scan.counts.infinite:
            found[key] = scan.counts
    weights = _weights_among(checkpoint, found) if found else set()
    return [NonFiniteTensor(key, counts.nan, counts.infinite, key in weights) for key, counts in found.items()]


def _weights_among(checkpoint: Checkpoint, found: dict[str, NonFiniteValues]) -> set[str]:
    """A save of ours has seen the model. Of other checkpoints, the keys must tell a weight from a mask or a loss."""
    catalog = checkpoint.catalog
    manifest = checkpoint.manifest
    if manifest and not manifest.job and manifest.non_finite is not None:
        noted = {key for key in found if (copied_key(key) or key) in catalog.non_finite}
        return noted.union(filter(is_running_statistic, found))  # earlier releases have not checked those
    states = StateOwners(catalog).parameters
    not_weights = {*states, *keys_that_keep_their_dtype(catalog)}
    weights = {*catalog.non_finite, *(key for parameters in states.values() for key in parameters)}
    for key in found.keys() & catalog.entries.keys() - not_weights:
        has_nan_in_array = found[key].nan and catalog.tensor(key).nbytes > catalog.tensor(key).dtype.itemsize
        if is_weight_name(key) or is_running_statistic(key) or has_nan_in_array:  # no mask has NaN
            weights.add(key)
    return weights.union(*(table.scales for table in catalog.tables.values()))
