"""The allow-list for values: what a pickle gets in place of Python's and torch's own callables."""

import collections
import copyreg
import datetime
import math
import pathlib
import re
from typing import Any, NamedTuple

from ckpt.core.arrays import DTYPE_NAMES, DType, dtype_named
from ckpt.core.boxes import Shape
from ckpt.core.errors import UnsupportedError, check_limit
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.codecs.calls import deferred, deferred_globals, is_deferred
from ckpt.formats.codecs.numpy_standins import NUMPY_GLOBALS
from ckpt.formats.codecs.unsupported import QUANTIZED, Unsupported

MAX_DIMS = 32  # numpy's own limit before 2.0
MAX_TENSOR_BYTES = 1 << 50
PARAMETER = "the class Parameter"  # one of a view's extras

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
# Quantized storages are never read, but their size says where the next storage starts.
_QUANTIZED_STORAGES = {"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8"}
_UNSUPPORTED_DTYPES = [
    *("qint8", "quint8", "qint32", "quint4x2", "quint2x4", "complex32", "float4_e2m1fn_x2"),
    *("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
    *(f"int{bits}" for bits in range(1, 8)),
    *(f"uint{bits}" for bits in range(1, 8)),
]
TORCH_DTYPE_NAMES = (*DTYPE_NAMES, *_UNSUPPORTED_DTYPES)
# Pickle protocol 0 stores a persistent id as its `str()`.
_PRINTED_ID = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '[^']*', (\d+)(?:, None)?\)")


class Size(tuple[int, ...]):
    """A `torch.Size`."""


class TorchDevice(NamedTuple):
    """A `torch.device`."""

    type: str
    number: int | None = None


class TorchDType(NamedTuple):
    """A `torch.dtype`, or a storage class."""

    name: str

    @property
    def is_supported(self) -> bool:
        return self.name in DTYPE_NAMES

    @property
    def numpy(self) -> DType:
        if not self.is_supported:
            raise UnsupportedError(f"numpy has no dtype for torch.{self.name}. Read the value with ckpt.load.")
        return dtype_named(self.name)


class Storage(NamedTuple):
    """A storage that a pickle refers to by its persistent id."""

    name: str
    dtype: DType
    nbytes: int
    device: str = "cpu"

    @staticmethod
    def from_id(persistent_id: tuple[Any, ...] | str) -> "Storage":
        if isinstance(persistent_id, str):
            match = _PRINTED_ID.fullmatch(persistent_id)
            if match is None:
                raise ValueError("a persistent id is not that of a storage")
            persistent_id = ("storage", VALUE_GLOBALS[match[1]], match[2], "cpu", int(match[3]))
        _, kind, name, device, numel = persistent_id[:5]
        if type(numel) is not int or numel < 0:
            raise ValueError("a storage has an impossible size")
        dtype = kind.numpy
        return Storage(str(name), dtype, numel * dtype.itemsize, str(device))


class View(NamedTuple):
    """A tensor, as a strided view of a storage. Offset and strides count elements.

    Attributes:
        extras: What it had beyond its values, as in "the class Parameter". An entry does not keep these.
    """

    storage: Storage
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape
    conjugated: bool
    negated: bool
    requires_grad: bool = False
    extras: tuple[str, ...] = ()


class Record:
    """Stands in for a class of which only the name and the pickled attributes matter."""

    def __init__(self, *_: Any) -> None:
        pass


class AnyState(Record):
    """A Record that takes any pickled state, such as that of a class with slots."""

    def __setstate__(self, state: Any) -> None:
        vars(self).update(attributes_in(state))


def record(name: str) -> type[Record]:
    """Returns a new Record class of this name."""
    return type(name, (Record,), {})


def attributes_in(state: Any) -> dict[str, Any]:
    """Returns the attributes in an object's pickled state, which is a pair if its class has slots."""
    attributes = {}
    for part in state if isinstance(state, tuple) else [state]:
        if type(part) is dict:
            attributes.update(part)
    return attributes


def checked_shape(sizes: Any) -> Shape:
    """Returns the sizes as a tuple. Use it inside `parsing()`."""
    shape = tuple(sizes)
    if any(type(size) is not int or size < 0 for size in shape):
        raise ValueError("a shape is not made of whole numbers")
    return shape


def check_tensor_limits(key: str, where: object, shape: Shape) -> None:
    """Raises LimitError for a shape that numpy cannot describe."""
    numel = math.prod(filter(None, shape))
    if len(shape) > MAX_DIMS or numel > MAX_TENSOR_BYTES:
        check_limit(f"{key!r} in {where}", "dimensions", len(shape), MAX_DIMS)
        check_limit(f"{key!r} in {where}", "elements", numel, MAX_TENSOR_BYTES)


def _view(storage: Storage, dtype: DType, offset: int, shape: Any, strides: Any, grad: Any, flags: Any) -> View:
    shape = checked_shape(shape)
    strides = tuple(strides)
    if len(strides) != len(shape) or any(type(number) is not int or number < 0 for number in (offset, *strides)):
        raise ValueError("a tensor has wrong strides")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if math.prod(shape) and (last + 1) * dtype.itemsize > storage.nbytes:
        raise ValueError("a tensor reaches past its storage")
    flags = flags or {}
    return View(storage, dtype, offset, shape, strides, bool(flags.get("conj")), bool(flags.get("neg")), bool(grad))


def tensor_v2(
    storage: Storage, offset: int, shape: Any, strides: Any, grad: Any = None, _hooks: Any = None, flags: Any = None
) -> View:
    """Stands in for `torch._utils._rebuild_tensor_v2`."""
    return _view(storage, storage.dtype, offset, shape, strides, grad, flags)


def tensor_v3(
    storage: Storage, offset: int, shape: Any, strides: Any, grad: Any, _hooks: Any, dtype: Any, flags: Any = None
) -> View | Unsupported:
    """Stands in for `torch._utils._rebuild_tensor_v3`, which is for dtypes without a storage class."""
    if not dtype.is_supported:
        return Unsupported.dtype(dtype.name)
    return _view(storage, dtype.numpy, offset, shape, strides, grad, flags)


def with_extras(tensor: Any, class_name: str, state: Any) -> Any:
    """Records a tensor's class and attributes by their names, so that a note can say that they are not kept."""
    if not isinstance(tensor, View):
        return tensor
    extras = [] if class_name == "Tensor" else [f"the class {class_name}"]
    extras += [f"the attribute {name}" for name in attributes_in(state)]
    return tensor._replace(extras=tuple(extras))


def _parameter(data: Any, grad: Any, _hooks: Any, state: Any = None) -> Any:
    if isinstance(data, View):
        data = data._replace(requires_grad=bool(grad))
    return with_extras(data, "Parameter", state)


def _from_type(rebuild: Any, cls: type, arguments: tuple[Any, ...], state: Any) -> Any:
    if is_deferred(rebuild):
        return deferred("torch._tensor._rebuild_from_type_v2")(rebuild, cls, arguments, state)
    return with_extras(rebuild(*arguments), cls.__name__, state)


def reconstruct(cls: type, base: type, state: Any) -> Any:
    """Makes an instance as pickle protocols 0 and 1 do. A stand-in need not have the base of the real class."""
    if is_deferred(cls):
        return deferred("copyreg._reconstructor")(cls, base, state)
    if not issubclass(cls, base):
        return object.__new__(cls)
    return copyreg._reconstructor(cls, base, state)  # type: ignore[attr-defined]


_NESTED = Unsupported("a nested tensor", "save the list that its .unbind() gives")
_LAZY = Unsupported("a lazy module's tensor without values", "run the module once before saving it")
_BUILTINS = (bool, int, float, complex, str, object, list, tuple, dict, set, frozenset, slice, range)
_COLLECTIONS = ("OrderedDict", "defaultdict", "Counter", "deque")

PYTHON_GLOBALS: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in _BUILTINS},
    **{f"collections.{name}": getattr(collections, name) for name in _COLLECTIONS},
    **{f"datetime.{name}": getattr(datetime, name) for name in ("date", "time", "datetime", "timedelta", "timezone")},
    "_codecs.encode": lambda text, _encoding="latin1": text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "copyreg._reconstructor": reconstruct,
}
for _module in ("pathlib", "pathlib._local"):
    PYTHON_GLOBALS[f"{_module}.PosixPath"] = pathlib.PosixPath
    PYTHON_GLOBALS[f"{_module}.PurePosixPath"] = pathlib.PurePosixPath
    PYTHON_GLOBALS[f"{_module}.WindowsPath"] = pathlib.PureWindowsPath  # the other kind exists only on Windows
    PYTHON_GLOBALS[f"{_module}.PureWindowsPath"] = pathlib.PureWindowsPath

TORCH_GLOBALS: dict[str, Any] = {
    **{f"torch.{name}": TorchDType(name) for name in TORCH_DTYPE_NAMES},
    **{f"torch.{storage}Storage": TorchDType(name) for name, storage in STORAGE_NAMES.items()},
    **{f"torch.{storage}Storage": TorchDType(name) for storage, name in _QUANTIZED_STORAGES.items()},
    "torch.storage.UntypedStorage": TorchDType("uint8"),
    "torch.Size": Size,
    "torch.device": TorchDevice,
    "torch.torch_version.TorchVersion": str,
    "torch.Tensor": record("Tensor"),
    "torch.nn.parameter.Parameter": record("Parameter"),
    "torch._tensor._rebuild_from_type_v2": _from_type,
    "torch._utils._rebuild_tensor": tensor_v2,
    "torch._utils._rebuild_tensor_v2": tensor_v2,
    "torch._utils._rebuild_tensor_v3": tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
}

# These make a tensor out of others. Such a tensor is a plain value, which only torch can build.
COMPOSITE_NAMES = (
    "torch._utils._rebuild_sparse_tensor",
    "torch._utils._rebuild_wrapper_subclass",
    "torch.serialization._get_layout",
)

# These are on the list so that they are refused for what they are. Allowing them would not help.
UNSUPPORTED_GLOBALS: dict[str, Any] = {
    "torch._utils._rebuild_sparse_csr_tensor": lambda *_: Unsupported("a sparse tensor from before torch 2"),
    "torch._utils._rebuild_qtensor": lambda *_: QUANTIZED,
    "torch.per_tensor_affine": QUANTIZED,
    "torch.per_channel_affine": QUANTIZED,
    "torch.per_channel_affine_float_qparams": QUANTIZED,
    "torch._utils._rebuild_nested_tensor": lambda *_: _NESTED,
    "torch.nested._internal.nested_tensor._rebuild_njt": lambda *_: _NESTED,
    "torch.nested._internal.nested_tensor.NestedTensor": record("NestedTensor"),
    "torch._dynamo.decorators._DimRange": AnyState,
    "torch.nn.parameter.UninitializedParameter": lambda *_: _LAZY,
    "torch.nn.parameter.UninitializedBuffer": lambda *_: _LAZY,
}

_FIXED_GLOBALS = {**TORCH_GLOBALS, **{name: deferred(name) for name in COMPOSITE_NAMES}, **UNSUPPORTED_GLOBALS}
VALUE_GLOBALS: dict[str, Any] = {**PYTHON_GLOBALS, **NUMPY_GLOBALS, **_FIXED_GLOBALS}


def value_globals(allow: Globals) -> dict[str, Any]:
    """Returns the stand-ins for the allow-list and the user's additions. Torch's names keep theirs in any case."""
    return {**VALUE_GLOBALS, **deferred_globals(allow), **_FIXED_GLOBALS, "copyreg._reconstructor": reconstruct}
