"""The copy of a rank's tensors that an asynchronous save writes from."""

from collections.abc import Mapping

import torch

from ckpt.core.boxes import Box
from ckpt.state.shards import LocalShard
from ckpt.state.tensors import LiveTensor, torch_dtype


class Staging:
    """Keeps its buffers for the next save: fresh pages, and pinned ones above all, cost more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, Box, torch.dtype], torch.Tensor] = {}

    def copy(self, tensors: Mapping[str, LiveTensor]) -> dict[str, LiveTensor]:
        wanted = {(key, box, tensor.dtype): tensor for key, live in tensors.items() for box, tensor in live.local}
        self._buffers = {name: buffer for name, buffer in self._buffers.items() if name in wanted}
        for name, tensor in wanted.items():
            if name not in self._buffers:
                self._buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            self._buffers[name].copy_(tensor, non_blocking=True)
        synchronize()
        return {
            key: LiveTensor(
                torch_dtype(live.dtype),
                live.shape,
                [LocalShard(box, self._buffers[key, box, tensor.dtype]) for box, tensor in live.local],
            )
            for key, live in tensors.items()
        }


def synchronize() -> None:
    """Kernels on any stream may still be writing, also to UVM tables that the CPU reads directly."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
