"""A trainer that saves deltas, an evaluator that scores them, and a server that answers while it follows.

python -m samples.follow runs/follow

The three processes meet in the run's folder. The queue and the barrier are only there for the printed times.
"""

import multiprocessing
import sys
import threading
import time
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import ckpt

ROWS = 100_000
STEPS = 6
STEP_SECONDS = 1.0  # stands for the training between two saves
PATIENCE = timedelta(minutes=5)
WATCHED_USER = 7  # is in every batch, so each step changes the vector


def make_model(device: str) -> nn.Module:
    return EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 64, "user")], device=torch.device(device))  # type: ignore[no-any-return]


def request(ids: torch.Tensor) -> KeyedJaggedTensor:
    return KeyedJaggedTensor(["user"], ids, lengths=torch.ones_like(ids))


def loss_of(model: nn.Module, seed: int) -> torch.Tensor:
    ids = torch.randint(ROWS, (2000,), generator=torch.Generator().manual_seed(seed))
    ids[0] = WATCHED_USER
    vectors: torch.Tensor = model(request(ids)).values()
    return (vectors - 1).square().mean()


def train(root: Path, ready: Barrier, saves: "SimpleQueue[tuple[float, list[float]]]") -> None:
    model = make_model("cpu")
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    with ckpt.CheckpointManager(root, full_every=10, max_to_keep=3, keep_best="min:loss") as manager:
        for step in range(1, STEPS + 1):
            time.sleep(STEP_SECONDS)
            optimizer.zero_grad()
            loss_of(model, seed=step).backward()
            optimizer.step()
            manager.save(step, {"model": model, "optim": optimizer})
            saves.put((time.time(), model(request(torch.tensor([WATCHED_USER]))).values()[0].tolist()))
            if step == 1:
                ready.wait(PATIENCE.total_seconds())  # for the others to start


def evaluate(root: Path, ready: Barrier) -> None:
    model = make_model("cpu")
    for step in ckpt.follow(root, timeout=PATIENCE):
        ckpt.load(step.path, {"model": model})
        ckpt.record(step.path, {"loss": loss_of(model, seed=0)})
        if step.step == 1:
            ready.wait(PATIENCE.total_seconds())
        if step.step == STEPS:
            break


def serve(root: Path, ready: Barrier, saves: "SimpleQueue[tuple[float, list[float]]]") -> None:
    lock = threading.Lock()
    stop = threading.Event()
    answers: list[tuple[float, torch.Tensor]] = []

    def answer_requests(model: nn.Module) -> None:
        is_last = False
        while not is_last:
            is_last = stop.wait(0.005)
            with lock:
                vector = model(request(torch.tensor([WATCHED_USER]))).values()[0]
            answers.append((time.time(), vector))

    steps = ckpt.follow(root, timeout=PATIENCE)
    served = ckpt.serving.load_model(make_model("meta"), next(steps).path, device="cpu")
    requests = threading.Thread(target=answer_requests, args=[served], daemon=True)
    requests.start()
    ready.wait(PATIENCE.total_seconds())
    for step in steps:
        ckpt.serving.update_model(served, step.path, lock=lock)  # reads only the changed rows
        if step.step == STEPS:
            break
    stop.set()
    requests.join()
    print_delays(answers, saves)


def print_delays(answers: list[tuple[float, torch.Tensor]], saves: "SimpleQueue[tuple[float, list[float]]]") -> None:
    """Finds the first answer that had each step's vector, up to the error of int8."""
    saves.get()  # the server has started from step 1
    for step in range(2, STEPS + 1):
        saved_at, vector = saves.get()
        times = [at for at, answer in answers if torch.allclose(answer, torch.tensor(vector), atol=0.005)]
        when = f"served {max(0, times[0] - saved_at):.2f} s after its save" if times else "overtaken by the next"
        print(f"step {step}: the new vector was {when}")
    print(f"The server has answered {len(answers):,} requests meanwhile.")


def main(root: Path) -> None:
    if root.exists():
        sys.exit(f"{root} exists. Name a new folder.")
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(3)
    saves: SimpleQueue[tuple[float, list[float]]] = context.SimpleQueue()
    processes = [
        context.Process(target=train, args=[root, ready, saves], daemon=True),
        context.Process(target=evaluate, args=[root, ready], daemon=True),
        context.Process(target=serve, args=[root, ready, saves], daemon=True),
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            sys.exit(f"{process.name} has failed.")
    for step in ckpt.ls(root).steps:
        kind = "a delta" if step.parent else "whole"
        print(f"{step.name}: {step.bytes / 1e6:5.1f} MB, {kind}, loss {step.metrics['loss']:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
