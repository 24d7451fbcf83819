"""Builds the real object in a plain value, by giving its pickle constructors in place of stand-ins."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ckpt.core.arrays import DTYPE_NAMES, Array, DType, dtype_named
from ckpt.core.errors import DamagedError, UnsupportedError
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Globals, Value
from ckpt.formats.codecs import standins
from ckpt.formats.codecs.numpy_standins import numpy_constructors
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.formats.codecs.standins import Storage, TorchDType, View
from ckpt.formats.codecs.trees import only_scalars
from ckpt.formats.codecs.unsupported import Unsupported
from ckpt.formats.codecs.values import PickledValue


class Builder:
    """Builds values with numpy alone, so that tensors become arrays. ckpt/state/ has the subclass for torch."""

    def __init__(self, value: PickledValue, context: Context) -> None:
        self._value = value
        self.bytes_of = functools.cache(lambda storage: value.read_storage(storage, context))

    @classmethod
    def build(cls, value: Value, allow: Globals) -> Any:
        """Returns the object in a value, with all its tensors read and their CRCs checked."""
        with Context() as context:
            if not isinstance(value, PickledValue):
                tree = value.decode(context.reader, allow)
                if only_scalars([tree]):
                    return tree
                key = value.key if isinstance(value, ObjectValue) else ""
                value = PickledValue.of_bytes(key, value.encoded().numpy(context).tobytes())
            # The stand-ins check every argument, so the constructors need not.
            value.decode(context.reader, allow)
            try:
                built = value.load(context.reader, cls(value, context).constructors(allow))
            except DamagedError as error:
                if not allow or error.__cause__ is None:
                    raise
                # The pickle has been read once already, so it is the user's own code that failed.
                raise UnsupportedError(
                    f"An allowed class could not be built from the value {value.key!r}: {error.__cause__!r}. "
                    "Check that its code still fits what was saved. If it needs tensors, read it with ckpt.load."
                ) from error.__cause__
            context.reader.settle()
        return built

    def constructors(self, allow: Globals) -> dict[str, Any]:
        """Returns what the pickle gets for each name."""
        refused = {name: self._refusing(standin) for name, standin in standins.UNSUPPORTED_GLOBALS.items()}
        return {
            **standins.PYTHON_GLOBALS,
            **numpy_constructors(self.refuse),
            **allow,
            **standins.TORCH_GLOBALS,
            **refused,
            "torch._utils._rebuild_tensor": self._tensor_v2,
            "torch._utils._rebuild_tensor_v2": self._tensor_v2,
            "torch._utils._rebuild_tensor_v3": self._tensor_v3,
            **self.torch_constructors(),
            "copyreg._reconstructor": standins.reconstruct,
        }

    def torch_constructors(self) -> dict[str, Any]:
        """Returns what the pickle gets for torch's dtypes, and for the callables that wrap or combine tensors."""
        needs_torch = Unsupported("a sparse tensor, or one that wraps others", "read it with ckpt.load")
        return {
            **{f"torch.{name}": dtype_named(name) for name in DTYPE_NAMES},
            **dict.fromkeys(standins.COMPOSITE_NAMES, lambda *_: self.refuse(needs_torch)),
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        }

    def tensor(self, view: View) -> Any:
        """Returns the tensor that a view describes."""
        size = view.dtype.itemsize
        memory = self.bytes_of(view.storage)[view.offset * size :]
        elements = memory[: len(memory) // size * size].view(view.dtype)
        strides = [stride * size for stride in view.strides]
        array: Array = np.lib.stride_tricks.as_strided(elements, view.shape, strides).copy()
        if view.conjugated:
            np.conjugate(array, out=array)
        if view.negated:
            np.negative(array, out=array)
        return array[()] if array.ndim == 0 else array

    def refuse(self, content: Unsupported) -> NoReturn:
        """Raises the error that names the value's key."""
        self._value.refuse(content)

    def _refusing(self, standin: Any) -> Any:
        if isinstance(standin, type) or not callable(standin):  # it is only an argument of one that is refused
            return standin
        function: Callable[..., Unsupported] = standin
        return lambda *arguments: self.refuse(function(*arguments))

    def _tensor_v2(self, storage: Storage, *arguments: Any) -> Any:
        return self.tensor(standins.tensor_v2(storage, *arguments))

    def _tensor_v3(
        self, storage: Storage, offset: int, shape: Any, strides: Any, grad: Any, hooks: Any, dtype: DType, *flags: Any
    ) -> Any:
        name = dtype.name if isinstance(dtype, TorchDType) else str(dtype).removeprefix("torch.")
        view = standins.tensor_v3(storage, offset, shape, strides, grad, hooks, TorchDType(name), *flags)
        if isinstance(view, Unsupported):
            self.refuse(view)
        return self.tensor(view)
