"""Tables behind a managed-collision module, which gives each id a row of its own."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ckpt.core.errors import some
from ckpt.core.tensors.catalog import Catalog
from ckpt.tables.table import Candidate, Method, Plain, Table, TableKind, refuse

# The buffers of MCHManagedCollisionModule.
IDS = "_mch_sorted_raw_ids"
MAPPING = "_mch_remapped_ids_mapping"
SEGMENTS = "_output_segments_tensor"
ITERATION = "_current_iter_tensor"
# The buffers of HashZchManagedCollisionModule.
IDENTITIES = "_hash_zch_identities"
BUCKETS = "_hash_zch_bucket"

_UNSHARDED = (SEGMENTS, BUCKETS, ITERATION, "_scalar_logger._scalar_logger_steps")


@dataclass(frozen=True)
class ManagedCollision(TableKind):
    """A table that moves by id.

    Attributes:
        lines_up: Whether the table has one column block, and its buffers have one slot for each row.
    """

    name = "managed-collision"

    lines_up: bool = True

    @classmethod
    def detect(cls, candidates: list[Candidate], catalog: Catalog, side_files: Collection[str]) -> dict[str, TableKind]:
        kinds: dict[str, TableKind] = {}
        for found in candidates:
            if found.declared != cls.name or not found.buffers:
                continue
            table = found.table
            kind = cls(found.buffers)
            has_slot_per_row = all(catalog.tensor(key).shape[:1] == (table.rows,) for key in kind.per_slot.values())
            kinds[table.key] = replace(kind, lines_up=has_slot_per_row and table.blocks.count == 1)
        return kinds

    @property
    def is_sorted(self) -> bool:
        """Whether the module is an MCHManagedCollisionModule."""
        return IDS in self.buffers and MAPPING in self.buffers

    @property
    def is_hashed(self) -> bool:
        """Whether the module is a HashZchManagedCollisionModule."""
        return IDENTITIES in self.buffers

    @property
    def per_slot(self) -> dict[str, str]:
        """The buffers that TorchRec cuts as it cuts the table."""
        return {name: key for name, key in self.buffers.items() if name not in _UNSHARDED}

    def with_buffers(self, buffers: Mapping[str, str]) -> TableKind:
        """Without its id map, the table is just rows. Its key then keeps them from being moved."""
        kind = replace(self, buffers=buffers)
        if len(buffers) == len(self.buffers) or kind.is_sorted or kind.is_hashed:
            return kind
        return Plain()

    def refusal(self, table: Table) -> str:
        if not self.lines_up:
            return "it is a managed-collision table whose id map does not line up with its rows"
        if not (self.is_sorted or self.is_hashed):
            return f"its managed-collision module is of an unknown kind, with the buffers {some(self.buffers)}"
        return super().refusal(table)

    def move(self, table: Table, target: Table) -> Method:
        refuse(table, self.refusal(table))
        return Method.BY_ID


def id_map_of(table: Table) -> ManagedCollision | None:
    """Returns the buffers of a table's managed-collision module, if it has some with a slot for each row."""
    if isinstance(table.kind, ManagedCollision) and table.kind.lines_up:
        return table.kind
    return None
