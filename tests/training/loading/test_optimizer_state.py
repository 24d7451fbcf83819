"""Optimizers and schedulers in one process: a job that is saved and loaded goes on as if it had never stopped."""

import collections
import functools
import sys

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import ckpt
from tests.training import custom_optimizers as custom
from tests.training.routes import ROUTES, Handover, Proxy, Wrapper
from tests.training.statefuls import round_trip


def build(make, seed=0, dtype=torch.float32, is_keyed=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(dtype)
    optimizer = KeyedOptimizerWrapper(dict(model.named_parameters()), make) if is_keyed else make(model.parameters())
    return {"model": model, "optim": optimizer}


def train(job, steps):
    model = job["model"]

    def backward(step):
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).to(model[0].weight.dtype)
        model.zero_grad()
        loss = (model(batch) - batch.flip(1)).square().mean()
        loss.backward()
        return loss

    for step in steps:
        backward(step)
        closure = functools.partial(backward, step)
        job["optim"].step(closure if isinstance(job["optim"], optim.LBFGS) else None)
        if "schedule" in job:
            job["schedule"].step()
        if step == 1:  # a change by hand, which only the saved groups show
            for group in job["optim"].param_groups:
                group["lr"] *= 0.5
    model.zero_grad()
    return job


def weights(job):
    return [weight.tolist() for weight in job["model"].parameters()]


def assert_resumes(path, start, save_route="objects", load_route="objects"):
    ckpt.save(path / "saved", Handover(save_route, train(start(seed=0), range(3))).state)
    resumed = start(seed=1)
    handover = Handover(load_route, resumed)
    report = ckpt.load(path / "saved", handover.state)
    handover.finish()
    assert report.notes == []
    assert weights(train(resumed, range(3, 6))) == weights(train(start(seed=0), range(6)))


KINDS = {
    "entry_of_no_parameter": custom.CountsInState,
    "own_state_dict": custom.OwnStateDict,
    "hooks": custom.Hooked,
    "counter_in_group": custom.CountsInGroup,
    "nested_dicts": custom.Nested,
    "lists": custom.Listed,
    "strings_and_deques": custom.Windowed,
    "tensor_rate": lambda weights: optim.Adam(weights, lr=torch.tensor(0.1)),
    "numpy_rate": lambda weights: optim.SGD(weights, lr=np.float32(0.125)),
}


@pytest.mark.parametrize("route", ["objects", "wrapper"])
@pytest.mark.parametrize("is_keyed", [False, True], ids=["plain", "keyed"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_state_resumes(tmp_path, kind, is_keyed, route):
    assert_resumes(tmp_path, functools.partial(build, KINDS[kind], is_keyed=is_keyed), route, route)


def test_lbfgs_keeps_its_history(tmp_path):
    make = functools.partial(optim.LBFGS, lr=0.3, max_iter=2, history_size=4)
    assert_resumes(tmp_path, functools.partial(build, make))


@pytest.mark.parametrize("load_route", ROUTES)
@pytest.mark.parametrize("save_route", ROUTES)
def test_any_route_loads_what_any_other_has_saved(tmp_path, save_route, load_route):
    """The layers are called 0 and 2, so that a name starts like a position."""
    assert_resumes(tmp_path, functools.partial(build, optim.Adam), save_route, load_route)


@pytest.mark.parametrize("route", ["objects", "wrapper", "app_state", "flattened"])
@pytest.mark.parametrize("make", [custom.WideState, optim.NAdam])
def test_float32_and_integer_state_of_bfloat16_parameters_is_not_cast(tmp_path, make, route):
    assert_resumes(tmp_path, functools.partial(build, make, dtype=torch.bfloat16), route, route)


def test_a_wrapper_of_two_optimizers_that_look_alike(tmp_path):
    def start(seed):
        jobs = [build(custom.WideState, seed + index, torch.bfloat16) for index in range(2)]
        return jobs, Wrapper({f"{name}{index}": job[name] for index, job in enumerate(jobs) for name in job})

    stopped, saved = start(0)
    resumed, fresh = start(5)
    for job in stopped:
        train(job, range(3))
    round_trip(tmp_path, saved, fresh)
    for old, new in zip(stopped, resumed):
        assert weights(train(new, range(3, 6))) == weights(train(old, range(3, 6)))
        assert not new["optim"]._optimizer_load_state_dict_post_hooks
        assert not new["optim"]._optimizer_state_dict_post_hooks


@pytest.mark.parametrize("names", [["model", "optim"], ["optim"]])
@pytest.mark.parametrize("is_keyed", [False, True], ids=["plain", "keyed"])
def test_state_follows_parameters_that_are_cast_and_says_so(tmp_path, is_keyed, names):
    stopped = train(build(optim.Adam, is_keyed=is_keyed), range(2))
    ckpt.save(tmp_path / "saved", stopped)
    resumed = build(optim.Adam, dtype=torch.bfloat16, is_keyed=is_keyed)
    with pytest.warns(ckpt.CheckpointWarning, match="from float32 to bfloat16"):
        report = ckpt.load(tmp_path / "saved", {name: resumed[name] for name in names})
    assert len([key for key in report.cast if key.startswith("optim.")]) == 8
    saved = stopped["optim"].state[stopped["model"][0].weight]
    loaded = resumed["optim"].state[resumed["model"][0].weight]
    assert torch.equal(loaded["exp_avg"], saved["exp_avg"].bfloat16())
    assert loaded["step"].dtype == torch.float32
    train(resumed, [2])


@pytest.mark.parametrize("hand_over", [lambda one: one, Proxy, lambda one: one.state_dict()])
@pytest.mark.parametrize("is_keyed", [False, True], ids=["plain", "keyed"])
def test_an_optimizer_that_was_never_saved(tmp_path, is_keyed, hand_over):
    job = build(optim.Adam, is_keyed=is_keyed)
    ckpt.save(tmp_path / "saved", {"model": job["model"]})
    job["optim"] = hand_over(job["optim"])
    with pytest.raises(ckpt.CheckpointError, match="it lacks optim"):
        ckpt.load(tmp_path / "saved", job)
    with pytest.warns(ckpt.CheckpointWarning, match="optim: the checkpoint has nothing for it"):
        ckpt.load(tmp_path / "saved", job, strict=False)


def test_a_schedule_of_numpy_rates(tmp_path):
    def start(seed):
        job = build(functools.partial(optim.SGD, lr=0.1), seed, is_keyed=True)
        return {**job, "schedule": lr_scheduler.LambdaLR(job["optim"], lambda step: np.cos(step / 8))}

    assert_resumes(tmp_path, start)


def test_a_scheduler_can_be_built_after_the_load(tmp_path):
    make = functools.partial(optim.SGD, lr=0.5)
    stopped = build(make)
    train({**stopped, "schedule": lr_scheduler.ExponentialLR(stopped["optim"], 0.5)}, [0])
    group = round_trip(tmp_path, stopped, build(make))["optim"].param_groups[0]
    assert (group["initial_lr"], group["lr"]) == (0.5, 0.25)


def test_tuples_and_lists_in_a_keyed_group_keep_their_types(tmp_path):
    settings = {"phases": ((0, 0.5), (10, 0.25)), "recent_norms": [1.0, 2.0]}
    stopped = build(optim.SGD, is_keyed=True)
    stopped["optim"].param_groups[0].update(settings)
    group = round_trip(tmp_path, stopped, build(optim.SGD, is_keyed=True))["optim"].param_groups[0]
    assert {name: group[name] for name in settings} == settings


@pytest.mark.parametrize("kind", ["cosine", "cyclic", "plateau"])
def test_groups_in_another_order_keep_their_rates_moments_and_schedules(tmp_path, kind):
    def start(layers):
        job = build(optim.Adam)
        groups = [{"params": job["model"][layer].parameters(), "lr": 0.01 * (layer + 1)} for layer in layers]
        optimizer = optim.Adam(groups)
        limits = [0.004 * (layer + 1) for layer in layers]
        if kind == "cosine":
            schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4)
        elif kind == "cyclic":
            schedule = lr_scheduler.CyclicLR(optimizer, 0.001, limits, 2)
        else:
            schedule = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, min_lr=limits)
        return {"model": job["model"], "optim": optimizer, "schedule": schedule}

    def go_on(job, steps):
        for step in steps:
            train({"model": job["model"], "optim": job["optim"]}, [step])
            job["schedule"].step(*([1.0] if kind == "plateau" else []))
        return job

    stopped = go_on(start([0, 2]), range(3))
    resumed = round_trip(tmp_path, stopped, start([2, 0]))
    assert weights(go_on(resumed, range(3, 7))) == weights(go_on(stopped, range(3, 7)))


def test_going_back_drops_the_moments_that_came_later(tmp_path):
    job = build(optim.Adam)
    job["model"][0].requires_grad_(False)
    ckpt.save(tmp_path / "saved", train(job, range(2)))
    job["model"][0].requires_grad_(True)
    ckpt.load(tmp_path / "saved", train(job, range(2)))
    assert set(job["optim"].state) == set(job["model"][2].parameters())


def with_warm_up(combine=CombinedOptimizer):
    job = build(optim.Adam, is_keyed=True)
    stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=4, value=0.1)]
    return {**job, "optim": WarmupOptimizer(combine([job["optim"]]), stages)}


@pytest.mark.parametrize("combine", [CombinedOptimizer, lambda parts: parts[0]], ids=["combined", "single"])
def test_going_back_to_the_start_of_a_warm_up(tmp_path, combine):
    resumed = round_trip(tmp_path, with_warm_up(combine), train(with_warm_up(combine), range(2)))
    assert weights(train(resumed, range(3))) == weights(train(with_warm_up(combine), range(3)))


def test_a_warm_up_whose_position_was_not_saved_is_reported(tmp_path):
    ckpt.save(tmp_path / "saved", {"optim": train(with_warm_up(), range(2))["optim"].state_dict()})
    with pytest.warns(ckpt.CheckpointWarning, match="position of its warm-up"):
        ckpt.load(tmp_path / "saved", {"optim": with_warm_up()["optim"]})


@pytest.mark.parametrize("make", [custom.OwnStateDict, custom.Hooked])
def test_entries_of_a_wrapped_optimizer_that_were_not_saved_are_reported(tmp_path, make):
    ckpt.save(tmp_path / "saved", {"optim": train(build(make, is_keyed=True), range(2))["optim"].state_dict()})
    with pytest.warns(ckpt.CheckpointWarning, match="wrapped optimizer's own entries"):
        ckpt.load(tmp_path / "saved", {"optim": build(make, is_keyed=True)["optim"]})


def test_state_that_cannot_be_loaded_is_refused_at_the_save_by_its_key(tmp_path):
    job = train(build(optim.Adam), [0])
    job["optim"].state[job["model"][0].bias]["projector"] = lambda gradient: gradient
    with pytest.raises(ckpt.CheckpointError, match=r"optim\.state\.1\.projector"):
        ckpt.save(tmp_path / "saved", job)
    assert not (tmp_path / "saved").exists()


def count_calls(work):
    """Counts calls, also of built-in functions: unlike the time, that does not depend on the machine's load."""
    events = collections.Counter()
    sys.setprofile(lambda frame, event, argument: events.update([event]))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events["call"] + events["c_call"]


@pytest.mark.long_except("keyed")
@pytest.mark.parametrize("is_keyed", [False, True], ids=["plain", "keyed"])
def test_the_work_grows_in_step_with_the_number_of_parameters(tmp_path, is_keyed):
    def start(count):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))
        named = dict(model.named_parameters())
        optimizer = KeyedOptimizerWrapper(named, optim.Adam) if is_keyed else optim.Adam(model.parameters())
        return {"model": model, "optim": optimizer}

    calls = []
    for count in (20, 80):
        stopped = Wrapper(train(start(count), [0]))
        calls.append(count_calls(functools.partial(round_trip, tmp_path / str(count), stopped, Wrapper(start(count)))))
    assert calls[1] < 4.2 * calls[0]
