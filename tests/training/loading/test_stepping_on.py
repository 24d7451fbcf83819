"""After any load that succeeds, the job can step: as the unbroken run does, or with a note that says why not."""

import functools
import itertools
import random
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.optim import lr_scheduler
from torchrec.optim.keyed import KeyedOptimizerWrapper

import ckpt
import converters
from samples.local_ranks import run_ranks
from tests.training import custom_optimizers as custom
from tests.training import grid
from tests.training.grid import Job, Point

pytestmark = pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")


def draw_pair(seed, has_ranks):
    """The target differs from the source in a few respects. It keeps the names, so that the keys can be paired."""
    draws = random.Random(seed)
    source = grid.draw(draws, sharded=has_ranks and draws.random() < 0.8)
    fixed = {"tied": source.tied, "wrapper": source.wrapper}
    fixed.update({name: getattr(source, name) for name in ("fused", "dense", "holder") if draws.random() < 0.7})
    if source.tables in grid.TORCH_MODULES:
        return source, grid.draw(draws, tables=draws.choice(grid.TORCH_MODULES), **fixed)
    may_shard = has_ranks and not source.tied and fixed.get("dense") != "sparse_adam"
    tables = draws.choice(("unsharded", "data_parallel", *grid.SHARDED)) if may_shard else "unsharded"
    return source, grid.draw(draws, tables=tables, **fixed)


def must_load(source, target):
    """Whether no parameter stays with a fused or a dense optimizer and finds another kind there."""
    optimizers = [(source.optimizer_of(role), target.optimizer_of(role)) for role in ("user", "item", "head")]
    return all(old == new or old[0] != new[0] for old, new in optimizers)


def check_pair(path, source, target):
    """Returns "refused", "noted" or "exact"."""
    unbroken = Job(source).train(range(2))
    ckpt.save(path, unbroken.state)
    job = Job(target, seed=1)
    before = job.snapshot()
    try:
        report = ckpt.load(path, job.state)
    except ckpt.CheckpointError as error:
        assert not grid.differences(job.snapshot(), before)
        # A fused optimizer that changes its top-level name cannot be found.
        has_other_names = (source.holder == "combined") != (target.holder == "combined")
        assert not must_load(source, target) or (has_other_names and target.is_sharded), error
        return "refused"
    got = job.train([2]).snapshot()
    want = unbroken.train([2]).snapshot()
    assert all(value.isfinite().all() for value in got.values())
    if any(note.kind in ("dropped", "invented", "merged", "split", "unchecked") for note in report.notes):
        is_same = all(source.optimizer_of(role) == target.optimizer_of(role) for role in ("user", "item", "head"))
        assert not is_same, report.notes
        return "noted"
    assert not grid.differences(got, want, exact=False)
    return "exact"


def check_pairs(folder, seeds, has_ranks):
    warnings.simplefilter("ignore")
    outcomes = set()
    for seed in seeds:
        source, target = draw_pair(seed, has_ranks)
        try:
            outcomes.add(check_pair(folder / str(seed), source, target))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {source} -> {target}: {error!r}") from error
    return outcomes


@pytest.mark.parametrize("count", [30, pytest.param(400, marks=pytest.mark.long)])
def test_any_two_points_in_one_process(tmp_path, count):
    assert check_pairs(tmp_path, range(count), has_ranks=False) >= {"refused", "exact"}


@pytest.mark.parametrize("count", [12, pytest.param(150, marks=pytest.mark.long)])
def test_any_two_points_on_two_ranks(tmp_path, count):
    assert run_ranks(2, check_pairs, tmp_path, range(count), True)[0] >= {"noted", "exact"}


def move_adagrad(folder):
    warnings.simplefilter("ignore")
    sharded = Point("row_wise", fused="adagrad", holder="combined")
    for index, other in enumerate([Point(), Point(holder="keyed"), replace(sharded, tables="data_parallel")]):
        for name, source, target in (("to", sharded, other), ("from", other, sharded)):
            saved = Job(source).train(range(2))
            ckpt.save(folder / f"{name}{index}", saved.state)
            job = Job(target, seed=1)
            ckpt.load(folder / f"{name}{index}", job.state)
            assert torch.equal(job.snapshot()["item.sum"], saved.snapshot()["item.sum"]), (source, target)
            got, want = (one.train([2]).snapshot() for one in (job, saved))
            torch.testing.assert_close(got["item.weight"], want["item.weight"])

    ckpt.save(folder / "warm", Job(sharded).train(range(2)).state)
    for names in (["model", "optim"], ["optim"]):
        job = Job(replace(sharded, lr=0.0), seed=1)
        ckpt.load(folder / "warm", {name: job.state[name] for name in names}, exclude=["item"])
        assert torch.equal(job.snapshot()["item.weight"], job.train([2]).snapshot()["item.weight"])


def test_adagrad_moves_between_fused_and_dense_and_an_excluded_table_stays_frozen(tmp_path):
    run_ranks(2, move_adagrad, tmp_path)


def move_to_any_optimizer(folder):
    warnings.simplefilter("ignore")
    grid.DENSE.update(KINDS)
    for kind in ("sgd", "amsgrad", "NAdam", "RMSprop", "Rprop", "signs"):
        sharded = Point("row_wise", dense=kind, holder="combined")
        for index, other in enumerate([Point(dense=kind), replace(sharded, tables="data_parallel")]):
            assert check_pair(folder / f"to-{kind}-{index}", sharded, other) == "noted"
            assert check_pair(folder / f"from-{kind}-{index}", other, sharded) == "noted"


@pytest.mark.long
def test_a_table_moves_to_and_from_any_dense_optimizer(tmp_path):
    run_ranks(2, move_to_any_optimizer, tmp_path)


def load_and_reshard(folder):
    warnings.simplefilter("ignore")
    for dense in ("adam", "adagrad"):
        points = {tables: Point(tables, dense=dense, holder="combined") for tables in ("row_wise", "data_parallel")}
        for old, new in itertools.permutations(points):
            path = folder / f"{dense}-{old}"
            ckpt.save(path / "saved", Job(points[old]).train(range(2)).state)
            live, offline = Job(points[new], seed=1), Job(points[new], seed=2)
            report = ckpt.load(path / "saved", live.state)
            if dist.get_rank() == 0:
                ckpt.save_plan(live.model, path / "plan.json")
                result = converters.reshard(path / "saved", path / "moved", ckpt.Topology(2), plan=path / "plan.json")
                assert set(report.notes) <= set(result.notes), (report.notes, result.notes)
            dist.barrier()
            ckpt.load(path / "moved", offline.state)
            assert not grid.differences(live.snapshot(), offline.snapshot())


def test_a_load_converts_a_moved_table_as_reshard_does(tmp_path):
    run_ranks(2, load_and_reshard, tmp_path)


class Signs(custom.Descent):
    """A user's own optimizer, whose settings do not tell it from others."""

    def direction(self, weight, group):
        state = self.state[weight]
        if not state:
            state["votes"] = torch.zeros_like(weight)
        return state["votes"].add_(weight.grad.sign())


KINDS = {
    "sgd": optim.SGD,
    "momentum": functools.partial(optim.SGD, momentum=0.9),
    "amsgrad": functools.partial(optim.Adam, amsgrad=True),
    "signs": Signs,
    "listed": custom.Listed,
    **{name: getattr(optim, name) for name in ("Adagrad", "Adam", "AdamW", "RMSprop", "NAdam", "RAdam", "Adamax")},
    **{name: getattr(optim, name) for name in ("Adadelta", "ASGD", "Rprop")},
}


def small(kind, is_keyed=False, lr=0.1):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    make = functools.partial(KINDS[kind], lr=lr)
    optimizer = KeyedOptimizerWrapper(dict(model.named_parameters()), make) if is_keyed else make(model.parameters())
    return {"model": model, "optim": optimizer}


def stepped(job):
    job["optim"].zero_grad()
    sum(weight.square().sum() for weight in job["model"].parameters()).backward()
    job["optim"].step()
    if "schedule" in job:
        job["schedule"].step()
    return [weight.tolist() for weight in job["model"].parameters()]


@pytest.mark.long_except("Adagrad-*", "Adam-plain", "listed-keyed")
@pytest.mark.parametrize("is_keyed", [False, True], ids=["plain", "keyed"])
@pytest.mark.parametrize("saved_kind", KINDS)
def test_another_kind_of_optimizer_is_refused_or_named(tmp_path, saved_kind, is_keyed):
    stepped(saved := small(saved_kind, is_keyed))
    ckpt.save(tmp_path / "saved", saved)
    unbroken = stepped(saved)
    for kind in KINDS:
        job = small(kind, is_keyed)
        try:
            report = ckpt.load(tmp_path / "saved", job, strict=False)
        except ckpt.CheckpointError as error:
            assert kind != saved_kind and "exclude=['optim']" in str(error)
            assert stepped(job) == stepped(small(kind, is_keyed))
        else:
            assert stepped(job) == unbroken or report.notes, kind


@pytest.mark.parametrize("is_keyed", [False, True], ids=["plain", "keyed"])
def test_a_bare_state_dict_of_another_kind_is_refused(tmp_path, is_keyed):
    stepped(saved := small("Adagrad", is_keyed))
    ckpt.save(tmp_path / "saved", {name: part.state_dict() for name, part in saved.items()})
    with pytest.raises(ckpt.CheckpointError, match="saved by another kind of optimizer, and Adam cannot go on"):
        ckpt.load(tmp_path / "saved", small("Adam", is_keyed))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("dense", ["adam", "momentum", "sparse_adam"])
@pytest.mark.parametrize("holder", ["plain", "combined"])
def test_a_load_within_an_evaluation(tmp_path, holder, dense, mode):
    point = Point(dense=dense, holder=holder, wrapper="attributes")
    unbroken = Job(point).train(range(2))
    ckpt.save(tmp_path / "saved", unbroken.state)
    job = Job(point, seed=1)
    with mode():
        ckpt.load(tmp_path / "saved", job.state)
    assert not grid.differences(job.train([2]).snapshot(), unbroken.train([2]).snapshot())


def test_a_model_that_was_built_under_inference_mode(tmp_path):
    ckpt.save(tmp_path / "saved", {"model": (saved := nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))})
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        ckpt.load(tmp_path / "saved", {"model": model})
    assert torch.equal(model[0].weight, saved[0].weight)


@pytest.mark.parametrize("rows", [4, 9])
@pytest.mark.parametrize("holder", ["plain", "keyed"])
@pytest.mark.parametrize("tables", ["unsharded", "embedding"])
def test_a_sparse_momentum_is_resized_with_its_table(tmp_path, tables, holder, rows):
    def build(rows):
        job = Job(Point(tables, dense="momentum", holder=holder, rows=rows))
        job.net.table("item").sparse = True
        return job

    saved = build(6).train(range(2))
    ckpt.save(tmp_path / "saved", saved.state)
    ckpt.load(tmp_path / "saved", (job := build(rows)).state, resize=True)
    want = torch.cat([saved.snapshot()["item.momentum_buffer"], torch.zeros(3, grid.DIM)])[:rows]
    assert torch.equal(job.snapshot()["item.momentum_buffer"], want)
    job.train([2])


@pytest.mark.parametrize("is_shared", [False, True], ids=["own_group", "shared_group"])
@pytest.mark.parametrize("is_keyed", [False, True], ids=["plain", "keyed"])
def test_an_excluded_parameter_keeps_its_rate_under_a_scheduler(tmp_path, is_keyed, is_shared):
    def build(rate):
        model = nn.Linear(3, 2)
        apart = [{"params": [model.weight], "lr": 10 * rate}, {"params": [model.bias]}]
        optimizer = optim.Adam(model.parameters() if is_shared else apart, rate)
        if is_keyed:
            optimizer = KeyedOptimizerWrapper(dict(model.named_parameters()), lambda _, inner=optimizer: inner)
        return {"model": model, "optim": optimizer, "schedule": lr_scheduler.LambdaLR(optimizer, lambda step: 1)}

    stepped(saved := build(0.5))
    ckpt.save(tmp_path / "saved", saved)
    report = ckpt.load(tmp_path / "saved", job := build(0.0), exclude=["model.bias"])
    bias = job["model"].bias.tolist()
    assert stepped(job)[1] == stepped(job)[1] == bias
    assert job["optim"].param_groups[0]["lr"] == (0.0 if is_shared else 5.0)
    assert [note.key for note in report.notes] == ["optim.state.weight"] * is_shared
