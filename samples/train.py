"""A training job that can be stopped at any moment, and resumed on another number of ranks.

torchrun --standalone --nproc-per-node 2 -m samples.train runs/demo --steps 20
torchrun --standalone --nproc-per-node 3 -m samples.train runs/demo --steps 40
"""

import argparse
import itertools
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import ckpt
from ckpt.modules import PooledEmbeddingArch, get_default_sharders
from samples.sharding_2d import rank_device

ROWS = {"user": 20_000, "item": 10_000}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(rows, 64, name) for name, rows in ROWS.items()]
        self.sparse = PooledEmbeddingArch(tables, groups={"all": list(ROWS)}, device=torch.device("meta"))
        self.head = nn.Linear(2 * 64 + 4, 1)

    def forward(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        pooled = self.sparse(batch.sparse_features)["all"].flatten(1)
        logits = self.head(torch.cat([pooled, batch.dense_features], dim=1)).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, loss.detach()


def make_batch(step: int) -> Any:
    random = torch.Generator().manual_seed(1000 * step + dist.get_rank())
    ids = torch.cat([torch.randint(rows, (32,), generator=random) for rows in ROWS.values()])
    dense = torch.randn(32, 4, generator=random)
    return Batch(dense, KeyedJaggedTensor(list(ROWS), ids, lengths=torch.ones_like(ids)), (dense[:, 0] > 0).float())


def build() -> tuple[Any, Any]:
    model = Model()
    _apply_optimizer_in_backward(RowWiseAdagrad, model.sparse.parameters(), {"lr": 0.05})
    sharded = DistributedModelParallel(model, device=rank_device(), sharders=get_default_sharders())
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(sharded.named_parameters())), lambda p: torch.optim.Adam(p, 0.02)
    )
    return sharded, CombinedOptimizer([sharded.fused_optimizer, dense])


def train(root: str, steps: int) -> None:
    model, optimizer = build()
    state = {"model": model, "optim": optimizer, "rng": ckpt.PerRank(torch.get_rng_state())}
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    with ckpt.CheckpointManager(root, max_to_keep=2) as manager:
        done = manager.load(state) or 0
        torch.set_rng_state(state["rng"].value)
        say(f"starting after step {done} on {dist.get_world_size()} ranks", flush=True)
        pipeline = TrainPipelineSparseDist(model, optimizer, rank_device())
        batches = map(make_batch, itertools.count(done + 1))
        for step in range(done + 1, steps + 1):
            pipeline.progress(batches)
            if step % 10 == 0:
                state["rng"].value = torch.get_rng_state()
                manager.async_save(step, state)
                with ckpt.detached(pipeline), torch.no_grad():
                    say(f"step {step}: held-out loss {model(make_batch(0).to(rank_device()))[0]:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(args.root, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
