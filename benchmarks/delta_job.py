"""The job that `live.deltas` runs: a table of 2 GiB with row-wise Adagrad on 2 ranks, trained on Zipf 1.05 ids."""

import json
import statistics
import sys
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

import ckpt
from benchmarks.harness import warm_memory
from benchmarks.live_job import ROWS, build, timed
from benchmarks.stock import on_ranks
from ckpt.storage.location import locate

CHANGED_ROWS = ROWS * 4 // 100
ROW_BYTES = 128 * 4 + 4
CHAIN = 10


class Trainer:
    """Trains on ids of which a few are very common. The common ones are spread over the table, as hashing does."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._random = np.random.default_rng(0)  # both ranks draw the same ids, and take half each
        self._rows_by_rank = self._random.permutation(ROWS)
        self._cumulative = np.cumsum(np.arange(1, ROWS + 1) ** -1.05)

    def train(self) -> int:
        """Trains until 4% of the rows have been touched, and returns how many have."""
        is_touched = np.zeros(ROWS, bool)
        while is_touched.sum() < CHANGED_ROWS:
            draws = self._random.random(1 << 13) * self._cumulative[-1]
            rows = self._rows_by_rank[np.searchsorted(self._cumulative, draws)]
            is_touched[rows] = True
            ids = torch.from_numpy(rows[dist.get_rank() :: 2].copy())
            pooled = self._model.module["ebc"](KeyedJaggedTensor(["t"], ids, lengths=torch.ones_like(ids)))
            (pooled.values() - 1).square().sum().backward()
        return int(is_touched.sum())


def job(root: str, chain: int) -> None:
    model = build()
    state = {"model": model, "optim": model.fused_optimizer}
    trainer = Trainer(model)
    figures: dict[str, list[list[float]]] = defaultdict(list)
    manager = ckpt.CheckpointManager(f"{root}/run", full_every=CHAIN + 2)
    manager.save(0, state)
    ratios = []
    for step in range(1, chain + 1):
        changed_rows = trainer.train()
        if step <= 3:
            if dist.get_rank() == 0:
                locate(f"{root}/whole").remove_tree()
                warm_memory(3 << 30)
            figures["whole save"].append(timed(lambda: ckpt.save(f"{root}/whole", state)))
        if dist.get_rank() == 0:
            warm_memory(1 << 30)
        figures["delta save"].append(timed(lambda: manager.save(step, state)))  # noqa: B023
        ratios.append(ckpt.ls(f"{root}/run").steps[-1].bytes / (changed_rows * ROW_BYTES))
    if chain == CHAIN:
        for _ in range(3):
            figures["whole load"].append(timed(lambda: ckpt.load(f"{root}/run/step-0", state)))
            figures["load of 10 deltas"].append(timed(lambda: ckpt.load(f"{root}/run/step-{CHAIN}", state)))
        trainer.train()
        figures["async_save of a delta, the pause"].append(timed(lambda: manager.async_save(CHAIN + 1, state)))
        manager.wait()
    if dist.get_rank() == 0:
        calls = {}
        for name, runs in figures.items():
            calls[name] = [statistics.median(seconds for seconds, _ in runs), max(mib for _, mib in runs)]
        steps = ckpt.ls(f"{root}/run").steps
        print(json.dumps({"calls": calls, "bytes": max(ratios), "saving": steps[0].bytes / steps[1].bytes}))


if __name__ == "__main__":
    on_ranks(2, lambda: job(sys.argv[1], int(sys.argv[2])))
