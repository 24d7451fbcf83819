"""A damaged file gives the right values or a CheckpointError: never another exception, a hang or a huge allocation.

Where no checksum covers the damage, the right values are those that another reader finds in the damaged file.
"""

import json
import random
import re
import tracemalloc
from urllib.parse import unquote

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors import safe_open
from safetensors.torch import load, load_file

import ckpt
import cli
import converters
from ckpt.core.errors import DamagedError
from tests import stock
from tests.stock import FIXTURES, bits, fixture_copy


def read_stream(folder):
    return stock.flat(torch.load(folder / "model.pt", weights_only=True))


def read_safetensors(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors.update(load_file(file))
        aliases = safe_open(file, "pt").metadata() or {}
        tensors.update({name: tensors[kept] for name, kept in aliases.items() if kept in tensors})
    return tensors


def assembled(parts):
    """Returns the tensor that these offsets and shards make up."""
    corners = [[offset + size for offset, size in zip(offsets, shard.shape)] for offsets, shard in parts]
    whole = torch.zeros([max(stops) for stops in zip(*corners)], dtype=parts[0][1].dtype)
    for (offsets, shard), stops in zip(parts, corners):
        whole[tuple(map(slice, offsets, stops))] = shard
    return whole


def read_rank_safetensors(folder):
    parts = {}
    for file in sorted(folder.iterdir(), reverse=True):
        sharding = json.loads(safe_open(file, "pt").metadata()["DCP_SHARDING_INFO"])
        for key, shard in load_file(file).items():
            parts.setdefault(key, []).append((sharding[key]["saved_offsets"], shard))
    return {key: assembled(own) for key, own in parts.items()}


def read_safetensors_items(folder):
    """Stock DCP writes this variant, but cannot read it."""
    parts = {}
    for index, info in stock.read_metadata(folder).storage_data.items():
        if index.offset is not None:
            shard = load((folder / info.relative_path).read_bytes()[info.offset :])[index.fqn]
            parts.setdefault(index.fqn, []).append((index.offset, shard))
    return {key: assembled(own) for key, own in parts.items()}


def read_snapshot(folder):
    def tensor(entry):
        data = (folder / entry["location"]).read_bytes()[slice(*entry.get("byte_range") or [None])]
        if entry["serializer"] == "torch_save":
            return torch.load(folder / entry["location"], weights_only=True)
        dtype = getattr(torch, entry["dtype"].removeprefix("torch."))
        return torch.frombuffer(bytearray(data), dtype=dtype).reshape(entry["shape"])

    parts = {}
    manifest = json.loads((folder / ".snapshot_metadata").read_text())["manifest"]
    for name in sorted(manifest, reverse=True):  # so that the lowest rank's copy is the one that stays
        entry = manifest[name]
        key = ".".join(unquote(step) for step in name.split("/")[1:])
        if entry["type"] == "Tensor":
            parts[key] = [([0] * len(entry["shape"]), tensor(entry))]
        for shard in entry.get("shards", entry.get("chunks", [])):
            parts.setdefault(key, []).append((shard["offsets"], tensor(shard["tensor"])))
    return {key: assembled(own) for key, own in parts.items()}


# For each format, the files in which something that matters has no checksum, and another reader for the format.
UNCHECKED = {
    "ours": (None, None),
    "torchsave": (None, None),
    "ranks_shardedtensor": (None, None),
    "ranks_dtensor_2d": (None, None),
    "dcp": (".metadata", stock.read_dcp),
    "dcp_zstd": (".metadata", stock.read_dcp),
    "dcp_safetensors_format": ("*", read_safetensors_items),
    "torchsave_nozip": ("*", read_stream),
    "safetensors_tied": ("*", read_safetensors),
    "hf_index": ("*.safetensors", read_safetensors),
    "hf_sharded": ("*", read_rank_safetensors),
    "snapshot": ("*", read_snapshot),
}


def mutated(data, rng):
    at = rng.choice(
        [
            rng.randrange(len(data)),
            rng.randrange(min(len(data), 900)),
            len(data) - 1 - rng.randrange(min(len(data), 200)),
        ]
    )
    kind = rng.randrange(4)
    numbers = list(re.finditer(rb"(?<=[\[,: ])\d+", data))
    if kind == 0:
        return data[:at]
    if kind == 1:
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    if kind == 2 and numbers:
        number = rng.choice(numbers)
        return data[: number.start()] + rng.choice([b"0", b"9", b"-1", b"1e99", b"9" * 14]) + data[number.end() :]
    absurd = rng.choice([b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0" * 4, b"\xff"])
    return data[:at] + absurd + data[at + len(absurd) :]


def tensors_in(state):
    tensors = {}
    for key, value in state.items():
        if hasattr(value, "shape"):
            dtype, shape, data = bits(value)
            if dtype == "bool":  # torch turns any byte but zero into a one
                data = (np.frombuffer(data, np.uint8) != 0).tobytes()
            tensors[key] = (dtype, shape, data)
    return tensors


def contents(path):
    opened = dict(ckpt.open(path))
    return tensors_in(opened), {key: repr(value) for key, value in opened.items() if not hasattr(value, "shape")}


def succeeds(*words):
    result = CliRunner().invoke(cli.main, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code in (0, 1), result.output
    return result.exit_code == 0


@pytest.mark.long_except("ours")
@pytest.mark.parametrize("name", UNCHECKED)
def test_mutations(name, tmp_path):
    source, _ = fixture_copy(FIXTURES / f"{name.replace('ours', 'dcp')}-torch2.13", tmp_path / "in")
    if name == "ours":
        converters.reshard(source, tmp_path / "ours", ckpt.Topology(2))
        source = tmp_path / "ours"
    unchecked_files, other_reader = UNCHECKED[name]
    want = contents(source)
    if other_reader:
        assert tensors_in(other_reader(source)) == want[0]
    rng = random.Random(name)
    files = sorted(file for file in source.rglob("*") if file.is_file() and file.name != "ckpt.json")
    files += [file for file in files if "metadata" in file.name]
    refused = 0
    tracemalloc.start()
    try:
        for _ in range(40):
            file = rng.choice(files)
            original = file.read_bytes()
            file.write_bytes(mutated(original, rng))
            succeeds("inspect", source)
            is_verified = succeeds("verify", source)
            try:
                converters.convert(source, tmp_path / "out.pt", overwrite=True)
                got = contents(source)
            except ckpt.CheckpointError as error:
                refused += 1
                assert not (is_verified and isinstance(error, DamagedError)), f"verify missed this: {error}"
            else:
                if got != want:
                    assert unchecked_files and file.match(unchecked_files), f"damage to {file.name} went unnoticed"
                    assert got[0] == tensors_in(other_reader(source))
            file.write_bytes(original)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refused >= 10
    assert peak < 128 << 20
