"""`sync` and the mirror end with the run's current steps, whatever has happened on either side."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckpt
from ckpt.core.errors import StorageError
from ckpt.runs.steps.health import record_failure
from ckpt.runs.sync import copier
from ckpt.storage.local import LocalStore
from ckpt.storage.location import locate
from tests import stock
from tests.runs.test_sync import files, steps
from tests.stock import rand, write_dcp


def state_at(step, value=None):
    table = torch.zeros(600, 8)
    table[step] = step if value is None else value
    return {"t": table}


def train(root, numbers, **options):
    with ckpt.CheckpointManager(root, **options) as manager:
        resumed = manager.load(state_at(0))
        for step in numbers:
            manager.save(step, state_at(step))
    return resumed


def held(root):
    return sorted(name for name in locate(root).children() if not name.startswith("."))


def data_file(step):
    return max(Path(step).glob("*.distcp"), key=lambda file: file.stat().st_size)


def rot(step):
    """Flips a bit, and keeps the file's times as a failing disk does."""
    file = data_file(step)
    before = file.stat()
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def rot_and_record(step):
    rot(step)
    record_failure(locate(step), "It has rotted.", {})


DAMAGE = {
    "lost step": shutil.rmtree,
    "lost file": lambda step: data_file(step).unlink(),
    "short file": lambda step: data_file(step).write_bytes(b"x"),
    "lost metadata": lambda step: (step / ".metadata").unlink(),
    "bad metadata": lambda step: (step / ".metadata").write_bytes(b"\x80\x04nonsense"),
    "rot": rot_and_record,
    "claim": lambda step: (step / ".ckpt-claim").write_bytes(b"x"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_copy_is_mended(tmp_path, damage):
    root, mirror = tmp_path / "run", tmp_path / "mirror"
    with ckpt.CheckpointManager(root, mirror=mirror, full_every=3) as manager:
        for step in (1, 2, 3):
            manager.save(step, state_at(step))
            manager.wait()
        DAMAGE[damage](mirror / "step-1")
        manager.save(4, state_at(4))
    assert files(mirror) == files(root)
    DAMAGE[damage](mirror / "step-1")
    ckpt.sync(root, mirror)
    assert files(mirror) == files(root)


@pytest.mark.parametrize("damage", ["lost file", "bad metadata", "rot"])
def test_a_damaged_source_does_not_replace_its_sound_copy(tmp_path, damage):
    ckpt.sync(steps(tmp_path / "run", 1), tmp_path / "copy")
    before = files(tmp_path / "copy")
    DAMAGE[damage](tmp_path / "run/step-1")
    result = ckpt.sync(tmp_path / "run", tmp_path / "copy", overwrite=True)
    assert files(tmp_path / "copy") == before
    assert "keeps its sound copy" in result.notes[0].message


def test_a_restart_with_nothing_to_train_uploads_the_last_step(tmp_path):
    options = {"mirror": tmp_path / "mirror", "max_to_keep": 2}
    train(tmp_path / "run", [1, 2], **options)
    train(tmp_path / "run", [3, 4, 5])
    (tmp_path / "mirror/step-3").mkdir()  # an upload that was killed, and has been overtaken
    shutil.copy(data_file(tmp_path / "run/step-3"), tmp_path / "mirror/step-3")
    assert train(tmp_path / "run", [], **options) == 5
    assert held(tmp_path / "mirror") == held(tmp_path / "run") == ["step-4", "step-5"]


def test_sync_removes_a_killed_copy_once_it_is_idle(tmp_path):
    steps(tmp_path / "run", 1, 2)
    (tmp_path / "copy/step-1").mkdir(parents=True)
    begun = shutil.copy(data_file(tmp_path / "run/step-1"), tmp_path / "copy/step-1")
    shutil.rmtree(tmp_path / "run/step-1")
    ckpt.sync(tmp_path / "run", tmp_path / "copy")
    assert held(tmp_path / "copy") == ["step-1", "step-2"]
    os.utime(begun, (1, 1))
    ckpt.sync(tmp_path / "run", tmp_path / "copy")
    assert held(tmp_path / "copy") == ["step-2"]


def test_an_old_disk_sends_nothing_stale(tmp_path, monkeypatch):
    options = {"mirror": tmp_path / "mirror", "max_to_keep": 3}
    train(tmp_path / "a", [1, 2], **options)
    ckpt.save(tmp_path / "a/step-3", state_at(3, -1))
    train(tmp_path / "b", [3, 4], **options)
    theirs = files(tmp_path / "mirror/step-3")
    sent, copy = [], copier.Copier.copy
    monkeypatch.setattr(copier.Copier, "copy", lambda *args, **more: sent.append(args[3]) or copy(*args, **more))
    assert train(tmp_path / "a", [5], **options) == 4
    assert held(tmp_path / "mirror") == ["step-3", "step-4", "step-5"]
    assert files(tmp_path / "mirror/step-3") == theirs and "step-1" not in sent


def test_the_mirror_has_a_retention_of_its_own(tmp_path):
    train(tmp_path / "a", range(1, 6), mirror=tmp_path / "long", max_to_keep=1, mirror_keep=3)
    assert held(tmp_path / "a") == ["step-5"] and held(tmp_path / "long") == ["step-3", "step-4", "step-5"]
    train(tmp_path / "b", range(1, 4), mirror=tmp_path / "short", mirror_keep=1)
    assert len(held(tmp_path / "b")) == 3 and held(tmp_path / "short") == ["step-3"]
    with pytest.raises(ckpt.CheckpointError, match="Give mirror="):
        ckpt.CheckpointManager(tmp_path, mirror_keep=1)


def test_an_old_step_that_has_rotted_does_not_stop_the_mirror(tmp_path):
    train(tmp_path / "run", [1, 2])
    rot(tmp_path / "run/step-1")
    with pytest.warns(ckpt.CheckpointWarning, match="step-1 is damaged"):
        train(tmp_path / "run", [3], mirror=tmp_path / "mirror", max_to_keep=1, mirror_keep=5)
    assert held(tmp_path / "mirror") == ["step-2", "step-3"] and held(tmp_path / "run") == ["step-3"]


def test_an_older_step_is_sent_in_place_of_a_corrupt_one(tmp_path):
    train(tmp_path / "run", [1, 2])
    rot(tmp_path / "run/step-2")
    with pytest.raises(ckpt.CheckpointError, match="corrupt"):
        ckpt.sync(tmp_path / "run", tmp_path / "copy", keep=1)
    assert ckpt.verify(tmp_path / "copy/step-1").ok


@pytest.mark.long_except("local", "memory")
@pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")
def test_a_copy_follows_a_run_that_went_back(any_root, tmp_path):
    root = tmp_path / "run"
    with ckpt.CheckpointManager(root, full_every=9) as manager:
        for step in (1, 2, 3):
            manager.save(step, state_at(step))
        ckpt.sync(root, any_root)
        manager.load(state_at(0), step=1)
        manager.save(2, state_at(2, -2))
    before = files(any_root)
    assert len(ckpt.sync(root, any_root, keep=1, dry_run=True).copied) == 1 and files(any_root) == before
    assert len(ckpt.sync(root, any_root, keep=1).copied) == 1
    state = state_at(0)
    assert ckpt.CheckpointManager(any_root).load(state) == 2 and state["t"][2, 0] == -2
    assert ckpt.verify(f"{any_root}/step-3").ok
    assert not ckpt.sync(root, any_root, keep=1).copied


@pytest.mark.parametrize("full_every", [None, 2])
def test_the_job_may_prune_at_any_moment_of_a_sync(tmp_path, monkeypatch, full_every):
    train(tmp_path / "seed", [1, 2, 3], full_every=full_every)
    (tmp_path / "seed/step-3").rename(tmp_path / "next")
    listed = LocalStore.list
    for moment in range(0, 1000, 3):
        root, copy = tmp_path / f"run{moment}", tmp_path / f"copy{moment}"
        shutil.copytree(tmp_path / "seed", root)
        calls = iter(range(10**6))

        def list_folder(store, path, root=root, calls=calls, moment=moment):
            found = listed(store, path)
            if path.startswith(str(root)) and next(calls) == moment:
                shutil.copytree(tmp_path / "next", root / "step-3")
                ckpt.prune(root, keep=1, verify=False)
            return found

        monkeypatch.setattr(LocalStore, "list", list_folder)
        ckpt.sync(root, copy)
        monkeypatch.undo()
        copies = ckpt.ls(copy).steps
        assert copies and all(step.complete for step in copies), moment
        if not (root / "step-3").exists():
            break
    assert moment > 9


def write_trainer_step(step, layout):
    step.mkdir(parents=True)
    if layout == "fsdp":
        write_dcp(step / "pytorch_model_fsdp_0", {"w": rand(3)})
        write_dcp(step / "optimizer_0", {"sum": rand(3)})
    elif layout == "deepspeed":
        (step / "global_step1").mkdir()
        torch.save({"w": rand(3)}, step / "global_step1/mp_rank_00_model_states.pt")
    else:
        (save_file if layout.endswith(".safetensors") else torch.save)({"w": rand(3)}, step / layout)
        torch.save({"sum": rand(3)}, step / "optimizer.pt")
    for name in ("scheduler.pt", "rng_state.pth", "training_args.bin"):
        torch.save({"value": 1}, step / name)
    (step / "trainer_state.json").write_text("{}")


@pytest.mark.parametrize(
    "layout", ["fsdp", "deepspeed", "model.safetensors", "adapter_model.safetensors", "pytorch_model.bin"]
)
def test_a_run_of_hugging_faces_trainer(root, tmp_path, layout):
    source = tmp_path / "run"
    for step in (1, 2):
        write_trainer_step(source / f"checkpoint-{step}", layout)
    (source / "checkpoint-2/trainer_state.json").unlink()
    assert len(ckpt.sync(source, root).copied) == 1
    (source / "checkpoint-2/trainer_state.json").write_text("{}")
    ckpt.sync(source, root)
    assert files(root) == files(source) and ckpt.sync(source, root).files == 0
    if layout != "deepspeed":  # whose steps do not open, and so are never removed
        ckpt.sync(source, root, keep=1)
        assert held(root) == ["checkpoint-2"]


def test_a_finished_step_is_not_skipped_in_silence(tmp_path):
    step = steps(tmp_path / "run", 1) / "step-2"
    step.mkdir()
    for name in ("model.pt", "optimizer.pt"):
        torch.save({"w": rand(3)}, step / name)
    with pytest.raises(ckpt.CheckpointError, match="step-2 is a folder of checkpoints"):
        ckpt.sync(tmp_path / "run", tmp_path / "copy")
    assert held(tmp_path / "copy") == ["step-1"]


def test_a_trainers_metrics_go_along_as_they_grow(tmp_path):
    results = tmp_path / "run/train_eval_result_v2.txt"
    for step, auc in ((1, 0.7), (2, 0.9), (3, 0.8)):
        write_dcp(tmp_path / f"run/model.ckpt-{step}/model", {"w": rand(3)})
        with results.open("a") as file:
            print(json.dumps({"global_step": step, "auc": auc}), file=file)
        planned = ckpt.sync(tmp_path / "run", tmp_path / "copy", keep=1, keep_best="max:auc", dry_run=True)
        assert ckpt.sync(tmp_path / "run", tmp_path / "copy", keep=1, keep_best="max:auc").removed == planned.removed
    assert held(tmp_path / "copy") == ["model.ckpt-2", "model.ckpt-3", results.name]
    assert (tmp_path / "copy" / results.name).read_text() == results.read_text()


def test_a_failed_save_leaves_no_folder(tmp_path, monkeypatch):
    def full(*_):
        raise StorageError("The disk is full.")

    monkeypatch.setattr(LocalStore, "move", full)
    with pytest.raises(ckpt.CheckpointError, match="full"):
        ckpt.save(tmp_path / "step-1", {"t": stock.rand(3)})
    assert os.listdir(tmp_path) == []


def test_a_chain_takes_linear_time(tmp_path, read):
    reads = {}
    for length in (5, 20):
        root, copy = tmp_path / f"run{length}", tmp_path / f"copy{length}"
        for step in range(length):
            ckpt.save(root / f"step-{step}", state_at(step), parent=root / f"step-{step - 1}" if step else None)
        for name in ("first", "second"):
            read.clear()
            ckpt.sync(root, copy, keep=2)
            reads[name, length] = len(read)
    assert reads["first", 20] <= 5 * reads["first", 5] and reads["second", 20] <= 5 * reads["second", 5]
