"""Nests a catalog's entries for `torch.save`, and notes what an output cannot keep of the source's structure."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from ckpt.core.errors import UsageError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog, IntKey, KeyPath, key_of
from ckpt.core.tensors.lazy import DerivedTensor
from ckpt.core.tensors.records import ContainerRecord
from ckpt.formats.codecs.unsupported import refuse_unsupported
from ckpt.formats.source import Source
from ckpt.formats.structure import TOP_LEVEL
from ckpt.tables.table import TableCatalog
from ckpt.transforms.keys.containers import PathStep, build_container, missing_empty_children


def structure_notes(catalog: Catalog, source: Source) -> list[Note]:
    """Returns notes on what DCP and safetensors cannot keep of the source's structure.

    It also refuses an entry that cannot be read, which safetensors would drop as if it were a plain value.
    """
    refuse_unsupported(catalog)
    notes = _notes_on_extras(catalog, source)
    if source.structure.is_wrapped:
        notes += [Note("changed", key, "the saved object has no keys of its own to go by") for key in catalog.entries]
    return notes


def is_bare_value(catalog: Catalog, source: Source) -> bool:
    """Returns whether a catalog is just a saved object that had no keys, such as one tensor."""
    return source.structure.is_wrapped and list(catalog.paths.values()) == [TOP_LEVEL]


def restructure(leaves: Mapping[KeyPath, Any], catalog: TableCatalog, source: Source) -> tuple[Any, list[Note]]:
    """Returns the nested object with the recorded containers, and notes on those that could not be kept.

    Args:
        leaves: What to put at the paths of the catalog.
        catalog: The source's catalog after any edits.
        source: The checkpoint that was read.
    """
    notes = _notes_on_extras(catalog, source)
    if is_bare_value(catalog, source) and leaves:
        return leaves[TOP_LEVEL], notes
    nester = _Nester(catalog.containers)
    tree = nester.build((), leaves)
    for key, record in catalog.containers.items():
        if record.versions and key not in nester.built:
            message = f"the keys are flat, so the _metadata of {some(map(repr, record.versions), 3)} has no place"
            notes.append(Note("skipped", key, f"{message}; ckpt.load still finds these modules' versions"))
    return tree, [*notes, *nester.notes]


class _Nester:
    """Builds only the containers that `torch.load(weights_only=True)` takes. The manifest remembers the others."""

    def __init__(self, containers: Mapping[str, ContainerRecord]) -> None:
        self._containers = containers
        self.built: set[str] = set()
        self.notes: list[Note] = []

    def build(self, path: KeyPath, below: Mapping[KeyPath, Any]) -> Any:
        """Returns what lies at a path. `below` has its leaves, by the rest of their paths."""
        if () in below:
            if len(below) > 1:
                raise UsageError(f"{key_of(path)!r} is both a value and the parent of other keys. Rename one of them.")
            return below[()]
        key = key_of(path)
        record = None if path == ("",) else self._containers.get(key)  # the empty key is the top level's
        # The steps IntKey(1) and "1" are equal, so children go by the keys that the dict will have.
        children: dict[PathStep, tuple[PathStep, dict[KeyPath, Any]]] = {}
        for rest, leaf in below.items():
            children.setdefault(_own_key(rest[0]), (rest[0], {}))[1][rest[1:]] = leaf
        for step in missing_empty_children(record, key, self._containers):
            children.setdefault(_own_key(step), (step, {}))
        items = [(step, self.build((*path, step), leaves)) for step, leaves in children.values()]

        saved_type = record.type if record else "builtins.list"  # without a record, only a list can be lost
        is_defaultdict = saved_type == "collections.defaultdict"
        if record and is_defaultdict:
            record = structs.replace(record, type="builtins.dict")
        container, is_kept = build_container(record, items)
        if is_defaultdict or not is_kept:
            message = f"the {saved_type.rpartition('.')[2]} became a {type(container).__name__}"
            self.notes.append(Note("changed", key, message))
        self.built.add(key)
        return container


def _own_key(step: PathStep) -> PathStep:
    return step.number if isinstance(step, IntKey) else step


def _notes_on_extras(catalog: Catalog, source: Source) -> list[Note]:
    structure = source.structure
    if not structure.tensor_extras and not structure.container_extras:
        return []
    stored_keys = _stored_keys(catalog, source)
    notes = []
    for key, stored_key in stored_keys.items():
        extras = structure.tensor_extras.get(stored_key)
        if extras:
            notes.append(Note("changed", key, f"it is a plain tensor now, without {some(extras)}"))
    for key, extras in structure.container_extras.items():
        if not key or any(stored_key.startswith(f"{key}.") for stored_key in stored_keys.values()):
            name = key.encode(errors="backslashreplace").decode()  # the manifest's JSON takes no lone surrogates
            notes.append(Note("skipped", name, f"the dict is written without {some(extras, 3)}"))
    return notes


def _stored_keys(catalog: Catalog, source: Source) -> dict[str, str]:
    """Returns the key that each entry had in the source, by its key now."""
    by_entry = {id(entry): key for key, entry in source.catalog.entries.items()}
    stored_keys = {}
    for key, entry in catalog.entries.items():
        while isinstance(entry, DerivedTensor):
            entry = entry.source
        stored_keys[key] = by_entry.get(id(entry), key)
    return stored_keys
