"""Ranks that hold different parameters each get their own state back."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import ckpt
import converters
from ckpt.core.tensors.records import RANK_COPIES
from ckpt.core.topology import Topology
from samples.local_ranks import run_ranks
from tests.training import parallelisms
from tests.training import rank_routes as routes
from tests.training.rank_routes import Outcome, cases, differing

pytestmark = pytest.mark.slow

RAW = [("objects", "objects"), ("objects", "dicts"), ("dicts", "wrapper")]
MIXED = [*RAW, ("objects", "tutorial"), ("tutorial", "objects")]
FSDP1 = [*RAW, ("tutorial", "tutorial")]  # `get_state_dict` gives it other tensors than its optimizer has
ON_TWO = {
    "stages": MIXED,
    "experts": MIXED,
    "fsdp2": MIXED,
    "uneven": MIXED,
    "zero": [("objects", "objects")],
    "fsdp1-flat-full": FSDP1,
    "fsdp1-orig-sharded": FSDP1,
}
ON_FOUR = dict.fromkeys(("hsdp", "fsdp2-tp", "sharded-experts", "sharded-stages"), MIXED)
REWRITTEN = [(kind, name) for kind in (*ON_TWO, *ON_FOUR) for name in ("resharded", "through-a-file")]
GROWN = ["stages", "fsdp2", "uneven", "zero"]
READ_BY_STOCK = ["fsdp2", "hsdp", "fsdp2-tp"]


def rewrite(folder):
    converters.reshard(folder / "objects", folder / "resharded", Topology(dist.get_world_size()))
    converters.convert(folder / "objects", folder / "file.pt")
    converters.convert(folder / "file.pt", folder / "through-a-file")


def read_by_stock(kind, folder, want):
    """Returns what differs after stock DCP has resumed from our save, and the keys that only one of us writes."""
    job = parallelisms.build(kind, seed=2)
    dcp.load({"app": routes.Tutorial(job)}, checkpoint_id=folder / "tutorial")
    dcp.save({"app": routes.Tutorial(job)}, checkpoint_id=folder / "stock")
    parallelisms.train(job, range(2, 4))
    readers = (dcp.FileSystemReader(folder / name) for name in ("tutorial", "stock"))
    ours, theirs = (reader.read_metadata().state_dict_metadata.keys() for reader in readers)
    return differing(parallelisms.snapshot(job), want), ours ^ theirs


def on_ranks(folder, pairs_by_kind, grown=()):
    outcomes, unbroken = routes.save_and_resume(parallelisms, folder, pairs_by_kind)
    for kind in pairs_by_kind:
        if dist.get_rank() == 0:
            rewrite(folder / kind)
        dist.barrier()
        for name in ("resharded", "through-a-file"):
            outcomes[kind, name] = routes.resume(parallelisms, kind, folder / kind / name, "objects", unbroken[kind])
        if kind in READ_BY_STOCK:
            outcomes[kind, "stock"] = read_by_stock(kind, folder / kind, unbroken[kind])
    for kind in grown:
        job = parallelisms.build(kind, seed=2)
        routes.load(folder / kind / "objects", job, "objects")
        parallelisms.train(job, range(2, 4))
        outcomes[kind, "grown"] = parallelisms.snapshot(job)
    return outcomes, unbroken


def test_stages_and_fsdp2_resume_from_a_save_and_from_its_conversions(tmp_path):
    pairs_by_kind = {"stages": [("objects", "dicts")], "fsdp2": [("objects", "tutorial"), ("tutorial", "objects")]}
    for outcomes, _ in run_ranks(2, on_ranks, tmp_path, pairs_by_kind):
        assert outcomes.pop(("fsdp2", "stock")) == ([], set())
        assert list(outcomes.values()) == [Outcome()] * 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parallelisms")


@pytest.fixture(scope="module")
def ranks(folder):
    """What each rank of both jobs has returned."""
    return run_ranks(2, on_ranks, folder, ON_TWO) + run_ranks(4, on_ranks, folder, ON_FOUR, GROWN)


def on_each_rank(ranks, case):
    found = [outcomes[case] for outcomes, _ in ranks if case in outcomes]
    assert found
    return found


@pytest.mark.long
@pytest.mark.parametrize("case", [*cases(ON_TWO), *cases(ON_FOUR), *REWRITTEN], ids="-".join)
def test_a_resumed_run_equals_an_unbroken_one(ranks, case):
    for outcome in on_each_rank(ranks, case):
        assert outcome == Outcome()


@pytest.mark.long
@pytest.mark.parametrize("kind", GROWN)
def test_another_world_size(ranks, kind):
    want = {name: weight for _, unbroken in ranks[:2] for name, weight in unbroken[kind].items()}
    got = {name: weight for own in on_each_rank(ranks, (kind, "grown")) for name, weight in own.items()}
    torch.testing.assert_close(got, want)


@pytest.mark.long
@pytest.mark.parametrize("kind", READ_BY_STOCK)
def test_stock_dcp_finds_the_keys_that_it_would_have_written(ranks, kind):
    for result in on_each_rank(ranks, (kind, "stock")):
        assert result == ([], set())


@pytest.mark.long
@pytest.mark.parametrize("kind", ["stages", "experts", "sharded-experts", "sharded-stages"])
def test_the_ranks_own_copies_are_verified(ranks, folder, kind):
    keys = dcp.FileSystemReader(folder / kind / "objects").read_metadata().state_dict_metadata
    assert any(key.startswith(RANK_COPIES) for key in keys)
    assert ckpt.verify(folder / kind / "objects").ok
