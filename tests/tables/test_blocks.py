"""Row-wise state for column blocks whose widths were lost, as when the weight was saved in one piece."""

import json

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import sharding_plan
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

import ckpt
import converters
from samples.local_ranks import run_ranks
from tests.stock import MOMENTUM, WEIGHT, cut, edit_metadata, one_table, rand, read_dcp, read_metadata, write_dcp

TABLE = rand(6, 32)
STATE = rand(12, seed=1)
MERGED = ((8 * STATE[:6].double() + 24 * STATE[6:].double()) / 32).float()
TWO = ckpt.Topology(2)


@pytest.fixture
def source(tmp_path):
    return write_dcp(tmp_path / "source", one_table(TABLE, STATE))


def is_known(path):
    return ckpt.inspect(path).tables[0].column_blocks_known


@pytest.mark.parametrize("sharding", [(), "column_wise", "column_wise:2", "column_wise:8+24"])
def test_they_are_copied_to_as_many_blocks_and_stay_unknown(source, tmp_path, sharding):
    result = converters.reshard(source, tmp_path / "a", TWO, sharding=sharding)
    assert any(note.kind == "unchecked" and note.key == MOMENTUM for note in result.notes)
    converters.convert(tmp_path / "a", tmp_path / "b.safetensors", rename={"model": "net"})
    converters.convert(tmp_path / "b.safetensors", tmp_path / "c.pt", resize={"t": 7})
    converters.reshard(tmp_path / "c.pt", tmp_path / "d", ckpt.Topology(3))
    assert torch.equal(read_dcp(tmp_path / "d")[MOMENTUM].view(2, 7)[:, :6], STATE.view(2, 6))
    for name in ("a", "b.safetensors", "c.pt", "d"):
        assert not is_known(tmp_path / name)
        with pytest.raises(ckpt.CheckpointError, match="--source-blocks t=WIDTHS"):
            converters.reshard(tmp_path / name, tmp_path / "x", TWO, sharding="row_wise")


@pytest.mark.parametrize("sharding", ["table_wise", "column_wise:4", "data_parallel"])
def test_any_other_move_is_refused(source, tmp_path, sharding):
    with pytest.raises(ckpt.CheckpointError, match="--source-blocks"):
        converters.reshard(source, tmp_path / "a", TWO, sharding=sharding, dense_optimizer="adagrad")


def test_stated_blocks_are_used_and_remembered(source, tmp_path, run):
    run("reshard", source, tmp_path / "a", "--world-size", 2, "--sharding", "row_wise", "--source-blocks", "8+24")
    assert torch.equal(read_dcp(tmp_path / "a")[MOMENTUM], MERGED)
    run("convert", source, tmp_path / "b.safetensors", "--source-blocks", "t=8+24")
    converters.reshard(tmp_path / "b.safetensors", tmp_path / "c", TWO, sharding="row_wise")
    assert torch.equal(read_dcp(tmp_path / "c")[MOMENTUM], MERGED)
    converters.convert(source, tmp_path / "d", source_blocks=2)
    assert ckpt.inspect(tmp_path / "d").tables[0].column_blocks == (16, 16)


@pytest.mark.parametrize("blocks", ["4", "8+8", "0+32", "two", "u=2"])
def test_impossible_blocks_are_refused(source, tmp_path, run, blocks):
    run("convert", source, tmp_path / "a", "--source-blocks", blocks, code=2)


def test_stated_blocks_may_not_contradict_the_chunks(tmp_path):
    source = write_dcp(tmp_path / "a", one_table(cut(TABLE, 1, [8, 24]), cut(STATE, 0, [6, 6])))
    with pytest.raises(ckpt.CheckpointError, match="contradicts 16"):
        converters.convert(source, tmp_path / "b", source_blocks="t=2")


def test_no_plan_shows_widths(source, tmp_path, run):
    printed = run("plan", source, "--world-size", 2)
    table = json.loads(printed.stdout)["modules"]["ebc"]["tables"]["t"]
    assert "column_blocks" not in table and table["ranks"] == [0, 1] and "--source-blocks" in printed.stderr
    (tmp_path / "plan.json").write_text(printed.stdout)
    converters.reshard(source, tmp_path / "a", TWO, plan=tmp_path / "plan.json")
    with pytest.raises(ckpt.CheckpointError, match="unknown"):
        ckpt.load_plan(tmp_path / "a")
    run("diff", source, tmp_path / "a")


@pytest.mark.parametrize(("chunks", "expected"), [([32], None), ([16, 16], (16, 16)), ([8, 24], (8, 24))])
def test_equal_blocks_in_a_manifest_without_roles_need_the_chunks(tmp_path, chunks, expected):
    source = write_dcp(tmp_path / "a", one_table(cut(TABLE, 1, chunks), STATE))
    converters.convert(source, tmp_path / "b")
    manifest = json.loads(read_metadata(tmp_path / "b").ckpt_manifest)
    del manifest["roles"], manifest["roles_are_complete"]
    guess = {"sharding_type": "column_wise", "shape": [6, 32], "column_blocks": [16, 16], "ranks": [0, 0]}
    manifest["inferred_tables"][WEIGHT]["sharding"] = guess

    def store_guess(metadata):
        metadata.ckpt_manifest = json.dumps(manifest)
        vars(metadata).pop("ckpt_crc32", None)

    edit_metadata(tmp_path / "b", store_guess)
    (table,) = ckpt.inspect(tmp_path / "b").tables
    assert (table.column_blocks if table.column_blocks_known else None) == expected


def sharded_model(how):
    bags = EmbeddingBagCollection([EmbeddingBagConfig(6, 32, "t", feature_names=["t"])], device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.1})
    plan = ShardingPlan({"ebc": sharding_plan.construct_module_sharding_plan(bags, {"t": how}, device_type="cpu")})
    return DistributedModelParallel(nn.ModuleDict({"ebc": bags}), device=torch.device("cpu"), plan=plan)


def load_and_save_state_dicts(source, target):
    by_rows = sharded_model(sharding_plan.row_wise())
    with pytest.raises(ckpt.CheckpointError, match="--source-blocks"):
        ckpt.load(source, {"model": by_rows, "optim": by_rows.fused_optimizer})
    model = sharded_model(sharding_plan.column_wise(size_per_rank=[8, 24]))
    report = ckpt.load(source, {"model": model, "optim": model.fused_optimizer})
    ckpt.save(target, {"model": model.state_dict(), "optim": model.fused_optimizer.state_dict()})
    return [note.kind for note in report.notes]


@pytest.mark.slow
def test_a_job_loads_only_as_many_blocks_and_saves_its_true_ones(source, tmp_path):
    assert run_ranks(2, load_and_save_state_dicts, source, tmp_path / "a") == [["unchecked"]] * 2
    assert torch.equal(read_dcp(tmp_path / "a")[MOMENTUM], STATE)
    assert ckpt.inspect(tmp_path / "a").tables[0].column_blocks == (8, 24)
