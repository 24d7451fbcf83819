"""Deltas in one process: what is stored, and what every reader makes of it."""

import random
import shutil
import tracemalloc
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

import ckpt
import converters
from ckpt.core.text import MiB
from tests import stock
from tests.pretend_gpu import PretendGpu
from tests.stock import FIXTURES, WEIGHT, cut, write_dcp

ROWS = 70_000  # more than one band


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def touch(tensor, count, seed):
    rows = torch.randperm(len(tensor), generator=torch.Generator().manual_seed(seed))[:count]
    tensor[rows] += 1
    return rows


def assert_holds(path, state):
    loaded = {key: torch.zeros_like(value) for key, value in state.items()}
    ckpt.load(path, loaded)
    stock.assert_same(loaded, state)
    opened = ckpt.open(path)
    assert list(opened) == list(state)
    assert all(stock.bits(opened[key][...]) == stock.bits(value) for key, value in state.items())
    assert ckpt.verify(path).ok


@pytest.fixture
def chain(tmp_path):
    """`run/step-0` and three deltas, with what each holds."""
    table = torch.rand(ROWS, 8)
    states = []
    for step in range(4):
        touch(table, 500, step)
        states.append({WEIGHT: table.clone(), "bias": torch.rand(3)})
        parent = tmp_path / f"run/step-{step - 1}" if step else None
        ckpt.save(tmp_path / f"run/step-{step}", states[-1], parent=parent)
    return tmp_path / "run", states


def test_a_delta_stores_the_changed_rows_and_reads_as_a_whole(chain, tmp_path, run):
    root, states = chain
    for step, state in enumerate(states):
        assert_holds(root / f"step-{step}", state)
    assert stored_bytes(root / "step-3") < 500 * 34 + 12_000
    report = run("inspect", root / "step-3", "--json")
    assert report["parent"] == str(root / "step-2")
    assert report["tables"][0]["stored_share"] == 500 / ROWS
    assert "0.7%" in run("inspect", root / "step-3").output
    assert "complete, a delta of step-2" in run("ls", root).output

    run("convert", root / "step-3", tmp_path / "whole")
    run("reshard", root / "step-3", tmp_path / "cut", "--world-size", 3, "--sharding", "column_wise:2")
    for name in ("whole", "cut"):
        stock.assert_same(stock.read_dcp(tmp_path / name), states[3])
        run("diff", tmp_path / name, root / "step-3")
    run("diff", root / "step-2", root / "step-3", code=1)


@pytest.mark.parametrize("keys", [[WEIGHT], ["bias"], ["absent"]])
def test_stock_dcp_fails_on_a_delta(chain, keys):
    root, states = chain
    state = {key: torch.zeros_like(states[0].get(key, torch.ones(1))) for key in keys}
    with pytest.raises((CheckpointException, KeyError), match="ckpt convert"):
        dcp.load(state, checkpoint_id=root / "step-1", planner=DefaultLoadPlanner(allow_partial_load=True))
    assert not any(value.any() for value in state.values())
    with pytest.raises(KeyError, match="ckpt convert"):
        dcp.FileSystemReader(root / "step-1").read_metadata()


def test_the_third_format_version_still_opens(run):
    want = torch.arange(640.0).reshape(20, 32)
    want[3] = -1
    want[17, 20] = -2
    folder = FIXTURES / "format-3/delta"
    assert stock.bits(ckpt.open(folder)[WEIGHT]) == stock.bits(want)
    assert run("inspect", folder, "--json")["tables"][0]["stored_share"] < 0.1
    run("verify", folder)


@pytest.mark.long_except("0-*", "1-*")
@pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])
@pytest.mark.parametrize("seed", range(6))
def test_any_tensors_and_edits(tmp_path, seed, on_device):
    gpu = PretendGpu()
    chance = random.Random(seed)
    torch.manual_seed(seed)
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool, torch.complex64]

    def fresh():
        shape = chance.choice([(900, 7), (900, 16), (300, 3, 5), (5000,), (2, 3000), (), (0, 4)])
        tensor = torch.randint(2, shape).to(chance.choice(dtypes))
        return tensor.t().contiguous().t() if tensor.dim() == 2 and chance.random() < 0.3 else tensor

    state = {f"t{number}": fresh() for number in range(8)}
    with ckpt.Checkpointer() as checkpointer:
        for step in range(5):
            for key, tensor in state.items():
                edit = chance.choice(["none", "element", "element", "swap", "all", "replace"])
                if edit == "replace":
                    state[key] = fresh()
                elif edit == "all":
                    tensor.copy_(torch.randint(2, tensor.shape))
                elif edit == "element" and tensor.numel():
                    index = tuple(chance.randrange(size) for size in tensor.shape)
                    tensor[index] = not tensor[index]
                elif edit == "swap" and tensor.dim() and len(tensor):
                    tensor[[0, -1]] = tensor[[-1, 0]]
            parent = tmp_path / str(chance.randrange(max(0, step - 2), step)) if step else None
            call = chance.choice([checkpointer.save, checkpointer.async_save])
            with gpu:
                gpu.adopt(state if on_device else {})
                call(tmp_path / str(step), state, parent=parent, memory=chance.choice([None, "1MiB"]))
            checkpointer.wait()
            assert_holds(tmp_path / str(step), state)


def test_changes_that_weaker_checks_would_miss(tmp_path):
    table = torch.ones(100, 16)
    table[4] = 0
    table[5] = torch.arange(16)
    ckpt.save(tmp_path / "a", {"t": table})
    table[3, [1, 3]] *= -1  # two sign bits
    table[4] = -0.0
    table[5, [0, 1]] = table[5, [1, 0]]
    table[6, 0] = float("nan")
    ckpt.save(tmp_path / "b", {"t": table}, parent=tmp_path / "a")
    assert_holds(tmp_path / "b", {"t": table})


def test_the_parent_is_read_only_without_hashes(tmp_path, read, monkeypatch):
    state = {"t": torch.rand(ROWS, 8)}
    manager = ckpt.CheckpointManager(tmp_path, full_every=9)
    manager.save(0, state)
    touch(state["t"], 10, 0)
    manager.save(1, state)
    assert sum(read) < MiB

    touch(state["t"], 10, 1)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", mock.Mock(side_effect=OSError("the disk is gone")))
        with pytest.raises(ckpt.CheckpointError, match="disk is gone"):
            manager.save(2, state)
    manager.save(3, state)
    assert sum(read) > state["t"].nbytes
    assert ckpt.inspect(tmp_path / "step-3").parent == str(tmp_path / "step-1")
    assert_holds(tmp_path / "step-3", state)


def test_async_save_stages_only_the_changed_rows(tmp_path):
    state = {"t": nn.Parameter(torch.rand(4 * ROWS, 32), requires_grad=False)}
    ckpt.save(tmp_path / "a", state)
    touch(state["t"], 1000, 0)
    want = {"t": state["t"].clone()}
    with ckpt.Checkpointer() as checkpointer:
        tracemalloc.start()
        checkpointer.async_save(tmp_path / "b", state, parent=tmp_path / "a", workers=1)
        state["t"].zero_()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        checkpointer.wait()
        assert not checkpointer._runner._idle_workspace[0].staging._pageable
        assert held < 8 * 4 * ROWS + 4 * MiB < state["t"].nbytes / 5
    assert_holds(tmp_path / "b", want)


@pytest.mark.parametrize("base", ["base", "base.pt", "base.safetensors"])
def test_convert_makes_a_delta_of_any_two_checkpoints(tmp_path, run, base):
    old = torch.rand(ROWS, 8)
    new = old.clone()
    new[touch(new, 300, 0)[:100], :4] = 7
    if base == "base":
        write_dcp(tmp_path / base, {WEIGHT: cut(old, 0, [ROWS - 5, 5]), "gone": torch.ones(2)})
    else:
        (torch.save if base.endswith("pt") else save_file)({WEIGHT: old}, tmp_path / base)
    write_dcp(tmp_path / "new", {WEIGHT: cut(new, 1, [4, 4]), "added": torch.ones(2000)})
    run("convert", tmp_path / "new", tmp_path / "delta", "--parent", tmp_path / base, "--dry-run")
    assert run("convert", tmp_path / "new", tmp_path / "delta", "--parent", tmp_path / base, "--json")["bytes"] < 20_000
    run("diff", tmp_path / "new", tmp_path / "delta")
    assert_holds(tmp_path / "delta", {WEIGHT: new, "added": torch.ones(2000)})
    assert ckpt.inspect(tmp_path / "delta").tables[0].column_blocks == (4, 4)

    # Stock writers have no id that could be trusted, so the parent is known by its content.
    old[0] += 1
    if base == "base":
        shutil.rmtree(tmp_path / base)
        write_dcp(tmp_path / base, {WEIGHT: cut(old, 0, [ROWS - 5, 5]), "gone": torch.ones(2)})
    else:
        (torch.save if base.endswith("pt") else save_file)({WEIGHT: old}, tmp_path / base)
    with pytest.raises(ckpt.CheckpointError, match="has been replaced"):
        ckpt.open(tmp_path / "delta")


def test_a_delta_composes_with_edits(chain, tmp_path):
    root, _ = chain
    for step in (0, 3):
        converters.convert(root / f"step-{step}", tmp_path / f"int8-{step}", quantize="int8")
    result = converters.convert(root / "step-3", tmp_path / "delta", quantize="int8", parent=tmp_path / "int8-0")
    assert result.bytes < 1500 * 15
    assert ckpt.diff(tmp_path / "delta", tmp_path / "int8-3").equal
    with pytest.raises(ckpt.CheckpointError, match="A delta is a DCP folder"):
        converters.convert(root / "step-3", tmp_path / "delta.pt", parent=root / "step-0")


def test_checkpoints_of_several_folders(tmp_path):
    model = {"t": torch.rand(ROWS, 8)}
    optimizer = {"sum": torch.rand(ROWS, 8)}
    for step in range(3):
        touch(model["t"], 10, step)
        for name, state in (("model", model), ("optimizer", optimizer)):
            parent = tmp_path / f"run/step-{step - 1}" / name if step else None
            ckpt.save(tmp_path / f"run/step-{step}" / name, state, parent=parent)
    assert ckpt.prune(tmp_path / "run", keep=1).removed == []
    assert_holds(tmp_path / "run/step-2", {"model.t": model["t"], "optimizer.sum": optimizer["sum"]})
    with pytest.raises(ckpt.CheckpointError, match="would be lost"):
        ckpt.save(tmp_path / "run/step-1/model", model, overwrite=True)

    converters.convert(tmp_path / "run/step-2", tmp_path / "delta", parent=tmp_path / "run/step-0")
    converters.convert(tmp_path / "delta", tmp_path / "whole")
    stock.assert_same(stock.read_dcp(tmp_path / "whole/model"), model)


def flip_a_bit(folder):
    file = max(folder.glob("*.distcp"), key=lambda file: file.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("fate", ["removed", "replaced", "lost a file", "lost its metadata", "its own child"])
def test_a_lost_parent_is_named(chain, tmp_path, run, fate):
    root, states = chain
    parent = root / "step-1"
    shutil.copytree(parent, tmp_path / "backup")
    if fate.startswith("lost"):
        next(parent.glob("*.distcp" if "file" in fate else ".metadata")).unlink()
    else:
        shutil.rmtree(parent)
    if fate == "replaced":
        ckpt.save(parent, states[1])
    if fate == "its own child":
        shutil.copytree(root / "step-2", parent)

    for call in (
        ckpt.open,
        lambda path: ckpt.load(path, states[0]),
        lambda path: converters.convert(path, tmp_path / "x"),
    ):
        with pytest.raises(ckpt.CheckpointError, match=r"its parent .*step-1"):
            call(root / "step-3")
    assert any("step-1" in problem.file for problem in ckpt.verify(root / "step-3").problems)
    assert any(note.kind == "damaged" and "step-1" in note.message for note in ckpt.inspect(root / "step-3").notes)
    assert [step.status for step in ckpt.ls(root).steps][-2:] == ["incomplete", "incomplete"]
    with pytest.warns(ckpt.CheckpointWarning, match="passed over"):
        assert ckpt.CheckpointManager(root).load(states[0]) == (1 if fate == "replaced" else 0)
    with pytest.raises(ckpt.CheckpointError, match="already exists"):
        ckpt.save(root / "step-3", states[0])

    shutil.rmtree(parent, ignore_errors=True)
    shutil.copytree(tmp_path / "backup", parent)
    assert_holds(root / "step-3", states[3])


@pytest.mark.parametrize("step", [0, 2, 3])
def test_a_flipped_bit_anywhere_in_the_chain_is_found(chain, step):
    root, states = chain
    flip_a_bit(root / f"step-{step}")
    with pytest.raises(ckpt.CheckpointError, match=f"step-{step}.* is corrupt"):
        ckpt.load(root / "step-3", states[0])
    assert [f"step-{step}" in problem.file for problem in ckpt.verify(root / "step-3").problems] == [True]


def test_verify_proves_the_assembled_values(tmp_path, monkeypatch):
    """The parent is sound and has the right id, but other values."""
    monkeypatch.setattr("ckpt.training.saving.beginning.new_save_id", lambda: "1" * 15)
    state = {"t": torch.rand(1000, 8)}
    ckpt.save(tmp_path / "a", state)
    ckpt.save(tmp_path / "b", state, parent=tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    ckpt.save(tmp_path / "a", {"t": state["t"].flip(0)})
    (problem,) = ckpt.verify(tmp_path / "b").problems
    assert problem.keys == ["t"] and "not the ones that it was saved with" in problem.problem


def test_a_run_can_be_moved_and_reached_by_links(chain, tmp_path):
    root, states = chain
    moved = root.rename(tmp_path / "moved")
    (tmp_path / "latest").symlink_to(moved / "step-3")
    assert_holds(tmp_path / "latest", states[3])
    ckpt.save(moved / "step-4", states[0], parent=tmp_path / "latest")
    (tmp_path / "latest").unlink()
    assert_holds(moved / "step-4", states[0])


def test_no_job_replaces_a_parent(chain, tmp_path, run):
    root, states = chain
    ckpt.save(tmp_path / "other", states[0])
    calls = [
        lambda: ckpt.save(root / "step-1", states[0], overwrite=True),
        lambda: converters.convert(tmp_path / "other", root / "step-0", overwrite=True),
        lambda: ckpt.sync(tmp_path / "other", root / "step-2", overwrite=True),
    ]
    for call in calls:
        with pytest.raises(ckpt.CheckpointError, match="would be lost with it"):
            call()
    with pytest.raises(ckpt.CheckpointError, match="The source is never changed"):
        ckpt.save(root / "step-3", states[0], parent=root / "step-3", overwrite=True)
    assert_holds(root / "step-3", states[3])
    ckpt.save(root / "step-3", states[0], parent=root / "step-1", overwrite=True)
    assert_holds(root / "step-3", states[0])


def test_the_manager_goes_on_with_its_chain(root):
    state = {"t": torch.rand(2000, 8)}

    def parents():
        return {step.step: step.parent and int(step.parent.rpartition("-")[2]) for step in ckpt.ls(root).steps}

    def train(steps, resume_from=None):
        with ckpt.CheckpointManager(root, full_every=3, max_to_keep=2) as manager:
            manager.load(state, step=resume_from)
            for step in steps:
                touch(state["t"], 20, step)
                manager.async_save(step, state)
        assert_holds(f"{root}/step-{steps[-1]}", state)

    train([1, 2])
    train([3, 4])
    assert parents() == {1: None, 2: 1, 3: 2, 4: None}
    train([5, 6])
    assert parents() == {4: None, 5: 4, 6: 5}
    train([7, 8], resume_from=4)
    assert parents() == {4: None, 5: 4, 6: 5, 7: 4, 8: 7}  # 5 and 6 are abandoned, and stay


def test_sync_copies_ancestors_first_and_keeps_them(chain, root, tmp_path):
    source, states = chain
    assert ckpt.sync(source, root, keep=1, dry_run=True).copied == [f"{root}/step-{step}" for step in range(4)]
    assert ckpt.sync(source, root, keep=1).copied == [f"{root}/step-{step}" for step in range(4)]
    assert_holds(f"{root}/step-3", states[3])
    ckpt.save(source / "step-4", states[0], parent=source / "step-1")
    assert ckpt.sync(source, root, keep=1).removed == [f"{root}/step-2", f"{root}/step-3"]
    assert_holds(f"{root}/step-4", states[0])

    ckpt.sync(f"{root}/step-4", tmp_path / "back/step-4")
    assert_holds(tmp_path / "back/step-4", states[0])
    with pytest.raises(ckpt.CheckpointError, match=r"its parent must be at .*elsewhere/step-1"):
        ckpt.sync(f"{root}/step-4", tmp_path / "elsewhere/copy")
    assert not (tmp_path / "elsewhere").exists()


def test_retention_keeps_what_any_delta_in_the_run_needs(chain):
    root, states = chain
    converters.convert(root / "step-3", root / "best", parent=root / "step-1")
    ckpt.save(root / "step-9", states[0])
    result = ckpt.prune(root, keep=1)
    assert result.removed == [str(root / "step-2"), str(root / "step-3")]
    assert_holds(root / "best", states[3])


def test_a_parent_in_another_store_is_refused(chain):
    root, states = chain
    with pytest.raises(ckpt.CheckpointError, match="in one bucket"):
        ckpt.save("memory://elsewhere/delta", states[0], parent=root / "step-0")


def test_a_long_chain_takes_linear_time_to_list(tmp_path, read):
    state = {"t": torch.rand(600, 2)}
    for step in range(30):
        ckpt.save(tmp_path / f"step-{step}", state, parent=tmp_path / f"step-{step - 1}" if step else None)
    read.clear()
    assert all(step.complete for step in ckpt.ls(tmp_path).steps)
    assert len(read) <= 3 * 30


def test_a_sibling_folder_does_not_pass_for_the_parent(tmp_path):
    states = {name: {WEIGHT: torch.rand(600, 8)} for name in ("model", "ema")}
    for name, state in states.items():
        ckpt.save(tmp_path / "saved" / name, state)
    converters.convert(tmp_path / "saved", tmp_path / "base")  # one job, and so one save id, for both
    ckpt.save(tmp_path / "delta", states["ema"], parent=tmp_path / "base/ema")
    assert_holds(tmp_path / "delta", states["ema"])
    shutil.rmtree(tmp_path / "base/ema")
    shutil.copytree(tmp_path / "base/model", tmp_path / "base/ema")
    with pytest.raises(ckpt.CheckpointError, match="replaced by another save"):
        ckpt.load(tmp_path / "delta", states["ema"])


@pytest.mark.parametrize("view", [lambda flat: flat[64:], lambda flat: flat[:64].T], ids=["offset", "strides"])
def test_another_view_of_its_storage_does_not_pass_for_the_parent(tmp_path, view):
    flat = torch.rand(128, 64)
    state = {"t": flat[:64]}
    torch.save(state, tmp_path / "base.pt")
    ckpt.save(tmp_path / "delta", state, parent=tmp_path / "base.pt")
    torch.save({"t": view(flat)}, tmp_path / "base.pt")
    with pytest.raises(ckpt.CheckpointError, match="replaced by another save"):
        ckpt.load(tmp_path / "delta", state)


@pytest.mark.parametrize("name", ["step-9/ema", "exports/2026/best/model"])
def test_retention_finds_a_delta_at_any_depth(chain, name):
    root, states = chain
    ckpt.save(root / "step-9", states[0])
    ckpt.save(root / name, states[3], parent=root / "step-1")
    assert ckpt.prune(root, keep=1).removed == [str(root / "step-2"), str(root / "step-3")]
    assert_holds(root / name, states[3])


def test_a_parent_is_not_replaced_while_its_own_parent_is_away(chain, tmp_path):
    root, states = chain
    (root / "step-0").rename(tmp_path / "away")
    with pytest.raises(ckpt.CheckpointError, match="would be lost with it"):
        ckpt.save(root / "step-1", states[0], overwrite=True)
    (tmp_path / "away").rename(root / "step-0")
    assert_holds(root / "step-3", states[3])


def test_a_numbered_part_is_not_replaced(tmp_path):
    state = {"t": torch.rand(600, 8)}
    ckpt.save(tmp_path / "step-0/model_0", state)
    ckpt.save(tmp_path / "step-1/model_0", state, parent=tmp_path / "step-0/model_0")
    with pytest.raises(ckpt.CheckpointError, match="would be lost with it"):
        ckpt.save(tmp_path / "step-0/model_0", state, overwrite=True)


def test_a_watcher_copies_a_pruned_parent_again(chain, tmp_path):
    root, states = chain
    ckpt.save(root / "step-4", states[0])
    changes = [
        lambda: ckpt.save(root / "step-5", states[0]),
        lambda: ckpt.save(root / "step-6", states[1], parent=root / "step-4"),  # the job has gone back
        mock.Mock(side_effect=KeyboardInterrupt("by the test")),
    ]
    with mock.patch("ckpt.runs.sync.syncing.time") as clock, pytest.raises(KeyboardInterrupt, match="by the test"):
        clock.sleep = lambda _: changes.pop(0)()
        ckpt.sync(root, tmp_path / "copy", keep=1, watch=True)
    assert [step.step for step in ckpt.ls(tmp_path / "copy").steps] == [4, 6]
    assert_holds(tmp_path / "copy/step-6", states[1])


def test_the_manager_saves_whole_after_a_linked_step(tmp_path):
    state = {"t": torch.rand(600, 8)}
    ckpt.save(tmp_path / "pretrained", state)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/step-0").symlink_to(tmp_path / "pretrained")
    with ckpt.CheckpointManager(tmp_path / "run", full_every=5, mirror=tmp_path / "backup/run") as manager:
        manager.load(state)
        manager.save(1, state)
        manager.save(2, state)
    assert [bool(step.parent) for step in ckpt.ls(tmp_path / "backup/run").steps] == [False, False, True]
    assert_holds(tmp_path / "backup/run/step-2", state)
