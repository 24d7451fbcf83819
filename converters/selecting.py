"""`--include` and `--exclude`."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from ckpt.core.errors import UsageError, suggestion
from ckpt.core.records import RANK_COPIES, copied_key
from ckpt.formats.container_edits import empty_dicts, follow_edits
from ckpt.tables.keys import keys_below
from ckpt.tables.table import Form, Table, TableCatalog
from converters.options import listed


def select(catalog: TableCatalog, include: Iterable[str], exclude: Iterable[str]) -> TableCatalog:
    """Returns the catalog with only the included keys, and without the excluded ones.

    An excluded table takes its optimizer state and id map along. An included weight brings only its scales.
    The ranks' own copies of a key go with it.
    """
    included = listed(include)
    excluded = listed(exclude)
    if not included and not excluded:
        return catalog
    paths = {**catalog.paths, **empty_dicts(catalog.containers, catalog.paths)}
    finder = _KeyFinder(catalog, paths)
    kept = set() if included else set(finder.names)
    dumps = set() if included else {dump.table for dump in catalog.stray_dumps}
    for pattern in included:
        kept.update(finder.keys(pattern))
        dumps.update(finder.dumps(pattern))
    for table in catalog.tables.values():
        if table.key in kept:
            kept.update(table.scales)
    for pattern in excluded:
        dumps.difference_update(finder.dumps(pattern))
        for key in finder.keys(pattern):
            kept.difference_update(catalog.keys_of(catalog.tables[key]) if key in catalog.tables else [key])
    kept.update([key for key in catalog.entries if copied_key(key) in kept])
    if catalog.entries and kept.isdisjoint(catalog.entries):
        raise UsageError("--include and --exclude leave nothing to write. `ckpt inspect --keys` lists the keys.")

    settings = {}
    for optimizer, values in catalog.settings.items():
        if not optimizer or not kept.isdisjoint(finder.at_or_below(optimizer)):
            settings[optimizer] = values
    return replace(
        catalog,
        entries={key: entry for key, entry in catalog.entries.items() if key in kept},
        paths={key: path for key, path in catalog.paths.items() if key in kept},
        tables={key: _with_only(table, kept) for key, table in catalog.tables.items() if key in kept},
        sharded_dense={key: dim for key, dim in catalog.sharded_dense.items() if key in kept},
        settings=settings,
        containers=follow_edits(catalog.containers, paths, {key: path for key, path in paths.items() if key in kept}),
        ranks={key: record for key, record in catalog.ranks.items() if key in kept},
        stray_dumps=tuple(dump for dump in catalog.stray_dumps if dump.table in dumps),
    )


def _with_only(table: Table, kept: set[str]) -> Table:
    states = tuple(state for state in table.states if state.key in kept)
    has_row_wise_state = any(state.form is Form.ROW_WISE for state in states)
    return replace(
        table,
        states=states,
        kind=table.kind.with_buffers({name: key for name, key in table.kind.buffers.items() if key in kept}),
        scales=tuple(key for key in table.scales if key in kept),
        unclaimed=tuple(key for key in table.unclaimed if key in kept),
        unknown_blocks=table.unknown_blocks if has_row_wise_state else None,
    )


class _KeyFinder:
    """Finds what a pattern stands for. Only a glob has to look at every key.

    Attributes:
        names: All that can be selected: entries, empty dicts, and optimizers that have settings but no entry.
    """

    def __init__(self, catalog: TableCatalog, keys: Iterable[str]) -> None:
        self._catalog = catalog
        self.names = dict.fromkeys(key for key in keys if copied_key(key) is None)
        self._sorted_keys = sorted(self.names)
        self.names.update(dict.fromkeys([key for key in catalog.settings if not self.at_or_below(key)]))
        self._sorted_keys = sorted(self.names)

    def at_or_below(self, prefix: str) -> list[str]:
        """Returns the names that are the prefix, or continue it."""
        keys = keys_below(self._sorted_keys, prefix)
        return [prefix, *keys] if prefix in self.names else keys

    def dumps(self, pattern: str) -> list[str]:
        """Returns the names of the matching dynamic tables that have no key."""
        names = [dump.table for dump in self._catalog.stray_dumps]
        return [name for name in names if name == pattern or fnmatchcase(name, pattern)]

    def keys(self, pattern: str) -> list[str]:
        """Returns the matching keys. A key may contain `*` or `[`, so the pattern is tried as plain text first."""
        catalog = self._catalog
        keys = self.at_or_below(pattern)
        if not keys and any(character in pattern for character in "*?["):
            keys = [key for key in self.names if fnmatchcase(key, pattern)]
        if not keys:
            keys = [key for table in catalog.find(pattern) for key in catalog.keys_of(table)]
        if not keys and pattern.startswith(RANK_COPIES) and catalog.ranks:
            raise UsageError(f"The copies under {RANK_COPIES!r} go with the key that they are of. Name that key.")
        if not keys and not self.dumps(pattern):
            raise UsageError(f"No key matches {pattern!r}.{suggestion(pattern, self.names)}")
        return keys
