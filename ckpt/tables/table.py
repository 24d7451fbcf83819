"""Tables, the base of their kinds, and the catalog that knows which of its keys belong to them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import msgspec
from msgspec import structs

from ckpt.core.boxes import Shape
from ckpt.core.errors import CheckpointError, UsageError, some, suggestion
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.records import ContainerRecord, RankRecord, copied_key, rank_copy_key
from ckpt.core.topology import Topology
from ckpt.tables.dumps import Dump
from ckpt.tables.names import NameIndex, is_glob
from ckpt.tables.parameter_record import ParameterRecord
from ckpt.tables.plan import Plan
from ckpt.tables.roles import Form as Form
from ckpt.tables.roles import IdMap, OptimizerState, Role, Scale, Unclaimed, Weight
from ckpt.tables.sharding import DATA_PARALLEL, TABLE_WISE, TableSharding

COUNTERS = (Form.SCALAR, Form.PER_SHARD)

# What a quantized table's key gets at its end, for its two other tensors.
QSCALE = "_qscale"
QBIAS = "_qbias"


@dataclass(frozen=True)
class State:
    """One optimizer tensor. Its key is `<owner>.<table>.<name>` in a fused optimizer, else `<owner>.<name>`."""

    key: str
    owner: str
    name: str
    fused: bool
    form: Form

    @staticmethod
    def at(key: str, name: str, fused: bool, form: Form) -> State:
        """Returns the state of this key, with the owner that the key shows."""
        owner = key.rsplit(".", 2 if fused else 1)[0]
        return State(key, owner, name, fused, form)

    @property
    def is_positional(self) -> bool:
        """Whether it lies under its parameter's number, as in a plain torch optimizer, and not under its name."""
        return self.owner.rpartition(".")[2].isdigit()


@dataclass(frozen=True)
class Known:
    """Column blocks whose widths the chunks, the manifest or the user have stated."""

    widths: Shape

    @property
    def count(self) -> int:
        return len(self.widths)


@dataclass(frozen=True)
class Unknown:
    """Column blocks of which only the number is known, from the length of the table's row-wise state."""

    count: int


class TableRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the manifest keeps about a table, beside its entry in the plan."""

    module: str
    name: str
    input_hash_size: int | None = None  # of a managed-collision table
    decay_exponent: float = 1.0  # of its eviction policy
    bits: int | None = None  # of a quantized table, whose shape alone does not tell int4 from int8


class Method(enum.Enum):
    """How a table's rows get to their new shards."""

    BY_POSITION = "by position"  # row r stays row r, and is only cut differently
    BY_ID = "by id"  # each id is routed to its new shard, and takes its row along


@dataclass(frozen=True)
class Candidate:
    """A table whose kind is still to be detected.

    Attributes:
        table: The table, with its sharding and optimizer state.
        declared: The name of the kind that its keys suggest, or that the manifest records.
        buffers: The keys of its id map, by the buffer's name.
    """

    table: Table
    declared: str
    buffers: Mapping[str, str]


@dataclass(frozen=True)
class TableKind:
    """The base of all kinds. Every operation that moves or edits a table asks its kind first.

    Attributes:
        name: What the manifest calls the kind.
        can_average: Whether a row stands for the same ids on all 2D replicas, so that their mean is meaningful.
        buffers: The keys of the buffers through which ids find their rows, by the buffer's name.
    """

    name: ClassVar[str]
    can_average: ClassVar[bool] = False

    buffers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def detect(cls, candidates: list[Candidate], catalog: Catalog, side_files: Collection[str]) -> dict[str, TableKind]:
        """Returns the kind of each of the candidates that is of this kind, by the key of its weight."""
        return {found.table.key: cls(found.buffers) for found in candidates if found.declared == cls.name}

    def keys(self, table: Table) -> list[str]:
        """Returns the keys of all that belongs to the table: its weight, scales, optimizer state and buffers."""
        states = [state.key for state in table.states]
        return [table.key, *table.scales, *states, *self.buffers.values()]

    def with_buffers(self, buffers: Mapping[str, str]) -> TableKind:
        """Returns the kind of the same table, after some of its buffers were renamed or left out."""
        return replace(self, buffers=buffers)

    def refusal(self, table: Table) -> str:
        """Returns why the table cannot be cut into whatever shards a plan asks for, or an empty string."""
        if table.unclaimed:
            return (
                f"the sharded buffer {some(map(repr, table.unclaimed), 3)} lies beside it, and may map ids to its rows"
            )
        for state in table.states:
            if state.form is Form.UNKNOWN:
                return (
                    f"the shape of its optimizer state {state.key!r} does not line up with it "
                    "(of a sharded table on the dense kernel, stock DCP keeps one rank's state)"
                )
        return ""

    def move(self, table: Table, target: Table) -> Method:
        """Returns how the table gets to the rows and shards of `target`.

        Raises:
            CheckpointError: If it cannot get there with each id keeping its vector.
        """
        refuse(table, self.refusal(table))
        return Method.BY_POSITION

    def moves_by_key(self, table: Table) -> bool:
        """Returns whether a reshard moves the table by rewriting its side files, although `move` refuses it."""
        return False

    def dumps(self) -> list[Dump]:
        """Returns the dumps in which the table keeps its vectors."""
        return []

    @property
    def has_rows_in_side_files(self) -> bool:
        """Whether the table's vectors lie in files that are copied along with the checkpoint's folder."""
        return False

    def missing_rows(self) -> str:
        """Returns why the table's weight does not hold its vectors, or an empty string if it does."""
        return ""

    def require_rows(self, table: Table) -> None:
        """Refuses a table whose weight does not hold its vectors, because editing or exporting it would miss them."""
        refuse(table, self.missing_rows())


@dataclass(frozen=True)
class Plain(TableKind):
    """A table in which an id is the number of its row."""

    name = "plain"
    can_average = True


@dataclass(frozen=True)
class Table:
    """An embedding table: its names, how it is sharded, and the keys that belong to it.

    Attributes:
        key: The key of its weight.
        inferred: Whether its sharding type and ranks are guesses, because no plan was saved with it.
        states: What optimizers keep for it.
        scales: The keys of its scales and biases, if it is quantized.
        unclaimed: The keys of sharded buffers beside it whose meaning is unknown. They keep it from moving.
        unknown_blocks: Set if the widths of its column blocks were lost. `sharding` then has no column blocks.
    """

    key: str
    record: TableRecord
    sharding: TableSharding
    topology: Topology
    inferred: bool = False
    states: tuple[State, ...] = ()
    kind: TableKind = field(default_factory=Plain)
    scales: tuple[str, ...] = ()
    unclaimed: tuple[str, ...] = ()
    unknown_blocks: Unknown | None = None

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
    def heights(self) -> Shape:
        """The number of rows in each of its row shards."""
        return self.sharding.heights(self.topology)

    @property
    def blocks(self) -> Known | Unknown:
        """The column blocks that its row-wise optimizer state is kept for."""
        return self.unknown_blocks or Known(self.sharding.widths)

    @property
    def has_known_blocks(self) -> bool:
        return self.unknown_blocks is None

    @property
    def refusal(self) -> str:
        """Why its kind would refuse to slice it, or an empty string."""
        return self.kind.refusal(self)

    @property
    def moves_by_key(self) -> bool:
        """Whether it is a dynamic table that a reshard can move, with its dump."""
        return self.kind.moves_by_key(self)

    def move(self, target: Table) -> Method:
        """Returns how the table gets to the rows and shards of `target`, or raises its kind's refusal."""
        return self.kind.move(self, target)

    def unsharded(self) -> Table:
        """Returns the table as one process holds it."""
        return replace(self, sharding=TableSharding(TABLE_WISE, self.sharding.shape, ranks=(0,)), topology=Topology(1))

    def with_record(self, **changes: Any) -> Table:
        return replace(self, record=structs.replace(self.record, **changes))

    @property
    def unpacked(self) -> TableSharding:
        """The sharding with its widths in values. A quantized table's are in bytes, of two values for int4."""
        per_byte = 8 // (self.record.bits or 8)
        blocks = tuple(width * per_byte for width in self.sharding.column_blocks)
        return structs.replace(self.sharding, shape=(self.rows, self.dim * per_byte), column_blocks=blocks)

    def describe(self) -> str:
        if self.unknown_blocks:
            return f"{self.sharding.sharding_type} in {self.unknown_blocks.count} blocks of unknown widths"
        return self.unpacked.describe(self.topology)


def refuse(table: Table, reason: str) -> None:
    """Raises the one error with which all operations refuse a table, if there is a reason to."""
    if reason:
        raise refusal_error(table.full_name, reason)


def refusal_error(table_name: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"Table {table_name!r} cannot be moved by slicing: {reason}. "
        "Load it under the sharding that it was saved with, or leave it out with `ckpt convert --exclude`."
    )


@dataclass(frozen=True)
class TableCatalog(Catalog):
    """A catalog whose tables have been recognized.

    Attributes:
        tables: The tables, by the key of their weight.
        sharded_dense: The other sharded tensors (FSDP), each with the dimension that is cut.
        settings: By an optimizer's key and a parameter's name, what the optimizer's state dict leaves out, such as
            the learning rate.
        containers: What the paths do not show of the dicts and tuples that were taken apart, by their keys.
        ranks: Which ranks hold what, for the entries that they do not all hold alike.
        stray_dumps: The dumps of dynamic tables that have no key in the catalog.
        is_classified: False if keys were renamed after they were classified, so that more may now belong to a table.
        non_finite: The weights in which a save has found NaN or infinity.
        parameters: What a save has recorded of torch's own embeddings, tied weights and the owners of state.
    """

    topology: Topology = field(default_factory=lambda: Topology(1))
    tables: Mapping[str, Table] = field(default_factory=dict)
    sharded_dense: Mapping[str, int] = field(default_factory=dict)
    settings: Mapping[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    containers: Mapping[str, ContainerRecord] = field(default_factory=dict)
    ranks: Mapping[str, RankRecord] = field(default_factory=dict)
    stray_dumps: tuple[Dump, ...] = ()
    is_classified: bool = True
    non_finite: frozenset[str] = frozenset()
    parameters: ParameterRecord = field(default_factory=ParameterRecord)

    def plan(self, tables: Iterable[Table] | None = None) -> Plan:
        """Returns the sharding plan of these tables, by default of all."""
        chosen = self.tables.values() if tables is None else tables
        entries = ((table.record.module, table.name, table.sharding, table.topology) for table in chosen)
        return Plan.of(self.topology.world_size, entries)

    def roles(self) -> dict[str, Role]:
        """Returns the role of each key that belongs to a table."""
        roles: dict[str, Role] = {}
        neighbours: dict[str, list[str]] = {}
        for key, table in self.tables.items():
            roles[key] = Weight(key, table.kind.name)
            for state in table.states:
                roles[state.key] = OptimizerState(key, state.name, state.form, state.fused)
            for name, buffer in table.kind.buffers.items():
                roles[buffer] = IdMap(key, name)
            for scale in table.scales:
                roles[scale] = Scale(key)
            for buffer in table.unclaimed:
                neighbours.setdefault(buffer, []).append(key)
        for buffer, keys in neighbours.items():
            roles[buffer] = Unclaimed(tuple(keys))
        return roles

    def row_keys(self, table: Table) -> list[str]:
        """Returns the key of the weight, and of all that must stay in the order of its rows."""
        states = [state.key for state in table.states if state.form not in COUNTERS]
        return [table.key, *table.scales, *states]

    def keys_of(self, table: Table) -> list[str]:
        return table.kind.keys(table)

    def with_copies(self, key: str) -> list[str]:
        """Returns the key, and those under which other ranks have saved their own values of it."""
        groups = self.ranks[key].groups[1:] if key in self.ranks else ()
        return [key, *(copy for group in groups if (copy := rank_copy_key(key, group)) in self.entries)]

    def table_keys(self) -> set[str]:
        """Returns all keys that belong to some table."""
        return {key for table in self.tables.values() for key in self.keys_of(table)}

    def dumps(self) -> list[Dump]:
        """Returns the dumps of its dynamic tables, with or without a key."""
        of_tables = [dump for table in self.tables.values() for dump in table.kind.dumps()]
        return [*of_tables, *self.stray_dumps]

    def dump_files(self) -> set[str]:
        """Returns the files in which its dynamic tables keep their vectors."""
        return {name for dump in self.dumps() for name in dump.files}

    def bytes_of(self, table: Table) -> int:
        return sum(self.tensor(key).nbytes for key in self.keys_of(table))

    def named(self, pattern: str) -> list[Table | Dump]:
        """Returns the tables, embeddings and stray dumps that a name, a module path, a key or a glob stands for.

        A name may contain `*` or end in a space, so the pattern is tried as it is first.
        """
        for name in dict.fromkeys((pattern, pattern.strip())):
            found = self.exactly_named(name)
            if not found and is_glob(name):
                found = self._names.matching(name)
            if found:
                return found
        return []

    def exactly_named(self, name: str) -> list[Table | Dump]:
        """Returns what `named` does for a name that is no glob."""
        return self._names.exactly(name) or self._unrecorded_embeddings(name)

    def find(self, pattern: str, or_embeddings: bool = False) -> list[Table]:
        """Returns those of the `named` that are among its `tables`, and torch's own embeddings if they are wanted."""
        tables = [table for table in self.named(pattern) if isinstance(table, Table)]
        return [table for table in tables if or_embeddings or table.key in self.tables]

    def match(self, pattern: str, or_embeddings: bool = False) -> list[Table]:
        """Returns what `find` does, but raises a UsageError if that is nothing."""
        found = self.find(pattern, or_embeddings)
        if found:
            return found
        others = self.named(pattern)
        if others and isinstance(others[0], Dump):
            raise UsageError(f"Table {pattern!r} is a dynamic table, which only moves by key. Leave out that option.")
        if others:
            raise UsageError(
                f"No table matches {pattern!r}: {others[0].key!r} is not in a collection of TorchRec's. "
                "Leave out that option."
            )
        raise UsageError(f"No table matches {pattern!r}.{self.suggestion(pattern) or ' There are no tables.'}")

    def suggestion(self, pattern: str) -> str:
        """Returns a sentence with the tables that may have been meant, or an empty string if there are none."""
        tables: list[Table | Dump] = [*self.tables.values(), *self.embeddings.values(), *self.stray_dumps]
        known = [table.name for table in tables]
        if "." in pattern:
            known += [table.full_name for table in tables]
        return suggestion(pattern, known)

    def shortest_name(self, key: str) -> str:
        """Returns what to type for the table or the matrix with this key, and for no other."""
        segments = key.removesuffix(".weight").split(".")
        endings = (".".join(segments[start:]) for start in reversed(range(len(segments))))
        return next((name for name in endings if [table.key for table in self.named(name)] == [key]), key)

    @functools.cached_property
    def embeddings(self) -> dict[str, Table]:
        """The recorded `nn.Embedding` and `nn.EmbeddingBag` modules that are not among its `tables`, without state."""
        return self._as_tables(self.parameters.embeddings or ())

    @functools.cached_property
    def _names(self) -> NameIndex[Table | Dump]:
        return NameIndex([*self.tables.values(), *self.embeddings.values(), *self.stray_dumps])

    @functools.cached_property
    def _matrices(self) -> NameIndex[Table]:
        keys = [key for key in self.entries if f".{key}".endswith(".weight") and copied_key(key) is None]
        return NameIndex(self._as_tables(keys).values())

    def _unrecorded_embeddings(self, name: str) -> list[Table | Dump]:
        """Where no save has told embeddings from other matrices, the user's word counts. A whole key always does."""
        is_recorded = self.parameters.embeddings is not None
        return [table for table in self._matrices.exactly(name) if not is_recorded or table.key == name]

    def _as_tables(self, keys: Iterable[str]) -> dict[str, Table]:
        tables = {}
        for key in keys:
            weight = self.entries.get(key)
            if key not in self.tables and isinstance(weight, LazyTensor) and len(weight.shape) == 2 and weight.nbytes:
                module, _, name = key.removesuffix(".weight").rpartition(".")
                sharding = TableSharding(DATA_PARALLEL, weight.shape)
                tables[key] = Table(key, TableRecord(module, name), sharding, self.topology)
        return tables
