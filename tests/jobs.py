"""A small TorchRec job with one table of each sharding type. Everything here runs on a rank."""

import multiprocessing
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DTensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import LAMB, PartialRowWiseAdam, in_backward_optimizer_filter

from ckpt import modules
from samples.local_ranks import run_ranks
from samples.sharding_2d import rank_device, shard_2d
from tests.rank_pool import POOL

multiprocessing.set_forkserver_preload(["samples.sharding_2d", "ckpt.modules", "tests.preload"])

# `tiny` has an empty shard on 4 ranks. FBGEMM's CPU backward misreads if that is its kernel's last table.
TABLES = {
    "tw": (41, 16),
    "cw": (67, 32),
    "tiny": (3, 8),
    "rw": (103, 16),
    "twrw": (45, 16),
    "twcw": (53, 16),
    "grid": (37, 256),
    "dp": (11, 8),
}
OPTIMIZERS = {
    "rowwise": RowWiseAdagrad,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "partial_rowwise_adam": PartialRowWiseAdam,
    "lamb": LAMB,
}
LR = 0.05


@dataclass(frozen=True)
class Spec:
    world: int
    group: int | None = None
    inter_host: bool = False
    dtensor: bool = False
    module: str = "stock"  # TorchRec's EBC with its own sharder; or ours: ebc, pea, vle
    fused: str = "rowwise"
    dense: str = "adagrad"
    sharding: dict = field(default_factory=dict)  # table -> "row_wise", "data_parallel", or column widths

    @property
    def group_size(self):
        return self.group or self.world

    @property
    def node(self):
        return 2 if self.group_size % 2 == 0 else self.group_size

    def flags(self):
        group = ["--sharding-group-size", self.group] * bool(self.group) + ["--inter-host"] * self.inter_host
        return ["--world-size", self.world, "--node-size", self.node, *group]

    def run(self, work, *args):
        """Calls `work(self, *args)` on ranks that other tests use too."""
        return POOL.run(self.world, work, self, *args, node_size=self.node)

    def run_afresh(self, work, *args):
        """Calls it in new processes, as after a restart."""
        return run_ranks(self.world, work, self, *args, node_size=self.node)

    def __str__(self):
        kind = f"2d{self.group}" + "-inter" * self.inter_host if self.group else "1d" + "-dt" * self.dtensor
        return f"{self.module}-{kind}-w{self.world}"


def configs(tables=TABLES):
    return [EmbeddingBagConfig(rows, dim, name, feature_names=[f"f_{name}"]) for name, (rows, dim) in tables.items()]


GROUPS = {
    "narrow": ["f_dp", "f_tiny"],
    "mid": ["f_twcw", "f_tw", "f_rw", "f_twrw"],
    "cw": ["f_cw"],
    "grid": ["f_grid"],
    "again": ["f_rw"],
}
FEATURE_DIMS = {"f_cw": 12, "f_rw": 5}
WIDTH = sum(dim for _, dim in TABLES.values())


class Model(nn.Module):
    def __init__(self, module="stock", device="meta"):
        super().__init__()
        self.kind, device = module, torch.device(device)
        if module == "pea":
            self.sparse, width = modules.PooledEmbeddingArch(configs(), groups=GROUPS, device=device), WIDTH + 16
        elif module == "vle":
            self.sparse = modules.VariableLengthEmbeddingArch(configs(), feature_dims=FEATURE_DIMS, device=device)
            width = WIDTH - 31
        else:
            self.sparse, width = EmbeddingBagCollection(configs(), device=device), WIDTH
        self.mlp = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, features):
        pooled = self.sparse(features)
        if self.kind == "pea":
            parts = [pooled[group].flatten(1) for group in GROUPS]
        else:
            parts = [pooled[f"f_{name}"] for name in TABLES]
        return self.mlp(torch.cat(parts, dim=1)).squeeze(1)


def sharder_for(kind, sparse):
    if kind == "stock":
        return EmbeddingBagCollectionSharder()
    return next(sharder for sharder in modules.get_default_sharders() if sharder.module_type is type(sparse))


def columns(widths, ranks, sharding_type="column_wise"):
    def generate(*args):
        sharding = sp.column_wise(size_per_rank=list(widths))(*args)
        sharding.sharding_type, sharding.ranks = sharding_type, list(ranks)
        for shard, rank in zip(sharding.sharding_spec.shards, ranks):
            shard.placement = type(shard.placement)(sp.placement(args[3], rank, args[1]))
        return sharding

    return generate


def generators(spec, stock=True):
    """The column blocks of `cw` follow the group size."""
    group, node = spec.group_size, spec.node
    blocks = 4 if group >= 4 else 2
    # With DTensor, stock TorchRec crashes on a rank that holds no shard of a table_column_wise table.
    twcw = "column_wise" if stock and (spec.dtensor or spec.group) and group > 2 else "table_column_wise"
    plan = {
        "tw": sp.table_wise(rank=group - 1),
        "cw": columns([32 // blocks] * blocks, [i % group for i in range(blocks)]),
        "tiny": sp.row_wise(),
        "rw": sp.row_wise(),
        "twrw": sp.table_row_wise(host_index=group // node - 1),
        "twcw": columns([8, 8], [0, 1 % node], twcw),
        "grid": sp.grid_shard([0, 1]) if group > node > 1 else columns([128, 128], [0, 1 % group]),
        "dp": sp.data_parallel(),
    }
    for name, how in spec.sharding.items():
        plan[name] = getattr(sp, how)() if isinstance(how, str) else columns(how, [i % group for i in range(len(how))])
    return plan


def shard(spec, model, plan, sharders, seed=0, **options):
    # Seeded by the place in the sharding group: shards differ, and replicas start out equal.
    rank = dist.get_rank()
    torch.manual_seed(
        1000 * seed + (rank % spec.group_size if spec.inter_host else rank * spec.group_size // spec.world)
    )
    if spec.group:
        layout = {"sharding_group_size": spec.group, "use_inter_host_allreduce": spec.inter_host}
        return shard_2d(model, plan=plan, sharders=sharders, node_group_size=spec.node, **layout, **options)
    env = ShardingEnv(spec.world, rank, dist.group.WORLD, output_dtensor=spec.dtensor)
    return DistributedModelParallel(model, env, rank_device(), plan, sharders, **options)


def plan_for(spec, sparse, sharder, per_table):
    """Also gives the tables their fused optimizer, which must come before planning."""
    for name, weight in sharder.shardable_parameters(sparse).items():
        if spec.fused and spec.sharding.get(name, "data_parallel" if name == "dp" else "") != "data_parallel":
            _apply_optimizer_in_backward(OPTIMIZERS[spec.fused], [weight], {"lr": LR})
    return sp.construct_module_sharding_plan(sparse, per_table, sharder, spec.node, spec.group_size, rank_device().type)


def optimizer_for(spec, model):
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    wrapper = KeyedOptimizerWrapper(dense, lambda parameters: OPTIMIZERS[spec.dense](parameters, lr=LR))
    return CombinedOptimizer([model.fused_optimizer, wrapper])


def planned(spec, model):
    sharder = sharder_for(spec.module, model.sparse)
    per_table = generators(spec, stock=spec.module == "stock")
    return ShardingPlan({"sparse": plan_for(spec, model.sparse, sharder, per_table)}), [sharder]


def build(spec, seed=0, model=None, plan=None, **options):
    torch.manual_seed(seed)
    model = model or Model(spec.module)
    own_plan, sharders = planned(spec, model)
    sharded = shard(spec, model, plan or own_plan, sharders, seed, **options)
    return sharded, optimizer_for(spec, sharded)


def batch(step, rank=None, size=8):
    random = torch.Generator().manual_seed(100 * step + (dist.get_rank() if rank is None else rank))
    lengths = torch.randint(1, 4, (len(TABLES), size), generator=random)
    ids = [torch.randint(rows, (int(n.sum()),), generator=random) for (rows, _), n in zip(TABLES.values(), lengths)]
    features = KeyedJaggedTensor([f"f_{name}" for name in TABLES], torch.cat(ids), lengths=lengths.flatten())
    return features.to(rank_device()), torch.randn(size, generator=random).to(rank_device())


def train(model, optimizer, steps, sync=True):
    for step in steps:
        features, label = batch(step)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(features), label).backward()
        optimizer.step()
        if sync and hasattr(model, "sync"):
            model.sync()


def sharding_group(model):
    return model.device_mesh.get_group("shard") if hasattr(model, "device_mesh") else dist.group.WORLD


def pieces(value):
    if isinstance(value, ShardedTensor):
        return [(tuple(shard.metadata.shard_offsets), shard.tensor) for shard in value.local_shards()]
    if isinstance(value, DTensor) and hasattr(value.to_local(), "local_shards"):
        return list(zip(map(tuple, value.to_local().local_offsets()), value.to_local().local_shards()))
    return [((0,) * value.dim(), value.full_tensor() if isinstance(value, DTensor) else value)]


def assemble(mine, group):
    """key -> (shape, pieces) on each rank, to key -> the full tensor. Holes stay NaN."""
    everyone, full = [None] * dist.get_world_size(group), {}
    copies = {key: (shape, [(o, t.detach().cpu().clone()) for o, t in parts]) for key, (shape, parts) in mine.items()}
    dist.all_gather_object(everyone, copies, group=group)
    for key, (shape, parts) in (item for part in everyone for item in part.items()):
        for offsets, tensor in parts:
            hole = float("nan") if tensor.is_floating_point() else -1
            target = full.setdefault(key, torch.full(shape, hole, dtype=tensor.dtype))
            target[tuple(slice(o, o + n) for o, n in zip(offsets, tensor.shape))] = tensor
    return full


def gather(state, group=None):
    return assemble({key: (tuple(value.size()), pieces(value)) for key, value in state.items()}, group)


def truth(model, optimizer):
    """This replica's values by meaning, whatever the plan. Fused tables are read from the kernels themselves.

    Row-wise state is repeated over the columns that it governs, and `<table>.block` labels each column with its block.
    """
    mine, group = {}, sharding_group(model)
    for kernel in (k for lookup in model.module.sparse._lookups for k in getattr(lookup, "_emb_modules", [])):
        tables, weights = kernel.config.embedding_tables, kernel.split_embedding_weights()
        states = getattr(kernel.emb_module, "split_optimizer_states", list)() or [()] * len(tables)
        for table, weight, state in zip(tables, weights, states):
            offsets = tuple(table.local_metadata.shard_offsets)
            block = torch.full((len(weight),), float(offsets[1]))
            for name, tensor in zip(("block", "weight", "momentum1", "momentum2"), (block, weight, *state)):
                entry = mine.setdefault(f"{table.name}.{name}", ((table.num_embeddings, table.embedding_dim), []))
                entry[1].append((offsets, tensor if tensor.dim() == 2 else tensor[:, None].expand(weight.shape)))
    dense = {key: value for key, value in model.state_dict().items() if type(value) is torch.Tensor}
    for parameter, state in optimizer.state_dict()["state"].items():
        dense.update({f"{parameter}.{name}": v for name, v in state.items() if type(v) is torch.Tensor})
    return {**assemble(mine, group), **{key: value.cpu().clone() for key, value in dense.items()}}


def assert_follows(got, want):
    """Everything is exact, but for row-wise state over merged blocks, which must be their width-weighted mean."""
    assert got.keys() == want.keys()
    for key in (key for key in want if not key.endswith(".block")):
        if not key.endswith(".momentum1") or not torch.equal(want[key][:, 0], want[key][:, 1]):
            assert torch.equal(got[key], want[key]), key
            continue
        old, new = (side[key.replace("momentum1", "block")][0] for side in (want, got))
        for block in (new == offset for offset in new.unique()):
            before, after = want[key][:, block], got[key][:, block]
            if len(old[block].unique()) == 1:
                assert torch.equal(after, before), key
            else:
                mean = before.double().mean(1, keepdim=True).float().expand_as(after)
                torch.testing.assert_close(after, mean, rtol=1e-6, atol=0)


def stock_save(spec, path):
    model, optimizer = build(spec)
    train(model, optimizer, range(3))
    dcp.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, checkpoint_id=path)
    return truth(model, optimizer)


def stock_load_into(model, optimizer, path):
    state = {"model": model.state_dict(), "optim": optimizer.state_dict()}
    dcp.load(state, checkpoint_id=path)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optim"])


def stock_load(spec, path):
    model, optimizer = build(spec, seed=7)
    stock_load_into(model, optimizer, path)
    return truth(model, optimizer)
