"""Reading safetensors files, and the shards behind an index."""

import os

import pytest
import torch
from safetensors.torch import save_file

import ckpt
import converters
from ckpt.core.errors import DamagedError, LimitError, NotACheckpointError, UnsupportedError
from tests.stock import FIXTURES, assert_same, fixture_copy, rand


def test_a_missing_shard_is_named(tmp_path, run):
    for name, file in (("hf_index", "model-00002-of-00002"), ("hf_sharded", "shard-00001-model-00001-of-00001")):
        source, _ = fixture_copy(FIXTURES / f"{name}-torch2.13", tmp_path / name)
        (source / f"{file}.safetensors").unlink()
        assert file[:11] in run("inspect", source, code=1).stderr


def test_a_packed_dtype_is_named_and_can_be_left_out(tmp_path, run):
    save_file({"odd": torch.empty(4, dtype=torch.float4_e2m1fn_x2), "größe": rand(3)}, tmp_path / "a.safetensors")
    run("inspect", tmp_path / "a.safetensors")
    with pytest.raises(UnsupportedError, match=r"'odd'.*F4"):
        converters.convert(tmp_path / "a.safetensors", tmp_path / "a.pt")
    converters.convert(tmp_path / "a.safetensors", tmp_path / "a.pt", exclude=["odd"])
    assert_same(torch.load(tmp_path / "a.pt"), {"größe": rand(3)})


@pytest.mark.parametrize(
    ("size", "error", "message"), [(200_000_008, LimitError, "past the limit"), (1000, DamagedError, "cut short")]
)
def test_a_long_header_is_damage_only_if_the_file_is_too_short_for_it(tmp_path, size, error, message):
    (tmp_path / "a.safetensors").write_bytes((200_000_000).to_bytes(8, "little") + b"{")
    os.truncate(tmp_path / "a.safetensors", size)
    with pytest.raises(error, match=message):
        ckpt.open(tmp_path / "a.safetensors")


def test_json_that_only_looks_like_an_index_is_not_damaged(tmp_path):
    (tmp_path / "sizes.json").write_text('{"total_size": 3}')
    with pytest.raises(NotACheckpointError, match="no weight_map"):
        ckpt.open(tmp_path / "sizes.json")
