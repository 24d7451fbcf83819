"""No name is special: renaming a child, a table or a top-level entry changes no result."""

import functools
import itertools
import random
import warnings
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torchrec.optim.keyed import KeyedOptimizerWrapper

import ckpt
from ckpt.tables.keys import KeyPairs
from samples.local_ranks import run_ranks
from tests.training import grid


def outcome(source, target, path, exclude):
    """Returns whether the load is refused, or else its counts and the job's values after one more step."""
    ckpt.save(path, grid.Job(source).train(range(2)).state)
    job = grid.Job(target, seed=1)
    try:
        report = ckpt.load(path, job.state, resize=True, exclude=[job.key_of(role) for role in exclude])
    except ckpt.CheckpointError:
        return "refused", job.snapshot()
    counts = [len(report.missing), len(report.unused), len(report.left_out)]
    return (sorted(note.kind for note in report.notes), counts), job.train([2]).snapshot()


def compare(seeds, folder, sharded):
    warnings.simplefilter("ignore", ckpt.CheckpointWarning)
    for seed in seeds:
        draw = random.Random(seed)
        source = grid.draw(draw, sharded)
        same = {} if sharded else {"tables": source.tables, "tied": source.tied}
        target = grid.draw(draw, sharded, dense=source.dense, wrapper=source.wrapper, rows=draw.choice([6, 9]), **same)
        exclude = draw.choice([(), (), ("user",), ("head",)])
        names = grid.draw_names(draw)
        usual = outcome(source, target, folder / f"usual-{seed}", exclude)
        renamed = outcome(replace(source, names=names), replace(target, names=names), folder / f"{seed}", exclude)
        assert renamed[0] == usual[0], (seed, source, target, names)
        assert not grid.differences(renamed[1], usual[1]), (seed, source, target, names)


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 200), marks=pytest.mark.long)])
def test_renaming_changes_no_load(tmp_path, seeds):
    compare(seeds, tmp_path, sharded=False)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 40), marks=pytest.mark.long)])
def test_renaming_changes_no_sharded_load(tmp_path, seeds):
    run_ranks(2, compare, seeds, tmp_path, True)


class Shifted(nn.Module):
    """It has both `bias` and `module.bias`."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(2))
        self.module = nn.Linear(2, 2)

    def forward(self, values):
        return self.module(values) + 3 * self.bias


WRAPPERS = {
    "none": lambda model: model,
    "parallel": lambda model: nn.ModuleDict({"module": model}),
    "compiled": lambda model: nn.ModuleDict({"_orig_mod": nn.ModuleDict({"module": model})}),
}


def shifted_job(wrapper, is_keyed):
    inner = Shifted()
    model = WRAPPERS[wrapper](inner)
    adam = torch.optim.Adam(model.parameters())
    optimizer = KeyedOptimizerWrapper(dict(model.named_parameters()), lambda _: adam) if is_keyed else adam
    return inner, adam, {"model": model, "optim": optimizer}


@pytest.mark.filterwarnings("error::ckpt.CheckpointWarning")
@pytest.mark.parametrize("is_keyed", [False, True])
@pytest.mark.parametrize(("saved_as", "loaded_as"), itertools.product(WRAPPERS, repeat=2))
def test_keys_that_differ_only_in_a_child_called_module_stay_apart(tmp_path, saved_as, loaded_as, is_keyed):
    saved, saved_adam, state = shifted_job(saved_as, is_keyed)
    saved(torch.ones(1, 2)).sum().backward()
    state["optim"].step()
    ckpt.save(tmp_path / "a", state)
    loaded, adam, state = shifted_job(loaded_as, is_keyed)
    ckpt.load(tmp_path / "a", state)
    for want, got in zip(saved.parameters(), loaded.parameters()):
        assert torch.equal(got, want)
        assert torch.equal(adam.state[got]["exp_avg"], saved_adam.state[want]["exp_avg"])


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (["module.w", "_orig_mod.w"], ["w"]),
        (["module.w"], ["w", "_orig_mod.w"]),
        (["a.module.w", "module.a.w"], ["a.w"]),
    ],
)
def test_a_pair_that_is_not_unique_is_refused(saved, live):
    with pytest.raises(ckpt.CheckpointError, match="collide"):
        KeyPairs(saved, live).saved_key(live[0])


def layers(count):
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))


@pytest.mark.parametrize("name", ["model", *grid.AWKWARD_NAMES])
def test_a_top_level_name_is_never_a_wrapper(tmp_path, name):
    ckpt.save(tmp_path / "step-1", {name: nn.ModuleDict({"encoder": layers(2)}), "step": 1})
    with pytest.raises(ckpt.CheckpointError, match="nothing here takes"):
        ckpt.load(tmp_path / "step-1", {name: nn.ModuleDict({"encoder": layers(1)})})
    with pytest.raises(ckpt.CheckpointError, match=r"it lacks encoder\.0\.weight"):
        ckpt.load(tmp_path / "step-1", {"encoder": layers(2)})
    ckpt.save(tmp_path / "step-2", {"encoder": layers(2), "step": 2})
    ckpt.prune(tmp_path, keep=1)
    assert (tmp_path / "step-1").exists()


@dataclass(slots=True)
class Slot:
    value: object


def nested(value, depth):
    return value if not depth else nested(Slot(value), depth - 1)


HIDDEN = []


def in_a_global(optimizer):
    HIDDEN[:] = [optimizer]
    return lambda: HIDDEN[0]


def through(holder, find):
    return functools.partial(find, holder)


HIDING_PLACES = {
    "slot": lambda optimizer: through(Slot(optimizer), lambda slot: slot.value),
    "closure": lambda optimizer: lambda: optimizer,
    "long dict": lambda optimizer: through({**dict.fromkeys(range(5000), 1.5), "it": optimizer}, lambda d: d["it"]),
    "long list": lambda optimizer: through([[n] for n in range(500)] + [[optimizer]], lambda items: items[-1][0]),
    "deep": lambda optimizer: through(nested(optimizer, 12), lambda slot: unnested(slot)),
}


def unnested(value):
    return unnested(value.value) if isinstance(value, Slot) else value


class Hiding:
    def __init__(self, find):
        self.find = find

    def state_dict(self):
        return self.find().state_dict()

    def load_state_dict(self, state):
        self.find().load_state_dict(state)


def keyed(rate):
    return KeyedOptimizerWrapper(dict(layers(1).named_parameters()), lambda weights: torch.optim.Adagrad(weights, rate))


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_the_rate_resumes_wherever_a_wrapper_keeps_its_optimizer(tmp_path, place):
    hide = HIDING_PLACES[place]
    assert not ckpt.save(tmp_path / "a", {"app": Hiding(hide(keyed(0.5)))}).notes
    ckpt.load(tmp_path / "a", {"app": Hiding(hide(resumed := keyed(0.1)))})
    assert resumed.param_groups[0]["lr"] == 0.5


def test_a_keyed_optimizer_that_is_not_found_is_reported(tmp_path):
    with pytest.warns(ckpt.CheckpointWarning, match="lacks its rates"):
        ckpt.save(tmp_path / "hidden", {"app": Hiding(in_a_global(keyed(0.5)))})
    (note,) = ckpt.save(tmp_path / "bare", {"optim": keyed(0.5).state_dict()}).notes
    assert (note.kind, note.key) == ("partial", "optim")


def test_a_search_that_stops_at_its_limit_is_reported(tmp_path):
    items = [[n] for n in range(30_000)]
    items[15_000] = [layers(1)]
    find = through(items, lambda items: items[15_000][0])
    with pytest.warns(ckpt.CheckpointWarning, match="too many objects"):
        ckpt.save(tmp_path / "a", {"app": Hiding(find)})
