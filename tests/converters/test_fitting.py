"""`--device-memory`."""

import json

import pytest

import ckpt
import converters
from ckpt.core.text import KiB
from converters.planning import fitting
from tests.stock import cut, rand, write_dcp


def table(name, rows, blocks=1, dim=16):
    weight = f"ebc.embedding_bags.{name}.weight"
    return {
        f"model.{weight}": cut(rand(rows, dim), 1, [dim // blocks] * blocks),
        f"optim.state.{weight}.{name}.momentum1": cut(rand(rows * blocks), 0, [rows] * blocks),
    }


@pytest.fixture
def source(tmp_path):
    """`big` has 68 KiB with its state, `wide` 72 KiB in two blocks, `small` 1 KiB, and the dense weights 1 KiB."""
    tables = {**table("big", 1024), **table("wide", 1024, blocks=2), **table("small", 15)}
    return write_dcp(tmp_path / "a", {**tables, "model.head.weight": rand(16, 16)})


def types_in(result):
    return {change.table.rpartition(".")[2]: change.after.split()[0] for change in result.tables}


@pytest.mark.parametrize(
    ("limit", "node_size", "big", "wide", "exact"),
    [
        ("70KiB", None, "table_wise", "column_wise", True),
        ("50KiB", None, "row_wise", "column_wise", True),
        ("21KiB", 4, "row_wise", "grid_shard", True),
        ("21KiB", None, "row_wise", "row_wise", False),
    ],
)
def test_only_what_does_not_fit_is_cut(source, tmp_path, run, limit, node_size, big, wide, exact):
    result = converters.reshard(source, tmp_path / "b", ckpt.Topology(8, node_size=node_size), device_memory=limit)
    assert types_in(result) == {"big": big, "wide": wide, "small": "table_wise"}
    assert result.exact == exact
    assert max(result.bytes_per_rank) <= int(limit[:2]) * KiB
    stored = ckpt.inspect(tmp_path / "b").bytes  # has the dense weights once
    assert sum(result.bytes_per_rank) == pytest.approx(stored + 7 * KiB, abs=8)
    run("diff", source, tmp_path / "b", code=0 if exact else 1)


def test_tables_that_fit_one_by_one_are_cut_if_they_do_not_fit_together(tmp_path):
    source = write_dcp(tmp_path / "a", {key: value for name in "abc" for key, value in table(name, 1024).items()})
    result = converters.reshard(source, tmp_path / "b", ckpt.Topology(2), device_memory="105KiB", dry_run=True)
    assert sorted(types_in(result).values()) == ["row_wise", "table_wise", "table_wise"]
    assert result.bytes_per_rank == [102 * KiB] * 2


def test_each_replica_holds_all_tables(source, tmp_path):
    topology = ckpt.Topology(8, sharding_group_size=2)
    loads = converters.reshard(source, tmp_path / "b", topology, device_memory="72KiB", dry_run=True).bytes_per_rank
    assert len(loads) == 8
    assert all(70 * KiB < load <= 72 * KiB for load in loads)


def test_a_refusal_has_the_numbers(source, tmp_path, run):
    output = run("reshard", source, tmp_path / "b", "--world-size", 2, "--device-memory", "50KiB", code=1).output
    assert "No plan fits 50.0 KiB on each of 2 ranks: rank 0 would hold 69.5 KiB" in output
    options = ("--world-size", 8, "--device-memory", "50KiB")
    assert "are not cut" in run("plan", source, *options, "--sharding", "big=table_wise", code=1).output
    assert not (tmp_path / "b").exists()
    plan = json.loads(run("plan", source, *options).stdout)
    assert [module["tables"]["big"]["sharding_type"] for module in plan["modules"].values()] == ["row_wise"]


def test_a_dry_run_shows_each_rank_and_a_lopsided_plan_is_noted(source, tmp_path, run, monkeypatch):
    command = ("reshard", source, tmp_path / "b", "--world-size", 8, "--dry-run")
    output = run(*command).output
    assert "rank 0  69.0 KiB" in output
    assert "rank 7  1.0 KiB" in output
    assert "--device-memory" not in output
    monkeypatch.setattr(fitting, "_LOPSIDED_BYTES", 64 * KiB)
    assert "69.0 KiB on rank 0" in run(*command).output
