"""What a kind of storage must provide."""

from __future__ import annotations

import posixpath
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from ckpt.core.blobs import Handle
from ckpt.core.errors import StorageError

_TEMPORARY = ".ckpt-tmp-"
U = TypeVar("U", bound="Upload")


class Info(NamedTuple):
    is_folder: bool
    size: int = 0
    stamp: str = ""  # changes when the content does: a modification time or an ETag
    modified: float = 0  # seconds since 1970


class Upload(ABC):
    """A file that nobody sees until it is published, whole."""

    @abstractmethod
    def write(self, offset: int, data: bytes | memoryview) -> None:
        """The caller may reuse `data` afterwards. Only a local store takes offsets out of order."""

    @abstractmethod
    def publish(self) -> None:
        """Makes it durable and visible. An exclusive upload raises ExistsError if the name is taken."""

    @abstractmethod
    def abort(self) -> None: ...

    @contextmanager
    def published(self: U) -> Iterator[U]:
        """Publishes at the end of the block, or leaves nothing behind."""
        try:
            yield self
            self.publish()
        except BaseException:
            with suppress(StorageError):
                self.abort()
            raise


class Store(ABC):
    """Paths are literal, never globs. Failures are StorageErrors. Answers are never cached."""

    is_local = False
    copies = False  # whether `copy` works

    @abstractmethod
    def url(self, path: str) -> str:
        """The name to show, without credentials."""

    @abstractmethod
    def info(self, path: str) -> Info | None: ...

    @abstractmethod
    def list(self, path: str) -> dict[str, Info]:
        """The children of a folder by name; none if it does not exist."""

    @abstractmethod
    def open(self, path: str) -> Handle: ...

    @abstractmethod
    def create(self, path: str, size: int, exclusive: bool) -> Upload: ...

    @abstractmethod
    def remove(self, path: str) -> None:
        """A file that is already gone is no error."""

    def remove_folder(self, path: str) -> None:
        """Removes an empty folder, or a file."""
        self.remove(path)

    def copy(self, source: str, target: str, size: int, exclusive: bool) -> int | None:
        """Copies on the server, and returns the CRC32 if that reports one."""
        raise NotImplementedError

    def abort_uploads(self, folder: str, chosen: Callable[[str], bool]) -> None:  # noqa: B027
        """Ends what killed jobs have left open, where the store would keep and bill it."""

    @abstractmethod
    def move(self, source: str, target: str, exclusive: bool) -> None:
        """The target is replaced whole or not at all."""

    def sync_folder(self, path: str) -> None:  # noqa: B027
        """Makes the folder's names durable, where publishing has not."""

    def is_link(self, path: str) -> bool:
        return False

    def canonical(self, path: str) -> str:
        """Equal for two names of one place."""
        return self.url(path)

    def upload_memory(self, size: int) -> int:
        """The most memory that an upload of this size holds."""
        return 0


class Staged(Upload):
    """For a store that shows a file while it is written: `start` gets a scratch name, and the real one comes last."""

    def __init__(self, store: Store, target: str, exclusive: bool, start: Callable[[str], Upload]) -> None:
        self._store, self._target, self._exclusive = store, target, exclusive
        self._path = posixpath.join(posixpath.dirname(target), _TEMPORARY + secrets.token_hex(8))
        self._upload = start(self._path)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self._upload.write(offset, data)

    def publish(self) -> None:
        self._upload.publish()
        self._store.move(self._path, self._target, self._exclusive)

    def abort(self) -> None:
        self._upload.abort()
        self._store.remove(self._path)
