"""Every format in, three out, each read back by its own library."""

import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpt
from tests import stock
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
        assert dropped == (list(values) if name.endswith("safetensors") else [])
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
    state = {key: torch.zeros_like(value) for key, value in want.items()}
    ckpt.load(source, state, strict=False)
    assert_same(state, want)


def test_paths_as_people_type_them(tmp_path, run, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    blobs, want = fixture_copy(FIXTURES / "hf_index-torch2.13", tmp_path / "cache")
    links = tmp_path / "snapshot"
    links.mkdir()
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


@pytest.mark.long_except("a.pt")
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
@pytest.mark.long
def test_a_published_model_goes_round_unchanged(tmp_path, run):
    from huggingface_hub import hf_hub_download

    published = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    run("reshard", published, tmp_path / "dcp", "--world-size", 4)
    assert len({file.name.split("_")[2] for file in (tmp_path / "dcp").glob("*.distcp")}) == 4
    run("convert", tmp_path / "dcp", tmp_path / "a.pt")
    run("convert", tmp_path / "a.pt", tmp_path / "a.safetensors")
    assert_same(load_file(tmp_path / "a.safetensors"), load_file(published))
