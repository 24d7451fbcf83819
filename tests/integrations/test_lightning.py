"""`TorchRecStrategy` and `TorchRecModule` under the real `Trainer`."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

import ckpt
from ckpt.integrations.checkpoints import FrameworkCheckpoints
from ckpt.integrations.lightning import TorchRecModule, TorchRecStrategy
from samples import with_lightning
from samples.local_ranks import run_ranks
from tests.integrations.jobs import (
    as_torchrun,
    assert_equal,
    complete_steps,
    held_saves,
    row_wise,
    values_of,
    weights_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.long]

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
SCORES = [3.0, 1.0, 2.0, 0.5]


class Recommender(with_lightning.Recommender):
    def __init__(self, title="untitled"):
        super().__init__()
        self.save_hyperparameters()
        self.weights_by_epoch = []

    def configure_optimizers(self):
        return [self.optimizer], [torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda epoch: 0.5**epoch)]

    def on_train_epoch_end(self):
        self.log("score", SCORES[self.current_epoch] + dist.get_rank() / 8)  # each rank has its own
        self.weights_by_epoch.append(weights_of(self))

    def test_dataloader(self):
        return self.train_dataloader()

    def test_step(self, batch):
        self.model(batch)


def trainer_for(epochs, *callbacks, async_save=False):
    as_torchrun()
    strategy = TorchRecStrategy(async_save=async_save)
    options = {"use_distributed_sampler": False, "limit_train_batches": 2, "limit_val_batches": 0, **QUIET}
    options.update(callbacks=list(callbacks), enable_checkpointing=bool(callbacks))
    return Trainer(strategy=strategy, devices=dist.get_world_size(), max_epochs=epochs, **options)


def best_and_last(root):
    best = ModelCheckpoint(root / "run", "{epoch}-{step}-{score:.2f}", monitor="score")
    return best, ModelCheckpoint(root / "run", "last")


def rates_of(module):
    return [float(group["lr"]) for group in module.optimizer.param_groups]


def first_job(root):
    module = Recommender("shop")
    weights_only = ModelCheckpoint(root / "weights", save_weights_only=True, save_last="link", every_n_train_steps=2)
    trainer = trainer_for(3, *best_and_last(root), weights_only, async_save=True)
    trainer.fit(module)
    at_the_end = values_of(module)
    trainer.test(module, verbose=False)
    assert_equal(values_of(module), at_the_end)
    trainer.test(module, ckpt_path="best", verbose=False)
    assert_equal(weights_of(module), module.weights_by_epoch[1])
    return at_the_end, module.weights_by_epoch, rates_of(module)


def second_job(root, saved, weights_by_epoch, rates):
    with row_wise():
        module = Recommender()
        trainer = trainer_for(3, *best_and_last(root))
        trainer.fit(module, ckpt_path="last")
        assert (trainer.current_epoch, trainer.global_step, rates_of(module)) == (3, 6, rates)
        assert_equal(values_of(module), saved)
        trainer_for(4, *best_and_last(root)).fit(Recommender(), ckpt_path="last")

        served = Recommender.load_from_checkpoint(root / "weights/last.ckpt")
        assert_equal(weights_of(served), weights_by_epoch[2])
        with pytest.raises(KeyError, match="save_weights_only"):
            trainer_for(4).fit(Recommender(), ckpt_path=root / "weights/last.ckpt")


def test_the_best_the_last_and_weights_only_on_other_world_sizes(tmp_path):
    saved, weights_by_epoch, rates = run_ranks(2, first_job, tmp_path)[0]
    assert rates[0] == pytest.approx(0.05 / 8)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=1-step=4-score=1.00.ckpt", "last.ckpt"]
    assert sorted(os.listdir(tmp_path / "weights")) == ["epoch=2-step=6.ckpt", "last.ckpt"]
    assert {key.partition(".")[0] for key in ckpt.open(tmp_path / "weights/last.ckpt")} == {"state_dict", "trainer"}

    unsharded = Recommender.load_from_checkpoint(tmp_path / "run/epoch=1-step=4-score=1.00.ckpt", map_location="cpu")
    assert unsharded.hparams.title == "shop"
    assert_equal(dict(unsharded.model.state_dict()), weights_by_epoch[1])
    assert Recommender.load_from_checkpoint(tmp_path / "run/last.ckpt", title="other").hparams.title == "other"

    run_ranks(3, second_job, tmp_path, saved, weights_by_epoch, rates)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=3-step=8-score=0.50.ckpt", "last.ckpt"]


class Releaser(Callback):
    """Looks at the run an epoch after each save has begun, and only then lets that save go on."""

    def __init__(self, root, gate):
        self.root = root
        self.gate = gate
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.current_epoch and index == 1:
            self.seen.append(complete_steps(self.root))
            dist.barrier()
            self.gate.release()


def racing_job(root):
    (root / "run").mkdir(exist_ok=True)
    module = Recommender()
    with held_saves(failing=3) as gate:
        releaser = Releaser(root / "run", gate)
        with pytest.raises(ckpt.CheckpointError, match="disk is full"):
            trainer_for(4, releaser, ModelCheckpoint(root / "run"), async_save=True).fit(module)
    assert releaser.seen == [[], ["epoch=0-step=2.ckpt"], ["epoch=1-step=4.ckpt"]]
    assert_equal(
        weights_of(Recommender.load_from_checkpoint(root / "run/epoch=1-step=4.ckpt")), module.weights_by_epoch[1]
    )

    # With one name for all, Lightning counts versions by the folders that exist.
    with held_saves() as gate:
        same_name = [ModelCheckpoint(root / "named", "model", monitor=monitor) for monitor in (None, "score")]
        wait = FrameworkCheckpoints.wait

        def release_and_wait(checkpoints):
            if checkpoints._background_save:
                gate.release()
            wait(checkpoints)

        with mock.patch.object(FrameworkCheckpoints, "wait", release_and_wait):
            trainer_for(1, *same_name, async_save=True).fit(Recommender())

    module = Recommender()
    module.outside = torch.nn.Linear(1, 1)
    with pytest.raises(ckpt.CheckpointError, match=r"own copy of .*outside\.weight"):
        trainer_for(1).fit(module)


def test_an_old_checkpoint_stays_until_the_background_save_is_complete(tmp_path):
    run_ranks(2, racing_job, tmp_path)
    assert complete_steps(tmp_path / "run") == ["epoch=1-step=4.ckpt"]
    assert sorted(os.listdir(tmp_path / "named")) == ["model-v1.ckpt", "model.ckpt"]


class Plain(TorchRecModule, BoringModel):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class WithoutBias(Plain):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["layer.bias"]
        checkpoint["comment"] = "no bias"

    def on_load_checkpoint(self, checkpoint):
        self.comment = checkpoint["comment"]


def plain_job(root, weights, moments):
    module = Plain()
    trainer = trainer_for(1)
    trainer.fit(module, ckpt_path=root / "stock.ckpt")
    assert trainer.global_step == 2
    assert_equal(module.state_dict(), weights)
    assert_equal(trainer.optimizers[0].state_dict()["state"], moments)

    module = WithoutBias()
    trainer = trainer_for(1, async_save=True)
    trainer.fit(module)
    trainer.save_checkpoint(root / "edited.ckpt")
    with pytest.raises(ckpt.CheckpointError, match=r"layer\.bias"):
        WithoutBias.load_from_checkpoint(root / "edited.ckpt")
    loaded = WithoutBias.load_from_checkpoint(root / "edited.ckpt", strict=False)
    assert loaded.comment == "no bias"
    assert_equal(loaded.layer.weight, module.layer.weight)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_own_file_loads_and_hooks_are_followed(tmp_path):
    module = Plain()
    trainer = Trainer(max_epochs=1, limit_train_batches=2, limit_val_batches=0, enable_checkpointing=False, **QUIET)
    trainer.fit(module)
    trainer.save_checkpoint(tmp_path / "stock.ckpt")
    assert_equal(Plain.load_from_checkpoint(tmp_path / "stock.ckpt").state_dict(), module.state_dict())
    run_ranks(2, plain_job, tmp_path, module.state_dict(), trainer.optimizers[0].state_dict()["state"])
