"""`should_save`: by steps, by time and on a signal, with the same answer on every rank."""

import multiprocessing
import os
import random
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import ckpt
from samples.local_ranks import run_ranks


def test_by_steps_and_not_again_for_a_stored_one(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path, save_every=4)
    assert [step for step in range(10) if manager.should_save(step)] == [4, 8]
    manager.save(8, {"a": 1})
    resumed = ckpt.CheckpointManager(tmp_path, save_every=4)
    assert [step for step in range(resumed.load({"a": 0}), 13) if resumed.should_save(step)] == [12]


def test_the_clock_starts_again_after_a_save(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    manager = ckpt.CheckpointManager(tmp_path, save_every=timedelta(minutes=3))
    due = []
    for step in range(1, 10):
        now[0] += 60
        if manager.should_save(step):
            due.append(step)
        if step == 4:
            manager.save(step, {"a": 1})
    assert due == [3, 7]


def test_handlers_are_installed_when_asked_for_and_put_back(tmp_path):
    before = signal.getsignal(signal.SIGUSR1)
    with ckpt.CheckpointManager(tmp_path, save_every=10):
        assert signal.getsignal(signal.SIGUSR1) is before
    with (
        pytest.raises(KeyError, match="by the test"),
        ckpt.CheckpointManager(tmp_path, save_on=[signal.SIGUSR1]) as manager,
    ):
        assert not manager.should_save(1)
        signal.raise_signal(signal.SIGUSR1)
        assert (manager.should_save(2), manager.should_save(2), manager.preempted) == (True, True, True)
        assert not manager.should_save(3)
        raise KeyError("by the test")
    assert signal.getsignal(signal.SIGUSR1) is before
    with pytest.raises(ckpt.CheckpointError, match="save_on"):
        ckpt.CheckpointManager(tmp_path, save_on=[signal.SIGUSR1, signal.SIGKILL])
    assert signal.getsignal(signal.SIGUSR1) is before


def test_a_forked_worker_still_ends_on_the_signal(tmp_path):
    with ckpt.CheckpointManager(tmp_path, save_on=[signal.SIGUSR2]):
        worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGUSR2])
        worker.start()
        worker.join()
    assert worker.exitcode == -signal.SIGUSR2


@pytest.mark.parametrize("every", [0, 2.5, "10", True, timedelta(0)])
def test_other_intervals_are_refused(tmp_path, every):
    with pytest.raises(ckpt.CheckpointError, match="save_every"):
        ckpt.CheckpointManager(tmp_path, save_every=every)


def _drifting_job(root):
    """The ranks meet only every 20 steps, at their own speeds, and the last one alone gets a signal."""
    rank = dist.get_rank()
    pauses = random.Random(rank)
    answers = []
    with ckpt.CheckpointManager(root, save_every=timedelta(seconds=0.1), save_on=[signal.SIGUSR1]) as manager:
        for step in range(1, 201):
            time.sleep(pauses.random() * 0.002 * (1 + rank))
            if step == 130 and rank == dist.get_world_size() - 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            answers.append((manager.should_save(step), manager.preempted))
            if step % 20 == 0:
                dist.barrier()
    return answers


@pytest.mark.slow
def test_ranks_that_drift_apart_agree(tmp_path):
    first, *others = run_ranks(3, _drifting_job, tmp_path)
    assert others == [first, first]
    assert 1 < sum(is_due for is_due, _ in first) < 200
    preempted_at = [preempted for _, preempted in first].index(True) + 1
    assert 130 <= preempted_at <= 141
    assert first[preempted_at - 1] == (True, True)


def _one_rank_ahead(root):
    with ckpt.CheckpointManager(root, save_every=timedelta(hours=1), save_on=[signal.SIGUSR1]) as manager:
        if dist.get_rank() == 1:
            dist.barrier()  # if rank 0 waited for this one, neither would go on
        answers = [manager.should_save(step) for step in range(100)]
        if dist.get_rank() == 0:
            dist.barrier()
    return any(answers)


@pytest.mark.slow
def test_no_rank_waits_while_nothing_is_due(tmp_path):
    assert run_ranks(2, _one_rank_ahead, tmp_path, timeout=60) == [False, False]
