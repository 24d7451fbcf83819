"""Plain values between a live job and their stored form."""

import io
import operator
import pickle
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from ckpt.core.errors import DamagedError, UsageError
from ckpt.core.private import require_attributes
from ckpt.core.tensors.catalog import Globals, Value
from ckpt.formats.codecs.standins import TORCH_DTYPE_NAMES, Record, Storage, View
from ckpt.formats.codecs.values import PickledValue
from ckpt.formats.torch_save.building import Builder
from ckpt.live.devices import gpus_in_use, own_gpu
from ckpt.live.tensors import torch_dtype


def encode(key: str, value: Any, allow: Globals) -> bytes:
    """Returns a value as `torch.save` writes it. It is read back, so a save never writes what a load would refuse.

    Args:
        key: Names the value in errors.
        value: Any object.
        allow: The classes that it may contain besides the safe ones.
    """
    try:
        data = _saved(value)
    except Exception as error:
        raise UsageError(f"{key!r} cannot be saved: {error}. Give it a state_dict(), or leave it out.") from error
    try:
        _CpuBuilder.build(PickledValue.of_bytes(key, data), allow)
    except DamagedError as error:
        cause = error.__cause__
        raise UsageError(
            f"{key!r} could not be loaded again: {cause}. Give it a state_dict(), or leave it out."
        ) from cause
    return data


def _saved(value: Any) -> bytes:
    """Returns what `torch.save` writes, but without the number of this rank's GPU, so that equal values are equal."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    if gpus_in_use() and str(own_gpu()).encode() in buffer.getvalue():
        pickle_module = ModuleType("pickle")
        vars(pickle_module).update(Pickler=_AnyGpuPickler)
        buffer = io.BytesIO()
        torch.save(value, buffer, pickle_module=pickle_module)
    return buffer.getvalue()


class _AnyGpuPickler(pickle._Pickler):
    """Places the storages of this rank's GPU on "cuda", which `torch.load` too takes for the reader's GPU.

    Only the slower pickler, which is written in Python, shows a subclass the ids that torch gives to storages.
    """

    def save_pers(self, storage_id: tuple[Any, ...]) -> None:
        kind, storage_type, name, location, numel = storage_id
        if location == str(own_gpu()):
            location = "cuda"
        super().save_pers((kind, storage_type, name, location, numel))  # type: ignore[misc]


def decode(value: Value, allow: Globals) -> Any:
    """Returns the object in a stored value. Tensors that were saved from a GPU are on this rank's, if it has one.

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
        """Returns the device for a tensor that was saved from this one."""
        if saved.partition(":")[0] != "cuda" or not torch.cuda.device_count():
            return torch.device("cpu")
        # The number may be that of another rank's GPU. Only a job of one process keeps its tensors spread.
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        if is_alone and saved in map(str, gpus_in_use()):
            return torch.device(saved)
        return own_gpu()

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
