"""The unit that copies one file of a checkpoint, and checks it on the way."""

from collections.abc import Callable
from contextlib import suppress

from ckpt.checkpoint.files import StoredFiles
from ckpt.core.errors import CannotCopyError, ExistsError, StorageError
from ckpt.core.reading.blobs import Blob, Payload
from ckpt.core.reading.checksums import cut_at, mismatch
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.file_layout import FileLayout, FileRecord, Section
from ckpt.core.tensors.stored import StoredTensor
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.side_files import checked_parts
from ckpt.formats.source import Source
from ckpt.storage.location import Location


class FileCopy:
    """Copies a data file to `target`. If that name is taken it goes to the file that `instead` returns, if given.

    `whole` is all of the file, with its CRC. The receipt says where it went.
    """

    def __init__(
        self, file: Location, whole: Payload, target: OutFile, instead: Callable[[], OutFile] | None = None
    ) -> None:
        self._whole = whole
        self.nbytes = self._whole.size
        self.memory = target.folder.store.upload_memory(self.nbytes)
        self._file = file
        self._needs_check = True
        self._target = target
        self._instead = instead

    def run(self, context: Context, advance: Advance) -> Receipt:
        try:
            return self._copy(self._target, context, advance)
        except ExistsError:
            if not self._instead:
                raise
        # Another job is at work here, and the commit will decide between us.
        return self._copy(self._instead(), context, advance)

    def _copy(self, target: OutFile, context: Context, advance: Advance) -> Receipt:
        try:
            is_checked = self._copy_on_server(target)
            advance(self.nbytes)
        except CannotCopyError:
            is_checked = self._stream(target, context, advance)
        if self._needs_check and not is_checked:
            context.stats.unchecked += 1
        return Receipt(files={target.name: FileRecord(self.nbytes, 0)})

    def _copy_on_server(self, target: OutFile) -> bool:
        """Returns whether its CRC has been checked."""
        store = target.folder.store
        if store is not self._file.store:
            raise CannotCopyError(f"{self._file} is in another store.")
        if target.before_publish:
            target.before_publish()
        crc = store.copy(self._file.path, target.location.path, self.nbytes, target.exclusive)
        if crc is None or self._whole.crc is None:
            return False
        if crc != self._whole.crc:
            with suppress(StorageError):  # if it has to stay, the next sync reads it
                target.location.remove()
            raise mismatch(self._whole)
        return True

    def _stream(self, target: OutFile, context: Context, advance: Advance) -> bool:
        """Returns whether any CRC has been checked."""
        payloads = self._payloads(context.reader)
        name = self._whole.key
        layout = FileLayout([Section(name, StoredTensor.of_payloads(name, payloads))])
        WriteUnit.of_layout(target, layout).run(context, advance)
        return any(payload.crc is not None for payload in payloads)

    def _payloads(self, reader: Reader) -> list[Payload]:
        return [self._whole]


class CopyUnit(FileCopy):
    """Copies any file of an opened checkpoint, with whatever checksums that has of it."""

    def __init__(
        self, files: StoredFiles, name: str, target: OutFile, instead: Callable[[], OutFile] | None = None
    ) -> None:
        super().__init__(files.source.folder / name, files.payload(name), target, instead)
        self._source = files.source
        self._needs_check = name in files.source.data_files

    def _payloads(self, reader: Reader) -> list[Payload]:
        return cut_by_checksums(self._source, self._whole, reader)


def cut_by_checksums(source: Source, whole: Payload, reader: Reader) -> list[Payload]:
    """Returns one of a checkpoint's files, cut so that each stored checksum covers one part."""
    if whole.key not in source.data_files:
        return checked_parts(whole)
    if whole.crc is not None:
        return [whole]
    return cut_at(whole, stored_payloads(source, whole.blob, reader))


def stored_payloads(source: Source, file: Blob, reader: Reader) -> list[Payload]:
    """Returns the place and the CRC of each chunk in a data file. It reads their headers only."""
    items = reader.ahead(source.items_by_file.get(file, []), lambda item: item[1].framing())
    return [tensor.payload(chunk, reader) for tensor, chunk in items]
