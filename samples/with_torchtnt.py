"""A torchtnt job with a sharded TorchRec model, which resumes on another number of ranks.

torchrun --standalone --nproc-per-node 2 -m samples.with_torchtnt runs/tnt --epochs 2
torchrun --standalone --nproc-per-node 3 -m samples.with_torchtnt runs/tnt --epochs 4
"""

import argparse
from typing import Any

import torch.distributed as dist
from torchtnt.framework import State, TrainUnit, train
from torchtnt.utils import init_from_env

from ckpt.integrations.torchtnt import TorchRecSaver
from samples.sharding_2d import rank_device
from samples.train import build, make_batch

STEPS_PER_EPOCH = 5


class Recommender(TrainUnit[Any]):
    """Its `app_state()` has the modules, optimizers and progress among its attributes."""

    def __init__(self) -> None:
        super().__init__()
        self.model, self.optimizer = build()

    def train_step(self, state: State, data: Any) -> None:
        loss, _ = self.model(data.to(rank_device()))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def fit(root: str, epochs: int) -> Recommender:
    unit = Recommender()
    TorchRecSaver.restore_from_latest(root, unit)
    if dist.get_rank() == 0:
        print(f"starting after step {unit.train_progress.num_steps_completed} on {dist.get_world_size()} ranks")
    batches = [make_batch(number) for number in range(STEPS_PER_EPOCH)]
    saver = TorchRecSaver(root, save_every_n_epochs=1, keep_last_n_checkpoints=2, async_checkpoint=True)
    train(unit, batches, max_epochs=epochs, callbacks=[saver])
    return unit


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    init_from_env()
    fit(args.root, args.epochs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
