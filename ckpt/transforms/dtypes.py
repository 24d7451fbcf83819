"""Gives a saved tensor the dtype of its target. Floats may round, with a note. All other values stay as they are."""

import numpy as np

from ckpt.core.arrays import Array, DType, is_float
from ckpt.core.boxes import Box
from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import ArrayTensor, DerivedTensor, LazyTensor
from ckpt.core.text import MiB
from ckpt.transforms.cast import Cast, check_overflows, narrows_range

_CHECKED_AHEAD = MiB  # larger tensors are checked while they stream


def with_dtype(
    key: str, source: LazyTensor, dtype: DType, context: Context, *, is_table: bool
) -> tuple[LazyTensor, Note]:
    """Returns the tensor in another dtype, and a note that says so.

    Args:
        key: What errors and notes call the tensor.
        source: The saved tensor.
        dtype: The dtype of its target.
        context: For reading small tensors.
        is_table: Whether it is a table's weight, whose integers are quantized values and not numbers.

    Raises:
        CheckpointError: If the dtypes do not convert, or a value of a small tensor does not fit.
    """
    change = f"from {source.dtype} to {dtype}"
    if is_float(source.dtype) and is_float(dtype):
        if source.nbytes <= _CHECKED_AHEAD and narrows_range(source.dtype, dtype):
            values = source.numpy(context)
            context.reader.settle()
            check_overflows(key, values, dtype)
        return Cast(key, source, dtype), Note("cast", key, change)

    are_integers = _is_integer(source.dtype) and _is_integer(dtype)
    is_number = source.nbytes <= source.dtype.itemsize and not is_table and "c" not in (source.dtype.kind, dtype.kind)
    if not are_integers and not is_number:
        raise CheckpointError(f"{key!r} is {source.dtype} in the checkpoint, which cannot become {dtype}.")
    note = Note("changed", key, f"{change}, with the same values")
    if are_integers and np.can_cast(source.dtype, dtype):
        return Cast(key, source, dtype), note
    if source.nbytes > _CHECKED_AHEAD:
        return _Narrowed(key, source, dtype), note
    values = source.numpy(context)
    context.reader.settle()
    _require_fit(key, values, dtype)
    return ArrayTensor(values.astype(dtype)), note


class _Narrowed(DerivedTensor):
    """Integers in a dtype that may not hold them all. Reading one that it does not hold is an error."""

    def __init__(self, key: str, source: LazyTensor, dtype: DType) -> None:
        super().__init__(source)
        self.dtype = dtype
        self._key = key

    def read(self, box: Box, out: Array, context: Context) -> None:
        for part in self.source.blocks(box, context.block_bytes // self.source.dtype.itemsize, context):
            with context.buffers.borrow(part.sizes, self.source.dtype) as values:
                self.source.read(part, values, context)
                _require_fit(self._key, values, self.dtype)
                np.copyto(out[part.within(box)], values, casting="unsafe")


def _is_integer(dtype: DType) -> bool:
    return dtype.kind in "iub"


def _require_fit(key: str, values: Array, dtype: DType) -> None:
    """Refuses integers, or a single number, that the dtype does not hold exactly."""
    if not values.size:
        return
    extremes = [values.item()] if values.size == 1 else [values.min().item(), values.max().item()]
    for value in extremes:
        if not _holds(dtype, value):
            raise CheckpointError(
                f"{key!r} is {values.dtype} in the checkpoint and holds {value}, which cannot become {dtype} without "
                f"changing. Make it {values.dtype} here."
            )


def _holds(dtype: DType, value: float) -> bool:
    # Python compares integers with floats exactly, which numpy does not.
    if is_float(dtype):
        with np.errstate(all="ignore"):
            return bool(np.array(float(value)).astype(dtype).item() == value)
    if isinstance(value, float) and not value.is_integer():
        return False
    if dtype.kind == "b":
        return value in (0, 1)
    return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
