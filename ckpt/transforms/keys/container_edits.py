"""Makes the records of containers follow their entries through edits that drop or rename keys."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from ckpt.core.tensors.catalog import IntKey, KeyPath, key_of
from ckpt.core.tensors.records import ContainerRecord
from ckpt.tables.keys import keys_below, shared_start
from ckpt.transforms.keys.containers import (
    PathStep,
    child_key,
    metadata_of,
    recorded_keys,
    recorded_steps,
    with_metadata,
)

Containers = Mapping[str, ContainerRecord]


def containers_of(containers: Containers, keys: Collection[str]) -> dict[str, ContainerRecord]:
    """Returns the records without those that the entries contradict: an empty dict that is an entry, or has some."""
    sorted_keys = sorted(keys) if containers else []
    kept = {}
    for key, record in containers.items():
        if record.keys == () and keys_below(sorted_keys, key):
            kept[key] = structs.replace(record, keys=None)
        elif record.keys != () or key not in keys:
            kept[key] = record
    return kept


def empty_dicts(containers: Containers, paths: Mapping[str, KeyPath]) -> dict[str, KeyPath]:
    """Returns the path of each empty dict that only its record shows, by its key. Edits treat these as entries."""
    if not any(record.keys == () for record in containers.values()):
        return {}
    known = {key_of(path[:depth]): path[:depth] for path in paths.values() for depth in range(len(path))}
    # A parent's key is shorter than its children's, so its path is known by the time that they need it.
    for key in sorted(containers, key=len):
        parent = known.setdefault(key, (key,) if key else ())
        for step in recorded_steps(containers[key]):
            known.setdefault(child_key(key, step), (*parent, step))
    return {key: known[key] for key, record in containers.items() if key and record.keys == () and key not in paths}


@dataclass
class _Merged:
    """A container after the edits. A rename may have put together several that were apart.

    Attributes:
        sources: By the key of each container that it comes from, the new step of each child by its old step's text.
        steps: The step to each of its children, and whether any entry lies at or below that.
    """

    sources: dict[str, dict[str, PathStep]] = field(default_factory=dict)
    steps: dict[PathStep, bool] = field(default_factory=dict)


def follow_edits(
    containers: Containers,
    old_paths: Mapping[str, KeyPath],
    new_paths: Mapping[str, KeyPath],
    rename_text: Callable[[str], str] = str,
) -> dict[str, ContainerRecord]:
    """Returns the records of the containers that are left after an edit, by their new keys.

    Args:
        containers: The records before the edit.
        old_paths: The path that each entry had, and each of the `empty_dicts`.
        new_paths: The new path of each that is left, by its old key.
        rename_text: Gives a container's new key from its old one. It is for flat paths, which show no containers.
    """
    if not containers:
        return {}
    old_keys = set(containers)
    for key, record in containers.items():
        old_keys.update(child_key(key, step) for step in recorded_steps(record))
    is_flat = all(len(path) == 1 for key, path in old_paths.items() if key not in containers)
    new_keys = set(map(rename_text, old_keys)) if is_flat else set()

    result = {}
    merged: dict[str, _Merged] = {}
    for key, new in new_paths.items():
        old = old_paths[key]
        if is_flat:
            old = _nested(key_of(old), old_keys)
            new = _nested(key_of(new), new_keys)
        is_empty_dict = key in containers and containers[key].keys == ()
        if is_empty_dict:
            result[key_of(new)] = containers[key]
        # A rename may remove levels, so the paths are lined up at their ends, from where they start to differ.
        same = shared_start([str(step) for step in old], [str(step) for step in new])
        for depth, step in enumerate(new):
            old_depth = depth if depth < same else max(depth, depth + len(old) - len(new))
            container = merged.setdefault(key_of(new[:depth]), _Merged())
            container.steps[step] = container.steps.get(step, False) or not is_empty_dict
            if old_depth < len(old):
                container.sources.setdefault(key_of(old[:old_depth]), {})[str(old[old_depth])] = step

    for key, container in merged.items():
        followed = _record_of(container, containers)
        if followed != ContainerRecord():
            result[key] = followed
    return result


def _nested(key: str, parents: Collection[str]) -> KeyPath:
    """Returns the path of a flat key, with a step ending at each of these keys that it continues."""
    steps = []
    start = 0
    for position, character in enumerate(key):
        if character == "." and key[:position] in parents:
            steps.append(key[start:position])
            start = position + 1
    return (*steps, key[start:])


def _record_of(container: _Merged, containers: Containers) -> ContainerRecord:
    records = {key: containers[key] for key in container.sources if key in containers}
    state_dicts = {key: record for key, record in records.items() if record.versions is not None}
    has_empty_dict = not all(container.steps.values())
    is_list = all(isinstance(step, int) for step in container.steps)
    default = ContainerRecord("builtins.list" if is_list and has_empty_dict else "builtins.dict")
    record = next(iter((state_dicts or records).values()), default)
    if has_empty_dict or record.keys is not None:
        record = structs.replace(record, keys=tuple(map(repr, _keys_of(container, records))))
    if not state_dicts:
        return record
    metadata: dict[str, Any] = {}
    for key, own in state_dicts.items():
        renames = {old: str(new) for old, new in container.sources[key].items()}
        metadata.update(_renamed_metadata(metadata_of(own, renames), renames))
    return with_metadata(record, metadata, container.steps)


def _keys_of(container: _Merged, records: Containers) -> list[Any]:
    """Returns a container's keys in their old order. Each has its old type unless it was renamed."""
    keys = {}
    for source, record in records.items():
        new_steps = container.sources[source]
        for text, key in recorded_keys(record).items():
            if text in new_steps:
                step = new_steps[text]
                keys[str(step)] = key if str(step) == text else step
    for step in container.steps:
        keys.setdefault(str(step), step.number if isinstance(step, IntKey) else step)
    return list(keys.values())


def _renamed_metadata(metadata: dict[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    """Returns `_metadata`, which goes by the names of modules, with each module named as its tensors now are."""
    if all(old == new for old, new in renames.items()):
        return metadata
    moved: dict[tuple[str, ...], dict[tuple[str, ...], None]] = {}
    for old, new in renames.items():
        old_parts = tuple(old.split("."))
        new_parts = tuple(new.split("."))
        for levels in range(1, min(len(old_parts), len(new_parts)) + 1):
            moved.setdefault(old_parts[:-levels], {})[new_parts[:-levels]] = None
    result: dict[str, Any] = {}
    for module, versions in metadata.items():
        parts = tuple(module.split(".")) if module else ()
        # A module without tensors follows the nearest parent that has some.
        depth = len(parts)
        while depth > 0 and parts[:depth] not in moved:
            depth -= 1
        parents: Iterable[tuple[str, ...]] = moved.get(parts[:depth], [()])
        for parent in parents:
            name = ".".join((*parent, *parts[depth:]))
            if depth == len(parts) or name not in result:
                result[name] = versions
    return result
