"""A job whose two UVM-cached tables share a kernel."""

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.streamable import Pipelineable

from ckpt import modules

ROWS, CPU = 8, torch.device("cpu")
SHARDERS = {"stock": EmbeddingBagCollectionSharder, "ours": modules.EmbeddingBagCollectionSharder}


class Batch(Pipelineable):
    def __init__(self, *ids):
        lengths = torch.ones(2 * len(ids), dtype=torch.int32)
        self.features = KeyedJaggedTensor(["a", "b"], torch.tensor(ids * 2), lengths=lengths)

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


def tables():
    return [EmbeddingBagConfig(ROWS, 4, name, feature_names=[name]) for name in "ab"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = EmbeddingBagCollection(tables(), device=torch.device("meta"))

    def forward(self, batch):
        vectors = self.sparse(batch.features).values()
        return vectors.sum(1), vectors.detach()


def build(sharder="ours", **fused_params):
    model, sharder, world = Model(), SHARDERS[sharder](fused_params), dist.get_world_size()
    per_table = dict.fromkeys("ab", sp.row_wise() if world > 1 else sp.table_wise(0))
    plan = sp.construct_module_sharding_plan(model.sparse, per_table, sharder, world, world, "cpu")
    for sharding in plan.values():
        sharding.compute_kernel = "fused_uvm_caching"
    return DistributedModelParallel(model, device=CPU, plan=ShardingPlan({"sparse": plan}), sharders=[sharder])


def kernel_of(model):
    return model.module.sparse._lookups[0]._emb_modules[0].emb_module


def train(model, *ids):
    model(Batch(*ids))[0].sum().backward()


@torch.no_grad()
def vectors(model):
    """Returns the rows of both tables side by side, as look-ups see them."""
    return model(Batch(*range(ROWS)))[1].clone()
