"""The job that `live.chain` runs: 80 small deltas in one chain, through a manager that prunes and has a mirror."""

import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import ckpt

_COUNTED = {"open": "files opened", "os.listdir": "folders listed", "os.scandir": "folders listed"}


def job(folder: Path) -> None:
    counts: Counter[str] = Counter()

    def count(event: str, args: tuple[Any, ...]) -> None:
        if event in _COUNTED and str(args[0]).startswith(str(folder)):
            counts[_COUNTED[event]] += 1

    sys.addaudithook(count)
    weight = torch.zeros(512, 16)
    figures = {}
    with ckpt.CheckpointManager(folder / "run", full_every=100, max_to_keep=2, mirror=folder / "mirror") as manager:
        for step in range(81):
            weight[step] += 1
            counts.clear()
            started = time.process_time()
            manager.save(step, {"weight": weight})
            manager.wait()
            figures[step] = {**counts, "CPU seconds": time.process_time() - started}
    print(json.dumps({"8th": figures[8], "80th": figures[80]}))


if __name__ == "__main__":
    job(Path(sys.argv[1]))
