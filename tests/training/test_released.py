"""Jobs resume from what earlier releases have saved. The fixtures are frozen: `save_fixture` made them, once."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import ckpt
from samples.sharding_2d import rank_device
from tests import jobs
from tests.jobs import Spec
from tests.stock import FIXTURES

pytestmark = pytest.mark.slow
SPEC = Spec(2, dense="adam", sharding={"cw": (8, 24)})


def build(spec, version, seed):
    model, inner = jobs.build(spec, seed)
    optimizer = WarmupOptimizer(inner, [WarmupStage(WarmupPolicy.LINEAR, 10, 0.1)], lr=jobs.LR)
    head = nn.Linear(2, 2).to(rank_device())
    adam = torch.optim.Adam([{"params": [head.bias], "lr": 0.5}, {"params": [head.weight], "betas": (0.5, 0.75)}])
    schedule = torch.optim.lr_scheduler.StepLR(adam, 1, 0.5)
    state = {"model": model, "optim": optimizer, "head": head, "adam": adam, "schedule": schedule}
    state["position"] = ckpt.PerRank(None)
    if version >= 2:  # a module that differs between the ranks
        state["expert"] = nn.Linear(1, 1, bias=False)
    return state


def save_fixture(spec, version, path):
    state = build(spec, version, seed=0)
    jobs.train(state["model"], state["optim"], range(3))
    state["head"](torch.ones(2, device=rank_device())).sum().backward()
    state["adam"].step()
    state["schedule"].step()
    state["position"].value = 10 + dist.get_rank()
    if version >= 2:
        nn.init.constant_(state["expert"].weight, 20 + dist.get_rank())
    ckpt.save(path, state)


def resume(spec, version, path):
    state = build(spec, version, seed=1)
    report = ckpt.load(FIXTURES / f"format-{version}-job", state)
    assert not report.missing and not report.unused and not report.merged

    warm_rate = pytest.approx(jobs.LR * (0.1 + 0.9 * 3 / 10))
    assert all(group["lr"] == warm_rate for group in state["optim"].param_groups)
    assert [(group["lr"], group["betas"]) for group in state["adam"].param_groups] == [
        (0.25, (0.9, 0.999)),
        (0.0005, (0.5, 0.75)),
    ]
    assert state["schedule"].last_epoch == 1
    assert state["position"].value == 10 + dist.get_rank()
    if version >= 2:
        assert state["expert"].weight.item() == 20 + dist.get_rank()
    ckpt.save(path, state)

    jobs.train(state["model"], state["optim"], range(1))
    assert all(group["lr"] == pytest.approx(jobs.LR * (0.1 + 0.9 * 4 / 10)) for group in state["optim"].param_groups)


@pytest.mark.parametrize("version", [1, 2])
def test_a_job_resumes(version, tmp_path, run):
    fixture = FIXTURES / f"format-{version}-job"
    run("verify", fixture)
    SPEC.run(resume, version, tmp_path / "again")
    assert run("diff", fixture, tmp_path / "again", "--json")["differences"] == []
