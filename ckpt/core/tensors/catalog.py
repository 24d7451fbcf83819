"""A checkpoint's contents: each key with its lazy tensor or plain value."""

from __future__ import annotations

import collections
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpt.core.boxes import Shape
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.lazy import LazyTensor

KeyPath = tuple[str | int, ...]  # where a key sits in the nested state dict: dict keys and list indices
Globals = Mapping[str, Any]  # "module.name" -> what a pickle gets when it asks for that name
DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)  # what a path leads through


class IntKey(str):
    """A dict's integer key within a path, where a bare integer means a list's index."""

    @property
    def number(self) -> int:
        return int(self)


class SparseParts(NamedTuple):
    """A sparse tensor in COO layout.

    Attributes:
        rebuild: Makes a value like it from other indices, values and shape.
    """

    indices: LazyTensor
    values: LazyTensor
    shape: Shape
    rebuild: Callable[[LazyTensor, LazyTensor, Shape], Value]


class Value(ABC):
    """Anything that is not a tensor."""

    @abstractmethod
    def decode(self, reader: Reader, allow: Globals) -> Any:
        """Returns the object. Tensors inside it stay lazy."""

    @abstractmethod
    def encoded(self) -> LazyTensor:
        """Returns its bytes as `torch.save` writes them."""

    def sparse_parts(self, reader: Reader) -> SparseParts | None:
        """Returns what it consists of, if it is a sparse tensor."""
        return None


Entry = LazyTensor | Value


@dataclass(frozen=True)
class Catalog:
    """A flattened state dict. It never changes: a transform returns a new one.

    Attributes:
        entries: The tensor or value of each dotted key, in the order in which they were saved.
        paths: Where each key sits in the nested state dict.
    """

    entries: Mapping[str, Entry] = field(default_factory=dict)
    paths: Mapping[str, KeyPath] = field(default_factory=dict)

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

    def tensor(self, key: str) -> LazyTensor:
        entry = self.entries[key]
        assert isinstance(entry, LazyTensor), key
        return entry

    def tensors(self) -> dict[str, LazyTensor]:
        return {key: entry for key, entry in self.entries.items() if isinstance(entry, LazyTensor)}

    def values(self) -> dict[str, Value]:
        return {key: entry for key, entry in self.entries.items() if isinstance(entry, Value)}


def key_of(path: KeyPath) -> str:
    """Returns the dotted key that DCP gives to this place in a nested state dict."""
    return ".".join(map(str, path))
