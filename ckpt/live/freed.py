"""Refuses tensors that have kept their shape and lost their memory. To read or fill one would end the process."""

import pickle
from contextlib import suppress
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from ckpt.core.errors import UsageError
from ckpt.live.compat.dtensors import local_tensor, wrapped_shards


def freed_error(what: str) -> UsageError:
    """Returns the refusal of something whose memory is freed.

    Args:
        what: Its name, as the subject of a sentence.
    """
    return UsageError(
        f"{what} has a shape, but its memory is freed. The 2D strategy FULLY_SHARDED and TorchRec's stashing do that "
        "from a forward pass until its backward pass, and FSDP to the weights that it has gathered. Save and load "
        "between two steps, evaluate under model.eval(), and give a model itself rather than tensors taken from it."
    )


def require_memory(key: str, value: object) -> None:
    """Raises a UsageError if a value is a tensor whose memory is freed, or would be pickled with one.

    Args:
        key: Names the value in the error.
        value: A tensor, a ShardedTensor, a DTensor or any other object.
    """
    if _has_freed_tensor(value):
        raise freed_error(repr(key) if isinstance(value, torch.Tensor) else f"A tensor in {key!r}")


def is_freed(tensor: torch.Tensor) -> bool:
    """Returns whether a dense tensor's storage ends before its last element does."""
    if tensor.is_meta or not tensor.numel():
        return False
    if tensor.is_contiguous():
        return tensor.untyped_storage().nbytes() < tensor.storage_offset() * tensor.element_size() + tensor.nbytes
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.untyped_storage().nbytes() < (last + 1) * tensor.element_size()


def _has_freed_tensor(value: object) -> bool:
    if value is None or isinstance(value, (int, float, str)):
        return False
    if isinstance(value, ShardedTensor):
        return any(_has_freed_tensor(shard.tensor) for shard in value.local_shards())
    if isinstance(value, DTensor):
        shards = wrapped_shards(value)
        if shards is None:
            return _has_freed_tensor(local_tensor(value))
        return any(_has_freed_tensor(shard.tensor) for shard in shards)
    if isinstance(value, torch.Tensor) and _has_own_storage(value):
        return is_freed(value)
    search = _Search()
    with suppress(Exception):  # a load replaces what cannot be pickled, and a save refuses it with its own cause
        search.dump(value)
    return search.has_found


def _has_own_storage(tensor: torch.Tensor) -> bool:
    """Sparse and nested tensors, and those that wrap others, are pickled as the dense tensors inside them."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.layout != torch.strided:
        return False
    # A quantized tensor may pack several elements into a byte.
    is_packed = tensor.dtype in (torch.quint4x2, torch.quint2x4)
    return not is_packed and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


class _Discarded:
    """A file that keeps nothing."""

    def write(self, data: Any) -> None:
        pass


class _Search(pickle.Pickler):
    """Meets exactly the tensors that `torch.save` would store of an object, and reads none of their values."""

    def __init__(self) -> None:
        super().__init__(_Discarded(), protocol=5)  # which copies no numpy array
        self.has_found = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and _has_own_storage(value):
            self.has_found = self.has_found or is_freed(value)
        if isinstance(value, (torch.TypedStorage, torch.UntypedStorage)):
            return tuple, ()
        return NotImplemented
