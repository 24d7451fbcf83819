"""Reads pickles without running them: a pickle gets only the stand-ins on an allow-list."""

import gc
import importlib
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ckpt.core.errors import UnsupportedError, UsageError, parsing
from ckpt.core.tensors.catalog import Globals
from ckpt.core.text import GiB
from ckpt.formats.codecs.pickle_guard import check_counts

MAX_PICKLE_BYTES = 2 * GiB

Allow = Iterable[Any]  # classes and functions, or their dotted names

# Protocols up to 2, which is torch's default, use the names of Python 2.
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_OLD_NAMES = {"builtins.xrange": "builtins.range", "builtins.long": "builtins.int", "builtins.unicode": "builtins.str"}


class ForbiddenGlobalError(UnsupportedError):
    """A pickle names something outside the allow-list."""


def resolve(allow: Allow) -> dict[str, Any]:
    """Returns the user's additions to the list by name. Unlike the stand-ins, these are imported and called."""
    if isinstance(allow, str):
        allow = [allow]
    resolved = {}
    for item in allow:
        if not isinstance(item, str):
            resolved[f"{item.__module__}.{item.__qualname__}"] = item
            continue
        module, _, name = item.rpartition(".")
        try:
            resolved[item] = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"Cannot allow {item!r}: {error}. Give an importable name, as module.Class.") from error
    return resolved


def unpickle(data: bytes, what: object, allowed: Globals, storage: Callable[[Any], Any] | None = None) -> Any:
    """Returns the object in a pickle.

    Args:
        data: The pickle.
        what: Names it in errors.
        allowed: What it gets for each name that it may use.
        storage: Resolves torch's persistent ids.
    """
    with parsing(what), paused_gc():
        check_counts(data, what)
        return _Unpickler(data, what, allowed, storage).load()


@contextmanager
def paused_gc() -> Iterator[None]:
    """Pauses the garbage collector, which takes most of the time when millions of small objects all stay alive."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, what: object, allowed: Globals, storage: Callable[[Any], Any] | None) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(data), 1 << 16), encoding="utf-8")
        self._what = what
        self._allowed = allowed
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{_OLD_MODULES.get(module, module)}.{name}"
        dotted = _OLD_NAMES.get(dotted, dotted)
        if dotted not in self._allowed:
            raise ForbiddenGlobalError(
                f"{self._what} names {dotted!r}, which is not on the allow-list, and nothing of it was run. "
                f"If you trust it, add it with allow=[{dotted!r}] or --allow."
            )
        return self._allowed[dotted]

    def persistent_load(self, pid: Any) -> Any:
        if self._storage is None:
            raise ValueError("it refers to a storage")
        return self._storage(pid)
