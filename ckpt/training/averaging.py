"""The mean of 2D replicas, made one band at a time so that the live model stays as it is."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist

from ckpt.core.arrays import Array, copy_into
from ckpt.core.boxes import Box
from ckpt.core.context import Context
from ckpt.core.tensors import DerivedTensor, LazyTensor
from ckpt.core.text import MiB
from ckpt.core.topology import Topology
from ckpt.state.tensors import as_torch

_BAND_BYTES = 8 * MiB


class Averager:
    """Every replica goes through the same bands in the same order, whichever of them writes the result."""

    def __init__(
        self,
        pieces: list[tuple[str, Box, Topology]],
        tensors: Mapping[str, LazyTensor],
        group_of: Callable[[Topology], Any],
    ) -> None:
        self._tensors = tensors
        self._bands = self._means(pieces, group_of)
        self._current: tuple[str, Box, Array] | None = None

    def _means(
        self, pieces: list[tuple[str, Box, Topology]], group_of: Callable[[Topology], Any]
    ) -> Iterator[tuple[str, Box, Array]]:
        with Context() as context:
            for key, box, topology in pieces:
                for band in box.blocks(_BAND_BYTES // self._tensors[key].dtype.itemsize):
                    values = self._tensors[key].numpy(context, band)
                    dist.all_reduce(as_torch(values), dist.ReduceOp.AVG, group_of(topology))
                    yield key, band, values

    def read(self, key: str, box: Box, out: Array) -> None:
        """Boxes must be asked for in the order of the pieces, and within a piece from top to bottom."""
        filled = 0
        while True:
            if self._current and self._current[0] == key and (part := self._current[1].intersect(box)):
                copy_into(out[part.within(box)], self._current[2][part.within(self._current[1])])
                filled += part.numel
            if filled == np.size(out):
                return
            self._current = next(self._bands)

    def finish(self) -> None:
        """Takes part in the remaining bands, which the other replicas are waiting for. Also after a failure."""
        for _ in self._bands:
            pass


class Mean(DerivedTensor):
    def __init__(self, key: str, source: LazyTensor, averager: Averager) -> None:
        super().__init__(source)
        self._key, self._averager = key, averager

    def read(self, box: Box, out: Array, context: Context) -> None:
        self._averager.read(self._key, box, out)
