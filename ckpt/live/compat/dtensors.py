"""What a DTensor holds on this rank."""

from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Placement, Shard

from ckpt.core.private import require_attributes
from ckpt.live.framework import framework
from ckpt.live.tables import LocalShard

_FEATURE = "Saving or loading a DTensor"


def local_tensor(value: DTensor) -> torch.Tensor:
    """Returns a DTensor's own local tensor, once any collective that fills it has ended."""
    local = _local(value)
    if isinstance(local, AsyncCollectiveTensor):
        local = local.trigger_wait()
    return local  # type: ignore[no-any-return]


def wrapped_shards(value: DTensor) -> list[LocalShard] | None:
    """Returns the shards of one of TorchRec's DTensors, and None for any other."""
    return framework().wrapped_shards(_local(value))


def split_factor(placement: Placement) -> int:
    """Returns into how many parts a later dimension of the mesh has already cut what this placement shards."""
    if type(placement) is Shard:
        return 1
    strided: Any = placement
    require_attributes(strided, "split_factor", feature=_FEATURE, library="torch")
    return int(strided.split_factor)


def _local(value: DTensor) -> Any:
    require_attributes(value, "_local_tensor", feature=_FEATURE, library="torch")
    return value._local_tensor
