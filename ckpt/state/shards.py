"""What one rank holds of a tensor, whatever class wraps it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from ckpt.core.boxes import Box, Shape
from ckpt.core.errors import UsageError
from ckpt.core.topology import Topology


class LocalShard(NamedTuple):
    box: Box
    tensor: torch.Tensor

    @staticmethod
    def at(offsets: Any, tensor: torch.Tensor) -> "LocalShard":
        return LocalShard(Box(tuple(offsets), tuple(tensor.shape)), tensor.detach())


@dataclass(frozen=True)
class ShardedTable:
    """One table as one rank sees it. The tensors are the kernels' own memory; a data-parallel table lists none."""

    name: str
    shape: Shape
    dtype: torch.dtype
    sharding: Any  # TorchRec's ParameterSharding, with global ranks
    env: Any  # TorchRec's ShardingEnv
    local_shards: list[LocalShard]
    flush: Callable[[], None] = lambda: None  # writes a UVM cache back
    purge: Callable[[], None] = lambda: None  # empties it, after the table has changed

    @property
    def is_data_parallel(self) -> bool:
        return bool(self.sharding.sharding_type == "data_parallel")


def local_shards(value: torch.Tensor) -> list[LocalShard]:
    if isinstance(value, ShardedTensor):
        return [LocalShard.at(shard.metadata.shard_offsets, shard.tensor) for shard in value.local_shards()]
    if not isinstance(value, DTensor):
        return [LocalShard.at((0,) * value.dim(), value)]
    local: Any = value._local_tensor
    if hasattr(local, "local_offsets"):  # TorchRec's placements do not describe its data; only these offsets do
        return [LocalShard.at(offsets, t) for offsets, t in zip(local.local_offsets(), local.local_shards())]
    if any(place.is_partial() or type(place).__name__ == "_StridedShard" for place in value.placements):
        raise UsageError(f"A DTensor placed as {value.placements} holds no plain box. Redistribute it first.")
    if value.device_mesh.get_coordinate() is None:
        return []
    return [
        LocalShard.at(compute_local_shape_and_global_offset(value.shape, value.device_mesh, value.placements)[1], local)
    ]


def sharding_group(env: Any) -> Any:
    """In 2D, `env.process_group` is the whole world, and one copy of a table belongs to a part of it."""
    return getattr(env, "sharding_pg", env.process_group)


def topology_of(env: Any, local_size: int) -> Topology:
    is_2d = hasattr(env, "sharding_pg")
    node = (env.node_group_size if is_2d else None) or local_size
    return Topology(
        env.global_world_size if is_2d else env.world_size,
        sharding_group_size=env.world_size if is_2d else None,
        node_size=node if node < env.world_size and env.world_size % node == 0 else None,
        inter_host=is_2d and env.use_inter_host_allreduce,
    )
