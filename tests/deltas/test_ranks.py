"""A seeded state machine on real ranks. After each step, every kept checkpoint equals a whole save of its moment."""

import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckpt
from tests import collisions, jobs
from tests.jobs import Spec

pytestmark = [pytest.mark.slow, pytest.mark.each_release]
ACTIONS = ["train", "train", "drift", "edit", "save", "save", "async", "fail", "restart", "prune", "sync"]


class Machine:
    """All ranks draw the same actions."""

    def __init__(self, specs, folder, seed):
        self.specs = specs
        self.run = folder / "run"
        self.wholes = folder / "wholes"
        self.copy = folder / "copy"
        self.chance = random.Random(seed)
        self.step = max((int(path.name) for path in self.wholes.glob("*")), default=0)
        self.patched_tables = set()
        self.restart()

    def restart(self):
        steps = [step.step for step in ckpt.ls(self.run).steps if step.complete] if self.run.exists() else []
        self.policy = self.chance.choice(["mean", "mean", "first"])
        self.model, self.optimizer = jobs.build(self.chance.choice(self.specs), seed=self.step)
        self.state = {"model": self.model, "optim": self.optimizer}
        self.manager = ckpt.CheckpointManager(self.run, full_every=5, max_to_keep=3, on_divergence=self.policy)
        self.manager.load(self.state, step=self.chance.choice(steps) if steps else None)

    def drift(self):
        features, label = jobs.batch(self.chance.randrange(1000), size=1)
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(self.model(features), label).backward()
        self.optimizer.step()

    def train(self):
        self.drift()
        getattr(self.model, "sync", list)()

    def edit(self):
        """One element on one rank, which no lookup has touched."""
        rank = self.chance.randrange(dist.get_world_size())
        name = self.chance.choice(["tw", "cw", "rw", "grid"])
        value = self.model.state_dict()[f"sparse.embedding_bags.{name}.weight"]
        for _, tensor in jobs.pieces(value)[:1] if dist.get_rank() == rank else ():
            tensor.detach()[-1:, -1:] += 1

    def save(self, call="save"):
        self.step += 1
        ckpt.save(self.wholes / str(self.step), self.state, on_divergence=self.policy)
        getattr(self.manager, call)(self.step, self.state)
        if call == "async_save":
            self.drift()
        self.manager.wait()
        tables = ckpt.inspect(self.run / f"step-{self.step}").tables
        self.patched_tables |= {table.table.rpartition(".")[2] for table in tables if 0 < table.stored_share < 0.5}

    def fail(self):
        self.drift()
        patch = mock.patch("ckpt.training.saving.writing.DcpPacker", side_effect=ckpt.CheckpointError("no luck"))
        is_failing = dist.get_rank() == self.chance.randrange(dist.get_world_size())
        with pytest.raises(ckpt.CheckpointError, match="no luck"), patch if is_failing else contextlib.nullcontext():
            self.manager.save(self.step + 1, self.state)

    def prune(self):
        keep = self.chance.choice([1, 2])
        if dist.get_rank() == 0 and self.run.exists():
            ckpt.prune(self.run, keep=keep)

    def sync(self):
        if dist.get_rank() == 0 and self.run.exists():
            ckpt.sync(self.run, self.copy, keep=2)

    def check(self):
        dist.barrier()
        steps = [step for root in (self.run, self.copy) if root.exists() for step in ckpt.ls(root).steps]
        steps = [step for step in steps if step.step <= self.step]  # a failed save may leave an empty folder
        for step in steps[dist.get_rank() :: dist.get_world_size()]:
            assert step.complete, step.problem
            comparison = ckpt.diff(step.path, self.wholes / str(step.step))
            assert comparison.equal, (step, comparison)
        dist.barrier()


def act(_, specs, folder, seed):
    machine = Machine(specs, folder, seed)
    for action in ["save", *machine.chance.choices(ACTIONS, k=22), "train", "save", "drift", "save", "save"]:
        machine.save("async_save") if action == "async" else getattr(machine, action)()
        if action not in ("train", "drift", "edit"):
            machine.check()
    assert ckpt.verify(machine.run / f"step-{machine.step}").ok
    return machine.patched_tables


@pytest.mark.long
def test_every_kept_checkpoint_equals_a_whole_save(tmp_path):
    other_plan = {"cw": (8, 24), "tw": "row_wise"}
    launches = [
        [Spec(4, group=2), Spec(4, group=2, inter_host=True, sharding=other_plan)],
        [Spec(3), Spec(3, dtensor=True, sharding=other_plan)],
    ]
    for seed, specs in enumerate(launches):
        assert specs[0].run(act, specs, tmp_path, seed)[0] >= {"cw", "rw", "tw", "grid"}


def evict(spec, folder):
    model, optimizer = collisions.build(spec)
    state = {"model": model, "optim": optimizer}
    manager = ckpt.CheckpointManager(folder / "run", full_every=9)
    for step in range(5):
        new_ids = torch.arange(2000 + 400 * step, 2400 + 400 * step)  # more than the tables hold
        collisions.train(model, optimizer, [step], new_ids if step < 3 else new_ids[:5])
        manager.save(step, state)
        ckpt.save(folder / f"whole-{step}", state)


def load_evicted(spec, path):
    model, optimizer = collisions.build(spec, seed=1)
    ckpt.load(path, {"model": model, "optim": optimizer}, drop_overflow=True)
    return collisions.full_state(model, optimizer)


def load_both(spec, folder):
    torch.testing.assert_close(
        load_evicted(spec, folder / "run/step-4"), load_evicted(spec, folder / "whole-4"), rtol=0, atol=0
    )


def test_managed_collision_tables_with_evictions(tmp_path):
    Spec(2).run(evict, tmp_path)
    for step in range(5):
        assert ckpt.diff(tmp_path / f"run/step-{step}", tmp_path / f"whole-{step}").equal
    assert all(table.stored_share < 0.9 for table in ckpt.inspect(tmp_path / "run/step-4").tables)
    Spec(3).run(load_both, tmp_path)
