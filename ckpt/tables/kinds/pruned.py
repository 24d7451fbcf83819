"""Tables under in-training embedding pruning (ITEP)."""

from __future__ import annotations

from dataclasses import dataclass

from ckpt.tables.sharding import DATA_PARALLEL
from ckpt.tables.table import Method, Table, TableKind, refuse


@dataclass(frozen=True)
class Pruned(TableKind):
    """A table with fewer rows than ids, in which a lookup buffer gives each id an address.

    An address counts within the row shard that the id is routed to. So the table may go to other ranks and other
    column blocks, but its row shards must stay as they are.
    """

    name = "pruned"

    def refusal(self, table: Table) -> str:
        count = len(table.heights)
        limit = "it can only move whole" if count == 1 else f"it must keep its {count} row shards"
        return f"it is a pruned (ITEP) table, whose ids have addresses within a row shard, so {limit}"

    def move(self, table: Table, target: Table) -> Method:
        becomes_data_parallel = target.sharding.sharding_type == DATA_PARALLEL != table.sharding.sharding_type
        if target.heights != table.heights or becomes_data_parallel:
            refuse(table, self.refusal(table))
        refuse(table, super().refusal(table))
        return Method.BY_POSITION
