"""`ckpt.open`: a checkpoint as a read-only mapping, with numpy and no torch."""

from __future__ import annotations

import logging
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.replicas import replicated_keys
from ckpt.checkpoint.status import Lineage
from ckpt.core.arrays import Array
from ckpt.core.boxes import Box
from ckpt.core.errors import CheckpointError, some, suggestion
from ckpt.core.reading.blobs import Payload
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Globals, Value
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import MiB, format_shape, format_size
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.formats.torch_save.building import Builder
from ckpt.storage.location import PathLike, StorageOptions, locate

_CHECK_UP_TO = 256 * MiB  # a look at a few rows should not read a terabyte
_log = logging.getLogger("ckpt")


class UnknownKeyError(CheckpointError, KeyError):
    __str__ = Exception.__str__


class Tensor:
    """Reads only what is asked for: `tensor[1000:1010]`, `tensor[3, :8]`, `tensor[[5, 2]]`, `np.asarray(tensor)`."""

    def __init__(self, lazy: LazyTensor, resources: Resources | None = None) -> None:
        self._resources = resources or Resources()
        self._lazy = lazy
        self.shape = lazy.shape
        self.dtype = lazy.dtype
        self._checked: set[Payload] = set()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Tensor({format_shape(self.shape)}, {self.dtype})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __getitem__(self, index: Any) -> Any:
        with self._resources.context() as context:
            context.reader.ledger.checked = self._checked
            values = self._read(index if isinstance(index, tuple) else (index,), context)
            for payload in context.reader.ledger.unsettled():
                if payload.size <= _CHECK_UP_TO:
                    context.reader.settle([payload])
                else:
                    message = "Part of a %s chunk of %r was read without checking its CRC; `ckpt verify` checks it."
                    _log.warning(message, format_size(payload.size), payload.key)
        return values

    def _read(self, index: tuple[Any, ...], context: Context) -> Any:
        if index and isinstance(index[0], (list, np.ndarray)) and np.asarray(index[0]).dtype != bool:
            ids = np.asarray(index[0])
            rows = np.empty((ids.size, *self.shape[1:]), self.dtype)
            for position, row in enumerate(ids.flat):
                rows[position] = self._read((row,), context)
            return rows[(np.arange(ids.size).reshape(ids.shape), *index[1:])]
        box = Box.whole(self.shape)
        rest = list(index)  # the index that is left to apply to the box
        for dim, item in enumerate(index[: len(self.shape)]):
            if isinstance(item, slice):
                picked = range(self.shape[dim])[item]
                ends = sorted((picked[0], picked[-1])) if picked else [0, -1]
                box = box.along(dim, ends[0], ends[1] + 1)
                rest[dim] = slice(None, None, picked.step)
            elif isinstance(item, (int, np.integer)) and not isinstance(item, bool):
                position = range(self.shape[dim])[operator.index(item)]
                box = box.along(dim, position, position + 1)
                rest[dim] = 0
            else:
                break  # numpy applies the rest to what has been read
        return self._lazy.numpy(context, box)[tuple(rest)]


class OpenCheckpoint(Mapping[str, Any]):
    """Dotted key -> a `Tensor`, or a plain value. A table's name stands for the key of its weight."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._entries = checkpoint.source.catalog.entries
        self._tensors: dict[str, Tensor] = {}
        self._uncompared = set(replicated_keys(checkpoint.source))

    def __getitem__(self, key: str) -> Any:
        key = key if key in self._entries else self._weight_of(str(key))
        entry = self._entries[key]
        if key in self._uncompared:
            for note in self._checkpoint.one_copy_of([key]):
                _log.warning("%s: %s", key, note.message)
            self._uncompared.discard(key)
        if isinstance(entry, Value):
            return decode_to_numpy(entry, self._checkpoint.allow)
        return self._tensors.setdefault(key, Tensor(entry, Resources().between(self._checkpoint.location)))

    def _weight_of(self, name: str) -> str:
        """Returns the key of the one table that the commands would take this name for."""
        catalog = self._checkpoint.catalog
        where = self._checkpoint.location
        tables = catalog.find(name, or_embeddings=True)
        if len(tables) > 1:
            raise UnknownKeyError(f"{name!r} is several tables in {where}. Use one of {some(t.key for t in tables)}.")
        if not tables:
            known = [*(table.name for table in catalog.tables.values()), *self._entries]
            raise UnknownKeyError(f"{where} has no key or table {name!r}.{suggestion(name, known)}")
        return tables[0].key

    def __contains__(self, key: object) -> bool:
        return key in self._entries or (
            isinstance(key, str) and len(self._checkpoint.catalog.find(key, or_embeddings=True)) == 1
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<checkpoint {str(self._checkpoint.location)!r} with {len(self)} keys>"


def decode_to_numpy(value: Value, allow: Globals) -> Any:
    """Returns the object in a plain value, with arrays in place of its tensors."""
    return Builder.build(value, allow)


def open(path: PathLike, *, allow: Allow = (), storage_options: StorageOptions = None) -> OpenCheckpoint:
    """Opens a checkpoint as a mapping from dotted keys to lazy tensors and plain values. It reads metadata only.

    Args:
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    checkpoint = Checkpoint(locate(path, storage_options), allow)
    if checkpoint.files.elsewhere:
        raise checkpoint.files.part_error()
    Lineage().check(checkpoint.source)
    return OpenCheckpoint(checkpoint)
