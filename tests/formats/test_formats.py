"""Every format in, three out, each read back by its own library."""

import collections
import datetime
import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpt
import converters
from ckpt.formats.codecs import zip_writer
from tests import stock
from tests.formats.test_dcp import Settings, Trap
from tests.stock import FIXTURES, assert_same, fixture_copy, rand, write_dcp

ALL = sorted(folder for folder in FIXTURES.iterdir() if (folder / "expected.safetensors").exists())


def tensors(state):
    return {key: value for key, value in state.items() if torch.is_tensor(value)}


def read_shards(folder):
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {key: load_file(folder / name)[key] for key, name in homes.items()}


@pytest.mark.parametrize("fixture", ALL, ids=lambda folder: folder.name)
def test_every_fixture_converts_to_every_format(fixture, tmp_path, run):
    source, want = fixture_copy(fixture, tmp_path / "in")
    if "tied" in fixture.name:
        want["1.weight"] = want["0.weight"]
    run("verify", source)
    run("inspect", source)
    values = {key: value for key, value in ckpt.open(source).items() if key not in want}
    for name in ("dcp", "a.pt", "a.safetensors"):
        notes = run("convert", source, tmp_path / name, "--json")["notes"]
        dropped = [note["key"] for note in notes if note["kind"] in ("dropped", "diverged")]
        assert dropped == list(values) * name.endswith("safetensors")
        run("verify", tmp_path / name)
    run("convert", source, tmp_path / "shards", "--to", "safetensors", "--max-shard-size", 100)
    run("reshard", source, tmp_path / "three", "--world-size", 3)
    assert_same(load_file(tmp_path / "a.safetensors"), want)
    assert_same(read_shards(tmp_path / "shards"), want)
    for name in ("dcp", "three"):
        assert_same(stock.read_dcp(tmp_path / name), {**want, **values})
    for mmap in (False, True):
        loaded = stock.flat(torch.load(tmp_path / "a.pt", weights_only=True, mmap=mmap))
        assert_same(tensors(loaded), want)
    run("diff", source, tmp_path / "dcp")
    ckpt.load(source, state := {key: torch.zeros_like(value) for key, value in want.items()}, strict=False)
    assert_same(state, want)


@pytest.mark.parametrize("name", ["dcp-torch2.13", "torchsave-torch2.13", "snapshot-torch2.13"])
def test_plain_values_reach_a_torch_file(name, tmp_path):
    converters.convert(fixture_copy(FIXTURES / name, tmp_path / "in")[0], tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", weights_only=True)
    assert loaded["optim"]["param_groups"] == [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0]}]
    assert loaded.get("progress", loaded)["step"] == 42


def test_a_torch_file_keeps_its_structure(tmp_path):
    values = {
        "ints": {0: "a", "1": -(2**70)},
        "empty": {},
        "odd": {(1, 2): 3},
        "torch": (torch.Size([2]), torch.bfloat16, torch.device("cuda", 1)),
        "python": (b"\xff", b"", {1}, 2j, None, bytearray(b"x"), collections.OrderedDict(a=1), float("inf")),
    }
    flat = rand(12)
    torch.save({**values, "views": [flat[:4], flat[4:].view(2, 4).t()], "pair": (flat[2:5], 1)}, tmp_path / "0.bin")
    converters.convert(tmp_path / "0.bin", tmp_path / "dcp")
    converters.convert(tmp_path / "0.bin", tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", weights_only=True)
    assert {key: loaded[key] for key in values} == values and torch.equal(loaded["views"][1], flat[4:].view(2, 4).t())
    assert torch.equal(loaded["pair"][0], flat[2:5]) and torch.equal(
        stock.read_dcp(tmp_path / "dcp")["pair"][0], flat[2:5]
    )


def test_what_weights_only_refuses_is_named(tmp_path):
    state = {"day": datetime.date(2020, 1, 2), "own": Settings(1), "loss": np.float64(0.5), "w": rand(2)}
    result = converters.convert(write_dcp(tmp_path / "a", state), tmp_path / "a.pt")
    assert [(n.kind, n.key) for n in result.notes] == [("dropped", "day"), ("dropped", "own"), ("changed", "loss")]
    assert_same(torch.load(tmp_path / "a.pt", weights_only=True), {"loss": 0.5, "w": rand(2)})
    torch.save(state, tmp_path / "b.pt")
    converters.convert(tmp_path / "b.pt", tmp_path / "b", allow=[Settings])
    assert stock.read_dcp(tmp_path / "b")["own"].value == 1


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_file_is_never_executed(tmp_path, run, zipped):
    torch.save({"x": Trap(tmp_path / "ran")}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert "posix.mkdir" in run("inspect", tmp_path / "a.pt", code=1).stderr and not (tmp_path / "ran").exists()


def test_a_zip_with_wide_records(tmp_path):
    """Past 65,535 members the directory takes the form that files over 4 GiB need."""
    layout = zip_writer.ZipLayout()
    frames = [layout.add(f"data/{n}", 0) for n in range(70000)]
    (tmp_path / "a.zip").write_bytes(b"".join(f.head + f.tail(0) for f in frames) + layout.directory([0] * 70000))
    assert len(zipfile.ZipFile(tmp_path / "a.zip").namelist()) == 70000


@pytest.mark.parametrize("name", [folder.name for folder in ALL if folder.name.startswith("ranks")])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_rank_file_is_named(name, rank, tmp_path, run):
    source, _ = fixture_copy(FIXTURES / name, tmp_path / "in")
    (source / f"rank{rank}.pt").unlink()
    assert f"lacks rank{rank}.pt" in run("convert", source, tmp_path / "a.pt", code=1).stderr


def test_a_missing_shard_is_named(tmp_path, run):
    for name, file in (("hf_index", "model-00002-of-00002"), ("hf_sharded", "shard-00001-model-00001-of-00001")):
        source, _ = fixture_copy(FIXTURES / f"{name}-torch2.13", tmp_path / name)
        (source / f"{file}.safetensors").unlink()
        assert file[:11] in run("inspect", source, code=1).stderr


def test_rank_files_by_any_name_and_beside_others(tmp_path, run):
    source, want = fixture_copy(FIXTURES / "ranks_torchrec-torch2.13", tmp_path / "in")
    for rank in (0, 1):
        os.rename(source / f"rank{rank}.pt", source / f"step5-part{rank + 9}")
    torch.save({"lr": 1}, source / "schedule.pt")
    assert "schedule.pt" in run("convert", source, tmp_path / "a.safetensors").stderr
    assert_same(load_file(tmp_path / "a.safetensors"), want)
    for rank in (0, 1):
        shutil.copy(source / f"step5-part{rank + 9}", source / f"step6-part{rank + 9}")
    assert "several checkpoints" in run("inspect", source, code=1).stderr
    run("diff", source / "step6-part10", tmp_path / "a.safetensors")


def test_replicas_that_differ_are_named(tmp_path, run):
    source, want = fixture_copy(FIXTURES / "snapshot_chunked-torch2.13", tmp_path / "in")
    (source / "1/optim/state/0/exp_avg").write_bytes(bytes(12))
    result = converters.convert(source, tmp_path / "out")
    assert [(note.kind, note.key) for note in result.notes] == [("diverged", "optim.state.0.exp_avg")]
    assert_same(tensors(stock.read_dcp(tmp_path / "out")), want)


def test_paths_as_people_type_them(tmp_path, run, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    blobs, want = fixture_copy(FIXTURES / "hf_index-torch2.13", tmp_path / "cache")
    (links := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        (links / file.name).symlink_to(file.rename(blobs / f"{number:x}f"))
    (links / "config.json").write_text("{}")
    for path in ("~/snapshot/", f"file://{links}", links / "model.safetensors.index.json"):
        run("convert", path, "~/out/", "--to", "SafeTensors", "--overwrite", "--memory", "0.5GiB")
        assert_same(read_shards(tmp_path / "out"), want)
        assert len(os.listdir(tmp_path / "out")) == 3 and (tmp_path / "out" / "config.json").exists()


def test_formats_are_found_by_content(tmp_path, run):
    save_file({"w": rand(3)}, tmp_path / "a.pt", {"author": "x"})
    assert run("inspect", tmp_path, "--json")["format"] == "safetensors"
    assert "structure only" in run("verify", tmp_path).stdout
    torch.save({"w": rand(3)}, tmp_path / "b.safetensors")
    run("diff", tmp_path / "a.pt", tmp_path / "b.safetensors")
    assert "folder of checkpoints (a.pt, b.safetensors)" in run("inspect", tmp_path, code=1).stderr
    run("convert", tmp_path / "a.pt", tmp_path / "c.safetensors")
    assert safe_open(tmp_path / "c.safetensors", "pt").metadata()["author"] == "x"


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_one_file_is_whole_or_absent(name, tmp_path, run):
    table = rand(300000, 64)
    source = write_dcp(tmp_path / "in", {"t": stock.cut(table, 1, [16, 48])})
    run("convert", source, tmp_path / name, "--memory", "2MiB")
    assert "already exists" in run("convert", source, tmp_path / name, code=1).stderr
    assert "the same" in run("convert", tmp_path / name, tmp_path / name, "--overwrite", code=2).stderr
    stock.flip(source / "__1_0.distcp", stock.bits(table[-1, 16:])[2])
    assert "corrupt" in run("convert", source, tmp_path / name, "--overwrite", code=1).stderr
    assert_same((torch.load if name == "a.pt" else load_file)(tmp_path / name), {"t": table})
    assert sorted(os.listdir(tmp_path)) == [name, "in"]


@pytest.mark.slow
def test_a_published_model_goes_round_unchanged(tmp_path, run):
    from huggingface_hub import hf_hub_download

    published = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    run("reshard", published, tmp_path / "dcp", "--world-size", 4)
    assert len({file.name.split("_")[2] for file in (tmp_path / "dcp").glob("*.distcp")}) == 4
    run("convert", tmp_path / "dcp", tmp_path / "a.pt")
    run("convert", tmp_path / "a.pt", tmp_path / "a.safetensors")
    assert_same(load_file(tmp_path / "a.safetensors"), load_file(published))
