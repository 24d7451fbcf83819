"""`sync`, and the manager's mirror."""

import os
import shutil
import threading
import time

import pytest

import ckpt
import converters
from ckpt.runs.sync import copier, syncing
from ckpt.storage.location import locate
from ckpt.storage.remote import s3 as s3_store
from tests import stock
from tests.stock import FIXTURES, assert_same, rand, write_dcp
from tests.storage.test_storage import contents

KINDS = ["dcp", "dcp_zstd", "dcp_rank_metadata", "ranks_torchrec", "snapshot", "hf_index", "hf_sharded", "torchsave"]


def files(path):
    return {name: (locate(path) / name).read_bytes(1 << 30) for name in locate(path).walk()}


def steps(folder, *numbers):
    for step in numbers:
        ckpt.save(folder / f"step-{step}", {"t": rand(100, seed=step), "step": step})
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_sync_copies_nothing_and_nests_nothing(kind, root, tmp_path):
    source, _ = stock.fixture_copy(FIXTURES / f"{kind}-torch2.13", tmp_path / "in")
    (source / "notes.txt").write_text("x")
    assert ckpt.sync(source, root, dry_run=True).files == len(files(source)) and locate(root).info() is None
    assert ckpt.sync(source, root).files == len(files(source))
    before, again = locate(root).walk(), ckpt.sync(source, root)
    assert (again.files, again.bytes, again.copied) == (0, 0, []) and locate(root).walk() == before
    assert files(root) == files(source)


@pytest.mark.long_except("local", "memory")
def test_one_file(any_root, tmp_path):
    for name, seed in (("a.pt", 1), ("b.pt", 2)):
        stock.torch.save({"t": rand(3, seed=seed)}, tmp_path / name)
    ckpt.sync(tmp_path / "a.pt", f"{any_root}/m.pt")
    with pytest.raises(ckpt.CheckpointError, match="--overwrite"):
        ckpt.sync(tmp_path / "b.pt", f"{any_root}/m.pt")
    ckpt.sync(tmp_path / "b.pt", f"{any_root}/m.pt", overwrite=True)
    assert files(any_root) == {"m.pt": (tmp_path / "b.pt").read_bytes()}


def test_a_root(any_root, tmp_path, run):
    source = steps(tmp_path / "run", 1, 2, 9, 10, 11)
    (source / "step-11" / ".metadata").unlink()
    ckpt.sync(source / "step-1", f"{any_root}/step-1")
    result = run("sync", source, any_root, "--keep", 2, "--json")
    assert sorted(locate(any_root).children()) == ["step-10", "step-9"] and len(result["copied"]) == 2
    assert [(note["kind"], note["key"]) for note in result["notes"]] == [("skipped", "step-11")]
    assert run("sync", source, any_root, "--keep", 2, "--json")["files"] == 0


@pytest.mark.parametrize("by_stock", [False, True])
def test_a_corrupt_source_is_not_committed_and_nothing_is_pruned(root, tmp_path, by_stock):
    ckpt.sync(steps(tmp_path / "run", 1), root)
    shutil.rmtree(tmp_path / "run")
    write_dcp(tmp_path / "run/step-3", {"t": rand(100, seed=3)}) if by_stock else steps(tmp_path / "run", 3)
    stock.flip(next((tmp_path / "run/step-3").glob("*.distcp")), stock.bits(rand(100, seed=3))[2])
    with pytest.raises(ckpt.CheckpointError, match="corrupt"):
        ckpt.sync(steps(tmp_path / "run", 2), root, keep=2)
    assert sorted(name for name in locate(root).walk() if "metadata" in name) == [
        "step-1/.metadata",
        "step-2/.metadata",
    ]


@pytest.mark.long_except("local", "memory")
def test_only_what_is_missing_or_differs_is_copied(any_root, tmp_path):
    source = write_dcp(tmp_path / "a", {"t": stock.cut(rand(9), 0, [3, 3, 3])})
    (locate(any_root) / "__0_0.distcp").write_bytes((source / "__0_0.distcp").read_bytes())
    (locate(any_root) / "__1_0.distcp").write_bytes((source / "__2_0.distcp").read_bytes())
    with pytest.raises(ckpt.CheckpointError, match="--overwrite"):
        ckpt.sync(source, any_root)
    assert ckpt.sync(source, any_root, overwrite=True).files == 3 and files(any_root) == files(source)
    (locate(any_root) / "__2_0.distcp").remove()
    assert ckpt.sync(source, any_root).files == 1 and files(any_root) == files(source)


@pytest.mark.long_except("local", "memory")
def test_another_checkpoint_is_replaced_only_when_asked(any_root, tmp_path):
    ckpt.sync(first := write_dcp(tmp_path / "a", {"t": rand(3)}), any_root)
    others = [write_dcp(tmp_path / "b", {"t": rand(3, seed=1)}), steps(tmp_path, 1) / "step-1"]
    for other in others:
        with pytest.raises(ckpt.CheckpointError, match="--overwrite"):
            ckpt.sync(other, any_root)
    assert files(any_root) == files(first)
    for other in others:
        ckpt.sync(other, any_root, overwrite=True)
        assert files(any_root) == files(other)


def test_a_file_of_the_same_name_is_not_replaced_unasked(root, tmp_path):
    source = steps(tmp_path, 1) / "step-1"
    (source / "rng.txt").write_text("new")
    (locate(root) / "rng.txt").write_bytes(b"old")
    with pytest.raises(ckpt.CheckpointError, match=r"rng\.txt would be replaced"):
        ckpt.sync(source, root)
    assert files(root) == {"rng.txt": b"old"}


def test_a_second_save_through_one_stock_writer_is_seen(root, tmp_path):
    writer = stock.dcp.FileSystemWriter(tmp_path / "latest")
    for seed in (1, 2):
        stock.dcp.save({"t": rand(4, seed=seed)}, storage_writer=writer, no_dist=True)
        for file in (tmp_path / "latest").iterdir():
            os.utime(file, (1, 1))
        ckpt.sync(tmp_path / "latest", root, overwrite=True)
        assert_same(contents(root), {"t": rand(4, seed=seed)})


@pytest.mark.parametrize("name", ["a.safetensors", "shards"])
def test_an_edit_that_keeps_our_manifest_leaves_no_stale_copy(name, tmp_path):
    options = {"max_shard_size": 100} if name == "shards" else {}
    converters.convert(write_dcp(tmp_path / "in", {"t": rand(9)}), tmp_path / name, **options)
    ckpt.sync(tmp_path / name, tmp_path / "copy")
    file = next(tmp_path.glob("**/[am]*.safetensors" if name != "shards" else "shards/*.safetensors"))
    stock.flip(file, stock.bits(rand(9))[2])
    os.utime(file, (time.time() + 5,) * 2)
    with pytest.raises(ckpt.CheckpointError, match="CRC"):
        ckpt.sync(tmp_path / name, tmp_path / "copy", overwrite=True)


def test_a_repeat_reads_no_data(tmp_path, read):
    ckpt.save(tmp_path / "run/step-1", {"t": rand(1 << 18)})
    stock.dcp.save({"t": rand(1 << 18)}, checkpoint_id=tmp_path / "run/step-2", no_dist=True)
    ckpt.sync(tmp_path / "run", tmp_path / "copy")
    read.clear()
    assert len(ckpt.sync(tmp_path / "run", tmp_path / "copy").unchanged) == 2 and sum(read) < 1 << 16


def test_a_step_that_was_met_between_two_parts_is_finished(root, tmp_path):
    for part in ("model", "optimizer"):
        write_dcp(tmp_path / "run/step-1" / part, {f"{part}_w": rand(3)})
        ckpt.sync(tmp_path / "run", root)
    assert files(root) == files(tmp_path / "run")


def test_a_rank_without_data_is_copied_too(root, tmp_path):
    converters.reshard(write_dcp(tmp_path / "a", {"t": rand(3)}), tmp_path / "b", ckpt.Topology(4))
    ckpt.sync(tmp_path / "b", root)
    assert files(root) == files(tmp_path / "b") and ckpt.verify(root).ok


def test_what_a_run_holds_beside_its_steps_is_named(tmp_path):
    write_dcp(steps(tmp_path / "run", 1) / "final", {"t": rand(3)})
    result = ckpt.sync(tmp_path / "run", tmp_path / "copy")
    assert [(note.kind, note.key) for note in result.notes] == [("skipped", "final")]


def test_a_step_that_does_not_open_fails_the_sync_after_the_others(tmp_path):
    (steps(tmp_path / "run", 1, 2) / "step-2/.metadata").write_bytes(b"\x80\x04nonsense")
    with pytest.raises(ckpt.CheckpointError, match="step-2"):
        ckpt.sync(tmp_path / "run", tmp_path / "copy")
    assert os.listdir(tmp_path / "copy") == ["step-1"]


def test_each_step_costs_the_same_in_a_longer_run(tmp_path, monkeypatch):
    calls, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *args, **options: calls.append(1) or stat(*args, **options))
    one, costs = write_dcp(tmp_path / "one", {"t": rand(3)}), []
    for count in (10, 60):
        for step in range(count):
            shutil.copytree(one, tmp_path / f"run{count}/step-{step}")
        calls.clear()
        ckpt.sync(tmp_path / f"run{count}", tmp_path / f"copy{count}", keep=3, keep_every=2)
        costs.append(len(calls) / count)
    assert costs[1] <= 1.1 * costs[0]


@pytest.mark.slow
def test_within_one_store_the_server_copies(s3, tmp_path, monkeypatch):
    ckpt.save(f"{s3}/a", {"t": rand(5 << 20)})
    reads, read_range = [], s3_store.S3Store.read_range
    monkeypatch.setattr(s3_store.S3Store, "read_range", lambda *args: reads.append(args[1]) or read_range(*args))
    monkeypatch.setattr(s3_store, "_COPY_PART_BYTES", 8 << 20)
    result = ckpt.sync(f"{s3}/a", f"{s3}/b")
    assert {name.rpartition("/")[2] for name in reads} == {".metadata", "ckpt.json"}  # the commit writes these two
    assert [note.kind for note in result.notes] == ["unchecked"]
    assert files(f"{s3}/a") == files(f"{s3}/b")


def test_watch_follows_a_job(root, tmp_path, monkeypatch):
    turns = iter([1, 2, 3])

    def sleep(_):
        if (step := next(turns, None)) is None:
            raise KeyboardInterrupt("by the test")
        steps(tmp_path / "run", step)

    monkeypatch.setattr(syncing, "time", type("Time", (), {"sleep": sleep}))
    with pytest.raises(KeyboardInterrupt, match="by the test"):
        ckpt.sync(tmp_path / "run", root, watch=True, keep=2)
    assert sorted(locate(root).children()) == ["step-2", "step-3"] and contents(f"{root}/step-3")["step"] == 3


@pytest.mark.long_except("local", "memory")
def test_a_mirror(any_root, tmp_path, monkeypatch):
    may_upload, copy = threading.Event(), copier.Copier.copy
    monkeypatch.setattr(copier.Copier, "copy", lambda *args, **options: may_upload.wait() and copy(*args, **options))
    with ckpt.CheckpointManager(tmp_path / "fast", mirror=any_root, max_to_keep=1, keep_every=2) as manager:
        for step in (1, 2, 3):
            manager.save(step, {"t": rand(3, seed=step)})
        waiting = sorted(locate(tmp_path / "fast").children())
        may_upload.set()
    assert waiting == ["step-1", "step-2", "step-3"] and sorted(locate(any_root).children()) == ["step-2", "step-3"]
    state = {"t": rand(3)}
    assert ckpt.CheckpointManager(tmp_path / "new", mirror=any_root).load(state) == 3
    assert_same(state, {"t": rand(3, seed=3)})


def test_a_failing_mirror_keeps_every_step(tmp_path):
    (tmp_path / "mirror").write_text("a file in the way")
    manager = ckpt.CheckpointManager(tmp_path / "fast", mirror=tmp_path / "mirror", max_to_keep=1)
    with (
        pytest.warns(ckpt.CheckpointWarning, match="mirror is behind"),
        pytest.raises(ckpt.CheckpointError, match="mirror"),
        manager,
    ):
        for step in (1, 2):
            manager.save(step, {"step": step})
    assert sorted(locate(tmp_path / "fast").children()) == ["step-1", "step-2"]
    (tmp_path / "mirror").unlink()
    with manager:
        manager.save(3, {"step": 3})
    assert list(locate(tmp_path / "fast").children()) == list(locate(tmp_path / "mirror").children()) == ["step-3"]


def test_a_dry_run_names_the_steps_that_the_real_one_removes(tmp_path):
    ckpt.sync(steps(tmp_path / "run", 1, 2), tmp_path / "mirror")
    steps(tmp_path / "run", 3)
    for dry_run in (True, False):
        result = ckpt.sync(tmp_path / "run", tmp_path / "mirror", keep=2, dry_run=dry_run)
        assert result.removed == [str(tmp_path / "mirror/step-1")]


def test_a_link_to_an_older_step_does_not_displace_the_newest(tmp_path):
    steps(tmp_path / "run", 1, 2)
    (tmp_path / "run/step-9").symlink_to("step-1")
    for _ in range(2):
        ckpt.sync(tmp_path / "run", tmp_path / "mirror", keep=1)
        assert sorted(os.listdir(tmp_path / "mirror")) == ["step-2", "step-9"]


def test_a_run_that_is_behind_its_mirror_is_not_left_out_in_silence(tmp_path):
    result = ckpt.sync(steps(tmp_path / "run", 1), steps(tmp_path / "mirror", 900), keep=1)
    assert [note.key for note in result.notes if "higher numbers" in note.message] == ["step-1"]


def test_a_file_that_the_source_no_longer_has_is_named(tmp_path):
    source = write_dcp(tmp_path / "in", {"w": rand(2)})
    (source / "config.json").touch()
    ckpt.sync(source, tmp_path / "out")
    (source / "config.json").unlink()
    assert "config.json" in ckpt.sync(source, tmp_path / "out").notes[0].message


def test_a_copy_hides_no_checkpoint_unasked(tmp_path):
    source = write_dcp(tmp_path / "in", {"w": rand(2)})
    (write_dcp(tmp_path / "unreadable/sparse", {"w": rand(2)}) / ".metadata").write_text("of another writer")
    for target in (tmp_path / "unreadable", steps(tmp_path / "run", 1, 2)):
        before = files(target)
        with pytest.raises(ckpt.CheckpointError, match="not empty"):
            ckpt.sync(source, target)
        assert files(target) == before
