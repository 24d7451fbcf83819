"""The unit that compares bands of two tensors."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array, bits_differ, is_float
from ckpt.core.boxes import Box
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.reading.stats import RowDifference
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.cutting import Wanted, cut_steps, in_units
from ckpt.engine.pool import Advance, CallUnit
from ckpt.engine.resources import unit_bytes


class Pair(NamedTuple):
    """Two tensors of one shape. `remark` is added to the message if they differ."""

    key: str
    a: LazyTensor
    b: LazyTensor
    remark: str = ""


class ByRow(LazyTensor):
    """Flat row-wise state as [rows, column blocks], so that a table's row counts once."""

    def __init__(self, flat: LazyTensor, rows: int) -> None:
        super().__init__(flat.dtype, (rows, flat.shape[0] // rows))
        self._flat = flat

    def read(self, box: Box, out: Array, context: Context) -> None:
        for column, block in enumerate(box.columns):
            start = block * self.shape[0] + box.rows.start
            self._flat.read(Box((start,), box.sizes[:1]), out[:, column], context)


def _compare(bands: list[tuple[Pair, Box]], context: Context, advance: Advance) -> None:
    """Counts the rows that differ in the context's stats."""

    def extents(block: tuple[Pair, Box, Box]) -> list[Extent]:
        pair, _, box = block
        return [*pair.a.extents(box, context), *pair.b.extents(box, context)]

    blocks = ((pair, band, box) for pair, band in bands for box in _blocks(pair, band, context))
    counted: dict[tuple[str, Box], Array] = {}  # for the band whose rows each come in several blocks
    for pair, band, box in context.reader.ahead(blocks, extents):
        a = pair.a.numpy(context, box)
        b = pair.b.numpy(context, box)
        advance(a.nbytes)
        if is_float(a.dtype):
            context.stats.add_difference(pair.key, RowDifference(squared_size=_sum_of_squares(a)))
        differs = _differs(a, b)
        if not differs.any():
            continue
        rows = differs.reshape(len(box.rows), -1).any(axis=1)
        if box.sizes[1:] != band.sizes[1:]:
            if (pair.key, band) not in counted:
                counted = {(pair.key, band): np.zeros(len(band.rows), bool)}
            is_counted = counted[pair.key, band][box.within(band)[0]]
            rows &= ~is_counted
            is_counted |= rows
        gaps = _gaps(a[differs], b[differs])
        difference = RowDifference(int(rows.sum()), float(gaps.max()), _sum_of_squares(gaps))
        context.stats.add_difference(pair.key, difference)


def _blocks(pair: Pair, band: Box, context: Context) -> Iterator[Box]:
    """Cuts a band as suits the side that is stored transposed, if one is."""
    max_numel = context.block_bytes // 8
    leading = pair.b if pair.a.tiling_dims(band, max_numel, context) is None else pair.a
    return leading.blocks(band, max_numel, context)


def compare_units(pairs: list[Pair]) -> dict[int, CallUnit]:
    by_key = {pair.key: pair for pair in pairs}
    size = unit_bytes(sum(pair.a.nbytes for pair in pairs))
    steps = cut_steps((Wanted.whole(pair.key, pair.a) for pair in pairs), size)
    units = {}
    for number, group in enumerate(in_units(steps, size)):
        bands = [(by_key[piece.key], piece.box) for step in group for piece in step.pieces]
        nbytes = sum(box.numel * pair.a.dtype.itemsize for pair, box in bands)
        units[number] = CallUnit(functools.partial(_compare, bands), nbytes)
    return units


def _widened(values: Array) -> Array:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _differs(a: Array, b: Array) -> Array:
    """Compares bits where the dtypes are equal, so that NaN equals itself and -0 differs from 0."""
    if a.dtype != b.dtype:
        a = _widened(a)
        b = _widened(b)
        return np.asarray((a != b) & ~(np.isnan(a) & np.isnan(b)))
    return bits_differ(a, b)


def _gaps(a: Array, b: Array) -> Array:
    """Returns how far apart each two values are, as float64. NaN is infinitely far from all else."""
    if a.dtype == b.dtype and a.dtype.kind in "iu":  # a float could not tell large neighbours apart
        return np.asarray(np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64), np.float64)
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.abs(_widened(a) - _widened(b)), nan=np.inf, posinf=np.inf))


def _sum_of_squares(values: Array) -> float:
    flat = values.reshape(-1)
    if flat.itemsize < 4:
        flat = flat.astype(np.float32)
    return float(np.einsum("i,i", flat, flat))
