"""Readers that follow a run, and the metrics that they record."""

import os
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpt
from ckpt.core.errors import DeniedError, StorageError
from ckpt.runs import following
from ckpt.runs.keeping import pruning, renewing
from ckpt.storage.local import LOCAL
from tests.runs.test_history import TABLE, state_of, train

NAN = float("nan")


def numbers(root):
    return [step.step for step in ckpt.ls(root).steps]


def metrics(root):
    return {step.name: step.metrics for step in ckpt.ls(root).steps if step.metrics}


def spy(monkeypatch, owner, name, before):
    real = getattr(owner, name)

    def call(*args, **options):
        before(*args)
        return real(*args, **options)

    monkeypatch.setattr(owner, name, call)


@pytest.mark.filterwarnings("ignore:.*NaN")
def test_the_newest_good_step_comes_first_and_then_each_later_one(root):
    train(root, {1: 1, 2: 2, 3: NAN})
    steps = ckpt.follow(root, timeout=timedelta(0))
    assert next(steps) == ckpt.ls(root).steps[1]
    train(root, {4: 4, 5: NAN, 6: 6})
    assert [step.step for step in steps] == [4, 6]


def test_a_step_is_held_with_its_ancestors_until_the_loop_goes_on(any_root):
    with ckpt.CheckpointManager(any_root, full_every=2, max_to_keep=1) as manager:
        for step in (1, 2):
            manager.save(step, state_of(step))
        for _ in ckpt.follow(any_root):
            for step in (3, 4, 5):
                manager.save(step, state_of(step))
            assert numbers(any_root) == [1, 2, 5]
            break
    ckpt.prune(any_root, keep=1)
    assert numbers(any_root) == [5]


@pytest.mark.parametrize("saved_since, expected", [({}, [2]), ({3: -3}, [3]), ({3: -3, 4: -4, 5: -5}, [3, 4, 5])])
def test_a_rollback_is_followed(root, saved_since, expected):
    train(root, {1: 1, 2: 2, 3: 3, 4: 4})
    steps = ckpt.follow(root, timeout=0)
    assert next(steps).step == 4
    ckpt.rollback(root, to=2)
    train(root, saved_since, load=None)
    ckpt.prune(root, abandoned=True)
    assert [step.step for step in ckpt.ls(root).steps if step.abandoned] == [4]  # held, also under its new name
    assert [step.step for step in steps] == expected


def test_a_restart_repeats_no_step(tmp_path):
    train(tmp_path, {1: 1, 2: 2})
    steps = ckpt.follow(tmp_path, timeout=0)
    assert next(steps).step == 2
    train(tmp_path, {3: 3}, load=None)
    assert [step.step for step in steps] == [3]


def test_it_waits_for_a_root_that_does_not_exist_yet(tmp_path):
    trainer = threading.Timer(0.05, train, [tmp_path / "run", {7: 7}])
    trainer.start()
    assert next(ckpt.follow(tmp_path / "run", timeout=30, interval=0.01)).step == 7
    trainer.join()


def test_waiting_does_not_look_into_old_steps(tmp_path, monkeypatch):
    train(tmp_path, {step: step for step in range(1, 13)})
    steps = ckpt.follow(tmp_path, timeout=60)
    next(steps)
    requests = []
    per_poll = []

    def sleep(_):
        per_poll.append([path for _, path in requests])
        requests.clear()
        if len(per_poll) == 4:
            train(tmp_path, {13: 13})

    for name in ("info", "list", "open"):
        spy(monkeypatch, type(LOCAL), name, lambda *args: requests.append(args))
    monkeypatch.setattr(following.time, "sleep", sleep)
    assert next(steps).step == 13
    in_old_step = [any("step-1/" in path for path in paths) for paths in per_poll]
    assert in_old_step == [True, False, False, False]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_another_writers_step_is_read_for_nan(tmp_path):
    for step, value in {1: 1, 2: NAN}.items():
        dcp.save(state_of(value), checkpoint_id=tmp_path / f"model.ckpt-{step}")
    for step in ckpt.follow(tmp_path, timeout=0):
        ckpt.record(step.path, {"auc": 0.5})
    assert metrics(tmp_path) == {"model.ckpt-1": {"auc": 0.5}}


def test_a_hold_is_renewed_and_a_dead_followers_expires(tmp_path, monkeypatch):
    def age_holds():
        (hold,) = (tmp_path / ".ckpt-holds").glob("[!.]*")
        os.utime(hold, (0, time.time() - 601))
        return hold

    train(tmp_path, {1: 1})
    with monkeypatch.context() as patch:
        patch.setattr(renewing, "_RENEWALS", 20_000)
        for _ in ckpt.follow(tmp_path, timeout=0):
            hold = age_holds()
            deadline = time.monotonic() + 30
            while time.time() - hold.stat().st_mtime > 600:
                assert time.monotonic() < deadline
                time.sleep(0.01)
    assert os.listdir(tmp_path) == ["step-1"]

    dies = "import ckpt, os, sys\nfor s in ckpt.follow(sys.argv[1]):\n ckpt.record(s.path, {'auc': 1})\n"
    subprocess.run([sys.executable, "-c", f"{dies} os._exit('torch' in sys.modules)", tmp_path], check=True)
    train(tmp_path, {2: 2}, max_to_keep=1)
    assert numbers(tmp_path) == [1, 2]
    age_holds()
    ckpt.prune(tmp_path, keep=1)
    assert numbers(tmp_path) == [2]
    assert not (tmp_path / ".ckpt-holds").exists()


def test_a_step_that_is_pruned_just_before_its_hold_is_passed_over(tmp_path, monkeypatch):
    train(tmp_path, {1: 1})
    steps = ckpt.follow(tmp_path, timeout=0)
    next(steps)
    train(tmp_path, {2: 2, 3: 3})
    spy(monkeypatch, renewing, "place_hold", lambda *_: ckpt.prune(tmp_path, keep=1))
    assert [step.step for step in steps] == [3]


@pytest.mark.parametrize("is_file", [False, True])
def test_a_step_whose_removal_has_begun_is_passed_over(tmp_path, is_file):
    for step in (1, 2):
        if is_file:
            torch.save(state_of(step), tmp_path / f"epoch=0-step={step}.ckpt")
        else:
            ckpt.save(tmp_path / f"step-{step}", state_of(step))
    (tmp_path / (".ckpt-removing-epoch=0-step=2.ckpt" if is_file else "step-2/.ckpt-removing")).touch()
    assert [step.step for step in ckpt.follow(tmp_path, timeout=0)] == [1]


def test_without_the_right_to_write_it_says_so_once(tmp_path, monkeypatch):
    def deny(*_):
        raise DeniedError("Permission denied.")

    train(tmp_path, {1: 1})
    spy(monkeypatch, renewing, "place_hold", deny)
    steps = ckpt.follow(tmp_path, timeout=0)
    with pytest.warns(ckpt.CheckpointWarning, match="without holds") as warned:
        assert next(steps).step == 1
        train(tmp_path, {2: 2})
        assert next(steps).step == 2
    assert len(warned) == 1


def test_a_store_that_fails_is_tried_again_until_the_timeout(tmp_path, monkeypatch):
    failures = [StorageError("It is down.")] * 3

    def fail(*_):
        if failures:
            raise failures.pop()

    train(tmp_path, {1: 1})
    spy(monkeypatch, type(LOCAL), "list", fail)
    with pytest.raises(StorageError, match="down"):
        next(ckpt.follow(tmp_path, timeout=0))
    assert next(ckpt.follow(tmp_path, timeout=30, interval=0.001)).step == 1


def test_bad_input_is_refused(tmp_path):
    root = tmp_path / "run2"
    train(root, {1: 1})
    for call, match in [
        (lambda: ckpt.follow(root, timeout="1h"), "timedelta"),
        (lambda: ckpt.follow(root, interval=0), "above zero"),
        (lambda: next(ckpt.follow(root / "step-1")), "one checkpoint"),
        (lambda: ckpt.record(root / "step-1", {"auc": "high"}), "one number"),
        (lambda: ckpt.record(root / "step-2", {"auc": 1}), "step-2"),
        (lambda: ckpt.record(root, {"auc": 1}), "not a step"),
    ]:
        with pytest.raises(ckpt.CheckpointError, match=match):
            call()
    assert os.listdir(root) == ["step-1"]


def test_recorded_metrics_add_up_and_choose_the_best_step(root, caplog):
    with ckpt.CheckpointManager(root, max_to_keep=1, keep_best="max:auc") as manager:
        manager.save(1, state_of(1), metrics={"loss": 2})
        ckpt.record(f"{root}/step-1", {"auc": 0.1, "ndcg": NAN})
        ckpt.record(f"{root}/step-1", {"auc": torch.tensor(0.75)})
        for step in (2, 3):
            manager.save(step, state_of(step))
    assert metrics(root) == {"step-1": {"loss": 2, "auc": 0.75, "ndcg": None}}
    assert numbers(root) == [1, 3]
    assert "step-2 has been pruned before it was scored" in caplog.text


def test_metrics_belong_to_one_save(tmp_path):
    train(tmp_path, {1: 1, 2: 2})
    steps = ckpt.follow(tmp_path, timeout=0)
    step = next(steps)
    ckpt.record(step.path, {"auc": 0.9})
    train(tmp_path, {2: -2}, load=1)
    with pytest.warns(ckpt.CheckpointWarning, match="replaced"):
        ckpt.record(step.path, {"auc": 0.8})
    ((name, values),) = metrics(tmp_path).items()
    assert name.startswith("step-2.abandoned-")
    assert values == {"auc": 0.9}

    ckpt.record(next(steps).path, {"auc": 0.7})
    assert metrics(tmp_path)["step-2"] == {"auc": 0.7}
    state = state_of(0)
    ckpt.load(step.path, state)
    assert state[TABLE][0, 0] == -2


def test_a_step_that_is_scored_during_a_prune_stays(tmp_path, monkeypatch):
    train(tmp_path, {1: 1, 2: 2})
    ckpt.record(tmp_path / "step-2", {"auc": 0.5})
    spy(monkeypatch, pruning, "remove_steps", lambda *_: ckpt.record(tmp_path / "step-1", {"auc": 0.9}))
    assert ckpt.prune(tmp_path, keep=1, keep_best="max:auc").removed == []


def test_the_metrics_of_a_pruned_step_go_after_a_day(tmp_path):
    train(tmp_path, {1: 1, 2: 2})
    for step in (1, 2):
        ckpt.record(tmp_path / f"step-{step}", {"auc": step})
    for file in (tmp_path / ".ckpt-metrics").iterdir():
        os.utime(file, (0, time.time() - 25 * 3600))
    for _ in range(2):
        ckpt.prune(tmp_path, keep=1)
    assert len(os.listdir(tmp_path / ".ckpt-metrics")) == 1
    assert metrics(tmp_path) == {"step-2": {"auc": 2}}


def test_metrics_travel_with_sync(tmp_path, root):
    source = tmp_path / "source"
    train(source, {1: 1, 2: 2, 3: 3})
    ckpt.sync(source, root)
    ckpt.record(source / "step-1", {"auc": 0.5})
    ckpt.record(f"{root}/step-2", {"auc": 0.9})
    ckpt.sync(source, root)
    assert metrics(root) == {"step-1": {"auc": 0.5}, "step-2": {"auc": 0.9}}
    for _ in range(2):
        assert not ckpt.sync(source, root, keep=1, keep_best="max:auc").copied
    assert numbers(root) == [2, 3]

    ckpt.sync(source / "step-1", tmp_path / "single" / "step-10")
    assert metrics(tmp_path / "single") == {"step-10": {"auc": 0.5}}


@pytest.mark.parametrize("copies", [None, 1])
@pytest.mark.parametrize("is_in_mirror", [False, True])
def test_the_root_and_its_mirror_share_their_metrics(tmp_path, root, is_in_mirror, copies):
    disk = tmp_path / "disk"
    scored = root if is_in_mirror else disk
    with ckpt.CheckpointManager(disk, mirror=root, max_to_keep=1, keep_best="max:auc", copies=copies) as manager:
        for step, auc in {1: 0.5, 2: 0.9, 3: 0.6, 4: 0.7}.items():
            manager.save(step, state_of(step))
            manager.wait()
            ckpt.record(f"{scored}/step-{step}", {"auc": auc})
    for place in (disk, root):
        assert numbers(place) == [2, 4]
        assert metrics(place)["step-2"] == {"auc": 0.9}
    assert metrics(root)["step-4"] == {"auc": 0.7}
