"""Small TorchRec jobs, each with a kind of table or optimizer that a route may lose. Everything here runs on a rank."""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.itep_embeddingbag import ITEPEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection
from torchrec.modules.itep_modules import GenericITEPModule
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from tests import jobs, zoo
from tests.jobs import Spec

TABLES = {"cw": (6, 32), "rw": (9, 4), "tw": (5, 4), "dp": (7, 4)}


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse
        self.head = nn.Linear(sum(dim for _, dim in TABLES.values()), 1)

    def forward(self, features):
        pooled = self.sparse(features)
        return self.head(torch.cat([pooled[f"f_{name}"] for name in TABLES], dim=1))


def bags(tables=TABLES):
    return EmbeddingBagCollection(jobs.configs(tables), device=torch.device("meta"))


def tables(seed, widths=(16, 16), kernel="fused", dense="adagrad", **options):
    spec = Spec(dist.get_world_size(), dense=dense, fused="rowwise" if kernel == "fused" else None, **options)
    model = Model(bags())
    sharder = EmbeddingBagCollectionSharder()
    per_table = {
        "cw": jobs.columns(widths, [index % spec.group_size for index in range(len(widths))]),
        "rw": sp.row_wise(),
        "tw": sp.table_wise(spec.group_size - 1),
        "dp": sp.data_parallel(),
    }
    plan = jobs.plan_for(spec, model.sparse, sharder, per_table)
    for name in ("cw", "rw", "tw"):
        plan[name].compute_kernel = kernel
    sharded = jobs.shard(spec, model, ShardingPlan({"sparse": plan}), [sharder], seed)
    return {"model": sharded, "optim": jobs.optimizer_for(spec, sharded)}


def scheduled(job):
    return {**job, "schedule": torch.optim.lr_scheduler.StepLR(job["optim"], 1, 0.5)}


def warming_up(job):
    stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=10, value=0.1)]
    return {**job, "optim": WarmupOptimizer(job["optim"], stages, lr=jobs.LR)}


def collisions(seed):
    model, optimizer = zoo.build(Spec(dist.get_world_size()), seed)
    return {"model": model, "optim": optimizer}


def pruned(seed):
    """FBGEMM fills the address lookup only on a GPU. Here each pair of neighbouring ids gets a row of its own shard."""
    spec = Spec(dist.get_world_size())
    model = nn.ModuleDict(
        {"sparse": ITEPEmbeddingBagCollection(bags({"user": (8, 4)}), GenericITEPModule({"user": 16}))}
    )
    sharder = ITEPEmbeddingBagCollectionSharder()
    plan = ShardingPlan({"sparse": jobs.plan_for(spec, model.sparse, sharder, {"user": sp.row_wise()})})
    with mock.patch.object(torch.ops.fbgemm, "init_address_lookup", create=True):
        sharded = jobs.shard(spec, model, plan, [sharder], seed)
    for _, lookup in jobs.pieces(_ending_in("address_lookup", sharded.state_dict())):
        lookup.copy_((torch.arange(len(lookup)) // 2 + seed) % (len(lookup) // 2))
    return {"model": sharded, "optim": sharded.fused_optimizer}


def _ending_in(ending, state):
    return next(value for key, value in state.items() if key.endswith(ending))


JOBS = {
    "even": tables,
    "uneven": lambda seed: tables(seed, (8, 24)),
    "adam": lambda seed: tables(seed, dense="adam"),
    "dtensor": lambda seed: tables(seed, dtensor=True),
    "dense": lambda seed: tables(seed, kernel="dense"),
    "scheduled": lambda seed: scheduled(tables(seed)),
    "warmup": lambda seed: warming_up(tables(seed)),
    "collisions": collisions,
    "pruned": pruned,
    "2d": lambda seed: tables(seed, group=2),
}


def build(kind, seed):
    torch.manual_seed(seed)
    return JOBS[kind](seed)


def train(job, steps, sync=True):
    model = job["model"]
    if isinstance(model.module, nn.ModuleDict):  # a pruned table looks ids up only on a GPU
        return
    for step in steps:
        seed = 10 * step + dist.get_rank()
        torch.manual_seed(seed)  # an evicted row starts anew with random values
        ids = torch.randint(5, (12,), generator=torch.Generator().manual_seed(seed))
        features = KeyedJaggedTensor([f"f_{name}" for name in TABLES], ids, lengths=torch.ones_like(ids))
        job["optim"].zero_grad()
        model(zoo.batch(seed) if isinstance(model.module, zoo.Zoo) else features).square().mean().backward()
        job["optim"].step()
        if sync and hasattr(model, "sync"):
            model.sync()
        if "schedule" in job:
            job["schedule"].step()


def snapshot(job):
    """Returns this rank's memory of the model and of the optimizer's state."""
    state = dict(job["model"].state_dict())
    for parameter, own in job["optim"].state_dict()["state"].items():
        state.update({f"{parameter}.{name}": value for name, value in own.items()})
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    return {f"{key} {at}": part.detach().clone() for key, value in tensors.items() for at, part in jobs.pieces(value)}


def whole_tables(job):
    """Returns the whole of each sharded tensor, whatever the plan."""
    state = dict(job["model"].state_dict())
    for own in job["optim"].state_dict()["state"].values():
        state.update(own)
    return jobs.gather({key: value for key, value in state.items() if type(value) is not torch.Tensor})


def vectors_by_id(job):
    """Returns the vector of each id that the managed-collision table knows."""
    state = whole_tables(job)
    ids, rows, vectors = (_ending_in(end, state) for end in ("sorted_raw_ids", "ids_mapping", "bags.d.weight"))
    return {int(one): vectors[row] for one, row in zip(ids, rows) if one < torch.iinfo(torch.int64).max}
