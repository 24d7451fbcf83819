"""A seeded grid of small jobs, for rules that must hold whatever the optimizer, the sharding and the names are.

    point = draw(random.Random(seed), sharded=False)
    job = Job(point).train(range(2))
    ckpt.save(path, job.state)
    job.snapshot()      # {"item.weight": ..., "item.sum": ..., "head.lr": ...}, whatever `point.names` are

A sharded point is built on the ranks of `samples.local_ranks.run_ranks`. All ranks get the same batches.
"""

import dataclasses
import functools
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests import jobs

DIM = 4
USER_ROWS = 8
SHARDED = ("row_wise", "table_wise", "data_parallel")
TORCH_MODULES = ("embedding", "embedding_bag")  # their keys lack `embedding_bags`, so they load only each other's
UNSHARDED = ("unsharded", *TORCH_MODULES)
FUSED = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "rowwise": RowWiseAdagrad}
DENSE = {
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "adagrad": torch.optim.Adagrad,
    "rowwise": RowWiseAdagrad,
    "adam": torch.optim.Adam,
    "sparse_adam": torch.optim.SparseAdam,
}
HOLDERS = ("plain", "keyed", "combined")
WRAPPERS = ("none", "attributes", "slots", "dict")
AWKWARD_NAMES = ("module", "state", "weight", "0")


@dataclass(frozen=True)
class Names:
    """What a job calls its two children, its two tables and its two top-level entries."""

    sparse: str = "sparse"
    head: str = "head"
    item: str = "item"
    user: str = "user"
    model: str = "model"
    optim: str = "optim"


@dataclass(frozen=True)
class Point:
    """One job.

    Attributes:
        tables: how `item` is held, from SHARDED or UNSHARDED. In a sharded job, `user` is always row-wise.
        fused: the optimizer of the sharded tables that are not data-parallel.
        dense: that of all else. SparseAdam needs unsharded tables that are not tied, and leaves the head alone.
        holder: with "plain" or "keyed", a sharded job has its fused optimizer under the top-level name "fused".
        tied: whether an unsharded `item` is also the weight of a linear layer, `decoder`.
        wrapper: the make of the Stateful that holds the optimizer.
        rows: those of `item`.
    """

    tables: str = "unsharded"
    fused: str = "rowwise"
    dense: str = "adagrad"
    holder: str = "plain"
    tied: bool = False
    wrapper: str = "none"
    names: Names = dataclasses.field(default_factory=Names)
    rows: int = 6
    lr: float = 0.05

    @property
    def is_sharded(self):
        return self.tables in SHARDED

    @property
    def is_valid(self):
        if self.dense == "sparse_adam":
            return not self.is_sharded and not self.tied
        return not (self.tied and self.is_sharded)

    def optimizer_of(self, role):
        """Returns ("fused" or "dense", the optimizer's name) for "item", "user" or "head"."""
        is_fused = self.is_sharded and (role == "user" or (role == "item" and self.tables != "data_parallel"))
        return ("fused", self.fused) if is_fused else ("dense", self.dense)


def draw(random, sharded=False, **fixed):
    """Returns a valid point with the usual names. `fixed` holds the fields that are not to be drawn."""
    while True:
        point = Point(
            tables=random.choice(SHARDED if sharded else UNSHARDED),
            fused=random.choice(list(FUSED)),
            dense=random.choice(list(DENSE)),
            holder=random.choice(HOLDERS),
            tied=random.random() < 0.3,
            wrapper=random.choice(WRAPPERS),
        )
        point = replace(point, **fixed)
        if point.is_valid:
            return point


def draw_names(random):
    """Returns names of which about half are awkward. Two siblings never have the same."""
    names = {}
    for siblings in (("sparse", "head"), ("item", "user"), ("model", "optim")):
        for field, awkward in zip(siblings, random.sample(AWKWARD_NAMES, 2)):
            names[field] = random.choice((field, awkward))
    return Names(**names)


class Net(nn.Module):
    def __init__(self, point):
        super().__init__()
        self.point = point
        names = point.names
        rows = {names.user: USER_ROWS, names.item: point.rows}
        if point.tables in TORCH_MODULES:
            make = nn.Embedding if point.tables == "embedding" else functools.partial(nn.EmbeddingBag, mode="sum")
            sparse = nn.ModuleDict({name: make(count, DIM) for name, count in rows.items()})
        else:
            configs = [EmbeddingBagConfig(count, DIM, name, feature_names=[name]) for name, count in rows.items()]
            sparse = EmbeddingBagCollection(configs, device=torch.device("meta" if point.is_sharded else "cpu"))
        self.add_module(names.sparse, sparse)
        self.add_module(names.head, nn.Linear(2 * DIM, 3, bias=False))
        for role in ("user", "item"):
            self.table(role).sparse = point.dense == "sparse_adam"
        if point.tied:
            self.decoder = nn.Linear(DIM, point.rows, bias=False)
            self.decoder.weight = self.table("item").weight

    def table(self, role):
        sparse = self.get_submodule(self.point.names.sparse)
        tables = sparse if self.point.tables in TORCH_MODULES else sparse.embedding_bags
        return tables[getattr(self.point.names, role)]

    def forward(self, ids):
        """`ids` has a row for `user` and a row for `item`."""
        names = self.point.names
        if self.point.tables in TORCH_MODULES:
            pooled = [self.table(role)(own[:, None]).view(-1, DIM) for role, own in zip(("user", "item"), ids)]
        else:
            lengths = torch.ones(ids.numel(), dtype=torch.long)
            features = KeyedJaggedTensor([names.user, names.item], ids.flatten(), lengths=lengths)
            by_feature = self.get_submodule(names.sparse)(features)
            pooled = [by_feature[names.user], by_feature[names.item]]
        loss = (self.get_submodule(names.head)(torch.cat(pooled, dim=1)) - 1).square().mean()
        return loss + self.decoder(pooled[0]).square().mean() if self.point.tied else loss


class InAttribute:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return {"inner": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["inner"])


@dataclass(slots=True)
class InSlot:
    optimizer: object

    state_dict = InAttribute.state_dict
    load_state_dict = InAttribute.load_state_dict


class InDict:
    def __init__(self, optimizer):
        self.parts = {"inner": optimizer}

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


_WRAP = {"none": lambda optimizer: optimizer, "attributes": InAttribute, "slots": InSlot, "dict": InDict}


class Job:
    """A point, built.

    Attributes:
        state: what goes to `ckpt.save` and `ckpt.load`.
        dense: the torch optimizer at the bottom.
        optimizers: all that have to be stepped.
    """

    def __init__(self, point, seed=0):
        torch.manual_seed(seed)
        self.point = point
        self.net = Net(point)
        self.model = _shard(self.net) if point.is_sharded else self.net
        named = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        if point.dense == "sparse_adam":
            del named[self.name_of("head")]
        self.dense = DENSE[point.dense](list(named.values()), lr=point.lr)
        optimizer = self.dense if point.holder == "plain" else KeyedOptimizerWrapper(named, lambda _: self.dense)
        fused = [self.model.fused_optimizer] if point.is_sharded else []
        self.optimizers = (
            [CombinedOptimizer([*fused, optimizer])] if point.holder == "combined" else [optimizer, *fused]
        )
        self.state = {point.names.model: self.model, point.names.optim: _WRAP[point.wrapper](self.optimizers[0])}
        if len(self.optimizers) > 1:
            self.state["fused"] = self.optimizers[1]

    def name_of(self, role):
        """Returns the name in the model of the weight of "item", "user" or "head"."""
        names = self.point.names
        if role == "head":
            return f"{names.head}.weight"
        collection = names.sparse if self.point.tables in TORCH_MODULES else f"{names.sparse}.embedding_bags"
        return f"{collection}.{getattr(names, role)}.weight"

    def key_of(self, role):
        return f"{self.point.names.model}.{self.name_of(role)}"

    def train(self, steps):
        """Each step looks up 5 of the first 6 rows of each table, so the batches do not depend on `rows`."""
        for step in steps:
            random = torch.Generator().manual_seed(step)
            ids = torch.stack([torch.randperm(6, generator=random)[:5] for _ in range(2)])
            for optimizer in self.optimizers:
                optimizer.zero_grad()
            self.model(ids % torch.tensor([[USER_ROWS], [self.point.rows]])).backward()
            for optimizer in self.optimizers:
                optimizer.step()
        return self

    def snapshot(self):
        """Returns whole tensors by meaning: `<role>.weight`, `<role>.lr`, and state under a dense optimizer's names.

        Row-wise state is one column. In a sharded job, all ranks must call it.
        """
        values = {}
        weights = self.model.state_dict()
        parameters = dict(self.model.named_parameters())
        for role in ("user", "item", "head"):
            name = self.name_of(role)
            values[f"{role}.weight"] = weights[name]
            if self.point.optimizer_of(role)[0] == "fused":
                values.update(self._fused_state(role))
            else:
                values[f"{role}.lr"] = self.dense.param_groups[0]["lr"]
                values.update({f"{role}.{key}": one for key, one in self.dense.state.get(parameters[name], {}).items()})
        whole = {key: _whole(value) for key, value in values.items()}
        if self.point.is_sharded:
            whole = jobs.gather(whole)
        return {key: value[:, None] if value.dim() == 1 else value for key, value in whole.items()}

    def _fused_state(self, role):
        """Only the ranks that hold a shard have it."""
        fused = self.model.fused_optimizer
        weight = fused.params.get(self.name_of(role))
        values = {f"{role}.sum": state for state in fused.state.get(weight, {}).values()}
        for group in fused.param_groups:
            if any(member is weight for member in group["params"]):
                values[f"{role}.lr"] = group["lr"]
        return values


def _whole(value):
    if isinstance(value, ShardedTensor):
        return value
    if not isinstance(value, torch.Tensor):
        return torch.tensor(float(value))
    return value.detach().to_dense().clone()


def _shard(net):
    point = net.point
    for role in ("user", "item"):
        if point.optimizer_of(role)[0] == "fused":
            _apply_optimizer_in_backward(FUSED[point.fused], [net.table(role).weight], {"lr": point.lr})
    item = sp.table_wise(rank=0) if point.tables == "table_wise" else getattr(sp, point.tables)()
    how = {point.names.user: sp.row_wise(), point.names.item: item}
    sharder = EmbeddingBagCollectionSharder()
    size = dist.get_world_size()
    plan = sp.construct_module_sharding_plan(net.get_submodule(point.names.sparse), how, sharder, size, size, "cpu")
    return DistributedModelParallel(
        net, device=torch.device("cpu"), plan=ShardingPlan({point.names.sparse: plan}), sharders=[sharder]
    )


def differences(got, want, exact=True):
    """Returns the keys in which two snapshots differ. Sharded and dense kernels round differently."""
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 1e-6}
    return [
        key
        for key in sorted(got.keys() | want.keys())
        if key not in got
        or key not in want
        or got[key].shape != want[key].shape
        or not torch.allclose(got[key].double(), want[key].double(), **tolerance)
    ]
