"""Turns a catalog into the nested object of one `torch.save` file."""

import collections
from typing import Any

import numpy as np

from ckpt.core.arrays import DTYPE_NAMES
from ckpt.core.errors import some
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Globals, KeyPath
from ckpt.core.tensors.lazy import ArrayTensor
from ckpt.formats.codecs.objects import Pickler, in_memory
from ckpt.formats.codecs.trees import map_leaves
from ckpt.formats.codecs.unpickle import ForbiddenGlobalError
from ckpt.formats.restructure import restructure
from ckpt.formats.source import Source
from ckpt.tables.table import TableCatalog


def torch_tree(catalog: TableCatalog, source: Source, allow: Globals) -> tuple[Any, list[Note]]:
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
    tree, container_notes = restructure(leaves, catalog, source)
    return tree, [*notes, *container_notes]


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
