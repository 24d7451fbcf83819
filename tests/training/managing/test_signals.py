"""The last save happens: no signal is dropped, loaders survive one, and a failure shows in the exit status."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def _status_of(job, *args):
    process = multiprocessing.get_context("fork").Process(target=job, args=args)
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture
def heard():
    numbers = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGUSR1, before)


def test_an_earlier_handler_gets_each_signal_after_its_save(tmp_path, heard):
    with ckpt.CheckpointManager(tmp_path, save_on=[signal.SIGUSR1]) as manager:
        signal.raise_signal(signal.SIGUSR1)
        assert (manager.should_save(1), len(heard)) == (True, 0)
        signal.raise_signal(signal.SIGUSR1)
        assert (manager.should_save(2), len(heard)) == (True, 1)
        signal.raise_signal(signal.SIGUSR1)
    assert len(heard) == 3


def _signalled_late(root):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with ckpt.CheckpointManager(root, save_on=[signal.SIGTERM]) as manager:
        manager.should_save(1)
        signal.raise_signal(signal.SIGTERM)
        manager.async_save(1, {"a": 1})


def test_a_signal_after_the_last_question_ends_the_job_once_it_has_saved(tmp_path):
    assert _status_of(_signalled_late, tmp_path) == -signal.SIGTERM
    assert ckpt.CheckpointManager(tmp_path).steps() == [1]


def _preempted(root, kind, method, starts_early):
    os.setsid()  # as torchrun starts a rank
    loader = kind(range(100), num_workers=1, multiprocessing_context=method)
    batches = iter(loader) if starts_early else loader
    with ckpt.CheckpointManager(root, save_on=[signal.SIGTERM]) as manager:
        for step, _ in enumerate(batches, 1):
            if step == 2:
                os.killpg(os.getpid(), signal.SIGTERM)
                time.sleep(0.2)
            if manager.should_save(step):
                manager.save(step, {"a": 1})
    assert step == 100


@pytest.mark.parametrize(
    ("kind", "method", "starts_early"),
    [
        (torch.utils.data.DataLoader, "fork", False),
        pytest.param(torch.utils.data.DataLoader, "fork", True, marks=pytest.mark.long),
        pytest.param(torch.utils.data.DataLoader, "spawn", False, marks=pytest.mark.long),
        pytest.param(StatefulDataLoader, "fork", False, marks=pytest.mark.long),
    ],
)
def test_a_loaders_workers_survive_a_signal_to_the_group(tmp_path, kind, method, starts_early):
    assert _status_of(_preempted, tmp_path, kind, method, starts_early) == 0
    assert ckpt.CheckpointManager(tmp_path).steps() == [2]


def _upload_fails(folder, asks):
    manager = ckpt.CheckpointManager(folder / "run", mirror=folder / "file" / "mirror")
    (folder / "file").touch()
    manager.save(1, {"a": 1})
    if asks:
        with pytest.raises(ckpt.CheckpointError, match="file"):
            manager.wait()


@pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")
@pytest.mark.parametrize(("asks", "status"), [(False, 1), (True, 0)])
def test_a_failed_upload_that_nobody_asked_about_shows_in_the_status(tmp_path, asks, status):
    assert _status_of(_upload_fails, tmp_path, asks) == status


@pytest.mark.long
def test_other_exit_handlers_run_before_the_status_is_set():
    script = """
import atexit
atexit.register(print, "cleaned up")
from ckpt.core.unheard import start_watched
start_watched("the work", int, "x")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "cleaned up\n")
    assert "the work has failed" in done.stderr


def test_a_step_that_should_save_takes_can_be_saved(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path, save_every=2)
    for step in (np.int64(2), torch.tensor(4)):
        assert manager.should_save(step)
        manager.save(step, {"a": 1})
    assert manager.steps() == [2, 4]
    with pytest.raises(ckpt.CheckpointError, match="whole number"):
        manager.should_save(6.0)
