"""Counts the bytes that are read from a store."""

from __future__ import annotations

import builtins
import threading
from collections import Counter
from collections.abc import Callable

from ckpt.core.arrays import Array
from ckpt.core.errors import DeniedError
from ckpt.core.reading.blobs import Handle
from ckpt.storage.store import Info, Store, Upload


class MeteredStore(Store):
    """A view of another store that only reads, and counts what it reads.

    Args:
        account_of: returns the name under which a file's bytes are counted, or None if they are not.

    Attributes:
        counts: the bytes so far, by those names.
    """

    def __init__(self, store: Store, account_of: Callable[[str], str | None]) -> None:
        self.counts: Counter[str] = Counter()
        self.is_local = store.is_local
        self._store = store
        self._account_of = account_of
        self._counting = threading.Lock()

    def open(self, path: str) -> Handle:
        handle = self._store.open(path)
        account = self._account_of(path)
        return handle if account is None else _MeteredHandle(handle, self, account)

    def count(self, account: str, nbytes: int) -> None:
        with self._counting:
            self.counts[account] += nbytes

    def url(self, path: str) -> str:
        return self._store.url(path)

    def info(self, path: str) -> Info | None:
        return self._store.info(path)

    def list(self, path: str) -> dict[str, Info]:
        return self._store.list(path)

    def is_near(self, path: str) -> bool:
        return self._store.is_near(path)

    def is_link(self, path: str) -> bool:
        return self._store.is_link(path)

    def dangling_links(self, path: str) -> builtins.list[str]:
        return self._store.dangling_links(path)

    def resolve(self, path: str) -> str:
        return self._store.resolve(path)

    def canonical(self, path: str) -> str:
        return self._store.canonical(path)

    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        raise self._read_only(path)

    def remove(self, path: str) -> None:
        raise self._read_only(path)

    def move(self, source: str, target: str, exclusive: bool) -> None:
        raise self._read_only(source)

    def _read_only(self, path: str) -> DeniedError:
        return DeniedError(f"{self.url(path)} has been opened for reading only.")


class _MeteredHandle(Handle):
    def __init__(self, handle: Handle, store: MeteredStore, account: str) -> None:
        self._handle = handle
        self._store = store
        self._account = account

    def read_into(self, offset: int, out: Array) -> int:
        count = self._handle.read_into(offset, out)
        self._store.count(self._account, count)
        return count

    def read_at(self, offset: int, size: int) -> bytes:
        data = self._handle.read_at(offset, size)
        self._store.count(self._account, len(data))
        return data

    def close(self) -> None:
        self._handle.close()
