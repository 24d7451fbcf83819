"""A job of plain torch, with torch's fused Adam. Everything here runs on a rank."""

import functools
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.hardware.checks import Checks, Part, rank_device


@contextmanager
def checks(folder, **options):
    yield Checks(functools.partial(TorchJob, **options), folder)


class TorchJob:
    """Its other plan is DDP in place of FSDP2, or the reverse."""

    def __init__(self, seed, other_plan, *, sharded=False, dtype="float32"):
        self._device = rank_device()
        self._rows = 400_001 if self._device.type == "cuda" else 4001  # on a GPU, a shard takes several blocks
        torch.manual_seed(seed)
        network = nn.Sequential(nn.Embedding(self._rows, 16), nn.Linear(16, 7), nn.Tanh(), nn.Linear(7, 1))
        self._network = network.to(self._device, getattr(torch, dtype))
        if sharded != other_plan:
            self._model = fully_shard(network, mesh=init_device_mesh(self._device.type, (dist.get_world_size(),)))
        else:
            self._model = nn.parallel.DistributedDataParallel(network)
        self._optimizer = torch.optim.Adam(self._model.parameters(), lr=0.05, fused=True)
        self.state = {"model": self._model, "optim": self._optimizer}

    def train(self, steps, sync=True):
        for step in steps:
            random = torch.Generator().manual_seed(100 * step + dist.get_rank())
            ids = torch.randint(self._rows, (16,), generator=random)
            self._optimizer.zero_grad()
            self._model(ids.to(self._device)).square().mean().backward()
            self._optimizer.step()

    def parts(self):
        tensors = {}
        for name, parameter in self._network.named_parameters():
            tensors[name] = parameter
            tensors.update({f"{name}.{kind}": value for kind, value in self._optimizer.state[parameter].items()})
        return [Part(key, one.full_tensor() if isinstance(one, DTensor) else one) for key, one in tensors.items()]
