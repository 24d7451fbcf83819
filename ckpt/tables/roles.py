"""What a key is to its table. A role is found once, and the manifest keeps it.

A role names its table by the key of the table's weight.
"""

import enum
from collections.abc import Callable

import msgspec
from msgspec import structs


class Form(enum.Enum):
    """How optimizer state lines up with a table of [rows, dim] in K column blocks."""

    ELEMENT_WISE = "element-wise"  # [rows, dim]
    ROW_WISE = "row-wise"  # [K * rows], where [k * rows + r] belongs to row r of block k
    COLUMN = "one column"  # [rows, 1], from TorchRec's RowWiseAdagrad as a dense optimizer
    PER_SHARD = "per shard"  # [shards], a fused kernel's step counter
    SCALAR = "scalar"  # a dense optimizer's step counter
    UNKNOWN = "unknown"


class _Role(msgspec.Struct, frozen=True, array_like=True):
    """Roles are stored as short JSON arrays, because a manifest may hold thousands."""


class Weight(_Role, frozen=True, tag="weight"):
    """A table's weight. `kind` names its TableKind, which stays known when the table's buffers are left out."""

    table: str
    kind: str = "plain"


class OptimizerState(_Role, frozen=True, tag="state"):
    """One tensor that an optimizer keeps for a table."""

    table: str
    name: str
    form: Form
    fused: bool


class IdMap(_Role, frozen=True, tag="id_map"):
    """One of the buffers through which an id finds its row."""

    table: str
    name: str


class Scale(_Role, frozen=True, tag="scale"):
    """The scales or the biases of a quantized table's rows."""

    table: str


class Unclaimed(_Role, frozen=True, tag="unclaimed"):
    """A sharded buffer that lies beside these tables, and whose meaning is unknown."""

    tables: tuple[str, ...]


class Other(_Role, frozen=True, tag="other"):
    """A key that belongs to no table."""


Role = Weight | OptimizerState | IdMap | Scale | Unclaimed | Other


def tables_of(role: Role) -> tuple[str, ...]:
    """Returns the keys of the tables that a role refers to."""
    if isinstance(role, Other):
        return ()
    return role.tables if isinstance(role, Unclaimed) else (role.table,)


def with_table_keys(role: Role, new_key: Callable[[str], str]) -> Role:
    """Returns the same role for tables that have other keys."""
    if isinstance(role, Other):
        return role
    if isinstance(role, Unclaimed):
        return Unclaimed(tuple(map(new_key, role.tables)))
    return structs.replace(role, table=new_key(role.table))
