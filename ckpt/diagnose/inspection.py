"""What a checkpoint holds, from its metadata and the ids of managed-collision tables."""

from dataclasses import dataclass, field

import numpy as np

from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.status import Lineage
from ckpt.core.errors import IncompleteError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.topology import Topology
from ckpt.deltas.patched import Patched
from ckpt.diagnose.dumps import DynamicSummary, summarize_dumps
from ckpt.diagnose.id_maps import Fullness, fullness
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.tables.parameters import with_embeddings
from ckpt.tables.table import Table, TableCatalog


@dataclass(frozen=True)
class StateSummary:
    """One tensor of a table's optimizer state. `form` says how it lines up with the weights, as `row-wise` does."""

    key: str
    name: str
    form: str


@dataclass(frozen=True)
class TableSummary:
    """One table.

    Attributes:
        bytes: with its optimizer state.
        inferred: whether its sharding type is a guess.
        column_blocks_known: False if only their number is known.
        bits: of a quantized table, whose `shape` and `column_blocks` count values, not bytes.
        stored_share: the share of its bytes that a delta stores, or 1.
    """

    table: str
    key: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    sharding_type: str
    inferred: bool
    column_blocks: tuple[int, ...]
    column_blocks_known: bool
    shards: int
    empty_shards: int
    description: str
    optimizer_state: list[StateSummary]
    id_shards: list[Fullness] | None
    input_hash_size: int | None
    bits: int | None
    stored_share: float


@dataclass(frozen=True)
class KeySummary:
    """An entry that belongs to no table. A plain value has neither a shape nor a dtype."""

    shape: tuple[int, ...] | None
    dtype: str | None


@dataclass(frozen=True)
class Inspection:
    """What a checkpoint holds.

    Attributes:
        bytes_per_rank: as stored. In 2D, each shard counts for the one replica that wrote it.
    """

    path: str
    format: str
    save_id: str | None
    layout: str | None
    topology: Topology
    bytes: int
    bytes_per_rank: list[int]
    tables: list[TableSummary]
    other_keys: dict[str, KeySummary]
    side_files: list[str]
    notes: list[Note]
    parent: str | None
    dynamic_tables: list[DynamicSummary] = field(default_factory=list)


def inspect(path: PathLike, *, allow: Allow = (), storage_options: StorageOptions = None) -> Inspection:
    """Describes a checkpoint: its tables, their sharding and optimizer state, and the bytes on each rank.

    Args:
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    checkpoint = Checkpoint(locate(path, storage_options), allow, or_dumps=True)
    catalog = with_embeddings(checkpoint.catalog)
    manifest = checkpoint.manifest
    with Resources().between(checkpoint.location).context() as context:
        tables = [_summarize(table, catalog, context) for table in catalog.tables.values()]
    dynamic_tables, dump_notes = summarize_dumps(checkpoint)
    tensor_bytes = sum(tensor.nbytes for tensor in catalog.tensors().values())
    dump_files = catalog.dump_files()
    return Inspection(
        path=str(checkpoint.location),
        format=checkpoint.source.shown_format,
        save_id=manifest.save_id if manifest else None,
        layout=manifest.layout if manifest else None,
        topology=catalog.topology,
        bytes=tensor_bytes + sum(table.bytes for table in dynamic_tables),
        bytes_per_rank=_bytes_per_rank(catalog, dynamic_tables),
        tables=tables,
        other_keys=_other_keys(catalog),
        side_files=[name for name in checkpoint.files.side_files if name not in dump_files],
        notes=[*_notes(checkpoint), *dump_notes],
        parent=next((str(parent.location) for parent in checkpoint.source.parents), None),
        dynamic_tables=dynamic_tables,
    )


def _bytes_per_rank(catalog: TableCatalog, dynamic_tables: list[DynamicSummary]) -> list[int]:
    sizes = [0] * catalog.topology.world_size
    for tensor in catalog.tensors().values():
        for box, rank in tensor.shards:
            sizes[min(rank, len(sizes) - 1)] += box.numel * tensor.dtype.itemsize
    for table in dynamic_tables:
        for rank, size in enumerate(table.bytes_per_rank):
            sizes[min(rank, len(sizes) - 1)] += size
    return sizes


def _other_keys(catalog: TableCatalog) -> dict[str, KeySummary]:
    table_keys = catalog.table_keys()
    summaries = {}
    for key, entry in catalog.entries.items():
        if key in table_keys:
            continue
        if isinstance(entry, LazyTensor):
            summaries[key] = KeySummary(entry.shape, entry.dtype.name)
        else:
            summaries[key] = KeySummary(None, None)
    return summaries


def _notes(checkpoint: Checkpoint) -> list[Note]:
    notes = [*checkpoint.history, *checkpoint.notes, *checkpoint.non_finite_notes]
    for table in checkpoint.catalog.tables.values():
        if table.refusal and not table.moves_by_key:
            notes.append(Note("unmovable", table.full_name, table.refusal))
    elsewhere = set(checkpoint.files.elsewhere)
    for name in checkpoint.source.data_files:
        problem = checkpoint.files.problem(name)
        if problem and name not in elsewhere:
            notes.append(Note("damaged", name, problem))
    try:
        if elsewhere:
            raise checkpoint.files.part_error()
        Lineage().check(checkpoint.source)
    except IncompleteError as error:
        notes.append(Note("unchecked" if checkpoint.files.is_on_a_host else "damaged", "", str(error)))
    return notes


def _summarize(table: Table, catalog: TableCatalog, context: Context) -> TableSummary:
    weight = catalog.tensor(table.key)
    sharding = table.unpacked
    heights = np.array(sharding.heights(table.topology))
    is_torchs_own = table.key in (catalog.parameters.embeddings or ())
    return TableSummary(
        table=table.full_name,
        key=table.key,
        shape=sharding.shape,
        dtype=weight.dtype.name,
        bytes=catalog.bytes_of(table),
        sharding_type=sharding.sharding_type,
        inferred=table.inferred,
        column_blocks=sharding.widths,
        column_blocks_known=table.has_known_blocks,
        shards=len(heights) * len(sharding.widths),
        empty_shards=int((heights == 0).sum()) * len(sharding.widths),
        description="torch embedding" if is_torchs_own else table.describe(),
        optimizer_state=[StateSummary(state.key, state.name, state.form.value) for state in table.states],
        id_shards=fullness(catalog, table, context),
        input_hash_size=table.record.input_hash_size,
        bits=table.record.bits,
        stored_share=_stored_share([catalog.tensor(key) for key in catalog.keys_of(table)]),
    )


def _stored_share(tensors: list[LazyTensor]) -> float:
    stored = sum(tensor.layer.values.nbytes if isinstance(tensor, Patched) else tensor.nbytes for tensor in tensors)
    total = sum(tensor.nbytes for tensor in tensors)
    return stored / total if total else 1.0
