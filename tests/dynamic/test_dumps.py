"""Dynamic tables by key: `inspect`, `verify`, `diff` and `reshard` of their dumps."""

import json
import logging
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

import ckpt
import converters
from ckpt.dynamic import routing, scatter
from ckpt.dynamic.sorting import KeySorter
from ckpt.storage.location import locate
from samples.local_ranks import run_ranks
from tests.dynamic.dumps import ADAM, HASHED, arrays, assert_holds, lost_by_the_loader, murmur, write_dump
from tests.stock import WEIGHT, chunks_of, cut, rand, read_dcp, snapshot, write_dcp

MODULE = "dynamicemb/model.ebc"
PLAIN = "model.ebc.embedding_bags.plain.weight"


def placeholder(world_size, value=float("nan")):
    return cut(torch.full((world_size, 1), value), 0, [1] * world_size)


def write_step(folder, table, world_size=4, meta=ADAM, seed=0):
    """A step as TorchEasyRec lays it out."""
    weights = {WEIGHT: placeholder(world_size, float(seed)), PLAIN: cut(rand(8, 8), 1, [4, 4], [0, 0])}
    write_dcp(folder / "model", weights)
    write_dcp(folder / "optimizer", {"step": torch.tensor(3)})
    write_dump(folder / MODULE, table, world_size, meta, seed=seed)
    return folder


@pytest.fixture
def step(tmp_path):
    return write_step(tmp_path / "step", arrays())


def file_of(step, array, rank, world_size=4):
    return step / MODULE / f"t_{array}.rank_{rank}.world_size_{world_size}"


def lost_on(folder, table, world_size, meta):
    """Counts what the loader loses of the library's own dump, and checks that `verify` says so."""
    lost = lost_by_the_loader(write_step(folder, table, world_size, meta) / MODULE)
    warnings = [note.message for note in ckpt.verify(folder).notes if note.kind == "unloadable"]
    assert [f"lose {lost:,} of" in message for message in warnings] == ([True] if lost else [])
    return lost


def test_the_hash_is_the_librarys():
    keys = np.array([1, 123456789, -1])
    assert [murmur(key) for key in keys.tolist()] == [0xB456BCFC34C2CB2C, 0x8F7C29206384F886, 0x64B5720B4B825F21]
    assert routing.owners(keys, "hash_roundrobin", 8).tolist() == [4, 6, 1]
    assert routing.owners(keys, "roundrobin", 3).tolist() == [1, 0, 0]
    assert routing.keepers(np.array([-1, -(2**63), 2**63 - 1]), 3).tolist() == [2, -(2**63) % 3, (2**63 - 1) % 3]


@pytest.mark.parametrize(
    ("table", "meta", "old", "new"),
    [
        (arrays(), ADAM, 8, 6),
        (arrays(low=-(2**63)), ADAM, 3, 5),
        (arrays(low=-(2**63)), ADAM, 3, 4),
        (arrays(low=-(2**63), scores=2), ADAM, 2, 8),
        (arrays(low=-(2**63), scores=2), HASHED, 4, 6),
        (arrays(), HASHED, 3, 1),
        (arrays(), ADAM, 1, 4),
        (arrays(), ADAM, 4, 4),
        (arrays(count=2, counters=0), ADAM, 5, 7),
        (arrays(count=0, counters=3), ADAM, 2, 3),
        (arrays(optimizer=0), {"opt_type": "sgd"}, 2, 3),
        (arrays(optimizer=1), {"opt_type": "exact_row_wise_adagrad"}, 2, 3),
        (arrays(optimizer=4), {"opt_type": "exact_row_wise_adagrad"}, 2, 3),
        (arrays(scores=None, optimizer=None, counters=None), {}, 2, 3),
        (arrays(count=900, scores=None, optimizer=None, counters=None), ADAM, 2, 257),
    ],
)
def test_reshard_moves_every_record_to_its_rank(tmp_path, table, meta, old, new):
    source = write_step(tmp_path / "a", table, old, meta)
    out = tmp_path / "b"
    lost = lost_on(tmp_path / "new", table, new, meta)
    if lost:
        with pytest.raises(ckpt.CheckpointError, match=f"lose {lost:,} of"):
            converters.reshard(source, out, ckpt.Topology(new))
        assert not out.exists()
        return
    result = converters.reshard(source, out, ckpt.Topology(new))
    assert_holds(out / MODULE, table, new, meta)
    assert read_dcp(out / "model")[WEIGHT].shape == (new, 1)
    assert [chunk[:2] for chunk in chunks_of(out / "model", WEIGHT)] == [((rank, 0), (1, 1)) for rank in range(new)]
    assert result.exact and ckpt.verify(out).ok and ckpt.diff(source, out).equal

    assert not lost_by_the_loader(out / MODULE)

    if not lost_on(tmp_path / "old", table, old, meta):
        converters.reshard(out, tmp_path / "c", ckpt.Topology(old))
        assert_holds(tmp_path / "c" / MODULE, table, old, meta)


def test_a_dump_in_the_tables_own_dtype(tmp_path):
    table = arrays(optimizer=1)
    table["emb_values"] = table["emb_values"].astype(np.float16)
    meta = {"opt_type": "exact_row_wise_adagrad", "embedding_dtype": "float16", "embedding_dim": 3}
    source = write_step(tmp_path / "a", table, 2, meta)
    converters.reshard(source, tmp_path / "b", ckpt.Topology(3))
    assert_holds(tmp_path / "b" / MODULE, table, 3, meta)
    (summary,) = ckpt.inspect(tmp_path / "b").dynamic_tables
    assert (summary.dim, summary.dtype) == (3, "float16") and ckpt.diff(source, tmp_path / "b").equal


def test_inspect_shows_keys_and_bytes(step, run):
    report = run("inspect", step, "--json")
    (table,) = report["dynamic_tables"]
    stored = [sum(file.stat().st_size for file in (step / MODULE).glob(f"*.rank_{rank}.*")) for rank in range(4)]
    assert (table["table"], table["key"], table["keys"], table["dim"]) == ("ebc.t", WEIGHT, 200, 3)
    assert (table["bytes"], table["bytes_per_rank"], table["counter_keys"]) == (sum(stored), stored, 30)
    assert report["bytes"] == sum(report["bytes_per_rank"]) and not report["notes"]
    assert "roundrobin on 4 ranks  scores, adam values, 30 counter keys" in run("inspect", step).output


def resize(file, change):
    data = file.read_bytes()
    file.write_bytes(data[:change] if change < 0 else data + bytes(change))


def set_key(step, array, rank, index, key):
    keys = np.fromfile(file_of(step, array, rank), np.int64)
    keys[index] = key(keys)
    keys.tofile(file_of(step, array, rank))


def first_key(step, rank):
    return np.fromfile(file_of(step, "emb_keys", rank), np.int64)[0]


META = f"{MODULE}/t_opt_args.json"
DAMAGE = {
    "short values": (lambda step: resize(file_of(step, "emb_values", 0), -4), "emb_values.rank_0", "keys need"),
    "long scores": (lambda step: resize(file_of(step, "emb_scores", 3), 8), "emb_scores.rank_3", "keys need"),
    "torn keys": (lambda step: resize(file_of(step, "emb_keys", 1), -3), "emb_keys.rank_1", "multiple of 8"),
    "a key less": (lambda step: resize(file_of(step, "emb_keys", 1), -8), "emb_values.rank_1", "keys need"),
    "short counter": (lambda step: resize(file_of(step, "counter_frequencies", 2), -8), "cies.rank_2", "keys need"),
    "no keys": (lambda step: file_of(step, "emb_keys", 2).unlink(), "emb_keys.rank_2", "is missing"),
    "no state": (lambda step: file_of(step, "emb_opt_values", 2).unlink(), "opt_values.rank_2", "is missing"),
    "no rank": (lambda step: [f.unlink() for f in (step / MODULE).glob("*rank_3*")], "keys.rank_3", "is missing"),
    "two sizes": (lambda step: write_dump(step / MODULE, arrays(), 2), "model.ebc", "world sizes 2, 4"),
    "extra rank": (lambda step: file_of(step, "emb_keys", 4).touch(), "rank_4", "cannot be"),
    "no meta": (lambda step: (step / META).unlink(), "opt_args.json", "is missing"),
    "torn meta": (lambda step: resize(step / META, -2), "opt_args.json", "is not JSON"),
    "odd meta": (lambda step: (step / META).write_text("[]"), "opt_args.json", "is not a meta record"),
    "other optimizer": (lambda step: (step / META).write_text('{"opt_type": "sgd"}'), "opt_values", "keys need 0"),
    "other routing": (lambda step: (step / META).write_text(json.dumps(HASHED)), "emb_keys", "another rank"),
    "misrouted": (lambda step: set_key(step, "emb_keys", 1, 5, lambda keys: 6), "keys.rank_1", "belongs on rank 2"),
    "misrouted counter": (lambda step: set_key(step, "counter_keys", 1, 0, lambda keys: 6), "counter_keys", "rank 2"),
    "duplicate": (lambda step: set_key(step, "emb_keys", 1, -1, lambda keys: keys[0]), "keys.rank_1", "duplicate"),
    "on two ranks": (
        lambda step: set_key(step, "emb_keys", 1, 0, lambda keys: first_key(step, 0)),
        "model.ebc",
        "duplicate keys on different ranks: 1",
    ),
}


@pytest.mark.parametrize(("damage", "file", "problem"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_and_never_moved(step, tmp_path, damage, file, problem):
    damage(step)
    report = ckpt.verify(step)
    assert not report.ok
    assert any(file in finding.file and problem in finding.problem for finding in report.problems), report.problems
    ckpt.inspect(step)
    with pytest.raises(ckpt.CheckpointError, match="t' is damaged"):
        converters.reshard(step, tmp_path / "out", ckpt.Topology(2))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ("emb_values", "the values differ for 1 of 200 keys"),
        ("emb_scores", "the scores differ for 1 of 200 keys"),
        ("emb_opt_values", "the optimizer values differ for 1 of 200 keys"),
        ("emb_keys", "keys: 1 only in A, and 1 only in B"),
        ("counter_frequencies", "the frequencies differ for 1 of 30 counter keys"),
        ("counter_keys", "counter keys: 1 only in A, and 1 only in B"),
    ],
)
def test_diff_finds_one_changed_bit_in_any_order_and_world_size(step, tmp_path, array, message):
    table = arrays()
    assert ckpt.diff(step, write_step(tmp_path / "same", table, 3, seed=1)).equal
    table[array].reshape(-1).view(np.uint8)[-8] ^= 1
    report = ckpt.diff(step, write_step(tmp_path / "other", table, 3, seed=1))
    assert not report.equal and [(found.key, found.message) for found in report.differences] == [(WEIGHT, message)]


def test_diff_finds_two_keys_that_have_swapped_their_rows(step, tmp_path):
    table = arrays()
    table["emb_keys"][:2] = table["emb_keys"][1::-1].copy()
    (found,) = ckpt.diff(step, write_step(tmp_path / "b", table)).differences
    assert (found.rows, found.total_rows) == (2, 200)


def test_diff_names_what_only_one_side_has(step, tmp_path):
    fewer = {name: values for name, values in arrays().items() if name in ("emb_keys", "emb_values")}
    (found,) = ckpt.diff(step, write_step(tmp_path / "b", fewer, 2, {**ADAM, "lr": 1})).differences
    assert found.message == (
        "only A has scores; only A has optimizer values; only A has a counter; the meta records differ in lr"
    )
    shutil.rmtree(tmp_path / "b" / "dynamicemb")
    assert ckpt.diff(step, tmp_path / "b").only_in_a == ["ebc.t"]


def test_diff_does_not_pair_duplicate_keys(step, tmp_path):
    other = write_step(tmp_path / "b", arrays())
    set_key(other, "emb_keys", 1, 0, lambda keys: first_key(other, 0))
    with pytest.raises(ckpt.CheckpointError, match="duplicate keys"):
        ckpt.diff(step, other)


def test_continuous_keys_are_local_to_their_ranks(tmp_path):
    def write(name, swap):
        folder = write_step(tmp_path / name, arrays(count=0, scores=None, optimizer=None, counters=None), 2)
        (folder / META).write_text('{"dist_type": "continuous"}')
        for rank in range(2):
            np.arange(3).tofile(file_of(folder, "emb_keys", rank, 2))
            np.full((3, 2), rank ^ swap, np.float32).tofile(file_of(folder, "emb_values", rank, 2))
        return folder

    source = write("a", swap=0)
    assert ckpt.verify(source).ok
    assert [note.kind for note in ckpt.inspect(source).notes] == ["unmovable"]
    assert ckpt.diff(source, write("b", swap=0)).equal
    assert ckpt.diff(source, write("c", swap=1)).differences[0].rows == 6
    with pytest.raises(ckpt.CheckpointError, match="'continuous' routing a stored key is local to its rank"):
        converters.reshard(source, tmp_path / "out", ckpt.Topology(4))
    with pytest.raises(ckpt.CheckpointError, match="cannot be compared by key"):
        ckpt.diff(source, write_step(tmp_path / "d", arrays()))


def test_tables_with_equal_and_similar_names(tmp_path):
    tables = {("ebc", "t"): arrays(), ("user.ebc", "t"): arrays(seed=1), ("ebc", "t_emb"): arrays(seed=2)}
    weights = {f"model.{module}.embedding_bags.{name}.weight": placeholder(2) for module, name in tables}
    plain = {"model.wide.embedding_bags.t.weight": rand(2, 1), "model.item.embedding_bags.t.weight": rand(8, 4)}
    write_dcp(tmp_path / "a" / "model", weights | plain)
    tables["without_a_key", "t"] = arrays(seed=3)
    for (module, name), table in tables.items():
        write_dump(tmp_path / "a" / "dynamicemb" / f"model.{module}", table, 3 if "key" in module else 2, name=name)

    result = converters.reshard(tmp_path / "a", tmp_path / "b", ckpt.Topology(5))
    for (module, name), table in tables.items():
        assert_holds(tmp_path / "b" / "dynamicemb" / f"model.{module}", table, 5, name=name)
    saved = read_dcp(tmp_path / "b" / "model")
    assert all(saved[key].shape == (5, 1) for key in weights) and all(saved[key].equal(plain[key]) for key in plain)
    assert [change.shape for change in result.tables].count((200, 3)) == 4
    assert ckpt.diff(tmp_path / "a", tmp_path / "b").equal

    converters.convert(tmp_path / "b", tmp_path / "c", exclude=["user.ebc.t"])
    assert {table.table for table in ckpt.inspect(tmp_path / "c").dynamic_tables} == {
        "ebc.t",
        "ebc.t_emb",
        "without_a_key.t",
    }


def test_2d_is_refused(step, tmp_path):
    with pytest.raises(ckpt.CheckpointError, match="every sharding group would lose keys"):
        converters.reshard(step, tmp_path / "b", ckpt.Topology(6, sharding_group_size=3))
    assert not (tmp_path / "b").exists()


def test_plans_keep_a_dynamic_table_row_wise(step, tmp_path, run):
    for sharding in ("column_wise:2", "table_wise", "row_wise"):
        run("reshard", step, tmp_path / "b", "--world-size", 2, "--sharding", sharding, "--overwrite")
        assert_holds(tmp_path / "b" / MODULE, arrays(), 2)
        assert ckpt.diff(step, tmp_path / "b").equal
    (tmp_path / "plan.json").write_text(run("plan", step, "--world-size", 3).stdout)
    run("reshard", step, tmp_path / "c", "--world-size", 3, "--plan", tmp_path / "plan.json")
    assert_holds(tmp_path / "c" / MODULE, arrays(), 3)
    refusal = run("reshard", step, tmp_path / "d", "--world-size", 2, "--sharding", "t=table_wise", code=2)
    assert "shards only by rows" in refusal.stderr


def test_a_dry_run_reports_the_dump_and_writes_nothing(step, tmp_path, run):
    output = run("reshard", step, tmp_path / "b", "--world-size", 6, "--dry-run").output
    assert "dynamic, roundrobin on 4 ranks" in output and "dynamic, roundrobin on 6 ranks" in output
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("old", ["ours", "the trainer's", "only a dump"])
def test_overwrite_removes_the_old_dump(step, tmp_path, old):
    out = tmp_path / "out"
    if old == "ours":
        converters.reshard(step, out, ckpt.Topology(3))
    elif old == "the trainer's":
        write_step(out, arrays(), 3)
    write_dump(out / MODULE, arrays(), 3, name="gone")
    write_dump(out / "dynamicemb" / "model.gone", arrays(), 2)
    elsewhere = snapshot(write_dump(out / "backup", arrays(), 2))
    before = snapshot(out)
    with pytest.raises(ckpt.CheckpointError, match="already exists"):
        converters.reshard(step, out, ckpt.Topology(2))
    assert snapshot(out) == before

    converters.reshard(step, out, ckpt.Topology(2), overwrite=True)
    converters.reshard(step, tmp_path / "fresh", ckpt.Topology(2))
    assert snapshot(out / "dynamicemb") == snapshot(tmp_path / "fresh" / "dynamicemb")
    assert snapshot(out / "backup") == elsewhere


@pytest.mark.parametrize("inner", ["", "model.ebc", MODULE])
def test_a_folder_that_holds_only_a_dump(tmp_path, run, inner):
    table = arrays(counters=None)
    write_dump(tmp_path / "a" / inner, table, 4)
    assert run("inspect", tmp_path / "a", "--json")["dynamic_tables"][0]["keys"] == 200
    for world_size, flags in ((6, []), (3, ["--overwrite"])):
        run("reshard", tmp_path / "a", tmp_path / "b", "--world-size", world_size, *flags)
        assert_holds(tmp_path / "b" / inner, table, world_size)
        assert len(locate(tmp_path / "b").walk()) == 4 * world_size + 1
    assert "already exists" in run("reshard", tmp_path / "a", tmp_path / "b", "--world-size", 2, code=1).stderr
    run("verify", tmp_path / "b")
    run("diff", tmp_path / "a", tmp_path / "b")
    run("diff", tmp_path / "a" / inner, tmp_path / "b")


def test_keys_that_start_as_another_format_does(tmp_path):
    table = arrays(count=50, counters=None)
    write_dump(tmp_path, table, 1)
    np.array([16, ord("{"), *range(1000, 1048)]).tofile(tmp_path / "t_emb_keys.rank_0.world_size_1")
    assert ckpt.verify(tmp_path).ok


def test_a_folder_of_steps_is_no_dump(step, tmp_path):
    with pytest.raises(ckpt.CheckpointError, match="checkpoint"):
        ckpt.inspect(tmp_path)


def test_dumps_in_any_store(step, tmp_path, root):
    ckpt.sync(step, f"{root}/a")
    for world_size in (5, 6):
        converters.reshard(f"{root}/a", f"{root}/b", ckpt.Topology(world_size), overwrite=True)
    assert ckpt.verify(f"{root}/b").ok and ckpt.diff(step, f"{root}/b").equal
    ckpt.sync(f"{root}/b", tmp_path / "back")
    assert_holds(tmp_path / "back" / MODULE, arrays(), 6)


@pytest.mark.parametrize("only_dump", [False, True])
def test_resume_keeps_the_finished_bands(step, tmp_path, monkeypatch, caplog, only_dump):
    source, out = (step / "dynamicemb", tmp_path / "out" / "dynamicemb") if only_dump else (step, tmp_path / "out")
    runs = []
    original = scatter.ScatterUnit.run

    def fail_once(unit, *args):
        runs.append(unit)
        if len(runs) == 3:
            raise KeyboardInterrupt("by the test")
        return original(unit, *args)

    monkeypatch.setattr(scatter.ScatterUnit, "run", fail_once)
    with pytest.raises(KeyboardInterrupt, match="by the test"):
        converters.reshard(source, out, ckpt.Topology(3), workers=1)
    with pytest.raises(ckpt.CheckpointError, match="incomplete"):
        ckpt.verify(out)
    with pytest.raises(ckpt.CheckpointError, match="options have changed"):
        converters.reshard(source, out, ckpt.Topology(5), resume=True)
    with caplog.at_level(logging.INFO, "ckpt"):
        converters.reshard(source, out, ckpt.Topology(3), resume=True, memory="4MiB")
    assert len(runs) == 8 + 1 and "Resuming" in caplog.text
    assert_holds(tmp_path / "out" / MODULE, arrays(), 3)


def on_workers(source, out):
    converters.reshard(source, out, ckpt.Topology(6), engine="torchrun")
    return ckpt.verify(out, engine="torchrun").ok


@pytest.mark.slow
@pytest.mark.long
def test_several_workers_write_the_same_files(step, tmp_path):
    assert run_ranks(2, on_workers, step, tmp_path / "spread") == [True, True]
    converters.reshard(step, tmp_path / "threads", ckpt.Topology(6))
    assert snapshot(tmp_path / "spread" / "dynamicemb") == snapshot(tmp_path / "threads" / "dynamicemb")


@pytest.mark.long
def test_more_keys_than_the_memory_holds(tmp_path):
    """The keys of each rank alone are more than the budget."""
    source = tmp_path / "a"
    source.mkdir()
    (source / "t_opt_args.json").write_text("{}")
    for rank in range(2):
        keys = np.random.default_rng(rank).permutation(400_000) * 2 + rank
        keys.tofile(source / f"t_emb_keys.rank_{rank}.world_size_2")
        keys.astype(np.float32).tofile(source / f"t_emb_values.rank_{rank}.world_size_2")
    budget = {"memory": "2MiB", "workers": 2}
    converters.reshard(source, tmp_path / "warm", ckpt.Topology(3), dry_run=True)  # for the imports

    tracemalloc.start()
    try:
        converters.reshard(source, tmp_path / "b", ckpt.Topology(3), **budget)
        assert ckpt.verify(tmp_path / "b", **budget).ok and ckpt.diff(source, tmp_path / "b", **budget).equal
        with open(source / "t_emb_values.rank_0.world_size_2", "r+b") as file:
            file.write(np.float32(-1).tobytes())
        assert ckpt.diff(source, tmp_path / "b", **budget).differences[0].rows == 1
        assert tracemalloc.get_traced_memory()[1] < 2.5 * 2**20
    finally:
        tracemalloc.stop()
    for rank in range(3):
        moved = np.fromfile(tmp_path / "b" / f"t_emb_keys.rank_{rank}.world_size_3", np.int64)
        assert np.array_equal(np.sort(moved), np.arange(rank, 800_000, 3))
        assert np.array_equal(np.fromfile(tmp_path / "b" / f"t_emb_values.rank_{rank}.world_size_3", np.float32), moved)

    keys[-1] = keys[0]
    keys.tofile(source / "t_emb_keys.rank_1.world_size_2")
    assert [found.problem for found in ckpt.verify(source, **budget).problems] == [
        f"holds duplicate keys: 1, such as {keys[0]}"
    ]


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(0, 900), max_size=9),
    spread=st.sampled_from([3, 500, 2**62]),
    memory=st.sampled_from([0, 4096, 2**20]),
)
def test_the_sorter_yields_each_keys_records_together(sizes, spread, memory):
    rng = np.random.default_rng(0)
    runs = [rng.integers(-spread, spread, size) for size in sizes]
    with KeySorter(memory, width=2, copies=2) as sorter:
        for keys in runs:
            sorter.add(np.stack([keys, ~keys], axis=1))
        blocks = list(sorter.merged())
    counts = Counter(key for keys in runs for key in keys.tolist())
    merged = [record for block in blocks for record in block.tolist()]
    assert merged == [[key, ~key] for key in sorted(counts) for _ in range(min(2, counts[key]))]
    assert all(before[-1, 0] < after[0, 0] for before, after in zip(blocks, blocks[1:]))
    assert sorter.surplus.count == sum(sizes) - len(merged)


def test_torcheasyrecs_plan_follows_the_dump(step, tmp_path):
    entry = {"sharding_type": "row_wise", "compute_kernel": "customized_kernel", "ranks": [0, 1, 2, 3]}
    (step / "plan").write_text(json.dumps({"ebc": {"t": entry}}))
    converters.reshard(step, tmp_path / "b", ckpt.Topology(3))
    assert json.loads((tmp_path / "b" / "plan").read_text()) == {"ebc": {"t": {**entry, "ranks": [0, 1, 2]}}}
    converters.reshard(tmp_path / "b", tmp_path / "c", ckpt.Topology(4), plan=step / "plan")
    assert_holds(tmp_path / "c" / MODULE, arrays(), 4)
    assert ckpt.diff(step, tmp_path / "b").equal


RANK_KEY = "ebc.embedding_bags.t.weight"


def live_placeholder():
    spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(dist.get_world_size())])
    return sharded_tensor.empty(spec, dist.get_world_size(), 1)


def save_rank_file(step):
    state = {"model_state_dict": {RANK_KEY: live_placeholder(), "bias": rand(2)}, "optimizer_state_dict": None}
    torch.save(state, step / "torch_module" / f"model.{dist.get_rank()}.pth")


def load_rank_file(step):
    state = torch.load(step / "torch_module" / f"model.{dist.get_rank()}.pth", weights_only=False)
    saved = state["model_state_dict"][RANK_KEY]
    return saved.metadata().shards_metadata == live_placeholder().metadata().shards_metadata


@pytest.mark.slow
def test_a_step_of_recsys_examples(tmp_path):
    source, out, table = tmp_path / "iter5", tmp_path / "out", arrays(counters=None)
    (source / "torch_module").mkdir(parents=True)
    run_ranks(2, save_rank_file, source)
    write_dump(source / "dynamicemb_module" / "model.ebc", table, 2)
    for world_size in (4, 1, 3):
        converters.reshard(source, out, ckpt.Topology(world_size), overwrite=True)
        assert_holds(out / "dynamicemb_module" / "model.ebc", table, world_size)
        assert ckpt.verify(out).ok and ckpt.diff(source, out).equal
    assert ckpt.diff(source / "torch_module", out / "torch_module").equal
    assert run_ranks(3, load_rank_file, out) == [True] * 3


def save_placeholder(step):
    try:
        return ckpt.save(step / "model", {"model": {RANK_KEY: live_placeholder()}}).notes
    except ckpt.CheckpointError as error:
        return str(error)


@pytest.mark.slow
def test_a_placeholder_is_saved_only_beside_its_dump(tmp_path):
    step = tmp_path / "step"
    assert all("holds no vectors" in message for message in run_ranks(2, save_placeholder, step))
    assert not (step / "model").exists()
    write_dump(step / MODULE, arrays(), 2)
    for notes in run_ranks(2, save_placeholder, step):
        assert "dropped" not in [note.kind for note in notes]
    assert ckpt.verify(step).ok
    converters.reshard(step, tmp_path / "out", ckpt.Topology(4))
    assert_holds(tmp_path / "out" / MODULE, arrays(), 4)
