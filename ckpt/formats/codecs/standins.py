"""The allow-list for values: what a pickle gets in place of torch's and numpy's own callables."""

import collections
import datetime
import math
import pathlib
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.arrays import DTYPE_NAMES, Array, DType, dtype_named
from ckpt.core.boxes import Shape

MAX_DIMS = 32
MAX_TENSOR_BYTES = 1 << 50

STORAGE_NAMES = {
    "float32": "Float",
    "float64": "Double",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}


class Size(tuple[int, ...]):
    """A `torch.Size`."""


class Device(NamedTuple):
    """A `torch.device`."""

    type: str
    number: int | None = None


class TorchDType(NamedTuple):
    """A `torch.dtype`, or a storage class."""

    name: str

    @property
    def numpy(self) -> DType:
        return dtype_named(self.name)


class Storage(NamedTuple):
    """A storage that a pickle refers to by its persistent id."""

    name: str
    dtype: DType
    nbytes: int

    @staticmethod
    def from_id(pid: tuple[Any, ...]) -> "Storage":
        _, kind, name, _, numel = pid[:5]
        if type(numel) is not int or numel < 0 or any(pid[5:]):
            raise ValueError("a storage has a wrong size or is a view")
        return Storage(str(name), kind.numpy, numel * kind.numpy.itemsize)


class View(NamedTuple):
    """A tensor, as a strided view of a storage. Offset and strides count elements."""

    storage: Storage
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape
    conjugated: bool
    negated: bool


def checked_shape(sizes: Any) -> Shape:
    shape = tuple(sizes)
    if len(shape) > MAX_DIMS or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"a shape must be at most {MAX_DIMS} whole numbers")
    if math.prod(n for n in shape if n) > MAX_TENSOR_BYTES:
        raise ValueError("a tensor is past the limit of 2**50 elements")
    return shape


def _view(storage: Storage, dtype: DType, offset: int, shape: Any, strides: Any, flags: Any) -> View:
    shape, strides = checked_shape(shape), tuple(strides)
    if len(strides) != len(shape) or any(type(n) is not int or n < 0 for n in (offset, *strides)):
        raise ValueError("a tensor has wrong strides")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if math.prod(shape) and (last + 1) * dtype.itemsize > storage.nbytes:
        raise ValueError("a tensor reaches past its storage")
    flags = flags or {}
    return View(storage, dtype, offset, shape, strides, bool(flags.get("conj")), bool(flags.get("neg")))


def _tensor_v2(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> View:
    return _view(storage, storage.dtype, offset, shape, strides, rest[2] if len(rest) > 2 else None)


def _tensor_v3(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> View:
    return _view(storage, rest[2].numpy, offset, shape, strides, rest[3] if len(rest) > 3 else None)


def _numpy_dtype(code: str, *_: Any) -> DType:
    # Object dtypes would let a pickle put raw pointers into an array.
    dtype = np.dtype(str(code), copy=True)
    if dtype.kind not in "biufcSU":
        raise ValueError(f"numpy dtype {code!r} is not supported")
    return dtype


class _NumpyDType:
    """Keeps the pickle's state away from numpy, whose `__setstate__` trusts it."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = _numpy_dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class NumpyValue:
    """A numpy array, to be taken out of `.array` once the pickle has been read."""

    array: Array

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.array = np.frombuffer(data, dtype.dtype).reshape(shape, order="F" if fortran else "C").copy()


VALUE_GLOBALS: dict[str, Any] = {
    **{f"torch.{name}": TorchDType(name) for name in DTYPE_NAMES},
    **{f"torch.{storage}Storage": TorchDType(name) for name, storage in STORAGE_NAMES.items()},
    "torch.storage.UntypedStorage": TorchDType("uint8"),
    "torch.Size": Size,
    "torch.device": Device,
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "_codecs.encode": lambda text, _encoding="latin1": text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    **{f"builtins.{kind.__name__}": kind for kind in (set, frozenset, complex, slice)},
    **{f"collections.{name}": getattr(collections, name) for name in ("OrderedDict", "Counter", "deque")},
    **{f"datetime.{name}": getattr(datetime, name) for name in ("date", "datetime", "timedelta", "timezone")},
    "pathlib.PosixPath": pathlib.PosixPath,
    "pathlib._local.PosixPath": pathlib.PosixPath,
    "numpy.dtype": _NumpyDType,
    "numpy.ndarray": None,
    **{f"numpy.{core}.multiarray._reconstruct": NumpyValue for core in ("core", "_core")},
    **{
        f"numpy.{core}.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype.dtype)[0]
        for core in ("core", "_core")
    },
}
