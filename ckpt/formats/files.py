"""The files of an opened checkpoint, and those that lie beside it."""

import functools
import hashlib

from ckpt.core.errors import IncompleteError, some
from ckpt.formats.names import is_checkpoint_file
from ckpt.formats.source import Source
from ckpt.storage.store import Info


class StoredFiles:
    def __init__(self, source: Source) -> None:
        self.source = source

    @functools.cached_property
    def listing(self) -> dict[str, Info]:
        source = self.source
        if source.owns_folder:
            return source.folder.walk()
        names = {*source.markers, *source.data_files}
        return {name: info for name in sorted(names) if (info := (source.folder / name).info())}

    @property
    def side_files(self) -> dict[str, int]:
        """Whatever else lies in its folder, with sizes."""
        own, parts = {*self.source.markers, *self.source.data_files}, ("", *self.source.parts)
        return {
            name: info.size
            for name, info in self.listing.items()
            if name not in own and not (is_checkpoint_file(name) and name.rpartition("/")[0] in parts)
        }

    def problem(self, name: str) -> str:
        needed, info = self.source.data_files[name], self.listing.get(name)
        if info is None:
            return "is missing"
        return f"is cut short: it has {info.size:,} bytes of {needed:,}" if info.size < needed else ""

    def keys_in(self, name: str) -> list[str]:
        file = self.source.folder / name
        return [key for key, extent in self.source.extents() if extent.blob == file]

    def check(self) -> None:
        """Finds the damage that shows without reading data, before a long job starts."""
        for name in self.source.data_files:
            if problem := self.problem(name):
                raise IncompleteError(
                    f"{self.source.folder / name} {problem}. It holds {some(dict.fromkeys(self.keys_in(name)), 3)}. "
                    "Restore it from another copy, or use an earlier checkpoint."
                )

    def digest(self) -> str:
        """Changes whenever a file of the checkpoint does."""
        files = [(name, self.listing.get(name)) for name in (*self.source.markers, *self.source.data_files)]
        return digest_of([files, self.side_files])


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
