"""A checkpoint's contents: key -> a lazy tensor or a plain value."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpt.core.notes import Note
from ckpt.core.reader import Reader
from ckpt.core.tensors import LazyTensor

KeyPath = tuple[str | int, ...]  # where a key sits in the nested state dict: dict keys and list indices
Globals = Mapping[str, Any]  # "module.name" -> what a pickle gets when it asks for that name


class Value(ABC):
    """Anything that is not a tensor."""

    @abstractmethod
    def decode(self, reader: Reader, allow: Globals) -> Any:
        """The object. Tensors inside it stay lazy."""

    @abstractmethod
    def encoded(self) -> LazyTensor:
        """Its bytes as `torch.save` writes them."""


Entry = LazyTensor | Value


@dataclass
class Catalog:
    entries: dict[str, Entry] = field(default_factory=dict)
    paths: dict[str, KeyPath] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    @staticmethod
    def of(leaves: Iterable[tuple[KeyPath, Entry]]) -> Catalog:
        """Makes a catalog from each entry and its path in the nested state dict."""
        entries: dict[str, Entry] = {}
        paths: dict[str, KeyPath] = {}
        for path, entry in leaves:
            key = key_of(path)
            entries[key] = entry
            paths[key] = path
        return Catalog(entries, paths)

    def add(self, path: KeyPath, entry: Entry) -> str:
        key = key_of(path)
        self.entries[key], self.paths[key] = entry, path
        return key

    def remove(self, key: str) -> None:
        del self.entries[key], self.paths[key]

    def tensor(self, key: str) -> LazyTensor:
        entry = self.entries[key]
        assert isinstance(entry, LazyTensor), key
        return entry

    def tensors(self) -> dict[str, LazyTensor]:
        return {key: entry for key, entry in self.entries.items() if isinstance(entry, LazyTensor)}

    def values(self) -> dict[str, Value]:
        return {key: entry for key, entry in self.entries.items() if isinstance(entry, Value)}

    def note(self, kind: str, key: str, message: str) -> None:
        self.notes.append(Note(kind, key, message))


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))
