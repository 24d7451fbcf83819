"""The unit that copies one file of a checkpoint, and checks it on the way."""

from contextlib import suppress

from ckpt.core.blobs import Payload
from ckpt.core.checksums import mismatch
from ckpt.core.context import Context
from ckpt.core.errors import ExistsError
from ckpt.core.file_layout import FileLayout, FileRecord, Section
from ckpt.core.reader import Reader
from ckpt.core.stored import StoredTensor
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.source import Source
from ckpt.storage.location import Location


class CopyUnit:
    """Copies to the file's own name if `is_direct` and that is free, else to `scratch_name`. The receipt says which."""

    def __init__(
        self, source: Source, name: str, size: int, folder: Location, scratch_name: str, is_direct: bool
    ) -> None:
        self.nbytes = size
        self.memory = folder.store.upload_memory(size)
        self._source = source
        self._name = name
        self._file = source.folder / name
        self._folder = folder
        self._scratch_name = scratch_name
        self._is_direct = is_direct
        record = source.manifest.files.get(name) if source.manifest else None
        self._whole = Payload(self._file, 0, size, record.crc32 if record else None, name)

    def run(self, context: Context, advance: Advance) -> Receipt:
        if self._is_direct:
            with suppress(ExistsError):  # another job is at work here, and the commit will decide between us
                return self._copy(self._name, context, advance)
        return self._copy(self._scratch_name, context, advance)

    def _copy(self, target: str, context: Context, advance: Advance) -> Receipt:
        store = self._folder.store
        exclusive = target != self._scratch_name
        is_data = self._name in self._source.data_files
        if store is self._file.store and store.copies:
            crc = store.copy(self._file.path, (self._folder / target).path, self.nbytes, exclusive)
            is_checked = crc is not None and self._whole.crc is not None
            if is_checked and crc != self._whole.crc:
                raise mismatch(self._whole)
            advance(self.nbytes)
        else:
            payloads = self._payloads(context.reader) if is_data and self._whole.crc is None else [self._whole]
            is_checked = any(payload.crc is not None for payload in payloads)
            layout = FileLayout([Section(self._name, StoredTensor.of_payloads(self._name, payloads))])
            WriteUnit.of_layout(OutFile(self._folder, target, exclusive=exclusive), layout).run(context, advance)
        if is_data and not is_checked:
            context.stats.unchecked += 1
        return Receipt(files={target: FileRecord(self.nbytes, 0)})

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
