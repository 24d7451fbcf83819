"""What a plan puts on each device, and the cuts that make it fit `--device-memory`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
from msgspec import structs

from ckpt.core.arrays import Array
from ckpt.core.errors import CheckpointError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.records import copied_key
from ckpt.core.text import GiB, format_size
from ckpt.core.topology import Topology
from ckpt.tables import sharding as types
from ckpt.tables.table import Form, Table, TableCatalog

Tables = dict[str, Table]

_DEFAULT_CACHE_SHARE = 0.2  # TorchRec's cache load factor
_LOPSIDED_BYTES = 16 * GiB


class DeviceMemory:
    """Counts weights and optimizer state, and nothing that exists only while the job runs.

    Args:
        catalog: the source, whose tables may be sharded otherwise than those that are asked about.
        dump_bytes: the size of all dynamic tables, which spread evenly over a sharding group.
    """

    def __init__(self, catalog: TableCatalog, target: Topology, dump_bytes: int = 0) -> None:
        self._catalog = catalog
        self._target = target
        self._places: dict[Topology, Array] = {}
        of_tables = catalog.table_keys()
        self._beside_tables = dump_bytes / target.group_size
        for key, tensor in catalog.tensors().items():
            if key not in of_tables and copied_key(key) is None:
                self._beside_tables += tensor.nbytes / (target.world_size if key in catalog.sharded_dense else 1)

    def of_table(self, table: Table) -> Array:
        """Returns the bytes of a table on each rank of the world."""
        topology = table.topology
        if topology not in self._places:
            self._places[topology] = np.array([topology.group_rank(rank) for rank in range(topology.world_size)])
        shares = table.sharding.share_by_rank(topology)
        return np.asarray(shares[self._places[topology]] * self._table_bytes(table))

    def _table_bytes(self, table: Table) -> float:
        old = self._catalog.tables[table.key]
        size = float(self._catalog.bytes_of(old))
        for state in old.states:
            if state.form is Form.ROW_WISE:  # it has a value for each row and column block
                size += self._catalog.tensor(state.key).nbytes * (len(table.sharding.widths) / old.blocks.count - 1)
        kernel = table.sharding.kernel
        if kernel.endswith("_uvm"):
            return 0
        if kernel.endswith("_uvm_caching"):
            cache = table.sharding.kernel_options.get("cache_params") or {}
            return size * float(cache.get("load_factor") or _DEFAULT_CACHE_SHARE)
        return size

    def per_rank(self, tables: Mapping[str, Table]) -> Array:
        loads = np.full(self._target.world_size, self._beside_tables)
        for table in tables.values():
            loads += self.of_table(table)
        return np.asarray(np.ceil(loads.round(3)), np.int64)

    def fit(
        self, tables: Tables, limit: int, fixed: Collection[str], place: Callable[[Tables], Tables]
    ) -> tuple[Tables, list[Note]]:
        """Returns the placed tables, of which as few as needed are cut by rows.

        Args:
            tables: their types and blocks, with ranks only where the user has chosen them.
            limit: the bytes that a rank holds.
            fixed: the keys of the tables whose sharding the user has chosen.
            place: gives the tables their ranks.
        """
        cut = dict(tables)
        while True:
            placed = place(cut)
            loads = self.per_rank(placed)
            if loads.max() <= limit:
                return placed, self._cut_notes(tables, placed, limit)
            finer = {key: self._finer(table) for key, table in cut.items() if key not in fixed}
            candidates = {key: table for key, table in finer.items() if table}
            chosen = self._to_cut(placed, candidates, loads, limit)
            if not chosen:
                raise self._does_not_fit(placed, loads, limit, fixed)
            cut.update({key: candidates[key] for key in chosen})

    def _finer(self, table: Table) -> Table | None:
        """Returns the next sharding to try: a grid if that keeps the column blocks, and then row-wise."""
        sharding = table.sharding
        topology = table.topology
        old = self._catalog.tables[table.key]
        if sharding.sharding_type == types.ROW_WISE or topology.group_size == 1 or old.refusal:
            return None
        blocks = len(sharding.widths)
        fits_a_grid = 1 < blocks <= topology.group_size // topology.ranks_per_node and len(set(sharding.widths)) == 1
        if fits_a_grid and topology.ranks_per_node > 1 and sharding.sharding_type != types.GRID_SHARD:
            return replace(table, sharding=structs.replace(sharding, sharding_type=types.GRID_SHARD, ranks=()))
        if not old.has_known_blocks:
            return None  # its row-wise state cannot be merged
        rows = structs.replace(sharding, sharding_type=types.ROW_WISE, column_blocks=(), row_blocks=(), ranks=())
        return replace(table, sharding=rows)

    def _to_cut(self, placed: Tables, candidates: Tables, loads: Array, limit: int) -> set[str]:
        """Chooses the tables that are too large for any rank, or else one on each rank that is too full."""
        sizes = {key: self.of_table(placed[key]) for key in candidates}
        too_large = {key for key, own in sizes.items() if own.max() + self._beside_tables > limit}
        if too_large or not candidates:
            return too_large
        overfull = loads > limit
        keys = list(candidates)
        gains = np.array([(sizes[key] - self._shard_bytes(candidates[key]))[overfull] for key in keys])
        # A cut that changes optimizer state is the last resort.
        is_exact = np.array([self._keeps_state(placed[key], candidates[key]) for key in keys])
        exact_gains = gains * is_exact[:, None]
        best = exact_gains if (exact_gains > 0).any() else gains
        return {keys[row] for rank, row in enumerate(best.argmax(axis=0)) if best[row, rank] > 0}

    def _shard_bytes(self, table: Table) -> float:
        """Returns the size of one shard of a row-wise table or of a grid, which may not have its ranks yet."""
        topology = table.topology
        is_grid = table.sharding.sharding_type == types.GRID_SHARD
        shards = len(table.sharding.widths) * topology.ranks_per_node if is_grid else topology.group_size
        return self._table_bytes(table) / shards

    def _keeps_state(self, before: Table, after: Table) -> bool:
        states = self._catalog.tables[before.key].states
        if before.sharding.sharding_type == types.DATA_PARALLEL:
            return not states
        has_same_blocks = before.sharding.widths == after.sharding.widths
        return has_same_blocks or all(state.form is not Form.ROW_WISE for state in states)

    def _cut_notes(self, before: Tables, after: Tables, limit: int) -> list[Note]:
        notes = []
        for key, table in after.items():
            old_type = before[key].sharding.sharding_type
            if table.sharding.sharding_type != old_type:
                message = f"{table.sharding.sharding_type} and not {old_type}, to fit into {format_size(limit)}"
                if len(table.sharding.widths) < len(before[key].sharding.widths):
                    message += "; it would keep equal column blocks if --node-size gave each a host"
                notes.append(Note("changed", table.full_name, message))
        return notes

    def _does_not_fit(self, placed: Tables, loads: Array, limit: int, fixed: Collection[str]) -> CheckpointError:
        rank = int(loads.argmax())
        sizes = {key: int(self.of_table(table)[rank]) for key, table in placed.items()}
        largest = sorted((key for key in sizes if sizes[key]), key=lambda key: -sizes[key])
        held = [f"{format_size(sizes[key])} of {placed[key].name!r}" for key in largest]
        fix = "Use more ranks, or a larger sharding group."
        uncut = [key for key in largest if placed[key].sharding.sharding_type != types.ROW_WISE]
        if any(key in fixed for key in uncut):
            fix += " Tables that --sharding or --plan name are not cut."
        if any(not self._catalog.tables[key].has_known_blocks for key in uncut):
            fix += " A table with unknown column blocks can be cut once --source-blocks states them."
        return CheckpointError(
            f"No plan fits {format_size(limit)} on each of {self._target}: rank {rank} would hold "
            f"{format_size(int(loads[rank]))}, with {some(held, 3) or 'no table'}, and "
            f"{format_size(int(self._beside_tables))} beside the tables. {fix}"
        )


def lopsided_notes(loads: Array) -> list[Note]:
    """Warns of a plan that loads one rank far more than the others, if nobody has said how much a rank holds."""
    rank = int(loads.argmax())
    if loads[rank] < max(_LOPSIDED_BYTES, 1.5 * loads.mean()):
        return []
    sizes = f"{format_size(int(loads[rank]))} on rank {rank}, and {format_size(int(loads.mean()))} on average"
    return [Note("unchecked", "", f"the plan puts {sizes}; --device-memory SIZE cuts tables until they fit")]
