"""The unit that copies one file of a checkpoint, and checks it on the way."""

from collections.abc import Callable

from ckpt.core.errors import CannotCopyError, DamagedError, ExistsError, StorageError
from ckpt.core.reading.blobs import Payload
from ckpt.core.reading.checksums import mismatch
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.file_layout import FileLayout, FileRecord, Section
from ckpt.core.tensors.stored import StoredTensor
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.source import Source
from ckpt.storage.location import Location


class CopyUnit:
    """Copies a file to `target`. If that name is taken it goes to the file that `instead` returns, if that is given.

    The receipt says where it went.
    """

    def __init__(
        self, source: Source, name: str, size: int, target: OutFile, instead: Callable[[], OutFile] | None = None
    ) -> None:
        self.nbytes = size
        self.memory = target.folder.store.upload_memory(size)
        self._source = source
        self._name = name
        self._file = source.folder / name
        self._target = target
        self._instead = instead
        record = source.manifest.files.get(name) if source.manifest else None
        self._whole = Payload(self._file, 0, size, record.crc32 if record else None, name)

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
        if self._name in self._source.data_files and not is_checked:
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
            self._remove_corrupt_copy(target.location)
            raise mismatch(self._whole)
        return True

    def _remove_corrupt_copy(self, copy: Location) -> None:
        """The next attempt would find it equal to its source, and commit it without a check."""
        try:
            copy.remove()
        except StorageError as error:
            raise DamagedError(
                f"{mismatch(self._whole)} Its copy {copy} could not be removed. Remove it before the next sync, which "
                "would commit it."
            ) from error

    def _stream(self, target: OutFile, context: Context, advance: Advance) -> bool:
        """Returns whether any CRC has been checked."""
        has_own_crcs = self._name in self._source.data_files and self._whole.crc is None
        payloads = self._payloads(context.reader) if has_own_crcs else [self._whole]
        layout = FileLayout([Section(self._name, StoredTensor.of_payloads(self._name, payloads))])
        WriteUnit.of_layout(target, layout).run(context, advance)
        return any(payload.crc is not None for payload in payloads)

    def _payloads(self, reader: Reader) -> list[Payload]:
        """Returns the whole file, cut so that each stored checksum covers one part."""
        stored = {
            payload for payload in stored_payloads(self._source, self._file, reader) if payload.blob == self._file
        }
        parts = []
        position = 0
        for payload in sorted(stored, key=lambda payload: payload.start):
            if payload.start >= position:
                parts.append(Payload(self._file, position, payload.start - position, None, self._name))
                parts.append(payload)
                position = payload.start + payload.size
        parts.append(Payload(self._file, position, self.nbytes - position, None, self._name))
        return parts


def stored_payloads(source: Source, file: Location, reader: Reader) -> list[Payload]:
    """Returns the place and the CRC of each chunk in a data file. It reads their headers only."""
    items = reader.ahead(source.items_by_file.get(file, []), lambda item: item[1].framing())
    return [tensor.payload(chunk, reader) for tensor, chunk in items]
