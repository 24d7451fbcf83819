"""A Lightning job with a sharded TorchRec model, which resumes on another number of ranks.

torchrun --standalone --nproc-per-node 2 -m samples.with_lightning runs/lightning --epochs 2
torchrun --standalone --nproc-per-node 3 -m samples.with_lightning runs/lightning --epochs 4
"""

import argparse
import os
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import ckpt
from ckpt.integrations.lightning import TorchRecModule, TorchRecStrategy
from samples.train import ROWS, Model, build, make_batch

STEPS_PER_EPOCH = 5


class Recommender(TorchRecModule):
    def configure_model(self) -> None:
        """Lightning calls this once the process group exists, and again for each `fit` or `validate`."""
        if hasattr(self, "model"):
            return
        if dist.is_initialized():
            self.model, self.optimizer = build()
        else:  # `load_from_checkpoint` in a single process
            self.model = Model(ROWS).to_empty(device="cpu")

    def configure_optimizers(self) -> Any:
        return self.optimizer

    def train_dataloader(self) -> Any:
        batches: Any = [make_batch(number) for number in range(STEPS_PER_EPOCH)]
        return DataLoader(batches, batch_size=None)

    def training_step(self, batch: Any) -> Any:
        loss, _ = self.model(batch)
        return loss


def fit(root: str, epochs: int) -> Trainer:
    ranks_per_host = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = Trainer(
        strategy=TorchRecStrategy(async_save=True),
        devices=ranks_per_host,
        num_nodes=int(os.environ["WORLD_SIZE"]) // ranks_per_host,
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(root, monitor="step", mode="max", save_top_k=2)],
        use_distributed_sampler=False,  # each rank makes its own batches
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    steps = ckpt.ls(root, pattern="lightning").steps if os.path.isdir(root) else []
    complete = [step.path for step in steps if step.complete]
    trainer.fit(Recommender(), ckpt_path=complete[-1] if complete else None)
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    fit(args.root, args.epochs)


if __name__ == "__main__":
    main()
