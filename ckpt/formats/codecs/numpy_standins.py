"""What a pickle gets in place of numpy's callables, which trust their arguments."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ckpt.core.arrays import Array, DType
from ckpt.formats.codecs.unsupported import Unsupported

_PLAIN_KINDS = "biufcSU"
_NOT_PLAIN = Unsupported("a numpy value of objects, records or dates")


class NumpyDType:
    """A `numpy.dtype`. `dtype` is None for one that is not read, since it could put raw pointers into an array."""

    def __init__(self, code: str, *_: Any) -> None:
        dtype = np.dtype(str(code))
        self.dtype = dtype if dtype.kind in _PLAIN_KINDS else None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self.dtype is not None:
            self.dtype = self.dtype.newbyteorder(state[1])
            _, _, subarray, names, fields, size, _, flags = state[:8]
            is_plain = (subarray, names, fields) == (None, None, None) and flags == self.dtype.flags
            if not is_plain or size not in (-1, self.dtype.itemsize):
                raise ValueError("a numpy dtype contradicts itself")


class NumpyValue:
    """A numpy array, to be taken out of `array` once the pickle has been read."""

    array: Array | Unsupported

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        self.array = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: bytes, dtype: NumpyDType, *layout: Any) -> Array | Unsupported:
    return _NOT_PLAIN if dtype.dtype is None else _array(data, dtype.dtype, *layout)


def _array(data: bytes, dtype: DType, shape: Any, order: str, axes: Any = None) -> Array:
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if order == "F" else "C")
    if axes is not None:
        array = array.transpose(axes)
    return array.copy()


def _scalar(dtype: NumpyDType, data: bytes = b"") -> Any:
    return _NOT_PLAIN if dtype.dtype is None else _number(dtype.dtype, data)


def _number(dtype: DType, data: bytes = b"") -> Any:
    if dtype.itemsize == 0:  # empty text
        return dtype.type()
    return np.frombuffer(data, dtype)[0]


def resolved(node: Any) -> Any:
    """Returns the array or the dtype that a node stands in for, and any other node as it is."""
    if type(node) is NumpyValue:
        return node.array
    if type(node) is NumpyDType:
        return _NOT_PLAIN if node.dtype is None else node.dtype
    return node


def _by_name(dtype: Any, reconstruct: Any, scalar: Any, from_buffer: Any) -> dict[str, Any]:
    callables = {"numpy.dtype": dtype, "numpy.ndarray": None}
    for core in ("numpy.core", "numpy._core"):
        callables[f"{core}.multiarray._reconstruct"] = reconstruct
        callables[f"{core}.multiarray.scalar"] = scalar
        callables[f"{core}.numeric._frombuffer"] = from_buffer
    return callables


NUMPY_GLOBALS = _by_name(NumpyDType, NumpyValue, _scalar, _from_buffer)


def numpy_constructors(refuse: Callable[[Unsupported], NoReturn]) -> dict[str, Any]:
    """Returns callables that make real arrays. They are only for a pickle that the stand-ins have read already."""

    def dtype(code: str, *_: Any) -> DType:
        made: DType = np.dtype(str(code), False, True)  # a copy, since the pickle goes on to set its state
        if made.kind not in _PLAIN_KINDS:
            refuse(_NOT_PLAIN)
        return made

    return _by_name(dtype, lambda *_: np.empty(0, np.int8), _number, _array)
