"""What every kind of table answers, and the plain kind."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar

from ckpt.core.errors import CheckpointError, some
from ckpt.core.tensors.catalog import Catalog
from ckpt.tables.roles import Form

if TYPE_CHECKING:
    from ckpt.tables.table import Table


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


def refuse(table: Table, reason: str) -> None:
    """Raises the one error with which all operations refuse a table, if there is a reason to."""
    if reason:
        raise refusal_error(table.full_name, reason)


def refusal_error(table_name: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"Table {table_name!r} cannot be moved by slicing: {reason}. "
        "Load it under the sharding that it was saved with, or leave it out with `ckpt convert --exclude`."
    )
