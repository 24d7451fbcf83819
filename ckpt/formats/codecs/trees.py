"""Walks unpickled objects, which may be nested absurdly, shared exponentially, or circular."""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ckpt.core.catalog import KeyPath
from ckpt.core.errors import UsageError
from ckpt.formats.codecs.standins import NumpyValue

MAX_DEPTH = 100
MAX_NODES = 5_000_000
_SEQUENCES = (list, tuple, set, frozenset)


class IntKey(str):
    """A dict's integer key within a path, where a bare integer means a list's index."""

    @property
    def number(self) -> int:
        return int(self)


def int_key_steps(path: KeyPath) -> list[int]:
    return [index for index, step in enumerate(path) if isinstance(step, IntKey)]


def with_int_keys(path: KeyPath, steps: Collection[int]) -> KeyPath:
    return tuple(IntKey(int(step)) if index in steps else step for index, step in enumerate(path))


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


def nest(leaves: Mapping[KeyPath, Any]) -> Any:
    """The dicts and lists that these paths describe. A list with gaps, which edits may leave, becomes a dict."""
    children: dict[str | int, dict[KeyPath, Any]] = {}
    for path, leaf in leaves.items():
        if not path:
            if len(leaves) > 1:
                raise UsageError("One key is both a value and the parent of other keys. Rename one of them.")
            return leaf
        children.setdefault(path[0], {})[path[1:]] = leaf
    if children and set(children) == set(range(len(children))):
        return [nest(children[index]) for index in range(len(children))]
    return {step.number if isinstance(step, IntKey) else step: nest(below) for step, below in children.items()}
