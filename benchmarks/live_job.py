"""The job that `live.training` runs: one row-wise table with row-wise Adagrad under DistributedModelParallel."""

import json
import re
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

from benchmarks.stock import dcp, on_ranks
from ckpt import async_save, load, save

ROWS = 1 << 22


def _mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def timed(call: Callable[[], object]) -> list[float]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _mib("VmRSS")
    dist.barrier()
    started = time.perf_counter()
    call()
    figures = torch.tensor([time.perf_counter() - started, _mib("VmHWM") - before])
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.tolist()


def build(rows: int = ROWS) -> Any:
    bags = EmbeddingBagCollection([EmbeddingBagConfig(rows, 128, "t")], device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.1})
    plan = sharding_plan.construct_module_sharding_plan(bags, {"t": sharding_plan.row_wise()}, device_type="cpu")
    return DistributedModelParallel(torch.nn.ModuleDict({"ebc": bags}), plan=ShardingPlan({"ebc": plan}))


def job(folder: Path, repeats: int) -> None:
    model = build()
    state = {"model": model, "optim": model.fused_optimizer}
    path = folder / "out"
    futures = []
    shard = model.state_dict()["ebc.embedding_bags.t.weight"].local_shards()[0].tensor
    spare = shard.clone()
    calls: dict[str, Callable[[], Any]] = {
        "dcp.save": lambda: dcp.save(state, checkpoint_id=path),
        "dcp.load": lambda: dcp.load(state, checkpoint_id=path),
        "ckpt.save": lambda: save(path, state),
        "ckpt.load": lambda: load(path, state),
        "memory copy": lambda: spare.copy_(shard),
        "ckpt.async_save, the pause": lambda: futures.append(async_save(path, state)),
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in calls}
    for _ in range(1 + repeats):
        for name, call in calls.items():
            if "save" in name and dist.get_rank() == 0:
                shutil.rmtree(path, ignore_errors=True)
            runs[name].append(timed(call))
        futures.pop().result()
    if dist.get_rank() == 0:  # the first round warms up, and makes the staging memory
        print(
            json.dumps({n: [statistics.median(t for t, _ in r[1:]), max(m for _, m in r[1:])] for n, r in runs.items()})
        )


if __name__ == "__main__":
    on_ranks(2, lambda: job(Path(sys.argv[1]), int(sys.argv[2])))
