"""No hang and no split: what goes wrong on one rank is raised on all."""

import shutil
import subprocess
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckpt
from samples.local_ranks import run_ranks
from tests import jobs
from tests.jobs import Spec

pytestmark = pytest.mark.slow
ANY_RANK = (0, 3)

# What is made to fail, and on which ranks in turn.
SAVE_PHASES = {
    "ckpt.training.saving.admission.locate": ANY_RANK,
    "ckpt.commit.destination.Destination.refuse_existing": (0,),
    "torchrec.optim.keyed.KeyedOptimizer.state_dict": ANY_RANK,
    "ckpt.training.saving.plan.report_of_rank": ANY_RANK,
    "ckpt.training.saving.beginning.SavePlanner": (0,),
    "ckpt.commit.destination.Destination.begin": (0,),
    "ckpt.training.saving.writing.checksums_of": ANY_RANK,
    "ckpt.training.saving.planner.SavePlanner.assign": (0,),
    "ckpt.training.saving.writing.DcpPacker": ANY_RANK,
    "ckpt.live.tensors.LiveTensor.read": ANY_RANK,  # while the replicas are averaged
    "ckpt.storage.location.Location.create": ANY_RANK,
    "ckpt.training.saving.committing.dcp_publication": (0,),
}
LOAD_PHASES = {
    "ckpt.training.loading.job.Checkpoint": ANY_RANK,
    "torchrec.optim.keyed.KeyedOptimizer.state_dict": ANY_RANK,
    "ckpt.training.loading.job.report_for_load": ANY_RANK,
    "ckpt.training.loading.job.recognize_job": (0,),
    "ckpt.training.loading.plan.adapt": ANY_RANK,
    "ckpt.core.tensors.stored.StoredTensor.read": ANY_RANK,
    "ckpt.training.loading.filling.settle": (0,),
    "torch.optim.lr_scheduler.LRScheduler.load_state_dict": ANY_RANK,
}


def assert_raised_on_all(call, phases):
    for target, ranks in phases.items():
        for rank in ranks:
            patch = mock.patch(target, side_effect=ckpt.CheckpointError(f"{target} is broken"))
            if dist.get_rank() == rank:
                patch.start()
            with pytest.raises(ckpt.CheckpointError, match=f"{target} is broken"):
                call()
            mock.patch.stopall()


def fail_each_phase(spec, path):
    model, optimizer = jobs.build(spec)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    jobs.train(model, optimizer, range(2), sync=False)
    state = {"model": model, "optim": optimizer, "schedule": schedule}
    with ckpt.Checkpointer(timeout=timedelta(seconds=60)) as checkpointer:

        def save_in_background():
            checkpointer.async_save(path, state)
            checkpointer.wait()

        assert_raised_on_all(lambda: checkpointer.save(path, state), SAVE_PHASES)
        staging = {"ckpt.training.saving.staging.Staging.copy": ANY_RANK}
        planned = {**SAVE_PHASES, "ckpt.training.saving.planner.SavePlanner.serves": (0,)}
        del planned["ckpt.training.saving.beginning.SavePlanner"]  # the failed saves have left a plan
        assert_raised_on_all(save_in_background, {**planned, **staging})
        assert not (path / ".metadata").exists()
        dist.barrier()

        checkpointer.save(path, state)
        assert_raised_on_all(lambda: checkpointer.load(path, state), LOAD_PHASES)
        model.sync()
        want = jobs.truth(model, optimizer)
        jobs.train(model, optimizer, range(1))
        checkpointer.load(path, state)
        torch.testing.assert_close(jobs.truth(model, optimizer), want, rtol=0, atol=0)


def test_a_failure_in_any_phase_is_raised_on_all_ranks(tmp_path, run):
    Spec(4, group=2).run(fail_each_phase, tmp_path / "a")
    run("verify", tmp_path / "a")


def stay_away(path):
    checkpointer = ckpt.Checkpointer(timeout=timedelta(seconds=2))
    checkpointer.save(path / "a", {"step": 1})
    if dist.get_rank() == 0:
        with pytest.raises(ckpt.CheckpointError, match="did not make this call within 0:00:02"):
            checkpointer.save(path / "b", {"step": 2})
    dist.barrier()


def interrupt_one_rank(path):
    class Interrupted(nn.Linear):
        def state_dict(self, *args, **kwargs):
            raise KeyboardInterrupt("by the test")

    is_interrupted = dist.get_rank() == 1
    error, message = (KeyboardInterrupt, "by the test") if is_interrupted else (ckpt.CheckpointError, "Another rank")
    with pytest.raises(error, match=message):
        ckpt.save(path / "c", {"model": (Interrupted if is_interrupted else nn.Linear)(2, 2)})
    ckpt.save(path / "c", {"step": 3})


def load_different_saves(path):
    """Ranks with disks of their own find different things under one path."""
    ckpt.save(path / "disk-0", {"t": torch.zeros(3)})
    ckpt.save(path / "disk-1", {"t": torch.ones(3)})
    state = {"t": torch.full((3,), 7.0)}
    with pytest.raises(ckpt.CheckpointError, match="Ranks 0 and 1 find different saves"):
        ckpt.load(path / f"disk-{dist.get_rank()}", state)
    assert state["t"].tolist() == [7, 7, 7]

    copy = shutil.copytree(path / "disk-1", path / f"copy-{dist.get_rank()}", copy_function=shutil.copy)
    ckpt.load(copy, state)
    assert state["t"].tolist() == [1, 1, 1]


def go_separate_ways(path):
    stay_away(path)
    interrupt_one_rank(path)
    load_different_saves(path)


def test_ranks_that_go_separate_ways(tmp_path):
    run_ranks(2, go_separate_ways, tmp_path)
    assert not (tmp_path / "b").exists()


def save_in_subgroups(path):
    """Ranks 1 and 3 are a job of their own, ranks 0 and 2 another, and each saves at its own pace."""
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    own = dist.get_rank() % 2
    torch.manual_seed(own)
    model = nn.Linear(2, 2)
    want = model.weight.detach().clone()
    with pytest.raises(ckpt.CheckpointError, match="not in the process group"):
        ckpt.Checkpointer(process_group=groups[1 - own])
    time.sleep(0.3 * own)
    with ckpt.CheckpointManager(path / str(own), process_group=groups[own]) as manager:
        for step in range(own + 1):
            manager.async_save(step, {"model": model, "rank": ckpt.PerRank(dist.get_rank())})
        state = {"model": nn.Linear(2, 2), "rank": ckpt.PerRank(None)}
        assert manager.load(state) == own
    assert torch.equal(state["model"].weight, want)
    assert state["rank"].value == dist.get_rank()


def test_subgroups_save_and_load_apart(tmp_path):
    run_ranks(4, save_in_subgroups, tmp_path)
    assert list(ckpt.open(tmp_path / "1" / "step-1")) == ["model.weight", "model.bias", "rank.rank_0", "rank.rank_1"]


@pytest.mark.long
def test_a_failed_last_async_save_is_reported_at_exit(tmp_path):
    script = """
import errno, os, sys, torch, ckpt

def full_disk(*args):
    raise OSError(errno.ENOSPC, "No space left on device")

ckpt.async_save(sys.argv[1] + "/good", {"t": torch.ones(3)}).result()
ckpt.training.saving.staging.Staging.copy = full_disk
ckpt.async_save(sys.argv[1] + "/bad", {"t": torch.ones(3)})
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stderr.count("the last async_save has failed") == 1
    assert done.returncode == 1
    assert "No space left on device" in done.stderr
