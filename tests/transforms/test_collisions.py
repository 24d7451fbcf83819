"""Managed-collision tables offline, against a model of TorchRec's routing in plain Python."""

import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
import converters
from ckpt.core.boxes import boundaries, even_split
from tests import stock

EMPTY = 2**63 - 1
MAP = "mc._managed_collision_collection._managed_collision_modules.t."
WEIGHT = "mc._embedding_module.embedding_bags.t.weight"
MOMENTUM = f"optim.state.{WEIGHT}.t.momentum1"
IDS, MAPPING, COUNTS = (f"model.{MAP}_mch_{name}" for name in ("sorted_raw_ids", "remapped_ids_mapping", "counts"))


def receiver(raw, size, world):
    raw, block = raw % 2**64, -(-size // world)
    return raw // block if raw < block * world else raw % world


def write(folder, ids, slots=40, world=2, size=100, counters=None, dim=4, edit=None):
    """`counters` maps a buffer's name to a function of the id."""
    edges, shuffle = boundaries(even_split(slots, world)), random.Random(0)
    raw, mapping = [], []
    for shard, (start, stop) in enumerate(zip(edges, edges[1:])):
        own = sorted(i for i in ids if receiver(i, size, world) == shard)[: stop - start - 1]
        raw += own + [EMPTY] * (stop - start - len(own))
        mapping += [*shuffle.sample(range(start, stop - 1), stop - start - 1), stop - 1]
    buffers = {"sorted_raw_ids": raw, "remapped_ids_mapping": mapping}
    for name, of in (counters or {"counts": lambda i: i % 7 + 1}).items():
        buffers[name] = [0 if i == EMPTY else of(i) for i in raw]
    (edit or dict)(buffers)
    cuts = {f"{MAP}_mch_{name}": torch.tensor(values) for name, values in buffers.items()}
    cuts = {
        key: stock.cut(t, 0, even_split(slots, world)) for key, t in {**cuts, WEIGHT: stock.rand(slots, dim)}.items()
    }
    plain = {"_output_segments_tensor": edges + [-1] * (1024 - world), "_current_iter_tensor": [100]}
    momentum = stock.cut(stock.rand(slots, seed=1), 0, even_split(slots, world))
    model = {**cuts, **{MAP + name: torch.tensor(values) for name, values in plain.items()}}
    return stock.write_dcp(folder, {"model": model, "optim": {"state": {WEIGHT: {"t.momentum1": momentum}}}})


def looked_up(folder, world, size=100):
    """As TorchRec finds an id: by a binary search in the shard that receives it."""
    state = stock.read_dcp(folder) if folder.is_dir() else stock.flat(torch.load(folder))
    edges, found = boundaries(even_split(len(state[IDS]), world)), {}
    assert state[f"model.{MAP}_output_segments_tensor"].tolist() == edges + [-1] * (1024 - world)
    assert sorted(state[MAPPING].tolist()) == list(range(edges[-1]))
    for raw in set(state[IDS].tolist()) - {EMPTY}:
        start, stop = edges[(shard := receiver(raw, size, world)) : shard + 2]
        slot = start + int(torch.searchsorted(state[IDS][start : stop - 1], raw))
        row = state[MAPPING][slot]
        assert state[IDS][slot] == raw and start <= row < stop - 1
        counters = [state[key][slot].item() for key in state if "_mch_" in key and key not in (IDS, MAPPING)]
        found[raw] = state[f"model.{WEIGHT}"][row].tolist(), state[MOMENTUM][row].item(), counters
    return found


@settings(max_examples=25)
@given(
    ids=st.sets(st.integers(-50, 150) | st.integers(-(2**63), EMPTY - 1), max_size=30),
    worlds=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    size=st.sampled_from([0, 1, 97, 100, EMPTY]),
)
def test_ids_keep_their_values(tmp_path_factory, ids, worlds, size):
    folder = tmp_path_factory.mktemp("ids")
    source = write(folder / "a", ids, 163, worlds[0], size)
    converters.reshard(source, folder / "b", ckpt.Topology(worlds[1]), input_hash_size=size)
    after = looked_up(folder / "b", worlds[1], size)
    assert after == looked_up(source, worlds[0], size) and set(after) == ids


@pytest.mark.parametrize("size", [0, 50_000])
def test_rows_are_read_once_under_a_small_budget(tmp_path, read, size):
    source = write(tmp_path / "a", random.Random(1).sample(range(50_000), 3000), 4000, 2, size, dim=1024)
    converters.reshard(source, tmp_path / "b", ckpt.Topology(8), input_hash_size=size, memory="2MiB")
    assert sum(read) < 1.02 * sum(file.stat().st_size for file in source.iterdir()) and max(read) <= 1 << 19
    assert looked_up(tmp_path / "b", 8, size) == looked_up(source, 2, size)


def test_a_missing_or_contradicted_size_is_refused(tmp_path, run):
    source, out = write(tmp_path / "a", range(0, 100, 5)), tmp_path / "b"
    assert "MCHManagedCollisionModule" in run("reshard", source, out, "--world-size", 4, code=2).output
    for world in (2, 4):
        assert (
            "contradict" in run("reshard", source, out, "--world-size", world, "--input-hash-size", 999, code=1).output
        )
    for bad in ("-1", "t=x", f"{2**63}", "other=5"):
        run("reshard", source, out, "--world-size", 4, f"--input-hash-size={bad}", code=2)
    assert "row_wise" in run("reshard", source, out, "--world-size", 2, "--sharding", "table_wise", code=2).output
    assert not out.exists()
    assert run("reshard", source, out, "--world-size", 4, "--sharding-group-size", 2, "--json")["exact"]


def test_overflow_names_a_size_that_fits(tmp_path, run):
    source, flags = write(tmp_path / "a", range(15)), ["--world-size", 4, "--input-hash-size", 100]
    message = run("reshard", source, tmp_path / "b", *flags, code=1).output
    assert "shard 0 would get 15 ids and has room for 9" in message and "--resize t=64" in message
    run("convert", source, tmp_path / "grown", "--resize", "t=64")
    run("reshard", tmp_path / "grown", tmp_path / "b", *flags)
    assert looked_up(tmp_path / "b", 4) == looked_up(source, 2)


@pytest.mark.parametrize(
    ("counters", "kept"),
    [
        ({"counts": lambda i: 20 - i}, range(9)),
        ({"last_access_iter": lambda i: i}, range(6, 15)),
        ({"counts": lambda i: 50 if i < 3 else i, "last_access_iter": lambda i: 100 * (i < 9)}, range(9)),
    ],
    ids=["lfu", "lru", "distance-lfu"],
)
def test_drop_overflow_follows_the_policy(tmp_path, run, counters, kept):
    source = write(tmp_path / "a", range(15), counters=counters)
    result = run(
        "reshard", source, tmp_path / "b", "--world-size=4", "--input-hash-size=100", "--drop-overflow", "--json"
    )
    assert any(note["kind"] == "dropped" and note["message"].startswith("6 ids") for note in result["notes"])
    assert looked_up(tmp_path / "b", 4) == {raw: values for raw, values in looked_up(source, 2).items() if raw in kept}
    assert "6 ids are only in A" in run("diff", source, tmp_path / "b", code=1).output


def test_edits_compose_on_the_way_to_one_file(tmp_path, run):
    source = write(tmp_path / "a", range(0, 100, 5))
    run("convert", source, tmp_path / "b.pt", "--resize", "t=25")
    assert looked_up(tmp_path / "b.pt", 1) == looked_up(source, 2)
    run("convert", source, tmp_path / "c.pt", "--dtype", "float16", "--rename", "t=u")
    run("reshard", tmp_path / "c.pt", tmp_path / "d", "--world-size", 2, "--input-hash-size", "u=100")
    run("convert", tmp_path / "d", tmp_path / "e", "--rename", "u=t")
    halved = {raw: (torch.tensor(row).half().tolist(), *rest) for raw, (row, *rest) in looked_up(source, 2).items()}
    assert looked_up(tmp_path / "e", 2) == halved


def test_shards_that_stock_joined_end_to_end_are_found(tmp_path, run):
    source = write(tmp_path / "a", range(0, 100, 5))
    torch.save(stock.read_dcp(source), tmp_path / "joined.pt")
    run("reshard", tmp_path / "joined.pt", tmp_path / "b", "--world-size", 3, "--input-hash-size", 100)
    assert looked_up(tmp_path / "b", 3) == looked_up(source, 2)


@pytest.mark.parametrize("left_out", ["*_mch_sorted_raw_ids", "*.t.weight"])
def test_a_part_of_a_table_is_not_sliced(tmp_path, run, left_out):
    state = stock.read_dcp(write(tmp_path / "a", range(0, 100, 5)))
    kept = {key: value for key, value in state.items() if not Path(key).match(left_out)}
    message = run("reshard", stock.write_dcp(tmp_path / "b", kept), tmp_path / "c", "--world-size", 4, code=1).output
    assert "managed-collision" in message


def test_inspect_shows_how_full_each_shard_is(tmp_path, run):
    source = write(tmp_path / "a", [*range(19), 60])
    assert run("inspect", source, "--json")["tables"][0]["id_shards"] == [
        {"ids": 19, "room": 19},
        {"ids": 1, "room": 19},
    ]
    assert "100% full" in run("inspect", source).output


@pytest.mark.parametrize(
    ("name", "slot", "value", "words"),
    [
        ("sorted_raw_ids", 0, 30, "not sorted"),
        ("sorted_raw_ids", 1, 0, "not unique"),
        ("remapped_ids_mapping", 0, 25, "outside its own"),
        ("remapped_ids_mapping", 0, 19, "several slots"),
    ],
)
def test_a_broken_id_map_is_named(tmp_path, run, name, slot, value, words):
    source = write(tmp_path / "a", range(0, 100, 5), edit=lambda buffers: buffers[name].__setitem__(slot, value))
    message = run("verify", source, code=1).output
    assert words in message and name in message
    assert words in run("reshard", source, tmp_path / "b", "--world-size", 4, "--input-hash-size", 100, code=1).output


def test_diff_compares_by_id(tmp_path, run):
    source = write(tmp_path / "a", range(0, 100, 5))
    other = write(tmp_path / "b", range(0, 100, 5), world=3)
    message = run("diff", source, other, code=1).output
    assert f"model.{WEIGHT}: it differs for" in message and COUNTS not in message


def test_a_round_trip_is_equal_by_id(tmp_path, run):
    source = write(tmp_path / "a", range(0, 100, 5))
    run("reshard", source, tmp_path / "b", "--world-size", 3, "--input-hash-size", 100)
    run("reshard", tmp_path / "b", tmp_path / "c", "--world-size", 2)
    assert "compared by id" in run("diff", source, tmp_path / "c").output
    other = write(tmp_path / "other", range(0, 100, 5), counters={"counts": lambda raw: raw % 7 + 1 + (raw == 5)})
    assert f"{COUNTS}: it differs for 1 of 20 ids" in run("diff", other, tmp_path / "c", code=1).output


def test_scales_move_with_their_rows(tmp_path, run):
    source = write(tmp_path / "a", range(0, 100, 5))
    run("convert", source, tmp_path / "q", "--quantize", "int8", "--input-hash-size", 100)
    run("reshard", tmp_path / "q", tmp_path / "moved", "--world-size", 3)
    run("reshard", source, tmp_path / "three", "--world-size", 3, "--input-hash-size", 100)
    run("convert", tmp_path / "three", tmp_path / "want", "--quantize", "int8")
    got, want = stock.read_dcp(tmp_path / "moved"), stock.read_dcp(tmp_path / "want")
    rows = want[MAPPING][want[IDS] != EMPTY]
    for key in (f"model.{WEIGHT}{suffix}" for suffix in ("", "_qscale", "_qbias")):
        assert torch.equal(got[key][rows], want[key][rows])
    run("diff", tmp_path / "q", tmp_path / "moved")


@pytest.mark.parametrize("part", ["optim", "*_managed_collision_modules*", "*.t.weight"])
def test_a_part_of_a_table_is_not_joined(tmp_path, run, part):
    source = write(tmp_path / "a", range(0, 100, 5))
    assert "managed-collision" in run("convert", source, tmp_path / "b.pt", "--include", part, code=1).stderr


def test_convert_records_the_input_hash_size(tmp_path, run):
    source = write(tmp_path / "a", range(0, 100, 5))
    run("convert", source, tmp_path / "b", "--input-hash-size", 100)
    assert "2D" not in run("reshard", tmp_path / "b", tmp_path / "c", "--world-size", 4).stderr
    assert looked_up(tmp_path / "c", 4) == looked_up(source, 2)


def test_a_stock_2d_source_is_noted_whatever_the_target(tmp_path, run):
    source = write(tmp_path / "a", range(0, 100, 5))
    (source / "__3_0.distcp").touch()  # a replica with nothing to write
    assert "stock DCP in 2D" in run("reshard", source, tmp_path / "b", "--world-size", 1).stderr
