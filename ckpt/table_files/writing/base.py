"""What the formats of an exported table have in common."""

from abc import abstractmethod
from collections.abc import Collection

from ckpt.core.errors import NotACheckpointError
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.base import Format
from ckpt.formats.output import Footprint, Output
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.transforms.rows.vectors import Vectors


class TableFormat(Format):
    """A file with one table's vectors. It is committed as a checkpoint is, but is none, and so not in the registry.

    Attributes:
        dtypes: The names of the dtypes that its usual readers take. float32 holds every value of the others.
    """

    dtypes: Collection[str]

    def read(self, location: Location, allow: Globals) -> Source:
        raise NotACheckpointError(f"{location} holds one table, and is no checkpoint.")

    def check_installed(self) -> None:
        """Raises if a library that it needs is missing."""

    def ids_file(self, location: Location) -> Location | None:
        """Returns where the ids of the file at `location` lie, if it has no room for them."""
        return None

    def removed_file(self, location: Location) -> Location | None:
        """Returns where the ids that are gone lie, if the file at `location` has no room for them."""
        return None

    @abstractmethod
    def table_output(self, footprint: Footprint, vectors: Vectors) -> Output:
        """Returns the means of writing the file at the footprint's location."""
