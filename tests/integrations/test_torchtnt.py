"""`TorchRecSaver` in torchtnt's real loops."""

import os

import pytest
import torch
import torch.distributed as dist
from torchtnt.framework import Callback, PredictUnit, TrainUnit, train
from torchtnt.framework.callbacks.checkpointer_types import RestoreOptions
from torchtnt.framework.callbacks.dcp_saver import DistributedCheckpointSaver
from torchtnt.utils.checkpoint import BestCheckpointConfig

import ckpt
from ckpt.integrations.torchtnt import TorchRecSaver
from samples import with_torchtnt
from samples.local_ranks import run_ranks
from samples.train import ROWS, Model, make_batch
from tests.integrations.jobs import assert_equal, complete_steps, held_saves, row_wise, values_of, weights_of

pytestmark = pytest.mark.slow

SCORES = [3.0, 1.0, 2.0, 0.5]


class Recommender(with_torchtnt.Recommender):
    def __init__(self):
        super().__init__()
        self.weights_by_epoch = []

    def on_train_epoch_end(self, state):
        self.score = SCORES[len(self.weights_by_epoch)]
        self.weights_by_epoch.append(weights_of(self))


class Predictor(PredictUnit):
    def __init__(self):
        super().__init__()
        self.model = Model(ROWS).to_empty(device="cpu")

    def predict_step(self, state, data):
        return self.model(data)


class Batches:
    """Two batches to an epoch. Its state differs between the ranks."""

    def __init__(self):
        self.given = 0

    def __iter__(self):
        while self.given < 2:
            self.given += 1
            yield make_batch(self.given)
        self.given = 0

    def state_dict(self):
        return {"given": self.given, "rank": dist.get_rank()}

    def load_state_dict(self, state):
        assert state["rank"] == dist.get_rank()
        self.given = state["given"]


def first_job(root):
    unit = Recommender()
    options = {"save_every_n_epochs": 1, "keep_last_n_checkpoints": 1, "async_checkpoint": True}
    last = TorchRecSaver(root / "last", **options)
    best = TorchRecSaver(root / "best", best_checkpoint_config=BestCheckpointConfig("score"), **options)
    steps = TorchRecSaver(root / "steps", save_every_n_train_steps=5)
    train(unit, Batches(), max_epochs=3, callbacks=[last, best, steps])

    resumed = Recommender()
    batches = Batches()
    TorchRecSaver.restore(root / "steps/epoch_2_train_step_5", resumed, train_dataloader=batches)
    train(resumed, batches, max_epochs=3)
    assert resumed.train_progress.num_steps_completed == 6
    assert_equal(values_of(resumed), values_of(unit))
    return values_of(unit), unit.weights_by_epoch


def second_job(root, saved, weights_by_epoch):
    with row_wise():
        unit = Recommender()
    weights_only = RestoreOptions(restore_optimizers=False, restore_train_progress=False)
    assert TorchRecSaver.restore_from_best(root / "best", unit, "score", "min", restore_options=weights_only)
    assert_equal(weights_of(unit), weights_by_epoch[1])
    assert unit.train_progress.num_steps_completed == 0
    assert not any(value.any() for key, value in values_of(unit).items() if "momentum" in key)

    assert TorchRecSaver.restore_from_latest(root / "last", unit)
    assert unit.train_progress.num_steps_completed == 6
    assert_equal(values_of(unit), saved)


@pytest.mark.long
def test_the_best_the_last_and_weights_only_on_other_world_sizes(tmp_path):
    saved, weights_by_epoch = run_ranks(2, first_job, tmp_path)[0]
    assert os.listdir(tmp_path / "last") == ["epoch_3_train_step_6"]
    assert os.listdir(tmp_path / "best") == ["epoch_2_train_step_4_score=1.0"]
    run_ranks(3, second_job, tmp_path, saved, weights_by_epoch)

    predictor = Predictor()
    assert TorchRecSaver.restore_from_latest(tmp_path / "last", predictor)
    assert_equal(dict(predictor.model.state_dict()), weights_by_epoch[2])


class Counter(TrainUnit):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(1, 1)

    def train_step(self, state, data):
        self.model.bias.data.fill_(self.train_progress.num_steps_completed + 1)


def restored_bias(root):
    unit = Counter()
    assert TorchRecSaver.restore_from_latest(root, unit)
    return unit.model.bias.item()


class Releaser(Callback):
    """Looks at the run a step after each save has begun, and only then lets that save go on."""

    def __init__(self, root, gate):
        self.root = root
        self.gate = gate
        self.seen = []

    def on_train_step_end(self, state, unit):
        if unit.train_progress.num_epochs_completed:
            self.seen.append(complete_steps(self.root))
            self.gate.release()


def test_an_old_checkpoint_stays_until_the_background_save_is_complete(tmp_path):
    saver = TorchRecSaver(tmp_path, save_every_n_epochs=1, keep_last_n_checkpoints=1, async_checkpoint=True)
    with held_saves(failing=3) as gate:
        releaser = Releaser(tmp_path, gate)
        with pytest.raises(ckpt.CheckpointError, match="disk is full"):
            train(Counter(), [0], max_epochs=4, callbacks=[releaser, saver])
    assert releaser.seen == [[], ["epoch_1_train_step_1"], ["epoch_2_train_step_2"]]
    assert restored_bias(tmp_path) == 2


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.long)])
def test_a_name_that_is_saved_again_stays(store, tmp_path, request):
    root = tmp_path if store == "disk" else f"{request.getfixturevalue('s3')}/run"
    for epochs in (1, 2):
        saver = TorchRecSaver(root, save_every_n_epochs=1, keep_last_n_checkpoints=1)
        train(Counter(), [0], max_epochs=epochs, callbacks=[saver])
        assert complete_steps(root) == [f"epoch_{epochs}_train_step_{epochs}"]
    saver = TorchRecSaver(root, save_every_n_epochs=2, keep_last_n_checkpoints=1)
    train(Counter(), [0], max_epochs=2, callbacks=[saver])
    assert restored_bias(root) == 2


def test_a_step_that_a_reader_holds_stays(tmp_path):
    train(Counter(), [0], max_epochs=1, callbacks=[TorchRecSaver(tmp_path)])
    reader = ckpt.follow(tmp_path)
    held = next(reader)
    train(Counter(), [0], max_epochs=2, callbacks=[TorchRecSaver(tmp_path, keep_last_n_checkpoints=1)])
    assert complete_steps(tmp_path) == [held.name, "epoch_2_train_step_2"]
    reader.close()


def test_a_checkpoint_of_torchtnts_own_saver_loads(tmp_path):
    train(Counter(), [0], max_epochs=3, callbacks=[DistributedCheckpointSaver(str(tmp_path))])
    assert restored_bias(tmp_path) == 3
