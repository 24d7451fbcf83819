import itertools
import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
import converters
from ckpt.core.boxes import Box, Shard
from ckpt.formats.dcp import output as dcp_output
from ckpt.transforms import recut
from tests import stock
from tests.stock import MOMENTUM, WEIGHT, Cut, chunks_of, cut, one_table, rand, read_dcp, write_dcp


def kinds(result):
    return [(note.kind, note.key) for note in result.notes if note.kind != "inferred"]


@st.composite
def tilings(draw, offsets, sizes, depth=4):
    """Cuts a box in two, and each half again, so the chunks need not form a grid."""
    dim = draw(st.integers(0, len(sizes) - 1))
    if not depth or sizes[dim] < 2 or not draw(st.integers(0, 4)):
        return [(offsets, sizes, draw(st.integers(0, 5)))]
    at = draw(st.integers(1, sizes[dim] - 1))
    low, high, start = list(sizes), list(sizes), list(offsets)
    low[dim], high[dim], start[dim] = at, sizes[dim] - at, offsets[dim] + at
    return draw(tilings(offsets, tuple(low), depth - 1)) + draw(tilings(tuple(start), tuple(high), depth - 1))


@pytest.mark.long
@settings(max_examples=120)
@given(st.data())
def test_any_tiling_to_any_plan_keeps_every_value(data):
    rows, units = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 6))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
    weight, dense = rand(rows, 4 * units).to(dtype), rand(5, 3, 4)
    chunks = data.draw(tilings((0, 0), (rows, 4 * units)))
    fsdp = Cut(dense, data.draw(tilings((0, 0, 0), (5, 3, 4))))
    state = one_table(Cut(weight, chunks), Cut(rand(rows, 4 * units, seed=1), chunks), fsdp=fsdp)
    node, nodes, replicas = (data.draw(st.integers(1, 3)) for _ in range(3))
    inter_host = data.draw(st.booleans())
    topology = ckpt.Topology(
        node * nodes * replicas, sharding_group_size=node * nodes, node_size=node, inter_host=inter_host
    )
    edges = [0, *sorted(data.draw(st.sets(st.integers(1, units))) | {units})]
    widths = "+".join(str(4 * (b - a)) for a, b in itertools.pairwise(edges)) if len(edges) > 2 else "1"
    grid = max(n for n in range(1, nodes + 1) if units % n == 0)
    plain = ["table_wise", "row_wise", "table_row_wise"]
    kind = data.draw(
        st.sampled_from([*plain, f"column_wise:{widths}", f"table_column_wise:{widths}", f"grid_shard:{grid}"])
    )
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        size = data.draw(st.sampled_from([64, 1 << 20]))  # tiny units make source chunks span several
        patch.setattr(dcp_output, "unit_bytes", lambda *_: size)
        result = converters.reshard(write_dcp(Path(folder, "a"), state), Path(folder, "b"), topology, sharding=[kind])
        stock.assert_same(read_dcp(Path(folder, "b")), stock.flat(state))
        assert result.exact


@settings(max_examples=100)
@given(tilings((0, 0), (13, 9)), tilings((0, 0), (13, 9)))
def test_any_tiling_to_any_other(before, after):
    table = rand(13, 9)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(recut.Recut, "shards", [Shard(Box(offsets, sizes), rank) for offsets, sizes, rank in after])
        converters.reshard(write_dcp(Path(folder, "a"), {"t": Cut(table, before)}), Path(folder, "b"), ckpt.Topology(6))
        assert torch.equal(read_dcp(Path(folder, "b"))["t"], table)


@pytest.mark.parametrize("memory", ["1MiB", "256MiB"])
@pytest.mark.parametrize(
    ("before", "after"), [([4] * 16, "row_wise"), ([64], "column_wise:16"), ([8] * 8, "column_wise:4+8+4+8+8+8+8+16")]
)
def test_many_column_blocks(tmp_path, before, after, memory):
    table = rand(9001, 64).half()
    source = write_dcp(tmp_path / "a", one_table(cut(table, 1, before)))
    converters.reshard(source, tmp_path / "b", ckpt.Topology(3), sharding=[after], memory=memory)
    stock.assert_same(read_dcp(tmp_path / "b"), {WEIGHT: table})
    assert stock.bits(ckpt.open(source)[WEIGHT][5:900, 4:60]) == stock.bits(table[5:900, 4:60])


def test_empty_shards(tmp_path, run):
    state = one_table(cut(rand(3, 8), 0, [2, 1]), cut(rand(3), 0, [2, 1]))
    run("reshard", write_dcp(tmp_path / "a", state), tmp_path / "b", "--world-size", 4)
    assert chunks_of(tmp_path / "b", WEIGHT)[3] == ((3, 0), (0, 8), 3)
    assert "row_wise on ranks 0-3 (1 empty)" in run("inspect", tmp_path / "b").stdout
    run("reshard", tmp_path / "b", tmp_path / "c", "--world-size", 1)
    for folder in "bc":
        stock.assert_same(read_dcp(tmp_path / folder), stock.flat(state))


def test_real_offsets_are_used(tmp_path):
    state = one_table(cut(rand(10, 4), 0, [1, 6, 3]), cut(rand(10), 0, [1, 6, 3]))
    converters.reshard(write_dcp(tmp_path / "a", state), tmp_path / "b", ckpt.Topology(3))
    stock.assert_same(read_dcp(tmp_path / "b"), stock.flat(state))
    assert [sizes for _, sizes, _ in chunks_of(tmp_path / "b", MOMENTUM)] == [(4,), (4,), (2,)]


def test_column_blocks_are_placed_by_offset_and_kept(tmp_path):
    state = one_table(cut(rand(6, 16), 1, [4] * 4, [0, 1, 0, 1]), cut(rand(24), 0, [6] * 4, [0, 1, 0, 1]))
    result = converters.reshard(write_dcp(tmp_path / "a", state), tmp_path / "b", ckpt.Topology(3))
    stock.assert_same(read_dcp(tmp_path / "b"), stock.flat(state))
    assert result.exact and len(chunks_of(tmp_path / "b", WEIGHT)) == 4


@pytest.mark.parametrize(
    ("sharding", "expect", "steps"),
    [
        (
            "column_wise:8+24",
            lambda a, b: torch.cat([a, ((8 * a.double() + 16 * b.double()) / 24).float()]),
            ["merged", "split"],
        ),
        ("row_wise", lambda a, b: ((a.double() + b.double()) / 2).float(), ["merged"]),
        ("column_wise:4", lambda a, b: torch.cat([a, a, b, b]), ["split"]),
    ],
)
def test_row_wise_state_follows_the_blocks(tmp_path, run, sharding, expect, steps):
    momentum = rand(14, seed=3)
    source = write_dcp(tmp_path / "a", one_table(cut(rand(7, 32), 1, [16, 16]), cut(momentum, 0, [7, 7])))
    result = converters.reshard(source, tmp_path / "b", ckpt.Topology(2), sharding={"t": sharding})
    assert torch.equal(read_dcp(tmp_path / "b")[MOMENTUM], expect(*momentum.view(2, 7)))
    assert kinds(result) == [(step, MOMENTUM) for step in steps]
    assert converters.reshard(tmp_path / "b", tmp_path / "c", ckpt.Topology(3)).exact
    assert [note["kind"] for note in run("inspect", tmp_path / "c", "--json")["notes"]] == steps  # handed on


def test_fused_adam_moves_to_the_dense_optimizer_and_back(tmp_path, run):
    name, halves = "ebc.embedding_bags.t.weight", [3, 3]
    first, second = rand(6, 4, seed=1), rand(6, 4, seed=2)
    fused = {"t.momentum1": cut(first, 0, halves), "t.exp_avg_sq": cut(second, 0, halves)}
    source = write_dcp(tmp_path / "a", {"model": {name: cut(rand(6, 4), 0, halves)}, "optim": {"state": {name: fused}}})
    to_dense = ("reshard", source, tmp_path / "b", "--world-size", 2, "--sharding", "data_parallel")
    assert "--dense-optimizer" in run(*to_dense, code=2).stderr
    assert f"invented: optim.state.{name}.step" in run(*to_dense, "--dense-optimizer", "Adam").stderr
    got = {key.rpartition(".")[2]: value for key, value in read_dcp(tmp_path / "b").items()}
    stock.assert_same(got, {"weight": rand(6, 4), "exp_avg": first, "exp_avg_sq": second, "step": torch.tensor(0.0)})
    paths = stock.read_metadata(tmp_path / "b").planner_data
    assert paths[f"optim.state.{name}.exp_avg"] == ("optim", "state", name, "exp_avg")
    result = converters.reshard(tmp_path / "b", tmp_path / "c", ckpt.Topology(2), sharding="row_wise")
    assert ("dropped", f"optim.state.{name}.step") in kinds(result)
    run("diff", source, tmp_path / "c")


def test_adagrads_sum_never_becomes_adams_average(tmp_path):
    state = one_table(cut(rand(6, 4), 0, [3, 3]), cut(rand(6), 0, [3, 3]))
    state["optim"]["state"]["mlp.weight"] = {"exp_avg": rand(2), "exp_avg_sq": rand(2), "step": torch.tensor(9.0)}
    source = write_dcp(tmp_path / "a", state)
    result = converters.reshard(source, tmp_path / "b", ckpt.Topology(2), sharding="data_parallel")
    assert [kind for kind, _ in kinds(result)] == ["invented"] * 3 + ["dropped"]
    moved = [value for key, value in read_dcp(tmp_path / "b").items() if key.startswith("optim.state.ebc")]
    assert len(moved) == 3 and not any(value.any() for value in moved)


def test_per_shard_counters(tmp_path):
    state = one_table(cut(rand(6, 4), 0, [3, 3]), cut(rand(6), 0, [3, 3]))
    state["optim"]["state"]["ebc.embedding_bags.t.weight"]["t.iter"] = cut(torch.tensor([5, 5]), 0, [1, 1])
    assert converters.reshard(write_dcp(tmp_path / "a", state), tmp_path / "b", ckpt.Topology(3)).exact
    assert read_dcp(tmp_path / "b")[MOMENTUM.replace("momentum1", "iter")].tolist() == [5, 5, 5]


def test_model_and_optimizer_folders_are_one_checkpoint(tmp_path, run):
    momentum, source, target = rand(14), tmp_path / "step-5", tmp_path / "out"
    state = one_table(cut(rand(7, 32), 1, [16, 16]), cut(momentum, 0, [7, 7]))
    write_dcp(source / "model", state["model"])
    write_dcp(source / "optimizer", state["optim"])
    (source / "rng_0.pt").write_bytes(b"rng")
    (source / "model" / "config.json").write_bytes(b"{}")
    result = run("reshard", source, target, "--world-size", 3, "--sharding", "row_wise")
    assert "unconverted: rng_0.pt" in result.stderr and "unconverted: model/config.json" in result.stderr
    assert (target / "rng_0.pt").read_bytes() == b"rng" and (target / "model/config.json").read_bytes() == b"{}"
    stock.assert_same(read_dcp(target / "model"), state["model"])
    torch.testing.assert_close(read_dcp(target / "optimizer")[MOMENTUM[6:]], momentum.view(2, 7).mean(0))
    assert not run("inspect", target, "--json")["tables"][0]["inferred"]
    run("verify", target)
    assert (
        "both the model and" in run("reshard", source / "optimizer", tmp_path / "x", "--world-size", 1, code=1).stderr
    )
    (target / "optimizer" / ".metadata").unlink()
    assert "incomplete" in run("inspect", target, code=1).stderr


@pytest.mark.parametrize(("inter_host", "owners"), [(False, [{0, 1}, {2, 3}]), (True, [{0, 2}, {1, 3}])])
def test_2d_stores_each_shard_once_on_one_of_its_replicas(tmp_path, inter_host, owners):
    topology = ckpt.Topology(4, sharding_group_size=2, inter_host=inter_host)
    converters.reshard(write_dcp(tmp_path / "a", one_table(cut(rand(8, 4), 0, [2] * 4))), tmp_path / "b", topology)
    chunks = chunks_of(tmp_path / "b", WEIGHT)
    assert len(chunks) == 2 and all(rank in ranks for (_, _, rank), ranks in zip(chunks, owners))
    assert list((tmp_path / "b").glob("__3_*.distcp"))


def test_fsdp_tensors_are_recut_even_by_way_of_one_rank(tmp_path):
    source = write_dcp(tmp_path / "a", {"sharded": cut(rand(7, 3), 0, [4, 3]), "plain": rand(7, 3)})
    converters.reshard(source, tmp_path / "b", ckpt.Topology(1))
    converters.reshard(tmp_path / "b", tmp_path / "c", ckpt.Topology(3))
    assert chunks_of(tmp_path / "c", "sharded") == [((0, 0), (3, 3), 0), ((3, 0), (3, 3), 1), ((6, 0), (1, 3), 2)]
    assert len(chunks_of(tmp_path / "c", "plain")) == 1


def test_large_shards_are_stored_as_bands(tmp_path, monkeypatch, run):
    monkeypatch.setattr("ckpt.engine.cutting.BAND_BYTES", 1000)
    state = one_table(rand(100, 8), dense=rand(100, 8))
    converters.reshard(write_dcp(tmp_path / "a", state), tmp_path / "b", ckpt.Topology(2), sharding="column_wise:2")
    assert [sizes for _, sizes, _ in chunks_of(tmp_path / "b", WEIGHT)] == [(50, 4)] * 4
    stock.assert_same(read_dcp(tmp_path / "b"), stock.flat(state))
    assert run("inspect", tmp_path / "b", "--json")["tables"][0]["shards"] == 2


def test_tables_of_one_name_in_two_modules(tmp_path):
    names = [f"{tower}.ebc.embedding_bags.t.weight" for tower in ("user", "item")]
    model = {name: cut(rand(4, 8, seed=i), 1, [4, 4]) for i, name in enumerate(names)}
    optim = {f"module.{name}": {"t.momentum1": cut(rand(8, seed=i), 0, [4, 4])} for i, name in enumerate(names)}
    source = write_dcp(tmp_path / "a", {"model": model, "optim": {"state": optim}})
    converters.reshard(source, tmp_path / "b", ckpt.Topology(2), sharding=["item.ebc.t=row_wise"])
    got = read_dcp(tmp_path / "b")
    assert [len(got[f"optim.state.module.{name}.t.momentum1"]) for name in names] == [8, 4]


def test_dry_run_and_manifest(tmp_path, run):
    command = ("reshard", write_dcp(tmp_path / "a", one_table(rand(4, 8))), tmp_path / "b", "--world-size", 2)
    shown = run(*command, "--sharding", "ROW-WISE", "--dry-run").stdout
    assert "table_wise on rank 0  row_wise on ranks 0,1" in shown and not (tmp_path / "b").exists()
    assert run(*command, "--json")["exact"]
    manifest = json.loads((tmp_path / "b" / "ckpt.json").read_text())
    assert manifest == json.loads(stock.read_metadata(tmp_path / "b").ckpt_manifest)
    assert [note["kind"] for note in manifest["notes"]] == ["inferred"]
    assert all(manifest["save_id"] in name for name in manifest["files"])
