"""`convert --set` and `--remap`, with files as numpy, pyarrow, pandas and DuckDB write them."""

import io
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import ckpt
import converters
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import ArrayTensor
from ckpt.storage.location import locate
from ckpt.transforms.rows.shuffle import Shuffles
from tests import stock
from tests.stock import MOMENTUM, WEIGHT, assert_same, cut, one_table, rand, read_dcp, write_dcp
from tests.transforms import test_collisions as collisions

TABLE = rand(10, 32)
STATE = rand(20, seed=1)
NEW = rand(10, 32, seed=2)
ROWS = NEW.numpy()
ORDER = [3, 9, 0, 4, 1, 8, 2, 7, 6, 5]


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    """`in` has two column blocks with row-wise state."""
    monkeypatch.chdir(tmp_path)
    return write_dcp(tmp_path / "in", one_table(cut(TABLE, 1, [8, 24]), cut(STATE, 0, [10, 10])))


def convert(src="in", **options):
    result = converters.convert(src, "out", overwrite=True, **options)
    return read_dcp("out"), {note.kind for note in result.notes} - {"inferred"}


def refused(words, src="in", **options):
    with pytest.raises(ckpt.CheckpointError, match=words):
        converters.convert(src, "refused", **options)
    assert not locate("refused").info() or not locate("refused").walk()


def parquet(path="rows.parquet", row_group_size=3, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def with_rows(ids):
    weight = TABLE.clone()
    weight[ids] = NEW[ids]
    state = STATE.clone()
    state.view(2, 10)[:, ids] = 0
    return {WEIGHT: weight, MOMENTUM: state}


def remapped(old, tensor):
    return torch.where((torch.as_tensor(old) >= 0).view(-1, *[1] * (tensor.dim() - 1)), tensor[old], 0)


@settings(max_examples=40)
@given(st.integers(1, 300), st.integers(0, 1000), st.sampled_from([0, 0.3, 1]), st.integers(1, 2000))
def test_a_shuffle_gives_any_box_at_any_depth(rows, seed, share, batch_bytes):
    random = np.random.default_rng(seed)
    base, new = random.random((2, rows, 3))
    is_given = random.random(rows) < share
    ids = random.permutation(np.flatnonzero(is_given))

    def feeds(height):
        for start in range(0, len(ids), height):
            yield lambda context, own=ids[start : start + height]: [(own, new[own])]

    with closing(Shuffles()) as shuffles, Context() as context:
        tensor = shuffles.add("t", ArrayTensor(base), is_given, feeds)
        for tasks in tensor.stages(batch_bytes):
            for task in reversed(tasks):
                task(context, lambda: None)
        want = np.where(is_given[:, None], new, base)
        assert (tensor.numpy(context) == want).all()
        assert (tensor.numpy(context, Box((rows // 2, 1), (rows - rows // 2, 1))) == want[rows // 2 :, 1:2]).all()


@pytest.mark.parametrize("dtype", ["int8", ">i4", "uint64"])
def test_remap_moves_state_in_every_block(dtype, run):
    old = [9, 9, 0, 4]
    np.save("map.npy", np.array(old, dtype))
    report = run("convert", "in", "out", "--remap", "t=map.npy", "--json")
    assert not report["exact"]
    assert_same(read_dcp("out"), {WEIGHT: TABLE[old], MOMENTUM: STATE.view(2, 10)[:, old].flatten()})
    assert [sizes for _, sizes, _ in stock.chunks_of("out", WEIGHT)] == [(4, 8), (4, 24)]


def test_fresh_rows_are_those_of_resize_also_with_unknown_blocks():
    save_file({WEIGHT: TABLE, MOMENTUM: STATE}, "one.safetensors")
    np.save("map.npy", [*range(10), -1, -1, -1])
    for src in ("in", "one.safetensors"):
        assert_same(convert(src, remap="t=map.npy", seed=5)[0], convert(src, resize="t=13", seed=5)[0])


def test_a_large_remap_under_a_small_budget_reads_its_source_once(read):
    weight, moment = rand(2, 30_000, 24)
    write_dcp("big", one_table(cut(weight, 0, [10_000, 20_000]), cut(moment, 0, [10_000, 20_000])))
    old = np.random.default_rng(0).integers(-1, 30_000, 40_000)
    old[::50] = -1
    np.save("map.npy", old)
    state, _ = convert("big", remap={"t": "map.npy"}, memory="2MiB")
    assert sum(read) < 1.3 * (weight.nbytes + moment.nbytes + old.nbytes)
    assert torch.equal(state[MOMENTUM], remapped(old, moment))
    assert torch.equal(state[WEIGHT][old >= 0], weight[old[old >= 0]])
    assert 0 < state[WEIGHT][old < 0].abs().max() <= 40_000**-0.5


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([0, -2], "Entry 1 of .* is -2"),
        ([10], "is 10, which is out of range"),
        (np.array([2**64 - 1], "u8"), "is 18446744073709551615"),
        ([1.0], "float64.*integers"),
        ([True], "bool"),
        ([[1, 2]], "shape 1x2"),
        (np.array([], int), "at least one"),
        (np.array([1, None]), "pickled"),
    ],
)
def test_a_bad_map_is_named(values, words):
    np.save("map.npy", values)
    refused(words, remap="t=map.npy")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), (">f4", "F"), ("f8", "F"), (">f2", "C"), ("g", "C")])
def test_set_takes_any_npy(dtype, order, version):
    array = ROWS.astype(dtype, order)
    with open("a=b.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    state, kinds = convert(set=["t=a=b.npy"])
    assert_same(state, {WEIGHT: torch.tensor(array.astype("f4", "C")), MOMENTUM: torch.zeros(20)})
    assert kinds == {"replaced", "invented"} | ({"cast"} if array.itemsize > 4 else set())


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (ROWS[:, :8], "width of 8.*32 columns"),
        (ROWS[:4], "4 rows.*--resize t=4"),
        (ROWS.ravel(), "two dimensions"),
        (ROWS.astype(int), "int64"),
        (ROWS.astype(object), "pickled"),
        (ROWS.view("V2"), "bfloat16"),
    ],
)
def test_a_bad_array_is_named(array, words):
    np.save("rows.npy", array)
    refused(words, set="t=rows.npy")


def test_other_files_are_named(tmp_path):
    np.save("rows.npy", ROWS)
    np.savez("rows.npz", ROWS)
    parquet(id=ORDER, embedding=list(ROWS))
    for name in ("rows.npy", "rows.parquet"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
        refused("cut short", set={"t": tmp_path / name})
    (tmp_path / "empty").mkdir()
    refused("not a .npy file", set="t=rows.npz")
    refused("is missing", set="t=nothing")
    refused("is missing", remap="t=nothing")
    refused("--set takes", set="t=empty")
    refused("TABLE=SOURCE", set="rows.npy")
    refused("twice", set=["t=rows.npy", "*=rows.parquet"])


@pytest.mark.parametrize(
    ("value", "words"), [(np.nan, "NaN or infinity in .* 3"), (-np.inf, "NaN or infinity in .* 3"), (1e300, "1e.300")]
)
def test_rows_that_are_not_finite_in_the_table_are_refused(value, words):
    rows = ROWS.astype("f8")
    rows[3, 20] = value
    np.save("rows.npy", np.asfortranarray(rows.astype(">f8")))
    np.save("listed.npy", rows[ORDER])
    np.save("listed.ids.npy", ORDER)
    write_dcp("other", one_table(torch.from_numpy(rows)))
    for path in ("rows.npy", "listed.npy", parquet(id=ORDER, embedding=rows[ORDER].tolist()), "other"):
        refused(words, set={"t": path})


def test_optimizer_state_with_nan_does_not_come_along():
    write_dcp("other", one_table(NEW, torch.full((10,), torch.nan)))
    refused("momentum1 in .*other holds NaN", set="t=other")


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32(), 32), pa.list_(pa.float64()), pa.large_list(pa.float32())], ids=str
)
@pytest.mark.parametrize("ids", [ORDER, [7, 2]], ids=["all", "some"])
def test_set_takes_parquet_by_id(kind, ids):
    vectors = pa.array(ROWS[ids].tolist(), kind)
    parquet(Count=ids[::-1], ID=pa.array(ids, pa.uint8()), other=vectors[::-1], Embedding=vectors)
    assert_same(convert(set="t=rows.parquet")[0], with_rows(ids))


def test_half_precision_and_tensor_columns():
    halves = ROWS.astype("f2")
    parquet(vector=pa.FixedShapeTensorArray.from_numpy_ndarray(halves))
    assert torch.equal(convert(set="t=rows.parquet")[0][WEIGHT], torch.tensor(halves).float())


@pytest.mark.parametrize(
    ("edit", "ids"),
    [
        (lambda frame: frame, ORDER),
        (lambda frame: frame[["vector"]].iloc[ORDER], ORDER),
        (lambda frame: frame.iloc[4:9:2], [4, 6, 8]),
        (lambda frame: frame.iloc[:3].rename_axis("id"), [0, 1, 2]),
        (lambda frame: frame.iloc[[5, 1, 2]].rename_axis("user"), [5, 1, 2]),
        (lambda frame: frame.assign(id=range(10)).iloc[[5, 1, 2]].reset_index(drop=True), [5, 1, 2]),
        (lambda frame: frame.assign(userId=range(10), seen=True).iloc[[5, 1]].reset_index(drop=True), [5, 1]),
    ],
)
def test_frames_of_pandas(edit, ids):
    edit(pd.DataFrame({"vector": list(ROWS), "word": list("abcdefghij")})).to_parquet("rows.parquet")
    assert_same(convert(set="t=rows.parquet")[0], with_rows(ids))


@pytest.mark.parametrize(
    ("column", "words"), [({"sku": [9, 8, 7, 6]}, "ambiguous"), ({"sku_id": list("abcd")}, "ambiguous")]
)
def test_the_row_numbers_of_a_filtered_frame_do_not_win_over_its_columns(column, words):
    pd.DataFrame({**column, "embedding": list(ROWS[:4])}).iloc[[0, 1, 3]].to_parquet("rows.parquet")
    refused(words, set="t=rows.parquet")


@pytest.mark.parametrize("ids", [ORDER, [7, 2]])
def test_an_exported_npy_comes_back_by_its_ids(ids):
    converters.export(write_dcp(Path("new"), one_table(NEW)), "t", "rows.npy", ids=ids)
    assert_same(convert(set="t=rows.npy")[0], with_rows(ids))
    np.save("rows.ids.npy", ids[:1])
    refused("rows.ids.npy does not hold one integer for each", set="t=rows.npy")


def test_folders_of_parts(tmp_path):
    parquet(id=ORDER, day=[number % 3 for number in ORDER], embedding=list(ROWS[ORDER]))
    duckdb.sql("copy (from 'rows.parquet') to 'hive' (format parquet, partition_by (day))")
    for name in ("_SUCCESS", "day=1/.data_0.parquet.crc", "README.md"):
        (tmp_path / "hive" / name).write_text("")
    (tmp_path / "hive/day=2/data_0.parquet").rename(tmp_path / "hive/day=2/000000_0")
    parquet("hive/none.parquet", id=[], embedding=[])
    assert_same(convert(set="t=hive")[0], with_rows(ORDER))
    (tmp_path / "hive/_delta_log").mkdir()
    (tmp_path / "hive/_delta_log/0.json").write_text("{}")
    refused("outdated", set="t=hive")

    (tmp_path / "parts").mkdir()
    parquet("parts/part-2.parquet", embedding=list(ROWS[:4]))
    parquet("parts/part-10.parquet", embedding=list(ROWS[4:]))
    assert_same(convert(set="t=parts")[0], with_rows(ORDER))
    parquet("parts/part-2.parquet", id=[9], embedding=list(ROWS[:1]))
    refused("part-10.parquet lacks the ids", set="t=parts")


def test_many_row_groups_under_a_small_budget():
    old, new = rand(2, 30_000, 24)
    write_dcp("big", one_table(cut(old, 1, [8, 16])))
    ids = np.random.default_rng(0).permutation(30_000)[:25_000]
    parquet(row_group_size=333, id=ids, embedding=pa.FixedSizeListArray.from_arrays(new[ids].numpy().ravel(), 24))
    old[ids] = new[ids]
    assert_same(convert("big", set="t=rows.parquet", memory="2MiB")[0], {WEIGHT: old})


TWO = ROWS[:2].tolist()


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"id": [1, 10], "v": TWO}, "id 10 .* out of range"),
        ({"id": [1, -1], "v": TWO}, "id -1 .* out of range"),
        ({"id": [4, 4], "v": TWO}, "id 4 is repeated"),
        ({"id": [1, None], "v": TWO}, "id of row 1 .* null"),
        ({"id": ["1", "2"], "v": TWO}, "holds string"),
        ({"item_id": [1.0, 2.0], "v": TWO}, "holds double"),
        ({"id": [1, 5], "v": [TWO[0], None]}, "vector of id 5 .* null"),
        ({"id": [1, 5], "v": [TWO[0], [None] * 32]}, "id 5 .* null value"),
        ({"id": [1, 5], "v": [TWO[0][1:], [*TWO[1], 1.0]]}, "id 1 .* width of 31"),
        ({"id": [1], "v": pa.array([[1.0]], pa.list_(pa.float32(), 1))}, "width of 1"),
        ({"id": [1, 2], "v": TWO, "w": TWO}, "ambiguous: the vectors could be in 'v', 'w'"),
        ({"user_id": [1, 2], "item_id": [1, 2], "v": TWO}, "ambiguous: the ids"),
        ({"id": [1, 2], "ID": [2, 1], "v": TWO}, "ambiguous: the ids"),
        ({"clicks": [1, 2], "v": TWO}, "ambiguous: the ids"),
        ({"id": [1], "v": ["[1.0]"]}, "no vectors"),
        ({"v": TWO}, "no id column, has 2 rows"),
        ({"id": [], "v": []}, "no rows"),
    ],
)
def test_bad_parquet_is_named(columns, words):
    refused(words, set={"t": parquet(**columns)})


def test_an_id_is_repeated_across_parts(tmp_path):
    (tmp_path / "parts").mkdir()
    for name in "ab":
        parquet(f"parts/{name}.parquet", id=[3], embedding=TWO[:1])
    refused("id 3 is repeated", set="t=parts", dry_run=True)


def test_pyarrow_is_imported_only_for_parquet():
    np.save("rows.npy", ROWS)
    parquet(id=[1, 2], embedding=TWO)
    code = """import sys, converters
sys.modules["pyarrow"] = None
converters.convert("in", "a", set="t=rows.npy")
converters.convert("in", "b", set="t=rows.parquet")"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=".")
    assert "needs pyarrow" in process.stderr.splitlines()[-1]
    assert torch.equal(read_dcp("a")[WEIGHT], NEW)


def test_another_checkpoint_brings_its_state_from_other_blocks_and_keys():
    moment = rand(10, seed=3)
    owner = "sparse.ebc.embedding_bags.t.weight"
    state = {"net": {owner: cut(NEW, 0, [4, 6])}, "opt": {"state": {owner: {"t.momentum1": cut(moment, 0, [4, 6])}}}}
    write_dcp("other", state)
    state, kinds = convert(set="t=other")
    assert_same(state, {WEIGHT: NEW, MOMENTUM: moment.repeat(2)})
    assert kinds == {"replaced", "split"}


def test_state_of_another_optimizer_is_not_taken():
    write_dcp("adagrad", one_table(TABLE, TABLE))
    adam = one_table(NEW, NEW)
    adam["optim"]["state"]["ebc.embedding_bags.t.weight"]["t.exp_avg_sq"] = NEW
    write_dcp("adam", adam)
    write_dcp("bare", one_table(NEW))
    for src, other in (("adagrad", "adam"), ("in", "adam"), ("in", "bare")):
        state, kinds = convert(src, set={"t": other})
        assert torch.equal(state[WEIGHT], NEW)
        assert not state[MOMENTUM].any()
        assert "invented" in kinds


def test_a_dense_optimizers_state_becomes_the_fused_ones():
    write_dcp("adagrad", one_table(TABLE, TABLE))
    dense = {"state": {"ebc.embedding_bags.t.weight": {"sum": NEW * 2, "step": torch.tensor(3.0)}}}
    write_dcp("dense", one_table(NEW, optim=dense))
    assert_same(convert("adagrad", set="t=dense")[0], {WEIGHT: NEW, MOMENTUM: NEW * 2})
    assert torch.equal(convert("dense", set="t=adagrad")[0]["optim.state.ebc.embedding_bags.t.weight.sum"], TABLE)


def test_unknown_blocks_go_only_to_as_many():
    save_file({WEIGHT: NEW, MOMENTUM: STATE * 2}, "two.safetensors")
    save_file({WEIGHT: NEW, MOMENTUM: rand(40)}, "four.safetensors")
    state, kinds = convert(set="t=two.safetensors")
    assert_same(state, {WEIGHT: NEW, MOMENTUM: STATE * 2})
    assert "unchecked" in kinds
    refused("four.safetensors has .* unknown widths", set="t=four.safetensors")
    refused("--source-blocks", "two.safetensors", set="t=in")


@pytest.mark.parametrize("parent", [None, "big"])
def test_crcs_are_checked_where_no_unit_reads_a_chunk_whole(tmp_path, parent):
    old, new = rand(2, 9000, 1024)
    write_dcp("big", one_table(old))
    write_dcp("other", one_table(new))
    converters.convert("big", "out", set="t=other", parent=parent)
    assert ckpt.diff("out", "other").equal
    stock.flip(tmp_path / "other/__0_0.distcp", stock.bits(new[-1])[2])
    refused("corrupt", "big", set="t=other", parent=parent)


def test_remap_checks_the_rows_that_it_skips(source):
    np.save("map.npy", [0])
    stock.flip(source / "__0_0.distcp", stock.bits(TABLE[9, :8])[2])
    refused("corrupt", remap="t=map.npy")


@pytest.mark.parametrize("path", ["rows.npy", "rows.parquet", "other/.metadata"])
def test_a_source_that_changes_is_noticed(tmp_path, path):
    np.save("rows.npy", ROWS)
    parquet(id=[1, 2], embedding=TWO)
    write_dcp("other", one_table(NEW))

    def rewrite(done, total):
        if not done:
            (tmp_path / "copy").write_bytes((tmp_path / path).read_bytes())
            (tmp_path / "copy").replace(tmp_path / path)

    refused("changed while it was read", set={"t": path.split("/")[0]}, progress=rewrite)


def test_resume_knows_its_source_and_the_destination_lies_apart():
    np.save("a.npy", ROWS)
    np.save("b.npy", ROWS * 2)
    converters.convert("in", "out", set="t=a.npy")
    converters.convert("in", "out", set="t=a.npy", resume=True)
    with pytest.raises(ckpt.CheckpointError, match="already exists"):
        converters.convert("in", "out", set="t=b.npy", resume=True)
    np.save("out/rows.npy", ROWS)
    for path in ("out", "out/rows.npy"):
        with pytest.raises(ckpt.CheckpointError, match="never changed"):
            converters.convert("in", "out", set={"t": path}, overwrite=True)


def test_edits_apply_in_their_order():
    np.save("map.npy", [5, -1, 2])
    parquet(id=[3, 1], embedding=TWO)
    edits = {"set": "t=rows.parquet", "resize": "t=4", "remap": "t=map.npy", "rename": "t=u", "include": "model"}
    want = torch.stack([TABLE[5], NEW[1], TABLE[2], NEW[0]])
    converters.convert("in", "half.safetensors", dtype="float16", **edits)
    assert_same(load_file("half.safetensors"), {WEIGHT.replace(".t.", ".u."): want.half()})
    write_dcp("want", one_table(want))
    assert_same(convert(quantize="int8", **edits)[0], convert("want", quantize="int8", rename="t=u")[0])


def test_urls_and_deltas(root):
    for name, array in (("map.npy", np.array(ORDER)), ("rows.npy", ROWS)):
        data = io.BytesIO()
        np.save(data, array)
        locate(f"{root}/{name}").write_bytes(data.getvalue())
    locate(f"{root}/parts/0.parquet").write_bytes(locate(parquet(id=[7], embedding=list(ROWS[7:8]))).read_bytes(9999))
    converters.convert("in", f"{root}/full")
    converters.convert("in", f"{root}/delta", set={"t": f"{root}/parts"}, parent=f"{root}/full")
    want = with_rows([7])
    assert_same(convert(set={"t": f"{root}/delta"})[0], want)
    assert torch.equal(convert(f"{root}/delta", remap={"t": f"{root}/map.npy"})[0][WEIGHT], want[WEIGHT][ORDER])
    assert torch.equal(convert(f"{root}/delta", set={"t": f"{root}/rows.npy"})[0][WEIGHT], NEW)


def test_a_managed_collision_table_is_set_by_raw_id():
    collisions.write(locate("zch").path, [3, 70, 2**40, -5])
    before = collisions.looked_up(Path("zch"), 2)
    convert("zch", set={"*": parquet(id=[2**40, 3], embedding=[[1.0] * 4, [2.0] * 4])})
    after = collisions.looked_up(Path("out"), 2)
    assert {raw for raw in before if before[raw] != after[raw]} == {2**40, 3}
    assert after[3][0] == [2.0] * 4
    refused("id 4 .* no slot", "zch", set={"*": parquet(id=[4], embedding=[[1.0] * 4])})
    np.save("rows.npy", np.zeros((40, 4)))
    np.save("map.npy", [0])
    refused("raw ids", "zch", set="*=rows.npy")
    refused("ckpt export", "zch", set="*=zch")
    refused("cannot be remapped", "zch", remap="*=map.npy")


def test_quantized_tables_are_refused():
    converters.convert("in", "small", quantize="int8")
    np.save("map.npy", [0])
    refused("quantized", "small", remap="t=map.npy")
    refused("quantized", "small", set="t=in")
    refused("quantized", set="t=small")


@pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")
def test_the_mark_of_nan_goes_with_the_rows():
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

    model = torch.nn.ModuleDict({"ebc": EmbeddingBagCollection([EmbeddingBagConfig(10, 32, "t", feature_names=["f"])])})
    model.state_dict()["ebc.embedding_bags.t.weight"][4] = torch.nan
    ckpt.save("nan", {"model": model})

    def is_marked(src, source):
        convert(src, set={"t": source})
        return any("NaN" in note.message for note in ckpt.inspect("out").notes)

    assert is_marked("nan", parquet(id=[1, 2], embedding=TWO))
    refused("holds NaN", set="t=nan", dry_run=True)
    assert not is_marked("nan", parquet(id=ORDER, embedding=list(ROWS)))
    assert not is_marked("nan", "in")
