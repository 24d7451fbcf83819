"""The mean of 2D replicas, made one band at a time so that the live model stays as it is."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ckpt.core.arrays import BYTE, Array, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import DerivedTensor, LazyTensor
from ckpt.core.text import MiB
from ckpt.engine.ranks.team import Team
from ckpt.training.saving.planner import Mean

_BAND_BYTES = 8 * MiB
# Sums are wider than the values, so that the mean of equal ones is exact. A delta counts on that for unchanged rows.
_SUM_DTYPES = {4: np.float64, 8: np.longdouble}


class Averager:
    """Every replica goes through the same bands in the same order, and sends each to the one that writes it.

    A rank that fails goes on sending and receiving, since the others wait for it. `finish` then raises, so that the
    values that it has sent are never committed.
    """

    def __init__(self, tensors: Mapping[str, LazyTensor], team: Team) -> None:
        """Allocates all that it takes to go on after a failure, while a failure can still be told to the others."""
        self._tensors = tensors
        self._team = team
        self._transfer = np.empty(_BAND_BYTES if team.size > 1 else 0, BYTE)
        self._bands: Iterator[tuple[Mean, Box]] = iter(())
        self._current: tuple[str, Box, Array] | None = None
        self._failure: Exception | None = None

    def start(self, means: Sequence[Mean]) -> None:
        self._bands = self._bands_of(means)

    def _bands_of(self, means: Sequence[Mean]) -> Iterator[tuple[Mean, Box]]:
        for mean in means:
            itemsize = self._tensors[mean.key].dtype.itemsize
            for band in mean.box.blocks(_BAND_BYTES // itemsize):
                yield mean, band

    def read(self, key: str, box: Box, out: Array) -> None:
        """Boxes must be asked for in the order of the means, and within one from top to bottom."""
        filled = 0
        while True:
            if self._current and self._current[0] == key:
                _, band, values = self._current
                part = band.intersect(box)
                if part:
                    out[part.within(box)] = values[part.within(band)]
                    filled += part.numel
            if filled == box.numel:
                return
            self._exchange(*next(self._bands))
            if self._failure:
                raise self._failure

    def finish(self) -> None:
        """Takes part in the remaining bands. It must be called also after a failure."""
        for mean, band in self._bands:
            self._exchange(mean, band)
        if self._failure:
            raise self._failure

    def _exchange(self, mean: Mean, band: Box) -> None:
        tensor = self._tensors[mean.key]
        values = np.ndarray(band.sizes, tensor.dtype, self._transfer)
        if mean.writer != self._team.rank:
            self._read_own(tensor, band, values)
            self._team.send(raw_bytes(values), mean.writer)
            return
        total = None
        for rank in mean.ranks:  # in one order, whoever writes
            if rank == self._team.rank:
                self._read_own(tensor, band, values)
            else:
                self._team.receive(raw_bytes(values), rank)
            total = self._add(total, values)
        if total is not None:
            total /= len(mean.ranks)
            self._current = (mean.key, band, total)

    def _read_own(self, tensor: LazyTensor, band: Box, out: Array) -> None:
        try:
            with Context() as context:
                tensor.read(band, out, context)
        except Exception as error:
            self._failure = self._failure or error

    def _add(self, total: Array | None, values: Array) -> Array | None:
        try:
            if total is None:
                return values.astype(_SUM_DTYPES.get(values.itemsize, np.float32))
            with np.errstate(all="ignore"):
                total += values.astype(total.dtype, copy=False)
        except MemoryError as error:
            self._failure = self._failure or error
        return total


class Averaged(DerivedTensor):
    """The mean of a tensor's replicas."""

    def __init__(self, key: str, source: LazyTensor, averager: Averager) -> None:
        super().__init__(source)
        self._key = key
        self._averager = averager

    def read(self, box: Box, out: Array, context: Context) -> None:
        self._averager.read(self._key, box, out)
