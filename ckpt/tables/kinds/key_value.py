"""Tables that keep their vectors in a key-value store: virtual, SSD and dynamic (`dynamicemb`) tables."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckpt.core.catalog import Catalog
from ckpt.tables.kinds.base import Candidate, TableKind
from ckpt.tables.sharding import CUSTOMIZED_KERNEL, UNMOVABLE_KERNELS

if TYPE_CHECKING:
    from ckpt.tables.table import Table

_DUMP_FILE = re.compile(
    r"(?s)(?P<table>.+)_(?:(?P<array>emb_(?:keys|values|scores|opt_values)|counter_(?:keys|frequencies))"
    r"\.rank_\d+\.world_size_\d+|opt_args\.json)"
)


@dataclass(frozen=True)
class Dump:
    """The files in which `dynamicemb` keeps one table's ids and vectors.

    Attributes:
        table: The table's name.
        files: Paths from the checkpoint's folder. They start with `../` if the dump lies beside that folder.
    """

    table: str
    files: tuple[str, ...]

    @property
    def is_inside(self) -> bool:
        """Whether the files are side files of the checkpoint, which a copy of it takes along."""
        return not any(name.startswith("../") for name in self.files)

    def describe(self) -> str:
        folder = posixpath.dirname(self.files[0]) or "."
        return f"{self.table!r} is a dynamic table, whose ids and vectors are in a dump ({folder}/), not in its weight"


def find_dumps(side_files: Iterable[str]) -> list[Dump]:
    """Returns a dump for each table that has a file of ids among these."""
    files: dict[str, list[str]] = {}
    with_ids = set()
    for path in side_files:
        match = _DUMP_FILE.fullmatch(posixpath.basename(path))
        if match:
            files.setdefault(match["table"], []).append(path)
            if match["array"] == "emb_keys":
                with_ids.add(match["table"])
    return [Dump(table, tuple(sorted(paths))) for table, paths in files.items() if table in with_ids]


@dataclass(frozen=True)
class KeyValue(TableKind):
    """A table whose rows are found by hashing or searching for an id. No move of it is supported.

    Attributes:
        dump: Where a dynamic table's vectors are, if they were found.
        is_placeholder: Whether the weight only stands in for a dynamic table, and holds none of its vectors.
    """

    name = "key-value"

    dump: Dump | None = None
    is_placeholder: bool = False

    @classmethod
    def detect(cls, candidates: list[Candidate], catalog: Catalog, side_files: Collection[str]) -> dict[str, TableKind]:
        dumps = {dump.table: dump for dump in find_dumps(side_files)}
        # Another module may have an ordinary table of the same name as a dynamic one.
        names_with_one_column = {found.table.name for found in candidates if found.table.dim == 1}
        kinds: dict[str, TableKind] = {}
        for found in candidates:
            table = found.table
            if table.name in dumps and (table.dim == 1 or table.name not in names_with_one_column):
                kinds[table.key] = cls(found.buffers, dumps[table.name], is_placeholder=True)
            elif _is_placeholder(found):
                kinds[table.key] = cls(found.buffers, is_placeholder=True)
            elif found.declared == cls.name or table.sharding.kernel in UNMOVABLE_KERNELS:
                kinds[table.key] = cls(found.buffers)
        return kinds

    @property
    def has_rows_in_side_files(self) -> bool:
        return self.dump is not None and self.dump.is_inside

    def missing_rows(self) -> str:
        if self.dump:
            return self.dump.describe()
        if self.is_placeholder:
            return "its weight is the placeholder of a dynamic table (one value for each rank), and holds no vectors"
        return ""

    def refusal(self, table: Table) -> str:
        if self.is_placeholder:
            return self.missing_rows()
        if table.sharding.kernel in UNMOVABLE_KERNELS:
            return f"it runs on the {table.sharding.kernel} kernel (an SSD, virtual or dynamic table)"
        return "it is a virtual table, whose rows are found through stored ids and buckets"


def _is_placeholder(found: Candidate) -> bool:
    """`dynamicemb` puts a [ranks, 1] tensor in the state dict, with one element on each rank and no optimizer state."""
    table = found.table
    if table.dim != 1 or table.states or table.scales or found.buffers:
        return False
    if found.declared == KeyValue.name or table.sharding.kernel == CUSTOMIZED_KERNEL:
        return True
    return table.inferred and table.rows == table.topology.world_size and table.heights == (1,) * table.rows
