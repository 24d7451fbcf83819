"""`--include` and `--exclude`."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from ckpt.core.errors import UsageError, suggestion
from ckpt.tables.table import IdMap, Table, TableCatalog


def listed(values: Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def select(catalog: TableCatalog, include: Iterable[str], exclude: Iterable[str]) -> TableCatalog:
    """An excluded table takes its optimizer state along. An included one brings only its scales."""
    kept = {key for pattern in listed(include) for key in _matches(catalog, pattern)} or set(catalog.entries)
    kept.update(key for table in catalog.tables.values() if table.key in kept for key in catalog.scales_of(table))
    for key in (key for pattern in listed(exclude) for key in _matches(catalog, pattern)):
        kept.difference_update(catalog.keys_of(catalog.tables[key]) if key in catalog.tables else [key])
    if catalog.entries and not kept:
        raise UsageError("--include and --exclude leave nothing to write. `ckpt inspect --keys` lists the keys.")
    return _only(catalog, kept)


def _only(catalog: TableCatalog, kept: set[str]) -> TableCatalog:
    result = catalog.copy()
    for key in catalog.entries.keys() - kept:
        result.remove(key)
    result.sharded_dense = {key: dim for key, dim in catalog.sharded_dense.items() if key in kept}
    result.tables = {key: _table(table, kept) for key, table in catalog.tables.items() if key in kept}
    emptied = {name for name in catalog.settings if _below(name, catalog.entries) and not _below(name, kept)}
    result.settings = {name: settings for name, settings in catalog.settings.items() if name not in emptied}
    return result


def _table(table: Table, kept: set[str]) -> Table:
    """Without its id map, a managed-collision table is just rows, and they stay where they are."""
    id_map = IdMap({name: key for name, key in table.id_map.keys.items() if key in kept} if table.id_map else {})
    states = tuple(state for state in table.states if state.key in kept)
    return replace(table, states=states, id_map=id_map if id_map.is_sorted or id_map.is_hashed else None)


def _below(prefix: str, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if f"{key}.".startswith(f"{prefix}.")]


def _matches(catalog: TableCatalog, pattern: str) -> list[str]:
    """A key may contain `*` or `[`, so the pattern is tried as plain text first."""
    keys = _below(pattern, catalog.entries) or [key for key in catalog.entries if fnmatchcase(key, pattern)]
    try:
        return keys or [key for table in catalog.match(pattern) for key in catalog.keys_of(table)]
    except UsageError:
        raise UsageError(f"No key matches {pattern!r}.{suggestion(pattern, catalog.entries)}") from None
