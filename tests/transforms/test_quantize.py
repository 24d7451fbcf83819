"""`--quantize`, against FBGEMM's own quantizer."""

import json
import uuid

import fbgemm_gpu  # noqa: F401  (registers the operator)
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import ckpt
import converters
from tests import stock
from tests.stock import MOMENTUM, WEIGHT


def fbgemm(weight, bits, key=WEIGHT):
    fused = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(weight.float(), bits)
    scale, bias = fused[:, -4:].contiguous().view(torch.float16).split(1, dim=1)
    return {key: fused[:, :-4], f"{key}_qscale": scale, f"{key}_qbias": bias}


def hard_rows(dim):
    sizes = torch.logspace(-12, 4, 3000)[:, None]
    random = (stock.rand(3000, dim) - stock.rand(3000, 1, seed=1)) * sizes
    constant = torch.cat([sizes, -sizes, torch.zeros(1, 1)]).expand(-1, dim)
    narrow = 1000 + stock.rand(500, dim, seed=2) * torch.logspace(-5, 1, 500)[:, None]
    ties = torch.randint(511, (500, dim), generator=torch.Generator().manual_seed(0)) / 2
    ties[:, :2] = torch.tensor([0, 255])
    extremes = torch.tensor([[-65504.0, 65504.0], [65504.0, 65503.0], [1e-45, 2e-45], [0, 1e-7]]).repeat(1, dim // 2)
    return torch.cat([random, constant, narrow, ties, extremes])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("bits", "dim"), [(8, 6), (8, 128), (4, 12), (4, 128)])
def test_the_bytes_are_fbgemms(tmp_path, bits, dim, dtype):
    weight = hard_rows(dim).clamp(*(-65280, 65280) if dtype == torch.bfloat16 else (-65504, 65504)).to(dtype) + 0.0
    source = stock.write_dcp(tmp_path / "a", stock.one_table(stock.cut(weight, 1, [2, dim - 2])))
    converters.convert(source, tmp_path / "q.safetensors", quantize=f"int{bits}", memory="2MiB")
    stock.assert_same(load_file(tmp_path / "q.safetensors"), fbgemm(weight, bits))


@pytest.mark.parametrize("target", ["dcp", "q.pt", "shards", "memory://q.safetensors"])
def test_every_output_holds_the_split_form(tmp_path, run, target):
    weight, other, dense = stock.rand(3001, 16), stock.rand(50, 8, seed=1), stock.rand(4, 4, seed=2)
    state = stock.one_table(stock.cut(weight, 1, [4, 12]), stock.rand(6002))
    state["model"] |= {"ebc.embedding_bags.u.weight": stock.cut(other, 0, [25, 25]), "head.weight": dense}
    out = target if "://" in target else tmp_path / target
    flags = [
        "--quantize",
        "int4",
        "--quantize",
        "u=8",
        "--overwrite",
        *["--max-shard-size", "20K"] * (target == "shards"),
    ]
    result = run("convert", stock.write_dcp(tmp_path / "a", state), out, *flags, "--json")
    run("verify", out)
    run("convert", out, tmp_path / "again")
    want = {**fbgemm(weight, 4), **fbgemm(other, 8, WEIGHT.replace(".t.", ".u.")), "model.head.weight": dense}
    stock.assert_same(stock.read_dcp(out if target == "dcp" else tmp_path / "again"), want)
    nibbles = torch.stack([want[WEIGHT] & 15, want[WEIGHT] >> 4], dim=2).flatten(1)
    error = nibbles * want[f"{WEIGHT}_qscale"].float() + want[f"{WEIGHT}_qbias"].float() - weight
    table = result["tables"][0]
    assert table["bytes"] == 3001 * 12 and not result["exact"]
    assert table["max_error"] == pytest.approx(error.abs().max().item(), rel=1e-3)
    assert table["rms_error"] == pytest.approx(error.square().mean().sqrt().item(), rel=1e-3)
    assert [note["key"] for note in result["notes"] if note["kind"] == "dropped"] == [MOMENTUM]


@pytest.mark.parametrize("target", ["dcp", "q.safetensors"])
def test_the_source_is_read_once(tmp_path, read, run, target):
    source = stock.write_dcp(tmp_path / "a", stock.one_table(stock.cut(stock.rand(20_000, 64), 0, [9_000, 11_000])))
    assert "error" in run("convert", source, tmp_path / target, "--quantize", "int8", "--memory", "2MiB").stdout
    assert sum(read) < 1.02 * 20_000 * 64 * 4


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -70_000.0, 1e5])
def test_a_row_that_does_not_fit_is_named(tmp_path, run, value):
    weight = stock.rand(9000, 64)
    weight[8123, 5] = value
    source = stock.write_dcp(tmp_path / "a", stock.one_table(weight))
    assert (
        "'ebc.t' cannot be quantized: row 8123"
        in run("convert", source, tmp_path / "q.pt", "--quantize=int8", code=1).output
    )
    assert [file.name for file in tmp_path.iterdir()] == ["a"]


def test_what_cannot_be_quantized_is_refused(tmp_path, run):
    source = stock.write_dcp(tmp_path / "a", stock.one_table(stock.rand(9, 7)))
    for choice, words in (("int4", "odd"), ("int3", "int8 or int4"), ("x=int8", "No table")):
        assert words in run("convert", source, tmp_path / "q.pt", "--quantize", choice, code=2).output
    run("convert", source, tmp_path / "q.pt", "--quantize", "int8")
    assert "already" in run("convert", tmp_path / "q.pt", tmp_path / "r.pt", "--quantize", "int8", code=2).output


@pytest.mark.slow
@pytest.mark.long
def test_more_than_two_billion_elements(tmp_path):
    rows, dim, marked = 2**21 + 3, 1024, stock.rand(5, 1024)
    header = json.dumps({WEIGHT: {"dtype": "F32", "shape": [rows, dim], "data_offsets": [0, rows * dim * 4]}}).encode()
    with (tmp_path / "a.safetensors").open("wb") as file:  # a sparse file: zeros, but for its last rows
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek((rows - 5) * dim * 4, 1)
        file.write(marked.numpy().tobytes())
    converters.convert(tmp_path / "a.safetensors", tmp_path / "q.safetensors", quantize="int4")
    with safe_open(tmp_path / "q.safetensors", "pt") as export:
        got = {key: export.get_slice(key)[rows - 6 :] for key in export.keys()}  # noqa: SIM118
    (tmp_path / "q.safetensors").unlink()
    stock.assert_same(got, fbgemm(torch.cat([torch.zeros(1, dim), marked]), 4))


def assert_quantized(path, weight):
    assert ckpt.verify(path).ok
    opened = ckpt.open(path)
    dim = weight.shape[1]
    expected = fbgemm(torch.cat([weight, weight[:, : dim % 2]], dim=1), 8)  # it takes only even widths
    expected[WEIGHT] = expected[WEIGHT][:, :dim]
    for key, want in expected.items():
        assert stock.bits(opened[key][:]) == stock.bits(want)


@pytest.mark.parametrize("shape", [(20_000, 32), (20_001, 33)])
@pytest.mark.parametrize(
    ("name", "max_shard_size"), [("b", "1GiB"), ("b", "100KiB"), ("b", 1), ("b.pt", None), ("b.safetensors", None)]
)
def test_a_file_that_is_written_in_order_reads_the_source_once(tmp_path, read, shape, name, max_shard_size):
    weight = stock.rand(*shape)
    source = stock.write_dcp(tmp_path / "a", stock.one_table(weight, bias=stock.rand(3)))
    target = f"memory://{uuid.uuid4().hex}/{name}"
    converters.convert(source, target, quantize=["int8"], max_shard_size=max_shard_size, memory="4MiB")
    assert weight.nbytes < sum(read) < 1.1 * weight.nbytes
    assert_quantized(target, weight)


@pytest.mark.slow
@pytest.mark.parametrize(("store", "readings"), [("s3", 1), ("az", 1), ("gs", 2)])
def test_the_header_of_a_large_upload_goes_last_where_it_can(tmp_path, read, request, store, readings):
    weight = stock.rand(70_000, 128)  # more than a part, even as int8
    source = stock.write_dcp(tmp_path / "a", stock.one_table(weight))
    target = f"{request.getfixturevalue(store)}/b.safetensors"
    converters.convert(source, target, quantize=["int8"])
    assert round(sum(read) / weight.nbytes, 1) == readings
    assert_quantized(target, weight)
