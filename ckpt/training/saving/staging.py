"""The copy of a rank's tensors that an asynchronous save writes from."""

from collections.abc import Mapping

import torch

from ckpt.core.boxes import Box
from ckpt.live.devices import device_of, wait_for
from ckpt.live.tables import LocalShard
from ckpt.live.tensors import LiveTensor, torch_dtype
from ckpt.live.transfers import devices_of

_Name = tuple[str, Box, torch.dtype]


class Staging:
    """Host memory that is kept for the next save: fresh pages, and pinned ones above all, cost more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[_Name, torch.Tensor] = {}

    def copy(self, tensors: Mapping[str, LiveTensor]) -> dict[str, LiveTensor]:
        """Returns copies of the tensors on the host. They are valid until the next call."""
        names = {(key, box, tensor.dtype) for key, live in tensors.items() for box, tensor in live.local}
        self._buffers = {name: buffer for name, buffer in self._buffers.items() if name in names}
        copies = {}
        for key, live in tensors.items():
            shards = [self._copy_shard(key, shard) for shard in live.local]
            copies[key] = LiveTensor(torch_dtype(live.dtype), live.shape, shards)
        wait_for(devices_of(tensors.values()))
        return copies

    def _copy_shard(self, key: str, shard: LocalShard) -> LocalShard:
        # A UVM table is in host memory already, and pinning as much again would gain nothing.
        tensor = device_of(shard.tensor).on_host(shard.tensor)
        name = (key, shard.box, tensor.dtype)
        if name not in self._buffers:
            with torch.inference_mode(False):  # the next save may be called outside it
                memory = device_of(tensor).host_memory(tensor.numel() * tensor.element_size())
                self._buffers[name] = memory.view(tensor.dtype).view(tensor.shape)
        self._buffers[name].copy_(tensor, non_blocking=True)
        return LocalShard(shard.box, self._buffers[name])
