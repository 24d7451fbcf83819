"""The files of a source that become files of a result as they are, and the unit that makes them so."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt.core.boxes import Box, Shard
from ckpt.core.errors import CannotCopyError, StorageError
from ckpt.core.reading.blobs import Extent, Payload
from ckpt.core.reading.checksums import mismatch
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Entry
from ckpt.core.tensors.file_layout import FileLayout, FileRecord, Section
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.stored import StoredTensor
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.storage.location import Location


class ReusedFile(NamedTuple):
    """A data file of the source.

    Attributes:
        record: its size and CRC, as the source's manifest has them.
        rank: the rank in its new name.
        tensor_bytes: how much of the result's tensors it holds.
    """

    location: Location
    record: FileRecord
    rank: int
    tensor_bytes: int


class ReusedItem(NamedTuple):
    """A chunk in such a file, or with no box a plain value."""

    file: ReusedFile
    box: Box | None
    extent: Extent


@dataclass
class Reuse:
    """What need not be written of a catalog. By default that is nothing.

    Attributes:
        items: the stored parts of an entry.
        rest: for each tensor in `items`, what is still to be written of it.
    """

    items: dict[Entry, list[ReusedItem]] = field(default_factory=dict)
    rest: dict[LazyTensor, list[Shard]] = field(default_factory=dict)

    @property
    def tensor_bytes(self) -> int:
        files = {item.file for items in self.items.values() for item in items}
        return sum(file.tensor_bytes for file in files)


class CloneUnit:
    """Clones a file. If the store refuses after all, it copies the file and counts that in its stats."""

    def __init__(self, file: ReusedFile, target: OutFile) -> None:
        self.nbytes = file.record.size
        self.memory = target.folder.store.upload_memory(self.nbytes)
        self._file = file
        self._target = target

    def run(self, context: Context, advance: Advance) -> Receipt:
        source = self._file.location
        target = self._target.location
        whole = Payload(source, 0, self.nbytes, self._file.record.crc32, source.name, is_shared=True)
        try:
            crc = target.store.clone(source.path, target.path, self.nbytes)
        except CannotCopyError:
            layout = FileLayout([Section(whole.key, StoredTensor.of_payloads(whole.key, [whole]))])
            WriteUnit.of_layout(self._target, layout).run(context, advance)
            target.restrict(source.privacy())
            context.stats.uncloned_bytes += self._file.tensor_bytes
        else:
            if crc not in (None, whole.crc):
                with suppress(StorageError):
                    target.remove()
                raise mismatch(whole)
            advance(self.nbytes)
        return Receipt(files={self._target.name: self._file.record})
