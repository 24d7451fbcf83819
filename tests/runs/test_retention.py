"""`prune`, `sync --keep` and the manager never remove the only checkpoint that a job could resume from."""

import errno
import os
import shutil

import pytest
import torch

import ckpt
from tests.stock import cut, one_table, rand, write_dcp


def whole(folder):
    ckpt.save(folder, {"model": {"w": rand(3)}, "optim": {"w": rand(3)}})


def parts(folder, names=("model", "optimizer")):
    for name in names:
        write_dcp(folder / name, {f"{name}_w": rand(3)})


def stray_file(folder):
    folder.mkdir()
    torch.save(torch.get_rng_state(), folder / "rng.pt")


def with_dense_file(folder):
    parts(folder, ["sparse"])
    torch.save({"dense": rand(3)}, folder / "non_sparse.ckpt")


PAIRS = {  # an old step, and a newer one that cannot stand in for it
    "a stray file": (whole, stray_file),
    "half the parts": (parts, lambda folder: parts(folder, ["model"])),
    "half the names": (whole, lambda folder: ckpt.save(folder, {"model": {"w": rand(3)}})),
    "no file of dense state": (with_dense_file, lambda folder: parts(folder, ["sparse"])),
    "unreadable": (whole, lambda folder: whole(folder) or (folder / ".metadata").write_bytes(b"\x80\x04")),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_step_goes_only_for_one_that_can_stand_in(name, tmp_path):
    old, new = PAIRS[name]
    run = tmp_path / "run"
    for step, write in ((1, old), (2, old), (3, new)):
        write(run / f"step-{step}")
    if name != "unreadable":
        ckpt.sync(run, tmp_path / "copy", keep=1)
        assert sorted(os.listdir(tmp_path / "copy")) == ["step-2", "step-3"]
    result = ckpt.prune(run, keep=1)
    assert result.removed == [str(run / "step-1")]
    assert [note.key for note in result.notes] == ([] if name == "unreadable" else ["step-2"])


def test_the_manager_keeps_and_resumes_from_the_last_whole_step(tmp_path):
    manager = ckpt.CheckpointManager(tmp_path, max_to_keep=1)
    state = {"model": {"w": rand(3)}, "optim": {"w": rand(3)}}
    manager.save(1, state)
    manager.save(2, {"model": state["model"]})
    stray_file(tmp_path / "step-3")
    with pytest.warns(ckpt.CheckpointWarning, match="passed over: it has no"):
        assert manager.load(state) == 1
    manager.save(4, state)
    assert sorted(os.listdir(tmp_path)) == ["step-3", "step-4"]


@pytest.mark.parametrize("link", ["step-9", "best", "step-3/tokenizer", "step-3/deep/er"])
@pytest.mark.parametrize("target", ["step-1", "step-1/ckpt.json", "step-2/hop"])
def test_what_a_link_leads_to_or_through_stays(link, target, tmp_path):
    for step in range(4):
        whole(tmp_path / f"step-{step}")
    (tmp_path / "step-2/hop").symlink_to("../step-1")
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(os.path.relpath(tmp_path / target, (tmp_path / link).parent))
    removed = ckpt.prune(tmp_path, keep=1).removed
    assert (tmp_path / link).exists() and (tmp_path / "step-3").exists() and str(tmp_path / "step-0") in removed


def test_sync_does_not_prune_what_its_source_links_to(tmp_path):
    whole(tmp_path / "archive/step-1")
    whole(tmp_path / "run/step-2")
    (tmp_path / "run/step-1").symlink_to(tmp_path / "archive/step-1")
    assert ckpt.sync(tmp_path / "run", tmp_path / "archive", keep=1).removed == []
    assert ckpt.verify(tmp_path / "run/step-1").ok


def test_logs_beside_an_old_step_do_not_keep_it(tmp_path):
    whole(tmp_path / "step-1")
    shutil.copytree(tmp_path / "step-1", tmp_path / "step-2")
    (tmp_path / "step-1/eval.json").write_text("{}")
    assert ckpt.prune(tmp_path, keep=1).removed == [str(tmp_path / "step-1")]


def test_a_full_disk_can_be_pruned(tmp_path, monkeypatch):
    def no_space(descriptor, data, offset):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for step in (1, 2):
        whole(tmp_path / f"step-{step}")
    monkeypatch.setattr(os, "pwrite", no_space)
    ckpt.prune(tmp_path, keep=1)
    assert os.listdir(tmp_path) == ["step-2"]


def test_a_step_with_the_side_files_of_some_ranks_displaces_none(tmp_path):
    for step, ranks in ((1, 2), (2, 2), (3, 1)):
        folder = write_dcp(tmp_path / f"step-{step}", one_table(cut(rand(4, 4), 0, [2, 2])))
        for rank in range(ranks):
            torch.save({"sum": rand(2)}, folder / f"optimizer_{rank}.pt")
    assert ckpt.prune(tmp_path, keep=1).removed == [str(tmp_path / "step-1")]
