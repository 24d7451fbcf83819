import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpt import Topology
from ckpt.tables.sharding import TableSharding, default_blocks
from tests import stock
from tests.stock import chunks_of, cut, one_table, rand, write_dcp


@pytest.mark.slow
@given(st.integers(1, 50), st.sampled_from([4, 64, 256, 264, 384, 1000]), st.integers(1, 5), st.integers(1, 3))
def test_shards_are_cut_as_torchrec_cuts_them(rows, dim, node, nodes):
    from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets

    topology, blocks = Topology(node * nodes, node_size=node), default_blocks(dim)
    counts = {"table_wise": 1, "row_wise": node * nodes, "table_row_wise": node, "grid_shard": node * len(blocks)}
    for kind, count in {**counts, "column_wise": len(blocks), "table_column_wise": len(blocks)}.items():
        columns = blocks if "column" in kind or "grid" in kind else ()
        boxes = TableSharding(kind, (rows, dim), columns, ranks=(0,) * count).boxes(topology)
        sizes, offsets = calculate_shard_sizes_and_offsets(torch.empty(rows, dim), node * nodes, node, kind)
        assert list(boxes) == [(tuple(offset), tuple(size)) for offset, size in zip(offsets, sizes)]


@pytest.fixture
def source(tmp_path):
    return write_dcp(tmp_path / "a", one_table(cut(rand(6, 32), 1, [16, 16]), cut(rand(12), 0, [6, 6])))


def edited_plan(run, source, tmp_path, encoding="utf-8", **table):
    plan = json.loads(run("plan", source, "--world-size", 4).stdout)
    plan["modules"]["ebc"]["tables"]["t"] = table
    (tmp_path / "plan.json").write_text(json.dumps(plan, indent=2), encoding=encoding, newline="\r\n")
    return tmp_path / "plan.json"


def test_bytes_are_balanced(tmp_path, run):
    model = {f"ebc.embedding_bags.t{i}.weight": rand(rows, 4) for i, rows in enumerate([80, 10, 40, 30, 20, 60])}
    run("reshard", write_dcp(tmp_path / "a", model), tmp_path / "b", "--world-size", 3)
    assert run("inspect", tmp_path / "b", "--json")["bytes_per_rank"] == [80 * 16] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edited_plan_is_followed(source, tmp_path, run, encoding):
    plan = edited_plan(
        run, source, tmp_path, encoding, sharding_type="COLUMN_WISE", column_blocks=[8, 24], ranks=[3, 1]
    )
    run("reshard", source, tmp_path / "b", "--world-size", 4, "--plan", plan)
    assert chunks_of(tmp_path / "b", stock.WEIGHT) == [((0, 0), (6, 8), 3), ((0, 8), (6, 24), 1)]


def test_the_printed_plan_is_the_one_that_is_used(source, tmp_path, run):
    flags = (
        "--world-size",
        8,
        "--sharding-group-size",
        4,
        "--node-size",
        2,
        "--inter-host",
        "--sharding",
        "grid_shard",
    )
    (tmp_path / "plan.json").write_text(printed := run("plan", source, *flags).stdout)
    run("reshard", source, tmp_path / "b", *flags)
    assert json.loads((tmp_path / "b" / "ckpt.json").read_text())["plan"] == json.loads(printed)
    assert run("plan", source, "--world-size", 8, "--plan", tmp_path / "plan.json").stdout == printed


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"sharding_type": "table_wise", "ranks": [4]}, "between 0 and 3"),
        ({"sharding_type": "row_wise", "column_blocks": [16, 16]}, "cannot have column blocks"),
        ({"sharding_type": "row_wise", "ranks": [0, 1]}, "needs 4 ranks"),
        ({"sharding_type": "row_wise", "row_blocks": [1, 1, 1, 1]}, "add up to 6"),
        ({"sharding_type": "column_wise", "column_blocks": [8, 8]}, "add up to 32"),
        ({"sharding_type": "table_wise", "shape": [7, 32]}, "7x32 in the plan and 6x32"),
        ({"sharding_type": "table_wise", "rank": [0]}, "unknown field `rank`"),
    ],
)
def test_a_wrong_plan_is_refused(source, tmp_path, run, table, message):
    plan = edited_plan(run, source, tmp_path, **table)
    assert message in run("plan", source, "--world-size", 4, "--plan", plan, code=2).stderr


def test_a_plan_for_another_group_size_is_refused(source, tmp_path, run):
    plan = edited_plan(run, source, tmp_path, sharding_type="row_wise")
    assert "on 4 ranks, but the target is 8" in run("plan", source, "--world-size", 8, "--plan", plan, code=2).stderr


def test_a_table_left_out_of_a_plan_has_its_modules_group(tmp_path, run):
    tables = {f"{m}.embedding_bags.{t}.weight": stock.cut(stock.rand(16, 8), 0, [4] * 4) for m, t in ("ax", "by", "bz")}
    source, by_rows = stock.write_dcp(tmp_path / "in", tables), {"sharding_type": "row_wise"}
    modules = {
        m: {"sharding_group_size": size, "tables": {t: by_rows}} for m, t, size in [("a", "x", 4), ("b", "y", 2)]
    }
    (plan := tmp_path / "plan.json").write_text(json.dumps({"world_size": 8, "modules": modules}))
    run("reshard", source, tmp_path / "out", "--world-size", 8, "--sharding-group-size", 4, "--plan", plan)
    assert [len(stock.chunks_of(tmp_path / "out", key)) for key in tables] == [4, 2, 2]
    assert (
        "one sharding group size" in run("convert", tmp_path / "out", tmp_path / "c", "--rename", "a=b", code=2).stderr
    )
