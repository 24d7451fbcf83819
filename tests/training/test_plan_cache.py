"""A save by the last save's plan must be the very checkpoint that a new plan gives."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import ckpt
from ckpt.training.saving import beginning, committing, job, planner
from samples.local_ranks import run_ranks
from tests import jobs
from tests.jobs import Spec

pytestmark = pytest.mark.slow


@contextmanager
def counting():
    """Gives what rank 0 has done anew, once the block has ended."""
    done = set()
    with (
        mock.patch.object(beginning, "SavePlanner", wraps=beginning.SavePlanner) as plan,
        mock.patch.object(planner, "Dealer", wraps=planner.Dealer) as deal,
        mock.patch.object(committing, "encode_chunks", wraps=committing.encode_chunks) as encode,
    ):
        yield done
    done.update(name for name, spy in {"plan": plan, "deal": deal, "encode": encode}.items() if spy.called)


def without_id(folder):
    """Returns the metadata as stock DCP reads it, the manifest, and the data."""
    manifest = (folder / "ckpt.json").read_text()
    save_id = json.loads(manifest)["save_id"]
    metadata = dcp.FileSystemReader(folder).read_metadata()
    texts = [manifest, repr(metadata.state_dict_metadata), repr(metadata.planner_data), repr(metadata.storage_data)]
    files = {file.name.replace(save_id, ""): file.read_bytes() for file in folder.glob("*.distcp")}
    return [text.replace(save_id, "") for text in texts], files


def save_and_compare(checkpointer, folder, state, *, anew, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckpt.CheckpointWarning)
        with counting() as done:
            report = checkpointer.async_save(folder / "kept", state, **options).result()
        with ckpt.Checkpointer() as fresh:
            expected = fresh.save(folder / "fresh", state, **options)
    assert report.notes == expected.notes
    if dist.get_rank() == 0:
        assert done == set(anew.split()), (folder.name, done)
        assert without_id(folder / "kept") == without_id(folder / "fresh")


def change_one_rank(path):
    state = {"shared": torch.ones(8), "same": {"0": torch.ones(2)}, "log": "", "own": ckpt.PerRank("")}
    everything = "plan deal encode"
    changes = [
        ({}, everything),
        ({}, ""),
        ({"own": ckpt.PerRank("long" * 100)}, ""),
        ({"shared": torch.zeros(8)}, "deal encode"),
        ({"shared": torch.full([8], 2.0)}, ""),
        ({"shared": torch.ones(8)}, "deal encode"),
        ({"more": torch.ones(3)}, everything),
        ({"more": torch.ones(4)}, everything),
        ({"more": torch.ones(4, dtype=torch.int32)}, everything),
        ({"more": 4}, everything),
        ({"more": {"0": torch.ones(1)}}, everything),
        ({"more": {0: torch.ones(1)}}, everything),
        ({}, ""),
    ]
    with ckpt.Checkpointer() as checkpointer:
        for step, (change, anew) in enumerate(changes):
            state["log"] += "a line" * 20
            if dist.get_rank() == 1:
                state.update(change)
            save_and_compare(checkpointer, path / str(step), state, anew=anew)

        # A refused state must not leave some ranks with another plan than the rest.
        with pytest.raises(ckpt.CheckpointError, match="another shape"):
            checkpointer.save(path / "refused", {**state, "shared": torch.ones(8 + dist.get_rank())})
        save_and_compare(checkpointer, path / "after", state, anew=everything)


def test_a_change_on_one_rank_is_planned_anew(tmp_path):
    run_ranks(2, change_one_rank, tmp_path)


def train_and_save(spec, path):
    model, optimizer = jobs.build(spec)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = {"model": model, "optim": optimizer}
    saves = [(True, "mean", "plan deal encode"), (True, "mean", ""), (False, "mean", "deal encode")]
    saves += [(False, "first", "plan deal encode"), (True, "first", "deal encode")]
    with ckpt.Checkpointer() as checkpointer:
        for step, (sync, policy, anew) in enumerate(saves):
            jobs.train(model, optimizer, [step], sync=sync)
            schedule.step()  # the rates go into the manifest
            save_and_compare(checkpointer, path / str(step), state, anew=anew, on_divergence=policy)


def test_training_keeps_the_plan_while_the_replicas_part_and_meet(tmp_path):
    Spec(4, group=2).run(train_and_save, tmp_path)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_save_keeps_its_plan_while_another_thread_saves(tmp_path, is_async):
    states = {"first": {"w": torch.rand(4, 3)}, "second": {"w": torch.rand(5, 3), "more": torch.rand(2)}}
    checkpointer = ckpt.Checkpointer()
    write_shards = job.write_shards

    def save_second():
        if is_async:
            return checkpointer.async_save(tmp_path / "second", states["second"]).result()
        return checkpointer.save(tmp_path / "second", states["second"])

    def interrupted(plan, team):
        if plan.destination.location.name == "first":
            with ThreadPoolExecutor(1) as thread:
                thread.submit(save_second).result()
        return write_shards(plan, team)

    with checkpointer, mock.patch.object(job, "write_shards", interrupted):
        checkpointer.save(tmp_path / "first", states["first"])
    for name, state in states.items():
        loaded = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
        ckpt.load(tmp_path / name, loaded)
        torch.testing.assert_close(loaded, state, rtol=0, atol=0)
