"""Walks nested dicts and lists. Unpickled ones may be very deep, shared many times over, or circular."""

import collections
from collections.abc import Callable, Collection
from typing import Any

from ckpt.core.errors import LimitError, UnsupportedError, check_limit
from ckpt.core.tensors.catalog import DICTS, IntKey, KeyPath
from ckpt.formats.codecs.calls import Call
from ckpt.formats.codecs.numpy_standins import resolved

MAX_DEPTH = 100
MAX_REPEATS = 50_000_000
_SEQUENCES = (list, tuple, set, frozenset)
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def int_key_steps(path: KeyPath) -> list[int]:
    """Returns the positions in a path that are integer keys of a dict."""
    return [index for index, step in enumerate(path) if isinstance(step, IntKey)]


def with_int_keys(path: KeyPath, steps: Collection[int]) -> KeyPath:
    """Returns the path with the steps at these positions marked as integer keys."""
    return tuple(IntKey(int(step)) if index in steps else step for index, step in enumerate(path))


def only_scalars(values: Collection[Any]) -> bool:
    """Returns whether all values are numbers, text or None. It is fast enough for a list of millions."""
    return _SCALARS.issuperset(map(type, values))


def check_tree(root: Any, what: object) -> None:
    """Refuses a tree that could not be walked, in time proportional to its distinct objects.

    A container that is referred to from several places is copied to each, so those copies are limited. The objects
    that the file really holds are not.
    """
    sizes: dict[int, int | None] = {}  # None while a container's own children are being counted
    repeats = 0

    def count(node: Any, depth: int) -> int:
        nonlocal repeats
        if not isinstance(node, dict) and type(node) not in (*_SEQUENCES, collections.deque):
            return 1
        if id(node) in sizes:
            size = sizes[id(node)]
            if size is None:
                raise UnsupportedError(
                    f"{what} has a {type(node).__name__} that contains itself, which is not supported. "
                    "Save it without that reference."
                )
            repeats += size
            return size
        if depth > MAX_DEPTH:
            raise too_deep(what)
        sizes[id(node)] = None
        children = node.values() if isinstance(node, dict) else node
        size = 1 + len(children)
        if not only_scalars(children):
            size = 1 + sum(count(child, depth + 1) for child in children)
        sizes[id(node)] = size
        return size

    count(root, 0)
    check_limit(what, "objects in repeated references to the same containers", repeats, MAX_REPEATS)


def too_deep(what: object) -> LimitError:
    """Returns the error for nesting past the limit."""
    return LimitError(f"{what} nests past the limit of {MAX_DEPTH} levels. Save it with fewer levels.")


def map_leaves(node: Any, convert: Callable[[Any], Any]) -> Any:
    """Returns a copy with each leaf converted, also in the keys of dicts and in the arguments and state of calls.

    Containers keep their types, what is shared stays shared, and named tuples count as leaves. Numbers and text are
    not converted, since a list of them may be very long.
    """
    return _Mapper(convert).copy(node)


class _Mapper:
    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        self._copies: dict[int, tuple[Any, Any]] = {}  # the original is kept too, so that its id stays its own

    def copy(self, node: Any) -> Any:
        if type(node) in _SCALARS:
            return node
        if id(node) not in self._copies:
            self._copies[id(node)] = (node, self._new_copy(node))
        return self._copies[id(node)][1]

    def _new_copy(self, node: Any) -> Any:
        kind: Any = type(node)
        if kind in _SEQUENCES:
            return kind(node) if only_scalars(node) else kind(map(self.copy, node))
        if kind is collections.deque:
            return kind(map(self.copy, node), node.maxlen)
        if isinstance(node, Call):
            return self._call(node, node)
        if not isinstance(node, dict):
            return self._convert(resolved(node))
        if kind not in DICTS:
            return self._call(node, Call.of_dict(node))
        items = {self.copy(key): self.copy(child) for key, child in node.items()}
        if isinstance(node, collections.defaultdict):
            return kind(node.default_factory, items)
        result = kind(items)
        if kind is collections.OrderedDict:  # a module's state dict has `_metadata`
            vars(result).update(self.copy(vars(node)))
        return result

    def _call(self, node: Any, call: Call) -> Call:
        result = Call.__new__(type(call))
        self._copies[id(node)] = (node, result)  # an object's state may lead back to the object
        vars(result).update(self.copy(vars(call)))
        return result
