"""`export`, judged by numpy, pandas and DuckDB as readers, and by TorchRec's own lookups."""

import io
import json
import subprocess
import sys
import tracemalloc

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules import mc_modules as mc
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.quant import EmbeddingBagCollection as QuantizedBags
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias

import ckpt
import converters
from ckpt.core.errors import SourceChangedError, StorageError
from ckpt.core.text import MiB
from ckpt.storage.location import Location, locate
from tests import stock
from tests.dynamic import dumps
from tests.stock import cut, one_table, rand, write_dcp
from tests.transforms import test_collisions as collisions

both_formats = pytest.mark.parametrize("name", ["t.npy", "t.parquet"])
TABLE = rand(50, 6)
RAW_IDS = [-7, 3, 42, 57, 99, 2**62, *range(60, 70)]


def opened(path):
    return io.BytesIO(locate(path).read_bytes(64 * MiB))


def read(path):
    """The ids and the vectors, as numpy or pandas reads them."""
    path = str(path)
    if path.endswith(".parquet"):
        frame = pd.read_parquet(opened(path))
        assert list(frame) == ["id", "embedding"] and frame["id"].dtype == np.int64
        return frame["id"].tolist(), np.array(frame["embedding"].tolist())
    vectors = np.load(opened(path))
    ids_file = path.removesuffix(".npy") + ".ids.npy"
    return np.load(opened(ids_file)).tolist() if locate(ids_file).info() else list(range(len(vectors))), vectors


def assert_holds(path, want):
    """`want` has the vector of each id."""
    ids, vectors = read(path)
    assert sorted(ids) == sorted(want)
    assert stock.bits(vectors) == stock.bits(np.stack([np.asarray(want[i]) for i in ids]))


def looked_up(module, ids):
    ids = torch.tensor(ids)
    with torch.no_grad():
        pooled = module(KeyedJaggedTensor(["t"], ids, lengths=torch.ones_like(ids)))
    return dict(zip(ids.tolist(), (pooled[0] if isinstance(pooled, tuple) else pooled).values()))


@pytest.fixture
def plain(tmp_path):
    return write_dcp(tmp_path / "plain", one_table(cut(TABLE, 0, [20, 0, 30]), rand(50)))


@pytest.fixture
def mapped(tmp_path):
    """A managed-collision table on two shards, and the vector of each id."""
    source = collisions.write(tmp_path / "mapped", RAW_IDS)
    state = stock.read_dcp(source)
    rows = dict(zip(state[collisions.IDS].tolist(), state[collisions.MAPPING].tolist()))
    return source, {raw: state[f"model.{collisions.WEIGHT}"][rows[raw]] for raw in RAW_IDS}


@both_formats
def test_any_sharding_format_or_delta_gives_the_same_file(plain, tmp_path, name):
    columns = write_dcp(tmp_path / "columns", one_table(cut(TABLE, 1, [2, 4])))
    torch.save(one_table(TABLE.T.contiguous().T), tmp_path / "transposed.pt")
    older = write_dcp(tmp_path / "older", one_table(TABLE.index_fill(0, torch.tensor([3, 40]), 0)))
    converters.convert(plain, tmp_path / "delta", parent=older)
    for source in (plain, columns, tmp_path / "transposed.pt", tmp_path / "delta"):
        out = tmp_path / f"of-{source.name}" / name
        assert converters.export(source, "t", out).ids_file is None
        assert_holds(out, dict(enumerate(TABLE)))
        assert [file.name for file in out.parent.iterdir()] == [name]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_dtype_reaches_every_reader_exactly(tmp_path, dtype):
    table = TABLE.to(getattr(torch, dtype))
    source = write_dcp(tmp_path / "a", one_table(table))
    want = table.double().tolist()
    converters.export(source, "t", tmp_path / "t.npy")
    vectors = np.load(tmp_path / "t.npy")
    assert vectors.tolist() == want
    assert vectors.dtype.name == (dtype if dtype in ("float16", "float64") else "float32")
    result = converters.export(source, "t", tmp_path / "t.parquet")
    assert bool(result.notes) == (dtype not in ("float32", "float64"))
    assert pq.read_schema(tmp_path / "t.parquet").types == [pa.int64(), pa.list_(pa.type_for_alias(result.dtype), 6)]
    assert read(tmp_path / "t.parquet")[1].tolist() == want
    rows = duckdb.execute("select id, embedding from read_parquet(?)", [str(tmp_path / "t.parquet")]).fetchall()
    assert [(i, list(vector)) for i, vector in rows] == list(enumerate(want))


@both_formats
def test_a_trained_collision_module_is_exported_as_it_looks_ids_up(tmp_path, name):
    configs = [EmbeddingBagConfig(40, 4, "t", feature_names=["t"])]
    id_map = mc.MCHManagedCollisionModule(40, torch.device("cpu"), mc.LFU_EvictionPolicy(), eviction_interval=1)
    module = ManagedCollisionEmbeddingBagCollection(
        EmbeddingBagCollection(configs), mc.ManagedCollisionCollection({"t": id_map}, configs)
    )
    for ids in (RAW_IDS[8:], RAW_IDS[:8], RAW_IDS):
        looked_up(module, ids)
    torch.save(module.state_dict(), tmp_path / "a.pt")
    converters.export(tmp_path / "a.pt", "t", tmp_path / name)
    assert_holds(tmp_path / name, looked_up(module.eval(), RAW_IDS))


@both_formats
def test_raw_ids_of_several_shards_between_any_two_stores(mapped, root, name):
    source, want = mapped
    ckpt.sync(source, f"{root}/a")
    converters.export(f"{root}/a", "t", f"{root}/out/{name}")
    assert_holds(f"{root}/out/{name}", want)
    with pytest.raises(ckpt.CheckpointError, match="already exists"):
        converters.export(f"{root}/a", "t", f"{root}/out/{name}")
    converters.export(f"{root}/a", "t", f"{root}/out/{name}", ids=[42], overwrite=True)
    assert_holds(f"{root}/out/{name}", {42: want[42]})
    assert set(locate(f"{root}/out").children()) == ({name, "t.ids.npy"} if name == "t.npy" else {name})


def hashed(folder, identities):
    key = f"{collisions.MAP}_hash_zch_identities"
    state = {key: cut(torch.tensor(identities)[:, None], 0, [3, 3]), collisions.WEIGHT: cut(TABLE[:6], 0, [3, 3])}
    return write_dcp(folder, state)


@both_formats
def test_hash_zch_without_its_empty_slots(tmp_path, name):
    converters.export(hashed(tmp_path / "a", [-1, 8, 0, -1, -5, -1]), "t", tmp_path / name)
    assert_holds(tmp_path / name, {8: TABLE[1], 0: TABLE[2], -5: TABLE[4]})


def test_tables_without_any_id(tmp_path):
    dump = dumps.write_dump(tmp_path / "dump", dumps.arrays(0, counters=None), 2)
    for source, dim in ((hashed(tmp_path / "a", [-1] * 6), 6), (dump, 0)):
        for name in ("t.npy", "t.parquet"):
            converters.export(source, "t", tmp_path / name, overwrite=True)
            assert read(tmp_path / name)[0] == []
        assert np.load(tmp_path / "t.npy").shape == (0, dim)


def test_an_id_map_that_cannot_be_right_is_refused(tmp_path):
    with pytest.raises(ckpt.CheckpointError, match="several rows for the id 8"):
        converters.export(hashed(tmp_path / "a", [8, -1, -1, 8, -1, -1]), "t", tmp_path / "t.npy")
    broken = collisions.write(tmp_path / "b", RAW_IDS, edit=lambda buffers: buffers["remapped_ids_mapping"].reverse())
    with pytest.raises(ckpt.CheckpointError, match="rows outside its own"):
        converters.export(broken, "t", tmp_path / "t.npy")


@both_formats
@pytest.mark.parametrize("folder", ["", "model", "dynamicemb/model.ebc"])
def test_a_dynamic_table_by_key(tmp_path, name, folder):
    arrays = dumps.arrays(low=-(2**63))
    write_dcp(tmp_path / "step/model", {stock.WEIGHT: torch.zeros(3, 1)})
    dumps.write_dump(tmp_path / "step/dynamicemb/model.ebc", arrays, 3, dumps.HASHED)
    want = dict(zip(arrays["emb_keys"].tolist(), arrays["emb_values"]))
    converters.export(tmp_path / "step" / folder, "t", tmp_path / name)
    assert_holds(tmp_path / name, want)
    some = list(want)[::-40]
    assert converters.export(tmp_path / "step" / folder, "t", ids=some).embeddings == [want[i].tolist() for i in some]


def test_a_dump_that_is_written_meanwhile_is_not_exported(tmp_path):
    dump = dumps.write_dump(tmp_path / "dump", dumps.arrays(), 2)

    def dump_again(done, total):
        (dump / "t_opt_args.json").write_text(json.dumps({**dumps.ADAM, "iters": 1000}))

    with pytest.raises(SourceChangedError, match="changed while it was read"):
        converters.export(dump, "t", tmp_path / "out/t.npy", progress=dump_again)
    assert not stock.snapshot(tmp_path / "out")


def test_tables_whose_ids_are_unknown_are_refused_with_the_reason(tmp_path):
    bag = "ebc._embedding_bag_collection.embedding_bags.t.weight"
    sources = {
        "local to its rank": dumps.write_dump(tmp_path / "a", dumps.arrays(), 2, {"dist_type": "continuous"}),
        "pruned": write_dcp(tmp_path / "b", {bag: TABLE, "ebc._itep_module.t_itp_address_lookup": torch.arange(99)}),
        "virtual": write_dcp(tmp_path / "c", {stock.WEIGHT: TABLE, f"{stock.WEIGHT}_id": torch.arange(50)[:, None]}),
        "placeholder": write_dcp(tmp_path / "d", one_table(cut(torch.zeros(2, 1), 0, [1, 1]))),
    }
    for reason, source in sources.items():
        with pytest.raises(ckpt.CheckpointError, match=f"cannot be exported by id: .*{reason}"):
            converters.export(source, "t", tmp_path / "t.npy")


def quantized_by_torchrec(bits, split=True):
    model = nn.ModuleDict({"ebc": EmbeddingBagCollection([EmbeddingBagConfig(50, 8, "t", feature_names=["t"])])})
    model["ebc"].embedding_bags["t"].weight.data = rand(50, 8) * 7 - 3
    if split:
        quant_prep_enable_quant_state_dict_split_scale_bias(model["ebc"])
    model = quantize_embeddings(model, torch.qint8 if bits == 8 else torch.quint4x2, inplace=True)
    assert isinstance(model["ebc"], QuantizedBags)
    return model


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_tables_give_what_torchrec_looks_up(tmp_path, bits):
    model = quantized_by_torchrec(bits)
    want = looked_up(model["ebc"], list(range(50)))
    converters.convert(write_dcp(tmp_path / "a", one_table(rand(50, 8) * 7 - 3)), tmp_path / "ours", quantize=bits)
    converters.export(tmp_path / "ours", "t", tmp_path / "ours.parquet")
    assert_holds(tmp_path / "ours.parquet", want)
    with pytest.raises(ckpt.CheckpointError, match=f"was quantized to int{bits}"):
        converters.export(tmp_path / "ours", "t", bits=12 - bits)

    torch.save({key: value.view(torch.uint8) for key, value in model.state_dict().items()}, tmp_path / "theirs.pt")
    with pytest.raises(ckpt.CheckpointError, match="--bits 8 or --bits 4"):
        converters.export(tmp_path / "theirs.pt", "t", tmp_path / "theirs.npy")
    converters.export(tmp_path / "theirs.pt", "t", tmp_path / "theirs.npy", bits=bits)
    assert_holds(tmp_path / "theirs.npy", want)


def test_bytes_without_scales_are_not_taken_for_vectors(tmp_path):
    torch.save(quantized_by_torchrec(8, split=False).state_dict(), tmp_path / "a.pt")
    with pytest.raises(ckpt.CheckpointError, match="split_scale_bias"):
        converters.export(tmp_path / "a.pt", "t", bits=8)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_collision_table(mapped, tmp_path, bits):
    source, floats = mapped
    converters.convert(source, tmp_path / "q.safetensors", quantize=bits)
    converters.export(tmp_path / "q.safetensors", "t", tmp_path / "t.npy")
    fused = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(torch.stack(list(floats.values())), bits)
    want = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(fused, bits)
    assert_holds(tmp_path / "t.npy", dict(zip(floats, want)))


@both_formats
def test_ids_keep_their_order_and_repeats(plain, tmp_path, run, name):
    result = run("export", plain, "t", tmp_path / name, "--ids", " 49, 5 5,", "--ids", "0")
    ids, vectors = read(tmp_path / name)
    assert ids == [49, 5, 5, 0]
    assert stock.bits(vectors) == stock.bits(TABLE[ids])
    assert ("t.ids.npy" in result.stdout) == (name == "t.npy")


def test_rows_are_printed_so_that_they_read_back(mapped, tmp_path, run):
    source, want = mapped
    lines = run("export", source, "t", "--ids", "-7,99,-7").stdout.splitlines()
    assert [line.partition(":")[0] for line in lines] == ["-7", "99", "-7"]
    assert np.array(lines[1].split()[1:], np.float32).tolist() == want[99].tolist()
    printed = run("export", source, "t", "--json")
    assert dict(zip(printed["ids"], printed["embeddings"])) == {raw: vector.tolist() for raw, vector in want.items()}
    odd = write_dcp(tmp_path / "odd", one_table(torch.tensor([[torch.nan, -torch.inf, 1]])))
    assert run("export", odd, "t", "--json")["embeddings"] == [["nan", "-inf", 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["t", "--ids", "3,50,-1,50"], "has no id 50, -1. Its ids are 0 to 49"),
        (["t", "--ids", "3,x"], "'x' is not an id"),
        (["t", "--ids", "1.5"], "'1.5' is not an id"),
        (["t", "--ids", ""], "names no id"),
        (["t", "--ids", 2**63], "does not fit an int64"),
        (["t", "--bits", 3], "8 or 4 bits"),
        (["t", "t.csv"], "ends in .parquet or .npy"),
        (["tt", "t.npy"], "Did you mean 't'"),
        (["t", "plain/t.npy"], "one lies inside the other"),
    ],
)
def test_wrong_usage_names_the_cause(plain, run, monkeypatch, arguments, message):
    monkeypatch.chdir(plain.parent)
    assert message in run("export", plain, *arguments, code=2).stderr


def test_an_empty_slot_is_no_id(mapped, run):
    message = run("export", mapped[0], "t", "--ids", f"3,4,{collisions.EMPTY}", code=2).stderr
    assert f"has no id 4, {collisions.EMPTY}." in message


def test_a_name_that_two_tables_have(tmp_path):
    source = write_dcp(tmp_path / "a", {"a.embedding_bags.t.weight": TABLE, "b.embedding_bags.t.weight": TABLE + 1})
    with pytest.raises(ckpt.CheckpointError, match=r"several tables.*a\.embedding_bags\.t\.weight, b\."):
        converters.export(source, "t", tmp_path / "t.npy")
    for name in ("b.t", "b.embedding_bags.t.weight"):
        assert converters.export(source, name).embeddings == (TABLE + 1).tolist()


@pytest.mark.parametrize("name", ["t.npy", "t.parquet", None])
@pytest.mark.parametrize("ids", [None, [21]])
def test_a_flipped_bit_in_the_source_is_found(plain, root, name, ids):
    stock.flip(plain / "__2_0.distcp", TABLE[45].numpy().tobytes())
    with pytest.raises(ckpt.CheckpointError, match="do not match their CRC"):
        converters.export(plain, "t", name and f"{root}/{name}", ids=ids)
    assert not locate(root).walk()


def test_ids_never_stay_beside_other_vectors(plain, mapped, tmp_path, run):
    out = tmp_path / "out/t.npy"
    assert run("export", mapped[0], "t", out, "--dry-run", "--json")["ids_file"] == str(tmp_path / "out/t.ids.npy")
    assert not out.parent.exists()
    run("export", mapped[0], "t", out)
    out.unlink()
    assert "t.ids.npy already exists" in run("export", plain, "t", out, code=1).stderr
    run("export", plain, "t", out, "--overwrite")
    assert list(stock.snapshot(out.parent)) == ["t.npy"]


@pytest.mark.parametrize("failing", ["t.npy", "t.ids.npy"])
def test_a_commit_that_stops_leaves_no_wrong_pair(mapped, tmp_path, monkeypatch, failing):
    source, want = mapped
    out = tmp_path / "out/t.npy"
    converters.export(source, "t", out, ids=[3])
    move_to = Location.move_to

    def move_or_fail(self, target, **options):
        if target.name == failing:
            raise StorageError("injected")
        move_to(self, target, **options)

    with monkeypatch.context() as patched, pytest.raises(StorageError, match="injected"):
        patched.setattr(Location, "move_to", move_or_fail)
        converters.export(source, "t", out, overwrite=True)
    assert not out.exists()
    converters.export(source, "t", out, overwrite=True, resume=True)
    assert_holds(out, want)
    assert sorted(stock.snapshot(out.parent)) == ["t.ids.npy", "t.npy"]


@both_formats
def test_a_table_streams_through_a_small_budget(tmp_path, name):
    table = rand(20_000, 256)
    identities = torch.arange(20_000) * 3
    identities[::7] = identities[5000:9000] = -1
    state = {f"{collisions.MAP}_hash_zch_identities": identities[:, None], collisions.WEIGHT: table}
    source = write_dcp(tmp_path / "a", state)
    tracemalloc.start()
    converters.export(source, "t", tmp_path / name, memory="2MiB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * MiB
    ids, vectors = read(tmp_path / name)
    assert ids == identities[identities != -1].tolist()
    assert np.array_equal(vectors, table[identities != -1])
    with pytest.raises(ckpt.CheckpointError, match="choose rows with --ids"):
        converters.export(source, "t")


def test_parquet_of_many_row_groups_and_parts_reaches_any_store(tmp_path, root):
    table = rand(40_000, 64)
    converters.export(write_dcp(tmp_path / "a", one_table(table)), "t", f"{root}/t.parquet", memory="32MiB")
    assert pq.read_metadata(opened(f"{root}/t.parquet")).num_row_groups == 3
    assert np.array_equal(read(f"{root}/t.parquet")[1], table)


def test_convert_points_to_export(plain, tmp_path, run):
    assert "`ckpt export SRC TABLE t.parquet`" in run("convert", plain, tmp_path / "t.parquet", code=2).stderr


def test_only_parquet_needs_pyarrow(plain, tmp_path):
    script = (
        "import sys, cli; assert 'pyarrow' not in sys.modules; sys.modules['pyarrow'] = None; cli.main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", script, "export", plain, "t"]
    subprocess.run([*command, tmp_path / "t.npy"], check=True)
    done = subprocess.run([*command, tmp_path / "t.parquet"], capture_output=True, text=True)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "pip install 'torchrec-ckpt[parquet]'" in line
