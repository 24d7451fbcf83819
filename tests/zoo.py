"""A model with one of each stock TorchRec module, under stock sharders."""

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules as mc
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from samples.sharding_2d import rank_device
from tests import jobs

META = torch.device("meta")
NAMES = ("a", "b", "c", "d")


class Zoo(nn.Module):
    def __init__(self, device=META, collisions=True):
        super().__init__()
        self.ebc = EmbeddingBagCollection([EmbeddingBagConfig(21, 32, "a")], device=device)
        self.ec = EmbeddingCollection([EmbeddingConfig(22, 32, "b", feature_names=["b"])], device=device)
        weighted = EmbeddingBagCollection([EmbeddingBagConfig(23, 32, "c")], is_weighted=True, device=device)
        self.fp = FeatureProcessedEmbeddingBagCollection(weighted, PositionWeightedModuleCollection({"c": 4}))
        self.mc = None
        if collisions:
            tables = [EmbeddingBagConfig(64, 32, "d", feature_names=["d"])]
            ids = mc.MCHManagedCollisionModule(64, device, mc.LFU_EvictionPolicy(), 1, input_hash_size=20)
            bags = EmbeddingBagCollection(tables, device=device)
            self.mc = ManagedCollisionEmbeddingBagCollection(bags, mc.ManagedCollisionCollection({"d": ids}, tables))
        self.head = nn.Linear(32, 1)

    def forward(self, features):
        pooled = (
            self.ebc(features)["a"] + self.fp(features)["c"] + self.ec(features)["b"].values().view(-1, 2, 32)[:, 0]
        )
        return self.head(pooled if self.mc is None else pooled + self.mc(features)[0]["d"])


def batch(seed):
    ids = torch.randint(20, (4 * 6 * 2,), generator=torch.Generator().manual_seed(seed))
    return KeyedJaggedTensor(list(NAMES), ids, lengths=torch.full((4 * 6,), 2))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(10 * step + torch.distributed.get_rank()).to(rank_device())).square().mean().backward()
        optimizer.step()


def build(spec, seed=0, collisions=True):
    torch.manual_seed(seed)
    model, sharders = Zoo(collisions=collisions), sp.get_module_to_default_sharders()
    spec = jobs.Spec(spec.world, spec.group, spec.inter_host, fused="adagrad")  # row-wise cannot evict on a CPU
    tables = {"ebc": {"a": sp.row_wise()}, "ec": {"b": jobs.columns([16, 16], [0, 1 % spec.group_size])}}
    tables |= {"fp": {"c": sp.table_wise(0)}, **({"mc": {"d": sp.row_wise()}} if collisions else {})}
    parts = {name: getattr(model, name) for name in tables}
    plan = {name: jobs.plan_for(spec, part, sharders[type(part)], tables[name]) for name, part in parts.items()}
    sharded = jobs.shard(spec, model, ShardingPlan(plan), list(sharders.values()), seed)
    return sharded, jobs.optimizer_for(spec, sharded)
