"""Plain values between a live job and their stored form."""

import io
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion

from ckpt.core.errors import DamagedError, UsageError
from ckpt.core.private import require_attributes
from ckpt.core.tensors.catalog import Globals, Value
from ckpt.formats.codecs.standins import TORCH_DTYPE_NAMES, Record, Storage, View
from ckpt.formats.codecs.values import PickledValue
from ckpt.formats.torch_save.building import Builder
from ckpt.live.tensors import torch_dtype


def encode(key: str, value: Any, allow: Globals) -> bytes:
    """Returns a value as `torch.save` writes it. It is read back, so a save never writes what a load would refuse.

    Args:
        key: Names the value in errors.
        value: Any object.
        allow: The classes that it may contain besides the safe ones.
    """
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except Exception as error:
        raise UsageError(f"{key!r} cannot be saved: {error}. Give it a state_dict(), or leave it out.") from error
    try:
        _CpuBuilder.build(PickledValue.of_bytes(key, buffer.getvalue()), allow)
    except DamagedError as error:
        cause = error.__cause__
        raise UsageError(
            f"{key!r} could not be loaded again: {cause}. Give it a state_dict(), or leave it out."
        ) from cause
    return buffer.getvalue()


def decode(value: Value, allow: Globals) -> Any:
    """Returns the object in a stored value. Its tensors are on the device that they were saved from, if that is here.

    Args:
        value: An entry of a catalog that is not a tensor.
        allow: The classes that it may contain besides the safe ones.
    """
    return _TorchBuilder.build(value, allow)


class _TorchBuilder(Builder):
    """Builds what `torch.load` would."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._storages: dict[str, torch.UntypedStorage] = {}

    def torch_constructors(self) -> dict[str, Any]:
        dtypes = {f"torch.{name}": getattr(torch, name) for name in TORCH_DTYPE_NAMES if hasattr(torch, name)}
        return {
            **dtypes,
            "torch.Size": torch.Size,
            "torch.device": torch.device,
            "torch.torch_version.TorchVersion": TorchVersion,
            "torch.serialization._get_layout": _torch_function("serialization._get_layout"),
            "torch._tensor._rebuild_from_type_v2": _from_type,
            "torch._utils._rebuild_parameter": _torch_function("_utils._rebuild_parameter"),
            "torch._utils._rebuild_parameter_with_state": _torch_function("_utils._rebuild_parameter_with_state"),
            "torch._utils._rebuild_sparse_tensor": _sparse_tensor,
            "torch._utils._rebuild_wrapper_subclass": self._wrapper_subclass,
        }

    def device(self, saved: str) -> torch.device:
        """Returns the device that a tensor was saved from, or the CPU if this process has no such device."""
        kind, _, index = saved.partition(":")
        is_here = kind == "cuda" and int(index or 0) < torch.cuda.device_count()
        return torch.device(saved if is_here else "cpu")

    def tensor(self, view: View) -> torch.Tensor:
        storage = self._storage(view.storage)
        tensor = torch.empty(0, dtype=torch_dtype(view.dtype), device=storage.device)
        tensor.set_(storage, view.offset, view.shape, view.strides)
        if view.conjugated:
            tensor = tensor.conj()
        if view.negated:
            tensor = tensor.neg()
        return tensor.requires_grad_(view.requires_grad)

    def _storage(self, storage: Storage) -> torch.UntypedStorage:
        """Returns one storage for all its views. It is a copy, since memory that numpy owns cannot be resized."""
        if storage.name not in self._storages:
            data = torch.from_numpy(self.bytes_of(storage))
            self._storages[storage.name] = data.to(self.device(storage.device), copy=True).untyped_storage()
        return self._storages[storage.name]

    def _wrapper_subclass(self, *arguments: Any) -> Any:
        *others, device, requires_grad = arguments
        rebuild = _torch_function("_utils._rebuild_wrapper_subclass")
        return rebuild(*others, self.device(str(device)), requires_grad)


class _CpuBuilder(_TorchBuilder):
    """Tries whether a value can be built, without using memory on a GPU."""

    def device(self, saved: str) -> torch.device:
        return torch.device("cpu")


def _torch_function(name: str) -> Callable[..., Any]:
    """Returns one of torch's private functions. It is looked up when it is called, since few values need any."""

    def call(*arguments: Any) -> Any:
        require_attributes(torch, name, feature="Loading this value", library="torch")
        return operator.attrgetter(name)(torch)(*arguments)

    return call


def _from_type(rebuild: Any, cls: type, arguments: tuple[Any, ...], state: Any) -> Any:
    """Rebuilds a tensor that has attributes, or a class of its own."""
    if issubclass(cls, Record):  # the pickle never gets torch's own classes, whose constructors allocate memory
        cls = torch.nn.Parameter if cls.__name__ == "Parameter" else torch.Tensor
    from_type = _torch_function("_tensor._rebuild_from_type_v2")
    return from_type(rebuild, cls, arguments, state)


def _sparse_tensor(layout: torch.layout, parts: tuple[Any, ...]) -> torch.Tensor:
    """Rebuilds a sparse tensor. Unlike torch's own function, it checks the indices at once."""
    if layout == torch.sparse_coo:
        indices, values, size = parts[:3]
        is_coalesced = parts[3] if len(parts) > 3 else None
        return torch.sparse_coo_tensor(indices, values, size, is_coalesced=is_coalesced, check_invariants=True)
    compressed, plain, values, size = parts
    return torch.sparse_compressed_tensor(compressed, plain, values, size, layout=layout, check_invariants=True)
