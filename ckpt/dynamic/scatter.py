"""The units that send a dump's records to the files of their new ranks. Each file keeps the order of the source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.errors import DamagedError
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.context import Context
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.dynamic import routing
from ckpt.dynamic.key_check import KeyBand
from ckpt.dynamic.reader import RecordBlock, Records, RecordSpan
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.writing import OutFile
from ckpt.storage.local import InPlace
from ckpt.storage.store import Upload

_INDEX_BYTES = 32  # for each key of a block: its new rank, its place in their order, and the steps to those


@dataclass(frozen=True)
class Scatter:
    """Some records, and where they go.

    Attributes:
        bands: All of the records, with the number that each new rank gets.
        files: For each array, the file of each new rank. Only those that get some bytes are written.
    """

    records: Records
    dist_type: str
    world_size: int
    bands: Sequence[KeyBand]
    files: Mapping[str, Sequence[OutFile]]

    def counts(self) -> Array:
        """Returns the number of keys on each new rank."""
        return sum((band.counts for band in self.bands), np.zeros(self.world_size, np.int64))

    def _arrays(self) -> list[str]:
        return [name for name, column in self.records.columns.items() if column.width]

    def units_by_band(self) -> Iterator[ScatterUnit]:
        """Yields units that read each byte once, and write side by side into local files."""
        starts = np.zeros(self.world_size, np.int64)
        for span, counts in self.bands:
            yield ScatterUnit(self, [span], self._arrays(), starts, starts + counts, shares_files=True)
            starts = starts + counts

    def units_by_file(self, upload_bytes: int) -> Iterator[ScatterUnit]:
        """Yields units that write whole files from front to back, as many at once as `upload_bytes` holds.

        Each reads the old ranks that have keys for its new ones. Those are the ranks that are equal to them modulo
        the greatest common divisor of the two world sizes.
        """
        totals = self.counts()
        period = math.gcd(len(self.records.counts), self.world_size)
        for name in self._arrays():
            largest = int(totals.max()) * self.records.columns[name].row_bytes
            file_memory = self.files[name][0].folder.store.upload_memory(largest)
            at_once = max(1, upload_bytes // max(1, file_memory))
            for first in range(period):
                ranks = [rank for rank in range(first, self.world_size, period) if totals[rank]]
                for start in range(0, len(ranks), at_once):
                    yield self._whole_files(name, ranks[start : start + at_once], totals)

    def _whole_files(self, array: str, ranks: list[int], totals: Array) -> ScatterUnit:
        stops = np.zeros_like(totals)
        stops[ranks] = totals[ranks]
        spans = [band.span for band in self.bands if band.counts[ranks].any()]
        return ScatterUnit(self, spans, [array], np.zeros_like(totals), stops, shares_files=False)


class ScatterUnit:
    """Fills the rows from `starts[rank]` up to `stops[rank]` of each new rank's files, with the records of `spans`."""

    def __init__(
        self,
        scatter: Scatter,
        spans: Sequence[RecordSpan],
        arrays: Sequence[str],
        starts: Array,
        stops: Array,
        shares_files: bool,
    ) -> None:
        self._scatter = scatter
        self._spans = spans
        self._columns = {name: scatter.records.columns[name] for name in arrays}
        self._starts = starts
        self._stops = stops
        self._shares_files = shares_files
        self._row_bytes = sum(column.row_bytes for column in self._columns.values())
        self.nbytes = int((stops - starts).sum()) * self._row_bytes
        self.memory = 0
        if not shares_files:
            self.memory = sum(file.folder.store.upload_memory(size) for _, _, file, size in self._outputs())

    def _ranks(self) -> list[int]:
        return np.flatnonzero(self._stops > self._starts).tolist()

    def _outputs(self) -> Iterator[tuple[str, int, OutFile, int]]:
        """Yields each array and rank with its file, and the position at which this unit's part of that ends."""
        for name, column in self._columns.items():
            for rank in self._ranks():
                yield name, rank, self._scatter.files[name][rank], int(self._stops[rank]) * column.row_bytes

    def run(self, context: Context, advance: Advance) -> Receipt:
        length = max(1, 2 * context.block_bytes // (self._row_bytes + _INDEX_BYTES))
        rows = self._starts.copy()
        crcs = {(name, rank): 0 for name, rank, _, _ in self._outputs()}
        with ExitStack() as stack:
            uploads: dict[tuple[str, int], Upload] = {}
            for name, rank, file, size in self._outputs():
                upload = InPlace(file.location.path) if self._shares_files else file.location.create(size)
                uploads[name, rank] = stack.enter_context(upload.published())
            for block in self._scatter.records.blocks(self._spans, self._columns, length, context):
                advance(self._write(block, rows, uploads, crcs, context))
            if (rows != self._stops).any():
                raise self._changed(self._spans[0])
        # The size tells a resumed job whether this unit's part is still there.
        files = {file.name: FileRecord(size, crcs[name, rank]) for name, rank, file, size in self._outputs()}
        return Receipt(files=files)

    def _write(
        self,
        block: RecordBlock,
        rows: Array,
        uploads: Mapping[tuple[str, int], Upload],
        crcs: dict[tuple[str, int], int],
        context: Context,
    ) -> int:
        """Appends the block's records at `rows`, moves those and the CRCs on, and returns the bytes written."""
        scatter = self._scatter
        owners = routing.owners(block.keys, scatter.dist_type, scatter.world_size)
        # numpy sorts narrow integers by radix.
        order = owners.astype(np.min_scalar_type(scatter.world_size)).argsort(kind="stable")
        counts = np.bincount(owners, minlength=scatter.world_size)
        firsts = counts.cumsum() - counts
        counts[self._stops == self._starts] = 0  # those are another unit's
        if (rows + counts > self._stops).any():
            raise self._changed(block.span)

        for name, column in self._columns.items():
            values = block.arrays[name]
            with context.buffers.borrow(values.shape, values.dtype) as by_rank:
                values.take(order, axis=0, out=by_rank, mode="clip")  # any other mode copies twice
                for rank in np.flatnonzero(counts).tolist():
                    part = raw_bytes(by_rank[firsts[rank] : firsts[rank] + counts[rank]]).data
                    uploads[name, rank].write(int(rows[rank]) * column.row_bytes, part)
                    crcs[name, rank] = crc32(part, crcs[name, rank])
        rows += counts
        return int(counts.sum()) * self._row_bytes

    def _changed(self, span: RecordSpan) -> DamagedError:
        folder = self._scatter.records.key_file(span.rank).parent
        return DamagedError(
            f"The keys in {folder} changed while they were read. Run it again once nothing writes there."
        )
