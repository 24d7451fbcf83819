"""One rule over commands and formats: whoever reads bytes that have a checksum notices a flipped bit."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpt
import converters
from ckpt.core.errors import DamagedError
from tests.dynamic.dumps import arrays, write_dump
from tests.stock import bits, flip, one_table, rand, write_dcp

KEY = "model.ebc.embedding_bags.t.weight"
WEIGHT = rand(64, 8)
BIAS = rand(8, seed=1)
ROW = WEIGHT[40].numpy().tobytes()


@pytest.fixture
def source(tmp_path):
    write_dcp(tmp_path / "source", one_table(WEIGHT, head={"bias": BIAS}))
    return tmp_path / "source"


def as_earlier_release(folder):
    """Its index has a CRC for each shard, and none for a tensor."""
    file = folder / "model.safetensors.index.json"
    index = json.loads(file.read_text())
    manifest = json.loads(index["metadata"]["ckpt_manifest"])
    del manifest["tensor_crcs"], index["metadata"]["ckpt_crc32"]
    index["metadata"]["ckpt_manifest"] = json.dumps(manifest)
    file.write_text(json.dumps(index))


def written(source, format):
    folder = source.parent / "ours"
    folder.mkdir()
    if format.startswith("model."):
        converters.convert(source, folder / format)
        return folder / format
    options = {} if format == "dcp" else {"to": "safetensors", "max_shard_size": "1GB"}
    converters.convert(source, folder, **options)
    if format == "earlier shards":
        as_earlier_release(folder)
    return folder


def rot(folder, needle):
    (file,) = [file for file in folder.rglob("*") if file.is_file() and needle in file.read_bytes()]
    flip(file, needle)
    return file


READERS = {
    "convert": lambda path, source, out: converters.convert(path, out),
    "reshard": lambda path, source, out: converters.reshard(path, out, topology=ckpt.Topology(3)),
    "export": lambda path, source, out: converters.export(path, "t", out.with_suffix(".npy")),
    "sync": lambda path, source, out: ckpt.sync(path, out),
    "diff": lambda path, source, out: ckpt.diff(source, path),
    "stats": lambda path, source, out: ckpt.stats(path),
    "set": lambda path, source, out: converters.convert(source, out, set={"t": path}),
    "open": lambda path, source, out: ckpt.open(path)[KEY][:2],
    "load": lambda path, source, out: ckpt.load(path, one_table(torch.zeros(64, 8), head={"bias": torch.zeros(8)})),
}
FORMATS = ["dcp", "model.pt", "model.safetensors", "shards", "earlier shards"]


@pytest.mark.parametrize("format", FORMATS)
def test_every_reader_notices_a_flipped_bit_in_a_tensor(source, format, tmp_path):
    path = written(source, format)
    sound = ckpt.verify(path)
    assert sound.ok and not [note for note in sound.notes if note.kind == "unchecked"]
    for name, read in READERS.items():
        read(path, source, tmp_path / f"sound-{name}")
    file = rot(tmp_path / "ours", ROW)
    assert [problem.file for problem in ckpt.verify(path).problems] == [str(file)]
    for name, read in READERS.items():
        with pytest.raises(DamagedError, match="CRC"):
            read(path, source, tmp_path / f"rotten-{name}")


@pytest.mark.parametrize("format", ["model.safetensors", "shards", "earlier shards"])
def test_a_changed_header_is_noticed(source, format, tmp_path):
    path = written(source, format)
    (file,) = (tmp_path / "ours").glob("*.safetensors")
    file.write_bytes(file.read_bytes().replace(b'"F32"', b'"I32"'))
    with pytest.raises(DamagedError, match="CRC"):
        converters.convert(path, tmp_path / "out")


def test_a_flipped_bit_in_the_manifest_of_an_index_is_noticed(source):
    path = written(source, "shards")
    flip(path / "model.safetensors.index.json", b"sharded")
    with pytest.raises(DamagedError, match="CRC"):
        ckpt.inspect(path)


@pytest.mark.parametrize("format", ["model.safetensors", "shards"])
def test_the_sound_tensors_of_a_damaged_file_can_be_rescued(source, format, tmp_path):
    path = written(source, format)
    rot(tmp_path / "ours", ROW)
    converters.convert(path, tmp_path / "out.safetensors", exclude=["t"])
    assert bits(load_file(tmp_path / "out.safetensors")["head.bias"]) == bits(BIAS)


def test_a_file_that_the_library_has_edited_is_not_called_damaged(source, tmp_path):
    path = written(source, "model.safetensors")
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({**load_file(path), KEY: WEIGHT + 1}, tmp_path / "edited.safetensors", metadata)
    assert bits(ckpt.open(tmp_path / "edited.safetensors")[KEY]) == bits(WEIGHT + 1)


def test_an_uploaded_file_has_checksums_too(source, root, tmp_path):
    converters.convert(source, f"{root}/model.safetensors")
    ckpt.sync(f"{root}/model.safetensors", tmp_path / "back" / "model.safetensors")
    assert ckpt.diff(source, tmp_path / "back" / "model.safetensors").equal
    assert not ckpt.verify(rot(tmp_path / "back", ROW)).ok


def test_exported_parquet_has_checksums(source, tmp_path):
    converters.export(source, "t", tmp_path / "t.parquet")
    flip(tmp_path / "t.parquet", ROW)
    with pytest.raises(OSError, match="CRC"):
        pq.read_table(tmp_path / "t.parquet", page_checksum_verification=True)
    with pytest.raises(ckpt.CheckpointError, match="CRC"):
        converters.convert(source, tmp_path / "out", set={"t": tmp_path / "t.parquet"})


@pytest.mark.parametrize("format", ["dcp", "shards"])
def test_every_reader_notices_a_flipped_bit_in_a_side_file(source, format, tmp_path):
    (source / "config.json").write_text('{"hidden_size": 1024}')
    path = written(source, format)
    assert not ckpt.verify(path).notes
    file = rot(path, b"hidden_size")
    assert [problem.file for problem in ckpt.verify(path).problems] == [str(file)]
    for name in ("convert", "reshard", "sync", "diff"):
        with pytest.raises(DamagedError, match=r"config\.json.*CRC"):
            READERS[name](path, source, tmp_path / name)


@pytest.mark.parametrize("command", ["convert", "sync"])
def test_a_side_file_of_torch_save_is_checked_by_its_own_checksums(source, command, tmp_path):
    torch.save({"state": WEIGHT}, source / "optimizer.pt")
    READERS[command](source, source, tmp_path / "sound")
    assert (tmp_path / "sound" / "optimizer.pt").read_bytes() == (source / "optimizer.pt").read_bytes()
    flip(source / "optimizer.pt", ROW)
    with pytest.raises(DamagedError, match=r"optimizer\.pt.*CRC"):
        READERS[command](source, source, tmp_path / "out")


def test_a_configuration_may_be_edited_but_saved_state_may_not_be_cut_short(source, tmp_path):
    (source / "config.json").write_text("{}")
    (source / "position.pkl").write_bytes(bytes(100))
    path = written(source, "dcp")
    (path / "config.json").write_text('{"edited": true}')
    assert ckpt.verify(path).ok
    converters.convert(path, tmp_path / "edited")
    (path / "position.pkl").write_bytes(bytes(50))
    assert not ckpt.verify(path).ok
    with pytest.raises(DamagedError, match=r"position\.pkl"):
        converters.convert(path, tmp_path / "out")


@pytest.mark.parametrize("array", ["emb_values", "emb_keys"])
@pytest.mark.parametrize("unit", [512, 1 << 30])
def test_every_reader_notices_a_flipped_bit_in_a_dump(array, unit, tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt.dynamic.key_check.unit_bytes", lambda *_: unit)
    table = arrays()
    write_dcp(tmp_path / "source", {"head": {"bias": BIAS}})
    write_dump(tmp_path / "source" / "dynamicemb" / "model.ebc", table, 2)
    path = tmp_path / "ours"
    converters.reshard(tmp_path / "source", path, topology=ckpt.Topology(4))
    sound = ckpt.verify(path)
    assert sound.ok and not sound.notes
    file = rot(path, np.asarray(table[array][7]).tobytes())
    assert [problem.file for problem in ckpt.verify(path).problems] == [str(file)]
    for name in ("convert", "reshard", "export", "sync", "diff", "stats"):
        with pytest.raises(DamagedError, match="CRC"):
            READERS[name](path, tmp_path / "source", tmp_path / name)
