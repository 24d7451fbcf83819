"""Which storages count as a GPU's memory, and torch's cache of pinned host memory."""

import weakref
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor


def storage_of(value):
    """Returns the storage of an ordinary dense tensor, and None for anything else."""
    if not isinstance(value, torch.Tensor) or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch._C.DisableTorchFunction():
        if value.layout != torch.strided or value.is_meta:
            return None
        return value.untyped_storage()


def gpu_index(value):
    """Returns the number of the pretend GPU that a tensor lies on, or None."""
    return getattr(storage_of(value), "gpu_index", None)


def is_managed(tensor):
    return getattr(storage_of(tensor), "is_managed", False)


def place(tensor, index, *, managed=False):
    """Makes a tensor's storage the memory of a GPU, or of the host if `index` is None. Returns the tensor."""
    storage = storage_of(tensor)
    storage.gpu_index = index
    storage.is_managed = managed
    return tensor


def tensors_in(value):
    """Yields the local tensors that a job on a GPU would keep there."""
    if isinstance(value, ShardedTensor):
        yield from (shard.tensor for shard in value.local_shards())
    elif isinstance(value, DTensor):
        yield from tensors_in(value._local_tensor)
    elif isinstance(value, torch.Tensor) and hasattr(value, "local_shards"):
        yield from value.local_shards()
    elif storage_of(value) is not None:
        yield value
    elif isinstance(value, (nn.Module, torch.optim.Optimizer)):
        yield from tensors_in(value.state_dict())
    elif isinstance(value, Mapping):
        # torch's optimizers count their steps on the CPU.
        yield from tensors_in([item for name, item in value.items() if name != "step"])
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


class PinnedMemory:
    """As torch's allocator, it rounds up to a power of two, and keeps what is freed until its cache is emptied.

    Attributes:
        nbytes: what the system has given, and not got back.
        peak_bytes: the most that this has been.
    """

    def __init__(self):
        self.nbytes = 0
        self.peak_bytes = 0
        self._cached_sizes = []
        self._addresses = []

    def add(self, tensor):
        if not tensor.nbytes:
            return
        size = 1 << (tensor.nbytes - 1).bit_length()
        if size in self._cached_sizes:
            self._cached_sizes.remove(size)
        else:
            self.nbytes += size
            self.peak_bytes = max(self.peak_bytes, self.nbytes)
        storage = storage_of(tensor)
        storage.is_pinned_memory = True
        self._addresses.append(range(storage.data_ptr(), storage.data_ptr() + tensor.nbytes))
        weakref.finalize(storage, self._cached_sizes.append, size)

    def empty_cache(self):
        while self._cached_sizes:
            self.nbytes -= self._cached_sizes.pop()

    def has_held(self, array: np.ndarray):
        """Returns whether an array lies where pinned memory has been."""
        return any(array.ctypes.data in addresses for addresses in self._addresses)
