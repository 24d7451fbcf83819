"""Plain values come back as `torch.load` would give them, from our own saves and from torch's files."""

import collections
import dataclasses
import enum
import typing

import numpy as np
import pytest
import torch

import ckpt
import converters
from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import UnsupportedError
from ckpt.formats.codecs.unpickle import resolve
from ckpt.formats.codecs.values import PickledValue
from ckpt.live.values import decode, encode
from ckpt.storage.location import locate


@dataclasses.dataclass
class Statistics:
    mean: object
    counts: object = None


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    value: object


class Pair(typing.NamedTuple):
    first: object
    second: object


class Color(enum.Enum):
    RED = 1


class Bag(dict):
    pass


class Doubling:
    """Computes with its tensor and its array while it is unpickled."""

    def __init__(self, tensor, array):
        self.__setstate__((tensor, array))

    def __getstate__(self):
        return self.tensor / 2, self.array / 2

    def __setstate__(self, state):
        self.tensor = state[0].mul(2)
        self.array = state[1] * 2

    def __repr__(self):
        return f"Doubling({self.tensor!r}, {self.array!r})"


class Packed(torch.Tensor):
    @staticmethod
    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    def __repr__(self):
        return f"Packed({self.codes!r})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        raise NotImplementedError(operation)


ALLOW = [Statistics, Slotted, Pair, Color, Bag, Doubling, Packed]
VALUES = {
    "dataclass": Statistics(torch.tensor([1.0, 2.0]), np.arange(6).reshape(2, 3).T),
    "slots": Slotted((torch.float16, torch.device("cuda", 1), torch.Size([2]), np.dtype("int16"), np.float32(2))),
    "named tuple": Pair(torch.arange(6).view(2, 3).t()[1:], np.array(["a", "bc"])),
    "setstate": Doubling(torch.ones(2), np.ones(2)),
    "keys": ({torch.bfloat16: 1, torch.device("cpu"): 2, Slotted(torch.int8): 3, Color.RED: 4}, {torch.int8}),
    "dict subclass": (Bag(a=torch.ones(1)), collections.deque([torch.tensor(True)], 3)),
    "parameters": (torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(1), requires_grad=False)),
    "odd tensors": (torch.tensor([1j]).conj(), torch.empty(0, 3), torch.ones(2).to(torch.float8_e5m2)),
    "sparse": torch.sparse_coo_tensor([[1, 1]], [[1.0], [2.0]], (3, 1), check_invariants=True),
    "wrapper": Packed(torch.tensor([1, -2], dtype=torch.int8)),
}


@pytest.fixture(params=["encoded", "torch file", "converted"])
def round_trip(request, tmp_path):
    def run(value):
        allow = resolve(ALLOW)
        if request.param == "encoded":
            return decode(PickledValue.of_bytes("key", encode("key", value, allow)), allow)
        path = tmp_path / "a.pt"
        torch.save({"key": value}, path)
        if request.param == "converted":
            converters.convert(path, tmp_path / "dcp", allow=ALLOW)
            path = tmp_path / "dcp"
        return decode(Checkpoint(locate(path), ALLOW).catalog.entries["key"], allow)

    return run


@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_as_it_was(round_trip, name):
    assert repr(round_trip(VALUES[name])) == repr(VALUES[name])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_compressed_sparse_tensor_comes_back(round_trip):
    loaded = round_trip((1, torch.eye(2).to_sparse_csr()))[1]
    assert loaded.layout == torch.sparse_csr and torch.equal(loaded.to_dense(), torch.eye(2))


def test_what_was_shared_is_shared(round_trip):
    shared = [torch.ones(2), np.ones(2), [1]]
    saved = Statistics(list(shared), Pair(tuple(shared), None))
    saved.itself = saved
    loaded = round_trip(saved)
    assert all(one is other for one, other in zip(loaded.mean, loaded.counts.first, strict=True))
    assert loaded.itself is loaded
    loaded.mean[0].resize_(5)
    loaded.mean[1][0] = 2


def test_open_gives_arrays_inside_an_allowed_class(tmp_path):
    torch.save({"key": Statistics(torch.arange(6).view(2, 3).t()[1:], torch.float16)}, tmp_path / "a.pt")
    loaded = ckpt.open(tmp_path / "a.pt", allow=[Statistics])["key"]
    assert loaded.mean.tolist() == [[1, 4], [2, 5]] and isinstance(loaded.mean, np.ndarray)
    assert loaded.counts == np.float16


def test_a_class_that_fails_does_not_make_a_file_damaged(tmp_path):
    torch.save({"key": VALUES["setstate"]}, tmp_path / "a.pt")
    with pytest.raises(UnsupportedError, match=r"'key'.*mul.*ckpt\.load"):
        ckpt.open(tmp_path / "a.pt", allow=[Doubling])["key"]


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Statistics(np.array([None])),
        lambda: Statistics(torch.nn.UninitializedParameter()),
        lambda: Statistics(torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.nn.ReLU(),
        lambda: lambda: None,
    ],
)
def test_what_cannot_be_read_back_is_refused_by_its_key(make):
    with pytest.raises(ckpt.CheckpointError, match="'my_key'") as caught:
        encode("my_key", make(), resolve(ALLOW))
    assert "damaged" not in str(caught.value)
