"""`--rename OLD=NEW`."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ckpt.core.errors import UsageError, suggestion
from ckpt.core.tensors.catalog import KeyPath, key_of
from ckpt.core.tensors.records import copied_key, moved_path
from ckpt.core.text import listed
from ckpt.tables.classify import record_for, renamed_buffer
from ckpt.tables.keys import shared_start, unwrapped
from ckpt.tables.recognize import with_distinct_names
from ckpt.tables.table import State, Table, TableCatalog
from ckpt.transforms.keys.container_edits import empty_dicts, follow_edits

Renames = Mapping[str, str] | Iterable[str]


class _KeySegment(NamedTuple):
    """A key's text between two dots, and the level of the state dict that it belongs to."""

    text: str
    level: int


class _Rule(NamedTuple):
    """Replaces one run of whole segments by another."""

    old: list[str]
    new: list[str]

    @staticmethod
    def parse(text: str, names: Collection[str]) -> "_Rule":
        """A name may contain `=` or end in a space, so OLD is the first start of the text that one of `names` has."""
        for index in (index for index, character in enumerate(text) if character == "="):
            old = text[:index].strip(".")
            if old and any(f".{old}." in f".{name}." for name in names):
                new = text[index + 1 :].strip(".")
                return _Rule(old.split("."), new.split(".") if new.strip() else [])
        old, equals, new = text.partition("=")
        old = old.strip().strip(".")
        new = new.strip().strip(".")
        if not old or not equals:
            raise UsageError(f"Write the rename {text!r} as OLD=NEW, or as OLD= to remove OLD.")
        return _Rule(old.split("."), new.split(".") if new else [])

    def apply(self, segments: list[_KeySegment]) -> list[_KeySegment]:
        # New segments stay on the levels of those that they stand in for. Any others go to the deepest.
        aligned = len(self.old) if len(self.old) == len(self.new) else shared_start(self.old, self.new)
        result = []
        index = 0
        while index < len(segments):
            found = segments[index : index + len(self.old)]
            if [segment.text for segment in found] == self.old:
                for position, text in enumerate(self.new):
                    result.append(_KeySegment(text, found[position if position < aligned else -1].level))
                index += len(self.old)
            else:
                result.append(segments[index])
                index += 1
        return result

    def apply_to_text(self, name: str) -> str:
        if self.old[0] not in name:
            return name
        return _text(self.apply(_segments((name,))))


def rename_rules(renames: Renames) -> list[str]:
    """Returns each rule as `OLD=NEW`."""
    return [f"{old}={new}" for old, new in renames.items()] if isinstance(renames, Mapping) else listed(renames)


def renamed_text(names: Iterable[str], renames: Renames) -> list[str]:
    """Returns what the rules make of names that are no keys of a catalog, and so cannot collide."""
    renamed = list(names)
    for text in rename_rules(renames):
        rule = _Rule.parse(text, renamed)
        renamed = [rule.apply_to_text(name) for name in renamed]
    return renamed


def rename(catalog: TableCatalog, renames: Renames) -> tuple[TableCatalog, dict[str, str]]:
    """Returns the renamed catalog, and each new key by the old one. Each rule sees the result of the one before."""
    texts = rename_rules(renames)
    if not texts:
        return catalog, {key: key for key in catalog.entries}
    renamer = _Renamer(catalog)
    for text in texts:
        renamer.apply(_Rule.parse(text, renamer.keys.values()))
    return renamer.result()


class _Renamer:
    """Follows every key through the rules, by its original key. A rule looks only at the keys that it changes."""

    def __init__(self, catalog: TableCatalog) -> None:
        self._catalog = catalog
        self._rules: list[_Rule] = []
        # Empty dicts are renamed as entries are. The ranks' own copies of a key just follow that key.
        self._old_paths = {key: path for key, path in catalog.paths.items() if copied_key(key) not in catalog.paths}
        self._old_paths.update(empty_dicts(catalog.containers, catalog.paths))
        self._paths = dict(self._old_paths)
        self._settings = dict(catalog.settings)
        self.keys = {key: key for key in self._paths}
        self._originals = dict(self.keys)  # by the present key
        self._with_segment: dict[str, set[str]] = defaultdict(set)
        for key in self._paths:
            for segment in key.split("."):
                self._with_segment[segment].add(key)

    def apply(self, rule: _Rule) -> None:
        old = ".".join(rule.old)
        candidates = min((self._with_segment[segment] for segment in rule.old), key=len)
        hits = sorted(key for key in candidates if f".{old}." in f".{self.keys[key]}.")
        if not hits:
            segments = [segment for segment, keys in self._with_segment.items() if keys]
            raise UsageError(f"No key has the whole segments {old!r}.{suggestion(old, segments)}")
        paths = {key: _path(rule.apply(_segments(self._paths[key])), self._paths[key]) for key in hits}
        # A rule for a child called `state` or `0` is not meant for an optimizer's own steps, unless it hits only those.
        levels = {key: self._optimizer_levels(self._paths[key]) for key in hits}
        if not all(levels.values()):
            paths.update({key: _around(rule, self._paths[key], own) for key, own in levels.items() if own})
        parameters: dict[str, str] = {}
        for key in hits:
            if key in self._catalog.tables and paths[key]:
                self._follow_weight(self._catalog.tables[key], rule, paths, parameters)
        self._move(paths, old)
        self._rules.append(rule)

        settings = {}
        for optimizer, own in self._settings.items():
            renamed = {parameters.get(name) or rule.apply_to_text(name): values for name, values in own.items()}
            settings[rule.apply_to_text(optimizer)] = renamed
        self._settings = settings

    def _optimizer_levels(self, path: KeyPath) -> list[int]:
        """Returns where a path has an optimizer's `state` or `param_groups`, and the position after that."""
        for level in reversed(range(1, len(path) - 2)):
            is_numbered = str(path[level + 1]).isdigit()
            if path[level] in ("state", "param_groups") and (is_numbered or key_of(path[:level]) in self._settings):
                return [level, level + 1] if is_numbered else [level]
        return []

    def _follow_weight(self, table: Table, rule: _Rule, paths: dict[str, KeyPath], parameters: dict[str, str]) -> None:
        """Adds the new paths of the keys that are named after a weight, and its new name in each optimizer."""
        table.kind.require_rows(table)  # a dump is found by its table's name
        weight = self.keys[table.key]
        # Only some state is named after the weight. A position, or the name of a tied key, is not.
        for state in table.states:
            if state.is_positional and len(paths[table.key]) > 1:
                parameters[str(self._paths[table.key][-1])] = str(paths[table.key][-1])
            if not f".{state.owner}".endswith(".".join(["", *table.key.split(".")[-2:]])):
                continue
            present = State.at(self.keys[state.key], state.name, state.fused, state.form)
            paths[state.key], old_name, new_name = _state_path(self._paths[state.key], present, weight, rule)
            parameters[old_name] = new_name
        *parents, last = paths[table.key]
        for key in table.scales:
            paths[key] = (*parents, f"{last}{key.removeprefix(table.key)}")
        old_table = _table_name(weight)
        new_table = _table_name(key_of(paths[table.key]))
        for key in table.kind.buffers.values():
            path = paths.get(key, self._paths[key])
            if path and new_table and old_table != new_table:
                *segments, name = _segments(path)
                segments.append(_KeySegment(renamed_buffer(name.text, old_table, new_table), name.level))
                paths[key] = _path(segments, path)

    def _move(self, paths: Mapping[str, KeyPath], old: str) -> None:
        for original in paths:
            del self._originals[self.keys[original]]
            for segment in self.keys[original].split("."):
                self._with_segment[segment].discard(original)
        for original, path in paths.items():
            if not path:
                raise UsageError(f"Removing {old!r} leaves {original!r} without a name. Give it a new one.")
            key = key_of(path)
            other = self._originals.setdefault(key, original)
            if other != original:
                raise UsageError(f"{other!r} and {original!r} collide: both would become {key!r}. Change --rename.")
            self.keys[original] = key
            self._paths[original] = path
            for segment in key.split("."):
                self._with_segment[segment].add(original)

    def result(self) -> tuple[TableCatalog, dict[str, str]]:
        """Returns the renamed catalog, and each entry's new key by the old one."""
        catalog = self._catalog
        paths = {}
        for key, path in catalog.paths.items():
            paths[key] = self._paths[key] if key in self._paths else moved_path(path, self._paths[str(copied_key(key))])
        keys = {key: key_of(path) for key, path in paths.items()}
        tables = {keys[key]: self._renamed_table(table) for key, table in catalog.tables.items()}
        renamed = replace(
            catalog,
            entries={keys[key]: entry for key, entry in catalog.entries.items()},
            paths={keys[key]: path for key, path in paths.items()},
            tables=with_distinct_names(tables),
            sharded_dense={keys[key]: dim for key, dim in catalog.sharded_dense.items()},
            settings=self._settings,
            containers=follow_edits(catalog.containers, self._old_paths, self._paths, self._renamed_text),
            ranks={keys[key]: record for key, record in catalog.ranks.items() if key in keys},
            is_classified=False,
            parameters=catalog.parameters.with_keys(keys),
            non_finite=frozenset(keys[key] for key in catalog.non_finite if key in keys),
        )
        return renamed, keys

    def _renamed_text(self, name: str) -> str:
        for rule in self._rules:
            name = rule.apply_to_text(name)
        return name

    def _renamed_table(self, table: Table) -> Table:
        keys = self.keys
        key = keys[table.key]
        if "." in key and key != table.key:
            path = self._paths[table.key]
            named = record_for(key, unwrapped(str(path[-1])))
            # A flat key does not show where the model's own prefix ends.
            keeps_module = len(path) == 1 and f".{named.module}".endswith(f".{table.record.module}")
            table = table.with_record(name=named.name, module=table.record.module if keeps_module else named.module)
        return replace(
            table,
            key=key,
            states=tuple(State.at(keys[state.key], state.name, state.fused, state.form) for state in table.states),
            kind=table.kind.with_buffers({name: keys[own] for name, own in table.kind.buffers.items()}),
            scales=tuple(keys[own] for own in table.scales),
            unclaimed=tuple(keys[own] for own in table.unclaimed),
        )


def _state_path(path: KeyPath, state: State, weight: str, rule: _Rule) -> tuple[KeyPath, str, str]:
    """Returns the new path of a renamed weight's state, and the parameter's old and new name in the optimizer.

    The optimizer knows the parameter by the end of its key, which a rule such as `model.a=model.b` would miss.
    """
    weight_segments = weight.split(".")
    owner_segments = state.owner.split(".")
    shared = shared_start(weight_segments[::-1], owner_segments[::-1])
    prefix_length = len(weight_segments) - shared
    # The levels mark which segments are the model's prefix (0), and which the parameter's name (1).
    marked = [_KeySegment(text, 0 if index < prefix_length else 1) for index, text in enumerate(weight_segments)]
    renamed = rule.apply(marked)

    segments = _segments(path)
    owner_end = len(owner_segments)
    prefix = segments[: owner_end - shared]
    has_own_step = bool(prefix) and prefix[-1].text == "state"  # the optimizer's, and no child of that name
    optimizer = [*rule.apply(prefix[:-1]), prefix[-1]] if has_own_step else rule.apply(prefix)
    parameter = [_KeySegment(segment.text, segments[owner_end - 1].level) for segment in renamed if segment.level == 1]
    table_name = []
    if state.fused and len(renamed) > 1:
        table_name.append(_KeySegment(renamed[-2].text, segments[owner_end].level))
    new_path = _path([*optimizer, *parameter, *table_name, segments[-1]], path)
    return new_path, ".".join(weight_segments[prefix_length:]), _text(parameter)


def _around(rule: _Rule, path: KeyPath, levels: list[int]) -> KeyPath:
    """Applies a rule before and after some neighbouring levels of a path, and not to them."""
    before = path[: levels[0]]
    after = path[levels[-1] + 1 :]
    kept = path[levels[0] : levels[-1] + 1]
    return (*_path(rule.apply(_segments(before)), before), *kept, *_path(rule.apply(_segments(after)), after))


def _table_name(weight: str) -> str:
    return weight.rpartition(".")[0].rpartition(".")[2]


def _segments(path: KeyPath) -> list[_KeySegment]:
    return [_KeySegment(text, level) for level, step in enumerate(path) for text in str(step).split(".")]


def _text(segments: Iterable[_KeySegment]) -> str:
    return ".".join(segment.text for segment in segments)


def _path(segments: list[_KeySegment], old: KeyPath) -> KeyPath:
    """Joins the segments of each level. A level that is unchanged keeps its type, since it may be a list's index."""
    steps = []
    for level, group in itertools.groupby(segments, key=lambda segment: segment.level):
        text = _text(group)
        steps.append(old[level] if text == str(old[level]) else text)
    return tuple(steps)
