"""`export --since` and `--trained-only`, judged by replaying their files, and by real optimizers."""

import itertools
import tracemalloc

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.modules import mc_modules as mc
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import ckpt
import converters
from ckpt.core.errors import SourceChangedError
from ckpt.core.reading.reader import Reader
from ckpt.core.text import MiB
from tests import stock
from tests.dynamic import dumps
from tests.stock import cut, one_table, rand, write_dcp
from tests.table_files.test_export import TABLE, both_formats, looked_up, opened, read
from tests.transforms import test_collisions as collisions

IDENTITIES = f"{collisions.MAP}_hash_zch_identities"


def fresh(source, **options):
    """The bytes of each id's vector in a whole export."""
    result = converters.export(source, "t", memory="4GiB", **options)
    return {i: np.float32(vector).tobytes() for i, vector in zip(result.ids, result.embeddings)}


def changes(path):
    """The bytes of each listed id's vector, and the removed ids."""
    path = str(path)
    if path.endswith(".npy"):
        ids, vectors = read(path)
        removed = np.load(opened(path.replace(".npy", ".removed.npy"))).tolist()
    else:
        frame = pd.read_parquet(opened(path))
        assert list(frame) == ["id", "embedding", "removed"] and frame["removed"].dtype == bool
        kept = frame[~frame["removed"]]
        ids, vectors, removed = kept["id"].tolist(), kept["embedding"], frame["id"][frame["removed"]].tolist()
    assert len({*ids, *removed}) == len(ids) + len(removed)
    return {i: np.float32(vector).tobytes() for i, vector in zip(ids, vectors)}, set(removed)


def replay(steps, out, **options):
    """Applies the changes from step to step. Returns how many ids were listed, and how many removed."""
    held = fresh(steps[0], **options)
    counts = np.zeros(2, int)
    for earlier, later in itertools.pairwise(steps):
        result = converters.export(later, "t", out, since=earlier, overwrite=True, **options)
        listed, removed = changes(out)
        assert (result.rows, result.removed) == (len(listed), len(removed))
        assert all(held.get(i) != vector for i, vector in listed.items())
        for i in removed:
            del held[i]
        held.update(listed)
        assert held == fresh(later, **options)
        counts += (len(listed), len(removed))
    return tuple(counts)


def as_chain(steps, **options):
    """The same steps, each but the first as a delta of the one before."""
    chain = []
    for step in steps:
        delta = step.with_name(f"{step.stem}-chained")
        converters.convert(step, delta, parent=chain[-1] if chain else None, **options)
        chain.append(delta)
    return chain


def training(count=4, rows=400, dim=8, blocks=1):
    """Yields a weight and its row-wise state. Some rows change only their state, one value, or back again."""
    rng = np.random.default_rng(0)
    weight = rand(rows, dim)
    state = torch.zeros(blocks, rows)
    for step in range(count):
        yield weight.clone(), state.flatten().clone()
        trained = rng.choice(np.arange(10, rows), rows // 20, replace=False)
        weight[trained] += 1
        state[:, trained] += 1
        state[-1, step] += 1
        weight[8, step] += 1
        weight[9] *= -1


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each read of a data file."""
    sizes = []
    read_into = Reader.read_into

    def counting(self, blob, start, out):
        if not self._from_held(blob, start, len(out)) and blob.name != ".metadata":
            sizes.append(len(out))
        read_into(self, blob, start, out)

    monkeypatch.setattr(Reader, "read_into", counting)
    return sizes


@both_formats
def test_plain_tables_of_any_format_and_sharding(tmp_path, name):
    (a, state), (b, _), (c, _), (d, _) = training()
    steps = [write_dcp(tmp_path / "a", one_table(cut(a, 0, [150, 0, 250]), state)), tmp_path / "b.pt"]
    torch.save(one_table(b.T.contiguous().T), steps[1])
    steps.append(write_dcp(tmp_path / "c", one_table(cut(c, 1, [4, 4]))))
    steps.append(tmp_path / "d.safetensors")
    converters.convert(write_dcp(tmp_path / "d", one_table(d)), steps[-1])
    assert replay(steps, tmp_path / name) == (3 * 22, 0)


def test_another_height_or_dtype_and_odd_values(tmp_path):
    half = TABLE.half()
    half[0, 0] = torch.nan
    half[1, 0] = 0
    signed = half.clone()
    signed[1, 0] = -0.0
    tables = [half, signed, signed[:40].float(), signed, signed.bfloat16()]
    steps = [write_dcp(tmp_path / str(number), one_table(table)) for number, table in enumerate(tables)]
    assert replay(steps[:4], tmp_path / "t.parquet") == (1 + 10, 10)
    replay(steps[3:], tmp_path / "t.parquet")


@pytest.mark.parametrize("trained_only", [False, True])
@pytest.mark.parametrize("widths", [[16], [8, 8]])
def test_a_chain_of_deltas_in_any_strides_and_backwards(tmp_path, widths, trained_only):
    steps = []
    for number, (weight, state) in enumerate(training(5, dim=16, blocks=len(widths))):
        sharded = one_table(cut(weight, 1, widths), cut(state, 0, [400] * len(widths)))
        steps.append(write_dcp(tmp_path / str(number), sharded))
    chain = as_chain(steps)
    out = tmp_path / "t.parquet"
    assert replay(chain, out, trained_only=trained_only) == (4 * (21 if trained_only else 22), 0)
    replay([*chain[::2], chain[1], chain[4], chain[4], chain[0]], out, trained_only=trained_only)


def test_a_chain_on_a_transposed_file(tmp_path):
    (a, _), (b, _) = training(2)
    torch.save(one_table(a.T.contiguous().T), tmp_path / "a.pt")
    converters.convert(write_dcp(tmp_path / "b", one_table(b)), tmp_path / "delta", parent=tmp_path / "a.pt")
    assert replay([tmp_path / "a.pt", tmp_path / "delta"], tmp_path / "t.parquet") == (22, 0)


@pytest.mark.parametrize("is_chain", [False, True])
def test_a_collision_module_that_evicts(tmp_path, is_chain):
    configs = [EmbeddingBagConfig(200, 8, "t", feature_names=["t"])]
    id_map = mc.MCHManagedCollisionModule(200, torch.device("cpu"), mc.LRU_EvictionPolicy(), eviction_interval=1)
    module = ManagedCollisionEmbeddingBagCollection(
        EmbeddingBagCollection(configs), mc.ManagedCollisionCollection({"t": id_map}, configs)
    )
    steps = []
    for number, ids in enumerate([range(190), range(180, 220), range(-30, 0), range(210, 250)]):
        looked_up(module, list(ids))
        module._embedding_module.embedding_bags["t"].weight.data[number::9] += 1
        steps.append(tmp_path / f"{number}.pt")
        torch.save(module.state_dict(), steps[-1])
    listed, removed = replay(as_chain(steps) if is_chain else steps, tmp_path / "t.parquet")
    assert 0 < removed < listed < 200


def test_an_id_that_has_only_moved_is_not_listed(tmp_path):
    source = collisions.write(tmp_path / "a", range(0, 100, 7), slots=60)
    converters.reshard(source, tmp_path / "b", ckpt.Topology(3), input_hash_size=100)
    assert replay([source, tmp_path / "b"], tmp_path / "t.parquet") == (0, 0)
    order = torch.arange(400)
    order[[3, 390]] = order[[390, 3]]
    steps = [
        write_dcp(tmp_path / name, {IDENTITIES: rows[:, None] * 5, collisions.WEIGHT: rand(400, 8)[rows]})
        for name, rows in (("c", torch.arange(400)), ("d", order))
    ]
    assert replay(as_chain(steps), tmp_path / "t.parquet") == (0, 0)


@pytest.mark.parametrize("trained_only", [False, True])
def test_dynamic_tables_on_any_ranks(tmp_path, trained_only):
    arrays = dumps.arrays(low=-(2**63), counters=None)
    arrays["emb_opt_values"][::2] = 0
    steps = []
    for number, keys in enumerate([slice(0), slice(150), slice(20, 180), slice(200), slice(0)]):
        held = {name: array[keys] for name, array in arrays.items()}
        steps.append(dumps.write_dump(tmp_path / str(number), held, number + 1, dumps.HASHED, seed=number))
        arrays["emb_values"][50:60] += 1
        arrays["emb_opt_values"][1::2] += 1
    share = 2 if trained_only else 1
    assert replay(steps, tmp_path / "t.parquet", trained_only=trained_only) == (240 // share, 220 // share)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_tables(tmp_path, bits):
    weights = [weight for weight, _ in training(dim=32)]
    steps = [write_dcp(tmp_path / str(number), one_table(weight)) for number, weight in enumerate(weights)]
    chain = as_chain(steps, quantize=bits)
    assert replay(chain, tmp_path / "t.parquet") == (3 * 22, 0)
    replay([chain[3], chain[0], steps[1], chain[1], chain[3]], tmp_path / "t.npy")


@pytest.mark.parametrize("kind", ["plain", "trained", "mapped", "quantized"])
def test_a_chain_reads_at_most_twice_the_changed_bytes(tmp_path, bytes_read, kind):
    steps = []
    for number, (weight, state) in enumerate(training(rows=16_000, dim=128)):
        saved = one_table(cut(weight, 0, [3000, 13_000]), cut(state, 0, [3000, 13_000]))
        if kind == "mapped":
            saved = {IDENTITIES: torch.arange(16_000)[:, None] * 3, collisions.WEIGHT: weight}
        steps.append(write_dcp(tmp_path / str(number), saved))
    chain = as_chain(steps, quantize=8 if kind == "quantized" else None)
    id_maps = 2 * 16_000 * 8 if kind == "mapped" else 0
    headers = 40_000  # of about a dozen chunks
    for first, last in ((0, 1), (2, 3), (1, 3)):
        changed = sum(file.stat().st_size for step in chain[first + 1 : last + 1] for file in step.iterdir())
        bytes_read.clear()
        out = tmp_path / f"{first}.parquet"
        result = converters.export(chain[last], "t", out, since=chain[first], trained_only=kind == "trained")
        assert result.rows >= 800
        assert sum(bytes_read) <= 2 * changed + id_maps + headers


@pytest.mark.parametrize("kind", ["plain", "chain", "dynamic"])
def test_a_table_that_changes_much_goes_through_a_small_budget(tmp_path, kind):
    old = rand(70_000, 32)
    new = old.clone()
    new[40_000:] += 1
    if kind == "dynamic":
        keys = np.arange(70_000)
        steps = [
            dumps.write_dump(tmp_path / name, {"emb_keys": keys, "emb_values": table.numpy()}, 2, seed=seed)
            for seed, (name, table) in enumerate({"a": old, "b": new}.items())
        ]
    else:
        steps = [write_dcp(tmp_path / name, one_table(table)) for name, table in {"a": old, "b": new}.items()]
    earlier, later = as_chain(steps) if kind == "chain" else steps
    tracemalloc.start()
    converters.export(later, "t", tmp_path / "t.npy", since=earlier, memory="2MiB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * MiB
    ids, vectors = read(tmp_path / "t.npy")
    assert sorted(ids) == list(range(40_000, 70_000))
    assert np.array_equal(vectors, new[ids])


def test_a_chain_in_any_store(tmp_path, root):
    steps = [write_dcp(tmp_path / str(number), one_table(*saved)) for number, saved in enumerate(training(3))]
    chain = [f"{root}/run/{number}" for number in range(3)]
    for step, path, parent in zip(steps, chain, [None, *chain]):
        converters.convert(step, path, parent=parent)
    assert replay(chain, f"{root}/t.parquet") == (2 * 22, 0)


@pytest.fixture
def shrunk(tmp_path):
    """Two checkpoints, of which the later has changed row 3 and lost the rows 48 and 49."""
    later = TABLE[:48].index_fill(0, torch.tensor([3]), 1)
    return write_dcp(tmp_path / "a", one_table(TABLE)), write_dcp(tmp_path / "b", one_table(later))


@both_formats
def test_set_leaves_the_rows_of_removed_ids(shrunk, tmp_path, run, name):
    earlier, later = shrunk
    assert "and 2 removed ids" in run("export", later, "t", tmp_path / name, "--since", earlier).stdout
    run("convert", earlier, tmp_path / "set", "--set", f"t={tmp_path / name}")
    assert fresh(tmp_path / "set") == {**fresh(earlier), **fresh(later)}


@both_formats
def test_set_takes_the_file_of_no_changes(shrunk, tmp_path, run, name):
    earlier, _ = shrunk
    assert converters.export(earlier, "t", tmp_path / name, since=earlier).rows == 0
    run("convert", earlier, tmp_path / "set", "--set", f"t={tmp_path / name}")
    assert fresh(tmp_path / "set") == fresh(earlier)


@pytest.mark.parametrize("flag", ["removed", "removed::int", "nullif(removed, false)", "true"])
def test_set_knows_the_mark_after_a_database(shrunk, tmp_path, run, flag):
    earlier, later = shrunk
    converters.export(later, "t", tmp_path / "t.parquet", since=earlier)
    query = f"select id, if(removed, null, embedding) embedding, {flag} as removed from '{tmp_path}/t.parquet'"
    pq.write_table(duckdb.sql(query.replace("embedding)", "embedding::float[])")).to_arrow_table(), tmp_path / "u.pq")
    run("convert", earlier, tmp_path / "set", "--set", f"t={tmp_path / 'u.pq'}")
    assert fresh(tmp_path / "set") == {**fresh(earlier), **({} if flag == "true" else fresh(later))}


def test_changes_are_printed_and_removed_ids_never_stay_beside_other_vectors(shrunk, tmp_path, run):
    earlier, later = shrunk
    lines = run("export", later, "t", "--since", earlier).stdout.splitlines()
    assert lines == ["3: 1.0 1.0 1.0 1.0 1.0 1.0", "48: removed", "49: removed"]
    run("export", later, "t", tmp_path / "out/t.npy", "--since", earlier)
    run("export", later, "t", tmp_path / "out/t.npy", "--overwrite")
    assert list(stock.snapshot(tmp_path / "out")) == ["t.npy"]


def test_what_cannot_be_compared_is_refused(shrunk, tmp_path, run):
    earlier, later = shrunk
    narrow = write_dcp(tmp_path / "narrow", one_table(TABLE[:, :4].clone()))
    assert "had 4 in the earlier" in run("export", later, "t", "--since", narrow, code=2).stderr
    assert "Give either" in run("export", later, "t", "--since", earlier, "--ids", "3", code=2).stderr
    assert "inside the other" in run("export", later, "t", earlier / "t.npy", "--since", earlier, code=2).stderr
    arrays = dumps.arrays(counters=None)
    sound = dumps.write_dump(tmp_path / "sound", arrays, 1)
    arrays["emb_keys"][1] = arrays["emb_keys"][0]
    with pytest.raises(ckpt.CheckpointError, match="several rows for the id"):
        converters.export(dumps.write_dump(tmp_path / "c", arrays, 1), "t", since=sound)


def test_damage_and_a_save_meanwhile_are_found(tmp_path):
    (a, _), (b, _) = training(2)
    steps = [write_dcp(tmp_path / "a", one_table(a)), write_dcp(tmp_path / "b", one_table(b))]
    base, delta = as_chain(steps)
    with pytest.raises(SourceChangedError, match="changed while it was read"):
        converters.export(steps[1], "t", since=steps[0], progress=lambda *_: (steps[0] / "__0_0.distcp").touch())
    stock.flip(steps[0] / "__0_0.distcp", a[0].numpy().tobytes())
    stock.flip(next(delta.glob("*.distcp")), b[9].numpy().tobytes())
    for earlier, later in (steps, (base, delta)):
        with pytest.raises(ckpt.CheckpointError, match="do not match their CRC"):
            converters.export(later, "t", tmp_path / "t.parquet", since=earlier)
    assert not (tmp_path / "t.parquet").exists()


def trained_with(path, optimizer_type, **settings):
    model = EmbeddingBagCollection([EmbeddingBagConfig(50, 4, "t", feature_names=["t"])])
    optimizer = optimizer_type(model.named_parameters(), lr=0.1, **settings)
    for ids in ([3, 7], [7, 20]):
        optimizer.zero_grad()
        nn.functional.embedding(torch.tensor(ids), model.embedding_bags["t"].weight).sum().backward()
        optimizer.step()
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, path)
    return path


@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_only_the_rows_that_an_optimizer_has_touched(tmp_path, optimizer):
    source = trained_with(tmp_path / "a.pt", optimizer)
    assert fresh(source, trained_only=True) == {i: fresh(source)[i] for i in (3, 7, 20)}


@pytest.mark.parametrize(
    ("optimizer", "settings", "reason"),
    [
        (torch.optim.SGD, {}, "no optimizer state for each row"),
        (torch.optim.SGD, {"momentum": 0.9}, "may be zero in a trained row"),
        (torch.optim.Adagrad, {"initial_accumulator_value": 0.1}, "has an initial_accumulator_value"),
        (torch.optim.Adam, {"weight_decay": 0.1}, "has a weight_decay"),
    ],
)
def test_optimizers_that_cannot_tell_are_refused(tmp_path, run, optimizer, settings, reason):
    source = trained_with(tmp_path / "a.pt", optimizer, **settings)
    assert reason in run("export", source, "t", "--trained-only", code=1).stderr


def test_state_that_cannot_tell_is_refused(tmp_path, run):
    state = torch.zeros(50).index_fill(0, torch.tensor([3]), 2)
    sound = write_dcp(tmp_path / "a", one_table(TABLE, state))
    run("export", sound, "t", tmp_path / "t.npy", "--trained-only")
    assert read(tmp_path / "t.npy")[0] == [3]
    run("convert", sound, tmp_path / "set", "--set", f"t={tmp_path / 't.npy'}")
    sources = {
        "an edit has set": tmp_path / "set",
        "49 share the lowest, 0.1": write_dcp(tmp_path / "b", one_table(TABLE, state + 0.1)),
        "is float16": write_dcp(tmp_path / "c", one_table(TABLE, state.half())),
        "no optimizer state": dumps.write_dump(tmp_path / "d", dumps.arrays(optimizer=None), 2),
    }
    for reason, source in sources.items():
        with pytest.raises(ckpt.CheckpointError, match=f"cannot tell which rows.*{reason}"):
            converters.export(source, "t", trained_only=True)
