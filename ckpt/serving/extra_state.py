"""Puts a module's extra state together again, where a save has taken a dict or a list of it apart."""

from collections.abc import Mapping
from typing import Any

import torch

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Value
from ckpt.engine.ranks.team import Team
from ckpt.live.compat.torch_modules import EXTRA_STATE
from ckpt.live.tensors import as_torch
from ckpt.live.values import decode
from ckpt.tables.keys import KeyPairs, top_names
from ckpt.training.loading.saved_state import SavedLeaf, SavedNode, SavedState, path_after
from ckpt.transforms.keys.containers import build_container


def saved_extra_states(checkpoint: Checkpoint, dense: Mapping[str, Any]) -> dict[str, SavedNode]:
    """Returns what is saved of each extra state that is no tensor here, by its key in the model's state dict."""
    keys = [key for key, value in dense.items() if key.endswith(EXTRA_STATE) and not isinstance(value, torch.Tensor)]
    if not keys:
        return {}
    nodes: dict[str, SavedNode] = {}
    for path, key in SavedState(checkpoint.catalog, checkpoint, Team()).root.leaves:
        segments = key.split(".")
        if EXTRA_STATE in segments:
            depth = segments.index(EXTRA_STATE) + 1
            owner = ".".join(segments[:depth])
            nodes.setdefault(owner, SavedNode(owner)).leaves.append(SavedLeaf(path_after(path, depth), key))
    pairs = KeyPairs(nodes, keys, top_names(checkpoint.catalog.paths))
    return {key: nodes[saved] for key in keys if (saved := pairs.saved_key(key))}


def read_extra_state(saved: SavedNode, like: Any, checkpoint: Checkpoint, context: Context) -> Any:
    """Returns what was saved at a place.

    Args:
        like: What the model has there now, or None. It gives a container its class, and a tensor its device.
    """
    entry = checkpoint.catalog.entries.get(saved.own_leaf or "")
    if isinstance(entry, Value):
        return decode(entry, checkpoint.allow)
    if entry is not None:
        tensor = as_torch(entry.numpy(context))
        context.reader.settle()
        return tensor.to(like.device) if isinstance(like, torch.Tensor) and not like.is_meta else tensor
    items = [
        (step, read_extra_state(child, _child_of(like, step), checkpoint, context))
        for step, _, child in saved.children()
    ]
    container, _ = build_container(checkpoint.catalog.containers.get(saved.key), items, like, checkpoint.allow)
    return container


def _child_of(container: Any, step: str | int) -> Any:
    if isinstance(container, Mapping):
        return container.get(step)
    if isinstance(container, (list, tuple)) and isinstance(step, int) and step < len(container):
        return container[step]
    return None
