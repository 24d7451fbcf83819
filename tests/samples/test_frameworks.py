"""The samples for Lightning and torchtnt, and the names that those frameworks give to their steps."""

import os
import shutil
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import ckpt
from samples.local_ranks import run_ranks
from samples.train import ROWS
from tests.integrations.jobs import as_torchrun, assert_equal, row_wise, values_of
from tests.stock import FIXTURES

pytestmark = pytest.mark.slow


def lightning_job(root, epochs):
    from samples import with_lightning

    as_torchrun()
    trainer = with_lightning.fit(str(root), epochs)
    return (trainer.current_epoch, trainer.global_step), values_of(trainer.lightning_module)


def torchtnt_job(root, epochs):
    from samples import with_torchtnt

    unit = with_torchtnt.fit(str(root), epochs)
    return (unit.train_progress.num_epochs_completed, unit.train_progress.num_steps_completed), values_of(unit)


def resume(job, root):
    """Returns the state as it is restored, with no epoch left to train, and then after one more."""
    with row_wise():
        return job(root, 2), job(root, 3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("job", "names"),
    [
        (lightning_job, ["epoch=1-step=10.ckpt", "epoch=2-step=15.ckpt"]),
        (torchtnt_job, ["epoch_2_train_step_10", "epoch_3_train_step_15"]),
    ],
    ids=["lightning", "torchtnt"],
)
def test_the_sample_resumes_on_another_world_size(job, names, tmp_path):
    progress, saved = run_ranks(2, job, tmp_path / "run", 2)[0]
    assert progress == (2, 10)
    assert sum("momentum1" in key or "exp_avg" in key for key in saved) == 6  # of two tables and two dense parameters
    assert all(value.any() for value in saved.values())
    for (progress, restored), (later_progress, later) in run_ranks(3, resume, job, tmp_path / "run"):
        assert (progress, later_progress) == ((2, 10), (3, 15))
        torch.testing.assert_close(restored, saved, rtol=0, atol=0)
        assert not any(torch.equal(later[key], saved[key]) for key in saved)
        assert later["head.weight/step"] == saved["head.weight/step"] + 5
    assert [(step.name, step.complete) for step in ckpt.ls(tmp_path / "run").steps] == [(name, True) for name in names]
    assert {table.sharding_type for table in ckpt.inspect(tmp_path / "run" / names[-1]).tables} == {"row_wise"}


def restore_small_tables(job, root):
    with mock.patch.dict(ROWS, user=12, item=9), row_wise():
        return job(root, 1)


@pytest.mark.long
@pytest.mark.parametrize(("job", "name"), [(lightning_job, "lightning"), (torchtnt_job, "torchtnt")])
def test_a_checkpoint_of_the_released_sample_resumes(job, name, tmp_path):
    """The samples of release 0.1.0 had classes of their own, and wrote these on two ranks."""
    root = shutil.copytree(FIXTURES / "samples-0.1.0" / name, tmp_path / "run")
    for progress, restored in run_ranks(3, restore_small_tables, job, root):
        assert progress == (1, 5)
        assert_equal(restored, load_file(root / "values.safetensors"))


def test_lightnings_own_files_are_steps(tmp_path):
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.demos.boring_classes import BoringModel

    for epochs in (3, 1):
        callback = ModelCheckpoint(tmp_path / "run", save_top_k=-1, save_last=True)
        options = {"accelerator": "cpu", "limit_train_batches": 2, "limit_val_batches": 0, "logger": False}
        with warnings.catch_warnings(record=True):
            Trainer(max_epochs=epochs, callbacks=[callback], **options).fit(BoringModel())
    assert len(ckpt.sync(tmp_path / "run", tmp_path / "copy").copied) == 4
    ckpt.prune(tmp_path / "run", keep=1)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=2-step=6.ckpt", "last-v1.ckpt", "last.ckpt"]
