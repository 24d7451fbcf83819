"""Row-wise quantization, byte for byte as FBGEMM does it, in TorchRec's split form."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from msgspec import structs

from ckpt.core.arrays import BYTE, Array, DType, copy_into, is_float
from ckpt.core.boxes import Box
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.reading.stats import QuantizationError, Stats
from ckpt.core.tensors.lazy import LazyTensor, Origin
from ckpt.core.text import Overrides, format_size, normal_name, pairs
from ckpt.tables.names import is_glob
from ckpt.tables.sharding import TABLE_WISE, TableSharding
from ckpt.tables.table import QBIAS, QSCALE, Table, TableCatalog
from ckpt.transforms.edits import TableEdit, apply_edits

_HALF = np.dtype(np.float16)
_FLOAT = np.dtype(np.float32)
_LARGEST_HALF = float(np.finfo(_HALF).max)


def chosen_bits(catalog: TableCatalog, choices: Overrides) -> dict[str, int]:
    """Returns the bits of each table by the key of its weight, from `[TABLE=]BITS`. The last match wins."""
    bits = {}
    for pattern, text in pairs(choices):
        number = normal_name(text).removeprefix("int")
        if number not in ("8", "4"):
            raise UsageError(f"Tables are quantized to int8 or int4, not to {text!r}.")
        # TorchRec serves only its own tables quantized, so a glob leaves torch's embeddings alone.
        tables = catalog.match(pattern, or_embeddings=not is_glob(pattern))
        bits.update({table.key: int(number) for table in tables})
    return bits


def quantize(catalog: TableCatalog, bits: Mapping[str, int]) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog with these tables quantized to this many bits, by the key of their weight."""
    edits = [_quantize_table(catalog, catalog.tables[key], count) for key, count in bits.items()]
    quantized, notes = apply_edits(catalog, edits)
    floats = {key: key for key in quantized.entries if key not in bits}  # a head stays as it is, and is no longer tied
    return replace(quantized, parameters=catalog.parameters.with_keys(floats)), notes


def _quantize_table(catalog: TableCatalog, table: Table, bits: int) -> TableEdit:
    weight = catalog.tensor(table.key)
    _check(table, weight, bits)
    fused = _FusedRows(table, weight, bits)
    origin = Origin(fused)
    width = fused.shape[1] - 4
    *parents, name = catalog.paths[table.key]
    tensors: dict[str, LazyTensor] = {table.key: _Columns(origin, 0, width, BYTE)}
    paths = {}
    for suffix, start in ((QSCALE, width), (QBIAS, width + 2)):
        tensors[table.key + suffix] = _Columns(origin, start, 1, _HALF)
        paths[table.key + suffix] = (*parents, f"{name}{suffix}")

    quantized = replace(
        table.with_record(bits=bits),
        sharding=_in_bytes(table.sharding, bits),
        states=(),
        scales=tuple(paths),
        inferred=False,
        unknown_blocks=None,
    )
    sizes = f"{format_size(weight.nbytes)} of {weight.dtype} became {format_size(fused.nbytes)} of int{bits}"
    notes = [Note("quantized", table.key, sizes)]
    notes += [Note("dropped", state.key, "a quantized table keeps no optimizer state") for state in table.states]
    return TableEdit(quantized, tensors, paths, [state.key for state in table.states], notes)


def _check(table: Table, weight: LazyTensor, bits: int) -> None:
    table.move(table)  # every row stays in its place, but a kind that is not understood is refused
    if not is_float(weight.dtype):
        raise UsageError(f"Table {table.full_name!r} is {weight.dtype} already. Quantize the checkpoint it came from.")
    if table.dim * bits % 8:
        raise UsageError(f"Table {table.full_name!r} has an odd number of columns. Use --quantize {table.name}=int8.")


def _in_bytes(sharding: TableSharding, bits: int) -> TableSharding:
    shape = (sharding.shape[0], sharding.shape[1] * bits // 8)
    if any(width * bits % 8 for width in sharding.widths):
        return TableSharding(TABLE_WISE, shape, ranks=sharding.ranks[:1])
    column_blocks = tuple(width * bits // 8 for width in sharding.column_blocks)
    return structs.replace(sharding, shape=shape, column_blocks=column_blocks)


def quantization_notes(stats: Stats) -> list[Note]:
    """Returns a note with the measured error of each quantized table."""
    return [
        Note("quantized", key, f"the error is at most {error.largest:.3g}, RMS {error.rms:.3g}")
        for key, error in stats.quantization_errors.items()
    ]


def quantize_rows(table: Table, rows: Array, values: Array, bits: int, context: Context) -> dict[str, Array]:
    """Returns the bytes, scales and biases of some rows of a table, by the suffix of their key. It spoils `values`."""
    fused = np.empty((len(rows), table.dim * bits // 8 + 4), BYTE)
    with np.errstate(all="ignore"):
        _Quantizer(table, bits).quantize(values.astype(_FLOAT, copy=False), fused, rows, context)
    return {"": fused[:, :-4], QSCALE: fused[:, -4:-2].view(_HALF), QBIAS: fused[:, -2:].view(_HALF)}


def _refuse_unrepresentable(table: Table, low: Array, high: Array, rows: range | Array) -> None:
    bad = np.flatnonzero(~((low >= -_LARGEST_HALF) & (high <= _LARGEST_HALF)))
    if len(bad):
        worst = max(low[bad[0], 0], high[bad[0], 0], key=abs)
        value = "NaN" if np.isnan(worst) else f"{worst:g}, which is beyond fp16"
        raise CheckpointError(
            f"Table {table.full_name!r} cannot be quantized: row {rows[bad[0]]} holds {value}. "
            "Its training has probably diverged; use an earlier checkpoint."
        )


class _FusedRows(LazyTensor):
    """Each row's bytes, then its scale and its bias. It is read in whole rows."""

    def __init__(self, table: Table, source: LazyTensor, bits: int) -> None:
        super().__init__(BYTE, (table.rows, table.dim * bits // 8 + 4))
        self._table = table
        self._source = source
        self._quantizer = _Quantizer(table, bits)

    def _source_box(self, rows: range) -> Box:
        return Box((rows.start, 0), (len(rows), self._table.dim))

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        return self._source.extents(self._source_box(box.rows), context)

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        return self._source.stored_under(self._source_box(box.rows))

    def read(self, box: Box, out: Array, context: Context) -> None:
        height = max(1, context.block_bytes // (max(4, self._source.dtype.itemsize) * self._table.dim))
        for start in range(0, len(out), height):
            part = self._source_box(box.rows[start : start + height])
            with context.buffers.borrow(part.sizes, self._source.dtype) as values, np.errstate(all="ignore"):
                self._source.read(part, values, context)
                floats = values.astype(_FLOAT, copy=False)
                self._quantizer.quantize(floats, out[start : start + height], part.rows, context)


class _Quantizer:
    """Turns float rows of one table into fused rows."""

    def __init__(self, table: Table, bits: int) -> None:
        self._table = table
        self._bits = bits

    def quantize(self, values: Array, out: Array, rows: range | Array, context: Context) -> None:
        """Uses `values` as scratch. Every step is in float32 and in FBGEMM's order, since each one rounds."""
        low = values.min(axis=1, keepdims=True)
        high = values.max(axis=1, keepdims=True)
        top = 2**self._bits - 1
        _refuse_unrepresentable(self._table, low, high, rows)
        bias = low.astype(_HALF)
        scale = ((high - bias.astype(_FLOAT)) / _FLOAT.type(top)).astype(_HALF)
        scale[scale == 0] = 1
        values -= bias.astype(_FLOAT)
        values *= 1 / scale.astype(_FLOAT)
        with context.buffers.borrow(values.shape, _FLOAT) as levels:
            np.rint(values, out=levels).clip(0, top, out=levels)
            copy_into(out[:, :-4], _packed(levels.astype(BYTE), self._bits))
            values -= levels
        out[:, -4:-2] = scale.view(BYTE)
        out[:, -2:] = bias.view(BYTE)
        values *= scale.astype(_FLOAT)
        self._record_errors(values, context)

    def _record_errors(self, errors: Array, context: Context) -> None:
        flat = errors.reshape(-1)
        largest = max(float(flat.max()), -float(flat.min()))
        error = QuantizationError(flat.size, float(np.einsum("i,i", flat, flat)), largest)
        context.stats.add_quantization_error(self._table.key, error)


def _packed(levels: Array, bits: int) -> Array:
    """Returns the levels as bytes. int4 has its first value in the low half of a byte."""
    if bits == 8:
        return levels
    both = levels.view("<u2")
    return np.asarray(both | (both >> 4)).astype(BYTE)


class _Columns(LazyTensor):
    """One of the three tensors that the fused rows are split into."""

    origin: Origin

    def __init__(self, origin: Origin, start: int, width: int, dtype: DType) -> None:
        super().__init__(dtype, (origin.source.shape[0], width))
        self.origin = origin
        self._start = start

    def read(self, box: Box, out: Array, context: Context) -> None:
        height = self.origin.height(context.block_bytes)
        low = self._start + box.offsets[1] * self.dtype.itemsize
        high = self._start + box.stops[1] * self.dtype.itemsize
        for start in range(0, len(out), height):
            with self.origin.values(box.rows[start : start + height], context) as rows:
                copy_into(out[start : start + height], rows[:, low:high].view(self.dtype))

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        return self.origin.source.extents(self.origin.box(box.rows), context)

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        return self.origin.source.stored_under(self.origin.box(box.rows))

    def has_seam(self, column: int) -> bool:
        return False
