"""Records the dicts and tuples of a state that is taken apart into keys, and builds them again."""

import ast
import collections
import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from ckpt.core.errors import parsing
from ckpt.core.tensors.catalog import DICTS, Globals, IntKey
from ckpt.core.tensors.records import ContainerRecord

PathStep = str | int  # one step of a KeyPath

MODULE_METADATA = "_metadata"  # the attribute in which `Module.state_dict()` records each submodule's version
_FIRST_VERSION = {"version": 1}
_NOTHING: Globals = MappingProxyType({})


def dotted_name(item: Any) -> str:
    """Returns the name by which a pickle, or `allow`, knows a class or a function."""
    named = item if hasattr(item, "__qualname__") else type(item)
    return f"{named.__module__}.{named.__qualname__}"


_BUILT_IN = {dotted_name(kind): kind for kind in (*DICTS, list, tuple)}
_FACTORIES = {dotted_name(kind): kind for kind in (*DICTS, list, tuple, set, bool, int, float, str, collections.deque)}
_SEQUENCE_NAMES = ("builtins.list", "builtins.tuple")


def step_of(key: Any) -> str:
    """Returns the step that a dict's key is in a path."""
    key = _plain_key(key)
    return IntKey(key) if type(key) is int else str(key)


def child_key(key: str, step: PathStep) -> str:
    """Returns the dotted key of a container's child. The top level's key is empty."""
    return f"{key}.{step}" if key else str(step)


def has_storable_keys(mapping: Mapping[Any, Any]) -> bool:
    """Returns whether a dict can be taken apart: each key is a Python literal, and no two have the same text."""
    keys = [_plain_key(key) for key in mapping]
    return all(map(_is_literal, keys)) and len(set(map(str, keys))) == len(keys)


def describe_container(container: Any) -> ContainerRecord | None:
    """Returns the record of a dict, list or tuple that is being taken apart, or None if its paths show all of it."""
    is_mapping = isinstance(container, Mapping)
    keys = [_plain_key(key) for key in container] if is_mapping else list(range(len(container)))
    children = container.values() if is_mapping else container
    has_odd_keys = any(type(key) not in (str, int) for key in keys)
    lists_keys = not keys or has_odd_keys or any(map(_has_no_leaves, children))
    if type(container) in (dict, list) and not lists_keys:
        return None
    factory = container.default_factory if isinstance(container, collections.defaultdict) else None
    record = ContainerRecord(
        type=dotted_name(type(container)),
        default_factory=dotted_name(factory) if factory else "",
        keys=tuple(map(repr, keys)) if lists_keys else None,
    )
    metadata = _metadata_attribute(container)
    return record if metadata is None else with_metadata(record, metadata, keys)


def with_metadata(record: ContainerRecord, metadata: Mapping[Any, Any], keys: Iterable[Any]) -> ContainerRecord:
    """Returns the record of a state dict with this `_metadata` and these keys. Only what JSON can hold is kept."""
    versions = {}
    for module, values in metadata.items():
        if isinstance(values, dict):
            storable = {name: value for name, value in values.items() if _is_json({name: value})}
            if storable != _FIRST_VERSION:
                versions[str(module)] = storable
    modules = tuple(map(str, metadata))
    are_implied = modules == _modules_of(keys)
    return ContainerRecord(record.type, record.default_factory, record.keys, versions, None if are_implied else modules)


def metadata_of(record: ContainerRecord, keys: Iterable[Any]) -> dict[str, dict[str, Any]]:
    """Returns the `_metadata` that a record with `versions` describes, for a state dict with these keys."""
    return _metadata(_modules_of(keys) if record.modules is None else record.modules, record.versions or {})


def recorded_keys(record: ContainerRecord | None) -> dict[str, Any]:
    """Returns the keys that a record lists, in order, by their text."""
    if record is None or record.keys is None:
        return {}
    with parsing("The manifest's record of a dict"):
        keys = dict.fromkeys(ast.literal_eval(text) for text in record.keys)
    return {str(key): key for key in keys}


def recorded_steps(record: ContainerRecord | None) -> list[PathStep]:
    """Returns the steps to the children that a record lists, in order."""
    keys = recorded_keys(record).values()
    if record is not None and record.type in _SEQUENCE_NAMES and all(type(key) is int for key in keys):
        return list(keys)
    return [step_of(key) for key in keys]


def missing_empty_children(
    record: ContainerRecord | None, key: str, containers: Mapping[str, ContainerRecord]
) -> list[PathStep]:
    """Returns the steps to a container's children that no entry shows, since they are empty dicts or hold only such.

    Args:
        record: The container's record, if it has one.
        key: The container's dotted key.
        containers: All records, by their keys.
    """
    children = {step: child_key(key, step) for step in recorded_steps(record)}
    return [step for step, child in children.items() if child != key and _is_without_entries(child, containers)]


def _is_without_entries(key: str, containers: Mapping[str, ContainerRecord]) -> bool:
    """Returns whether the container at a key is recorded as empty, or as holding only such containers."""
    record = containers.get(key)
    if record is None or record.keys is None:
        return False
    return len(missing_empty_children(record, key, containers)) == len(record.keys)


def build_container(
    record: ContainerRecord | None,
    items: Sequence[tuple[PathStep, Any]],
    like: Any = None,
    allow: Globals = _NOTHING,
) -> tuple[Any, bool]:
    """Returns a container as it was saved, and whether it has its saved type.

    Args:
        record: Its record, if it has one.
        items: The step to each child and the child, in the order in which they were saved.
        like: The live container in its place, if there is one.
        allow: The classes that the user trusts. No other class is taken, except from `like`.
    """
    keys = recorded_keys(record)
    if keys:
        positions = {text: position for position, text in enumerate(keys)}
        items = sorted(items, key=lambda item: positions.get(str(item[0]), len(positions)))
    has_indices = any(isinstance(step, int) for step, _ in items)
    kind: Any
    if record is not None:
        kind = _find_class(record.type, like, allow)
    elif items and all(isinstance(step, int) for step, _ in items):
        kind = list
    else:
        kind = dict

    is_sequence = has_indices if kind is None else issubclass(kind, (list, tuple))
    if is_sequence:
        indexed = {int(step): child for step, child in items if str(step).isdecimal()}
        if indexed.keys() == set(range(len(items))):
            return _sequence(kind, [indexed[index] for index in range(len(items))])
        kind = None  # an edit has left gaps, or has given names to the items

    if record is None:
        keys = _keys_like(like, [step for step, _ in items])
    children = {}
    for step, child in items:
        own_key = step.number if isinstance(step, IntKey) else step
        children[keys.get(str(step), own_key)] = child
    container, is_kept = _mapping(kind, record, children, like, allow)
    return _with_module_metadata(container, record, like), is_kept


def _find_class(name: str, like: Any, allow: Globals) -> type | None:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    for kind in (*type(like).__mro__, *allow.values()):
        if isinstance(kind, type) and issubclass(kind, (Mapping, list, tuple)) and dotted_name(kind) == name:
            return kind
    return None


def _sequence(kind: Any, children: list[Any]) -> tuple[Any, bool]:
    if kind is None:
        return tuple(children), False
    try:
        return (kind(*children) if hasattr(kind, "_fields") else kind(children)), True
    except TypeError:  # a named tuple has other fields by now
        return tuple(children), False


def _mapping(
    kind: Any, record: ContainerRecord | None, children: dict[Any, Any], like: Any, allow: Globals
) -> tuple[Any, bool]:
    if kind is None or not hasattr(kind, "__setitem__"):
        return children, False
    if kind is dict:
        return children, True
    try:
        container = kind()
    except TypeError:  # its constructor needs arguments, of which nothing is recorded
        if type(like) is not kind:
            return children, False
        container = copy.copy(like)
    container.clear()
    if record is not None and record.default_factory and isinstance(container, collections.defaultdict):
        factories = {**_FACTORIES, **allow}
        if isinstance(like, collections.defaultdict) and like.default_factory:
            factories.setdefault(record.default_factory, like.default_factory)
        if record.default_factory not in factories:
            return children, False
        container.default_factory = factories[record.default_factory]
    for key, child in children.items():
        container[key] = child
    return container, True


def _keys_like(like: Any, steps: list[PathStep]) -> dict[str, Any]:
    """Returns the keys that the live dict suggests for steps of which only the text is known."""
    if not isinstance(like, Mapping) or not like:
        return {}
    keys: dict[str, Any] = {}
    if all(type(_plain_key(key)) is int for key in like):
        for text in map(str, steps):
            if text.removeprefix("-").isdecimal() and str(int(text)) == text:
                keys[text] = int(text)
    keys.update({str(key): key for key in like})
    for step in steps:
        if isinstance(step, IntKey) and isinstance(keys.get(step), str):  # this one is known to be an integer
            del keys[step]
    return keys


def _with_module_metadata(container: Any, record: ContainerRecord | None, like: Any) -> Any:
    live = _metadata_attribute(like)
    if record is not None and record.versions is not None:
        metadata = metadata_of(record, container) if live is None else _metadata(live, record.versions)
    elif live is not None:
        metadata = copy.deepcopy(live)  # `load_state_dict` writes to it
    else:
        return container
    if type(container) is dict:  # which takes no attributes
        container = collections.OrderedDict(container)
    object.__setattr__(container, MODULE_METADATA, metadata)  # a dict with attribute access would make it a key
    return container


def _metadata_attribute(container: Any) -> dict[Any, Any] | None:
    if not isinstance(container, Mapping):
        return None
    metadata = getattr(container, "__dict__", {}).get(MODULE_METADATA)
    return metadata if isinstance(metadata, dict) else None


def _metadata(modules: Iterable[str], versions: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    metadata: dict[str, dict[str, Any]] = collections.OrderedDict()
    for module in modules:
        metadata[module] = dict(_FIRST_VERSION)
    metadata.update(copy.deepcopy(dict(versions)))
    return metadata


def _modules_of(keys: Iterable[Any]) -> tuple[str, ...]:
    """Returns the names of the modules that hold these keys, each before its children."""
    modules = {"": None}
    for key in keys:
        segments = str(key).split(".")
        for depth in range(1, len(segments)):
            modules[".".join(segments[:depth])] = None
    return tuple(modules)


def _plain_key(key: Any) -> Any:
    return int(key) if isinstance(key, np.integer) else key


def _is_literal(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_literal, key))
    if type(key) is float:
        return math.isfinite(key)
    return key is None or type(key) in (str, int, bool, bytes)


def _is_json(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(type(name) is str and _is_json(item) for name, item in value.items())
    return type(value) not in (tuple, bytes) and _is_literal(value)


def _has_no_leaves(node: Any) -> bool:
    """Returns whether a node is an empty dict, or holds nothing but such."""
    if isinstance(node, Mapping):
        return all(map(_has_no_leaves, node.values()))
    return isinstance(node, (list, tuple)) and len(node) > 0 and all(map(_has_no_leaves, node))
