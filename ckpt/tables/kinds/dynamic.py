"""Dynamic (`dynamicemb`) tables, which have a placeholder in the state dict and their keys and vectors in a dump."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ckpt.core.tensors.catalog import Catalog
from ckpt.tables.dumps import Dump, find_dumps
from ckpt.tables.keys import unwrapped
from ckpt.tables.kinds.key_value import KeyValue
from ckpt.tables.sharding import CUSTOMIZED_KERNEL
from ckpt.tables.table import Candidate, Table, TableKind


@dataclass(frozen=True)
class Dynamic(KeyValue):
    """A key-value table whose weight holds none of its vectors. It moves only by key, in a job that rewrites its dump.

    Attributes:
        dump: Where its vectors are, if they were found.
    """

    dump: Dump | None = None

    @classmethod
    def detect(cls, candidates: list[Candidate], catalog: Catalog, side_files: Collection[str]) -> dict[str, TableKind]:
        dumps = _dumps_by_weight(candidates, find_dumps(side_files))
        return {
            found.table.key: cls(found.buffers, dumps.get(found.table.key))
            for found in candidates
            if found.table.key in dumps or _is_bare_placeholder(found)
        }

    def moves_by_key(self, table: Table) -> bool:
        return self.has_rows_in_side_files and is_placeholder(table)

    def dumps(self) -> list[Dump]:
        return [self.dump] if self.dump else []

    @property
    def has_rows_in_side_files(self) -> bool:
        return self.dump is not None and self.dump.is_inside

    def missing_rows(self) -> str:
        if self.dump:
            return self.dump.describe()
        return "its weight is the placeholder of a dynamic table (one value for each rank), and holds no vectors"

    def refusal(self, table: Table) -> str:
        return self.missing_rows()


def dump_of(table: Table) -> Dump | None:
    return table.kind.dump if isinstance(table.kind, Dynamic) else None


def is_placeholder(table: Table) -> bool:
    """`dynamicemb` puts a [ranks, 1] tensor in the state dict, with no optimizer state. Its values mean nothing."""
    return table.dim == 1 and not (table.states or table.scales or table.kind.buffers)


def _is_bare_placeholder(found: Candidate) -> bool:
    """Whether the weight shows by itself that it stands in for a dynamic table."""
    table = found.table
    if not is_placeholder(table) or found.buffers:
        return False
    if found.declared == KeyValue.name or table.sharding.kernel == CUSTOMIZED_KERNEL:
        return True
    return table.inferred and table.rows == table.topology.world_size and table.heights == (1,) * table.rows


def _dumps_by_weight(candidates: list[Candidate], dumps: Iterable[Dump]) -> dict[str, Dump]:
    """Pairs dumps with tables. Several modules may have a table of one name, and only some of those a dynamic one."""
    unpaired: dict[str, list[Table]] = {}
    for found in candidates:
        unpaired.setdefault(found.table.name, []).append(found.table)
    # The longest module path is the most specific, so it chooses first.
    waiting = sorted(dumps, key=lambda dump: -len(dump.module or ""))
    paired = {}
    for fits in (_is_in_module, _could_stand_in):
        for dump in list(waiting):
            tables = [table for table in unpaired.get(dump.table, ()) if fits(table, dump)]
            if tables:
                table = min(tables, key=lambda table: (not _has_ranks_rows(table, dump), len(table.record.module)))
                paired[table.key] = dump
                unpaired[dump.table].remove(table)
                waiting.remove(dump)
    return paired


def _is_in_module(table: Table, dump: Dump) -> bool:
    """Whether the table is in the dump's collection. Keys may have a prefix that the dump's path lacks."""
    if not dump.module:
        return False
    return unwrapped(f".{table.record.module}.").endswith(unwrapped(f".{dump.module}."))


def _could_stand_in(table: Table, dump: Dump) -> bool:
    """Where the dump names no module, or one that the keys do not have, the name and the shape must do."""
    return not dump.module or _has_ranks_rows(table, dump)


def _has_ranks_rows(table: Table, dump: Dump) -> bool:
    return is_placeholder(table) and any(file.world_size == table.rows for file in dump.array_files())
