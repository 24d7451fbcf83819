"""The two ways to present a sharded table in a state dict. Neither copies or communicates."""

from typing import Protocol

import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor as st
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torchrec.distributed.shards_wrapper import LocalShardsWrapper

from ckpt.core.boxes import Box, cut_dims, row_major
from ckpt.core.text import one_of
from ckpt.state.shards import ShardedTable, sharding_group


class Layout(Protocol):
    def wrap(self, table: ShardedTable) -> torch.Tensor: ...


class ShardedTensorLayout:
    def wrap(self, table: ShardedTable) -> torch.Tensor:
        """The placements name global ranks, while the process group is the sharding group."""
        rank, unclaimed = dist.get_rank(), list(table.local_shards)
        described, local = [], []
        for shard in table.sharding.sharding_spec.shards:
            box, placement = Box(tuple(shard.shard_offsets), tuple(shard.shard_sizes)), shard.placement
            if placement.rank() == rank:
                tensor = unclaimed.pop([mine.box for mine in unclaimed].index(box)).tensor
                placement = f"rank:{rank}/{tensor.device}"  # a UVM table is planned on the GPU and seen on the CPU
                local.append(st.Shard(tensor, st.ShardMetadata(list(box.offsets), list(box.sizes), placement)))
            described.append(st.ShardMetadata(list(box.offsets), list(box.sizes), placement))
        metadata = st.ShardedTensorMetadata(described, torch.Size(table.shape), st.TensorProperties(table.dtype))
        return st.ShardedTensor._init_from_local_shards_and_global_metadata(
            local, metadata, process_group=sharding_group(table.env)
        )


class DTensorLayout:
    def wrap(self, table: ShardedTable) -> torch.Tensor:
        """The shape and the placements come from the plan, so a rank without a shard agrees with the others."""
        shards, mesh = table.local_shards, table.env.device_mesh
        boxes = [Box(tuple(s.shard_offsets), tuple(s.shard_sizes)) for s in table.sharding.sharding_spec.shards]
        dims = cut_dims(boxes, table.shape[:2])
        placements: list[Placement] = [Replicate()] * (mesh.ndim - 1)
        return DTensor.from_local(
            LocalShardsWrapper([shard.tensor for shard in shards], [shard.box.offsets for shard in shards]),
            mesh,
            [*placements, Shard(dims[-1]) if dims else Replicate()],
            shape=torch.Size(table.shape),
            stride=row_major(table.shape),
        )


LAYOUTS: dict[str, Layout] = {"sharded": ShardedTensorLayout(), "dtensor": DTensorLayout()}


def layout_name(name: str | None, table: ShardedTable) -> str:
    """By default TorchRec's choice: `output_dtensor`, which is always set in 2D."""
    if name is None:
        return "dtensor" if table.env.output_dtensor else "sharded"
    return one_of(name, LAYOUTS, "a layout")


def emit(table: ShardedTable, layout: str | None) -> torch.Tensor:
    return LAYOUTS[layout_name(layout, table)].wrap(table)
