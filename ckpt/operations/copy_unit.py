"""The unit that copies one file of a checkpoint, and checks it on the way."""

from contextlib import suppress

from ckpt.core.blobs import Payload
from ckpt.core.checksums import mismatch
from ckpt.core.context import Context
from ckpt.core.errors import ExistsError
from ckpt.core.file_layout import FileLayout, FileRecord, Section
from ckpt.core.stored import StoredTensor
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.storage.store import Info


class CopyUnit:
    """Its receipt names the file that has the content: `target`, or `staged` if that must be moved there."""

    def __init__(
        self, source: Source, name: str, size: int, folder: Location, target: str, staged: str, is_data: bool
    ) -> None:
        self._source, self._name, self._file = source, name, source.folder / name
        self._folder, self._target, self._staged, self._is_data = folder, target, staged, is_data
        record = source.manifest.files.get(name) if source.manifest else None
        self._whole = Payload(self._file, 0, size, record.crc32 if record else None, name)
        self.nbytes, self.memory = size, folder.store.upload_memory(size)

    def is_there(self, info: Info | None, context: Context, advance: Advance) -> bool:
        """`info` is what the destination has under the target's name."""
        if info is None or info.is_folder or info.size != self.nbytes:
            return False
        wanted = context.reader.crc(self._file, 0, self.nbytes) if self._whole.crc is None else self._whole.crc
        is_equal = context.reader.crc(self._folder / self._target, 0, self.nbytes) == wanted
        advance(self.nbytes * is_equal)
        return is_equal

    def run(self, context: Context, advance: Advance) -> Receipt:
        name, info = self._target, (self._folder / self._target).info()
        is_copied = not self.is_there(info, context, advance)
        if is_copied:
            name = self._copy_somewhere(info is None, context, advance)
        return Receipt(files={name: FileRecord(self.nbytes, 0)}, is_copied=is_copied)

    def _copy_somewhere(self, is_free: bool, context: Context, advance: Advance) -> str:
        if self._is_data and is_free:
            with suppress(ExistsError):  # another job is at work here, and the commit will decide between us
                return self._copy(self._target, context, advance)
        return self._copy(self._staged, context, advance)

    def _copy(self, name: str, context: Context, advance: Advance) -> str:
        store, exclusive = self._folder.store, name == self._target
        if store is self._file.store and store.copies:
            crc = store.copy(self._file.path, (self._folder / name).path, self.nbytes, exclusive)
            if crc is None or self._whole.crc is None:
                context.stats.unchecked += self._name in self._source.data_files
            elif crc != self._whole.crc:
                raise mismatch(self._whole)
            advance(self.nbytes)
            return name
        content = StoredTensor.of_payloads(self._name, self._payloads(context))
        file = OutFile(self._folder, name, exclusive=exclusive)
        WriteUnit.of_layout(file, FileLayout([Section(self._name, content)])).run(context, advance)
        return name

    def _payloads(self, context: Context) -> list[Payload]:
        """The whole file, cut so that each stored checksum covers one part."""
        if self._whole.crc is not None or self._name not in self._source.data_files:
            return [self._whole]
        parts, position, items = [], 0, self._source.items_by_file.get(self._file, [])
        found = {
            tensor.payload(chunk, context.reader)
            for tensor, chunk in context.reader.ahead(items, lambda item: item[1].framing())
        }
        context.stats.unchecked += not any(p.crc is not None and p.blob == self._file for p in found)
        for payload in sorted((p for p in found if p.blob == self._file), key=lambda payload: payload.start):
            if payload.start >= position:
                parts += [Payload(self._file, position, payload.start - position, None, self._name), payload]
                position = payload.start + payload.size
        return [*parts, Payload(self._file, position, self.nbytes - position, None, self._name)]
