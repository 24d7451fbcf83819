"""Virtual and SSD tables, which keep their vectors in a key-value store."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ckpt.core.tensors.catalog import Catalog
from ckpt.tables.sharding import UNMOVABLE_KERNELS
from ckpt.tables.table import Candidate, Table, TableKind


@dataclass(frozen=True)
class KeyValue(TableKind):
    """A table whose rows are found by hashing or searching for an id, so that it cannot be sliced."""

    name = "key-value"

    @classmethod
    def detect(cls, candidates: list[Candidate], catalog: Catalog, side_files: Collection[str]) -> dict[str, TableKind]:
        kinds: dict[str, TableKind] = {}
        for found in candidates:
            if found.declared == cls.name or found.table.sharding.kernel in UNMOVABLE_KERNELS:
                kinds[found.table.key] = cls(found.buffers)
        return kinds

    def refusal(self, table: Table) -> str:
        if table.sharding.kernel in UNMOVABLE_KERNELS:
            return f"it runs on the {table.sharding.kernel} kernel (an SSD, virtual or dynamic table)"
        return "it is a virtual table, whose rows are found through stored ids and buckets"
