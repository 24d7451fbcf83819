"""What `convert` changes on the way."""

import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

import ckpt
import converters
from ckpt.modules import PooledEmbeddingArch
from tests import stock
from tests.stock import FIXTURES, MOMENTUM, WEIGHT, assert_same, cut, rand, write_dcp

TABLE, STATE = rand(10, 32), rand(20, seed=1)
DENSE = {
    "model.mlp.weight": rand(3, 4),
    "optim.state.mlp.weight.sum": rand(3, 4, seed=2),
    "model.seen": torch.arange(3),
}


@pytest.fixture
def source(tmp_path):
    """Two column blocks with row-wise state."""
    state = stock.one_table(cut(TABLE, 1, [8, 24]), cut(STATE, 0, [10, 10]), step=3)
    state["model"] |= {"mlp.weight": DENSE["model.mlp.weight"], "seen": DENSE["model.seen"]}
    state["optim"]["state"]["mlp.weight"] = {"sum": DENSE["optim.state.mlp.weight.sum"]}
    return write_dcp(tmp_path / "in", state)


@pytest.fixture
def convert(source, tmp_path):
    def call(**options):
        converters.convert(source, tmp_path / "out", overwrite=True, **options)
        return stock.read_dcp(tmp_path / "out")

    return call


def test_what_is_left_out_is_never_read(source, convert):
    stock.flip(source / "__1_0.distcp", stock.bits(STATE[10:])[2])
    assert_same(convert(include=["model.*"]), {WEIGHT: TABLE, **{k: v for k, v in DENSE.items() if "optim" not in k}})
    for pattern in (WEIGHT, "t", "model.ebc"):
        assert_same(convert(exclude=[pattern]), {**DENSE, "step": 3})
    with pytest.raises(ckpt.CheckpointError, match="corrupt"):
        convert()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--include", "modle.*"], "No key matches 'modle.*'"),
        (["--exclude", "*"], "leave nothing"),
        (["--rename", "mod=x"], "No key has the whole segments 'mod'"),
        (["--rename", "seen=mlp.weight"], "collide"),
        (["--rename", "step="], "without a name"),
        (["--rename", "model"], "OLD=NEW"),
        (["--dtype", "int8"], "--quantize"),
        (["--resize", "t=0"], "at least one row"),
        (["--resize", "t=1,5"], "TABLE=ROWS"),
        (["--resize", "u=5"], "No table matches 'u'"),
        (["--to", "onnx"], "not a format"),
        (["--to", "torch", "--max-shard-size", "1G"], "--to safetensors"),
    ],
    ids=str,
)
def test_wrong_usage_writes_nothing(source, tmp_path, run, flags, message):
    assert message in run("convert", source, tmp_path / "out", *flags, code=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("rule", "parameter", "prefix", "table"),
    [
        ("t=user", "ebc.embedding_bags.user.weight", "model.", "ebc.user"),
        ("embedding_bags.t=embedding_tables.u", "ebc.embedding_tables.u.weight", "model.", "ebc.u"),
        ("model.ebc=model.sparse.bags", "sparse.bags.embedding_bags.t.weight", "model.", "sparse.bags.t"),
        ("model=", "ebc.embedding_bags.t.weight", "", "ebc.t"),
        ("model=net", "ebc.embedding_bags.t.weight", "net.", "ebc.t"),
    ],
)
def test_state_follows_a_rename(convert, tmp_path, run, rule, parameter, prefix, table):
    got, key = convert(rename=[rule]), f"optim.state.{parameter}.{table.split('.')[-1]}.momentum1"
    assert torch.equal(got[prefix + parameter], TABLE) and torch.equal(got[key], STATE) and len(got) == 6
    (summary,) = run("inspect", tmp_path / "out", "--json")["tables"]
    assert (summary["table"], summary["column_blocks"], summary["optimizer_state"][0]["key"]) == (table, [8, 24], key)


def test_rank_files_become_a_dict_that_an_unsharded_model_loads(tmp_path):
    source, want = stock.fixture_copy(FIXTURES / "ranks_torchrec-torch2.13", tmp_path / "in")
    prefix = next(iter(want)).partition(".embedding_bags")[0]
    tables = [EmbeddingBagConfig(*weight.shape, key.split(".")[-2]) for key, weight in want.items()]
    converters.convert(source, tmp_path / "ebc.pt", rename={prefix: ""})
    (model := EmbeddingBagCollection(tables)).load_state_dict(torch.load(tmp_path / "ebc.pt"))
    assert_same({f"{prefix}.{key}": value for key, value in model.state_dict().items()}, want)
    converters.convert(tmp_path / "ebc.pt", tmp_path / "pea.safetensors", rename=["embedding_bags=embedding_modules"])
    pea = PooledEmbeddingArch(tables, groups={table.name: [table.name] for table in tables})
    assert not any(pea.load_state_dict(load_file(tmp_path / "pea.safetensors")))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float64"])
@pytest.mark.parametrize("start", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_casts_round_as_torch_does(tmp_path, dtype, start):
    patterns = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.float16).double()
    values = torch.cat([patterns * factor for factor in (1, 1 + 2**-11, 1 + 2**-11 + 2**-30, 1 + 2**-8, 1e20)])
    values = values[~values.isnan()].to(start)
    values = values[values.double() <= torch.finfo(getattr(torch, dtype)).max]  # a mask may overflow downwards
    result = converters.convert(write_dcp(tmp_path / "a", {"mask": values}), tmp_path / "b.pt", dtype=dtype)
    got, want = torch.load(tmp_path / "b.pt")["mask"], values.to(getattr(torch, dtype))
    assert got.dtype == want.dtype
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=0, equal_nan=True)
    assert any("overflow" in note.message for note in result.notes) == (dtype not in ("bfloat16", "float64"))


@pytest.mark.parametrize(
    ("key", "value", "dtype"),
    [
        ("head.weight", -1e30, "float16"),
        ("bn.running_var", 65520.0, "float16"),
        ("scale", -1e5, "float16"),
        ("mask", 1e5, "float16"),
        ("head.weight", 500.0, "float8_e4m3fn"),
        ("head.weight", 3.4e38, "bfloat16"),
    ],
)
def test_a_cast_refuses_values_beyond_the_dtype(tmp_path, key, value, dtype):
    source = write_dcp(tmp_path / "a", {key: torch.tensor([1.0, value])})
    with pytest.raises(ckpt.CheckpointError, match=f"'{key}' would get the value .* {dtype} holds at most"):
        converters.convert(source, tmp_path / "b.pt", dtype=dtype)
    assert not (tmp_path / "b.pt").exists()


def test_a_cast_leaves_integers_and_optimizer_state(convert):
    halves = {WEIGHT: TABLE.half(), "model.mlp.weight": DENSE["model.mlp.weight"].half()}
    assert_same(convert(dtype="fp16"), {**DENSE, **halves, MOMENTUM: STATE, "step": 3})


def test_resize(convert, tmp_path):
    small = convert(resize={"t": 6})
    assert torch.equal(small[WEIGHT], TABLE[:6]) and torch.equal(small[MOMENTUM].view(2, 6), STATE.view(2, 10)[:, :6])
    large = convert(resize=["t=40_000"], seed=1)
    new, state = large[WEIGHT][10:] * 200, large[MOMENTUM].view(2, -1)
    assert (
        torch.equal(large[WEIGHT][:10], TABLE)
        and torch.equal(state[:, :10], STATE.view(2, 10))
        and not state[:, 10:].any()
    )
    assert 0.999 < new.abs().max() <= 1 and abs(new.mean()) < 0.01 and abs(new.std() - 3**-0.5) < 0.01
    assert len(new.unique(dim=0)) == len(new)
    assert_same(convert(resize=["t=40000"], seed=1, workers=7, memory="1MiB"), large)
    assert not torch.equal(convert(resize=["t=40000"], seed=2)[WEIGHT], large[WEIGHT])


@pytest.mark.parametrize("widths", [[8, 24], [8, 6000], [400_000]], ids=str)
def test_new_rows_are_one_stream_however_they_are_cut(tmp_path, widths):
    dim = sum(widths)
    source = write_dcp(tmp_path / "a", stock.one_table(cut(rand(1, dim), 1, widths)))
    converters.convert(source, tmp_path / "b", resize={"t": 4}, seed=3, memory="1MiB")
    stream = np.random.Generator(np.random.PCG64([3, zlib.crc32(b"'ebc.t'")]))
    expected = torch.from_numpy(stream.uniform(-0.5, 0.5, (4, dim))).float()
    assert torch.equal(stock.read_dcp(tmp_path / "b")[WEIGHT][1:], expected[1:])


def test_edits_compose_and_are_remembered(source, tmp_path, run):
    edits = ["--resize", "t=12", "--dtype", "bf16", "--rename", "t=u", "--exclude", "*mlp*"]
    run("convert", source, tmp_path / "a.safetensors", *edits)
    run("reshard", tmp_path / "a.safetensors", tmp_path / "b", "--world-size", 2)
    got, weight = stock.read_dcp(tmp_path / "b"), WEIGHT.replace(".t.", ".u.")
    assert torch.equal(got[weight][:10], TABLE.bfloat16()) and len(got) == 3
    assert [sizes for _, sizes, _ in stock.chunks_of(tmp_path / "b", weight)] == [(12, 8), (12, 24)]
    assert {n["kind"] for n in run("inspect", tmp_path / "b", "--json")["notes"]} == {"resized", "cast", "dropped"}


@pytest.mark.slow
@pytest.mark.long
def test_memory_does_not_depend_on_the_tables_size(source, tmp_path):
    def peak_mib(*args):
        code = "import atexit, cli; atexit.register(lambda: print(open('/proc/self/status').read())); cli.main()"
        command = [sys.executable, "-c", code, "convert", *args, "--memory", "128MiB"]
        return int(subprocess.check_output(command, text=True).split("VmHWM:")[1].split()[0]) / 1024

    peak_mib(source, tmp_path / "large", "--resize", f"t={1 << 23}")
    assert peak_mib(tmp_path / "large", tmp_path / "a.safetensors") < 128
    assert (tmp_path / "a.safetensors").stat().st_size > 1 << 30
    (tmp_path / "a.safetensors").unlink()


def test_column_blocks_on_one_rank_survive_one_file(tmp_path, run):
    source = write_dcp(tmp_path / "a", stock.one_table(cut(TABLE, 1, [8, 24], [0, 0]), cut(STATE, 0, [10, 10], [0, 0])))
    converters.convert(source, tmp_path / "b.safetensors")
    (table,) = run("inspect", tmp_path / "b.safetensors", "--json")["tables"]
    assert (table["column_blocks"], table["inferred"]) == ([8, 24], True)


def test_scales_stay_with_their_table(source, tmp_path):
    converters.convert(source, tmp_path / "q", quantize=8)
    converters.convert(tmp_path / "q", tmp_path / "r", include=["*.t.weight"], rename={"weight": "w"})
    assert [key.rpartition(".")[2] for key in ckpt.open(tmp_path / "r")] == ["w", "w_qscale", "w_qbias"]


def test_weights_are_cast_whatever_they_are_called(tmp_path):
    source = write_dcp(tmp_path / "a", {"embedding_bags.ad_optim_goal.weight": TABLE, "bid_optimizer.weight": TABLE})
    converters.convert(source, tmp_path / "b", dtype="float16")
    assert {tensor.dtype for tensor in stock.read_dcp(tmp_path / "b").values()} == {torch.float16}


def test_state_that_a_resize_cannot_follow_is_refused(tmp_path):
    source = write_dcp(tmp_path / "a", stock.one_table(TABLE, optim={"state": {0: {"sum": TABLE}}}))
    with pytest.raises(ckpt.CheckpointError, match=r"'optim\.state\.0\.sum' may belong to table .*--exclude"):
        converters.convert(source, tmp_path / "b", resize={"t": 20})
    converters.convert(source, tmp_path / "b", resize={"t": 20}, exclude="optim")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("model", "wrapper", "other", "is_noted"),
    [("model", "module.", "ema", False), ("net", "", "net_ema", False), ("model", "", "best", True)],
)
def test_a_copy_of_the_model_does_not_take_its_state(tmp_path, model, wrapper, other, is_noted, first):
    name, table = "ebc.embedding_bags.t.weight", cut(TABLE, 1, [16, 16])
    models = [(model, {wrapper + name: table}), (other, {name: table})]
    optim = {"state": {wrapper + name: {"t.momentum1": cut(STATE, 0, [10, 10])}}}
    source = write_dcp(tmp_path / "a", dict([models[first], models[1 - first], ("optim", optim)]))
    sharding = {f"{model}.{wrapper}{name}": "row_wise"}
    notes = converters.reshard(source, tmp_path / "b", ckpt.Topology(2), sharding=sharding).notes
    state = stock.read_dcp(tmp_path / "b")[f"optim.state.{wrapper}{name}.t.momentum1"]
    torch.testing.assert_close(state, (STATE[:10] + STATE[10:]) / 2)
    assert any(note.kind == "unchecked" for note in notes) == is_noted
