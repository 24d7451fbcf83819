"""The job that `live.gpu` runs: 16 fused tables on one rank, with 8 GiB on a GPU or 2 GiB on the CPU."""

import json
import os
import shutil
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

import ckpt
from benchmarks.bare import BareLoop
from benchmarks.harness import GiB, warm_memory
from benchmarks.stock import dcp
from samples.local_ranks import run_ranks
from samples.sharding_2d import rank_device

TABLES = [f"t{number}" for number in range(16)]
BATCH = 8192


def build(nbytes: int) -> Any:
    rows = nbytes // len(TABLES) // 512
    bags = EmbeddingBagCollection([EmbeddingBagConfig(rows, 128, name) for name in TABLES], device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.1})
    shardings = {name: sharding_plan.table_wise(0) for name in TABLES}
    plan = sharding_plan.construct_module_sharding_plan(bags, shardings, device_type=rank_device().type)
    module = torch.nn.ModuleDict({"ebc": bags})
    return DistributedModelParallel(module, device=rank_device(), plan=ShardingPlan({"ebc": plan}))


def training_step(model: Any) -> Callable[[], None]:
    """Returns a step. On the CPU it is 2,000 tiny torch calls, since a GPU job's Python thread does little else."""
    device = rank_device()
    number = torch.zeros(1)
    ids = torch.randint(100_000, (len(TABLES) * BATCH,))
    features = KeyedJaggedTensor(TABLES, ids, lengths=torch.ones_like(ids)).to(device)
    layers = [torch.nn.Linear(128 * len(TABLES), 256), *(torch.nn.Linear(256, 256) for _ in range(8))]
    dense = torch.nn.Sequential(*layers).to(device)

    def on_cpu() -> None:
        for _ in range(2000):
            number.add_(1)

    def on_gpu() -> None:
        dense(model.module["ebc"](features).values()).square().mean().backward()
        torch.cuda.synchronize()

    return on_gpu if device.type == "cuda" else on_cpu


def system_calls() -> int:
    """Returns how many reads and writes this process has made."""
    fields = Path("/proc/self/io").read_text().split()
    return int(fields[5]) + int(fields[7])


class Job:
    """Takes turns between ours, stock DCP and the bare loop, and collects their figures."""

    def __init__(self, folder: Path) -> None:
        self.figures: dict[str, list[float]] = defaultdict(list)
        self._path = folder / "out"
        self._nbytes = 8 * GiB if rank_device().type == "cuda" else 2 * GiB
        model = build(self._nbytes)
        self._state = {"model": model, "optim": model.fused_optimizer}
        self._cpu_group = dist.new_group(backend="gloo")  # `dcp.async_save` refuses NCCL
        self._step = training_step(model)
        shards = [value.local_shards()[0].tensor for value in model.state_dict().values()]
        self._plain = dict(zip(TABLES, shards))  # `dcp.async_save` fails on a ShardedTensor
        self._bare = BareLoop(shards, min(16, len(os.sched_getaffinity(0))))
        self._one_thread = BareLoop([shard.cpu() for shard in shards], 1)

    def round(self) -> None:
        path = self._path
        state = self._state
        plain = self._plain
        group = self._cpu_group
        self._timed("bare loop, save", lambda: self._bare.save(path))
        self._timed("bare loop, load", lambda: self._bare.load(path))
        self._timed("ckpt.save", lambda: ckpt.save(path, state))
        self._timed("ckpt.load", lambda: ckpt.load(path, state))
        self._timed("dcp.save", lambda: dcp.save(state, checkpoint_id=path))
        self._timed("dcp.load", lambda: dcp.load(state, checkpoint_id=path))
        self._timed("bare loop, save on one thread", lambda: self._one_thread.save(path))
        self._beside_training("ckpt.async_save", lambda: ckpt.async_save(path, state))
        self._beside_training("dcp.async_save", lambda: dcp.async_save(plain, checkpoint_id=path, process_group=group))

    def _timed(self, name: str, call: Callable[[], Any]) -> Any:
        if "save" in name:
            shutil.rmtree(self._path, ignore_errors=True)
            warm_memory(self._nbytes * 3 // 2)
        calls = system_calls()
        started = time.perf_counter()
        result = call()
        self.figures[name].append(time.perf_counter() - started)
        self.figures[f"{name}, calls for each GiB"].append((system_calls() - calls) * GiB / self._nbytes)
        return result

    def _beside_training(self, name: str, start: Callable[[], Any]) -> None:
        deadline = time.perf_counter() + 1
        self.figures["step"].append(self._mean_step(lambda: time.perf_counter() > deadline))
        future = self._timed(f"{name}, the pause", start)
        started = time.perf_counter()
        self.figures[f"step during {name}"].append(self._mean_step(future.done))
        future.result()
        self.figures[f"{name}, the write"].append(time.perf_counter() - started)

    def _mean_step(self, is_done: Callable[[], bool]) -> float:
        started = time.perf_counter()
        steps = 0
        while not steps or not is_done():
            self._step()
            steps += 1
        return (time.perf_counter() - started) / steps


def measure(folder: Path, repeats: int) -> dict[str, Any]:
    job = Job(folder)
    for _ in range(1 + repeats):
        job.round()
    # The first round warms up, and makes the staging memory.
    medians = {name: statistics.median(figures[1:]) for name, figures in job.figures.items()}
    return {"device": rank_device().type, **medians}


if __name__ == "__main__":
    (result,) = run_ranks(1, measure, Path(sys.argv[1]), int(sys.argv[2]), timeout=1800)
    print(json.dumps(result))
