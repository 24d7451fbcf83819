"""What a user may call a table: its name, with any end of its module path, its key, or a glob."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Generic, Protocol, TypeVar

from ckpt.tables.keys import unwrapped


class Nameable(Protocol):
    """A table or a dump."""

    @property
    def name(self) -> str: ...

    @property
    def full_name(self) -> str: ...

    @property
    def key(self) -> str: ...


T = TypeVar("T", bound=Nameable)


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


class NameIndex(Generic[T]):
    """Finds tables by what a user has typed. Only a glob has to look at all of them."""

    def __init__(self, tables: Iterable[T]) -> None:
        self._tables = list(tables)
        self._by_name: dict[str, list[T]] = {}
        self._by_plain_name: dict[str, list[T]] = {}
        for table in self._tables:
            names = {*_endings(table.full_name), *_endings(table.key.removesuffix(".weight")), table.key}
            for name in names:
                self._by_name.setdefault(name, []).append(table)
            plain_key = unwrapped(table.key)
            for name in {*_endings(plain_key.removesuffix(".weight")), plain_key} - names:
                self._by_plain_name.setdefault(name, []).append(table)

    def exactly(self, name: str) -> list[T]:
        """Returns the tables that have this name, or else those that have it once wrappers are left out."""
        return list(self._by_name.get(name) or self._by_plain_name.get(name, []))

    def matching(self, glob: str) -> list[T]:
        return [table for table in self._tables if fnmatchcase(table.name, glob) or fnmatchcase(table.full_name, glob)]


def _endings(path: str) -> list[str]:
    segments = path.split(".")
    return [".".join(segments[start:]) for start in range(len(segments))]
