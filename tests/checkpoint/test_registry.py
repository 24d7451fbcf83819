"""What lies at a path, and what may be done to it unasked."""

import json
import shutil

import numpy as np
import pytest
import torch

import ckpt
import converters
from ckpt.checkpoint.status import probe
from ckpt.storage.location import locate
from tests import stock
from tests.stock import FIXTURES, rand, write_dcp


def ours(folder):
    ckpt.save(folder, {"w": rand(3)})
    return folder


def unfinished(folder):
    ours(folder)
    for name in (".metadata", "ckpt.json"):
        (folder / name).unlink()


def newer_version(folder):
    def edit(metadata):
        metadata.ckpt_manifest = json.dumps({**json.loads(metadata.ckpt_manifest), "format_version": 99})
        del metadata.ckpt_crc32

    stock.edit_metadata(ours(folder), edit)


def two_formats(folder):
    stock.fixture_copy(FIXTURES / "snapshot-torch2.13", folder)
    shutil.copytree(write_dcp(folder.with_name("dcp"), {"w": rand(3)}), folder, dirs_exist_ok=True)


FOLDERS = {
    "ours": (ours, "Committed"),
    "nothing": (lambda folder: None, "Empty"),
    "empty": (lambda folder: folder.mkdir(), "Empty"),
    "notes": (lambda folder: (locate(folder) / "notes.txt").write_bytes(b"x"), "Foreign"),
    "ours, unfinished": (unfinished, "Incomplete"),
    "ours, with its marker lost": (lambda folder: (ours(folder) / ".metadata").unlink(), "Incomplete"),
    "stock, unfinished": (lambda folder: (write_dcp(folder, {"w": rand(3)}) / ".metadata").unlink(), "Incomplete"),
    "damaged": (lambda folder: (ours(folder) / ".metadata").write_bytes(b"\x80\x04"), "Unreadable"),
    "newer": (newer_version, "Unreadable"),
    "two formats": (two_formats, "Unreadable"),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_only_unfinished_work_of_ours_is_replaced_unasked(name, tmp_path):
    make, status = FOLDERS[name]
    make(folder := tmp_path / "step-1")
    assert type(probe(locate(folder), {})).__name__ == status
    before = stock.snapshot(folder)
    if status in ("Empty", "Foreign") or name == "ours, unfinished":
        ckpt.save(folder, {"new": 1})
        assert dict(ckpt.open(folder)) == {"new": 1}
    else:
        with pytest.raises(ckpt.CheckpointError, match="already exists"):
            ckpt.save(folder, {"new": 1})
        assert stock.snapshot(folder) == before


@pytest.mark.parametrize("name", ["newer", "two formats"])
def test_the_manager_neither_skips_nor_replaces_what_may_be_sound(name, tmp_path):
    manager = ckpt.CheckpointManager(tmp_path / "run", max_to_keep=1)
    manager.save(1, {"w": rand(3)})
    FOLDERS[name][0](tmp_path / "run/step-2")
    before = stock.snapshot(tmp_path / "run/step-2")
    for call in (lambda: manager.load({"w": rand(3)}), lambda: manager.save(2, {"w": rand(3)})):
        with pytest.raises(ckpt.CheckpointError, match=r"version 99|several formats"):
            call()
    manager.save(3, {"w": rand(3)})
    assert stock.snapshot(tmp_path / "run/step-2") == before


@pytest.mark.parametrize("name", ["damaged", "stock, unfinished"])
def test_the_manager_sets_aside_what_it_has_passed_over(name, tmp_path):
    FOLDERS[name][0](tmp_path / "step-1")
    before, manager = stock.snapshot(tmp_path / "step-1"), ckpt.CheckpointManager(tmp_path)
    if name == "damaged":  # it has been finished once, so this is no new run
        with pytest.raises(ckpt.CheckpointError, match=r"can be resumed from\. Step 1 is passed over"):
            manager.load({"w": rand(3)})
    else:
        with pytest.warns(ckpt.CheckpointWarning, match="passed over"):
            assert manager.load({"w": rand(3)}) is None
    with pytest.warns(ckpt.CheckpointWarning, match="has been moved"):
        manager.save(1, {"w": rand(3)})
    assert stock.snapshot(next(tmp_path.glob("step-1.broken-*"))) == before


def test_a_marker_chooses_between_two_formats(tmp_path):
    two_formats(tmp_path / "a")
    with pytest.raises(ckpt.CheckpointError, match=r"several formats.*/\.metadata or .*/\.snapshot_metadata"):
        ckpt.open(tmp_path / "a")
    assert list(ckpt.open(tmp_path / "a/.metadata")) == ["w"]
    assert "progress.step" in ckpt.open(tmp_path / "a/.snapshot_metadata")
    converters.convert(tmp_path / "a/.metadata", tmp_path / "b")
    assert list(ckpt.open(tmp_path / "b")) == ["w"]


def test_a_checkpoint_inside_a_side_folder_is_copied_whole(tmp_path):
    ckpt.save(tmp_path / "a", {"w": rand(3)})
    ckpt.save(tmp_path / "a/ema", {"w": torch.ones(3)})
    converters.reshard(tmp_path / "a", tmp_path / "b", ckpt.Topology(2))
    ckpt.sync(tmp_path / "a", tmp_path / "c")
    assert all(ckpt.diff(tmp_path / "a/ema", tmp_path / name / "ema").equal for name in "bc")


def test_another_kind_of_zip_is_a_side_file(tmp_path):
    torch.save({"w": rand(3)}, tmp_path / "model.pt")
    np.savez(tmp_path / "vocabulary1.npz", ids=np.arange(3))
    assert ckpt.inspect(tmp_path).side_files == ["vocabulary1.npz"]


def test_an_index_that_starts_with_the_users_own_metadata(tmp_path):
    source, want = stock.fixture_copy(FIXTURES / "hf_index-torch2.13", tmp_path / "in")
    index = source / "model.safetensors.index.json"
    index.write_text(json.dumps({"notes": "x" * 500, **json.loads(index.read_text())}))
    stock.assert_same(ckpt.open(index), want)


@pytest.mark.parametrize("name", ["dcp", "a.safetensors"])
def test_what_another_format_cannot_keep_is_noted_or_refused(name, tmp_path):
    torch.save({"p": torch.nn.Parameter(torch.ones(2))}, tmp_path / "a.pt")
    assert any("Parameter" in note.message for note in converters.convert(tmp_path / "a.pt", tmp_path / name).notes)
    torch.save({"s": torch.ones(2).untyped_storage()}, tmp_path / "a.pt")
    with pytest.raises(ckpt.CheckpointError, match="storage"):
        converters.convert(tmp_path / "a.pt", tmp_path / name, overwrite=True)
