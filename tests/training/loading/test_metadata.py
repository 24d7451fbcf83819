"""In a load only rank 0 reads the metadata, and the other ranks get the chunks that they need."""

import shutil
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import ckpt
from ckpt.core.tensors.stored import Chunk
from ckpt.formats.dcp import reader
from ckpt.formats.dcp.items import StoredItem
from tests import collisions, jobs
from tests.jobs import Spec
from tests.training.loading.test_sharing import build, truth

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ckpt.CheckpointWarning")]
ROWS = 400
DENSE_CHUNKS = 2


@contextmanager
def decoding():
    """Yields the metadata files that this rank reads, and the boxes of the chunks that it makes."""
    decoded = SimpleNamespace(files=[], boxes=[])
    read_metadata = reader.read_metadata

    def read(file, allow):
        decoded.files.append(file)
        return read_metadata(file, allow)

    def make(self, box, *rest):
        decoded.boxes.append(box)
        Chunk.__init__(self, box, *rest)

    with mock.patch.object(reader, "read_metadata", read), mock.patch.object(StoredItem, "__init__", make):
        yield decoded


def move(_, folder, saved, loaded, how, needed):
    job = build(saved, 0, ROWS)
    if how == "stock":
        dcp.save({name: one.state_dict() for name, one in job.items()}, checkpoint_id=folder)
    else:
        ckpt.save(folder, job)
    got = build(loaded, 1, ROWS)
    with decoding() as decoded:
        ckpt.load(folder, got)
    jobs.assert_follows(truth(got), truth(job))
    assert len(decoded.files) == (dist.get_rank() == 0)
    assert len(decoded.boxes) == DENSE_CHUNKS + [8, *needed][dist.get_rank()]


@pytest.mark.parametrize(
    ("saved", "loaded", "how", "needed"),  # of the 4 chunks of the weight and the 4 of its state, on ranks 1 to 3
    [
        ("rows", "rows", "ours", [2, 2, 2]),
        ("rows", "2d rows", "stock", [4, 4, 4]),
        pytest.param("rows", "whole", "ours", [0, 8, 0], marks=pytest.mark.long),
        pytest.param("columns", "2d columns", "ours", [6, 6, 6], marks=pytest.mark.long),
    ],
)
def test_a_rank_decodes_only_the_chunks_that_it_needs(tmp_path, saved, loaded, how, needed):
    Spec(4).run(move, tmp_path / "a", saved, loaded, how, needed)


def load_delta(_, folder):
    job = build("rows", 0, ROWS)
    ckpt.save(folder / "a", job)
    for _, part in jobs.pieces(job["model"].state_dict()["sparse.embedding_bags.t.weight"]):
        part[::9] += 1
    ckpt.save(folder / "b", job, parent=folder / "a")
    got = build("rows", 1, ROWS)
    with decoding() as decoded:
        ckpt.load(folder / "b", got)
    jobs.assert_follows(truth(got), truth(job))
    assert len(decoded.files) == (2 if dist.get_rank() == 0 else 0)


def test_only_rank_0_reads_the_metadata_of_a_chain(tmp_path):
    Spec(4).run(load_delta, tmp_path)


def load_without_chunks(_, folder):
    job = build("rows", 0, ROWS)
    ckpt.save(folder / "a", job)
    got = build("columns", 1, ROWS)
    with mock.patch("ckpt.training.loading.filling.fetch_chunks"), decoding() as decoded:
        ckpt.load(folder / "a", got)
    jobs.assert_follows(truth(got), truth(job))
    assert len(decoded.files) == 1

    own = shutil.copytree(folder / "a", folder / f"copy-{dist.get_rank()}")
    got = build("columns", 2, ROWS)
    ckpt.load(own, got)
    jobs.assert_follows(truth(got), truth(job))


def test_a_rank_that_lacks_a_chunk_or_has_a_copy_of_its_own_reads_the_metadata(tmp_path):
    Spec(4).run(load_without_chunks, tmp_path)


def load_id_maps(_, folder):
    model, optimizer = collisions.build(Spec(4))
    collisions.train(model, optimizer, range(3))
    ckpt.save(folder, {"model": model, "optim": optimizer})
    want = collisions.by_id(collisions.full_state(model, optimizer))
    for spec in (Spec(4), Spec(4, group=2)):
        model, optimizer = collisions.build(spec, seed=1)
        with decoding() as decoded:
            ckpt.load(folder, {"model": model, "optim": optimizer})
        assert collisions.by_id(collisions.full_state(model, optimizer)) == want
        assert len(decoded.files) == (dist.get_rank() == 0)


@pytest.mark.long
def test_only_rank_0_reads_the_metadata_of_managed_collision_tables(tmp_path):
    Spec(4).run(load_id_maps, tmp_path / "a")
