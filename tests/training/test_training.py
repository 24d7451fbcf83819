"""`save` and `load` in one process."""

import dataclasses
import os
import random
import shutil
import time

import numpy as np
import pytest
import torch
from torch import nn

import ckpt
import converters
from tests import stock
from tests.stock import FIXTURES, rand, write_dcp

pytestmark = pytest.mark.slow  # importing TorchRec alone takes seconds


def trained(seed, steps=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    state = {"model": model, "optim": optimizer, "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])}
    train(state, range(steps))
    return state


def train(state, steps):
    for step in steps:
        state["optim"].zero_grad()
        state["model"](rand(5, 4, seed=step)).square().sum().backward()
        state["optim"].step()
        state["schedule"].step()


@pytest.mark.parametrize("writer", [ckpt.save, lambda path, state: stock.dcp.save(state, checkpoint_id=path)])
def test_a_fresh_adam_gets_its_state(tmp_path, writer):
    writer(tmp_path / "a", trained(0, steps=3))
    resumed = trained(1)
    ckpt.load(tmp_path / "a", resumed)
    train(resumed, range(3, 6))
    stock.assert_same(resumed["model"].state_dict(), trained(0, steps=6)["model"].state_dict())


def test_keys_and_values_are_those_of_dcp_save(tmp_path):
    state = {
        **trained(0, steps=1),
        "epoch": 5,
        "list": [rand(2), {"a": 1}],
        "bf16": rand(3).bfloat16(),
        "t": rand(3, 5).t(),
    }
    ckpt.save(tmp_path / "ours", state)
    stock.dcp.save(state, checkpoint_id=tmp_path / "stock")
    stock.assert_same(stock.read_dcp(tmp_path / "ours"), stock.read_dcp(tmp_path / "stock"))
    assert stock.read_metadata(tmp_path / "ours").planner_data == stock.read_metadata(tmp_path / "stock").planner_data


def test_plain_values_are_replaced(tmp_path):
    rng = np.random.RandomState(1).get_state()
    values = {"epoch": 5, "best": {"loss": 0.5, "at": [1, 2]}, "history": {"a.b": 1}, "py": random.Random(1).getstate()}
    kinds = (torch.float16, torch.Size([2]), torch.device("cpu"))
    ckpt.save(tmp_path / "a", {**values, "np": rng, "kinds": kinds, "pair": (rand(2), 1)})
    state = {"epoch": 0, "best": None, "history": {}, "py": None, "np": None, "kinds": None, "pair": None}
    ckpt.load(tmp_path / "a", state)
    assert {key: state[key] for key in values} == values and state["kinds"] == kinds
    assert np.array_equal(state["np"][1], rng[1]) and torch.equal(state["pair"][0], rand(2))


@pytest.mark.parametrize("rows", [12, 6])
def test_another_shape_is_refused_before_anything_changes(tmp_path, rows):
    ckpt.save(tmp_path / "a", {"first": rand(2), "epoch": 5, "bags.user.weight": rand(8, 4)})
    state = {"first": torch.zeros(2), "epoch": 0, "bags.user.weight": torch.zeros(rows, 4)}
    with pytest.raises(ckpt.CheckpointError, match=f"8x4 in the checkpoint and {rows}x4 here.*--resize user={rows}"):
        ckpt.load(tmp_path / "a", state, strict=False)
    assert not state["first"].any() and state["epoch"] == 0


@pytest.mark.parametrize("size", [2, 300_000])
def test_a_load_does_not_make_finite_weights_infinite(tmp_path, size):
    ckpt.save(tmp_path / "a", {"model": {"first": torch.ones(2), "w": torch.full((size,), -1e5)}})
    state = {"model": {"first": torch.zeros(2), "w": torch.zeros(size).half()}}
    with pytest.raises(ckpt.CheckpointError, match=r"'model\.w' would get the value -100000") as caught:
        ckpt.load(tmp_path / "a", state, strict=False)
    assert "partly overwritten" in str(caught.value) if size > 2 else not any(map(torch.any, state["model"].values()))


def test_strictness_and_the_report(tmp_path):
    ckpt.save(tmp_path / "a", {"model": {"w": rand(2), "old": rand(2)}, "optim": {"x": 1}})
    state = {"model": {"w": torch.zeros(2).half(), "new": torch.zeros(2)}}
    with pytest.raises(ckpt.CheckpointError, match=r"lacks model\.new.*nothing here takes model\.old "):
        ckpt.load(tmp_path / "a", state)
    with pytest.warns(ckpt.CheckpointWarning) as caught:
        report = ckpt.load(tmp_path / "a", state, strict=False)
    assert (report.missing, report.unused, report.cast) == (["model.new"], ["model.old", "optim.x"], ["model.w"])
    assert torch.equal(state["model"]["w"], rand(2).half()) and "float16" in str(caught[-1].message)
    with pytest.raises(ckpt.CheckpointError, match="cannot become int64"):
        ckpt.load(tmp_path / "a", {"model": {"w": torch.zeros(2).long()}}, strict=False)


def test_wrappers_in_keys(tmp_path):
    saved = {"model": {"module.a._orig_mod.w": rand(2)}, "optim": {"state": {"module.a.w": {"sum": rand(3)}}}}
    state = {"model": {"_orig_mod.a.w": torch.zeros(2)}, "optim": {"state": {"a.module.w": {"sum": torch.zeros(3)}}}}
    ckpt.load(write_dcp(tmp_path / "a", saved), state)
    assert [stock.bits(t) for t in stock.flat(state).values()] == [stock.bits(t) for t in stock.flat(saved).values()]
    with pytest.raises(ckpt.CheckpointError, match="collide"):
        ckpt.load(write_dcp(tmp_path / "b", {"module.w": rand(2), "_orig_mod.w": rand(2)}), {"w": torch.zeros(2)})


def test_param_groups_stored_whole_by_old_torch():
    state = {"optim": {"param_groups": [{"lr": 0.0, "betas": None}]}}
    ckpt.load(FIXTURES / "dcp-torch2.3", state, strict=False)
    assert state["optim"]["param_groups"] == [{"lr": 0.1, "betas": (0.9, 0.99)}]


def test_a_load_checks_crcs(tmp_path):
    folder = write_dcp(tmp_path / "a", {"w": rand(8)})
    stock.flip(folder / "__0_0.distcp", stock.bits(rand(8))[2])
    with pytest.raises(ckpt.CheckpointError, match=r"CRC.*partly overwritten"):
        ckpt.load(folder, {"w": torch.zeros(8)})


@dataclasses.dataclass
class Config:
    size: int


def test_save_never_writes_what_load_would_refuse(tmp_path):
    with pytest.raises(ckpt.CheckpointError, match=r"'config'.*Config.*allow="):
        ckpt.save(tmp_path / "a", {"config": Config(3)})
    assert not (tmp_path / "a").exists()
    ckpt.save(tmp_path / "a", {"config": Config(3)}, allow=[Config])
    ckpt.load(tmp_path / "a", state := {"config": None}, allow=[Config])
    assert state["config"] == Config(3)


def test_a_view_is_saved_as_its_values(tmp_path):
    view = torch.arange(1e6).view(1000, 1000)[:4, :4]
    ckpt.save(tmp_path / "a", {"view": view})
    assert sum(file.stat().st_size for file in (tmp_path / "a").glob("*.distcp")) < 1000
    assert torch.equal(stock.read_dcp(tmp_path / "a")["view"], view)


def resident_mib():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.long
def test_async_saves_hold_the_old_value_in_flat_memory(tmp_path):
    tensor, sizes = torch.zeros(10 << 20), []
    for step in range(10):
        future = ckpt.async_save(tmp_path / "a", {"t": tensor, "list": (log := [step])}, overwrite=True)
        tensor += 1
        log.append(-1)
        future.result()
        opened = ckpt.open(tmp_path / "a")
        assert opened["t"][-1] == step and opened["list"] == [step]
        sizes.append(resident_mib())
    assert sizes[-1] - sizes[1] < 30  # one copy is 40


def test_a_background_failure_is_raised_twice(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
        with pytest.raises(ckpt.CheckpointError, match="No space"):
            ckpt.async_save(tmp_path, {"t": rand(2)}).result()
    with pytest.raises(ckpt.CheckpointError, match="No space"):
        ckpt.save(tmp_path, {"t": rand(2)})
    ckpt.save(tmp_path, {"t": rand(2)})
    with pytest.raises(ckpt.CheckpointError, match="already exists"):
        ckpt.save(tmp_path, {"t": rand(2)})


def names(root):
    return sorted(path.name for path in root.iterdir())


def test_the_manager_keeps_the_last_and_every_kth(tmp_path, run):
    write_dcp(tmp_path / "step-1", {"step": 1})
    for other in ("step-2", "step-3-best"):
        (tmp_path / other).mkdir()
        (tmp_path / other / "notes.txt").touch()
    with ckpt.CheckpointManager(tmp_path, max_to_keep=2, keep_every=6) as manager:
        for step in range(4, 12):
            (manager.async_save if step % 2 else manager.save)(step, {"step": step})
    assert names(tmp_path) == ["step-1", "step-10", "step-11", "step-2", "step-3-best", "step-6"]
    listed = run("ls", tmp_path, "--json")["steps"]
    assert [(s["step"], s["complete"]) for s in listed] == [(1, True), (2, False), (6, True), (10, True), (11, True)]
    assert len(run("prune", tmp_path, "--keep", 1, "--dry-run", "--json")["removed"]) == 3 and len(names(tmp_path)) == 6
    run("prune", tmp_path, "--keep", 1)
    assert names(tmp_path) == ["step-11", "step-2", "step-3-best"]
    run("prune", tmp_path, "--keep", 0, code=2)


def test_the_manager_resumes_from_the_newest_complete_step(tmp_path, run):
    manager, state = ckpt.CheckpointManager(tmp_path / "root"), {"step": 0}
    assert manager.load(state) is None
    for step in (5, 10, 20, 30):
        manager.save(step, {"step": step})
    for step in (5, 20):
        for name in (".metadata", "ckpt.json"):
            (tmp_path / f"root/step-{step}" / name).unlink()
    next((tmp_path / "root/step-30").glob("*.distcp")).unlink()
    with pytest.warns(ckpt.CheckpointWarning) as caught:
        assert manager.load(state) == state["step"] == 10
    assert [str(warning.message)[:7] for warning in caught] == ["Step 30", "Step 20"]
    shutil.copytree(tmp_path / "root/step-5", tmp_path / "root/step-4")
    for file in (tmp_path / "root/step-4").iterdir():
        os.utime(file, (0, time.time() - 86400))
    run("prune", tmp_path / "root", "--keep", 1)  # step 5 may still be being written, and step 4 is abandoned
    assert names(tmp_path / "root") == ["step-10", "step-20", "step-30", "step-5"]
    manager.save(30, {"step": 31})
    assert manager.load(state) == 30 and state["step"] == 31


def test_integer_keys_stay_integers(tmp_path):
    model = torch.nn.Linear(2, 2)
    ckpt.save(tmp_path / "a", {"position": {0: 10, "1": 20}, "optim": torch.optim.Adagrad(model.parameters())})
    converters.reshard(tmp_path / "a", tmp_path / "b", ckpt.Topology(2))
    ckpt.load(tmp_path / "b", state := {"position": {}})
    converters.convert(tmp_path / "b", tmp_path / "c.pt")
    loaded = torch.load(tmp_path / "c.pt")
    assert state["position"] == loaded["position"] == {0: 10, "1": 20}
    assert list(loaded["optim"]["state"]) == [0, 1]


def test_arguments_in_the_wrong_place(tmp_path):
    ckpt.save(tmp_path / "step-1", state := {"a": 1})
    with pytest.raises(ckpt.CheckpointError, match="paths come first"):
        ckpt.save(state, tmp_path / "b")
    with pytest.raises(ckpt.CheckpointError, match="is one checkpoint"):
        ckpt.CheckpointManager(tmp_path / "step-1").load(state)
