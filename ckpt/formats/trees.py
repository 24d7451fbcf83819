"""Walks unpickled objects, which may be nested absurdly, shared exponentially, or circular."""

import collections
from collections.abc import Callable
from typing import Any

from ckpt.formats.standins import NumpyValue

MAX_DEPTH = 100
MAX_NODES = 5_000_000
_SEQUENCES = (list, tuple, set, frozenset)


def check_tree(root: Any) -> None:
    """Refuses a tree past the limits, in time proportional to its distinct objects."""
    sizes: dict[int, int] = {}

    def count(node: Any, depth: int) -> int:
        if not isinstance(node, (dict, collections.deque, *_SEQUENCES)):
            return 1
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests past the limit of {MAX_DEPTH} levels")
        if id(node) not in sizes:
            children = node.values() if isinstance(node, dict) else node
            sizes[id(node)] = 1 + sum(count(child, depth + 1) for child in children)
        return sizes[id(node)]

    if count(root, 0) > MAX_NODES:
        raise ValueError(f"it holds more than the limit of {MAX_NODES:,} objects")


def map_leaves(node: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy with each leaf converted. Containers keep their types, and named tuples count as leaves."""
    kind = type(node)
    if kind in _SEQUENCES:
        return kind(map_leaves(child, convert) for child in node)
    if kind is collections.deque:
        return kind((map_leaves(child, convert) for child in node), node.maxlen)
    if kind in (dict, collections.OrderedDict, collections.Counter):
        return kind({key: map_leaves(child, convert) for key, child in node.items()})
    return convert(node.array if kind is NumpyValue else node)
