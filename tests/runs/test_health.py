"""Only a good step pushes out another, and nothing that a reader holds is removed."""

import json
import math
import os
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import ckpt
import converters
from ckpt.runs.keeping import holds, pruning, removal
from ckpt.runs.keeping.retention import Contents
from ckpt.runs.steps import health
from ckpt.runs.steps.health import HealthCheck
from ckpt.storage.location import locate
from tests.stock import rand, write_dcp


def names(root):
    return sorted(name for name in os.listdir(root) if not name.startswith("."))


def rot(folder):
    """Flips a bit as a bad disk does, which leaves the file's size and time."""
    file = max(folder.glob("*.distcp"), key=lambda file: file.stat().st_size)
    before = file.stat()
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def ours(folder, **options):
    ckpt.save(folder, {"w": rand(256, 16)}, **options)


def stock(folder, key="fc.weight", value=1.0):
    write_dcp(folder, {"fc.weight": torch.ones(64, 64), "bn.running_var": torch.ones(4), key: torch.full((4,), value)})
    torch.save(torch.get_rng_state(), folder / "rng.pt")
    (folder / "plain.pkl").write_bytes(pickle.dumps({"epoch": 1}, protocol=2))


def with_listed_file(folder):
    source = write_dcp(folder.parent.parent / "sources" / folder.name, {"w": rand(3)})
    (source / "vocabulary.json").write_text("{}")
    converters.convert(source, folder)


def with_dumps(folder):
    write_dcp(folder / "model", {"w": rand(3)})
    dump = folder / "dynamicemb/model.ebc"
    dump.mkdir(parents=True)
    for table in ("cat_1", "cat_2"):
        np.arange(8).tofile(dump / f"{table}_emb_keys.rank_0.world_size_1")
        np.ones((8, 4), np.float32).tofile(dump / f"{table}_emb_values.rank_0.world_size_1")
        (dump / f"{table}_opt_args.json").write_text(json.dumps({"opt_type": "sgd", "dist_type": "roundrobin"}))


def remove(pattern):
    return lambda folder: [file.unlink() for file in folder.rglob(pattern)]


def again(key, value):
    return lambda folder: shutil.rmtree(folder) or stock(folder, key, value)


FAULTS = {  # how a step is written, and what then happens to it
    "flipped bit": (ours, rot),
    "NaN in a stock step": (stock, again("fc.weight", math.nan)),
    "infinite statistics in a stock step": (stock, again("bn.running_var", math.inf)),
    "empty side file": (stock, lambda folder: os.truncate(folder / "rng.pt", 0)),
    "short side file": (stock, lambda folder: os.truncate(folder / "rng.pt", 2000)),
    "lost side file": (with_listed_file, remove("vocabulary.json")),
    "dump without vectors": (with_dumps, remove("cat_2_emb_values*")),
    "dump without a table": (with_dumps, remove("cat_2_*")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_last_good_step_stays(fault, tmp_path):
    write, spoil = FAULTS[fault]
    root = tmp_path / "run"
    for step in range(1, 5):
        write(root / f"step-{step}")
    spoil(root / "step-3")
    spoil(root / "step-4")
    would_go = ckpt.prune(root, keep=1, dry_run=True).removed
    result = ckpt.prune(root, keep=1)
    assert result.removed == would_go and result.notes
    assert names(root)[0] == "step-2"
    write(root / "step-5")
    ckpt.prune(root, keep=1)
    assert names(root) == ["step-5"]


def test_no_verify_reads_nothing(tmp_path, run):
    for step in (1, 2):
        ours(tmp_path / f"step-{step}")
    rot(tmp_path / "step-2")
    run("prune", tmp_path, "--keep", 1, "--no-verify")
    assert names(tmp_path) == ["step-2"]


def test_a_failure_belongs_to_one_copy_and_its_deltas_until_it_is_mended(tmp_path):
    root = tmp_path / "run"
    ours(root / "step-1")
    ours(root / "step-2", parent=root / "step-1")
    shutil.copytree(root, tmp_path / "copy")
    rot(root / "step-1")
    steps = [locate(root / "step-1"), locate(root / "step-2"), locate(tmp_path / "copy/step-1")]
    assert HealthCheck({}).of(steps[0]).is_good
    assert "CRC" in HealthCheck({}).read(steps[0]).problem
    assert [HealthCheck({}).of(step).has_failed for step in steps] == [True, True, False]
    for file in (tmp_path / "copy/step-1").glob("*.distcp"):
        shutil.copyfile(file, root / "step-1" / file.name)
    assert all(HealthCheck({}).of(step).is_good for step in steps)


def test_the_manager_does_not_read_what_it_has_written(tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt.runs.steps.reading.verify", None)
    with ckpt.CheckpointManager(tmp_path, max_to_keep=1, full_every=2) as manager:
        for step in range(1, 7):
            manager.save(step, {"w": rand(256, 16)})
    assert names(tmp_path) == ["step-5", "step-6"]


def test_a_save_checks_running_statistics(tmp_path):
    model = nn.BatchNorm1d(4)
    model.register_buffer("mask", torch.full((4,), -math.inf))
    model.running_mean[0] = math.nan
    with pytest.warns(ckpt.CheckpointWarning, match="NaN"):
        report = ckpt.save(tmp_path / "a", {"live": model, "bare": model.state_dict()})
    assert sorted(report.non_finite) == ["bare.running_mean", "live.running_mean"]


def test_a_delta_outside_the_run_holds_its_ancestors_as_long_as_it_is_there(root):
    base = locate(root)
    steps = [str(base / f"run/step-{step}") for step in range(4)]
    for step, parent in zip(steps, (None, None, steps[1], None)):
        ours(step, parent=parent)
    ours(str(base / "tuned/final"), parent=steps[2])
    assert ckpt.prune(str(base / "run"), keep=1).removed == steps[:1]
    assert ckpt.verify(str(base / "tuned/final")).ok
    (base / "tuned").remove_tree()
    assert ckpt.prune(str(base / "run"), keep=1).removed == steps[1:3]
    assert list((base / "run").children()) == ["step-3"]


def test_a_hold_that_comes_during_a_prune_is_seen(tmp_path, monkeypatch):
    root = tmp_path / "run"
    for step in (1, 2, 3):
        ours(root / f"step-{step}")

    def late(*args):
        ours(tmp_path / "final", parent=root / "step-1")
        return removal.remove_steps(*args)

    monkeypatch.setattr(pruning, "remove_steps", late)
    assert ckpt.prune(root, keep=1).removed == [str(root / "step-2")]
    assert ckpt.verify(tmp_path / "final").ok
    with pytest.raises(ckpt.CheckpointError, match="has just been pruned"):
        holds.hold_parent(locate(root / "step-2"), locate(tmp_path / "other"))


@pytest.mark.parametrize("full_every", [1, 3])
def test_abandoned_steps_count_for_nothing_and_go_only_when_asked(full_every, tmp_path, run):
    root = tmp_path / "run"
    state = {"w": rand(256, 16)}
    with ckpt.CheckpointManager(root, full_every=full_every) as manager:
        for step in (1, 2, 8, 9):
            manager.save(step, state)
        ours(tmp_path / "tuned/final", parent=root / "step-2")
        manager.load(state, step=1)
        manager.save(2, state)
    assert ckpt.prune(root, keep=2).removed == []
    run("prune", root, "--abandoned")
    assert [step.step for step in ckpt.ls(root).steps if step.abandoned] == [2]
    assert ckpt.verify(tmp_path / "tuned/final").ok
    shutil.rmtree(tmp_path / "tuned")
    ckpt.prune(root, abandoned=True)
    assert names(root) == ["step-1", "step-2"]


def test_abandoned_steps_stay_while_the_run_has_no_good_one(tmp_path):
    for step in (1, 2):
        ours(tmp_path / f"step-{step}")
    ckpt.rollback(tmp_path, to=1)
    rot(tmp_path / "step-1")
    assert ckpt.prune(tmp_path, abandoned=True).removed == []
    with pytest.raises(ckpt.CheckpointError, match="--keep N"):
        ckpt.prune(tmp_path)


@pytest.mark.parametrize("numbers", [("1", "2", "3"), ("64", "128", "256"), ("500", "1000", "1500")])
def test_bare_numbers_are_never_pruned_on_a_guess(numbers, tmp_path):
    for number in numbers:
        write_dcp(tmp_path / "run" / number, {"w": rand(3)})
    with pytest.raises(ckpt.CheckpointError, match="--pattern"):
        ckpt.prune(tmp_path / "run", keep=1)
    with pytest.raises(ckpt.CheckpointError, match="--pattern"):
        ckpt.sync(tmp_path / "run", tmp_path / "copy", keep=1)
    assert len(ckpt.ls(tmp_path / "run").steps) == 3


def _torcheasyrec(root, scores):
    lines = [json.dumps({"global_step": step, "auc": score}) for step, score in [(1, 1.0), *scores.items()]]
    for step in scores:
        write_dcp(root / f"model.ckpt-{step}/model", {"w": rand(3)})
    (root / "train_eval_result_v2.txt").write_text("\n".join([*lines, '{"global_st']))


def _named(text):
    return lambda root, scores: [write_dcp(root / text.format(*item), {"w": rand(3)}) for item in scores.items()]


def _lightning(save):
    def write(root, scores):
        root.mkdir()
        best = {}
        for step, score in scores.items():
            path = root / f"epoch=0-step={step}.ckpt"
            best[str(path)] = torch.tensor(score)
            save({"callbacks": {"ModelCheckpoint{'monitor': 'auc'}": {"monitor": "auc", "best_k_models": best}}}, path)

    return write


TRAINERS = {
    "TorchEasyRec": _torcheasyrec,
    "torchtnt": _named("epoch_0_train_step_{}_auc={}"),
    "Lightning's names": _named("epoch=0-step={}-val_loss=-1e-05-auc={}-v1.ckpt"),
    "Lightning's files": _lightning(lambda state, path: torch.save({"state_dict": {"w": rand(3)}, **state}, path)),
    "Lightning's folders": _lightning(lambda state, path: ckpt.save(path, {"w": rand(3), "trainer": state})),
}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_best_step_of_another_trainer_stays(trainer, tmp_path):
    root = tmp_path / "run"
    TRAINERS[trainer](root, {1: 0.7, 2: 0.9, 3: 0.8, 4: 0.6})
    ckpt.sync(root, tmp_path / "copy", keep=1, keep_best="max:auc")
    with pytest.raises(ckpt.CheckpointError, match="Did you mean 'auc'"):
        ckpt.prune(root, keep=1, keep_best="max:auk")
    ckpt.prune(root, keep=1, keep_best="max:auc")
    assert [step.step for step in ckpt.ls(root).steps] == [2, 4]
    assert names(tmp_path / "copy") == names(root)


def test_a_command_that_is_given_a_run_suggests_its_newest_step(tmp_path):
    for step in (80, 100):
        ours(tmp_path / f"step-{step}")
    with pytest.raises(ckpt.CheckpointError, match=r"such as \S*step-100"):
        ckpt.inspect(tmp_path)


@pytest.mark.parametrize("full_every", [1, pytest.param(100, marks=pytest.mark.long)])
def test_the_work_of_a_prune_is_linear(full_every, tmp_path, monkeypatch):
    with ckpt.CheckpointManager(tmp_path / "40", full_every=full_every) as manager:
        for step in range(40):
            manager.save(step, {"w": rand(256, 16)})
    for step in range(10):
        shutil.copytree(tmp_path / f"40/step-{step}", tmp_path / f"10/step-{step}")
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.update([name]) or original(*args))

    for name in ("list", "info", "open"):
        count(type(locate(tmp_path).store), name)
    count(Contents, "lacks")
    count(health, "digest_of")
    work = {}
    for steps in (10, 40):
        calls.clear()
        ckpt.prune(tmp_path / str(steps), keep=steps // 2, dry_run=True)
        work[steps] = dict(calls)
    assert all(work[40][name] <= 5 * work[10][name] for name in work[40]), work
