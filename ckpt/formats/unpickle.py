"""Reads pickles without running them: a pickle gets only the stand-ins on an allow-list."""

import functools
import gc
import importlib
import io
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ckpt.core.catalog import Globals
from ckpt.core.errors import CheckpointError, DamagedError, UsageError, parsing
from ckpt.core.text import GiB

MAX_PICKLE_BYTES = 2 * GiB
MAX_TUPLE_NESTING = 20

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


_LENGTH_BYTES = {ord("X"): 4, ord("B"): 4, ord("T"): 4, 0x8B: 4, 0x8D: 8, 0x8E: 8, 0x96: 8}


@functools.cache
def _plain_opcodes() -> re.Pattern[bytes]:
    """Matches a run of the opcodes that need no check. A loop in Python would take ten times as long."""
    counted = b"|".join(re.escape(bytes([n])) + b".{%d}" % n for n in range(256))
    tuples, glue = rb"[t\x85-\x87]", rb"(?:[\x942]|[qh].|[rj]....){0,6}"
    opcodes = [
        rb"[\x94(})\]RbuesaNQ\x81\x88\x89\x8f-\x93012dl]",
        rb"[hKq\x80].",
        tuples + b"(?!(?:%s%s){%d})" % (glue, tuples, MAX_TUPLE_NESTING),
        rb"M..|[Jj]....|G.{8}|r..\0\0|c[^\n]*\n[^\n]*\n|[IL][^\n]{0,40}\n",
        rb"[\x8c\x8aUC](?:%s)" % counted,
    ]
    return re.compile(b"(?:%s){0,4096}" % b"|".join(opcodes), re.DOTALL)


def pickle_end(data: bytes, position: int = 0) -> int:
    """Where a pickle ends. Also refuses the counts with which the C unpickler would exhaust memory or the stack."""
    plain = _plain_opcodes()
    while True:
        match = plain.match(data, position)
        if match and match.end() > position:
            position = match.end()
            continue
        if position >= len(data):
            raise EOFError("the pickle has no end")
        opcode = data[position]
        if opcode == ord("."):
            return position + 1
        width = 8 if opcode == 0x95 else _LENGTH_BYTES.get(opcode, 4)
        count = int.from_bytes(data[position + 1 : position + 1 + width], "little")
        if opcode in b"t\x85\x86\x87":
            raise ValueError(f"tuples nest past the limit of {MAX_TUPLE_NESTING}")
        if opcode not in _LENGTH_BYTES and opcode not in b"r\x95":
            raise ValueError(f"byte {position} is not a supported pickle opcode")
        if count > len(data):
            raise EOFError(f"byte {position} asks for more than the pickle holds")
        position += 1 + width + (count if opcode in _LENGTH_BYTES else 0)


def check_limit(what: object, counted: str, count: int, limit: int) -> None:
    if count > limit:
        raise DamagedError(f"{what} has {count:,} {counted}, past the limit of {limit:,}.")
