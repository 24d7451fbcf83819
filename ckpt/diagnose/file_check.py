"""The units that verify one file."""

from typing import NamedTuple

from ckpt.core.errors import DamagedError, MissingFileError
from ckpt.core.reading.blobs import Blob, Extent, Payload
from ckpt.core.reading.checksums import combine
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.core.text import MiB
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Finding, Receipt
from ckpt.formats.codecs.values import PickledValue

_PROGRESS_BYTES = 64 * MiB  # between two reports of progress
_FETCHED_WHOLE = 4 * MiB
_WRONG_CRC = "does not match its CRC"


class ChunkItem(NamedTuple):
    key: str
    extent: Extent
    tensor: StoredTensor
    chunk: Chunk


class ValueItem(NamedTuple):
    key: str
    extent: Extent
    value: PickledValue


class FileCheck:
    """Checks each of its `items`, and then the whole file against the manifest. `size` is None if it is missing."""

    memory = 0

    def __init__(self, file: Blob, size: int | None, record: FileRecord | None) -> None:
        self.items: list[ChunkItem | ValueItem] = []
        self.nbytes = size or 0
        self._file = file
        self._size = size
        self._record = record
        self._crcs: dict[Extent, int] = {}

    def run(self, context: Context, advance: Advance) -> Receipt:
        keys_by_problem: dict[str, list[str]] = {"is missing": []} if self._size is None else {}
        self.items.sort(key=lambda item: item.extent.start)
        for item in context.reader.ahead(self.items, _first_reads):
            problem = self._check(item, context, advance)
            if problem:
                keys_by_problem.setdefault(problem, []).append(item.key)
        is_checked = self._record is not None and not keys_by_problem
        if is_checked and FileRecord(self.nbytes, self._file_crc(context.reader)) != self._record:
            keys_by_problem["does not match the size and CRC in the manifest"] = [item.key for item in self.items]
        findings = [
            Finding(str(self._file), list(dict.fromkeys(keys)), problem) for problem, keys in keys_by_problem.items()
        ]
        return Receipt(findings=findings)

    def _check(self, item: ChunkItem | ValueItem, context: Context, advance: Advance) -> str:
        """Returns what is wrong with the item, or nothing."""
        if self._size is None:
            return "is missing"
        if item.extent.stop > self._size:
            return f"is cut short at {self._size:,} bytes"
        try:
            if isinstance(item, ValueItem):
                encoded = item.value.encoded()
                encoded.payload(encoded.chunks[0], context.reader)  # which checks each member of its zip
                return ""
            payload = item.tensor.payload(item.chunk, context.reader)
            crc = self._payload_crc(payload, context.reader, advance)
        except DamagedError as error:
            return f"is damaged: {error.cause}" if error.cause else _WRONG_CRC
        except MissingFileError:
            return "is missing"
        if payload.crc is None and payload.size and self._record is None:
            context.stats.unchecked += 1
        return "" if payload.crc in (None, crc) else _WRONG_CRC

    def _payload_crc(self, payload: Payload, reader: Reader, advance: Advance) -> int:
        extent = Extent(payload.blob, payload.start, payload.start + payload.size)
        if extent not in self._crcs:
            self._crcs[extent] = _crc_of(payload, reader, advance)
        return self._crcs[extent]

    def _file_crc(self, reader: Reader) -> int:
        """The payloads have been read, so only the headers between them are left."""
        edges = sorted({0, self.nbytes, *(edge for extent in self._crcs for edge in (extent.start, extent.stop))})
        extents = [Extent(self._file, start, stop) for start, stop in zip(edges, edges[1:])]
        parts = []
        for extent in reader.ahead(extents, lambda extent: [] if extent in self._crcs else [extent]):
            crc = self._crcs[extent] if extent in self._crcs else reader.crc(*extent)
            parts.append((crc, extent.stop - extent.start))
        return combine(parts)


class SideFileCheck:
    """Checks a side file against its CRC in the manifest."""

    memory = 0

    def __init__(self, payload: Payload) -> None:
        self.nbytes = payload.size
        self._payload = payload

    def run(self, context: Context, advance: Advance) -> Receipt:
        if _crc_of(self._payload, context.reader, advance) == self._payload.crc:
            return Receipt()
        return Receipt(findings=[Finding(str(self._payload.blob), [], _WRONG_CRC)])


def _crc_of(payload: Payload, reader: Reader, advance: Advance) -> int:
    parts = []
    stop = payload.start + payload.size
    for start in range(payload.start, stop, _PROGRESS_BYTES):
        size = min(_PROGRESS_BYTES, stop - start)
        parts.append((reader.crc(payload.blob, start, start + size), size))
        advance(size)
    return combine(parts)


def _first_reads(item: ChunkItem | ValueItem) -> list[Extent]:
    """Returns what is worth fetching before the item's turn."""
    if isinstance(item, ChunkItem) and item.extent.stop - item.extent.start > _FETCHED_WHOLE:
        return item.chunk.framing()
    return [item.extent]
