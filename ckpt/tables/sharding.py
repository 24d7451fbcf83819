"""How one table is cut, exactly as TorchRec cuts it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, Shape, boundaries, even_split
from ckpt.core.errors import UsageError, suggestion
from ckpt.core.text import one_of
from ckpt.core.topology import Topology

DATA_PARALLEL, TABLE_WISE, ROW_WISE, COLUMN_WISE = "data_parallel", "table_wise", "row_wise", "column_wise"
TABLE_ROW_WISE, TABLE_COLUMN_WISE, GRID_SHARD = "table_row_wise", "table_column_wise", "grid_shard"
SHARDING_TYPES = (DATA_PARALLEL, TABLE_WISE, ROW_WISE, COLUMN_WISE, TABLE_ROW_WISE, TABLE_COLUMN_WISE, GRID_SHARD)
CUTS_COLUMNS = (COLUMN_WISE, TABLE_COLUMN_WISE, GRID_SHARD)
DENSE, FUSED = "dense", "fused"
UNMOVABLE_KERNELS = ("key_value", "ssd_virtual_table", "dram_virtual_table", "customized_kernel")

QUANT_KERNELS = ("quant", "quant_uvm", "quant_uvm_caching")
_KERNELS = (DENSE, FUSED, "fused_uvm", "fused_uvm_caching", *QUANT_KERNELS)
_COLUMN_MULTIPLE = 4  # FBGEMM's kernels move four columns at a time
_DEFAULT_BLOCK = 128  # TorchRec's MIN_CW_DIM


class TableSharding(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One table in a plan. A plan file may leave out all but the type.

    `ranks` are local to the sharding group, one for each shard: by column block, then by row block. A row-wise table
    leaves them out when they are simply all the ranks, and `row_blocks` is given only for an unusual split.
    """

    sharding_type: str
    shape: Shape = ()
    column_blocks: Shape = ()
    row_blocks: Shape = ()
    ranks: Shape = ()
    compute_kernel: str = ""
    kernel_options: dict[str, Any] = {}

    @property
    def widths(self) -> Shape:
        return self.column_blocks or self.shape[1:]

    @property
    def kernel(self) -> str:
        return self.compute_kernel or (DENSE if self.sharding_type == DATA_PARALLEL else FUSED)

    def shard_ranks(self, topology: Topology) -> Shape | range:
        """A data-parallel table counts as one shard, since it is stored once."""
        return self.ranks or range(topology.group_size if self.sharding_type == ROW_WISE else 1)

    def heights(self, topology: Topology) -> Shape:
        return self.row_blocks or even_split(self.shape[0], len(self.shard_ranks(topology)) // len(self.widths))

    def boxes(self, topology: Topology) -> Iterator[Box]:
        heights = self.heights(topology)
        for column, width in zip(boundaries(self.widths), self.widths):
            for row, height in zip(boundaries(heights), heights):
                yield Box((row, column), (height, width))

    def share_by_rank(self, topology: Topology) -> Array:
        """The fraction of the table that each rank of the sharding group holds."""
        if self.sharding_type == DATA_PARALLEL:
            return np.ones(topology.group_size)
        areas = np.outer(self.widths, self.heights(topology)).ravel() / (self.shape[0] * self.shape[1])
        return np.bincount(self.ranks or np.arange(len(areas)), areas, topology.group_size)

    def describe(self, topology: Topology) -> str:
        if self.sharding_type == DATA_PARALLEL:
            return DATA_PARALLEL
        ranks = self.shard_ranks(topology)
        if len(ranks) > 2 and (isinstance(ranks, range) or ranks == tuple(range(ranks[0], ranks[-1] + 1))):
            where = f"ranks {ranks[0]}-{ranks[-1]}"
        else:
            where = f"{len(ranks)} shards" if len(ranks) > 8 else f"rank{'s' * (len(ranks) > 1)} "
            where += ",".join(map(str, ranks)) * (len(ranks) <= 8)
        blocks = f" {format_blocks(self.widths)}" if len(self.widths) > 1 else ""
        return f"{self.sharding_type}{blocks} on {where}"


def format_blocks(widths: Shape) -> str:
    return f"{len(widths)}x{widths[0]}" if len(widths) > 2 and len(set(widths)) == 1 else "+".join(map(str, widths))


def sharding_type(name: str) -> str:
    return one_of(name, SHARDING_TYPES, "a sharding type")


def default_blocks(dim: int) -> Shape:
    """TorchRec's choice: the narrowest block of at least 128 columns that divides the table and that FBGEMM runs."""
    width = next((w for w in range(_DEFAULT_BLOCK, dim, _COLUMN_MULTIPLE) if dim % w == 0), dim)
    return (width,) * (dim // width)


def equal_blocks(table: str, dim: int, count: int) -> Shape:
    if count < 1 or dim % count:
        raise _bad_blocks(table, dim, f"{count} equal blocks")
    return (dim // count,) * count


def check_blocks(table: str, dim: int, widths: Shape) -> None:
    if sum(widths) != dim or (len(widths) > 1 and any(w < 1 or w % _COLUMN_MULTIPLE for w in widths)):
        raise _bad_blocks(table, dim, f"blocks of {format_blocks(widths)}")


def _bad_blocks(table: str, dim: int, wanted: str) -> UsageError:
    counts = [1, *(n for n in range(2, dim // _COLUMN_MULTIPLE + 1) if dim % (n * _COLUMN_MULTIPLE) == 0)]
    return UsageError(
        f"Table {table!r} has {dim} columns, which cannot be cut into {wanted}: the widths must add up to {dim}, and "
        f"FBGEMM needs each to be a multiple of {_COLUMN_MULTIPLE}. These block counts work: {str(counts)[1:-1]}."
    )


def check_ranks(table: str, sharding: TableSharding, topology: Topology) -> None:
    """Refuses a placement that TorchRec could not run."""
    kind, ranks, node, blocks = sharding.sharding_type, sharding.ranks, topology.ranks_per_node, len(sharding.widths)
    rows = {ROW_WISE: topology.group_size, TABLE_ROW_WISE: node, GRID_SHARD: node}.get(kind, 1)
    if sharding.kernel not in (*_KERNELS, *UNMOVABLE_KERNELS):
        raise UsageError(f"Table {table!r} has no kernel {sharding.kernel!r}.{suggestion(sharding.kernel, _KERNELS)}")
    problem = None
    if blocks > 1 and kind not in CUTS_COLUMNS:
        problem = "it cannot have column blocks; remove them"
    elif ranks and not 0 <= min(ranks) <= max(ranks) < topology.group_size:
        problem = f"its ranks must lie between 0 and {topology.group_size - 1}: they count within the sharding group"
    elif ranks and kind != DATA_PARALLEL and len(ranks) != rows * blocks:
        problem = f"it needs {rows * blocks} ranks, not {len(ranks)}; remove `ranks` to have them chosen"
    elif (heights := sharding.row_blocks) and (
        len(heights) != rows or sum(heights) != sharding.shape[0] or min(heights) < 0
    ):
        problem = f"its row blocks must be {rows} sizes that add up to {sharding.shape[0]}"
    elif kind == TABLE_COLUMN_WISE and len({rank // node for rank in ranks}) > 1:
        problem = f"its ranks must lie on one node of {node}"
    elif kind == GRID_SHARD and (blocks * node > topology.group_size or len(set(sharding.widths)) > 1):
        problem = f"its {blocks} column blocks must be equal and have a node of {node} ranks each; see --node-size"
    elif rows > 1 and any(rank != ranks[i - i % rows] // rows * rows + i % rows for i, rank in enumerate(ranks)):
        problem = f"its row shards must lie on {rows} consecutive ranks, starting at a multiple of {rows}"
    if problem:
        raise UsageError(f"Table {table!r} is to be {kind}, so {problem}.")
