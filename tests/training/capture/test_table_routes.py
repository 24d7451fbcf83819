"""Column blocks, replicas and table kinds are known however a TorchRec job is handed over, or known to be unknown."""

import pytest
import torch

import ckpt
from samples.local_ranks import run_ranks
from tests.training import rank_routes as routes
from tests.training import recommenders
from tests.training.rank_routes import ROUTES, Outcome, attempt, cases, differing

pytestmark = pytest.mark.slow

EACH_ROUTE = [*((route, "objects") for route in ROUTES), *(("objects", route) for route in list(ROUTES)[1:])]
MIXED = [("objects", "dicts"), ("dicts", "objects"), ("dicts", "opaque"), ("opaque", "wrapper"), ("tutorial", "nested")]
WITH_OBJECTS = [("objects", "wrapper"), ("wrapper", "objects"), ("tutorial", "tutorial"), ("nested", "nested")]
# Some routes are closed by TorchRec itself: its `load_state_dict` fails on uneven blocks, and on a fresh Adam.
EXACT = {
    "even": EACH_ROUTE,
    "uneven": [(route, "objects") for route in ROUTES],
    "dtensor": MIXED,
    "dense": MIXED,
    "collisions": MIXED,
    "pruned": [("objects", "objects"), ("objects", "dicts"), ("dicts", "objects"), ("opaque", "wrapper")],
    "adam": [*WITH_OBJECTS, ("dicts", "objects")],
    "scheduled": [*WITH_OBJECTS, ("dicts", "objects")],
    "warmup": WITH_OBJECTS,
}
LOSSY = {"warmup": [("objects", "dicts"), ("dicts", "objects")]}
BARE = [(saving, loading) for saving in ("objects", "dicts") for loading in ("objects", "dicts")]
MOVED = dict.fromkeys(("uneven", "dense", "collisions", "pruned"), BARE)


def by_meaning(kind, job):
    return recommenders.vectors_by_id(job) if kind == "collisions" else recommenders.whole_tables(job)


def on_two_ranks(folder):
    outcomes, _ = routes.save_and_resume(recommenders, folder / "exact", EXACT)
    outcomes |= routes.save_and_resume(recommenders, folder / "lossy", LOSSY)[0]
    saved = {}
    for kind in MOVED:
        job = recommenders.build(kind, seed=1)
        recommenders.train(job, range(2))
        saved[kind] = by_meaning(kind, job)
        for route in ("objects", "dicts"):
            routes.save(folder / kind / route, job, route)
    for saving, loading in BARE:
        job = recommenders.build("even", seed=2)
        routes.load(folder / "uneven" / saving, job, loading)
        outcomes["blocks", saving, loading] = recommenders.whole_tables(job)["cw.momentum1"]
    return outcomes, saved


def on_four_ranks(folder, saved):
    outcomes = {}
    for kind, saving, loading in cases(MOVED):
        job = recommenders.build(kind, seed=2)
        outcome = attempt(ckpt.load, folder / kind / saving, {"app": ROUTES[loading](job)})
        outcome.differing = differing(by_meaning(kind, job), saved[kind])
        outcomes[kind, saving, loading] = outcome

    job = recommenders.build("2d", seed=1)
    recommenders.train(job, range(2), sync=False)
    for route in ROUTES:
        for policy in ("raise", "mean"):
            outcomes[policy, route] = attempt(routes.save, folder / policy / route, job, route, on_divergence=policy)
    job["model"].sync()
    for route in ROUTES:
        fresh = recommenders.build("2d", seed=2)
        attempt(routes.load, folder / "mean" / route, fresh, route)
        outcomes["mean", route].differing = differing(recommenders.snapshot(fresh), recommenders.snapshot(job))
    return outcomes


def through_bare_state_dicts(folder):
    return routes.save_and_resume(recommenders, folder, {"even": MIXED[:2]})[0]


def test_a_job_resumes_through_bare_state_dicts(tmp_path):
    for outcomes in run_ranks(2, through_bare_state_dicts, tmp_path):
        assert list(outcomes.values()) == [Outcome()] * 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("routes")


@pytest.fixture(scope="module")
def two_ranks(folder):
    return run_ranks(2, on_two_ranks, folder)


@pytest.fixture(scope="module")
def four_ranks(folder, two_ranks):
    return run_ranks(4, on_four_ranks, folder, two_ranks[0][1])


@pytest.mark.long
@pytest.mark.parametrize("case", cases(EXACT), ids="-".join)
def test_a_resumed_run_equals_an_unbroken_one(two_ranks, case):
    assert [outcomes[case] for outcomes, _ in two_ranks] == [Outcome()] * 2


@pytest.mark.long
@pytest.mark.parametrize("case", cases(LOSSY), ids="-".join)
def test_a_warm_up_that_a_state_dict_hides_is_reported(two_ranks, case):
    outcomes, _ = two_ranks[0]
    (warning,) = outcomes[case].warnings
    assert "position of its warm-up" in warning


@pytest.mark.long
@pytest.mark.parametrize("pair", BARE, ids="-".join)
def test_row_wise_state_follows_its_columns(two_ranks, pair):
    outcomes, saved = two_ranks[0]
    narrow, wide = saved["uneven"]["cw.momentum1"].chunk(2)
    assert not torch.equal(narrow, wide)
    torch.testing.assert_close(outcomes[("blocks", *pair)], torch.cat([(narrow + wide) / 2, wide]))


@pytest.mark.long
@pytest.mark.parametrize("case", cases(MOVED), ids="-".join)
def test_another_world_size(four_ranks, case):
    for outcomes in four_ranks:
        outcome = outcomes[case]
        if case[0] == "pruned":
            assert "must keep its 2 row shards" in outcome.refusal
        elif case == ("collisions", "dicts", "dicts"):
            assert "does not say how its ids are routed" in outcome.refusal
        else:
            assert (outcome.refusal, outcome.differing) == ("", [])


@pytest.mark.long
@pytest.mark.parametrize("route", ROUTES)
def test_diverged_replicas_are_refused_or_averaged(four_ranks, folder, route):
    for outcomes in four_ranks:
        assert "replicas differ" in outcomes["raise", route].refusal
        assert outcomes["mean", route].differing == []
    assert "their mean is stored" in four_ranks[0]["mean", route].warnings[0]
    assert not (folder / "raise" / route / ".metadata").exists()
