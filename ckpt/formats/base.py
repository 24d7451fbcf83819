"""What a checkpoint format provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from ckpt.core.errors import UsageError
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.output import Output, OutputRequest
from ckpt.formats.source import Source
from ckpt.storage.location import Location

_HEAD_BYTES = 256


class Format(ABC):
    """One way to store a checkpoint. Readers, writers and the commit all ask it which files are its own.

    A folder shows its format by a marker, which is the file that is written last. A single file shows it by its
    first bytes. A `listing` is the names of the files directly in one folder.
    """

    name: str

    def markers(self, listing: Collection[str]) -> list[str]:
        """Returns the files that make the folder a checkpoint of this format."""
        return []

    def owned_files(self, listing: Collection[str]) -> list[str]:
        """Returns the files that a reader of this format would take for a part of the checkpoint, by their names."""
        return self.markers(listing)

    def recognizes(self, head: bytes, name: str) -> bool:
        """Whether a file that starts with these bytes is of this format. Its name counts if they cannot tell."""
        return False

    @abstractmethod
    def read(self, location: Location, allow: Globals) -> Source:
        """Reads the metadata of a folder that has this format's markers, or of a file that it recognizes."""

    def output(self, request: OutputRequest) -> Output:
        """Returns the means of writing a catalog in this format."""
        raise UsageError(f"{self.name} checkpoints can be read, but not written.")


def head_of(file: Location, size: int) -> bytes:
    """Returns as much of a file as it takes to recognize it."""
    with Reader() as reader:
        return reader.read(file, 0, min(size, _HEAD_BYTES))
