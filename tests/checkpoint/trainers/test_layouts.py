"""The steps of four public trainers come back in their own layout, and a real job resumes from them."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import ckpt
import converters
from tests import jobs
from tests.checkpoint.trainers import steps
from tests.stock import flip, snapshot

pytestmark = pytest.mark.slow

BLOCKS = {"cw": (16, 16), "grid": (128, 128)}
SOURCE = jobs.Spec(2, sharding=BLOCKS)
TARGET = jobs.Spec(3, sharding=BLOCKS)
ALONE = jobs.Spec(1, sharding=BLOCKS)
WITHOUT_FUSED_STATE = ("DlrmV3", "RecsysExamples")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("steps")
    truth, plan = SOURCE.run(steps.save_all, root)[0]
    return root, truth, plan


def weights_and_dense_state(values):
    return {key: value for key, value in values.items() if not key.endswith(".momentum1")}


def test_each_trainer_resumes_on_more_ranks(saved, tmp_path, run):
    root, truth, _ = saved
    plan = TARGET.run(steps.own_plan)[0]
    (tmp_path / "plan").write_text(json.dumps(plan))
    outputs = {name: tmp_path / name for name in steps.TRAINERS}
    for name, output in outputs.items():
        run("reshard", root / name, output, "--world-size", 3, "--plan", tmp_path / "plan")
        run("verify", output)
        run("diff", root / name, output)
    assert json.loads((outputs["TorchEasyRec"] / "plan").read_text()) == plan
    for name, values in TARGET.run(steps.load_all, outputs)[0].items():
        if name in WITHOUT_FUSED_STATE:
            jobs.assert_follows(weights_and_dense_state(values), weights_and_dense_state(truth))
        else:
            jobs.assert_follows(values, truth)


@pytest.mark.long
@pytest.mark.parametrize("root", ["s3"], indirect=True)
def test_each_trainer_resumes_from_a_converted_and_synced_step(saved, tmp_path, run, root):
    source, truth, _ = saved
    outputs = {name: tmp_path / "back" / name for name in steps.TRAINERS}
    for name, output in outputs.items():
        run("convert", source / name, f"{root}/{name}")
        run("sync", f"{root}/{name}", output)
        run("verify", output)
        run("diff", source / name, output)
    for values in SOURCE.run(steps.load_all, outputs)[0].values():
        jobs.assert_follows(weights_and_dense_state(values), weights_and_dense_state(truth))


def test_a_dlrm_step_of_one_rank_keeps_all_its_state(tmp_path, run):
    truth, _ = ALONE.run(steps.save_all, tmp_path)[0]
    assert run("convert", tmp_path / "DlrmV3", tmp_path / "out", "--json")["exact"]
    jobs.assert_follows(ALONE.run(steps.load_all, {"DlrmV3": tmp_path / "out"})[0]["DlrmV3"], truth)
    assert run("reshard", tmp_path / "DlrmV3", tmp_path / "two", "--world-size", 2, "--json")["exact"]
    run("diff", tmp_path / "DlrmV3", tmp_path / "two")
    assert torch.load(tmp_path / "two" / "non_sparse.ckpt")["global_step"] == {"train": 3, "eval": 0}


@pytest.mark.parametrize("name", steps.TRAINERS)
def test_one_file_has_the_whole_model(saved, tmp_path, name):
    root, truth, _ = saved
    converters.convert(root / name, tmp_path / "model.safetensors")
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for ending, key in [("rw.weight", "rw.weight"), ("mlp.0.weight", "mlp.0.weight")]:
        (found,) = [tensor for own, tensor in tensors.items() if own.endswith(f".{ending}")]
        assert torch.equal(found, truth[key])


def test_the_plan_file_states_the_sharding(saved):
    root, _, plan = saved
    tables = ckpt.inspect(root / "TorchEasyRec").tables
    assert {table.table: table.sharding_type for table in tables} == {
        f"sparse.{name}": entry["sharding_type"] for name, entry in plan["sparse"].items()
    }
    assert not any(table.inferred for table in tables)


@pytest.mark.parametrize("name", WITHOUT_FUSED_STATE)
def test_state_that_the_trainer_never_saved_is_reported(saved, tmp_path, run, name):
    step = saved[0] / name
    commands = [("inspect", step), ("verify", step), ("diff", step, step), ("convert", step, tmp_path / "a")]
    for command in [*commands, ("reshard", step, tmp_path / "b", "--world-size", 4)]:
        assert "is in no file" in run(*command).output


def test_rank_0s_part_of_a_table_state_is_no_exact_move(saved, tmp_path):
    result = converters.reshard(saved[0] / "DlrmV3", tmp_path / "out", ckpt.Topology(4))
    assert not result.exact
    assert any(note.kind == "dropped" and note.key.endswith(".rw.momentum1") for note in result.notes)


def test_a_dlrm_file_without_sharded_state_is_copied_and_checked(tmp_path, run):
    jobs.Spec(2, fused="sgd").run(steps.save_all, tmp_path)
    step = tmp_path / "DlrmV3"
    assert converters.reshard(step, tmp_path / "out", ckpt.Topology(3)).exact
    file = tmp_path / "out" / "non_sparse.ckpt"
    assert file.read_bytes() == (step / "non_sparse.ckpt").read_bytes()
    flip(file, torch.load(file)["dense_dict"]["mlp.0.weight"].numpy().tobytes()[:16])
    assert "dense_dict.mlp.0.weight" in run("verify", tmp_path / "out", code=1).output
    file.unlink()
    assert "non_sparse.ckpt: is missing" in run("verify", tmp_path / "out", code=1).output

    converters.convert(step, tmp_path / "half", dtype="float16")
    assert torch.load(tmp_path / "half" / "non_sparse.ckpt")["dense_dict"]["mlp.0.weight"].dtype == torch.float16


@pytest.mark.parametrize("root", ["local", "memory"], indirect=True)
@pytest.mark.parametrize("old", steps.TRAINERS)
@pytest.mark.parametrize("new", WITHOUT_FUSED_STATE)
def test_overwrite_leaves_nothing_of_the_old_step(saved, tmp_path, run, root, old, new):
    source = saved[0]
    run("reshard", source / old, f"{root}/out", "--world-size", 4)
    assert "already exists" in run("reshard", source / new, f"{root}/out", "--world-size", 3, code=1).output
    run("reshard", source / new, f"{root}/out", "--world-size", 3, "--overwrite")
    run("diff", source / new, f"{root}/out")
    report = ckpt.inspect(f"{root}/out")
    assert not report.side_files
    assert len(report.bytes_per_rank) == 3


def test_a_delta_of_the_tables_alone_still_finds_its_parent(saved, tmp_path, run):
    """Earlier releases did not read `non_sparse.ckpt`, so it is no part of the id that their deltas record."""
    step = shutil.copytree(saved[0] / "DlrmV3", tmp_path / "1")
    (step / "non_sparse.ckpt").rename(tmp_path / "aside")
    converters.convert(step, tmp_path / "2", parent=step)
    (tmp_path / "aside").rename(step / "non_sparse.ckpt")
    run("verify", tmp_path / "2")
    assert "would be lost" in run("convert", saved[0] / "GiGL", step, "--overwrite", code=1).output

    converters.convert(saved[0] / "DlrmV3", tmp_path / "3", parent=step)
    run("diff", step, tmp_path / "3")
    run("reshard", tmp_path / "3", tmp_path / "whole", "--world-size", 3)
    run("diff", step, tmp_path / "whole")


def test_a_dense_file_with_an_unknown_class_is_copied_with_a_note(saved, tmp_path, run):
    step = shutil.copytree(saved[0] / "DlrmV3", tmp_path / "step")
    torch.save({"dense_dict": {}, "spec": SOURCE}, step / "non_sparse.ckpt")
    assert "--allow" in run("reshard", step, tmp_path / "out", "--world-size", 3).output
    assert (tmp_path / "out" / "non_sparse.ckpt").read_bytes() == (step / "non_sparse.ckpt").read_bytes()


def test_an_unfinished_step_is_incomplete(saved, tmp_path, run):
    for name, lost in [("DlrmV3", "sparse/*"), ("RecsysExamples", "*/model.1.pth"), ("RecsysExamples", "*/*.pth")]:
        step = shutil.copytree(saved[0] / name, tmp_path / "step")
        for file in step.glob(lost):
            file.unlink()
        assert "incomplete" in run("verify", step, code=1).output
        shutil.rmtree(step)


def test_rank_files_of_two_saves_are_refused(saved, tmp_path, run):
    for name in "ab":
        converters.convert(saved[0] / "RecsysExamples", tmp_path / name)
    shutil.copy(tmp_path / "a/torch_module/model.1.pth", tmp_path / "b/torch_module")
    assert "different saves" in run("verify", tmp_path / "b", code=1).output


def test_what_a_layout_cannot_hold_is_refused_or_becomes_dcp(saved, tmp_path, run):
    step = saved[0] / "RecsysExamples"
    before = snapshot(step)
    result = run("reshard", step, tmp_path / "2d", "--world-size", 4, "--sharding-group-size", 2, code=2)
    assert "convert --to dcp" in result.output
    run("convert", step, tmp_path / "dcp", "--to", "dcp")
    run("reshard", tmp_path / "dcp", tmp_path / "2d", "--world-size", 4, "--sharding-group-size", 2)
    run("diff", step, tmp_path / "2d")
    result = run("convert", step, tmp_path / "bare", "--include", "model_state_dict", "--rename", "model_state_dict=")
    assert "recsys-examples" in result.output
    assert (tmp_path / "bare" / ".metadata").exists()
    assert snapshot(step) == before

    result = run("reshard", saved[0] / "DlrmV3", tmp_path / "rw", "--world-size", 2, "--sharding", "row_wise", code=2)
    assert "dp=data_parallel" in result.output
