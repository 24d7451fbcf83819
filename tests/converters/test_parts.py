"""A checkpoint of several folders keeps them. The sample is a step that TorchEasyRec wrote."""

import json

import pytest
import torch

import ckpt
import converters
from tests.stock import FIXTURES, assert_same, cut, one_table, rand, read_dcp, read_metadata, write_dcp

STEP = FIXTURES / "torcheasyrec-1.3" / "model.ckpt-16"
PARTS = ["dense_ema", "model", "optimizer"]


def folders(step):
    return sorted(path.name for path in step.iterdir() if path.is_dir())


@pytest.mark.parametrize("job", [converters.convert, lambda src, dst: converters.reshard(src, dst, ckpt.Topology(2))])
def test_each_part_keeps_its_own_keys(tmp_path, job):
    assert job(STEP, tmp_path / "out").exact
    assert folders(tmp_path / "out") == PARTS
    for part in PARTS:
        assert_same(read_dcp(tmp_path / "out" / part), read_dcp(STEP / part))
        assert read_metadata(tmp_path / "out" / part).planner_data == read_metadata(STEP / part).planner_data
    assert (tmp_path / "out" / "plan").read_bytes() == (STEP / "plan").read_bytes()


def test_reshard_moves_ids_with_the_state_in_another_part(tmp_path, run):
    converters.reshard(STEP, tmp_path / "a", ckpt.Topology(3), input_hash_size=2**63 - 1)
    converters.reshard(tmp_path / "a", tmp_path / "b", ckpt.Topology(1))  # by the recorded roles alone
    run("diff", STEP, tmp_path / "b")
    for part in PARTS:
        assert read_dcp(tmp_path / "b" / part).keys() == read_dcp(STEP / part).keys()
    assert [len(table.optimizer_state) for table in ckpt.inspect(tmp_path / "b").tables] == [1, 1, 1]


def test_edits_reach_every_part(tmp_path):
    edits = {"exclude": ["dense_ema", "cat_emb"], "rename": {"item_id_emb": "item"}, "resize": {"item_id_emb": 50}}
    converters.convert(STEP, tmp_path / "out", **edits)
    assert folders(tmp_path / "out") == ["model", "optimizer"]
    for part in ("model", "optimizer"):
        expected = {}
        for key, value in read_dcp(STEP / part).items():
            if "cat_emb" not in key:
                expected[key.replace("item_id_emb", "item")] = value[:50] if "item_id_emb" in key else value
        assert_same(read_dcp(tmp_path / "out" / part), expected)


def test_one_included_part_stays_in_its_folder(tmp_path, run):
    converters.convert(STEP, tmp_path / "out", include=["model"])
    assert folders(tmp_path / "out") == ["model"]
    assert_same(read_dcp(tmp_path / "out" / "model"), read_dcp(STEP / "model"))
    run("verify", tmp_path / "out")


def test_keys_that_leave_their_part_give_one_folder(tmp_path):
    result = converters.convert(STEP, tmp_path / "out", include=["model"], rename={"model": ""})
    assert any(note.kind == "changed" and "one folder" in note.message for note in result.notes)
    expected = {key.removeprefix("model."): value for key, value in read_dcp(STEP / "model").items()}
    assert_same(read_dcp(tmp_path / "out"), expected)


def test_integer_keys_and_notes_of_all_parts_survive(tmp_path):
    state = {"model": {"w": rand(2, 2)}, "optimizer": {"state": {0: {"sum": rand(2, 2)}}, "kind": {7: rand(2)}}}
    for name, own in state.items():
        torch.save(own, tmp_path / f"{name}.pt")
        converters.convert(tmp_path / f"{name}.pt", tmp_path / "step" / name, dtype="float16")
    converters.convert(tmp_path / "step", tmp_path / "copy")
    converters.convert(tmp_path / "copy", tmp_path / "all.pt")
    optimizer = torch.load(tmp_path / "all.pt")["optimizer"]
    assert list(optimizer["state"]) == [0] and list(optimizer["kind"]) == [7]
    assert [note.key for note in ckpt.inspect(tmp_path / "all.pt").notes if note.kind == "cast"] == ["w", "kind.7"]


def test_parts_that_were_saved_apart_still_find_each_other(tmp_path):
    state = one_table(cut(rand(6, 8), 1, [4, 4]), cut(rand(12), 0, [6, 6]))
    converters.convert(write_dcp(tmp_path / "a", state["model"]), tmp_path / "step" / "model")
    converters.convert(write_dcp(tmp_path / "b", state["optim"]), tmp_path / "step" / "optimizer")
    assert json.loads((tmp_path / "step" / "optimizer" / "ckpt.json").read_text())["roles"] == {}
    (table,) = ckpt.inspect(tmp_path / "step").tables
    assert [state.form for state in table.optimizer_state] == ["row-wise"]


def test_parts_with_the_same_table_names_keep_their_own_sharding(tmp_path):
    weights = {"model": rand(6, 8), "ema": rand(6, 8) + 1}
    shards = {"model": cut(weights["model"], 0, [3, 3]), "ema": cut(weights["ema"], 1, [4, 4])}
    for name, own in shards.items():
        saved = write_dcp(tmp_path / name, {"ebc.embedding_bags.t.weight": own})
        converters.convert(saved, tmp_path / "step" / name)
    converters.convert(tmp_path / "step", tmp_path / "copy")
    for folder in ("step", "copy"):
        shardings = {table.key.split(".")[0]: table.sharding_type for table in ckpt.inspect(tmp_path / folder).tables}
        assert shardings == {"model": "row_wise", "ema": "column_wise"}
    for name, weight in weights.items():
        assert_same(read_dcp(tmp_path / "copy" / name), {"ebc.embedding_bags.t.weight": weight})
