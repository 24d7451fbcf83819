"""A replica that fails in the middle of an exchange leaves nobody waiting, and every rank hears of it."""

import itertools
from datetime import timedelta

import numpy as np
import pytest

import ckpt
from ckpt.engine.ranks.gloo_team import GlooTeam
from ckpt.training.replicas import ReplicaExchange
from samples.local_ranks import run_ranks

pytestmark = pytest.mark.slow
RANKS = (0, 1, 2)


def exchange_twice(team, transfer, broken=None):
    """Returns the values that this rank has taken. `broken` names a callback that raises."""
    exchange = ReplicaExchange(team)
    taken = []

    def fill(memory):
        if broken == "fill":
            raise ckpt.CheckpointError("fill is broken")
        memory[:] = team.rank

    def take(memory):
        if broken == "take":
            raise ckpt.CheckpointError("take is broken")
        taken.append(int(memory[0]))

    for _ in range(2):
        memory = np.full(4, 10 + team.rank, np.uint8)
        if transfer == "collect":
            exchange.collect(memory, RANKS, 1, fill=fill, take=take)
        elif transfer == "spread":
            exchange.spread(memory, RANKS, 1, take=take)
        else:
            exchange.pass_on(memory, np.empty_like(memory), places=1, fill=fill, take=take)
    team.run_on_all(exchange.raise_failure)
    return taken


def fail_each_callback():
    team = GlooTeam(timeout=timedelta(seconds=60))
    failures = [
        ("collect", "take", 1),
        *itertools.product(["collect"], ["fill"], RANKS),
        *itertools.product(["spread"], ["take"], RANKS),
        *itertools.product(["pass_on"], ["fill", "take"], RANKS),
    ]
    for transfer, callback, rank in failures:
        with pytest.raises(ckpt.CheckpointError, match=f"{callback} is broken"):
            exchange_twice(team, transfer, callback if team.rank == rank else None)
    return {transfer: exchange_twice(team, transfer) for transfer in ("collect", "spread", "pass_on")}


def test_a_failure_reaches_all_ranks_and_the_team_still_works():
    assert run_ranks(len(RANKS), fail_each_callback) == [
        {"collect": [], "spread": [11, 11], "pass_on": [2, 2]},
        {"collect": [0, 1, 2, 0, 1, 2], "spread": [11, 11], "pass_on": [0, 0]},
        {"collect": [], "spread": [11, 11], "pass_on": [1, 1]},
    ]
