"""Reading what every version and variant of DCP writes, and writing what it reads."""

import argparse
import collections
import os
import pickle
import random
import shutil
import zipfile
from io import BytesIO

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.filesystem import SerializationFormat

import ckpt
import converters
from ckpt.core.errors import UnsupportedError
from tests import stock
from tests.stock import FIXTURES, bits, cut, rand, write_dcp

DCP_FIXTURES = sorted(FIXTURES.glob("dcp*"))


@pytest.mark.parametrize("folder", DCP_FIXTURES, ids=lambda folder: folder.name)
def test_fixture_reads_and_reshards(folder, tmp_path, run):
    want, opened = load_file(folder / "expected.safetensors"), ckpt.open(folder)
    stock.assert_same({key: opened[key] for key in opened if hasattr(opened[key], "shape")}, want)
    run("verify", folder)
    converters.reshard(folder, tmp_path / "out", ckpt.Topology(3))
    loaded = stock.read_dcp(tmp_path / "out")
    stock.assert_same({key: value for key, value in loaded.items() if torch.is_tensor(value)}, want)
    if "step" in opened:
        assert opened["step"] == loaded["step"] == 42
    run("diff", folder, tmp_path / "out")


def test_the_first_format_version_still_opens(run):
    folder = FIXTURES / "format-1"
    opened = ckpt.open(folder)
    assert bits(opened[stock.WEIGHT]) == bits(torch.arange(320.0).reshape(10, 32)) and opened["step"] == 7
    report = run("inspect", folder, "--json")
    assert report["topology"] == {"world_size": 4, "sharding_group_size": 2, "node_size": None, "inter_host": False}
    assert report["tables"][0]["column_blocks"] == [8, 24] and not report["tables"][0]["inferred"]
    assert [note["kind"] for note in report["notes"]] == ["split"]
    run("verify", folder)


def test_our_items_are_valid_zips(tmp_path):
    converters.reshard(FIXTURES / "dcp-torch2.13", tmp_path / "out", ckpt.Topology(2))
    for info in stock.read_metadata(tmp_path / "out").storage_data.values():
        item = (tmp_path / "out" / info.relative_path).read_bytes()[info.offset : info.offset + info.length]
        assert zipfile.ZipFile(BytesIO(item)).testzip() is None


@pytest.mark.parametrize(
    "index",
    [3, -1, slice(2, 9), slice(None, None, -3), (slice(1, 5), 2), (..., 1), (4, slice(2, 6)), [7, 0, 7], slice(5, 5)],
    ids=str,
)
def test_indexing_is_numpys(tmp_path, index):
    table = rand(10, 8)
    opened = ckpt.open(write_dcp(tmp_path / "a", {"t": cut(table, 0, [1, 6, 3])}))
    assert bits(opened["t"][index]) == bits(table.numpy()[index])


def test_a_slice_checks_the_chunks_that_it_touches(tmp_path):
    table = rand(10, 8)
    folder = write_dcp(tmp_path / "a", {"t": cut(table, 0, [5, 5])})
    stock.flip(folder / "__1_0.distcp", bits(table[9])[2])
    assert bits(ckpt.open(folder)["t"][:5]) == bits(table[:5])
    with pytest.raises(ckpt.CheckpointError, match=r"__1_0\.distcp is corrupt.*'t'"):
        ckpt.open(folder)["t"][5]


def test_large_strided_chunks(tmp_path):
    state = {
        "transposed": rand(40, 30000).t(),
        "wide": rand(2, 700000),
        "nhwc": rand(6, 50, 40, 40).permute(0, 3, 1, 2),
    }
    converters.reshard(write_dcp(tmp_path / "a", state), tmp_path / "b", ckpt.Topology(2), memory="1MiB")
    stock.assert_same(stock.read_dcp(tmp_path / "b"), state)


def test_plain_values(tmp_path):
    values = {
        "rng": random.Random(1).getstate(),
        "mixed": (b"\x00\xff", b"", {1, 2}, 1j, None, 10**30, np.float32(1.5)),
        "milestones": (collections.Counter({3: 1}),),
    }
    arrays = (np.arange(6).reshape(2, 3).T, torch.arange(3))
    opened = ckpt.open(write_dcp(tmp_path / "a", {**values, "arrays": arrays}))
    assert {key: opened[key] for key in values} == values
    assert [bits(array) for array in opened["arrays"]] == [bits(array) for array in arrays]


class Settings:
    def __init__(self, value):
        self.value = value


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_foreign_value_is_copied_but_decoded_only_if_allowed(tmp_path):
    converters.reshard(write_dcp(tmp_path / "a", {"settings": Settings(3)}), tmp_path / "b", ckpt.Topology(2))
    with pytest.raises(ckpt.CheckpointError, match=r"'settings'.*tests\.formats\.test_dcp\.Settings.*allow="):
        ckpt.open(tmp_path / "b")["settings"]
    assert ckpt.open(tmp_path / "b", allow=[Settings])["settings"].value == 3
    assert ckpt.open(tmp_path / "b", allow=["tests.formats.test_dcp.Settings"])["settings"].value == 3


def test_metadata_is_never_executed(tmp_path, run):
    folder = write_dcp(tmp_path / "a", {"w": rand(2)})
    (folder / ".metadata").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    assert "posix.mkdir" in run("inspect", folder, code=1).stderr
    assert not (tmp_path / "ran").exists()


def test_a_flat_state_dict_of_many_tensors_opens(tmp_path, run):
    state = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(200))).state_dict()
    stock.dcp.save(state, checkpoint_id=tmp_path / "a", no_dist=True)
    run("verify", tmp_path / "a")
    stock.assert_same(ckpt.open(tmp_path / "a"), state)


def test_metadata_past_the_size_limit(tmp_path, run):
    with (tmp_path / ".metadata").open("wb") as file:
        file.truncate(3 << 30)
    assert "past the limit of 2.0 GiB" in run("inspect", tmp_path, code=1).stderr


@pytest.mark.parametrize("path", ["../other/__0_0.distcp", "/tmp/__0_0.distcp"])
def test_paths_may_not_leave_the_folder(tmp_path, path):
    folder = write_dcp(tmp_path / "a", {"w": rand(2)})
    stock.edit_metadata(folder, lambda m: [setattr(info, "relative_path", path) for info in m.storage_data.values()])
    with pytest.raises(ckpt.CheckpointError, match="outside"):
        ckpt.open(folder)


def test_rank_metadata_needs_every_rank(tmp_path):
    folder = shutil.copytree(FIXTURES / "dcp_rank_metadata-torch2.13", tmp_path / "a")
    (folder / "__1.metadata").unlink()
    with pytest.raises(ckpt.CheckpointError, match=r"lacks __1\.metadata"):
        ckpt.open(folder)


def test_an_unknown_key_suggests_the_nearest():
    with pytest.raises(KeyError, match=r"Did you mean 'model\.st_rows'"):
        ckpt.open(FIXTURES / "dcp-torch2.13")["model.st_row"]


def test_allow_reaches_the_metadata(tmp_path, run):
    folder = write_dcp(tmp_path / "a", {"w": rand(2)})
    extra = {"arguments": argparse.Namespace(lr=0.1), "seen": collections.OrderedDict(a={1})}
    stock.edit_metadata(folder, lambda metadata: metadata.planner_data.update(extra))
    assert "argparse.Namespace" in run("verify", folder, code=1).stderr
    run("verify", folder, "--allow", "argparse.Namespace")


class Tagged(torch.Tensor):
    pass


def test_an_item_may_be_an_allowed_subclass_with_a_long_pickle(tmp_path):
    tensor = rand(4).as_subclass(Tagged)
    tensor.history = "x" * 100_000
    folder = write_dcp(tmp_path / "a", {"w": rand(4)})
    torch.save(tensor, folder / "__0_0.distcp")
    size = (folder / "__0_0.distcp").stat().st_size
    stock.edit_metadata(folder, lambda metadata: setattr(*metadata.storage_data.values(), "length", size))
    with pytest.raises(UnsupportedError, match=r"'w'.*Tagged.*allow="):
        ckpt.open(folder)["w"][:]
    assert bits(ckpt.open(folder, allow=[Tagged])["w"]) == bits(rand(4))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["quantized", "complex32"])
def test_an_unsupported_tensor_is_named_and_can_be_left_out(tmp_path, run, kind):
    odd = {
        "quantized": torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8),
        "complex32": torch.zeros(2, dtype=torch.complex32),
    }
    stock.dcp.save({"odd": odd[kind], "w": rand(3)}, checkpoint_id=tmp_path / "a", no_dist=True)
    run("inspect", tmp_path / "a")
    with pytest.raises(UnsupportedError, match=f"'odd'.*{kind}.*--exclude"):
        converters.reshard(tmp_path / "a", tmp_path / "b", ckpt.Topology(2))
    converters.convert(tmp_path / "a", tmp_path / "b", exclude=["odd"])
    stock.assert_same(stock.read_dcp(tmp_path / "b"), {"w": rand(3)})
    run("sync", tmp_path / "a", tmp_path / "copy")
    assert (tmp_path / "copy/__0_0.distcp").read_bytes() == (tmp_path / "a/__0_0.distcp").read_bytes()


def test_a_safetensors_header_is_read_once_for_each_opening(tmp_path, read):
    for size in (1, 2):
        state = {f"t{number}": rand(size, seed=number) for number in range(50)}
        writer = stock.dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
        stock.dcp.save(state, storage_writer=writer, no_dist=True)
        opened = ckpt.open(tmp_path)
        read.clear()
        stock.assert_same(opened, state)
        assert sum(size > 1000 for size in read) == 1
