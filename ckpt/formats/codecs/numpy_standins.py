"""What a pickle gets in place of numpy's callables, which trust their arguments."""

from typing import Any

import numpy as np

from ckpt.core.arrays import Array
from ckpt.formats.codecs.unsupported import Unsupported

_NOT_PLAIN = Unsupported("a numpy value of objects, records or dates")


class _DType:
    """A `numpy.dtype`. `dtype` is None for one that is not read, since it could put raw pointers into an array."""

    def __init__(self, code: str, *_: Any) -> None:
        dtype = np.dtype(str(code))
        self.dtype = dtype if dtype.kind in "biufcSU" else None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self.dtype is not None:
            self.dtype = self.dtype.newbyteorder(state[1])


class NumpyValue:
    """A numpy array, to be taken out of `array` once the pickle has been read."""

    array: Array | Unsupported

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        self.array = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: bytes, dtype: _DType, shape: Any, order: str, axes: Any = None) -> Array | Unsupported:
    if dtype.dtype is None:
        return _NOT_PLAIN
    array = np.frombuffer(data, dtype.dtype).reshape(shape, order="F" if order == "F" else "C")
    if axes is not None:
        array = array.transpose(axes)
    return array.copy()


def _scalar(dtype: _DType, data: bytes = b"") -> Any:
    if dtype.dtype is None:
        return _NOT_PLAIN
    if dtype.dtype.itemsize == 0:  # empty text
        return dtype.dtype.type()
    return np.frombuffer(data, dtype.dtype)[0]


NUMPY_GLOBALS: dict[str, Any] = {
    "numpy.dtype": _DType,
    "numpy.ndarray": None,
    "numpy.core.multiarray._reconstruct": NumpyValue,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy._core.multiarray._reconstruct": NumpyValue,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _from_buffer,
}
