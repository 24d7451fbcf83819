"""What a kind of storage must provide."""

from __future__ import annotations

import builtins
import posixpath
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from ckpt.core.boxes import ceil_div
from ckpt.core.errors import CannotCopyError, ExistsError, MissingFileError, StorageError, UploadConflictError
from ckpt.core.reading.blobs import Handle
from ckpt.core.text import MiB

TEMPORARY = ".ckpt-tmp-"  # what the name of a file starts with until it is whole
PART_BYTES = 8 * MiB
MAX_PARTS = 10_000  # S3's count, which is the lowest of the three large stores
_UPLOADS = 3  # of one file, if the store drops them
T = TypeVar("T")
U = TypeVar("U", bound="Upload")


def part_bytes(size: int) -> int:
    """Returns the size of an upload's parts. It is in whole MiB, which suits Google's multiples of 256 KiB too."""
    return max(PART_BYTES, ceil_div(size, MAX_PARTS * MiB) * MiB)


@contextmanager
def unless_done(is_done: Callable[[], bool]) -> Iterator[None]:
    """Passes over the failure of a write that has in fact succeeded.

    A request is sent again if its answer is lost: by us, or by the client of a network file system. It then finds the
    name taken, or its upload or its source gone. `is_done` tells whether the file that is there is our own.
    """
    try:
        yield
    except (ExistsError, MissingFileError):
        with suppress(MissingFileError):
            if is_done():
                return
        raise


def with_new_uploads(write: Callable[[], T]) -> T:
    """Makes a call that uploads a file from its first byte, and makes it again if the store drops that upload."""
    for _ in range(_UPLOADS - 1):
        with suppress(UploadConflictError):
            return write()
    return write()


class Info(NamedTuple):
    """What a store knows about a file or a folder.

    Attributes:
        is_folder: whether it is a folder, for which the other fields say nothing.
        size: its size in bytes.
        stamp: changes when the file is written or replaced, and is the same on every machine.
        modified: when it was last written, in seconds since 1970.
    """

    is_folder: bool
    size: int = 0
    stamp: str = ""
    modified: float = 0


class Upload(ABC):
    """A file that nobody sees until it is published, whole."""

    @abstractmethod
    def write(self, offset: int, data: bytes | memoryview) -> None:
        """Writes `data`, which the caller may reuse afterwards. Only a local store takes offsets out of order."""

    def keep_head(self) -> None:  # noqa: B027
        """Announces `rewrite_head`, before the first write."""

    def rewrite_head(self, data: bytes) -> None:
        """Replaces the first bytes after the last write. Only for a store that `can_rewrite_head`."""
        raise NotImplementedError

    @abstractmethod
    def publish(self) -> None:
        """Makes it durable and visible. An exclusive upload raises ExistsError if the name is taken."""

    @abstractmethod
    def abort(self) -> None:
        """Gives up, and leaves nothing behind."""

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
    """A file system or an object store.

    Paths are literal, never globs. Failures are StorageErrors. Answers are never cached.
    """

    is_local = False

    @abstractmethod
    def url(self, path: str) -> str:
        """Returns the name to show, without credentials."""

    @abstractmethod
    def info(self, path: str) -> Info | None:
        """Returns what is at this path, with links followed, or None if nothing is."""

    @abstractmethod
    def list(self, path: str) -> dict[str, Info]:
        """Returns the children of a folder by name, and none if it does not exist."""

    @abstractmethod
    def open(self, path: str) -> Handle:
        """Returns a handle for reading. A missing file shows at the first read."""

    @abstractmethod
    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        """Starts a file of `size` bytes, and makes the folders above it."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Removes a file. One that is already gone is no error."""

    def remove_folder(self, path: str) -> None:
        """Removes an empty folder, or a file."""
        self.remove(path)

    def copy(self, source: str, target: str, size: int, exclusive: bool) -> int | None:
        """Copies on the server, and returns the CRC32 if that reports one. It may raise CannotCopyError."""
        raise CannotCopyError(f"{self.url(source)} cannot be copied on its server.")

    def clone(self, source: str, target: str, size: int) -> int | None:
        """Makes a file with the bytes of another, without moving them through this process. Otherwise as `copy`.

        The two may be one file on the disk, so neither may be written in place or given another mode afterwards.
        """
        return self.copy(source, target, size, exclusive=False)

    def can_clone(self, source: str, folder: str) -> bool:
        """Whether `clone` is worth trying from this file into a folder, which need not exist."""
        return True

    def check_destination(self, folder: str) -> None:  # noqa: B027
        """Raises if no checkpoint could be committed in this folder, as far as that shows without writing one."""

    def free_bytes(self, path: str) -> int | None:
        """Returns how much may still be written at this path, or None if the store does not tell."""
        return None

    def can_remove(self, folder: str) -> bool:
        """Whether the credentials allow files to be removed from this folder. An archive's may only add them."""
        return True

    def abort_uploads(self, folder: str, chosen: Callable[[str], bool]) -> None:  # noqa: B027
        """Ends the chosen uploads that killed jobs have left open, where the store would keep and bill them."""

    @abstractmethod
    def move(self, source: str, target: str, exclusive: bool) -> None:
        """Renames a file. The target is replaced whole or not at all."""

    def exchange(self, first: str, second: str) -> bool:
        """Swaps two existing folders in one atomic step. Returns False, with nothing changed, where it cannot."""
        return False

    def sync_folder(self, path: str) -> None:  # noqa: B027
        """Makes the folder's names durable, where publishing has not."""

    def is_near(self, path: str) -> bool:
        """Whether this host reads the file from a disk. Of the ranks that need the same bytes, such a one fetches."""
        return self.is_local

    def restore_copies(self, folder: str) -> builtins.list[str] | None:
        """Has the copies of a step and its ancestors checked where they lie, and the bad ones replaced.

        Returns the paths of those, or None if the store cannot do that. Raises DamagedError if no copy is sound.
        """
        return None

    def is_link(self, path: str) -> bool:
        """Whether the path itself is a symbolic link."""
        return False

    def dangling_links(self, path: str) -> builtins.list[str]:
        """Returns the names of the folder's links that lead nowhere, which `list` leaves out."""
        return []

    def resolve(self, path: str) -> str:
        """Returns the path with all links followed."""
        return path

    def canonical(self, path: str) -> str:
        """Returns a name that is equal for all spellings of one place, also across stores."""
        return self.url(self.resolve(path))

    def can_rewrite_head(self, size: int, head_bytes: int) -> bool:
        """Whether an upload of this size can take so many of its first bytes last."""
        return False

    def upload_memory(self, size: int) -> int:
        """Returns the most memory that an upload of this size holds."""
        return 0


class WrappedUpload(Upload):
    """Writes through another upload. A subclass says how that is published."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self._upload.write(offset, data)

    def keep_head(self) -> None:
        self._upload.keep_head()

    def rewrite_head(self, data: bytes) -> None:
        self._upload.rewrite_head(data)

    def abort(self) -> None:
        self._upload.abort()


class Staged(WrappedUpload):
    """An upload to a store that shows a file while it is written.

    `start` begins the file under a temporary name, and it gets the name `target` when it is published.
    """

    def __init__(self, store: Store, target: str, exclusive: bool, start: Callable[[str], Upload]) -> None:
        self._store = store
        self._target = target
        self._exclusive = exclusive
        self._path = posixpath.join(posixpath.dirname(target), TEMPORARY + secrets.token_hex(8))
        super().__init__(start(self._path))

    def publish(self) -> None:
        self._upload.publish()
        self._store.move(self._path, self._target, self._exclusive)

    def abort(self) -> None:
        super().abort()
        self._store.remove(self._path)
