"""Each gets one clear message and the right exit code. The source stays as it was, and DST never looks complete."""

import errno
import os
import signal
import time

import pytest
import torch

import ckpt
import converters
from ckpt.formats.dcp import output as dcp_output
from tests import stock
from tests.stock import WEIGHT, bits, cut, one_table, rand, write_dcp

TABLE = rand(8, 16)


@pytest.fixture
def source(tmp_path):
    return write_dcp(tmp_path / "a", one_table(cut(TABLE, 0, [4, 4]), cut(rand(8), 0, [4, 4]), step=3))


@pytest.fixture
def refused(run, tmp_path):
    def attempt(source, *flags, code, target=tmp_path / "b"):
        before = stock.snapshot(source)
        lines = run("reshard", source, target, "--world-size", 4, *flags, code=code).stderr.splitlines()
        assert len(lines) == 1 and stock.snapshot(source) == before and not (tmp_path / "b" / ".metadata").exists()
        return lines[0]

    return attempt


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sharding-group-size", 3], "does not divide the world size 4. Use one of 1, 2, 4"),
        (["--node-size", 3], "node size 3 does not divide"),
        (["--inter-host"], "only in 2D"),
        (["--sharding", "tt=row_wise"], "Did you mean 't'"),
        (["--sharding", "t=rowwise"], "Did you mean 'row_wise'"),
        (["--sharding", "t=column_wise:8"], "multiple of 4. These block counts work: 1, 2, 4"),
        (["--sharding", "t=column_wise:3"], "3 equal blocks"),
        (["--sharding", "t=column_wise:two"], "as a count"),
        (["--sharding", "t=row_wise:2"], "no column blocks"),
        (["--sharding", "t=grid_shard:2"], "--node-size"),
        (["--memory", "lots"], "not a size"),
        (["--workers", 0], "at least one worker"),
    ],
)
def test_wrong_usage(source, refused, flags, message):
    assert message in refused(source, *flags, code=2)


def test_what_is_not_a_checkpoint(tmp_path, refused, source):
    assert "does not exist" in refused(tmp_path / "nowhere", code=1)
    (tmp_path / "empty").mkdir()
    assert "is not a checkpoint: it is empty" in refused(tmp_path / "empty", code=1)
    for step in (1, 2):
        write_dcp(tmp_path / "root" / f"step-{step}", {"w": TABLE})
    assert "folder of checkpoints (step-1, step-2)" in refused(tmp_path / "root", code=1)


def test_destination_in_the_way(tmp_path, source, refused, run):
    (tmp_path / "link").symlink_to(source)
    for target in (source, source / "inner", tmp_path / "link" / "inner", tmp_path):
        assert "inside" in refused(source, "--overwrite", target=target, code=2)
    other = write_dcp(tmp_path / "other", {"w": TABLE})
    (other / "notes.txt").write_text("mine")
    assert "--overwrite" in refused(source, target=other, code=1)
    run("reshard", source, other, "--world-size", 1, "--overwrite")
    run("diff", source, other)
    assert (other / "notes.txt").exists() and not (other / "__0_0.distcp").exists()


def cut_short(file):
    file.write_bytes(file.read_bytes()[:900])


def drop_chunk(metadata):
    metadata.state_dict_metadata[WEIGHT].chunks.pop()


DAMAGE = {
    "flipped": (lambda f: stock.flip(f / "__1_0.distcp", bits(TABLE[5])[2]), ["__1_0.distcp", WEIGHT, "CRC"]),
    "short": (lambda f: cut_short(f / "__1_0.distcp"), ["__1_0.distcp", WEIGHT, "cut short"]),
    "missing": (lambda f: (f / "__1_0.distcp").unlink(), ["__1_0.distcp", WEIGHT, "missing"]),
    "hole": (lambda f: stock.edit_metadata(f, drop_chunk), ["__0_0.distcp", WEIGHT, "hole"]),
    "value": (lambda f: stock.flip(f / "__0_0.distcp", b"\x80\x02K\x03."), ["__0_0.distcp", "step", "CRC"]),
    "no metadata": (lambda f: (f / ".metadata").unlink(), ["incomplete", "no .metadata"]),
    "short metadata": (lambda f: cut_short(f / ".metadata"), [".metadata", "cut short"]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named(source, refused, run, tmp_path, damage):
    harm, words = DAMAGE[damage]
    harm(source)
    for text in (run("verify", source, code=1).output, refused(source, code=1)):
        assert all(word in text for word in words), text
    assert not stock.snapshot(tmp_path / "b")


def test_a_crc_is_checked_across_units(source, refused, monkeypatch):
    monkeypatch.setattr(dcp_output, "unit_bytes", lambda *_: 64)
    DAMAGE["flipped"][0](source)
    assert "do not match their CRC" in refused(source, code=1)


@pytest.mark.parametrize(("pattern", "needle"), [("__0_*", b"ZZZZ"), (".metadata", b"model.ebc.embedding_bags")])
def test_our_checkpoints_have_no_unchecked_byte(source, tmp_path, run, pattern, needle):
    run("reshard", source, tmp_path / "b", "--world-size", 1)
    stock.flip(next((tmp_path / "b").glob(pattern)), needle)
    assert "CRC" in run("verify", tmp_path / "b", code=1).output


def test_disk_full(source, refused, monkeypatch):
    real = os.pwrite

    def pwrite(descriptor, data, offset):
        if offset:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", pwrite)
    assert "No space left on device. Free some space" in refused(source, code=1)


def test_ctrl_c(source, refused, run, tmp_path, monkeypatch, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    real, sent = os.pwrite, []

    def pwrite(descriptor, data, offset):
        if offset and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))
            time.sleep(0.2)
        return real(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", pwrite)
    assert "interrupted" in refused(source, code=130)
    run("reshard", source, tmp_path / "b", "--world-size", 4)
    assert not list((tmp_path / "b").glob(".ckpt-*"))


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_jobs_one_commits(source, tmp_path, run, overwrite):
    target, other = tmp_path / "b", write_dcp(tmp_path / "other", {"w": TABLE})
    if overwrite:
        write_dcp(target, {"old": TABLE})

    def rival(done, total):
        if done == total:
            converters.reshard(other, target, ckpt.Topology(2), overwrite=overwrite)

    with pytest.raises(ckpt.CheckpointError, match="Another job has committed"):
        converters.reshard(source, target, ckpt.Topology(2), overwrite=overwrite, progress=rival)
    run("diff", other, target)
    assert run("verify", target, "--json")["files"] + 2 == len(stock.snapshot(target))


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"ebc.embedding_bags.t.weight_id": torch.arange(8)[:, None]}, "virtual table"),
        ({"state.ebc.embedding_bags.t.weight.sum": rand(4, 16)}, "dense kernel"),
    ],
)
def test_state_that_slicing_cannot_move(tmp_path, refused, extra, words):
    source = write_dcp(tmp_path / "a", {"ebc.embedding_bags.t.weight": cut(TABLE, 0, [4, 4]), **extra})
    message = refused(source, code=1)
    assert "'ebc.t'" in message and words in message


def test_dynamic_tables_are_refused(source, refused):
    (source / "t_emb_keys.rank_0.world_size_2").touch()
    assert "'t' is a dynamic table" in refused(source, code=1)


def test_keys_stay_text(tmp_path, run):
    names = ["[red]a*", "\x1b[2Jb\n"]
    source = write_dcp(tmp_path / "[a]", {f"ebc.embedding_bags.{name}.weight": TABLE for name in [*names, "ra"]})
    result = run("reshard", source, tmp_path / "b*", "--world-size", 2, "--sharding", "[red]a*=row_wise")
    assert result.stdout.count("row_wise") == 1
    for text in (result.output, run("inspect", source).output):
        assert "[red]a*" in text and "\\x1b[2Jb\\n" in text and "\x1b" not in text


@pytest.mark.parametrize("name", ["x.npy", "x.Parquet", "x.npz"])
def test_a_file_name_of_another_kind_does_not_become_a_folder_in_silence(source, tmp_path, run, name):
    assert "does not write" in run("convert", source, tmp_path / name, code=2).stderr
    assert not (tmp_path / name).exists()
    assert "is a DCP folder" in run("reshard", source, tmp_path / name, "--world-size", 1).stderr


def test_a_side_file_whose_name_is_not_utf_8(source, tmp_path, run):
    (source / os.fsdecode(b"caf\xe9.txt")).write_text("notes")
    assert "caf" in run("reshard", source, tmp_path / "b", "--world-size", 2).stderr
    run("sync", source, tmp_path / "c")
    assert run("diff", source, tmp_path / "c", "--json")["notes"] == []
