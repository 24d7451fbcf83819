"""TorchRec's DMPCollection on GPUs, and a stand-in for it on CPUs, which the real class refuses.

Only the samples and tests use the stand-in. The mesh, the rank mapping, the sharding and `sync()` remain TorchRec's.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.model_parallel import DistributedModelParallel, DMPCollection

_CPU = torch.device("cpu")


def rank_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else _CPU


def shard_2d(module: nn.Module, **options: Any) -> Any:
    options = {"world_size": dist.get_world_size(), "global_pg": dist.group.WORLD, **options}
    if rank_device() == _CPU:
        return CpuDMPCollection(module, SimpleNamespace(type="cuda"), **options)  # which passes its one check
    return DMPCollection(module, rank_device(), **options)


class _OnCpu(DistributedModelParallel):
    def __init__(self, module: nn.Module, env: Any, _device: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(module, env, _CPU, *args, **kwargs)


class CpuDMPCollection(DMPCollection, _OnCpu):
    _device = property(lambda self: _CPU, lambda self, value: None)

    def _remap_sharding_plan(self, plan: Any, *args: Any, **kwargs: Any) -> None:
        """The real one writes "rank:1/cpu:1", and a shard on the CPU must say "rank:1/cpu"."""
        super()._remap_sharding_plan(plan, *args, **kwargs)
        for sharding in (sharding for module in plan.plan.values() for sharding in module.values()):
            for shard in sharding.sharding_spec.shards if sharding.sharding_spec else []:
                shard.placement = type(shard.placement)(f"rank:{shard.placement.rank()}/cpu")
