"""A Lightning job with a sharded TorchRec model, which resumes on another number of ranks.

torchrun --standalone --nproc-per-node 2 -m samples.with_lightning runs/lightning --epochs 2
torchrun --standalone --nproc-per-node 3 -m samples.with_lightning runs/lightning --epochs 4
"""

import argparse
import os
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

import ckpt
from samples.train import build, make_batch

STEPS_PER_EPOCH = 5


class TorchRecStrategy(DDPStrategy):
    """Starts the ranks as DDP does, and has them all save and load together.

    A `CheckpointIO` plugin would not do, since Lightning calls it on rank 0 alone to save.
    """

    def configure_ddp(self) -> None:
        """`DistributedModelParallel` has wrapped the dense layers already."""

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True  # only then are there optimizers to load into

    def _sharded_state(self) -> dict[str, Any]:
        optimizers = {f"optimizer_{index}": optimizer for index, optimizer in enumerate(self.optimizers)}
        return {"state_dict": self.lightning_module, **optimizers}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        # The objects take the place of their state dicts, which lack the learning rates of TorchRec's optimizers.
        rest = {name: value for name, value in checkpoint.items() if name not in ("state_dict", "optimizer_states")}
        state = {**self._sharded_state(), "trainer": rest}
        ckpt.save(self.broadcast(filepath), state, overwrite=True, storage_options=storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Loads the model and the optimizers in place. Lightning restores its loops and callbacks from the rest."""
        state: dict[str, Any] = {**self._sharded_state(), "trainer": None}
        ckpt.load(checkpoint_path, state)
        return dict(state["trainer"])

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """`load_checkpoint` has done so."""

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False  # likewise


class Recommender(LightningModule):
    def configure_model(self) -> None:
        """Lightning calls this once the process group exists, and again for each `fit` or `validate`."""
        if not hasattr(self, "model"):
            self.model, self.optimizer = build()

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
        strategy=TorchRecStrategy(),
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
