"""The two ways to present a sharded table in a state dict. Neither copies or communicates."""

from typing import Protocol

import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torchrec.distributed.shards_wrapper import LocalShardsWrapper

from ckpt.core.boxes import Box, cut_dims, row_major
from ckpt.core.private import require_attributes
from ckpt.core.text import one_of
from ckpt.live.tables import ShardedTable
from ckpt.state.envs import sharding_group


class Layout(Protocol):
    """Wraps a table's local shards in a tensor that stands for the whole table."""

    def wrap(self, table: ShardedTable) -> torch.Tensor: ...


class ShardedTensorLayout:
    """Makes ShardedTensors. Their placements name global ranks, while their process group is the sharding group."""

    def wrap(self, table: ShardedTable) -> torch.Tensor:
        constructor = "_init_from_local_shards_and_global_metadata"
        require_attributes(sharded_tensor.ShardedTensor, constructor, feature='The layout "sharded"', library="torch")
        rank = dist.get_rank()
        unclaimed = list(table.local_shards)
        described = []
        local = []
        for shard in table.sharding.sharding_spec.shards:
            box = _box_of(shard)
            placement = shard.placement
            if placement.rank() == rank:
                tensor = unclaimed.pop([mine.box for mine in unclaimed].index(box)).tensor
                placement = f"rank:{rank}/{tensor.device}"  # a UVM table is planned on the GPU and seen on the CPU
                local.append(
                    sharded_tensor.Shard(
                        tensor, sharded_tensor.ShardMetadata(list(box.offsets), list(box.sizes), placement)
                    )
                )
            described.append(sharded_tensor.ShardMetadata(list(box.offsets), list(box.sizes), placement))
        metadata = sharded_tensor.ShardedTensorMetadata(
            described, torch.Size(table.shape), sharded_tensor.TensorProperties(table.dtype)
        )
        return sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata(
            local, metadata, process_group=sharding_group(table.env)
        )


class DTensorLayout:
    """Makes DTensors. Their shape and placements come from the plan, so a rank without a shard agrees with the rest."""

    def wrap(self, table: ShardedTable) -> torch.Tensor:
        shards = table.local_shards
        mesh = table.env.device_mesh
        boxes = [_box_of(shard) for shard in table.sharding.sharding_spec.shards]
        dims = cut_dims(boxes, table.shape[:2])
        placements: list[Placement] = [Replicate()] * (mesh.ndim - 1)
        return DTensor.from_local(
            LocalShardsWrapper([shard.tensor for shard in shards], [shard.box.offsets for shard in shards]),
            mesh,
            [*placements, Shard(dims[-1]) if dims else Replicate()],
            shape=torch.Size(table.shape),
            stride=row_major(table.shape),
        )


def _box_of(shard: sharded_tensor.ShardMetadata) -> Box:
    return Box(tuple(shard.shard_offsets), tuple(shard.shard_sizes))


LAYOUTS: dict[str, Layout] = {"sharded": ShardedTensorLayout(), "dtensor": DTensorLayout()}


def layout_name(name: str | None, table: ShardedTable) -> str:
    """Returns the name, checked. By default it is TorchRec's choice: DTensors under `output_dtensor`, as in 2D."""
    if name is None:
        return "dtensor" if table.env.output_dtensor else "sharded"
    return one_of(name, LAYOUTS, "a layout")


def emit(table: ShardedTable, layout: str | None) -> torch.Tensor:
    """Returns a table as the entry of a state dict, in the layout of this name."""
    return LAYOUTS[layout_name(layout, table)].wrap(table)
