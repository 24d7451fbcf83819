"""Stock TorchRec saves, `ckpt reshard` moves, and stock TorchRec loads on every replica."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import ckpt
from tests import jobs
from tests.jobs import Spec

pytestmark = [pytest.mark.slow, pytest.mark.each_release]
ONE_D, TWO_D = Spec(4), Spec(4, group=2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def save(spec):
        if repr(spec) not in made:
            path = tmp_path_factory.mktemp("saved") / "A"
            made[repr(spec)] = path, spec.run(jobs.stock_save, path)[0]
        return made[repr(spec)]

    return save


@pytest.mark.long_except("stock-2d2-w4-stock-1d-w4-*", "stock-1d-w4-stock-2d2-inter-w4-*")
@pytest.mark.parametrize(
    ("source", "target", "sharding"),
    [
        (ONE_D, TWO_D, ["cw=column_wise:2"]),
        (ONE_D, Spec(4, group=2, inter_host=True), ["cw=column_wise:2"]),
        (ONE_D, Spec(1), ["cw=column_wise:2"]),
        (ONE_D, Spec(3), ["cw=column_wise:2"]),
        (ONE_D, Spec(8), []),
        (ONE_D, Spec(8, group=4), []),
        (ONE_D, Spec(2, sharding={"cw": "row_wise", "rw": (8, 8)}), ["cw=row_wise", "rw=column_wise:2"]),
        (TWO_D, ONE_D, ["cw=column_wise:4"]),
        (TWO_D, Spec(2, dtensor=True, sharding={"cw": (8, 24)}), ["cw=column_wise:8+24"]),
        (Spec(4, group=2, inter_host=True), ONE_D, ["cw=column_wise:4", "grid=grid_shard"]),
        (replace(ONE_D, fused="adagrad"), replace(TWO_D, fused="adagrad"), ["cw=column_wise:2"]),
    ],
    ids=str,
)
def test_stock_loads_the_result(saved, run, tmp_path, source, target, sharding):
    path, want = saved(source)
    run("reshard", path, tmp_path / "B", *target.flags(), *(f"--sharding={choice}" for choice in sharding))
    for got in target.run(jobs.stock_load, tmp_path / "B"):
        jobs.assert_follows(got, want)


def save_ours(spec, path):
    model, optimizer = jobs.build(spec)
    jobs.train(model, optimizer, range(3))
    ckpt.save(path, {"model": model, "optim": optimizer})
    return jobs.truth(model, optimizer)


def test_a_job_grows_to_two_groups_on_linked_files(run, tmp_path):
    want = Spec(2).run(save_ours, tmp_path / "A")[0]
    result = run("reshard", tmp_path / "A", tmp_path / "B", *TWO_D.flags(), "--link", "--json")
    assert result["linked_bytes"] == result["bytes"], result["notes"]
    for got in TWO_D.run(jobs.stock_load, tmp_path / "B"):
        jobs.assert_follows(got, want)


def test_tables_trade_places_between_the_fused_and_the_dense_optimizer(saved, run, tmp_path):
    path, want = saved(ONE_D)
    target = Spec(2, sharding={"rw": "data_parallel", "dp": "row_wise"})
    choices = ["cw=column_wise:2", "rw=data_parallel", "dp=row_wise"]
    run("reshard", path, tmp_path / "B", *target.flags(), *(f"--sharding={choice}" for choice in choices))
    got = target.run(jobs.stock_load, tmp_path / "B")[1]
    rw, dp = "sparse.embedding_bags.rw.weight", "sparse.embedding_bags.dp.weight"
    assert torch.equal(got[rw], want["rw.weight"]) and torch.equal(got["dp.weight"], want[dp])
    assert torch.equal(got[f"{rw}.sum"], want["rw.momentum1"]) and got[f"{rw}.step"] == 3
    torch.testing.assert_close(got["dp.momentum1"][:, 0], want[f"{dp}.sum"].mean(1), rtol=1e-6, atol=0)


def test_types_are_inferred_from_a_stock_checkpoint(saved, run):
    tables = run("inspect", saved(ONE_D)[0], "--json")["tables"]
    assert {table["table"].removeprefix("sparse."): table["sharding_type"] for table in tables} == {
        "tw": "table_wise",
        "cw": "column_wise",
        "tiny": "row_wise",
        "rw": "row_wise",
        "twrw": "table_row_wise",
        "twcw": "column_wise",  # the same shards
        "grid": "grid_shard",
        "dp": "data_parallel",
    }


@pytest.mark.long
def test_the_demo():
    demo = subprocess.run([sys.executable, "-m", "samples.reshard_dlrm"], capture_output=True, text=True, check=True)
    assert "Size mismatch" in demo.stdout and "predictions are the same" in demo.stdout
