"""What a DTensor holds on this rank."""

from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torchrec.distributed.shards_wrapper import LocalShardsWrapper


def local_tensor(value: DTensor) -> torch.Tensor:
    """Returns a DTensor's own local tensor, once any collective that fills it has ended."""
    local: Any = value._local_tensor
    if isinstance(local, AsyncCollectiveTensor):
        local = local.trigger_wait()
    return local  # type: ignore[no-any-return]


def wrapped_shards(value: DTensor) -> list[tuple[Any, torch.Tensor]] | None:
    """Returns the offsets and the tensor of each shard of one of TorchRec's DTensors, and None for any other."""
    local = value._local_tensor
    if not isinstance(local, LocalShardsWrapper):
        return None
    return list(zip(local.local_offsets(), local.local_shards()))
