"""A training job that saves when it is preempted, keeps its best step, and resumes on another number of ranks.

torchrun --standalone --nproc-per-node 2 -m samples.train runs/demo --steps 20
torchrun --standalone --nproc-per-node 3 -m samples.train runs/demo --steps 40
torchrun --standalone --nproc-per-node 2 -m samples.train runs/shops --shops 500 --warm-start runs/demo/step-40
"""

import argparse
import operator
import os
import signal
from collections.abc import Iterator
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
BATCH_SIZE = 96  # of all ranks together, so that the losses do not depend on their number


class Model(nn.Module):
    def __init__(self, rows: dict[str, int]) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(count, 64, name) for name, count in rows.items()]
        self.sparse = PooledEmbeddingArch(tables, groups={"all": list(rows)}, device=torch.device("meta"))
        self.head = nn.Linear(len(rows) * 64 + 4, 1)

    def forward(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        pooled = self.sparse(batch.sparse_features)["all"].flatten(1)
        logits = self.head(torch.cat([pooled, batch.dense_features], dim=1)).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, loss.detach()


def make_batch(step: int, rows: dict[str, int] = ROWS) -> Any:
    random = torch.Generator().manual_seed(step)
    own = slice(dist.get_rank(), None, dist.get_world_size())
    ids = torch.cat([torch.randint(count, (BATCH_SIZE,), generator=random)[own] for count in rows.values()])
    dense = torch.randn(BATCH_SIZE, 4, generator=random)[own]
    return Batch(dense, KeyedJaggedTensor(list(rows), ids, lengths=torch.ones_like(ids)), (dense[:, 0] > 0).float())


class Loader:
    """An endless loader that knows its position, as torchdata's StatefulDataLoader does."""

    def __init__(self, rows: dict[str, int]) -> None:
        self.rows = rows
        self.given = 0

    def __iter__(self) -> Iterator[Any]:
        while True:
            self.given += 1
            yield make_batch(self.given, self.rows)

    def state_dict(self) -> dict[str, int]:
        return {"given": self.given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.given = state["given"]


def build(rows: dict[str, int] = ROWS) -> tuple[Any, Any]:
    torch.manual_seed(0)
    model = Model(rows)
    _apply_optimizer_in_backward(RowWiseAdagrad, model.sparse.parameters(), {"lr": 0.05})
    sharded = DistributedModelParallel(model, device=rank_device(), sharders=get_default_sharders())
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(sharded.named_parameters())), lambda p: torch.optim.Adam(p, 0.02)
    )
    return sharded, CombinedOptimizer([sharded.fused_optimizer, dense])


def held_out_loss(model: Any, pipeline: Any, rows: dict[str, int]) -> float:
    with ckpt.detached(pipeline), torch.no_grad():
        loss, _ = model(make_batch(0, rows).to(rank_device()))
    dist.all_reduce(loss)
    return float(loss) / dist.get_world_size()


def warm_start(path: str, state: dict[str, Any], rows: dict[str, int]) -> None:
    """Takes the tables of another run. A new table makes the head wider, so that starts afresh."""
    saved = ckpt.open(path)
    new_tables = [name for name in rows if name not in saved]
    ckpt.load(path, state, exclude=["data", "rng", "model.head", *new_tables], resize=True)


def train(root: str, steps: int, rows: dict[str, int], earlier_run: str | None) -> None:
    model, optimizer = build(rows)
    pipeline = TrainPipelineSparseDist(model, optimizer, rank_device())
    # All ranks are at the same batch and have the same seed, so any saved rank's state suits a new one.
    data = ckpt.DataPosition(Loader(rows), pipeline, on_resize=operator.itemgetter(0))
    rng = ckpt.PerRank(torch.get_rng_state(), on_resize=operator.itemgetter(0))
    state = {"model": model, "optim": optimizer, "data": data, "rng": rng}
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    manager = ckpt.CheckpointManager(root, max_to_keep=2, keep_best="min:loss", save_every=10, save_on=[signal.SIGTERM])
    with manager:
        done = manager.load(state) or 0
        if not done and earlier_run:
            warm_start(earlier_run, state, rows)
        torch.set_rng_state(state["rng"].value)
        say(f"starting after step {done} on {dist.get_world_size()} ranks", flush=True)
        batches = iter(data)
        for step in range(done + 1, steps + 1):
            pipeline.progress(batches)
            if manager.should_save(step):
                loss = held_out_loss(model, pipeline, rows)
                state["rng"].value = torch.get_rng_state()
                manager.async_save(step, state, metrics={"loss": loss})
                say(f"step {step}: held-out loss {loss:.6f}", flush=True)
            if manager.preempted:
                say(f"preempted after step {step}", flush=True)
                break  # the end of the `with` block waits for the save


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--shops", type=int, help="the rows of a third table")
    parser.add_argument("--warm-start", metavar="STEP", help="a step of another run, to begin with")
    args = parser.parse_args()
    rows = {**ROWS, "shop": args.shops} if args.shops else ROWS
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(args.root, args.steps, rows, args.warm_start)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
