"""Gives an edited catalog the structure of its source again, and notes what an output cannot keep of it."""

import collections
from collections.abc import Mapping
from typing import Any

from ckpt.core.catalog import Catalog, KeyPath, key_of
from ckpt.core.errors import some
from ckpt.core.notes import Note
from ckpt.core.tensors import DerivedTensor
from ckpt.formats.codecs.trees import DICTS, nest
from ckpt.formats.codecs.unsupported import refuse_unsupported
from ckpt.formats.source import Source
from ckpt.formats.structure import MODULE_METADATA, TOP_LEVEL, Container


def structure_notes(catalog: Catalog, source: Source) -> list[Note]:
    """Returns notes on what DCP and safetensors cannot keep of the source's structure.

    It also refuses an entry that cannot be read, which safetensors would drop as if it were a plain value.
    """
    refuse_unsupported(catalog)
    structure = source.structure
    if not structure.containers and not structure.is_wrapped:
        return []
    origins = _origins(catalog, source)
    notes = _tensor_notes(origins, source)
    if structure.is_wrapped:
        notes += [Note("changed", key_of(path), "the saved object has no keys of its own to go by") for path in origins]
    for path in _parents(origins):
        if path in structure.containers:
            notes += _attribute_notes(path, structure.containers[path], "only a torch.save file has a place for")
    return notes


def restructure(leaves: Mapping[KeyPath, Any], catalog: Catalog, source: Source) -> tuple[Any, list[Note]]:
    """Returns the nested object with the containers of the source, and notes on those that could not be kept.

    Args:
        leaves: What to put at the paths of the catalog.
        catalog: The source's catalog after any edits.
        source: The checkpoint that was read.
    """
    structure = source.structure
    origins = {path: origin for path, origin in _origins(catalog, source).items() if path in leaves}
    notes = _tensor_notes(origins, source)
    if structure.is_wrapped and list(leaves) == [TOP_LEVEL]:
        return leaves[TOP_LEVEL], notes
    models = _models(origins, structure.containers)
    kept = set()

    def finish(path: KeyPath, built: Any) -> Any:
        if path not in models:
            return built
        container = structure.containers[models[path]]
        if isinstance(built, list) and container.kind in (list, tuple):
            return container.kind(built)
        if isinstance(built, list) or container.kind not in DICTS or container.kind is collections.defaultdict:
            message = f"the {container.kind.__name__} became a {type(built).__name__}"
            notes.append(Note("changed", key_of(path), message))
            return built
        result = container.kind(built)
        for name, value in container.attributes.items():
            if name == MODULE_METADATA and isinstance(value, dict):
                value = _follow_renames(value, _renames(origins, path, models[path]))
            vars(result)[name] = value
        kept.add(models[path])
        return result

    tree = nest(leaves, finish)
    for path in _parents(origins):
        if path in structure.containers and path not in kept:
            notes += _attribute_notes(path, structure.containers[path], "the edits leave no place for")
    return tree, notes


def _origins(catalog: Catalog, source: Source) -> dict[KeyPath, KeyPath]:
    """Returns the path that each entry had in the source, by its path now. Entries that are new are left out."""
    stored = source.catalog
    stored_keys = {id(entry): key for key, entry in stored.entries.items()}
    origins = {}
    for key, entry in catalog.entries.items():
        while isinstance(entry, DerivedTensor):
            entry = entry.source
        stored_key = stored_keys.get(id(entry), key)
        if stored_key in stored.paths:
            origins[catalog.paths[key]] = stored.paths[stored_key]
    return origins


def _parents(origins: Mapping[KeyPath, KeyPath]) -> list[KeyPath]:
    """Returns the paths of the source's containers that hold any of these entries."""
    parents: dict[KeyPath, None] = {}
    for origin in origins.values():
        for depth in range(len(origin)):
            parents[origin[:depth]] = None
    return list(parents)


def _models(origins: Mapping[KeyPath, KeyPath], containers: Mapping[KeyPath, Container]) -> dict[KeyPath, KeyPath]:
    """Returns which of the source's containers each new one is modelled on.

    A rename may remove levels, so paths are lined up at their ends. Where it merges containers, one that has
    attributes wins.
    """
    models: dict[KeyPath, KeyPath] = {}
    for path, origin in origins.items():
        for levels in range(1, min(len(path), len(origin)) + 1):
            model = origin[:-levels]
            if model not in containers:
                continue
            chosen = models.setdefault(path[:-levels], model)
            if containers[model].attributes and not containers[chosen].attributes:
                models[path[:-levels]] = model
    if () in containers:
        models.setdefault((), ())
    return models


def _renames(origins: Mapping[KeyPath, KeyPath], parent: KeyPath, model: KeyPath) -> dict[str, str]:
    """Returns the new name of each entry that lies directly in a container, by its old name."""
    return {
        str(origin[-1]): str(path[-1])
        for path, origin in origins.items()
        if path[:-1] == parent and origin[:-1] == model
    }


def _follow_renames(metadata: dict[Any, Any], renames: Mapping[str, str]) -> dict[Any, Any]:
    """Returns `_metadata`, which goes by the names of modules, with each module named as its tensors now are."""
    if all(old == new for old, new in renames.items()):
        return metadata
    moved: dict[tuple[str, ...], dict[tuple[str, ...], None]] = {}
    for old, new in renames.items():
        old_parts = tuple(old.split("."))
        new_parts = tuple(new.split("."))
        for levels in range(1, min(len(old_parts), len(new_parts)) + 1):
            moved.setdefault(old_parts[:-levels], {})[new_parts[:-levels]] = None
    result: dict[Any, Any] = collections.OrderedDict()
    for module, versions in metadata.items():
        parts = tuple(str(module).split(".")) if module else ()
        # A module without tensors follows the nearest parent that has some.
        depth = len(parts)
        while depth > 0 and parts[:depth] not in moved:
            depth -= 1
        for parent in moved.get(parts[:depth], [()]):
            name = ".".join((*parent, *parts[depth:]))
            if depth == len(parts) or name not in result:
                result[name] = versions
    return result


def _tensor_notes(origins: Mapping[KeyPath, KeyPath], source: Source) -> list[Note]:
    notes = []
    for path, origin in origins.items():
        extras = source.structure.tensor_extras.get(key_of(origin))
        if extras:
            notes.append(Note("changed", key_of(path), f"it is a plain tensor now, without {some(extras)}"))
    return notes


def _attribute_notes(path: KeyPath, container: Container, reason: str) -> list[Note]:
    lost = list(container.notable_attributes())
    if not lost:
        return []
    message = f"{reason} the state dict's {some(lost, 3)}, where modules record their versions"
    return [Note("skipped", key_of(path), message)]
