"""A save late in a chain opens no more files than an early one, and still finds what its ancestors have lost."""

import os
import shutil
from collections import Counter

import pytest
import torch

import ckpt
from ckpt.runs.steps.health import record_failure
from ckpt.storage.local import LocalStore
from ckpt.storage.location import locate


@pytest.fixture
def opened(monkeypatch):
    """Counts the files that are opened for reading."""
    counts = Counter()
    open_file = LocalStore.open

    def counting(store, path):
        counts[path] += 1
        return open_file(store, path)

    monkeypatch.setattr(LocalStore, "open", counting)
    return counts


def save_steps(manager, weight, steps, in_background=False):
    for step in steps:
        weight[step] += 1
        (manager.async_save if in_background else manager.save)(step, {"weight": weight})
        manager.wait()


def loaded(path):
    state = {"weight": torch.empty(512, 16)}
    ckpt.load(path, state)
    return state["weight"]


@pytest.mark.parametrize(
    ("keep", "has_mirror", "in_background"), [(None, False, False), (2, False, True), (2, True, False), (2, True, True)]
)
def test_a_late_save_opens_as_many_files_as_an_early_one(tmp_path, opened, keep, has_mirror, in_background):
    weight = torch.zeros(512, 16)
    mirror = tmp_path / "mirror" if has_mirror else None
    totals = {}
    with ckpt.CheckpointManager(tmp_path / "run", full_every=100, max_to_keep=keep, mirror=mirror) as manager:
        for step in range(11):
            opened.clear()
            save_steps(manager, weight, [step], in_background)
            totals[step] = opened.total()
    assert 0 < totals[10] <= totals[5]
    last = (mirror or tmp_path / "run") / "step-10"
    assert ckpt.inspect(last).parent
    assert torch.equal(loaded(last), weight)


def test_a_checkpointer_reads_no_old_delta_again(tmp_path, opened):
    weight = torch.zeros(512, 16)
    with ckpt.Checkpointer() as checkpointer:
        for step in range(6):
            opened.clear()
            weight[step] += 1
            checkpointer.save(
                tmp_path / str(step), {"weight": weight}, parent=tmp_path / str(step - 1) if step else None
            )
    assert {os.path.basename(os.path.dirname(path)) for path in opened} & {"1", "2", "4"} == {"4"}
    assert torch.equal(loaded(tmp_path / "5"), weight)


def data_file(step):
    return next(step.glob("*.distcp"))


def overwrite_metadata(step):
    (step / ".metadata").write_bytes(bytes((step / ".metadata").stat().st_size))


def replace_by_another_save(step):
    shutil.rmtree(step)
    ckpt.save(step, {"weight": torch.ones(512, 16)}, parent=step.parent / "step-1")


DAMAGE = {
    "removed": shutil.rmtree,
    "data lost": lambda step: data_file(step).unlink(),
    "data cut short": lambda step: os.truncate(data_file(step), 10),
    "metadata lost": lambda step: (step / ".metadata").unlink(),
    "metadata overwritten": overwrite_metadata,
    "replaced": replace_by_another_save,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_no_delta_builds_on_a_damaged_ancestor(tmp_path, damage):
    weight = torch.zeros(512, 16)
    with ckpt.CheckpointManager(tmp_path, full_every=100) as manager:
        save_steps(manager, weight, range(6))
        DAMAGE[damage](tmp_path / "step-2")
        save_steps(manager, weight, [6])
    assert ckpt.inspect(tmp_path / "step-6").parent is None
    assert torch.equal(loaded(tmp_path / "step-6"), weight)


def test_a_delta_without_hashes_reads_the_rows_of_remembered_ancestors(tmp_path):
    weight = torch.zeros(512, 16)
    with ckpt.Checkpointer() as checkpointer:
        for step in range(5):
            weight[step] += 1
            checkpointer.save(
                tmp_path / str(step), {"weight": weight}, parent=tmp_path / str(step - 1) if step else None
            )
        weight[1] = 0  # as it is in the whole save, and not in the parent
        checkpointer.save(tmp_path / "branch", {"weight": weight}, parent=tmp_path / "2")
    assert ckpt.inspect(tmp_path / "branch").parent
    assert torch.equal(loaded(tmp_path / "branch"), weight)


@pytest.mark.parametrize("in_background", [False, True])
def test_a_manager_decodes_none_of_the_whole_steps_that_it_has_saved(tmp_path, opened, in_background):
    weight = torch.zeros(512, 16)
    with ckpt.CheckpointManager(tmp_path, max_to_keep=2) as manager:
        save_steps(manager, weight, range(5), in_background)
        assert not [path for path in opened if path.endswith(".metadata")]
        assert manager.steps() == [3, 4]
    assert torch.equal(loaded(tmp_path / "step-4"), weight)


def fail_a_checksum(step):
    record_failure(locate(step), "A checksum has failed.", {})


@pytest.mark.parametrize("damage", [*(DAMAGE[name] for name in DAMAGE if name != "replaced"), fail_a_checksum])
def test_a_remembered_step_that_is_damaged_pushes_out_no_other(tmp_path, damage):
    weight = torch.zeros(512, 16)
    with ckpt.CheckpointManager(tmp_path, max_to_keep=2) as manager:
        save_steps(manager, weight, range(3))
        damage(tmp_path / "step-2")
        save_steps(manager, weight, [3])
    assert (tmp_path / "step-1" / ".metadata").exists()
