"""On hosts with their own disks, a band is fetched by a rank that has it on its disk."""

import shutil

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests import jobs
from tests.hosts import data_files, manager_on
from tests.jobs import Spec
from tests.training.loading import test_sharing

pytestmark = pytest.mark.slow


def build(plan, seed):
    if plan != "ddp":
        return test_sharing.build(plan, seed)
    torch.manual_seed(seed)
    layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))
    return {"model": DistributedDataParallel(layers.to(jobs.rank_device()))}


def values_of(job):
    if "optim" in job:
        return test_sharing.truth(job)
    return {key: value.cpu() for key, value in job["model"].state_dict().items()}


def save(_, roots, plan):
    job = build(plan, 0)
    with manager_on(roots) as manager:
        manager.save(1, job)
    return values_of(job)


def load(_, roots, plan, want):
    job = build(plan, 1)
    with manager_on(roots) as manager:
        assert manager.load(job) == 1
        bytes_from = manager.report.bytes_from
    jobs.assert_follows(values_of(job), want)
    return bytes_from


@pytest.mark.long_except("2d rows")
@pytest.mark.parametrize("plan", ["2d rows", "2d columns", "replicas", "ddp", "columns"])
def test_peers_give_nothing_until_a_host_is_lost_and_then_its_share(tmp_path, plan):
    roots = [tmp_path / name for name in "abcd"]
    want = Spec(4).run(save, roots, plan)[0]
    stored = sum({file.name: file.stat().st_size for root in roots for file in data_files(root)}.values())

    bytes_from = Spec(4).run(load, roots, plan, want)[0]
    assert bytes_from["peer"] == 0
    assert 0.95 * stored < bytes_from["disk"] < 1.1 * stored

    shutil.rmtree(roots[1])
    bytes_from = Spec(4).run(load, roots, plan, want)[0]
    assert bytes_from["peer"] < 1.1 * stored / len(roots)
    assert 0.95 * stored < sum(bytes_from.values()) < 1.1 * stored
