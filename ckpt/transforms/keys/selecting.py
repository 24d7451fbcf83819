"""`--include` and `--exclude`."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from ckpt.core.errors import UsageError, some, suggestion
from ckpt.core.notes import Note
from ckpt.core.tensors.records import RANK_COPIES, copied_key
from ckpt.core.text import listed
from ckpt.tables.dumps import Dump
from ckpt.tables.keys import keys_below, top_names, unwrapped
from ckpt.tables.names import is_glob
from ckpt.tables.parameters import StateOwners, with_embeddings
from ckpt.tables.table import Form, Table, TableCatalog
from ckpt.transforms.keys.container_edits import empty_dicts, follow_edits


def select(catalog: TableCatalog, include: Iterable[str], exclude: Iterable[str]) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog with only the included keys, and without the excluded ones. Every pattern must match."""
    selection = Selection(catalog, include, exclude)
    selection.refuse(selection.unmatched)
    if catalog.entries and selection.kept.isdisjoint(catalog.entries):
        raise UsageError("--include and --exclude leave nothing to write. `ckpt inspect --keys` lists the keys.")
    return selection.catalog(), selection.notes()


class Selection:
    """What patterns keep of a catalog.

    A parameter that is left out takes its optimizer state along, and an excluded table its id map and a tied head
    too. An included weight brings only its scales. The ranks' own copies of a key go with it.

    Attributes:
        names: all that can be selected.
        kept: those that are.
        matches: the names that each pattern stands for.
        unmatched: the patterns that stand for nothing.
    """

    def __init__(self, catalog: TableCatalog, include: Iterable[str], exclude: Iterable[str]) -> None:
        included = listed(include)
        excluded = listed(exclude)
        self._catalog = catalog
        self._keeps_all = not included and not excluded
        self._paths = {**catalog.paths, **empty_dicts(catalog.containers, catalog.paths)}
        self._finder = _KeyFinder(catalog, self._paths)
        self.names = self._finder.names
        self.matches = {pattern: self._finder.keys(pattern) for pattern in (*included, *excluded)}
        self.unmatched = [text for text, keys in self.matches.items() if not keys and not self._finder.dumps(text)]
        self.kept = self._included(included) if included else set(self.names)
        if excluded:
            self.kept -= self._excluded(excluded)
        self.kept.update([key for key in catalog.entries if copied_key(key) in self.kept])
        self._dumps = {dump for pattern in included or ["*"] for dump in self._finder.dumps(pattern)}
        self._dumps -= {dump for pattern in excluded for dump in self._finder.dumps(pattern)}

    @functools.cached_property
    def _states(self) -> StateOwners:
        return StateOwners(self._catalog)

    def _included(self, patterns: list[str]) -> set[str]:
        named = {key for pattern in patterns for key in self.matches[pattern]}
        parameters = self._states.parameters
        kept: set[str] = set()
        for pattern in patterns:
            keys = self.matches[pattern]
            orphans = {key for key in keys if key in parameters and named.isdisjoint(self._weights_of(key))}
            # A pattern that has only such state asks for an optimizer without its model.
            has_state_of_kept = any(key in parameters and key not in orphans for key in keys)
            kept.update(set(keys) - orphans if has_state_of_kept else keys)
        for table in self._catalog.tables.values():
            if table.key in kept:
                kept.update(table.scales)
        return kept

    def _excluded(self, patterns: list[str]) -> set[str]:
        catalog = self._catalog
        keys = {key for pattern in patterns for key in self.matches[pattern]}
        tables = {**catalog.tables, **catalog.embeddings}
        for key in keys & tables.keys():
            tied = catalog.parameters.tied_to(key)
            if keys.issuperset(other for other in tied if other in tables):
                keys.update([*catalog.keys_of(tables[key]), *tied])  # or the head would bring the table back
        keys.update([state for state in self._states.parameters if keys.issuperset(self._weights_of(state))])
        return keys

    def _weights_of(self, state: str) -> list[str]:
        """Returns every key of the parameters that some optimizer state is kept for."""
        record = self._catalog.parameters
        return [key for weight in self._states.parameters[state] for key in (weight, *record.tied_to(weight))]

    def refuse(self, patterns: Iterable[str]) -> None:
        """Raises for the first of these patterns, which match nothing."""
        for pattern in patterns:
            if pattern.startswith(RANK_COPIES) and self._catalog.ranks:
                raise UsageError(f"The copies under {RANK_COPIES!r} go with the key that they are of. Name that key.")
            tables = [table.name for table in (*self._catalog.tables.values(), *self._catalog.embeddings.values())]
            raise UsageError(f"No key matches {pattern!r}.{suggestion(pattern, [*tables, *self.names])}")

    def notes(self) -> list[Note]:
        """Warns of state that may be a left-out parameter's, where the checkpoint does not say whose it is."""
        if self._keeps_all:
            return []
        tensors = self._catalog.tensors()
        unnamed = [key for key in self._states.unnamed if key in self.kept and key in tensors]
        shapes = {tensors[key].shape for key in unnamed} - {()}
        is_state = {*self._states.unnamed, *self._states.parameters}
        suspects = [key for key in tensors if key not in self.kept and key not in is_state]
        suspects = [key for key in suspects if tensors[key].shape in shapes]
        if not suspects:
            return []
        message = f"an optimizer numbers its parameters, so any state of {some(suspects, 3)} cannot be found, and stays"
        return [Note("unconverted", "", message)]

    def catalog(self) -> TableCatalog:
        """Returns the catalog with only the kept keys."""
        catalog = self._catalog
        kept = self.kept
        if self._keeps_all:
            return catalog
        settings = {}
        for optimizer, values in catalog.settings.items():
            if not optimizer or not kept.isdisjoint(self._finder.at_or_below(optimizer)):
                settings[optimizer] = values
        kept_paths = {key: path for key, path in self._paths.items() if key in kept}
        return replace(
            catalog,
            entries={key: entry for key, entry in catalog.entries.items() if key in kept},
            paths={key: path for key, path in catalog.paths.items() if key in kept},
            tables={key: _with_only(table, kept) for key, table in catalog.tables.items() if key in kept},
            sharded_dense={key: dim for key, dim in catalog.sharded_dense.items() if key in kept},
            settings=settings,
            parameters=catalog.parameters.with_keys({key: key for key in kept}),
            containers=follow_edits(catalog.containers, self._paths, kept_paths),
            ranks={key: record for key, record in catalog.ranks.items() if key in kept},
            stray_dumps=tuple(dump for dump in catalog.stray_dumps if dump in self._dumps),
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

    def dumps(self, pattern: str) -> list[Dump]:
        """Returns the matching dynamic tables that have no key."""
        named = self._catalog.named(pattern) if self._catalog.stray_dumps else ()
        return [dump for dump in named if isinstance(dump, Dump)]

    def keys(self, pattern: str) -> list[str]:
        """Returns the matching keys. A key may contain `*` or `[`, so the pattern is tried as plain text first."""
        catalog = self._catalog
        keys = self.at_or_below(pattern)
        if not keys and is_glob(pattern):
            keys = [key for key in self.names if fnmatchcase(key, pattern)]
        if not keys:
            keys = self._of_tables(catalog.find(pattern))
        return keys or self._without_wrappers(pattern) or self._of_embeddings(pattern)

    def _of_tables(self, tables: Iterable[Table]) -> list[str]:
        catalog = self._catalog
        return [key for table in tables for key in (*catalog.keys_of(table), *catalog.parameters.tied_to(table.key))]

    def _of_embeddings(self, pattern: str) -> list[str]:
        """Returns the keys of torch's own embeddings. A matrix that is only taken for one brings its bias."""
        named = self._catalog.find(pattern, or_embeddings=True)
        tables = with_embeddings(self._catalog, named).tables
        beside = [key for table in named for key in self.at_or_below(table.full_name)]
        return [*self._of_tables(tables[table.key] for table in named), *beside]

    def _without_wrappers(self, pattern: str) -> list[str]:
        """Returns the keys that match once the segments of DDP, FSDP and `torch.compile` are taken out."""
        names = self._unwrapped_names.items()
        return [key for key, name in names if f"{name}.".startswith(f"{pattern}.") or fnmatchcase(name, pattern)]

    @functools.cached_property
    def _unwrapped_names(self) -> dict[str, str]:
        own_names = top_names(self._catalog.paths)
        names = {key: unwrapped(key, own_names) for key in self.names}
        return {key: name for key, name in names.items() if name != key}
