"""Takes a saved object apart by DCP's rule, so that its keys are the ones that `dcp.save` would give."""

from collections.abc import Iterator
from typing import Any

from ckpt.core.catalog import KeyPath, key_of
from ckpt.formats.codecs.standins import PARAMETER, View
from ckpt.formats.codecs.trees import IntKey, map_leaves, only_scalars
from ckpt.formats.codecs.unsupported import Unsupported
from ckpt.formats.structure import TOP_LEVEL, Container, Structure
from ckpt.formats.torch_save.sharded_standins import LocalShards

Leaves = list[tuple[KeyPath, Any]]


def flatten(tree: Any) -> tuple[Leaves, Structure]:
    """Returns the leaves of an unpickled object with their paths, and what it takes to put them together again."""
    containers: dict[KeyPath, Container] = {}

    def walk(path: KeyPath, node: Any) -> Iterator[tuple[KeyPath, Any]]:
        containers[path] = Container.of(node)
        for step, child in _children(node):
            if _is_taken_apart(child):
                yield from walk((*path, step), child)
            else:
                yield (*path, step), child

    if type(tree) is tuple:  # taken apart only at the top, as in `torch.save((model, optimizer), path)`
        is_wrapped = not _is_taken_apart(list(tree))
    elif isinstance(tree, dict) and not tree:
        is_wrapped = False
    else:
        is_wrapped = not _is_taken_apart(tree)
    leaves: Leaves = [(TOP_LEVEL, tree)] if is_wrapped else list(walk((), tree))
    extras = {key_of(path): _tensor_extras(leaf) for path, leaf in leaves}
    return leaves, Structure(containers, is_wrapped, {key: names for key, names in extras.items() if names})


def _children(node: Any) -> Iterator[tuple[str | int, Any]]:
    if not isinstance(node, dict):
        yield from enumerate(node)
        return
    for name, child in node.items():
        yield (IntKey(name) if type(name) is int else name), child


def _is_taken_apart(node: Any) -> bool:
    """Returns whether the children of a node become entries. Otherwise the node is one entry, and is kept whole."""
    if type(node) is list:
        if only_scalars(node):
            return False
        return any(isinstance(item, (View, LocalShards, Unsupported, dict)) or _is_taken_apart(item) for item in node)
    if not isinstance(node, dict) or not node:
        return False
    # The keys 1 and "1" would give their entries one name.
    return all(type(name) in (str, int) for name in node) and len(set(map(str, node))) == len(node)


def _tensor_extras(leaf: Any) -> tuple[str, ...]:
    """Returns what the tensors in a leaf had beyond their values."""
    extras: dict[str, None] = {}

    def collect(node: Any) -> None:
        if isinstance(node, View):
            extras.update(dict.fromkeys(node.extras))

    map_leaves(leaf, collect)
    if not isinstance(leaf, View):
        extras.pop(PARAMETER, None)
    return tuple(extras)
