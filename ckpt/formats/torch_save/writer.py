"""Turns a catalog into the nested object of one `torch.save` file."""

from typing import Any

import numpy as np

from ckpt.core.arrays import DTYPE_NAMES
from ckpt.core.catalog import Catalog, Globals, Value
from ckpt.core.context import Context
from ckpt.core.errors import some
from ckpt.core.notes import Note
from ckpt.core.tensors import ArrayTensor
from ckpt.formats.codecs.trees import map_leaves, nest
from ckpt.formats.codecs.unpickle import ForbiddenGlobalError
from ckpt.formats.source import Source
from ckpt.formats.torch_save.objects import Pickler, in_memory


def torch_tree(catalog: Catalog, source: Source, allow: Globals) -> tuple[Any, list[Note]]:
    """Returns the object to pickle, and notes. Each key that a `dropped` note names is left out of it."""
    notes: list[Note] = []
    leaves: dict[str, Any] = dict(catalog.entries)
    with Context() as context:
        for key, value in catalog.values().items():
            leaves[key], problem = _portable(notes, key, value, allow, context)
            if problem:
                notes.append(
                    Note("dropped", key, f"torch.load(weights_only=True) would refuse {problem}; --to dcp keeps it")
                )
                del leaves[key]
    return nest({path: leaves[key] for key, path in catalog.paths.items() if key in leaves}), notes


def _portable(notes: list[Note], key: str, value: Value, allow: Globals, context: Context) -> tuple[Any, str]:
    """The value as `weights_only` takes it, or the reason why it would not."""
    from_numpy = []

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, (np.ndarray, np.generic)) or leaf.dtype.name not in DTYPE_NAMES:
            return leaf
        from_numpy.append(leaf)
        return ArrayTensor(leaf.astype(leaf.dtype.newbyteorder("="))) if isinstance(leaf, np.ndarray) else leaf.item()

    try:
        tree = map_leaves(in_memory(value.decode(context.reader, allow), context), convert)
    except ForbiddenGlobalError:
        return None, "a class that it uses"
    pickler = Pickler()
    pickler.dump(tree)
    if from_numpy and not pickler.foreign:
        notes.append(Note("changed", key, "numpy arrays became tensors and numpy numbers Python's, for weights_only"))
    return tree, some(sorted(pickler.foreign))
