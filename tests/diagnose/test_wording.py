"""What the commands print where a count is one, a name is gone, or a file was typed by hand."""

import json
import shutil

import pytest

import ckpt
import converters
from tests.stock import cut, one_table, rand, write_dcp


@pytest.fixture
def source(tmp_path):
    return write_dcp(tmp_path / "step-1", one_table(cut(rand(6, 32), 1, [16, 16]), cut(rand(12), 0, [6, 6])))


def test_one_file_of_int4_is_shown_in_values_and_on_one_rank(source, tmp_path, run):
    file = tmp_path / "q.safetensors"
    for shown in (run("convert", source, file, "--quantize", "int4").stdout, run("inspect", file).stdout):
        assert "6x32" in shown and "column_wise 16+16 on rank 0" in shown
    assert "is intact: 1 file," in run("verify", file).stdout


@pytest.mark.parametrize("command", [["ls"], ["prune", "--keep", "1"]])
def test_one_checkpoint_is_not_taken_for_a_run_with_other_names(command, source, run):
    output = run(*command, source).output
    assert output.count("`ckpt inspect`") == 1 and "--pattern" not in output


def test_a_missing_parent_is_not_taken_for_a_typo(source, tmp_path):
    converters.convert(source, tmp_path / "step-2", parent=source)
    shutil.rmtree(source)
    with pytest.raises(ckpt.CheckpointError, match=r"step-1: it does not exist\. Put it back"):
        converters.convert(tmp_path / "step-2", tmp_path / "whole")


@pytest.mark.parametrize(("name", "can_convert"), [("t.csv", False), ("t", False), ("t.pt", True)])
def test_export_advises_convert_only_for_what_that_writes(name, can_convert, source, tmp_path):
    with pytest.raises(ckpt.CheckpointError, match=r"\.parquet or \.npy") as refusal:
        converters.export(source, "t", tmp_path / name)
    assert ("ckpt convert" in str(refusal.value)) == can_convert


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "it is empty"),
        ('# mine\n{"world_size": 2}', "line 1 has a comment"),
        ('{"world_size": 2, // for now\n}', "line 1 has a comment"),
        ('{"world_size": 2,\n}', "no comma before a closing bracket"),
        ('```json\n{"world_size": 2}\n```', "line 1 has a Markdown fence"),
        ('{"world_size": 2}\n```', "line 2 has a Markdown fence"),
        ("{'world_size': 2}", "quotation mark"),
        ('{"inter_host": True}', "JSON writes true"),
        ('{"world_size": 2', "ends too early"),
        ("world_size: 2", "not JSON from line 1, column 1"),
    ],
)
def test_a_slip_in_a_plan_file_is_named(text, cause, source, tmp_path):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ckpt.CheckpointError, match=cause):
        converters.reshard(source, tmp_path / "b", ckpt.Topology(2), plan=tmp_path / "plan.json")


def test_a_wrong_name_in_a_plan_file_gets_advice_that_works_there(source, tmp_path, run):
    [module] = json.loads(run("plan", source, "--world-size", 2).stdout)["modules"]
    for path, name, advice in [(module, f"{module}.t", "Did you mean 't'"), ("other", "t", f"in module '{module}'")]:
        plan = {"world_size": 2, "modules": {path: {"tables": {name: {"sharding_type": "row_wise"}}}}}
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        with pytest.raises(ckpt.CheckpointError, match=f"the checkpoint has not.*{advice}"):
            converters.reshard(source, tmp_path / "b", ckpt.Topology(2), plan=tmp_path / "plan.json")


@pytest.mark.parametrize("kernel", ["FUSED_UVM", "fused-uvm", "EmbeddingComputeKernel.FUSED_UVM"])
def test_a_plan_file_may_spell_kernels_as_torchrec_does(kernel, source, tmp_path, run):
    plan = json.loads(run("plan", source, "--world-size", 2).stdout)
    [module] = plan["modules"].values()
    [table] = module["tables"].values()
    table.update(sharding_type="ShardingType.COLUMN_WISE", compute_kernel=kernel)
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert '"fused_uvm"' in run("plan", source, "--world-size", 2, "--plan", tmp_path / "plan.json").stdout
