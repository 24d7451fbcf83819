"""Small jobs under torch's own parallelisms. Everything here runs on a rank."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

_MESHES = {}


def mesh(*names):
    """The last of two dimensions has two ranks."""
    size = dist.get_world_size()
    if names not in _MESHES:
        _MESHES[names] = init_device_mesh("cpu", (size,) if len(names) == 1 else (size // 2, 2), mesh_dim_names=names)
    return _MESHES[names]


def network():
    """Its sizes do not divide by the number of ranks, and some ranks get an empty shard."""
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1)


def job_of(model, optimizer=None):
    optimizer = optimizer or adam(model)
    return {"model": model, "optim": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)}


def stages():
    """The ranks share four layers. Each layer learns by itself, so the result does not depend on who has it."""
    layers = [(f"layer{index}", nn.Linear(5, 5)) for index in range(4)]
    count = len(layers) // dist.get_world_size()
    return job_of(SideBySide(OrderedDict(layers[dist.get_rank() * count :][:count])))


class SideBySide(nn.Sequential):
    def forward(self, values):
        return torch.cat([layer(values) for layer in self])


def experts():
    torch.manual_seed(torch.initial_seed() + 100 * dist.get_rank())
    return job_of(network())


def fsdp1(use_orig_params, state_dict_type):
    model = FSDP(network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    FSDP.set_state_dict_type(model, state_dict_type)
    return job_of(model)


def zero():
    model = nn.parallel.DistributedDataParallel(network())
    model.register_comm_hook(None, _keep_gradients)
    return job_of(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1))


def _keep_gradients(_, bucket):
    """All ranks see the same batch."""
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def fsdp2(*names):
    return job_of(fully_shard(network(), mesh=mesh(*names)))


def fsdp2_with_tensor_parallelism():
    both = mesh("dp", "tp")
    model = parallelize_module(network()[:3], both["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return job_of(fully_shard(model, mesh=both["dp"]))


def sharded_experts():
    """Ranks 0 and 2 share one expert, and ranks 1 and 3 another under the same keys."""
    torch.manual_seed(torch.initial_seed() + 100 * (dist.get_rank() % 2))
    return job_of(fully_shard(network(), mesh=mesh("dp", "other")["dp"]))


def sharded_stages():
    """The first parameter of each stage's optimizer has another shape."""
    stage = dist.get_rank() % 2
    model = nn.Sequential(OrderedDict({f"layer{stage}": nn.Linear(5, 3 + stage)}))
    return job_of(fully_shard(model, mesh=mesh("dp", "other")["dp"]))


class Uneven(nn.Module):
    """The first rank has one row of its weight, and the last has all that the others leave."""

    def __init__(self):
        super().__init__()
        rank, size = dist.get_rank(), dist.get_world_size()
        rows = torch.randn(7, 5).split([1] * (size - 1) + [8 - size])[rank].clone()
        self.weight = nn.Parameter(DTensor.from_local(rows, mesh("dp"), [Shard(0)], shape=(7, 5), stride=(5, 1)))

    def forward(self, values):
        return values @ self.weight.to_local().T


JOBS = {
    "uneven": lambda: job_of(Uneven()),
    "stages": stages,
    "experts": experts,
    "fsdp1-flat-full": lambda: fsdp1(False, StateDictType.FULL_STATE_DICT),
    "fsdp1-flat-sharded": lambda: fsdp1(False, StateDictType.SHARDED_STATE_DICT),
    "fsdp1-orig-full": lambda: fsdp1(True, StateDictType.FULL_STATE_DICT),
    "fsdp1-orig-sharded": lambda: fsdp1(True, StateDictType.SHARDED_STATE_DICT),
    "sharded-experts": sharded_experts,
    "sharded-stages": sharded_stages,
    "zero": zero,
    "fsdp2": lambda: fsdp2("dp"),
    "hsdp": lambda: fsdp2("replicate", "shard"),
    "fsdp2-tp": fsdp2_with_tensor_parallelism,
}


def build(kind, seed):
    torch.manual_seed(seed)
    return JOBS[kind]()


def train(job, steps):
    for step in steps:
        values = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
        job["optim"].zero_grad()
        job["model"](values).square().sum().backward()
        job["optim"].step()
        job["schedule"].step()


def snapshot(job):
    """Returns the whole of each parameter that this rank has a part of."""
    model = job["model"]
    if isinstance(model, FSDP):
        with FSDP.summon_full_params(model):
            return {name: weight.detach().clone() for name, weight in model.named_parameters()}
    if isinstance(model, Uneven):  # `full_tensor` expects torch's own cuts
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, model.weight.to_local().detach())
        return {"weight": torch.cat(parts)}
    named = model.named_parameters()
    return {name: (one.full_tensor() if isinstance(one, DTensor) else one).detach().clone() for name, one in named}
