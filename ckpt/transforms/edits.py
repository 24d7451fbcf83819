"""What a transform does to one table, and the catalog that results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import KeyPath
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.tables.table import Table, TableCatalog


@dataclass(frozen=True)
class TableEdit:
    """A change to one table. Edits are collected and applied at once, so that the catalog is copied only once.

    Attributes:
        table: The table as it is afterwards.
        tensors: Its new and changed tensors, by key.
        paths: The paths of the keys that are new.
        removed: The keys that it no longer has.
        notes: What the user is to be told.
    """

    table: Table
    tensors: Mapping[str, LazyTensor] = field(default_factory=dict)
    paths: Mapping[str, KeyPath] = field(default_factory=dict)
    removed: Sequence[str] = ()
    notes: Sequence[Note] = ()


def apply_edits(catalog: TableCatalog, edits: Iterable[TableEdit]) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog after these edits, and their notes."""
    entries = dict(catalog.entries)
    paths = dict(catalog.paths)
    tables = dict(catalog.tables)
    notes: list[Note] = []
    for edit in edits:
        for key in edit.removed:
            del entries[key]
            del paths[key]
        entries.update(edit.tensors)
        paths.update(edit.paths)
        tables[edit.table.key] = edit.table
        notes += edit.notes
    return replace(catalog, entries=entries, paths=paths, tables=tables), notes
