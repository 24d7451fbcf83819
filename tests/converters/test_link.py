"""`reshard --link`: the result equals a copied one, and stands on its own."""

import errno
import os
import shutil
import stat

import pytest
import torch

import ckpt
import converters
from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import StorageError
from ckpt.engine import cutting
from ckpt.formats.reuse import CloneUnit
from ckpt.storage import linux
from ckpt.storage.location import locate
from ckpt.storage.remote.base import RemoteStore
from tests import stock
from tests.stock import WEIGHT, cut, one_table, rand, read_dcp, read_metadata, write_dcp

TWO_GROUPS = ckpt.Topology(8, sharding_group_size=4)
ROWS = 8000


def state(**more):
    whole = one_table(cut(rand(ROWS, 32), 0, [ROWS // 4] * 4), cut(rand(ROWS, seed=1), 0, [ROWS // 4] * 4), **more)
    whole["model"]["ebc.embedding_bags.columns.weight"] = cut(rand(900, 32, seed=2), 1, [16, 16], [3, 1])
    whole["model"]["ebc.embedding_bags.tiny.weight"] = cut(rand(3, 8, seed=3), 0, [1, 1, 1])
    return {**whole, "bias": rand(5), "count": torch.tensor(3), "epoch": 7}


def ours(tmp_path, target=None, **more):
    target = target or tmp_path / "a"
    converters.reshard(write_dcp(tmp_path / "stock", state(**more)), target, ckpt.Topology(4))
    return target


def reasons(result):
    return " ".join(note.message for note in result.notes if note.kind == "copied")


def chunks(folder):
    """What stock DCP would read for each chunk."""
    return {(index.fqn, index.offset): info.length for index, info in read_metadata(folder).storage_data.items()}


def modes(folder):
    return {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}


def shards(folder):
    tensors = Checkpoint(locate(folder), ()).catalog.tensors()
    return {key: sorted(shard.box for shard in tensor.shards) for key, tensor in tensors.items()}


@pytest.fixture(autouse=True)
def no_reflinks(monkeypatch):
    """A hard link is the harder case, and the tests must not depend on the file system."""

    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "no reflinks")

    monkeypatch.setattr(linux, "reflink", refuse)


@pytest.mark.parametrize("inter_host", [False, True])
def test_growing_to_two_groups_moves_nothing(tmp_path, read, inter_host):
    source = ours(tmp_path)
    topology = ckpt.Topology(8, sharding_group_size=4, inter_host=inter_host)
    dry = converters.reshard(source, tmp_path / "b", topology, link=True, dry_run=True)
    read.clear()
    result = converters.reshard(source, tmp_path / "b", topology, link=True)
    assert sum(read) < result.bytes / 50
    assert dry.linked_bytes == result.linked_bytes == result.bytes
    files = [file.stat() for file in (tmp_path / "b").iterdir()]
    assert sum(file.st_size for file in files if file.st_nlink == 1) < result.bytes / 50

    converters.reshard(write_dcp(tmp_path / "other", {"x": rand(3)}), source, ckpt.Topology(1), overwrite=True)
    shutil.rmtree(source)
    assert ckpt.verify(tmp_path / "b").ok
    stock.assert_same(read_dcp(tmp_path / "b"), stock.flat(state()))


@pytest.mark.parametrize(
    ("topology", "sharding"),
    [
        (TWO_GROUPS, []),
        (TWO_GROUPS, ["columns=row_wise"]),
        (TWO_GROUPS, ["t=column_wise:2"]),
        (TWO_GROUPS, ["tiny=table_wise"]),
        (ckpt.Topology(8), []),
        (ckpt.Topology(2), []),
        (ckpt.Topology(4, sharding_group_size=2), []),
    ],
)
def test_the_chunks_are_those_of_a_copy(tmp_path, monkeypatch, topology, sharding):
    monkeypatch.setattr(cutting, "BAND_BYTES", 500 * 128)  # so that halves of old shards are whole chunks
    source = ours(tmp_path, fsdp=cut(rand(16, 4), 0, [4] * 4))
    result = converters.reshard(source, tmp_path / "linked", topology, sharding=sharding, link=True)
    converters.reshard(source, tmp_path / "copied", topology, sharding=sharding)
    assert chunks(tmp_path / "linked") == chunks(tmp_path / "copied")
    assert shards(tmp_path / "linked") == shards(tmp_path / "copied")
    stock.assert_same(read_dcp(tmp_path / "linked"), read_dcp(tmp_path / "copied"))
    assert ckpt.verify(tmp_path / "linked").ok
    assert reasons(result)  # at least for the tensor that is cut over the whole world
    if (topology, sharding) == (TWO_GROUPS, []):
        assert result.bytes - result.linked_bytes == 16 * 4 * 4


def test_files_of_stock_dcp_are_copied(tmp_path, run):
    source = write_dcp(tmp_path / "a", state())
    output = run("reshard", source, tmp_path / "b", "--world-size", 8, "--sharding-group-size", 4, "--link").output
    assert "another program wrote the source" in output
    assert "linked 0 B" in output
    assert all(file.stat().st_nlink == 1 for file in source.iterdir())


def test_a_file_with_the_bytes_of_a_removed_key_is_copied(tmp_path):
    secret = rand(4, seed=9)
    source = ours(tmp_path, secret=secret)

    def remove(metadata):
        del metadata.state_dict_metadata["secret"]
        metadata.storage_data = {index: info for index, info in metadata.storage_data.items() if index.fqn != "secret"}
        vars(metadata).pop("ckpt_crc32")

    stock.edit_metadata(source, remove)
    result = converters.reshard(source, tmp_path / "b", TWO_GROUPS, link=True)
    assert "no part of the result" in reasons(result)
    assert 0 < result.linked_bytes < result.bytes
    assert not any(secret.numpy().tobytes() in data for data in stock.snapshot(tmp_path / "b").values())


@pytest.mark.parametrize("is_there", [False, True])
def test_the_result_is_private_and_the_source_keeps_its_mode(tmp_path, is_there):
    source = ours(tmp_path)
    for file in source.iterdir():
        file.chmod(0o644)
    source.chmod(0o700)
    before = modes(source)
    target = tmp_path / "b"
    if is_there:
        target.mkdir()
        target.chmod(0o755)
    result = converters.reshard(source, target, TWO_GROUPS, link=True)
    assert modes(source) == before
    if is_there:
        assert "more private" in reasons(result)
        assert not any(file.stat().st_mode & 0o077 for file in target.iterdir())
    else:
        assert result.linked_bytes == result.bytes
        assert not target.stat().st_mode & 0o077


@pytest.mark.parametrize("has_reflinks", [False, True])
def test_without_hard_links(tmp_path, monkeypatch, has_reflinks):
    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "no links")

    source = ours(tmp_path)
    for file in source.iterdir():
        file.chmod(0o600)
    monkeypatch.setattr(os, "link", refuse)
    if has_reflinks:
        monkeypatch.setattr(linux, "reflink", lambda old, new: os.write(new, os.read(old, 1 << 24)))
    result = converters.reshard(source, tmp_path / "b", TWO_GROUPS, link=True)
    assert result.linked_bytes == (result.bytes if has_reflinks else 0)
    assert ("has refused" in reasons(result)) != has_reflinks
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "b").iterdir()} == {0o600}
    assert ckpt.verify(tmp_path / "b").ok


def test_a_source_of_symbolic_links_gives_real_files(tmp_path):
    source = ours(tmp_path)
    shutil.copytree(source, tmp_path / "view", copy_function=os.symlink)
    assert converters.reshard(tmp_path / "view", tmp_path / "b", TWO_GROUPS, link=True).linked_bytes
    shutil.rmtree(source)
    stock.assert_same(read_dcp(tmp_path / "b"), stock.flat(state()))


def test_a_resumed_job_writes_into_no_link(tmp_path, monkeypatch):
    source = ours(tmp_path)
    before = stock.snapshot(source)
    original = CloneUnit.run
    calls = []

    def fail_after_linking(*args):
        calls.append(original(*args))
        if len(calls) == 2:
            raise StorageError("The disk is gone.")
        return calls[-1]

    monkeypatch.setattr(CloneUnit, "run", fail_after_linking)
    with pytest.raises(StorageError, match="gone"):
        converters.reshard(source, tmp_path / "b", TWO_GROUPS, link=True, workers=1)
    converters.reshard(source, tmp_path / "b", TWO_GROUPS, link=True, resume=True)
    assert stock.snapshot(source) == before
    stock.assert_same(read_dcp(tmp_path / "b"), stock.flat(state()))


def test_damage_in_a_reused_file_is_still_found(tmp_path):
    source = ours(tmp_path)
    stock.flip(next(source.glob("__0_*")), rand(ROWS, 32)[1].numpy().tobytes())
    converters.reshard(source, tmp_path / "b", TWO_GROUPS, link=True)
    with pytest.raises(ckpt.CheckpointError, match="corrupt"):
        ckpt.open(tmp_path / "b")[WEIGHT][:]


def test_several_folders(tmp_path):
    for name in ("model", "optim"):
        write_dcp(tmp_path / "stock" / name, state()[name])
    converters.reshard(tmp_path / "stock", tmp_path / "a", ckpt.Topology(4))
    result = converters.reshard(tmp_path / "a", tmp_path / "b", TWO_GROUPS, link=True)
    assert result.linked_bytes == result.bytes
    assert ckpt.verify(tmp_path / "b").ok
    for name in ("model", "optim"):
        stock.assert_same(read_dcp(tmp_path / "b" / name), stock.flat(state()[name]))


def test_a_delta_is_made_whole(tmp_path):
    source = ours(tmp_path)
    converters.convert(source, tmp_path / "delta", parent=source)
    assert "delta" in reasons(converters.reshard(tmp_path / "delta", tmp_path / "b", TWO_GROUPS, link=True))
    stock.assert_same(read_dcp(tmp_path / "b"), stock.flat(state()))


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "az", "gs"])
def test_the_server_copies(tmp_path, request, monkeypatch, store):
    root = request.getfixturevalue(store)
    source = ours(tmp_path, f"{root}/a")
    opened = []
    original = RemoteStore.open
    monkeypatch.setattr(RemoteStore, "open", lambda store, path: opened.append(path) or original(store, path))
    result = converters.reshard(source, f"{root}/b", TWO_GROUPS, link=True)
    assert result.linked_bytes == result.bytes
    assert opened
    assert not any(path.endswith(".distcp") for path in opened)
    assert "one store" in reasons(converters.reshard(source, tmp_path / "elsewhere", TWO_GROUPS, link=True))
    ckpt.sync(f"{root}/b", tmp_path / "b")
    stock.assert_same(read_dcp(tmp_path / "b"), stock.flat(state()))
