"""Another dtype, rounded as torch rounds."""

from dataclasses import replace

import numpy as np

from ckpt.core.arrays import Array, DType, is_float
from ckpt.core.boxes import Box
from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.reading.stats import Stats
from ckpt.core.tensors.lazy import DerivedTensor, LazyTensor
from ckpt.core.tensors.records import copied_key
from ckpt.core.text import counted
from ckpt.tables.classify import is_running_statistic, is_weight_name, keys_that_keep_their_dtype
from ckpt.tables.table import TableCatalog

_MASKED = -1e9  # models write this, or less, for minus infinity


def cast(catalog: TableCatalog, dtype: DType) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog with its floating-point weights in this dtype. Optimizer state and scales keep theirs."""
    for table in catalog.tables.values():
        table.kind.require_rows(table)
    entries = dict(catalog.entries)
    notes = []
    exempt = keys_that_keep_their_dtype(catalog)
    for key, tensor in catalog.tensors().items():
        if is_float(tensor.dtype) and tensor.dtype != dtype and (copied_key(key) or key) not in exempt:
            entries[key] = Cast(key, tensor, dtype)
            is_exact = dtype.itemsize >= 4 and dtype.itemsize > tensor.dtype.itemsize
            notes.append(Note("changed" if is_exact else "cast", key, f"from {tensor.dtype} to {dtype}"))
    return replace(catalog, entries=entries), notes


class Cast(DerivedTensor):
    """A tensor in another dtype. Reading a finite value that this dtype cannot hold is an error, except in a mask."""

    def __init__(self, key: str, source: LazyTensor, dtype: DType) -> None:
        super().__init__(source)
        self.dtype = dtype
        self.key = key

    def read(self, box: Box, out: Array, context: Context) -> None:
        max_numel = context.block_bytes // self.dtype.itemsize  # a block is copied several times
        for part in self.source.blocks(box, max_numel, context):
            self._read_block(part, out[part.within(box)], context)

    def _read_block(self, box: Box, out: Array, context: Context) -> None:
        with context.buffers.borrow(box.sizes, self.source.dtype) as values, np.errstate(all="ignore"):
            self.source.read(box, values, context)
            # torch takes every narrow float by way of float32, and rounding twice can differ from rounding once.
            narrow = is_float(self.dtype) and self.dtype.itemsize < 4
            wide = values.astype(np.float32, copy=False) if narrow else values
            np.copyto(out, wide, casting="unsafe")
            if is_float(self.dtype) and not np.abs(wide).max() <= _largest(self.dtype):
                context.stats.add_overflows(self.key, check_overflows(self.key, values, self.dtype))
                if self.dtype.name == "float8_e4m3fn":  # the one dtype for which torch saturates
                    np.copyto(out, np.clip(wide, -_largest(self.dtype), _largest(self.dtype)), casting="unsafe")


def check_overflows(key: str, values: Array, dtype: DType) -> int:
    """Refuses finite values that are too large for a dtype, unless they mask something. Returns how many do that."""
    with np.errstate(all="ignore"):
        wide = values.astype(np.float32, copy=False) if dtype.itemsize < 4 else values
        lost = values[np.isfinite(values) & ~np.isfinite(wide.astype(dtype))].astype(np.float64)
    if is_weight_name(key) or is_running_statistic(key):
        refused = lost
    else:
        refused = lost[lost > (0 if "mask" in key.rpartition(".")[2] else _MASKED)]
    if len(refused):
        raise CheckpointError(
            f"{key!r} would get the value {refused[0]:g}, and {dtype} holds at most {_largest(dtype):g}. "
            "Use a dtype with a wider range, or exclude the key."
        )
    return len(lost)


def narrows_range(source: DType, dtype: DType) -> bool:
    """Whether ordinary values may overflow. bfloat16 lacks only the very largest ones of float32."""
    return _largest(dtype) < _largest(source) / 2


def overflow_notes(stats: Stats) -> list[Note]:
    """Returns a note for each mask that had values too large for its new dtype."""
    counts = {key: count for key, count in stats.overflows.items() if count}
    return [
        Note("cast", key, f"{counted(int(count), 'value overflows', 'values overflow')} the new dtype")
        for key, count in counts.items()
    ]


def _largest(dtype: DType) -> float:
    if dtype.kind == "f" and "float8" not in dtype.name:
        return float(np.finfo(dtype).max)
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype).max)
