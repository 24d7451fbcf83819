"""Damaged files end in the right values or a CheckpointError: never another exception, a hang or a huge allocation."""

import random
import re
import tracemalloc

import pytest
from click.testing import CliRunner

import ckpt
import cli
import converters
from tests.stock import FIXTURES, bits, fixture_copy

# Whether every byte that matters is under a checksum. Stock DCP's `.metadata` is not, so it is damaged apart.
CHECKSUMMED = {
    "dcp": False,
    "dcp_zstd": False,
    "dcp_safetensors_format": False,
    "ours": True,
    "torchsave": True,
    "ranks_shardedtensor": True,
    "ranks_dtensor_2d": True,
    "torchsave_nozip": False,
    "safetensors_tied": False,
    "hf_index": False,
    "hf_sharded": False,
    "snapshot": False,
}


def mutated(data, rng):
    at = rng.choice(
        [
            rng.randrange(len(data)),
            rng.randrange(min(len(data), 900)),
            len(data) - 1 - rng.randrange(min(len(data), 200)),
        ]
    )
    kind, numbers = rng.randrange(4), list(re.finditer(rb"(?<=[\[,: ])\d+", data))
    if kind == 0:
        return data[:at]
    if kind == 1:
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    if kind == 2 and numbers:
        number = rng.choice(numbers)
        return data[: number.start()] + rng.choice([b"0", b"9", b"-1", b"1e99", b"9" * 14]) + data[number.end() :]
    absurd = rng.choice([b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0" * 4, b"\xff"])
    return data[:at] + absurd + data[at + len(absurd) :]


def contents(path):
    return {key: bits(value) if hasattr(value, "shape") else repr(value) for key, value in ckpt.open(path).items()}


@pytest.mark.parametrize("name", CHECKSUMMED)
def test_mutations(name, tmp_path):
    source, _ = fixture_copy(FIXTURES / f"{name.replace('ours', 'dcp')}-torch2.13", tmp_path / "in")
    if name == "ours":
        source = converters.reshard(source, tmp_path / "ours", ckpt.Topology(2)) and tmp_path / "ours"
    want, rng, refused = contents(source), random.Random(name), 0
    files = sorted(file for file in source.rglob("*") if file.is_file() and file.name != "ckpt.json")
    tracemalloc.start()
    for _ in range(40):
        file = rng.choice(files + [file for file in files if "metadata" in file.name])
        original = file.read_bytes()
        file.write_bytes(mutated(original, rng))
        try:
            for command in ("inspect", "verify"):
                CliRunner().invoke(cli.main, [command, str(source)], catch_exceptions=False)
            converters.convert(source, tmp_path / "out.pt", overwrite=True)
            got = contents(source)
            assert got == want or not (CHECKSUMMED[name] or (name == "dcp" and file.suffix == ".distcp"))
        except ckpt.CheckpointError:
            refused += 1
        file.write_bytes(original)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused >= 10 and peak < 128 << 20
