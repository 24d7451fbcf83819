"""What `stats` counts in each block of values, and the units that read those blocks."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array, is_finite
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.dynamic.reader import Records, RecordSpan
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import unit_bytes

FIRST_IDS = 10
# The leading bits of a positive float32 rise with its logarithm. These give 16 bins for each doubling.
_DROPPED_BITS = 19
_BINS = 1 << (31 - _DROPPED_BITS)


class Counts(ABC):
    """What has been seen of one tensor. Workers each count for themselves, and the counts are then added."""

    @abstractmethod
    def count(self, values: Array, ids: Sequence[int] | Array) -> None:
        """Takes in a block, with the id of each of its rows."""

    @abstractmethod
    def add(self, other: Counts) -> None:
        """Takes in the counts of later blocks."""


class NonFiniteValues(Counts):
    def __init__(self) -> None:
        self.nan = 0
        self.infinite = 0

    def count(self, values: Array, ids: Sequence[int] | Array) -> None:
        if not is_finite(values):
            self.nan += int(np.isnan(values).sum())
            self.infinite += int(np.isinf(values).sum())

    def add(self, other: Counts) -> None:
        assert isinstance(other, NonFiniteValues)
        self.nan += other.nan
        self.infinite += other.infinite


class UntrainedRows(NonFiniteValues):
    """Counts the rows of optimizer state that are all zero, besides."""

    def __init__(self) -> None:
        super().__init__()
        self.untrained = 0

    def count(self, values: Array, ids: Sequence[int] | Array) -> None:
        super().count(values, ids)
        suspects = values[values[:, 0] == 0]
        self.untrained += len(suspects) - int(np.count_nonzero(suspects.any(axis=1)))

    def add(self, other: Counts) -> None:
        assert isinstance(other, UntrainedRows)
        super().add(other)
        self.untrained += other.untrained


class RowNorms(Counts):
    """The rows of a table.

    Attributes:
        non_finite: the number of rows with NaN or infinity, and `first_non_finite` the ids of the first.
        zero: the number of rows that are all zero.
        bins: how many of the other rows have a norm in each bin. `edge` gives a bin's lowest norm.
        smallest, largest, total: of those norms.
    """

    def __init__(self) -> None:
        self.non_finite = 0
        self.first_non_finite: list[int] = []
        self.zero = 0
        self.bins = np.zeros(_BINS, np.int64)
        self.smallest = math.inf
        self.largest = 0.0
        self.total = 0.0

    @staticmethod
    def edge(number: int) -> float:
        return float(np.array(number << _DROPPED_BITS, np.uint32).view(np.float32))

    def count(self, values: Array, ids: Sequence[int] | Array) -> None:
        with np.errstate(all="ignore"):
            floats = values.astype(np.float32, copy=False)
            norms = np.sqrt(np.einsum("ij,ij->i", floats, floats))
            odd = np.flatnonzero(~((norms > 0) & (norms < np.inf)))
            if len(odd):
                norms = np.concatenate([np.delete(norms, odd), self._count_odd_rows(values[odd], odd, ids)])
        if len(norms):
            self.bins += np.bincount(norms.view(np.int32) >> _DROPPED_BITS, minlength=_BINS)
            self.smallest = min(self.smallest, float(norms.min()))
            self.largest = max(self.largest, float(norms.max()))
            self.total += float(norms.sum(dtype=np.float64))

    def _count_odd_rows(self, rows: Array, positions: Array, ids: Sequence[int] | Array) -> Array:
        """Looks again at rows whose norm came out as zero or not finite. Returns those that are merely out of range."""
        is_zero = ~rows.any(axis=1)
        self.zero += int(is_zero.sum())
        rows = rows[~is_zero].astype(np.float64)
        is_bad = ~np.isfinite(rows).all(axis=1)
        self.non_finite += int(is_bad.sum())
        first = positions[~is_zero][is_bad][: FIRST_IDS - len(self.first_non_finite)]
        self.first_non_finite += [int(ids[position]) for position in first]
        limits = np.finfo(np.float32)
        return np.asarray(np.linalg.norm(rows[~is_bad], axis=1).clip(limits.tiny, limits.max), np.float32)

    def add(self, other: Counts) -> None:
        assert isinstance(other, RowNorms)
        self.non_finite += other.non_finite
        self.first_non_finite = [*self.first_non_finite, *other.first_non_finite][:FIRST_IDS]
        self.zero += other.zero
        self.bins += other.bins
        self.smallest = min(self.smallest, other.smallest)
        self.largest = max(self.largest, other.largest)
        self.total += other.total


class RowScan(ABC):
    """Values that are to be read, and the sum of what is counted in them.

    Attributes:
        counts: complete once `CountUnit.add_up` has run for all units.
    """

    def __init__(self, new_counts: Callable[[], Counts], nbytes: int) -> None:
        self.new_counts = new_counts
        self.nbytes = nbytes
        self.counts = new_counts()

    @abstractmethod
    def parts(self, nbytes: int) -> Iterator[tuple[Box | RecordSpan, int]]:
        """Yields parts of about so many bytes, each with its size."""

    @abstractmethod
    def blocks(self, part: Box | RecordSpan, context: Context) -> Iterator[tuple[Array, Sequence[int] | Array]]:
        """Yields the values of a part with the ids of their rows. Each block is valid until the next."""


class TensorScan(RowScan):
    """A tensor, in whole rows unless its values count one by one."""

    def __init__(self, tensor: LazyTensor, new_counts: Callable[[], Counts]) -> None:
        super().__init__(new_counts, tensor.nbytes)
        self._tensor = tensor
        self._least_numel = 1 if new_counts is NonFiniteValues else math.prod(tensor.shape[1:])

    def _numel(self, nbytes: int) -> int:
        return max(self._least_numel, nbytes // max(4, self._tensor.dtype.itemsize))

    def parts(self, nbytes: int) -> Iterator[tuple[Box | RecordSpan, int]]:
        for box in Box.whole(self._tensor.shape).blocks(self._numel(nbytes)) if self.nbytes else ():
            yield box, box.numel * self._tensor.dtype.itemsize

    def blocks(self, part: Box | RecordSpan, context: Context) -> Iterator[tuple[Array, Sequence[int] | Array]]:
        assert isinstance(part, Box)
        tensor = self._tensor
        numel = self._numel(context.block_bytes)
        if tensor.tiling_dims(part, numel, context):  # each block of rows is another pass over a transposed tensor
            numel = self._numel(context.max_block_bytes)
        for box in context.reader.ahead(part.blocks(numel), lambda box: tensor.extents(box, context)):
            with context.buffers.borrow(box.sizes, tensor.dtype) as values:
                tensor.read(box, values, context)
                yield values, box.rows


class DumpScan(RowScan):
    """One array of a dynamic table."""

    def __init__(self, records: Records, array: str, new_counts: Callable[[], Counts]) -> None:
        self._row_bytes = max(1, records.columns[array].row_bytes)
        super().__init__(new_counts, records.count * self._row_bytes)
        self._records = records
        self._array = array

    def parts(self, nbytes: int) -> Iterator[tuple[Box | RecordSpan, int]]:
        for span in self._records.spans():
            yield from ((part, part.length * self._row_bytes) for part in span.cut(max(1, nbytes // self._row_bytes)))

    def blocks(self, part: Box | RecordSpan, context: Context) -> Iterator[tuple[Array, Sequence[int] | Array]]:
        assert isinstance(part, RecordSpan)
        length = max(1, context.block_bytes // self._row_bytes)
        for block in self._records.blocks([part], [self._array], length, context):
            yield block.arrays[self._array], block.keys


class _ScanPart(NamedTuple):
    scan: RowScan
    place: Box | RecordSpan


class CountUnit:
    """Counts in some parts of some scans."""

    memory = 0

    def __init__(self) -> None:
        self.nbytes = 0
        self.parts: list[_ScanPart] = []
        self._counts: dict[RowScan, Counts] = {}

    def run(self, context: Context, advance: Advance) -> Receipt:
        for scan, place in self.parts:
            counts = self._counts.setdefault(scan, scan.new_counts())
            for values, ids in scan.blocks(place, context):
                counts.count(values, ids)
                advance(values.nbytes)
        return Receipt()

    def add_up(self) -> None:
        for scan, counts in self._counts.items():
            scan.counts.add(counts)


def count_units(scans: Iterable[RowScan]) -> list[CountUnit]:
    """Returns the units in the order of the rows."""
    scans = list(scans)
    size = unit_bytes(sum(scan.nbytes for scan in scans))
    units: list[CountUnit] = []
    for scan in scans:
        for place, nbytes in scan.parts(size):
            if not units or units[-1].nbytes + nbytes > size:
                units.append(CountUnit())
            units[-1].parts.append(_ScanPart(scan, place))
            units[-1].nbytes += nbytes
    return units
