"""Statefuls, plain values and modules come back as they were saved, and no value changes in silence."""

import collections
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

import ckpt
import converters
from tests.training.routes import Proxy, Wrapper
from tests.training.statefuls import Holder, round_trip

Point = collections.namedtuple("Point", "x y")

# What was saved, and what the fresh Stateful has in its place.
VALUES = {
    "grown_tensor": (torch.tensor([0.5, 0.25]), torch.empty(0)),
    "tensor_of_another_dtype": (torch.tensor(0.75), torch.tensor(0)),
    "tensor_in_place_of_none": (torch.ones(2), None),
    "none_in_place_of_tensor": (None, torch.ones(2)),
    "tensor_that_is_trained": (torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)),
    "grown_list": ([torch.ones(1), torch.zeros(2)], [torch.zeros(1)]),
    "shrunk_list": ([torch.ones(1)], [torch.zeros(1), torch.zeros(1)]),
    "emptied_list": ([], [torch.zeros(1)]),
    "long_list": ([torch.tensor(index) for index in range(12)], []),
    "shrunk_dict": ({"a": 1}, {"a": 0, "b": 0}),
    "emptied_dict": ({}, {"a": torch.ones(1)}),
    "empty_dict_among_others": ({"offset": 5, "pending": {}, "queues": [{}, {}]}, {}),
    "ordered_dict": (collections.OrderedDict(oldest=1, middle=2, newest=3), collections.OrderedDict()),
    "another_order": ({"b": 1, "a": 2}, {"a": 0, "b": 0}),
    "counter": (collections.Counter("abb"), collections.Counter()),
    "default_dict": (collections.defaultdict(list, a=[1]), {}),
    "deque": (collections.deque([torch.ones(1)], maxlen=3), collections.deque()),
    "odd_keys": ({3: "a", (1, 2): "b", None: "c", 0.5: "d", "x.y": "e", "": "f"}, {}),
    "tuple_of_tensors": ((torch.ones(1), 2), ()),
    "set": ({1, 2}, set()),
    "python_rng": (random.Random(0).getstate(), None),
    "numpy_rng": (np.random.default_rng(0).bit_generator.state, {}),
    "names_of_weights": ({"a.weight": torch.ones(3), "b.weight": torch.ones(2)}, {}),
    "more_names_of_weights": ({"a.weight": torch.ones(3), "b.weight": torch.ones(2)}, {"a.weight": torch.zeros(3)}),
    "looks_like_an_optimizer": ({"state": {"reader": {"row": 3}, "0": {"row": 1}}}, {"state": {}}),
    "looks_like_a_grown_optimizer": ({"state": {"b": {"row": 3}}}, {"state": {"a": {"row": 0}}}),
    "keys_that_differ_in_wrappers": ({"module.a": 1, "a": 2}, {"a": 0}),
    "key_that_extends_another": ({"loss": 1, "loss.mean": 2, "auc.mean": 3}, {"loss": 0, "auc": 0}),
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_stateful_gets_what_it_has_saved(tmp_path, kind):
    saved, fresh = VALUES[kind]
    assert repr(round_trip(tmp_path, Holder(saved), Holder(fresh)).value) == repr(saved)


def test_numpy_integers_as_keys_find_their_values(tmp_path):
    saved = dict(zip(np.array([3, 7]), "ab"))
    assert round_trip(tmp_path, Holder(saved), Holder({})).value == {3: "a", 7: "b"}


@dataclasses.dataclass
class Statistics:
    mean: object
    counts: object
    dtype: object


@pytest.mark.parametrize("saved", [Statistics(torch.ones(2), np.arange(3), torch.float16), Point(torch.ones(1), 2)])
def test_an_object_needs_its_class_allowed(tmp_path, saved):
    with pytest.raises(ckpt.CheckpointError, match=r"it\.value"):
        round_trip(tmp_path, Holder(saved), Holder(None))
    assert repr(round_trip(tmp_path, Holder(saved), Holder(None), allow=[type(saved)]).value) == repr(saved)


def test_per_rank_state_survives_a_torch_file(tmp_path):
    position = {"file": 2, "row": 10}
    ckpt.save(tmp_path / "saved", {"position": ckpt.PerRank(position), "weight": torch.ones(2)})
    converters.convert(tmp_path / "saved", tmp_path / "one.pt")
    converters.convert(tmp_path / "one.pt", tmp_path / "back")
    state = {"position": ckpt.PerRank(None)}
    ckpt.load(tmp_path / "back", state)
    assert state["position"].value == position


class Recipe(nn.Module):
    def __init__(self, content):
        super().__init__()
        self.content = content

    def get_extra_state(self):
        return torch.tensor(list(self.content), dtype=torch.uint8)

    def set_extra_state(self, state):
        self.content = bytes(state.tolist())


class Upgraded(nn.Linear):
    _version = 2  # version 1 stored the weight transposed

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def used(module, batch):
    module(batch)
    return module


MODULES = {
    "extra_state_of_another_size": lambda: (Recipe(b"scale=0.5"), Recipe(b"none")),
    "buffers_that_a_hook_resizes": lambda: (
        used(PerChannelMinMaxObserver(), torch.randn(3, 2)),
        PerChannelMinMaxObserver(),
    ),
    "version_that_needs_no_upgrade": lambda: (Upgraded(2, 2), Upgraded(2, 2)),
    "lazy_module": lambda: (used(nn.LazyLinear(2), torch.ones(1, 3)), nn.LazyLinear(2)),
}


class OfTrainer:
    """Reaches its module through an object that is no Stateful."""

    def __init__(self, model):
        self.trainer = types.SimpleNamespace(model=model)

    def state_dict(self):
        return self.trainer.model.state_dict()

    def load_state_dict(self, state):
        self.trainer.model.load_state_dict(state)


HANDOVERS = {
    "object": lambda one: one,
    "wrapper": lambda one: Wrapper({"model": one}),
    "trainer": OfTrainer,
    "proxy": Proxy,
}


@pytest.mark.parametrize("route", HANDOVERS)
@pytest.mark.parametrize("kind", MODULES)
def test_a_module_gets_what_it_has_saved(tmp_path, kind, route):
    saved, fresh = MODULES[kind]()
    round_trip(tmp_path, HANDOVERS[route](saved), HANDOVERS[route](fresh))
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("route", HANDOVERS)
def test_an_older_version_is_upgraded(tmp_path, route):
    old = nn.Linear(2, 2)
    new = Upgraded(2, 2)
    round_trip(tmp_path, HANDOVERS[route](old), HANDOVERS[route](new))
    assert torch.equal(new.weight, old.weight.T)


@pytest.mark.parametrize("route", ["object", "wrapper", "trainer"])
def test_a_load_hook_renames_old_keys(tmp_path, route):
    old = nn.utils.weight_norm(nn.Linear(2, 2))
    new = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    round_trip(tmp_path, HANDOVERS[route](old), HANDOVERS[route](new))
    assert torch.equal(new.weight, old.weight)


def test_a_stateful_that_passes_on_a_module_s_state_dict_does_its_own_load(tmp_path):
    class Average(OfTrainer):
        loads = 0

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.loads += 1

    saved = Average(nn.Linear(2, 2))
    fresh = round_trip(tmp_path, saved, Average(nn.Linear(2, 2)))
    assert fresh.loads == 1
    assert torch.equal(fresh.trainer.model.weight, saved.trainer.model.weight)


@pytest.mark.parametrize("route", [*HANDOVERS, "state_dict"])
def test_a_parameter_of_another_shape_is_an_error(tmp_path, route):
    hand_over = HANDOVERS.get(route, nn.Module.state_dict)
    with pytest.raises(ckpt.CheckpointError, match=r"nothing was changed.*2x3 in the checkpoint"):
        round_trip(tmp_path, hand_over(nn.Linear(3, 2)), hand_over(nn.Linear(4, 2)))


@pytest.mark.parametrize(
    ("saved", "dtype"), [(5_000_000_000, torch.int32), (0.75, torch.int64), ([1, -1], torch.uint8), (2, torch.bool)]
)
def test_a_value_that_does_not_fit_is_an_error(tmp_path, saved, dtype):
    saved = torch.tensor(saved)
    with pytest.raises(ckpt.CheckpointError, match="'it'"):
        round_trip(tmp_path, saved, torch.zeros_like(saved, dtype=dtype))


@pytest.mark.parametrize("route", [*HANDOVERS, "state_dict"])
def test_tied_targets_whose_saved_values_differ_are_reported(tmp_path, route):
    hand_over = HANDOVERS.get(route, nn.Module.state_dict)
    saved = nn.Sequential(Upgraded(2, 2), Upgraded(2, 2))
    tied = nn.Sequential(Upgraded(2, 2), Upgraded(2, 2))
    tied[1].weight = tied[0].weight
    ckpt.save(tmp_path / "saved", {"model": hand_over(saved)})
    with pytest.warns(ckpt.CheckpointWarning, match="shares memory"):
        ckpt.load(tmp_path / "saved", {"model": hand_over(tied)})


@pytest.mark.parametrize("fresh", [nn.Linear(2, 2), Upgraded(2, 2), Holder(1), Holder({}), torch.ones(1), 0, {"a": 1}])
@pytest.mark.parametrize("saved", [{"other": 1}, {"it": {"net": nn.Linear(2, 2)}}], ids=["no_name", "other_keys"])
def test_a_lenient_load_that_restores_nothing_under_a_name_warns(tmp_path, saved, fresh):
    if "it" in saved and not isinstance(fresh, (nn.Module, dict)):
        saved = {"items": 1}
    ckpt.save(tmp_path / "saved", saved)
    with pytest.warns(ckpt.CheckpointWarning, match="it: the checkpoint has nothing for it"):
        ckpt.load(tmp_path / "saved", {"it": fresh}, strict=False)
