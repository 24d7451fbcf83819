"""A state dict's containers and `_metadata`: kept through every format, or else noted."""

import collections

import pytest
import torch

import converters
from ckpt.checkpoint.opened import Checkpoint
from ckpt.formats.restructure import structure_notes
from ckpt.storage.location import locate
from tests import stock
from tests.stock import assert_same, bits, rand


def test_a_torch_file_keeps_its_structure(tmp_path):
    values = {
        "ints": {0: "a", "1": -(2**70)},
        "empty": {},
        "odd": {(1, 2): 3},
        "torch": (torch.Size([2]), torch.bfloat16, torch.device("cuda", 1)),
        "python": (b"\xff", b"", {1}, 2j, None, bytearray(b"x"), collections.OrderedDict(a=1), float("inf")),
    }
    flat = rand(12)
    torch.save({**values, "views": [flat[:4], flat[4:].view(2, 4).t()], "pair": (flat[2:5], 1)}, tmp_path / "0.bin")
    converters.convert(tmp_path / "0.bin", tmp_path / "dcp")
    converters.convert(tmp_path / "0.bin", tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", weights_only=True)
    assert {key: loaded[key] for key in values} == values and torch.equal(loaded["views"][1], flat[4:].view(2, 4).t())
    assert torch.equal(loaded["pair"][0], flat[2:5]) and torch.equal(
        stock.read_dcp(tmp_path / "dcp")["pair"][0], flat[2:5]
    )


def network():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(), torch.nn.BatchNorm1d(2))


def described(node):
    """Types, order, attributes and values, in a form that can be compared."""
    if isinstance(node, torch.Tensor):
        return type(node), bits(node)
    if isinstance(node, dict):
        attributes = repr(getattr(node, "__dict__", None))
        return type(node), [(key, described(child)) for key, child in node.items()], attributes
    if isinstance(node, (list, tuple)):
        return type(node), [described(child) for child in node]
    return type(node), node


def converted(tmp_path, saved, **edits):
    torch.save(saved, tmp_path / "a.pt")
    notes = converters.convert(tmp_path / "a.pt", tmp_path / "b.pt", **edits).notes
    return torch.load(tmp_path / "b.pt", weights_only=True), [str(note) for note in notes]


SAVED = {
    "state dict": network().state_dict(),
    "nested": {"z": 1, "model": network().state_dict(), "none": torch.nn.ReLU().state_dict(), "e": [], "t": ()},
    "tuple": (network().state_dict(), 3, [rand(2), {}]),
    "inside a tuple": {"pair": (network().state_dict(), 1)},
    "list": [rand(1), rand(2)],
    "tensor": rand(2),
    "number": 3,
    "plain tuple": (1, 2),
    "tuple keys": {("user", 0): rand(2), None: 1, 0.5: rand(1)},
    "1 and its text": {1: rand(2), "1": rand(3)},
    "1 and its text, nested": {"a": {1: {"x": rand(2)}, "1": {"y": rand(3)}}, "b": 1},
    "integer keys": {0: rand(1), 1: rand(2)},
    "counter": {"milestones": collections.Counter({3: 1, 5: 2})},
    "the key value": {"value": rand(2)},
    "odd text": {"a\udc80": 1, "b\udc80": {"e": {}, "w": rand(1)}},
    "empty key": collections.OrderedDict({"": {"e": {}, "w": rand(1)}}),
    "empty dict": {},
    "empty state dict": torch.nn.ReLU().state_dict(),
    "empty list": [],
    "empty tuple": (),
}


@pytest.mark.parametrize("name", SAVED)
def test_torch_to_torch_changes_nothing(tmp_path, name):
    loaded, notes = converted(tmp_path, SAVED[name])
    assert described(loaded) == described(SAVED[name])
    assert notes == []


def test_metadata_follows_renames(tmp_path):
    wrapped = torch.nn.ModuleDict({"module": network()}).state_dict()
    saved = {"state_dict": wrapped, "epoch": 3}
    edits = {"include": ["state_dict"], "rename": ["state_dict=", "module="], "dtype": "float64"}
    loaded, _ = converted(tmp_path, saved, **edits)
    assert type(loaded) is collections.OrderedDict
    assert loaded._metadata == network().state_dict()._metadata
    network().load_state_dict(loaded)


def test_metadata_follows_a_module_that_moves(tmp_path):
    loaded, notes = converted(tmp_path, network().state_dict(), rename=["2=head.norm"], exclude=["0.bias"])
    assert loaded._metadata["head.norm"] == {"version": 2} and "2" not in loaded._metadata
    assert loaded._metadata["0"] == loaded._metadata["1"] == loaded._metadata[""] == {"version": 1}
    assert notes == []


def test_what_torch_to_torch_cannot_keep_is_noted(tmp_path):
    tagged = rand(2)
    tagged.unit = "m"
    saved = {
        "p": torch.nn.Parameter(rand(2)),
        "tagged": tagged,
        "state": collections.defaultdict(dict, a=rand(1)),
        "layers": [rand(1), rand(2)],
    }
    loaded, notes = converted(tmp_path, saved, exclude=["layers.0"])
    assert_same(stock.flat(loaded), {"p": rand(2), "tagged": rand(2), "state.a": rand(1), "layers.1": rand(2)})
    assert notes == [
        "changed: p: it is a plain tensor now, without the class Parameter",
        "changed: tagged: it is a plain tensor now, without the attribute unit",
        "changed: state: the defaultdict became a dict",
        "changed: layers: the list became a dict",
    ]


def with_attribute():
    state = network().state_dict()
    state.unit = "m"
    return state


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        (torch.nn.Linear(2, 2).state_dict(), None),
        ({"model": network().state_dict()}, None),
        ({"model": with_attribute()}, "skipped: model: the dict is written without the attribute unit"),
        ({"a\udc80": network().state_dict()}, "skipped: a\\udc80: the dict is written without the class OrderedDict"),
        (rand(2), "changed: value: "),
    ],
)
def test_other_formats_note_the_structure_that_matters(tmp_path, saved, wanted):
    torch.save(saved, tmp_path / "a.pt")
    source = Checkpoint(locate(tmp_path / "a.pt")).source
    notes = [str(note)[: len(wanted or "")] for note in structure_notes(source.catalog, source)]
    assert notes == ([wanted] if wanted else [])


@pytest.mark.parametrize("name", ["state dict", "nested", "tuple", "integer keys", "counter", "empty state dict"])
def test_the_structure_comes_back_from_dcp(tmp_path, name):
    torch.save(SAVED[name], tmp_path / "a.pt")
    converters.convert(tmp_path / "a.pt", tmp_path / "dcp")
    converters.convert(tmp_path / "dcp", tmp_path / "b.pt")
    assert described(torch.load(tmp_path / "b.pt", weights_only=True)) == described(SAVED[name])


@pytest.mark.parametrize("name", ["dcp", "b.safetensors"])
def test_versions_stay_in_the_manifest_and_follow_renames(tmp_path, name):
    torch.save({"model": network().state_dict(), "head": torch.nn.Linear(1, 1).state_dict()}, tmp_path / "a.pt")
    converters.convert(tmp_path / "a.pt", tmp_path / name)
    converters.convert(tmp_path / name, tmp_path / "c", to="dcp", rename=["model=net", "2=norm"])
    containers = Checkpoint(locate(tmp_path / "c")).catalog.containers
    assert {key: record.versions for key, record in containers.items()} == {"net": {"norm": {"version": 2}}, "head": {}}
