"""What a checkpoint holds, from its metadata and the ids of managed-collision tables."""

from dataclasses import dataclass

import numpy as np

from ckpt.core.context import Context
from ckpt.core.notes import Note
from ckpt.core.topology import Topology
from ckpt.engine.resources import Resources
from ckpt.formats.checkpoint import Checkpoint
from ckpt.operations.id_maps import Fullness, fullness
from ckpt.tables.table import Table, TableCatalog


@dataclass(frozen=True)
class StateSummary:
    key: str
    name: str
    form: str


@dataclass(frozen=True)
class TableSummary:
    table: str
    key: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int  # with its optimizer state
    sharding_type: str
    inferred: bool
    column_blocks: tuple[int, ...]
    shards: int
    empty_shards: int
    description: str
    optimizer_state: list[StateSummary]
    id_shards: list[Fullness] | None  # of a managed-collision table
    input_hash_size: int | None
    bits: int | None  # of a quantized table


@dataclass(frozen=True)
class KeySummary:
    shape: tuple[int, ...] | None  # None for a plain value
    dtype: str | None


@dataclass(frozen=True)
class Inspection:
    path: str
    format: str
    save_id: str | None
    layout: str | None
    topology: Topology
    bytes: int
    bytes_per_rank: list[int]  # as stored: in 2D, each shard counts for the one replica that wrote it
    tables: list[TableSummary]
    other_keys: dict[str, KeySummary]
    side_files: list[str]
    notes: list[Note]


def inspect(checkpoint: Checkpoint) -> Inspection:
    catalog, manifest = checkpoint.catalog, checkpoint.manifest
    tensors = catalog.tensors()
    owned = catalog.table_keys()
    per_rank = [0] * catalog.topology.world_size
    for tensor in tensors.values():
        for box, rank in tensor.shards:
            per_rank[min(rank, len(per_rank) - 1)] += box.numel * tensor.dtype.itemsize
    damage = [(name, checkpoint.files.problem(name)) for name in checkpoint.source.data_files]
    with Resources().between(checkpoint.location).context() as context:
        tables = [_summary(table, catalog, context) for table in catalog.tables.values()]
    return Inspection(
        path=str(checkpoint.location),
        format=checkpoint.source.format,
        save_id=manifest.save_id if manifest else None,
        layout=manifest.layout if manifest else None,
        topology=catalog.topology,
        bytes=sum(tensor.nbytes for tensor in tensors.values()),
        bytes_per_rank=per_rank,
        tables=tables,
        other_keys={
            key: KeySummary(tensors[key].shape, tensors[key].dtype.name) if key in tensors else KeySummary(None, None)
            for key in catalog.entries
            if key not in owned
        },
        side_files=list(checkpoint.files.side_files),
        notes=[
            *checkpoint.history,
            *catalog.notes,
            *(Note("unmovable", t.full_name, t.obstacle) for t in catalog.tables.values() if t.obstacle),
            *(Note("damaged", name, problem) for name, problem in damage if problem),
        ],
    )


def _summary(table: Table, catalog: TableCatalog, context: Context) -> TableSummary:
    weight, sharding = catalog.tensor(table.key), table.sharding
    heights = np.array(sharding.heights(table.topology))
    return TableSummary(
        table=table.full_name,
        key=table.key,
        shape=sharding.shape,
        dtype=weight.dtype.name,
        bytes=catalog.bytes_of(table),
        sharding_type=sharding.sharding_type,
        inferred=table.inferred,
        column_blocks=sharding.widths,
        shards=len(heights) * len(sharding.widths),
        empty_shards=int((heights == 0).sum()) * len(sharding.widths),
        description=table.describe(),
        optimizer_state=[StateSummary(state.key, state.name, state.form.value) for state in table.states],
        id_shards=fullness(catalog, table, context),
        input_hash_size=table.record.input_hash_size,
        bits=table.record.bits,
    )
