"""Moves TorchRec's DLRM from 4 ranks in 1D to 2 x 2 with other column blocks. The jobs use stock DCP only."""

import subprocess
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from samples.local_ranks import run_ranks
from samples.sharding_2d import rank_device, shard_2d

ROWS = {"user": 5000, "item": 2000, "city": 100}
DIM = 32
DENSE_FEATURES = 8
BATCH = 64


def build(group_size: int | None) -> tuple[Any, Any]:
    """A job whose `user` table has one column block for each rank of the sharding group."""
    tables = [EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items()]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRM(bags, DENSE_FEATURES, [16, DIM], [16, 1], dense_device=rank_device())
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.05})
    ranks = group_size or dist.get_world_size()
    shardings = {
        "user": sharding_plan.column_wise(ranks=list(range(ranks))),
        "item": sharding_plan.row_wise(),
        "city": sharding_plan.table_wise(rank=0),
    }
    module_plan = sharding_plan.construct_module_sharding_plan(
        bags, shardings, local_size=ranks, world_size=ranks, device_type=rank_device().type
    )
    plan = ShardingPlan({"sparse_arch.embedding_bag_collection": module_plan})
    if group_size:
        sharded = shard_2d(model, plan=plan, sharding_group_size=group_size)
    else:
        sharded = DistributedModelParallel(model, device=rank_device(), plan=plan)
    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    dense_optimizer = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adagrad(parameters, lr=0.05))
    return sharded, CombinedOptimizer([sharded.fused_optimizer, dense_optimizer])


def batch(seed: int) -> tuple[torch.Tensor, Any, torch.Tensor]:
    random = torch.Generator().manual_seed(seed)
    ids = torch.cat([torch.randint(rows, (BATCH,), generator=random) for rows in ROWS.values()])
    sparse = KeyedJaggedTensor(list(ROWS), ids, lengths=torch.ones(len(ids), dtype=torch.int32))
    dense = torch.randn(BATCH, DENSE_FEATURES, generator=random).to(rank_device())
    return dense, sparse.to(rank_device()), (dense[:, :1] > 0).float()


def train(model: Any, optimizer: Any, steps: range) -> float:
    for step in steps:
        dense, sparse, label = batch(100 * step + dist.get_rank())
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(dense, sparse), label)
        loss.backward()
        optimizer.step()
        if hasattr(model, "sync"):
            model.sync()
    return loss.item()


@torch.no_grad()
def predict(model: Any) -> list[float]:
    return list(model(*batch(seed=0)[:2]).flatten().tolist())


def first_job(path: str) -> tuple[list[float], float]:
    model, optimizer = build(group_size=None)
    loss = train(model, optimizer, range(1, 6))
    dcp.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, checkpoint_id=path)
    return predict(model), loss


def second_job(path: str) -> tuple[list[float], float] | str:
    model, optimizer = build(group_size=2)
    state = {"model": model.state_dict(), "optim": optimizer.state_dict()}
    try:
        dcp.load(state, checkpoint_id=path)
    except dcp.api.CheckpointException as failure:
        return str(failure.failures[0][0])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optim"])
    return predict(model), train(model, optimizer, range(6, 11))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print("1. Train on 4 ranks in 1D with row-wise Adagrad, and save with dcp.save.", flush=True)
        before, loss = run_ranks(4, first_job, f"{folder}/1d")[0]
        print(f"   loss after 5 steps: {loss:.4f}\n\n2. Load that with dcp.load in a 2 x 2 job.", flush=True)
        failure = run_ranks(4, second_job, f"{folder}/1d")[0]
        assert isinstance(failure, str), "stock DCP was expected to fail"
        command = "reshard 1d 2d --world-size 4 --sharding-group-size 2 --sharding user=column_wise:2"
        print(f"   fails: {failure}\n\n3. ckpt {command}", flush=True)
        subprocess.run([sys.executable, "-m", "ckpt", *command.split()], cwd=folder, check=True)
        print("\n4. Load the result with dcp.load in the same 2 x 2 job.", flush=True)
        after, loss = run_ranks(4, second_job, f"{folder}/2d")[0]
        assert after == before, "the predictions changed"
        print(f"   all {len(after)} predictions are the same, bit for bit; loss after 5 more steps: {loss:.4f}")


if __name__ == "__main__":
    main()
