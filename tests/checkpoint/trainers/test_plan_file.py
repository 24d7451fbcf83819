"""TorchEasyRec's `plan` file, in a step that the trainer itself wrote."""

import json
import pickle
import shutil

import pytest

import ckpt
import converters
from tests.stock import FIXTURES

STEP = FIXTURES / "torcheasyrec-1.3" / "model.ckpt-16"
EBC = "model.embedding_group.emb_impls.__BASE__.ebc"
MC_EBC = "model.embedding_group.emb_impls.__BASE__.mc_ebc"
HASH_SIZE = ("--input-hash-size", 2**63 - 1)


def plan_in(step):
    return json.loads((step / "plan").read_text())


def entry(sharding_type, ranks, kernel="fused"):
    return {"sharding_type": sharding_type, "compute_kernel": kernel, "ranks": ranks}


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(STEP, tmp_path / "model.ckpt-16")


def test_reshard_rewrites_it(tmp_path, run):
    asked = ("--sharding", "cat_emb=data_parallel", "--sharding", "item_id_emb=column_wise:2")
    result = run("reshard", STEP, tmp_path / "out", "--world-size", 3, *HASH_SIZE, *asked)
    assert "FORCE_LOAD_SHARDING_PLAN=1" in result.output
    assert plan_in(tmp_path / "out") == {
        EBC: {"cat_emb": entry("data_parallel", [0, 1, 2], "dense"), "item_id_emb": entry("column_wise", [0, 1])},
        MC_EBC: {"user_id_emb": entry("row_wise", [0, 1, 2])},
    }


def test_kernels_and_unknown_fields_stay(step, tmp_path, run):
    plan = plan_in(step)
    plan[EBC]["cat_emb"].update(compute_kernel="fused_uvm_caching", cache_load_factor=0.2)
    (step / "plan").write_text(json.dumps(plan, indent=2), encoding="utf-8-sig")
    run("reshard", step, tmp_path / "out", "--world-size", 1, *HASH_SIZE)
    expected = {**entry("row_wise", [0], "fused_uvm_caching"), "cache_load_factor": 0.2}
    assert plan_in(tmp_path / "out")[EBC]["cat_emb"] == expected
    run("diff", step, tmp_path / "out")


def test_it_follows_renamed_and_excluded_tables(tmp_path):
    converters.convert(STEP, tmp_path / "out", exclude=["cat_emb"], rename={"item_id_emb": "item", "__BASE__": "main"})
    assert plan_in(tmp_path / "out") == {
        EBC.replace("__BASE__", "main"): {"item": entry("row_wise", [0, 1])},
        MC_EBC.replace("__BASE__", "main"): {"user_id_emb": entry("row_wise", [0, 1])},
    }


def test_chunks_that_contradict_it_are_believed(step):
    plan = plan_in(step)
    plan[EBC]["cat_emb"] = entry("table_wise", [1])
    (step / "plan").write_text(json.dumps(plan))
    report = ckpt.inspect(step)
    assert [(table.sharding_type, table.inferred) for table in report.tables] == [
        ("row_wise", True),
        ("row_wise", False),
        ("row_wise", False),
    ]
    assert [note.key for note in report.notes if "contradict" in note.message] == [f"{EBC}.cat_emb"]


@pytest.mark.parametrize("content", [b"", b"train for a week", b"[1]", pickle.dumps(print)])
def test_another_file_of_that_name_is_copied(step, tmp_path, run, content):
    (step / "plan").write_bytes(content)
    run("reshard", step, tmp_path / "out", "--world-size", 1, *HASH_SIZE)
    assert (tmp_path / "out" / "plan").read_bytes() == content


def test_a_plan_for_another_world_size_is_refused(tmp_path, run):
    result = run("reshard", STEP, tmp_path / "out", "--world-size", 4, "--plan", STEP / "plan", *HASH_SIZE, code=2)
    assert "needs 4 ranks, not 2" in result.output


def test_a_plan_that_does_not_parse_is_named_with_the_cause(tmp_path, run):
    step = shutil.copytree(FIXTURES / "torcheasyrec-1.3" / "model.ckpt-16", tmp_path / "step")
    (step / "plan").write_text((step / "plan").read_text()[:-1] + ",}")
    notes = run("reshard", step, tmp_path / "out", "--world-size", 2, "--dry-run").stderr
    assert "does not read as TorchEasyRec's plan (Expecting property name" in notes
