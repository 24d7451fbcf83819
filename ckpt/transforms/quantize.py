"""Row-wise quantization, byte for byte as FBGEMM does it, in TorchRec's split form."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from msgspec import structs

from ckpt.core.arrays import BYTE, Array, DType, copy_into, is_float
from ckpt.core.blobs import Extent
from ckpt.core.boxes import Box
from ckpt.core.context import Context
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.core.notes import Note
from ckpt.core.stats import QuantizationError, Stats
from ckpt.core.tensors import LazyTensor, Origin
from ckpt.core.text import Overrides, format_size, normal_name, pairs
from ckpt.tables.sharding import TABLE_WISE, TableSharding
from ckpt.tables.table import QBIAS, QSCALE, Table, TableCatalog
from ckpt.transforms.optimizer_state import check_movable

_HALF, _FLOAT = np.dtype(np.float16), np.dtype(np.float32)
_LARGEST_HALF = float(np.finfo(_HALF).max)


def chosen_bits(catalog: TableCatalog, choices: Overrides) -> dict[str, int]:
    """By the weight's key, from `[TABLE=]BITS`. The last match wins."""
    bits = {}
    for pattern, text in pairs(choices):
        if (number := normal_name(text).removeprefix("int")) not in ("8", "4"):
            raise UsageError(f"Tables are quantized to int8 or int4, not to {text!r}.")
        bits.update({table.key: int(number) for table in catalog.match(pattern)})
    return bits


def quantize(catalog: TableCatalog, bits: Mapping[str, int]) -> TableCatalog:
    result = catalog.copy()
    for key, count in bits.items():
        table, weight = catalog.tables[key], catalog.tensor(key)
        _check(table, weight, count)
        rows = Origin(fused := _FusedRows(table, weight, count))
        width, (*parents, name) = fused.shape[1] - 4, catalog.paths[key]
        result.entries[key] = _Columns(rows, 0, width, BYTE)
        for suffix, start in ((QSCALE, width), (QBIAS, width + 2)):
            result.add((*parents, f"{name}{suffix}"), _Columns(rows, start, 1, _HALF))
        record, sharding = structs.replace(table.record, bits=count), _in_bytes(table.sharding, count)
        result.tables[key] = replace(table, record=record, sharding=sharding, states=(), inferred=False)
        sizes = f"{format_size(weight.nbytes)} of {weight.dtype} became {format_size(fused.nbytes)} of int{count}"
        result.note("quantized", key, sizes)
        for state in table.states:
            result.remove(state.key)
            result.note("dropped", state.key, "a quantized table keeps no optimizer state")
    return result


def _check(table: Table, weight: LazyTensor, bits: int) -> None:
    check_movable(table)
    if not is_float(weight.dtype):
        raise UsageError(f"Table {table.full_name!r} is {weight.dtype} already. Quantize the checkpoint it came from.")
    if table.dim * bits % 8:
        raise UsageError(f"Table {table.full_name!r} has an odd number of columns. Use --quantize {table.name}=int8.")


def _in_bytes(sharding: TableSharding, bits: int) -> TableSharding:
    shape = (sharding.shape[0], sharding.shape[1] * bits // 8)
    if any(width * bits % 8 for width in sharding.widths):
        return TableSharding(TABLE_WISE, shape, ranks=sharding.ranks[:1])
    return structs.replace(sharding, shape=shape, column_blocks=tuple(w * bits // 8 for w in sharding.column_blocks))


def quantization_notes(stats: Stats) -> list[Note]:
    errors = stats.quantization_errors
    return [
        Note("quantized", key, f"the error is at most {e.largest:.3g}, RMS {e.rms:.3g}") for key, e in errors.items()
    ]


class _FusedRows(LazyTensor):
    """Each row's bytes, then its scale and its bias. It is read in whole rows."""

    def __init__(self, table: Table, source: LazyTensor, bits: int) -> None:
        super().__init__(BYTE, (table.rows, table.dim * bits // 8 + 4))
        self._table, self._source, self._bits = table, source, bits

    def _source_box(self, rows: range) -> Box:
        return Box((rows.start, 0), (len(rows), self._table.dim))

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        return self._source.extents(self._source_box(box.rows), context)

    def read(self, box: Box, out: Array, context: Context) -> None:
        height = max(1, context.block_bytes // (max(4, self._source.dtype.itemsize) * self._table.dim))
        for start in range(0, len(out), height):
            part = self._source_box(box.rows[start : start + height])
            with context.buffers.borrow(part.sizes, self._source.dtype) as values, np.errstate(all="ignore"):
                self._source.read(part, values, context)
                self._quantize(values.astype(_FLOAT, copy=False), out[start : start + height], part.rows, context)

    def _quantize(self, values: Array, out: Array, rows: range, context: Context) -> None:
        """Uses `values` as scratch. Every step is in float32 and in FBGEMM's order, since each one rounds."""
        low, high, top = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True), 2**self._bits - 1
        self._refuse_unrepresentable(low, high, rows)
        bias = low.astype(_HALF)
        scale = ((high - bias.astype(_FLOAT)) / _FLOAT.type(top)).astype(_HALF)
        scale[scale == 0] = 1
        values -= bias.astype(_FLOAT)
        values *= 1 / scale.astype(_FLOAT)
        with context.buffers.borrow(values.shape, _FLOAT) as levels:
            np.rint(values, out=levels).clip(0, top, out=levels)
            copy_into(out[:, :-4], _packed(levels.astype(BYTE), self._bits))
            values -= levels
        out[:, -4:-2], out[:, -2:] = scale.view(BYTE), bias.view(BYTE)
        values *= scale.astype(_FLOAT)
        self._count(values, context)

    def _refuse_unrepresentable(self, low: Array, high: Array, rows: range) -> None:
        if len(bad := np.flatnonzero(~((low >= -_LARGEST_HALF) & (high <= _LARGEST_HALF)))):
            worst = max(low[bad[0], 0], high[bad[0], 0], key=abs)
            raise CheckpointError(
                f"Table {self._table.full_name!r} cannot be quantized: row {rows[bad[0]]} holds "
                f"{'NaN' if np.isnan(worst) else f'{worst:g}, which is beyond fp16'}. "
                "Its training has probably diverged; use an earlier checkpoint."
            )

    def _count(self, errors: Array, context: Context) -> None:
        flat = errors.reshape(-1)
        largest = max(float(flat.max()), -float(flat.min()))
        error = QuantizationError(flat.size, float(np.einsum("i,i", flat, flat)), largest)
        context.stats.add_quantization_error(self._table.key, error)


def _packed(levels: Array, bits: int) -> Array:
    """int4 has its first value in the low half of a byte."""
    if bits == 8:
        return levels
    both = levels.view("<u2")
    return np.asarray(both | (both >> 4)).astype(BYTE)


class _Columns(LazyTensor):
    """One of the three tensors that the fused rows are split into."""

    origin: Origin

    def __init__(self, origin: Origin, start: int, width: int, dtype: DType) -> None:
        super().__init__(dtype, (origin.source.shape[0], width))
        self.origin, self._start = origin, start

    def read(self, box: Box, out: Array, context: Context) -> None:
        height = self.origin.height(context.block_bytes)
        low, high = (self._start + column * self.dtype.itemsize for column in (box.offsets[1], box.stops[1]))
        for start in range(0, len(out), height):
            with self.origin.values(box.rows[start : start + height], context) as rows:
                copy_into(out[start : start + height], rows[:, low:high].view(self.dtype))

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        return self.origin.source.extents(self.origin.box(box.rows), context)

    def has_seam(self, column: int) -> bool:
        return False
