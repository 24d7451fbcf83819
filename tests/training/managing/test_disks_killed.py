"""A job on hosts with their own disks dies at every point of a repair, a save, its copies, a rename and a prune."""

import fcntl
import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

import ckpt
from ckpt.engine.ranks.team import RankLostError
from ckpt.runs.hosts.disk import OwnDisk
from ckpt.storage.local import LocalStore
from samples.local_ranks import RankError, run_ranks
from tests.hosts import copy_counts, holds, manager_on, own_root, state_at
from tests.rank_pool import POOL

HOSTS = "abc"
# The steps that may be resumed after a kill in each phase, with their values.
OUTCOMES = {"repair": [(2, 2)], "again": [(2, 2), (2, 102)], "prune": [(2, 102), (3, 103)]}


def roots_in(folder):
    return [folder / host for host in HOSTS]


@contextmanager
def copying_the_disks(live, kept, phase):
    """After each change of a name on any host, copies all disks as a kill of the whole job would leave them."""

    def then_copy(change):
        def changed(*args):
            with open(kept / "lock", "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                change(*args)
                shutil.copytree(live, kept / f"{len(os.listdir(kept)):03d}-{phase}")

        return changed

    def move(store, source, target, exclusive):
        """Is one change, where an exclusive move would be a link and a removal."""
        store._make_parent(target)
        os.replace(source, target)

    dist.barrier()
    with mock.patch.multiple(LocalStore, move=then_copy(move), remove=then_copy(LocalStore.remove)):
        dist.barrier()
        yield
        dist.barrier()


def _work(live, kept):
    root = own_root(roots_in(live))
    with ckpt.CheckpointManager(root, copies=2) as manager:
        manager.save(1, state_at(1))
        manager.save(2, state_at(2))
    if dist.get_rank() == 2:
        shutil.rmtree(root)
    with ckpt.CheckpointManager(root, copies=2, max_to_keep=2) as manager:
        with copying_the_disks(live, kept, "repair"):
            manager.load(state_at(0), step=1)
            manager.wait()
        with copying_the_disks(live, kept, "again"):
            manager.save(2, state_at(102))
        with copying_the_disks(live, kept, "prune"):
            manager.save(3, state_at(103))


def _go_on(jobs):
    for roots, phase in jobs:
        with manager_on(roots, max_to_keep=1) as manager:
            state = state_at(0)
            step = manager.load(state)
            assert any(step == number and holds(state, values) for number, values in OUTCOMES[phase]), (roots, step)
            manager.save(4, state)
            assert manager.steps() == [4], roots


@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.long)])
def test_a_job_goes_on_after_a_kill_at_any_point_even_with_a_host_less(tmp_path, stride):
    kept = tmp_path / "kept"
    kept.mkdir()
    POOL.run(3, _work, tmp_path / "live", kept, node_size=1)
    jobs = []
    for number, folder in list(enumerate(sorted(kept.glob("*-*"))))[::stride]:
        phase = folder.name.partition("-")[2]
        roots = roots_in(folder)
        if phase != "repair" and number % 4 < len(roots):  # a repair has lost its one host already
            shutil.rmtree(roots[number % 4])
        jobs.append((roots[::-1], phase))
    assert {phase for _, phase in jobs} == set(OUTCOMES)

    POOL.run(3, _go_on, jobs, node_size=1)
    for roots, _ in jobs:
        assert copy_counts(roots, "step-4") == {2}
        left = {path.name for root in roots for path in root.glob("step-*") if ".abandoned-" not in path.name}
        assert left == {"step-4"}, roots


def _die_in_a_copy(roots, told):
    with manager_on(roots) as manager:
        manager.save(1, state_at(1))
        state = state_at(2)
        if dist.get_rank() == 1:
            OwnDisk._fetch = lambda *_: os._exit(0)
        dist.barrier()
        try:
            manager.save(2, state)
        except RankLostError:
            (told / str(dist.get_rank())).touch()
        os._exit(0)


def _load(roots):
    with manager_on(roots) as manager:
        state = state_at(0)
        return manager.load(state), holds(state, 1)


def test_the_others_hear_of_a_host_that_dies_while_it_takes_a_copy(tmp_path):
    roots = roots_in(tmp_path)
    with pytest.raises((RankError, FileNotFoundError)):  # no rank has left a result
        run_ranks(3, _die_in_a_copy, roots, tmp_path, timeout=60)
    assert (tmp_path / "0").exists() and (tmp_path / "2").exists()
    assert POOL.run(2, _load, [roots[2], roots[0]], node_size=1) == [(1, True)] * 2
