"""numpy arrays and their dtypes, which go by torch's names."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]

_STANDARD = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64 complex128"
_EXTENDED = "bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
DTYPE_NAMES = (*_STANDARD.split(), *_EXTENDED.split())
BYTE = np.dtype(np.uint8)
ID = np.dtype(np.int64)  # of a raw id, and of the number of a row
_CACHED_BYTES = 1 << 20


@functools.cache
def dtype_named(name: str) -> DType:
    """Returns the dtype for one of DTYPE_NAMES."""
    if name not in _EXTENDED.split():
        return np.dtype(name)
    import ml_dtypes  # takes longer than all other imports together, and most checkpoints do not need it

    return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]


@functools.cache
def name_of(dtype: DType) -> str:
    """Returns `dtype.name`, which numpy works out anew each time."""
    return dtype.name


def is_float(dtype: DType) -> bool:
    return "float" in name_of(dtype)


def is_finite(array: Array) -> bool:
    """Returns whether a floating-point array has neither NaN nor infinity, as fast as memory can deliver it."""
    if array.itemsize == 1 or not array.flags.c_contiguous:
        return bool(np.isfinite(array).all())
    # A sum takes one pass, and `einsum` has the fastest. One that is not finite may just have overflowed.
    if array.itemsize >= 4 and math.isfinite(np.einsum("i->", array.reshape(-1))):
        return True
    # As integers, NaN and infinity are the largest values of either sign. numpy has no faster loop than their maximum.
    signed = array.reshape(-1).view(f"i{array.itemsize}")
    unsigned = signed.view(f"u{array.itemsize}")
    positive, negative = np.array([np.inf, -np.inf], array.dtype).view(unsigned.dtype).tolist()
    step = _CACHED_BYTES // array.itemsize
    for start in range(0, signed.size, step):
        if signed[start : start + step].max() >= positive or unsigned[start : start + step].max() >= negative:
            return False
    return True


def raw_bytes(array: Array) -> Array:
    """Returns a flat uint8 view of a contiguous array. The buffer protocol does not know bfloat16 or float8."""
    return array.reshape(-1).view(BYTE)


def bits_differ(a: Array, b: Array) -> Array:
    """Compares each element of two arrays of one dtype by its bits, so that a NaN equals itself, and -0 is not 0."""
    if a.itemsize > 8:  # no integer is as wide as complex128
        return np.asarray(bits_differ(a.real, b.real) | bits_differ(a.imag, b.imag))
    word = f"u{a.itemsize}"
    return np.asarray(a.view(word) != b.view(word))


def any_in_row(flags: Array) -> Array:
    """Returns for each row, which is a slice along the first dimension, whether any of its flags is set."""
    return np.asarray(flags.any(axis=tuple(range(1, flags.ndim))))


def rows_as_elements(*arrays: Array) -> Sequence[Array]:
    """Returns views in which each row is one element, if all allow that. numpy indexes those twice as fast."""
    if not all(array.ndim == 2 and array.strides[1] == array.itemsize for array in arrays):
        return arrays
    return [array.view(f"V{array.shape[1] * array.itemsize}")[:, 0] for array in arrays]


def copy_into(out: Array, source: Array) -> None:
    """Copies between arrays of equal shape and dtype."""
    if out.ndim == 2 and out.size > 4096 and out.strides[1] == source.strides[1] == out.itemsize:
        # Moving each row as one element is several times faster when rows are short.
        row = np.dtype((np.void, out.shape[1] * out.itemsize))
        out = out.view(row)
        source = source.view(row)
    np.copyto(out, source, casting="no")
