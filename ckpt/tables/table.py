"""Tables, and the catalog that knows which of its keys belong to them."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from ckpt.core.catalog import Catalog
from ckpt.core.errors import UsageError, suggestion
from ckpt.core.topology import Topology
from ckpt.tables.plan import Plan
from ckpt.tables.sharding import TableSharding


class Form(enum.Enum):
    """How optimizer state lines up with a table of [rows, dim] in K column blocks."""

    ELEMENT_WISE = "element-wise"  # [rows, dim]
    ROW_WISE = "row-wise"  # [K * rows], where [k * rows + r] belongs to row r of block k
    COLUMN = "one column"  # [rows, 1], from TorchRec's RowWiseAdagrad as a dense optimizer
    PER_SHARD = "per shard"  # [shards], a fused kernel's step counter
    SCALAR = "scalar"  # a dense optimizer's step counter
    UNKNOWN = "unknown"


COUNTERS = (Form.SCALAR, Form.PER_SHARD)


@dataclass(frozen=True)
class State:
    """One optimizer tensor. Its key is `<owner>.<table>.<name>` in a fused optimizer, else `<owner>.<name>`."""

    key: str
    owner: str
    name: str
    fused: bool
    form: Form


class TableRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the manifest keeps about a table, beside its entry in the plan."""

    module: str
    name: str
    input_hash_size: int | None = None  # of a managed-collision table
    decay_exponent: float = 1.0  # of its eviction policy
    bits: int | None = None  # of a quantized table, whose shape alone does not tell int4 from int8


QSCALE, QBIAS = "_qscale", "_qbias"  # what a quantized table's key gets for its two other tensors
IDS, MAPPING, SEGMENTS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping", "_output_segments_tensor"
IDENTITIES, BUCKETS = "_hash_zch_identities", "_hash_zch_bucket"


@dataclass(frozen=True)
class IdMap:
    """The buffers of a table's managed-collision module."""

    keys: dict[str, str]  # by the buffer's name

    @property
    def is_sorted(self) -> bool:
        """MCHManagedCollisionModule."""
        return IDS in self.keys and MAPPING in self.keys

    @property
    def is_hashed(self) -> bool:
        """HashZchManagedCollisionModule."""
        return IDENTITIES in self.keys

    @property
    def per_slot(self) -> dict[str, str]:
        """Those that TorchRec cuts as it cuts the table."""
        whole = (SEGMENTS, BUCKETS, "_current_iter_tensor", "_scalar_logger._scalar_logger_steps")
        return {name: key for name, key in self.keys.items() if name not in whole}


@dataclass(frozen=True)
class Table:
    key: str  # of the weight
    record: TableRecord
    sharding: TableSharding
    topology: Topology
    inferred: bool = False
    states: tuple[State, ...] = ()
    id_map: IdMap | None = None
    obstacle: str = ""  # why it cannot be moved

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def full_name(self) -> str:
        return f"{self.record.module}.{self.name}" if self.record.module else self.name

    @property
    def rows(self) -> int:
        return self.sharding.shape[0]

    @property
    def dim(self) -> int:
        return self.sharding.shape[1]

    @property
    def refusal(self) -> str:
        """Why the table's kind would refuse to slice it, or empty."""
        return self.obstacle

    @property
    def has_known_blocks(self) -> bool:
        return True

    def describe(self) -> str:
        return self.sharding.describe(self.topology)


@dataclass
class TableCatalog(Catalog):
    topology: Topology = field(default_factory=lambda: Topology(1))
    tables: dict[str, Table] = field(default_factory=dict)  # by the weight's key
    sharded_dense: dict[str, int] = field(default_factory=dict)  # other sharded tensors (FSDP) -> the dimension cut
    # The optimizer's key -> a parameter's name -> what its state dict leaves out, such as the learning rate.
    settings: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)

    def copy(self) -> TableCatalog:
        return replace(
            self,
            entries=dict(self.entries),
            paths=dict(self.paths),
            notes=list(self.notes),
            tables=dict(self.tables),
            sharded_dense=dict(self.sharded_dense),
        )

    def plan(self, tables: Iterable[Table] | None = None) -> Plan:
        chosen = self.tables.values() if tables is None else tables
        return Plan.of(self.topology.world_size, ((t.record.module, t.name, t.sharding, t.topology) for t in chosen))

    def scales_of(self, table: Table) -> list[str]:
        """The keys of a quantized table's scales and biases."""
        return [key for key in (table.key + QSCALE, table.key + QBIAS) if key in self.entries]

    def row_keys(self, table: Table) -> list[str]:
        """The weight, and all that must stay in the order of its rows."""
        return [table.key, *self.scales_of(table), *(state.key for state in table.states if state.form not in COUNTERS)]

    def keys_of(self, table: Table) -> list[str]:
        id_map = table.id_map.keys.values() if table.id_map else ()
        return [table.key, *self.scales_of(table), *(state.key for state in table.states), *id_map]

    def table_keys(self) -> set[str]:
        return {key for table in self.tables.values() for key in self.keys_of(table)}

    def bytes_of(self, table: Table) -> int:
        return sum(self.tensor(key).nbytes for key in self.keys_of(table))

    def match(self, pattern: str) -> list[Table]:
        """Tables by name, by name with module path, by key, or by glob. A name is tried as plain text first."""
        names = [(t, (t.name, t.full_name, t.key, t.key.removesuffix(".weight"))) for t in self.tables.values()]
        found = [t for t, own in names if pattern in own or t.full_name.endswith(f".{pattern}")]
        found = found or [t for t, own in names if any(fnmatchcase(name, pattern) for name in own[:2])]
        if not found:
            known = (name for _, own in names for name in own[: 1 + ("." in pattern)])
            raise UsageError(f"No table matches {pattern!r}.{suggestion(pattern, known) or ' There are no tables.'}")
        return found
