"""How one table is cut, exactly as TorchRec cuts it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, Shape, boundaries, even_split
from ckpt.core.errors import UsageError, suggestion
from ckpt.core.text import counted, one_of
from ckpt.core.topology import Topology

DATA_PARALLEL = "data_parallel"
TABLE_WISE = "table_wise"
ROW_WISE = "row_wise"
COLUMN_WISE = "column_wise"
TABLE_ROW_WISE = "table_row_wise"
TABLE_COLUMN_WISE = "table_column_wise"
GRID_SHARD = "grid_shard"
SHARDING_TYPES = (DATA_PARALLEL, TABLE_WISE, ROW_WISE, COLUMN_WISE, TABLE_ROW_WISE, TABLE_COLUMN_WISE, GRID_SHARD)
CUTS_COLUMNS = (COLUMN_WISE, TABLE_COLUMN_WISE, GRID_SHARD)

DENSE = "dense"
FUSED = "fused"
CUSTOMIZED_KERNEL = "customized_kernel"
UNMOVABLE_KERNELS = (
    "key_value",
    "ssd_virtual_table",
    "dram_virtual_table",
    "dram_ssd_virtual_table",
    CUSTOMIZED_KERNEL,
)
QUANT_KERNELS = ("quant", "quant_uvm", "quant_uvm_caching")
UVM_CACHING = "fused_uvm_caching"
_KERNELS = (DENSE, FUSED, "fused_uvm", UVM_CACHING, *QUANT_KERNELS)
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
        """Returns the rank of each shard. A data-parallel table counts as one shard, since it is stored once."""
        return self.ranks or range(topology.group_size if self.sharding_type == ROW_WISE else 1)

    def heights(self, topology: Topology) -> Shape:
        """Returns the number of rows in each row shard."""
        if self.row_blocks:
            return self.row_blocks
        row_shards = len(self.shard_ranks(topology)) // len(self.widths)
        return even_split(self.shape[0], row_shards)

    def boxes(self, topology: Topology) -> Iterator[Box]:
        """Yields the box of each shard, in the order of `ranks`."""
        heights = self.heights(topology)
        for column, width in zip(boundaries(self.widths), self.widths):
            for row, height in zip(boundaries(heights), heights):
                yield Box((row, column), (height, width))

    def share_by_rank(self, topology: Topology) -> Array:
        """Returns the fraction of the table that each rank of the sharding group holds."""
        if self.sharding_type == DATA_PARALLEL:
            return np.ones(topology.group_size)
        areas = np.outer(self.widths, self.heights(topology)).ravel() / (self.shape[0] * self.shape[1])
        return np.bincount(self.ranks or np.arange(len(areas)), areas, topology.group_size)

    def describe(self, topology: Topology) -> str:
        if self.sharding_type == DATA_PARALLEL:
            return DATA_PARALLEL
        blocks = f" {format_blocks(self.widths)}" if len(self.widths) > 1 else ""
        return f"{self.sharding_type}{blocks} on {_format_ranks(self.shard_ranks(topology))}"


def _format_ranks(ranks: Shape | range) -> str:
    if len(ranks) == 1 or (isinstance(ranks, tuple) and len(set(ranks)) == 1):
        return f"rank {ranks[0]}"
    is_consecutive = isinstance(ranks, range) or ranks == tuple(range(ranks[0], ranks[-1] + 1))
    if len(ranks) > 2 and is_consecutive:
        return f"ranks {ranks[0]}-{ranks[-1]}"
    if len(ranks) > 8:
        return f"{len(ranks)} shards"
    return f"ranks {','.join(map(str, ranks))}"


def format_blocks(widths: Shape) -> str:
    """Returns the widths as `8+24`, or as `4x8` for more than two equal ones."""
    if len(widths) > 2 and len(set(widths)) == 1:
        return f"{len(widths)}x{widths[0]}"
    return "+".join(map(str, widths))


def sharding_type(name: str) -> str:
    return one_of(name, SHARDING_TYPES, "a sharding type")


def default_blocks(dim: int) -> Shape:
    """Returns TorchRec's choice: the narrowest blocks of at least 128 columns that divide the table and FBGEMM runs."""
    for width in range(_DEFAULT_BLOCK, dim, _COLUMN_MULTIPLE):
        if dim % width == 0:
            return (width,) * (dim // width)
    return (dim,)


def equal_blocks(table: str, dim: int, count: int) -> Shape:
    if count < 1 or dim % count:
        raise _bad_blocks(table, dim, f"{count} equal blocks")
    return (dim // count,) * count


def check_blocks(table: str, dim: int, widths: Shape) -> None:
    """Refuses column blocks that do not add up, or that FBGEMM could not run."""
    can_run = len(widths) == 1 or all(width > 0 and width % _COLUMN_MULTIPLE == 0 for width in widths)
    if sum(widths) != dim or not can_run:
        raise _bad_blocks(table, dim, f"blocks of {format_blocks(widths)}")


def _bad_blocks(table: str, dim: int, wanted: str) -> UsageError:
    counts = [1]
    counts += [count for count in range(2, dim // _COLUMN_MULTIPLE + 1) if dim % (count * _COLUMN_MULTIPLE) == 0]
    listed = ", ".join(map(str, counts))
    return UsageError(
        f"Table {table!r} has {dim} columns, which cannot be cut into {wanted}: the widths must add up to {dim}, and "
        f"FBGEMM needs each to be a multiple of {_COLUMN_MULTIPLE}. These block counts work: {listed}."
    )


def check_ranks(table: str, sharding: TableSharding, topology: Topology) -> None:
    """Refuses a placement that TorchRec could not run."""
    if sharding.kernel not in (*_KERNELS, *UNMOVABLE_KERNELS):
        raise UsageError(f"Table {table!r} has no kernel {sharding.kernel!r}.{suggestion(sharding.kernel, _KERNELS)}")
    problem = _placement_problem(sharding, topology)
    if problem:
        raise UsageError(f"Table {table!r} is to be {sharding.sharding_type}, so {problem}.")


def _placement_problem(sharding: TableSharding, topology: Topology) -> str:
    kind = sharding.sharding_type
    ranks = sharding.ranks
    heights = sharding.row_blocks
    node_size = topology.ranks_per_node
    blocks = len(sharding.widths)
    row_shards = {ROW_WISE: topology.group_size, TABLE_ROW_WISE: node_size, GRID_SHARD: node_size}.get(kind, 1)
    if blocks > 1 and kind not in CUTS_COLUMNS:
        return "it cannot have column blocks; remove them"
    if ranks and not 0 <= min(ranks) <= max(ranks) < topology.group_size:
        return f"its ranks must lie between 0 and {topology.group_size - 1}: they count within the sharding group"
    if ranks and kind != DATA_PARALLEL and len(ranks) != row_shards * blocks:
        return f"it needs {counted(row_shards * blocks, 'rank')}, not {len(ranks)}; remove `ranks` to have them chosen"
    if heights and (len(heights) != row_shards or sum(heights) != sharding.shape[0] or min(heights) < 0):
        return f"its row blocks must be {row_shards} sizes that add up to {sharding.shape[0]}"
    if kind == TABLE_COLUMN_WISE and len({rank // node_size for rank in ranks}) > 1:
        return f"its ranks must lie on one node of {node_size}"
    if kind == GRID_SHARD and (blocks * node_size > topology.group_size or len(set(sharding.widths)) > 1):
        return (
            f"its {blocks} column blocks must be equal and have a node of {node_size} ranks each; "
            "`ckpt plan` and `ckpt reshard` take --node-size"
        )
    if row_shards > 1 and not _is_in_aligned_runs(ranks, row_shards):
        return f"its row shards must lie on {row_shards} consecutive ranks, starting at a multiple of {row_shards}"
    return ""


def _is_in_aligned_runs(ranks: Shape, length: int) -> bool:
    """Returns whether the ranks are runs of `length` consecutive ones, each starting at a multiple of `length`."""
    for start in range(0, len(ranks), length):
        run = ranks[start : start + length]
        if run[0] % length or run != tuple(range(run[0], run[0] + len(run))):
            return False
    return True
