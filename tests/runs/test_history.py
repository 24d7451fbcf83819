"""Going back in a run, and resuming from a damaged one."""

import json
import os
import shutil

import pytest
import torch

import ckpt

TABLE = "ebc.embedding_bags.t.weight"
pytestmark = pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")


def state_of(value, rows=64):
    weight = torch.zeros(rows, 16)
    weight[0] = value
    return {TABLE: weight}


def train(root, steps, load=False, **options):
    """Saves each step with its value. `load` is a step to go back to, or None for the newest."""
    with ckpt.CheckpointManager(root, **options) as manager:
        if load is not False:
            manager.load(state_of(0), step=load)
        for step, value in steps.items():
            manager.save(step, state_of(value))


def resumed(root, step=None, **options):
    state = state_of(-1)
    with ckpt.CheckpointManager(root, **options) as manager:
        return manager.load(state, step=step), state[TABLE][0, 0].item()


def abandoned(root):
    return [step.step for step in ckpt.ls(root).steps if step.abandoned]


def flip(step, value):
    row = torch.full((16,), float(value)).numpy().tobytes()
    file = next(file for file in step.glob("*.distcp") if row in file.read_bytes())
    data = bytearray(file.read_bytes())
    data[data.index(row)] ^= 1
    file.write_bytes(data)


def test_abandoned_deltas_give_up_their_names_and_stay_readable(tmp_path, run):
    train(tmp_path, {1: 1, 2: 2, 3: 3}, full_every=9)
    assert resumed(tmp_path, step=1) == (1, 1)
    assert abandoned(tmp_path) == []  # a load alone never forks
    train(tmp_path, {2: -2}, load=1, full_every=9, max_to_keep=1)
    assert abandoned(tmp_path) == [2, 3]
    assert ckpt.CheckpointManager(tmp_path).steps() == [1, 2]
    assert "abandoned, a delta of step-2.abandoned-" in run("ls", tmp_path).stdout
    assert (resumed(tmp_path), resumed(tmp_path, step=3)) == ((2, -2), (3, 3))

    assert "goes on from step 3" in run("rollback", tmp_path, "--to", 3).stdout
    assert (resumed(tmp_path), resumed(tmp_path, step=2)) == ((3, 3), (2, 2))
    ckpt.prune(tmp_path, abandoned=True)
    assert [step.name for step in ckpt.ls(tmp_path).steps] == ["step-1", "step-2", "step-3"]


def test_a_failed_save_abandons_nothing(tmp_path):
    train(tmp_path, {1: 1, 2: 2, 3: 3}, full_every=9)
    manager = ckpt.CheckpointManager(tmp_path)
    manager.load(state_of(0), step=1)
    with pytest.raises(ckpt.CheckpointError, match="metric"):
        manager.save(2, state_of(-2), metrics={"auc": "high"})
    assert resumed(tmp_path) == (3, 3)
    train(tmp_path, {4: 4}, load=None)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-2", "step-3", "step-4"]


def test_a_fresh_job_below_the_head_is_the_run(tmp_path):
    train(tmp_path, {10: 10, 20: 20})
    with pytest.warns(ckpt.CheckpointWarning, match="abandons what was saved earlier as 10, 20"):
        train(tmp_path, {5: 5})
    assert resumed(tmp_path) == (5, 5)


def test_rollback_of_the_mirror_holds_for_steps_without_a_record(tmp_path):
    disk, mirror = tmp_path / "disk", tmp_path / "mirror"
    for step in (1, 2, 3):
        ckpt.save(disk / f"step-{step}", state_of(step))
    shutil.copytree(disk, mirror, ignore=shutil.ignore_patterns("step-3"))
    assert ckpt.rollback(mirror, to=1, dry_run=True).abandoned == [str(mirror / "step-2")]
    assert abandoned(mirror) == []
    ckpt.rollback(mirror, to=1)
    assert resumed(disk, mirror=mirror) == (1, 1)
    train(disk, {2: -2}, load=None, mirror=mirror)
    assert resumed(disk) == resumed(mirror) == (2, -2)
    ckpt.save(disk / "step-4", state_of(4))  # it comes after the fork
    assert (abandoned(disk), resumed(disk)) == ([2, 3], (4, 4))


def test_rollback_refuses_a_step_that_no_job_would_take(tmp_path):
    train(tmp_path, {1: 1, 2: torch.nan, 3: 3})
    with pytest.raises(ckpt.CheckpointError, match="NaN"):
        ckpt.rollback(tmp_path, to=2)
    with pytest.raises(ckpt.CheckpointError, match="no finished step 7"):
        ckpt.rollback(tmp_path, to=7)
    assert abandoned(tmp_path) == []


def test_steps_that_a_host_never_uploaded_yield_to_the_job_that_went_on(tmp_path):
    mirror = tmp_path / "mirror"
    train(tmp_path / "a", {1: 1}, mirror=mirror)
    train(tmp_path / "a", {2: 2, 3: 3}, load=None)
    train(tmp_path / "b", {2: -2}, load=None, mirror=mirror)
    assert resumed(tmp_path / "a", mirror=mirror) == (2, -2)


def test_a_delta_that_only_the_disk_has_is_saved_by_the_mirrors_parent(tmp_path):
    disk, mirror = tmp_path / "disk", tmp_path / "mirror"
    state = state_of(1)
    with ckpt.CheckpointManager(disk, mirror=mirror) as manager:
        manager.save(1, state)
    ckpt.CheckpointManager(disk, full_every=9).save(2, state)
    flip(disk / "step-1", 1)
    assert resumed(disk, mirror=mirror) == resumed(disk) == (2, 1)


def test_a_half_uploaded_step_that_is_abandoned_stays_so(tmp_path):
    disk, mirror = tmp_path / "disk", tmp_path / "mirror"
    train(disk, {1: 1, 2: 2}, mirror=mirror)
    (mirror / "step-2" / ".metadata").unlink()
    ckpt.rollback(disk, to=1)
    assert resumed(disk, mirror=mirror) == (1, 1)


def test_a_run_that_has_lost_its_metadata_is_no_new_run(tmp_path):
    train(tmp_path, {1: 1})
    (tmp_path / "step-1" / ".metadata").unlink()
    with pytest.raises(ckpt.CheckpointError, match="can be resumed from"):
        resumed(tmp_path)


def test_damage_that_pruning_finds_in_the_mirror_is_mended_in_the_same_job(tmp_path):
    disk, mirror = tmp_path / "disk", tmp_path / "mirror"
    options = {"mirror": mirror, "full_every": 2}
    train(disk, {1: 1, 2: 2, 3: 3}, **options)
    flip(mirror / "step-3", 3)
    train(disk, {4: 4}, load=None, max_to_keep=2, **options)
    assert resumed(mirror) == (4, 4)


def test_a_wrong_checksum_is_recorded_and_its_number_is_saved_again(tmp_path, run):
    train(tmp_path, {1: 1, 2: 2})
    flip(tmp_path / "step-2", 2)
    assert resumed(tmp_path) == (1, 1)
    assert "damaged" in run("ls", tmp_path).stdout.splitlines()[1]
    train(tmp_path, {2: -2}, load=None)
    assert resumed(tmp_path) == (2, -2)


def test_a_job_that_does_not_fit_takes_no_older_step(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path)
    manager.save(1, state_of(1))
    manager.save(2, state_of(2, rows=65))
    with pytest.raises(ckpt.CheckpointError, match="65x16"):
        resumed(tmp_path)


def test_nothing_of_a_failed_load_stays_in_the_state(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path)
    manager.save(1, state_of(1))
    manager.save(2, {**state_of(2), "a": torch.ones(4)})
    flip(tmp_path / "step-2", 2)
    with pytest.raises(ckpt.CheckpointError, match="halfway, and step 1 has no a"):
        manager.load({"a": torch.zeros(4), **state_of(0)}, strict=False)
    assert manager.load({"a": torch.zeros(4), **state_of(0)}, strict=False) == 1


def test_what_killed_saves_leave_goes_with_the_next(tmp_path):
    train(tmp_path, {1: 1})
    (tmp_path / "step-1" / ".ckpt-claim").write_text("a job that died")
    (tmp_path / "step-2").mkdir()
    (tmp_path / "step-3").mkdir()
    for name in json.loads((tmp_path / "step-1" / "ckpt.json").read_text())["files"]:
        (tmp_path / "step-3" / name).write_text("half")
    train(tmp_path, {4: 4}, load=None)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-4"]
    assert not list(tmp_path.glob("*/.ckpt-*"))
