"""A quantized table's rows as TorchRec looks them up."""

from collections.abc import Iterator

import numpy as np

from ckpt.core.arrays import BYTE, Array
from ckpt.core.boxes import Box
from ckpt.core.errors import UnsupportedError, UsageError
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import format_shape
from ckpt.tables.table import QBIAS, QSCALE, Table, TableCatalog

_HALF = np.dtype(np.float16)
_FLOAT = np.dtype(np.float32)


def dequantize(catalog: TableCatalog, table: Table, stated_bits: int | None) -> "Dequantized":
    """Returns the float32 rows of a table that is stored in TorchRec's split form.

    Args:
        stated_bits: What the user says that a value has. Only our own exports record it.
    """
    weight = catalog.tensor(table.key)
    keys = [table.key + QSCALE, table.key + QBIAS]
    if weight.dtype != BYTE or set(keys) != set(table.scales):
        raise UnsupportedError(
            f"Table {table.full_name!r} is {weight.dtype}, and not uint8 with a {QSCALE} and a {QBIAS} beside it, so "
            "its vectors are unknown. Use the checkpoint that it came from, or have TorchRec save it with "
            "quant_state_dict_split_scale_bias."
        )
    for key in keys:
        tensor = catalog.tensor(key)
        # TorchRec's modules hold a float16 either as such or as its two bytes.
        if (tensor.dtype, tensor.shape) not in ((_HALF, (table.rows, 1)), (BYTE, (table.rows, 2))):
            raise UnsupportedError(
                f"{key!r} is {format_shape(tensor.shape)} of {tensor.dtype}, and not one float16 for each of the "
                f"{table.rows:,} rows of its table. Use the checkpoint that it came from."
            )
    return Dequantized(weight, catalog.tensor(keys[0]), catalog.tensor(keys[1]), _bits(table, stated_bits))


def _bits(table: Table, stated: int | None) -> int:
    recorded = table.record.bits
    if recorded and stated and recorded != stated:
        raise UsageError(f"Table {table.full_name!r} was quantized to int{recorded}. Leave out --bits.")
    bits = recorded or stated
    if bits is None:
        raise UsageError(
            f"Table {table.full_name!r} is quantized, and the checkpoint does not say how: a row may hold {table.dim} "
            f"values of int8, or {2 * table.dim} of int4. Give --bits 8 or --bits 4."
        )
    return bits


class Dequantized(LazyTensor):
    """Each level times its row's scale, plus its row's bias.

    The product is exact in float32, so only the sum rounds, as in FBGEMM's fused multiply-add.
    """

    def __init__(self, weight: LazyTensor, scales: LazyTensor, biases: LazyTensor, bits: int) -> None:
        super().__init__(_FLOAT, (weight.shape[0], weight.shape[1] * 8 // bits))
        self.bits = bits
        self._sources = (weight, scales, biases)

    def read(self, box: Box, out: Array, context: Context) -> None:
        packed, scales, biases = (source.numpy(context, _whole_rows(source, box)) for source in self._sources)
        levels = packed if self.bits == 8 else _unpacked(packed)
        with np.errstate(all="ignore"):
            np.multiply(levels[:, box.offsets[1] : box.stops[1]], scales.view(_HALF).astype(_FLOAT), out=out)
            out += biases.view(_HALF).astype(_FLOAT)

    def extents(self, box: Box, context: Context) -> Iterator[Extent]:
        for source in self._sources:
            yield from source.extents(_whole_rows(source, box), context)

    def has_seam(self, column: int) -> bool:
        return False


def _whole_rows(source: LazyTensor, box: Box) -> Box:
    return Box.whole(source.shape).along(0, box.rows.start, box.rows.stop)


def _unpacked(packed: Array) -> Array:
    """Returns a byte for each level of int4, which has its first value in the low half of a byte."""
    wide = packed.astype("<u2")
    return np.asarray((wide | (wide << 4)) & 0x0F0F).view(BYTE)
