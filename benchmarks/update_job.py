"""The job that `live.update` runs: a float table of 2 GiB is served as int8, and 1% of its rows change."""

import json
import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import ckpt
import ckpt.serving

ROWS = 1 << 22
BATCH = 256


def build(device: str) -> nn.Module:
    table = EmbeddingBagConfig(ROWS, 128, "t", feature_names=["t"])
    return nn.ModuleDict({"ebc": EmbeddingBagCollection([table], device=torch.device(device))})


def save_steps(folder: Path) -> None:
    model = build("cpu")
    ckpt.save(folder / "whole", {"model": model})
    next(model.parameters()).data[torch.randperm(ROWS)[: ROWS // 100]] += 1
    ckpt.save(folder / "delta", {"model": model}, parent=folder / "whole")


@contextmanager
def requests(model: nn.Module, lock: threading.Lock) -> Iterator[list[float]]:
    """Sends a request every millisecond. Yields the list of their times, with the wait for the lock."""
    times: list[float] = []
    done = threading.Event()

    def send() -> None:
        while not done.wait(0.001):
            ids = KeyedJaggedTensor(["t"], torch.randint(ROWS, (BATCH,)), lengths=torch.ones(BATCH, dtype=torch.int32))
            started = time.perf_counter()
            with lock:
                model.get_submodule("ebc")(ids)
            times.append(time.perf_counter() - started)

    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(send)
        try:
            yield times
        finally:
            done.set()
        sender.result()


def main(folder: Path, repeats: int) -> None:
    torch.set_num_threads(1)
    save_steps(folder)
    figures = defaultdict(list)
    lock = threading.Lock()
    for _ in range(repeats):
        started = time.perf_counter()
        served = ckpt.serving.load_model(build("meta"), folder / "whole", device="cpu")
        figures["load_model"].append(time.perf_counter() - started)
        for _ in range(2):  # the first requests are slow for reasons of their own
            with requests(served, lock) as times:
                time.sleep(0.5)
        figures["no update: the slowest request"].append(max(times))
        for kind in ("delta", "whole"):  # the way back changes the same rows
            with requests(served, lock) as times:
                report = ckpt.serving.update_model(served, folder / kind, lock=lock)
            figures[f"{kind}: the update"].append(report.seconds)
            figures[f"{kind}: the lock"].append(report.pause_seconds)
            figures[f"{kind}: the slowest request"].append(max(times))
    print(json.dumps({name: statistics.median(values) for name, values in figures.items()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
