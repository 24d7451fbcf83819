"""An update beside requests: they see the old model or the new one, and a failure leaves the old one."""

import copy
import itertools
import tracemalloc
import warnings
from concurrent import futures
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import ckpt
from ckpt.core.text import MiB
from ckpt.live.tensors import LiveTensor
from ckpt.serving import load_model, update_model
from ckpt.storage.local import LocalStore
from ckpt.training.report import Report

pytestmark = pytest.mark.slow
KINDS = pytest.mark.parametrize("kind", ["delta", "whole"])


class Model(nn.Module):
    """Its output depends on a table, a dense weight, a scalar and extra state."""

    def __init__(self, device, rows=2000):
        super().__init__()
        table = EmbeddingBagConfig(rows, 64, "t", feature_names=["t"])
        self.sparse = nn.ModuleDict({"ebc": EmbeddingBagCollection([table], device=torch.device(device))})
        self.head = nn.Linear(64, 64)
        self.register_buffer("scale", torch.tensor(1.0))
        self.shift = 0

    def get_extra_state(self):
        return self.shift

    def set_extra_state(self, state):
        self.shift = state

    def forward(self):
        ids = KeyedJaggedTensor(["t"], torch.arange(2000), lengths=torch.ones(2000, dtype=torch.int32))
        return self.head(self.sparse["ebc"](ids).values()) * self.scale + self.shift


def serve(path, rows=2000):
    return load_model(Model("meta", rows), path, device="cpu")


def save_steps(folder, kind, rows=2000):
    """Saves the steps 0, 1 and 2. Each changes other rows."""
    model = Model("cpu", rows)
    for step in range(3):
        model.sparse["ebc"].embedding_bags["t"].weight.data[step::100] += 1
        model.head.weight.data[step] += 1
        model.scale += 1
        model.shift = step
        parent = folder / str(step - 1) if step and kind == "delta" else None
        ckpt.save(folder / str(step), {"model": model}, parent=parent)


@KINDS
def test_all_is_read_before_the_lock_and_changed_under_it(tmp_path, kind):
    save_steps(tmp_path, kind)
    served = serve(tmp_path / "0")
    old, new = served(), serve(tmp_path / "1")()
    events = []
    real_open = LocalStore.open

    def open_beside_a_request(*args):
        assert torch.equal(served(), old)
        events.append("read")
        return real_open(*args)

    @contextmanager
    def lock():
        assert torch.equal(served(), old)
        events.append("locked")
        yield
        assert torch.equal(served(), new)

    with mock.patch.object(LocalStore, "open", open_beside_a_request):
        report = update_model(served, tmp_path / "1", lock=lock())
    assert events[0] == "read" and events.index("locked") == len(events) - 1
    assert isinstance(report, Report) and report.path == str(tmp_path / "1")
    assert 0 < report.pause_seconds < report.seconds
    with pytest.raises(ckpt.CheckpointError, match="lock must be a context manager"):
        update_model(served, tmp_path / "2", lock=lock)


@KINDS
def test_a_failure_under_the_lock_is_undone(tmp_path, kind):
    save_steps(tmp_path, kind)
    served = serve(tmp_path / "0")
    old = served()

    def failing_once(owner, name, call):
        real, calls = getattr(owner, name), itertools.count()

        def fail_afterwards(*args):
            real(*args)
            if next(calls) == call:
                raise KeyboardInterrupt("planted")

        return mock.patch.object(owner, name, fail_afterwards)

    for place in [(LiveTensor, "put", 0), (LiveTensor, "put", 2), (Model, "set_extra_state", 0)]:
        with failing_once(*place), pytest.raises(KeyboardInterrupt, match="planted"):
            update_model(served, tmp_path / "1")
        assert torch.equal(served(), old)
    update_model(served, tmp_path / "2")
    assert torch.equal(served(), serve(tmp_path / "2")())


def test_a_warning_that_is_an_error_comes_before_the_change(tmp_path):
    save_steps(tmp_path, "whole")
    served = serve(tmp_path / "0")
    old = served()
    ckpt.save(tmp_path / "double", {"model": Model("cpu").double()})
    with warnings.catch_warnings(), pytest.raises(ckpt.CheckpointWarning, match="cast"):
        warnings.simplefilter("error", ckpt.CheckpointWarning)
        update_model(served, tmp_path / "double")
    assert torch.equal(served(), old)
    with pytest.warns(ckpt.CheckpointWarning):
        assert "model.head.weight" in update_model(served, tmp_path / "double").cast


def test_two_updates_take_turns(tmp_path):
    save_steps(tmp_path, "whole")
    served = copy.deepcopy(serve(tmp_path / "0"))
    old = served()
    second = []

    @contextmanager
    def lock():
        """Unless it waits its turn, the way back finds nothing to change."""
        second.append(pool.submit(update_model, served, tmp_path / "0"))
        assert futures.wait(second, timeout=0.3).not_done
        yield

    with futures.ThreadPoolExecutor(1) as pool:
        update_model(served, tmp_path / "1", lock=lock())
        second[0].result()
    assert torch.equal(served(), old)


def test_only_the_changed_rows_of_a_whole_checkpoint_are_held(tmp_path):
    rows = 200_000  # 13 MiB as int8
    save_steps(tmp_path, "whole", rows)
    served = serve(tmp_path / "0", rows)
    tracemalloc.start()
    try:
        update_model(served, tmp_path / "1", memory="2MiB", workers=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * MiB
    for key, value in serve(tmp_path / "1", rows).sparse.state_dict().items():
        assert torch.equal(served.sparse.state_dict()[key], value)


@KINDS
@pytest.mark.parametrize("later", [{"shift": 2, "seen": [torch.ones(2), (3, "a")], 7: {}}, {}, [1, {"a": 2}]])
def test_extra_state_may_be_a_container(tmp_path, kind, later):
    model = Model("cpu")
    model.shift = {"shift": 1}
    ckpt.save(tmp_path / "0", {"model": model})
    model.shift = later
    ckpt.save(tmp_path / "1", {"model": model}, parent=tmp_path / "0" if kind == "delta" else None)
    served = serve(tmp_path / "0")
    assert served.shift == {"shift": 1}
    report = update_model(served, tmp_path / "1")
    assert repr(served.shift) == repr(later)
    assert report.bytes > 0 and report.phases["switch"] == report.pause_seconds
