"""Reads pickles without running them: a pickle gets only the stand-ins on an allow-list."""

import functools
import gc
import importlib
import io
import pickle
import pickletools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ckpt.core.catalog import Globals
from ckpt.core.errors import CheckpointError, DamagedError, UsageError, parsing
from ckpt.core.text import GiB
from ckpt.formats.codecs.trees import MAX_DEPTH

MAX_PICKLE_BYTES = 2 * GiB

Allow = Iterable[Any]  # classes and functions, or their dotted names


class ForbiddenGlobalError(CheckpointError):
    """A pickle names something outside the allow-list."""


class Record:
    """Stands in for a class of which only the pickled attributes matter."""


def record(name: str) -> type[Record]:
    return type(name, (Record,), {})


def resolve(allow: Allow) -> dict[str, Any]:
    """The user's additions to the list. Unlike the stand-ins, these are imported and called."""
    resolved = {}
    for item in [allow] if isinstance(allow, str) else allow:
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
    """`storage` resolves torch's persistent ids."""
    with parsing(what), paused_gc():
        pickle_end(data)
        return _Unpickler(data, what, allowed, storage).load()


@contextmanager
def paused_gc() -> Iterator[None]:
    """Building millions of small objects that all stay alive, the collector would take most of the time."""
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
        self._what, self._allowed, self._storage = what, allowed, storage

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{'builtins' if module == '__builtin__' else module}.{name}"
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


_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
_TUPLES = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)


@functools.cache
def _harmless_opcodes() -> re.Pattern[bytes]:
    """Matches a run of the opcodes that need no check. `pickletools.genops` would take ten times as long."""
    short_string = b"|".join(re.escape(bytes([size])) + b".{%d}" % size for size in range(256))
    by_argument: dict[bytes, bytes] = {}
    for code, opcode in _OPCODES.items():
        size = opcode.arg.n if opcode.arg else 0
        if size in _LENGTH_BYTES or code in (*_TUPLES, pickle.STOP, pickle.DUP, pickle.LONG_BINPUT):
            continue
        if size == pickletools.TAKEN_FROM_ARGUMENT1:
            argument = b"(?:%s)" % short_string
        elif size == pickletools.UP_TO_NEWLINE:
            argument = rb"[^\n]*\n" * (2 if code in (pickle.GLOBAL, pickle.INST) else 1)
        else:
            argument = b"." * size
        by_argument[argument] = by_argument.get(argument, b"") + re.escape(code)
    patterns = [b"[%s]%s" % (by_argument[argument], argument) for argument in sorted(by_argument, key=len)]
    # With nothing but a memo entry between two tuple opcodes, the second tuple holds the first.
    any_tuple = b"[%s]" % b"".join(_TUPLES)
    patterns.insert(2, rb"%s(?!(?:(?:\x94|q.|r....)?%s){%d})" % (any_tuple, any_tuple, MAX_DEPTH))
    patterns.insert(3, rb"r..\0\0")
    return re.compile(b"(?:%s){0,4096}" % b"|".join(patterns), re.DOTALL)


def pickle_end(data: bytes, position: int = 0) -> int:
    """Returns where a pickle ends, and refuses what would make the C unpickler exhaust memory or the stack.

    One flipped bit can turn an opcode into a memo index of billions, for which the unpickler allocates a table. So
    this looks for counts that the pickle is too short for, which no sound one has.
    """
    harmless = _harmless_opcodes()
    while True:
        match = harmless.match(data, position)
        if match and match.end() > position:
            position = match.end()
            continue
        code = data[position : position + 1]
        if code == pickle.STOP:
            return position + 1
        if code in _TUPLES:
            raise ValueError(f"tuples nest past the limit of {MAX_DEPTH} levels")
        if code and (code not in _OPCODES or code == pickle.DUP):
            raise ValueError(f"byte {position} is no opcode that a pickler writes")
        argument = _OPCODES[code].arg if code else None
        if argument is None or (argument.n not in _LENGTH_BYTES and code != pickle.LONG_BINPUT):
            raise EOFError("the pickle has no end")
        width = _LENGTH_BYTES.get(argument.n, 4)
        count = int.from_bytes(data[position + 1 : position + 1 + width], "little")
        if count > len(data):
            raise EOFError(f"byte {position} asks for more than the pickle holds")
        position += 1 + width
        if code != pickle.LONG_BINPUT:
            position += count


def check_limit(what: object, counted: str, count: int, limit: int) -> None:
    if count > limit:
        raise DamagedError(f"{what} has {count:,} {counted}, past the limit of {limit:,}.")
