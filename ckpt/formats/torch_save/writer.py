"""Turns a catalog into the nested object of one `torch.save` file."""

import collections
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt.core.arrays import DTYPE_NAMES
from ckpt.core.catalog import Catalog, Globals, KeyPath, key_of
from ckpt.core.context import Context
from ckpt.core.errors import UnsupportedError, some
from ckpt.core.notes import Note
from ckpt.core.tensors import ArrayTensor
from ckpt.formats.codecs.trees import map_leaves
from ckpt.formats.codecs.unpickle import ForbiddenGlobalError
from ckpt.formats.restructure import restructure
from ckpt.formats.source import Source
from ckpt.formats.structure import Container, Structure
from ckpt.formats.torch_save.objects import Pickler, in_memory


def torch_tree(catalog: Catalog, source: Source, allow: Globals) -> tuple[Any, list[Note]]:
    """Returns the object to pickle, and notes. Each key that a `dropped` note names is left out of it."""
    notes: list[Note] = []
    leaves: dict[KeyPath, Any] = {catalog.paths[key]: entry for key, entry in catalog.entries.items()}
    with Context() as context:
        for key, value in catalog.values().items():
            path = catalog.paths[key]
            try:
                tree = in_memory(value.decode(context.reader, allow), context)
            except ForbiddenGlobalError:
                refused = "a class that it uses"
            else:
                leaves[path], changes = _for_weights_only(tree)
                refused = _refused_types(leaves[path])
            if refused:
                message = f"torch.load(weights_only=True) would refuse {refused}; --to dcp keeps it"
                notes.append(Note("dropped", key, message))
                del leaves[path]
            else:
                notes += [Note("changed", key, f"{change}, for weights_only") for change in changes]
    structure, attribute_notes = _without_refused_attributes(source.structure)
    tree, container_notes = restructure(leaves, catalog, replace(source, structure=structure))
    return tree, [*notes, *attribute_notes, *container_notes]


def _for_weights_only(tree: Any) -> tuple[Any, list[str]]:
    """Returns a value with the types replaced that `weights_only` has a near equal of, and what was replaced."""
    changes = {}

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, (np.ndarray, np.generic)) or leaf.dtype.name not in DTYPE_NAMES:
            return leaf
        changes["numpy"] = "numpy arrays became tensors and numpy numbers Python's"
        if isinstance(leaf, np.ndarray):
            return ArrayTensor(leaf.astype(leaf.dtype.newbyteorder("=")))
        return leaf.item()

    if type(tree) is collections.defaultdict:
        changes["defaultdict"] = "the defaultdict became a dict"
        tree = dict(tree)
    tree = map_leaves(tree, convert)
    return tree, list(changes.values())


def _refused_types(tree: Any) -> str:
    """Returns the types in a value that `weights_only` would refuse, as text that is empty if there are none."""
    pickler = Pickler()
    pickler.dump(tree)
    return some(sorted(pickler.foreign))


def _without_refused_attributes(structure: Structure) -> tuple[Structure, list[Note]]:
    containers = {}
    notes = []
    for path, container in structure.containers.items():
        attributes = {}
        for name, value in container.attributes.items():
            try:
                refused = _refused_types(value)
            except UnsupportedError:  # it holds stand-ins, such as those for tensors
                refused = "it as it was read"
            if refused:
                message = f"its attribute {name} is left out, as torch.load(weights_only=True) would refuse {refused}"
                notes.append(Note("skipped", key_of(path), message))
            else:
                attributes[name] = value
        containers[path] = Container(container.kind, attributes)
    return replace(structure, containers=containers), notes
