"""The mean of 2D replicas, made one band at a time so that the live model stays as it is."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import BYTE, Array
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import DerivedTensor, LazyTensor
from ckpt.core.text import MiB
from ckpt.engine.ranks.team import Team
from ckpt.training.replicas import ReplicaExchange

_BAND_BYTES = 8 * MiB
# Sums are wider than the values, so that the mean of equal ones is exact. A delta counts on that for unchanged rows.
_SUM_DTYPES = {4: np.float64, 8: np.longdouble}


class Mean(NamedTuple):
    """A piece that `writer` stores as the mean of all `ranks`."""

    key: str
    box: Box
    ranks: list[int]
    writer: int


class _MeanBand(NamedTuple):
    """The mean of one band, as the rank that writes it has it."""

    key: str
    box: Box
    values: Array


class Averager:
    """Averages replicas. All go through the same bands in the same order, and send each to the rank that writes it."""

    def __init__(self, tensors: Mapping[str, LazyTensor], team: Team) -> None:
        """Allocates all that it takes to go on after a failure, while a failure can still be told to the others."""
        self._tensors = tensors
        self._exchange = ReplicaExchange(team)
        self._transfer = np.empty(_BAND_BYTES if team.size > 1 else 0, BYTE)
        self._bands: Iterator[tuple[Mean, Box]] = iter(())
        self._current: _MeanBand | None = None

    @contextmanager
    def averaging(self, means: Sequence[Mean]) -> Iterator[None]:
        """Lets the block read the means that this rank writes. Every replica must enter it.

        At its end, the rank takes part in the remaining bands, also after a failure.
        """
        self._bands = self._bands_of(means)
        try:
            yield
        finally:
            for mean, band in self._bands:
                self._average(mean, band)
            self._exchange.raise_failure()

    def read(self, key: str, box: Box, out: Array) -> None:
        """Reads a box of a mean. Boxes must be asked for in the order of the means, and each from top to bottom."""
        filled = 0
        while True:
            current = self._current
            if current and current.key == key:
                part = current.box.intersect(box)
                if part:
                    out[part.within(box)] = current.values[part.within(current.box)]
                    filled += part.numel
            if filled == box.numel:
                return
            self._average(*next(self._bands))
            self._exchange.raise_failure()

    def _bands_of(self, means: Sequence[Mean]) -> Iterator[tuple[Mean, Box]]:
        for mean in means:
            itemsize = self._tensors[mean.key].dtype.itemsize
            for band in mean.box.blocks(_BAND_BYTES // itemsize):
                yield mean, band

    def _average(self, mean: Mean, band: Box) -> None:
        """Takes part in one band. The sum goes in the order of the ranks, whichever of them writes."""
        tensor = self._tensors[mean.key]
        total: Array | None = None

        def read_own(values: Array) -> None:
            with Context() as context:
                tensor.read(band, values, context)

        def add(values: Array) -> None:
            nonlocal total
            if total is None:
                total = values.astype(_SUM_DTYPES.get(values.itemsize, np.float32))
                return
            with np.errstate(all="ignore"):
                total += values.astype(total.dtype, copy=False)

        memory = np.ndarray(band.sizes, tensor.dtype, self._transfer)
        self._exchange.collect(memory, mean.ranks, mean.writer, fill=read_own, take=add)
        if total is not None:
            total /= len(mean.ranks)
            self._current = _MeanBand(mean.key, band, total)


class Averaged(DerivedTensor):
    """The mean of a tensor's replicas."""

    def __init__(self, key: str, source: LazyTensor, averager: Averager) -> None:
        super().__init__(source)
        self._key = key
        self._averager = averager

    def read(self, box: Box, out: Array, context: Context) -> None:
        self._averager.read(self._key, box, out)
