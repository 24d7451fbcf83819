"""`--rename OLD=NEW`."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from ckpt.core.catalog import KeyPath, key_of
from ckpt.core.errors import UsageError, suggestion
from ckpt.tables.keys import shared_start, unwrapped
from ckpt.tables.recognize import record_for, with_distinct_names
from ckpt.tables.table import IdMap, State, Table, TableCatalog
from converters.selecting import listed

Renames = Mapping[str, str] | Iterable[str]
Rule = tuple[list[str], list[str]]


class _Segment(NamedTuple):
    """A key's text between two dots, and the level of the state dict that it belongs to."""

    text: str
    level: int


def rename(catalog: TableCatalog, renames: Renames) -> tuple[TableCatalog, dict[str, str]]:
    """Each rule sees the result of the one before. Also returns each new key by the old one."""
    keys = {key: key for key in catalog.entries}
    for rule in map(_parse, map("=".join, renames.items()) if isinstance(renames, Mapping) else listed(renames)):
        catalog, step = _apply(catalog, rule)
        keys = {first: step[key] for first, key in keys.items()}
    return catalog, keys


def _parse(text: str) -> Rule:
    old, equals, new = (part.strip().strip(".") for part in text.partition("="))
    if not old or not equals:
        raise UsageError(f"Write the rename {text!r} as OLD=NEW, or as OLD= to remove OLD.")
    return old.split("."), new.split(".") if new else []


def _apply(catalog: TableCatalog, rule: Rule) -> tuple[TableCatalog, dict[str, str]]:
    old = ".".join(rule[0])
    if not (hits := [key for key in catalog.entries if f".{old}." in f".{key}."]):
        segments = (segment for key in catalog.entries for segment in key.split("."))
        raise UsageError(f"No key has the whole segments {old!r}.{suggestion(old, segments)}")
    paths, parameters = dict(catalog.paths), dict[str, str]()
    paths.update({key: _path(_replaced(_segments(paths[key]), rule), paths[key]) for key in hits})
    for table in (catalog.tables[key] for key in hits if key in catalog.tables):
        paths.update({s.key: _followed(catalog.paths[s.key], s, table, rule, parameters) for s in table.states})
        for key in catalog.scales_of(table) if paths[table.key] else ():
            *parents, name = paths[table.key]
            paths[key] = (*parents, f"{name}{key.removeprefix(table.key)}")
    keys = _checked_keys(paths, old)
    result = TableCatalog(notes=catalog.notes, topology=catalog.topology)
    for key, entry in catalog.entries.items():
        result.add(paths[key], entry)
    result.sharded_dense = {keys[key]: dim for key, dim in catalog.sharded_dense.items()}
    tables = {keys[key]: _table(table, keys, paths[key]) for key, table in catalog.tables.items()}
    result.tables = with_distinct_names(tables)
    result.settings = {
        _text(name, rule): {parameters.get(own) or _text(own, rule): values for own, values in settings.items()}
        for name, settings in catalog.settings.items()
    }
    return result, keys


def _checked_keys(paths: Mapping[str, KeyPath], old: str) -> dict[str, str]:
    origins: dict[str, str] = {}
    for key, path in paths.items():
        if not path:
            raise UsageError(f"Removing {old!r} leaves {key!r} without a name. Give it a new one.")
        if (other := origins.setdefault(key_of(path), key)) != key:
            raise UsageError(f"{other!r} and {key!r} collide: both would become {key_of(path)!r}. Change --rename.")
    return {key: new for new, key in origins.items()}


def _segments(path: KeyPath) -> list[_Segment]:
    return [_Segment(text, level) for level, step in enumerate(path) for text in str(step).split(".")]


def _path(segments: list[_Segment], old: KeyPath) -> KeyPath:
    """A level that is unchanged keeps its type: it may be a list's index."""
    levels = {level: ".".join(s.text for s in group) for level, group in itertools.groupby(segments, lambda s: s.level)}
    return tuple(old[level] if text == str(old[level]) else text for level, text in levels.items())


def _text(name: str, rule: Rule) -> str:
    return ".".join(segment.text for segment in _replaced(_segments((name,)), rule))


def _replaced(segments: list[_Segment], rule: Rule) -> list[_Segment]:
    (old, new), result, index = rule, [], 0
    # New segments stay on the levels of those that they stand in for. Any others go to the deepest.
    aligned = len(old) if len(old) == len(new) else shared_start(old, new)
    while index < len(segments):
        found = segments[index : index + len(old)]
        if [segment.text for segment in found] == old:
            result += [_Segment(text, found[n if n < aligned else -1].level) for n, text in enumerate(new)]
            index += len(old)
        else:
            result.append(segments[index])
            index += 1
    return result


def _followed(path: KeyPath, state: State, table: Table, rule: Rule, parameters: dict[str, str]) -> KeyPath:
    """The optimizer knows the parameter by the end of its key, which a rule such as `model.a=model.b` misses."""
    weight, owner, segments = table.key.split("."), state.owner.split("."), _segments(path)
    shared = shared_start(weight[::-1], owner[::-1])
    renamed = _replaced(
        _segments((".".join(weight[:-shared]), ".".join(weight[-shared:])))[shared == len(weight) :], rule
    )
    parameter = [_Segment(s.text, segments[len(owner) - 1].level) for s in renamed if s.level == 1]
    parameters[".".join(weight[-shared:])] = ".".join(segment.text for segment in parameter)
    name = [_Segment(s.text, segments[len(owner)].level) for s in renamed[-2:-1] if state.fused]
    return _path([*_replaced(segments[: len(owner) - shared], rule), *parameter, *name, segments[-1]], path)


def _table(table: Table, keys: Mapping[str, str], path: KeyPath) -> Table:
    key, record = keys[table.key], table.record
    if key == table.key and not table.id_map and all(keys[state.key] == state.key for state in table.states):
        return table
    states = [replace(s, key=keys[s.key], owner=keys[s.key].rsplit(".", 1 + s.fused)[0]) for s in table.states]
    if "." in key and key != table.key:
        named = record_for(key, unwrapped(str(path[-1])))
        # A flat key does not show where the model's own prefix ends.
        stays = len(path) == 1 and f".{named.module}".endswith(f".{record.module}")
        record = structs.replace(record, name=named.name, module=record.module if stays else named.module)
    id_map = table.id_map and IdMap({name: keys[own] for name, own in table.id_map.keys.items()})
    return replace(table, key=key, record=record, states=tuple(states), id_map=id_map)
