"""Tensors that were saved transposed, permuted or sliced come out right, and cost reads in proportion to their size."""

import zipfile

import pytest
import torch
from safetensors.torch import load_file

import ckpt
import converters
from ckpt.core.errors import DamagedError
from tests.stock import dcp, rand, read_dcp

VIEWS = {
    "transposed": lambda: rand(2000, 1500).T,
    "transposed_wide": lambda: rand(100_000, 30).T,
    "transposed_tall": lambda: rand(30, 100_000).T,
    "channels_last": lambda: rand(2, 24, 250, 250).contiguous(memory_format=torch.channels_last),
    "permuted": lambda: rand(130, 150, 160).permute(2, 0, 1),
    "reversed": lambda: rand(130, 150, 160).permute(2, 1, 0),
    "sliced": lambda: rand(200, 15_000)[1:, 5:1000],
    "sliced_and_transposed": lambda: rand(2000, 1500)[3::2, 7:].T,
}


def saved(tmp_path, tensor):
    torch.save({"before": rand(3), "w": tensor, "after": rand(3)}, tmp_path / "a.pt")
    return tmp_path / "a.pt"


@pytest.mark.parametrize("output", ["dcp", "b.pt"])
@pytest.mark.parametrize("view", VIEWS)
def test_local_outputs_read_the_source_a_few_times(tmp_path, read, run, view, output):
    tensor = VIEWS[view]()
    source = saved(tmp_path, tensor)
    converters.convert(source, tmp_path / output, memory="4MiB", workers=4)
    size = source.stat().st_size
    assert sum(read) < 8 * size
    assert len(read) < size / 400

    result = read_dcp(tmp_path / output) if output == "dcp" else torch.load(tmp_path / output)
    assert torch.equal(result["w"], tensor)
    run("verify", tmp_path / output)
    if output == "b.pt":
        assert zipfile.ZipFile(tmp_path / output).testzip() is None


@pytest.mark.parametrize("view", ["transposed", "channels_last", "reversed"])
def test_an_upload_uses_its_whole_budget_for_few_passes(tmp_path, read, view):
    tensor = VIEWS[view]()
    source = saved(tmp_path, tensor)
    url = f"memory://{tmp_path.name}/b.safetensors"
    converters.convert(source, url, memory="64MiB")
    assert sum(read) < 4 * source.stat().st_size
    assert len(read) < 5000
    assert torch.equal(torch.from_numpy(ckpt.open(url)["w"][...]), tensor)


def test_a_cast_keeps_the_tiles(tmp_path, read):
    tensor = VIEWS["transposed"]()
    source = saved(tmp_path, tensor)
    converters.convert(source, tmp_path / "b.safetensors", dtype="float16", memory="4MiB", workers=4)
    assert sum(read) < 4 * source.stat().st_size
    assert torch.equal(load_file(tmp_path / "b.safetensors")["w"], tensor.half())


def test_opening_and_loading_a_transposed_chunk_of_stock_dcp(tmp_path, read):
    tensor = VIEWS["transposed"]()
    dcp.save({"w": tensor}, checkpoint_id=tmp_path / "a", no_dist=True)
    assert torch.equal(torch.from_numpy(ckpt.open(tmp_path / "a")["w"][...]), tensor)
    assert sum(read) < 1.1 * tensor.nbytes
    read.clear()
    state = {"w": torch.zeros(tensor.shape)}
    ckpt.load(tmp_path / "a", state)
    assert torch.equal(state["w"], tensor)
    assert sum(read) < 6 * tensor.nbytes


def test_a_flipped_bit_is_found_although_tiles_are_read_out_of_order(tmp_path):
    source = saved(tmp_path, VIEWS["transposed"]())
    data = bytearray(source.read_bytes())
    data[len(data) // 2] ^= 1
    source.write_bytes(data)
    with pytest.raises(DamagedError, match="CRC"):
        converters.convert(source, tmp_path / "b.safetensors", memory="4MiB", workers=4)
    assert not (tmp_path / "b.safetensors").exists()


def test_low_bands_of_wide_rows_share_their_reads(tmp_path, read, monkeypatch):
    monkeypatch.setattr("ckpt.engine.cutting.BAND_BYTES", 400_000)  # one row
    tensor = VIEWS["transposed_wide"]()
    source = saved(tmp_path, tensor)
    for output in ("dcp", "b.safetensors"):
        read.clear()
        converters.convert(source, tmp_path / output)
        assert sum(read) < 2 * tensor.nbytes
        assert torch.equal(torch.from_numpy(ckpt.open(tmp_path / output)["w"][...]), tensor)
