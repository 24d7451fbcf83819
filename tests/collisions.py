"""A job with managed-collision tables. Everything here but `Model` runs on a rank."""

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules as mc
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)

from samples.sharding_2d import rank_device
from tests import jobs
from tests.releases import has_torchrec

# name -> slots, input hash size, policy. No size divides evenly by 2, 3 or 4.
TABLES = {
    "lfu": (203, 1001, mc.LFU_EvictionPolicy),
    "lru": (187, 0, mc.LRU_EvictionPolicy),
    "seq": (307, 2**63 - 1, mc.DistanceLFU_EvictionPolicy),
}
HASH_SIZES = {name: size for name, (_, size, _) in TABLES.items()}
HASHED_ROWS, BUCKETS, DIM = 240, 12, 8
_RANDOM = torch.Generator().manual_seed(0)
IDS = torch.cat(
    [
        torch.randperm(1001, generator=_RANDOM)[:30],
        torch.arange(1001, 1007),  # the last block's end depends on the number of ranks
        -torch.randperm(10_000, generator=_RANDOM)[:15] - 1,
        torch.randint(2**63 - 2, (25,), generator=_RANDOM),
    ]
)


def mch(name, device):
    slots, size, policy = TABLES[name]
    return mc.MCHManagedCollisionModule(slots, device, policy(), eviction_interval=2, input_hash_size=size)


def hashed(name, device):
    size = {"lfu": 1200, "lru": 0, "seq": 0}[name]
    options = {"disable_fallback": False} if has_torchrec("1.4") else {}  # before, it always falls back
    return HashZchManagedCollisionModule(HASHED_ROWS, device, BUCKETS, input_hash_size=size, **options)


class Model(nn.Module):
    def __init__(self, device="meta", id_map=mch):
        super().__init__()
        device = torch.device(device)
        maps = {name: id_map(name, device) for name in TABLES}
        pooled = [EmbeddingBagConfig(maps[n].output_size(), DIM, n, feature_names=[n]) for n in ("lfu", "lru")]
        sequence = [EmbeddingConfig(maps["seq"].output_size(), DIM, "seq", feature_names=["seq"])]
        self.pooled = ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection(pooled, device=device),
            mc.ManagedCollisionCollection({name: maps[name] for name in ("lfu", "lru")}, pooled),
        )
        self.sequence = ManagedCollisionEmbeddingCollection(
            EmbeddingCollection(sequence, device=device), mc.ManagedCollisionCollection({"seq": maps["seq"]}, sequence)
        )
        self.scale = nn.Parameter(torch.ones(DIM))

    def forward(self, ids, scaled=True):
        """[tables, ids, dim]"""
        ones = torch.ones(len(ids), dtype=torch.int64, device=ids.device)
        pooled = self.pooled(KeyedJaggedTensor(["lfu", "lru"], ids.repeat(2), lengths=ones.repeat(2)))[0]
        sequence = self.sequence(KeyedJaggedTensor(["seq"], ids, lengths=ones))[0]
        return torch.stack([pooled["lfu"], pooled["lru"], sequence["seq"].values()]) * (self.scale if scaled else 1)


def build(spec, seed=0, id_map=mch):
    torch.manual_seed(seed)
    model, sharders = Model(id_map=id_map), sp.get_module_to_default_sharders()
    spec = jobs.Spec(spec.world, spec.group, fused="adagrad")  # row-wise Adagrad cannot evict on a CPU
    parts = {"pooled": (model.pooled, ("lfu", "lru")), "sequence": (model.sequence, ("seq",))}
    plan = {
        path: jobs.plan_for(spec, part, sharders[type(part)], {name: sp.row_wise() for name in names})
        for path, (part, names) in parts.items()
    }
    sharded = jobs.shard(spec, model, ShardingPlan(plan), list(sharders.values()), seed)
    return sharded, jobs.optimizer_for(spec, sharded)


def train(model, optimizer, steps, ids=IDS):
    for step in steps:
        random = torch.Generator().manual_seed(100 * step + dist.get_rank())
        batch = torch.cat([ids, ids[torch.randint(len(ids), (20,), generator=random)]])
        torch.manual_seed(step)  # for the rows that an eviction resets
        optimizer.zero_grad()
        (model(batch.to(rank_device())) - 1).square().mean().backward()
        optimizer.step()


def vectors(model, ids=IDS):
    model.eval()
    with torch.no_grad():
        result = model(ids.to(rank_device()), scaled=False).cpu()
    model.train()
    return result


def by_id(state):
    """From full tensors: table -> id -> its row, optimizer state and counters."""
    result = {}
    for name in TABLES:
        own = {key: value for key, value in state.items() if name in key.split(".")}
        slots = {key.rpartition(".")[2]: value for key, value in own.items() if "._mch_" in key}
        rows = [value for key, value in sorted(own.items()) if key.endswith(("weight", "momentum1"))]
        ids, mapping = slots.pop("_mch_sorted_raw_ids").tolist(), slots.pop("_mch_remapped_ids_mapping")
        result[name] = {
            raw: [*(t[mapping[slot]].tolist() for t in rows), *(slots[n][slot].item() for n in sorted(slots))]
            for slot, raw in enumerate(ids)
            if raw != 2**63 - 1
        }
    return result


def full_state(model, optimizer):
    states = optimizer.state_dict()["state"]
    fused = {f"{owner}.{name}": value for owner, state in states.items() for name, value in state.items()}
    return jobs.gather({**model.state_dict(), **fused}, jobs.sharding_group(model))
