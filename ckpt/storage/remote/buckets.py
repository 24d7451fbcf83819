"""Object stores, where a file appears only when its upload ends, and folders are only prefixes."""

from __future__ import annotations

import secrets
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, ClassVar

from ckpt.core.errors import CannotCopyError, DeniedError, MissingFileError, StorageError
from ckpt.core.private import require_attributes
from ckpt.storage.remote.base import RemoteStore
from ckpt.storage.store import PART_BYTES, TEMPORARY, Info, Upload, WrappedUpload, unless_done, with_new_uploads

TOKEN = "ckptupload"  # the entry in an object's metadata that says which upload has made it

Page = dict[str, Info]  # by key. That of a folder ends in a slash.


class BucketStore(RemoteStore):
    """What S3, Google and Azure have in common. A path is the bucket, a slash and the key.

    Attributes:
        library: the package that its file system comes from.
        needs: the attributes of that file system which it uses, and which a later release may drop.
    """

    library: ClassVar[str]
    needs: ClassVar[tuple[str, ...]]

    def new_client(self) -> Any:
        fs = super().new_client()
        require_attributes(fs, *self.needs, feature=f"Access to {self._prefix}", library=self.library)
        return fs

    @abstractmethod
    def head(self, path: str) -> tuple[Info, str | None]:
        """Returns what is known of an object, and its upload's token. Raises MissingFileError if there is none."""

    @abstractmethod
    def pages(self, path: str, prefix: str, page_size: int | None = None) -> Iterator[Page]:
        """Yields the keys with a prefix, in their order and up to their next slash. A page may be empty.

        Args:
            path: gives the bucket, and what errors are about.
        """

    @abstractmethod
    def start_upload(self, path: str, size: int, exclusive: bool, token: str) -> Upload:
        """Starts an object that has this token in its metadata."""

    def info(self, path: str) -> Info | None:
        key = key_of(path)
        if not key:
            self._first_entry(path, "")  # it raises if there is no such bucket
            return Info(True)
        found = self._object(path)
        if found and found.size:
            return found
        # Some tools mark a folder with an empty object of its name.
        try:
            return Info(True) if self._first_entry(path, f"{key}/") else found
        except DeniedError:
            if found is None:
                raise
            return found

    def _object(self, path: str) -> Info | None:
        try:
            return self.head(path)[0]
        except MissingFileError:
            pass
        except DeniedError:
            # The right to `job/*` does not cover `job` itself. And S3 denies to some callers that a key is missing.
            with suppress(DeniedError):
                return self._first_entry(path, key_of(path)).get(key_of(path))
        return None

    def _first_entry(self, path: str, prefix: str) -> Page:
        return next(filter(None, self.pages(path, prefix, page_size=1)), {})

    def list(self, path: str) -> dict[str, Info]:
        prefix = prefix_of(path)
        children = {}
        for page in self.pages(path, prefix):
            for key, info in page.items():
                name = key.removeprefix(prefix).removesuffix("/")
                if name and (name not in children or info.is_folder or info.size):  # as in `info`
                    children[name] = info
        return dict(sorted(children.items()))

    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        return self.recognized(path, lambda token: self.start_upload(path, size, exclusive, token))

    def recognized(self, path: str, start: Callable[[str], Upload]) -> Upload:
        """Returns the upload that `start` makes of a new token, and that knows its own object by it."""
        token = secrets.token_hex(16)
        return _Recognized(start(token), lambda: self.head(path)[1] == token)

    def can_remove(self, folder: str) -> bool:
        try:
            self.remove(f"{folder}/{TEMPORARY}absent")
        except DeniedError:
            return False
        return True

    def remove_folder(self, path: str) -> None:
        for name in (f"{path}/", path):  # the two ways in which other tools mark a folder
            self.remove(name)

    def move(self, source: str, target: str, exclusive: bool) -> None:
        size = self.head(source)[0].size
        try:
            self.copy(source, target, size, exclusive)
        except CannotCopyError:
            with_new_uploads(lambda: self._copy_through_here(source, target, size, exclusive))
        self.remove(source)

    def _copy_through_here(self, source: str, target: str, size: int, exclusive: bool) -> None:
        with self.create(target, size, exclusive).published() as upload:
            for start in range(0, size, PART_BYTES):
                stop = min(size, start + PART_BYTES)
                data = self.read_range(source, start, stop)
                if len(data) != stop - start:  # the upload would be published with zeros in place of the rest
                    raise StorageError(
                        f"{self.url(source)} changed while it was moved. Run it again once nothing else writes there."
                    )
                upload.write(start, data)

    def no_bucket(self, verb: str, path: str, noun: str = "bucket") -> StorageError:
        return StorageError(
            f"Cannot {verb} {self.url(path)}: there is no {noun} {bucket_of(path)!r}. "
            "Create it, or check its name and the endpoint."
        )


class _Recognized(WrappedUpload):
    """Counts as published if the store's answer is lost, and the object that is there `is_ours`."""

    def __init__(self, upload: Upload, is_ours: Callable[[], bool]) -> None:
        super().__init__(upload)
        self._is_ours = is_ours

    def publish(self) -> None:
        with unless_done(self._is_ours):
            self._upload.publish()


def bucket_of(path: str) -> str:
    return path.partition("/")[0]


def key_of(path: str) -> str:
    return path.partition("/")[2]


def prefix_of(folder: str) -> str:
    """Returns how the keys in a folder begin."""
    key = key_of(folder)
    return f"{key}/" if key else ""
