"""The ranks of a load fetch each stored byte once between them."""

import random
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsspec.implementations.local import LocalFileSystem
from torch import nn
from torchrec.distributed import sharding_plan as sp
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

import ckpt
from ckpt.storage.local import LOCAL
from ckpt.training.loading import bands
from tests import collisions, jobs, stock
from tests.jobs import Spec
from tests.pretend_gpu import PretendGpu
from tests.training.recommenders import bags

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")]
ROWS, DIM = 20_011, 32
PLANS = {  # the size of a sharding group, and the sharding of a table of some width
    "rows": (None, lambda dim: sp.row_wise()),
    "columns": (None, lambda dim: jobs.columns([dim // 4] * 4, range(4))),
    "uneven": (None, lambda dim: jobs.columns([4, dim - 12, 8], [3, 0, 3])),
    "whole": (None, lambda dim: sp.table_wise(2)),
    "host rows": (None, lambda dim: sp.table_row_wise(1)),
    "2d rows": (2, lambda dim: sp.row_wise()),
    "2d columns": (2, lambda dim: jobs.columns([dim // 2] * 2, [1, 0])),
    "replicas": (1, lambda dim: sp.table_wise(0)),
    "grid": (None, lambda dim: sp.grid_shard([0, 1])),
}


class Bucket(LocalFileSystem):
    """A folder behind a protocol of its own."""

    protocol = "counted"
    local_file = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("counted://"))


def in_bucket(folder):
    fsspec.register_implementation("counted", Bucket, clobber=True)
    return f"counted://{folder}"


@contextmanager
def counting():
    """Yields a list that gets the name and the size of each read of a data file, from a disk or from `Bucket`."""
    reads = []
    open_file = LOCAL.open

    def cat_file(self, path, start=None, end=None, **options):
        data = LocalFileSystem.cat_file(self, path, start, end, **options)
        reads.extend([(path, len(data))] * path.endswith(".distcp"))
        return data

    def open_counted(path):
        handle = open_file(path)
        read_into = handle.read_into

        def read_counted(offset, out):
            reads.extend([(path, len(out))] * path.endswith(".distcp"))
            return read_into(offset, out)

        handle.read_into = read_counted
        return handle

    with mock.patch.object(Bucket, "cat_file", cat_file), mock.patch.object(LOCAL, "open", open_counted):
        yield reads


def load_once(path, state, *folders, on_gpu=False, **options):
    """Loads, and checks that all ranks together have fetched the folders' data files about once."""
    gpu = PretendGpu()
    on_gpu = on_gpu and not torch.cuda.is_available()
    gpu.adopt(list(state.values()) if on_gpu else [])
    with counting() as reads, gpu if on_gpu else nullcontext():
        ckpt.load(path, state, **options)
    fetched = torch.tensor(sum(size for _, size in reads), device=jobs.rank_device())
    dist.all_reduce(fetched)
    stored = sum(file.stat().st_size for folder in folders for file in folder.glob("*.distcp"))
    assert 0.95 < int(fetched) / stored < 1.1
    return reads


def build(name, seed, rows=ROWS, dim=DIM):
    """Returns a job with one table, whose weights and optimizer state are random."""
    group, generator = PLANS[name]
    spec = Spec(4, group)
    model = nn.ModuleDict({"sparse": bags({"t": (rows, dim)}), "head": nn.Linear(64, 64)})
    sharder = EmbeddingBagCollectionSharder()
    plan = ShardingPlan({"sparse": jobs.plan_for(spec, model.sparse, sharder, {"t": generator(dim)})})
    sharded = jobs.shard(spec, model, plan, [sharder], seed)
    for state in sharded.fused_optimizer.state_dict()["state"].values():
        for _, part in (piece for value in state.values() for piece in jobs.pieces(value)):
            part.uniform_(1, 2)
    return {"model": sharded, "optim": sharded.fused_optimizer}


def truth(job):
    return jobs.truth(job["model"], job["optim"])


def move(_, folder, saved, loaded, how):
    size = {"rows": ROWS // 4, "dim": 256} if "grid" in (saved, loaded) else {}
    job = build(saved, 0, **size)
    if how == "stock":
        dcp.save({name: one.state_dict() for name, one in job.items()}, checkpoint_id=folder / "a")
    else:
        ckpt.save(folder / "a", job)
    path = folder / "a"
    if how == "delta":
        for _, part in jobs.pieces(job["model"].state_dict()["sparse.embedding_bags.t.weight"]):
            part[::3] += 1
        path = folder / "b"
        ckpt.save(path, job, parent=folder / "a")
    want = truth(job)
    for source, on_gpu in [(path, False), (in_bucket(path), True)]:
        got = build(loaded, 1, **size)
        with mock.patch.object(bands, "_MESSAGE_BYTES", 600_000):  # so that large chunks are cut, and take turns
            load_once(source, got, folder / "a", folder / "b", on_gpu=on_gpu)
        jobs.assert_follows(truth(got), want)


def drawn_moves(count):
    draw = random.Random(29)
    for how in ["ours", "delta", "stock"] * (count // 3):
        saved = draw.choice(["rows", "whole", "host rows", "columns"] if how == "stock" else list(PLANS))
        yield pytest.param(saved, draw.choice(list(PLANS)), how, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("saved", "loaded", "how"),
    [("rows", "columns", "ours"), ("uneven", "2d rows", "delta"), ("whole", "grid", "stock"), *drawn_moves(15)],
)
def test_each_byte_is_fetched_once_under_any_plan(tmp_path, saved, loaded, how):
    Spec(4).run(move, tmp_path, saved, loaded, how)


def load_large_delta(_, folder):
    job = build("rows", 0, rows=8 * ROWS)
    ckpt.save(folder / "a", job)
    for _, part in jobs.pieces(job["model"].state_dict()["sparse.embedding_bags.t.weight"]):
        part[::3] += 1
    ckpt.save(folder / "b", job, parent=folder / "a")
    got = build("rows", 1, rows=8 * ROWS)
    load_once(in_bucket(folder / "b"), got, folder / "a", folder / "b", memory="16MiB")
    jobs.assert_follows(truth(got), truth(job))


@pytest.mark.long
def test_a_band_of_a_delta_that_is_read_in_parts_is_fetched_once(tmp_path):
    Spec(4).run(load_large_delta, tmp_path)


def resize(_, folder):
    job = build("uneven", 0)
    ckpt.save(folder, job)
    want = truth(job)
    for rows in (ROWS + 999, ROWS - 3000):  # the rows that are cut off are needed only for the CRCs
        got = build("columns", 1, rows)
        load_once(in_bucket(folder), got, folder, resize=True)
        kept = min(rows, ROWS)
        jobs.assert_follows(*({key: value[:kept] for key, value in side.items()} for side in (truth(got), want)))


def test_a_resized_table_is_fetched_once(tmp_path):
    Spec(4).run(resize, tmp_path / "a")


def cast_and_tie(_, folder):
    torch.manual_seed(0)
    weight = torch.randn(3000, 100)
    ckpt.save(folder, {"dense": {"a": weight, "b": weight + 1, "scalar": torch.tensor(3.0)}})
    for on_gpu in (False, True):
        tied = torch.zeros(3000, 100, dtype=torch.bfloat16)
        state = {"dense": {"a": tied, "b": tied, "scalar": torch.tensor(0.0)}}
        with pytest.warns(ckpt.CheckpointWarning, match="shares memory") if dist.get_rank() == 0 else nullcontext():
            load_once(folder, state, folder, on_gpu=on_gpu, memory="2MiB")
        assert torch.equal(tied, (weight + 1).bfloat16()) and state["dense"]["scalar"] == 3


def test_replicas_fetch_cast_and_tied_tensors_once(tmp_path):
    Spec(4).run(cast_and_tie, tmp_path / "a")


def reroute(_, folder):
    """The tables are large enough for their chunks' headers not to count."""
    tables = {name: (slots * 100, *rest) for name, (slots, *rest) in collisions.TABLES.items()}
    with mock.patch.dict(collisions.TABLES, tables):
        model, optimizer = collisions.build(Spec(4))
        collisions.train(model, optimizer, range(3))
        ckpt.save(folder, {"model": model, "optim": optimizer})
        want = collisions.by_id(collisions.full_state(model, optimizer))
        for source, on_gpu in [(folder, False), (in_bucket(folder), True)]:
            model, optimizer = collisions.build(Spec(4, group=2), seed=1)
            load_once(source, {"model": model, "optim": optimizer}, folder, on_gpu=on_gpu)
            assert collisions.by_id(collisions.full_state(model, optimizer)) == want


@pytest.mark.long
def test_a_managed_collision_table_is_fetched_once_for_other_shards(tmp_path):
    Spec(4).run(reroute, tmp_path / "a")


def fetch_near(_, folder):
    job = build("replicas", 0)
    ckpt.save(folder, job)
    got = build("replicas", 1)
    with mock.patch.object(LOCAL, "is_near", lambda path: dist.get_rank() == 2):
        reads = load_once(folder, got, folder)
    assert bool(reads) == (dist.get_rank() == 2)
    jobs.assert_follows(truth(got), truth(job))


def test_the_rank_that_has_a_file_near_fetches_it(tmp_path):
    Spec(4).run(fetch_near, tmp_path / "a")


def fail(_, folder):
    ckpt.save(folder, build("rows", 0))
    job = build("columns", 1)
    receiving = "ckpt.live.tensors.LiveTensor.write"
    fetching = "ckpt.core.tensors.stored.StoredTensor.extents"
    for rank, broken in [(1, receiving), (2, fetching)]:
        with ExitStack() as stack, pytest.raises(Exception, match="no room"):
            if dist.get_rank() == rank:
                stack.enter_context(mock.patch(broken, side_effect=MemoryError("no room")))
            ckpt.load(in_bucket(folder), job)

    if dist.get_rank() == 0:
        item = max(stock.read_metadata(folder).storage_data.values(), key=lambda item: item.length)
        data = bytearray((folder / item.relative_path).read_bytes())
        data[item.offset + item.length // 2] ^= 1
        (folder / item.relative_path).write_bytes(data)
    dist.barrier()
    for message_bytes in (bands._MESSAGE_BYTES, 100_000):  # one rank reads the chunk, and then several
        with (
            mock.patch.object(bands, "_MESSAGE_BYTES", message_bytes),
            pytest.raises(ckpt.CheckpointError, match="is corrupt"),
        ):
            ckpt.load(folder, job)


def test_a_failure_on_one_rank_is_raised_on_all(tmp_path):
    Spec(4).run(fail, tmp_path / "a")
