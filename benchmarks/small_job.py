"""Loads 3,000 small parameters with Adam, and prints the CPU seconds: `python -m benchmarks.small_job FOLDER TIMES`."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import ckpt


def trained() -> dict[str, Any]:
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(1500)))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {"model": model, "optim": optimizer}


def main(folder: Path, times: int) -> None:
    state = trained()
    ckpt.save(folder, state, overwrite=True)
    loads: dict[str, Callable[[], object]] = {
        "ckpt.load": lambda: ckpt.load(folder, state),
        "dcp.load": lambda: dcp.load(state, checkpoint_id=folder),
    }
    seconds: dict[str, list[float]] = {name: [] for name in loads}
    for _ in range(times):
        for name, load in loads.items():
            started = time.process_time()
            load()
            seconds[name].append(time.process_time() - started)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
