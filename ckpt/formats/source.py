"""What a format's reader returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ckpt.core.blobs import Extent
from ckpt.core.catalog import Catalog
from ckpt.formats.manifest import Manifest
from ckpt.formats.stored import StoredTensor
from ckpt.formats.values import PickledValue
from ckpt.storage.location import Location


@dataclass
class Source:
    """A stored checkpoint. File names are relative to `folder`."""

    format: str
    folder: Location
    catalog: Catalog
    markers: list[str]  # the files whose presence makes it complete
    data_files: dict[str, int]  # name -> the least size that holds what the metadata says
    world_size: int = 1
    manifest: Manifest | None = None
    owns_folder: bool = True  # False for one file among unrelated others
    parts: dict[str, tuple[str, ...]] = field(default_factory=dict)  # subfolder -> what its paths got in front

    def stored_tensors(self) -> Iterator[StoredTensor]:
        return (entry for entry in self.catalog.entries.values() if isinstance(entry, StoredTensor))

    def extents(self) -> Iterator[tuple[str, Extent]]:
        """Where each key's bytes are."""
        for key, entry in self.catalog.entries.items():
            if isinstance(entry, StoredTensor):
                yield from ((key, chunk.extent) for chunk in entry.all_chunks())
            elif isinstance(entry, PickledValue):
                yield key, entry.stored
