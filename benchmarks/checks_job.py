"""The job that `live.checks` runs: what it costs to look for NaN in a save, and to ask whether to save."""

import json
import shutil
import signal
import statistics
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from benchmarks.live_job import build, timed
from benchmarks.stock import on_ranks
from ckpt import CheckpointManager, save

_CALLS = 100_000


def job(folder: Path, repeats: int) -> None:
    model = build()
    state = {"model": model, "optim": model.fused_optimizer}
    path = folder / "out"
    runs: dict[str, list[float]] = {"save": [], "save without the check": []}
    for _ in range(1 + 3 * repeats):  # the difference is small beside the noise
        for name, times in runs.items():
            if dist.get_rank() == 0:
                shutil.rmtree(path, ignore_errors=True)
            no_weights = mock.patch("ckpt.training.saving.plan.weight_keys", return_value=set())
            with nullcontext() if name == "save" else no_weights:
                times.append(timed(lambda: save(path, state))[0])
    figures = {name: statistics.median(times[1:]) for name, times in runs.items()}

    with CheckpointManager(folder / "run", save_every=timedelta(hours=1), save_on=[signal.SIGTERM]) as manager:
        started = time.perf_counter()
        for step in range(_CALLS):
            manager.should_save(step)
        figures["should_save"] = (time.perf_counter() - started) / _CALLS
    if dist.get_rank() == 0:
        print(json.dumps(figures))


if __name__ == "__main__":
    on_ranks(2, lambda: job(Path(sys.argv[1]), int(sys.argv[2])))
