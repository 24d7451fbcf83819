"""The channel between ranks, and their grouping into hosts."""

import os
import resource
import shutil
import threading
import time
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pytest
import torch.distributed as dist

from ckpt.core.background import overlapped
from ckpt.core.errors import LimitError, MissingFileError
from ckpt.engine.ranks.gloo_team import GlooTeam
from ckpt.engine.ranks.hosts import HOST_TOKEN, find_hosts
from ckpt.engine.ranks.team import RankLostError
from ckpt.storage.location import locate
from samples.local_ranks import run_ranks
from tests.rank_pool import POOL


class Add(NamedTuple):
    values: np.ndarray


class Fail(NamedTuple):
    pass


def fail(_):
    raise MissingFileError("no such file")


def ask_each_other():
    team = GlooTeam(timeout=timedelta(seconds=2))
    channel = team.open_channel()
    channel.serve(Add, lambda request: request.values + team.rank)
    channel.serve(Fail, fail)

    def ask(number):
        rank, values = number % team.size, np.arange(number * 5000)
        return np.array_equal(channel.ask(rank, Add(values)), values + rank)

    assert all(overlapped(ask, range(30), 8))
    time.sleep(2.2)  # longer than the timeout
    with pytest.raises(MissingFileError, match=r"On rank \d: no such file"):
        channel.ask((team.rank + 1) % team.size, Fail())
    team.run_on_all(lambda: None)
    if team.rank == 2:
        channel.close()
    team.run_on_all(lambda: None)
    if team.rank != 2:
        assert ask(1 - team.rank)
    team.run_on_all(lambda: None)
    if team.rank == 0:
        with pytest.raises(RankLostError, match="Rank 2 has died, or has left the job"):
            ask(2)
    channel.close()
    return [thread.name for thread in threading.enumerate() if thread.name == "ckpt-channel"]


def test_threads_of_all_ranks_ask_each_other_until_one_leaves():
    assert POOL.run(3, ask_each_other, node_size=3) == [[]] * 3


def wait_in_vain():
    team = GlooTeam()
    channel = team.open_channel()
    if team.rank == 0:
        with pytest.raises(RankLostError, match=r"Rank 1 .* did not answer within 0:00:00\.2"):
            channel.ask(1, Fail(), timeout=timedelta(seconds=0.2))  # nobody serves that
    team.run_on_all(lambda: None)


def test_a_rank_that_is_silent_is_told_from_one_that_has_left():
    run_ranks(2, wait_in_vain)


def connect_with_few_files():
    def allow_four_more(hard=None):
        limit = len(os.listdir("/dev/fd")) + 4
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard or limit))

    team = GlooTeam()
    allow_four_more(hard=resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    team.open_channel().close()
    if team.rank == 1:
        allow_four_more()
    with pytest.raises(LimitError, match=r"ulimit -n \d+"):
        team.open_channel()


def test_connections_raise_the_soft_limit_of_open_files_and_name_the_hard_one():
    run_ranks(3, connect_with_few_files)


def group(roots):
    hosts = find_hosts(locate(roots[dist.get_rank()]), GlooTeam())
    return hosts.ranks, hosts.own


def test_ranks_are_grouped_by_their_disks_even_if_one_is_a_clone(tmp_path):
    first, second, clone = (tmp_path / name for name in ("first", "second", "clone"))
    found = POOL.run(4, group, [first, second, first, second], node_size=2)
    assert found == [([[0, 2], [1, 3]], own) for own in (0, 1, 0, 1)]
    shutil.copytree(first, clone)
    found = POOL.run(4, group, [clone, first, second, first], node_size=2)
    assert found == [([[0], [1, 3], [2]], own) for own in (0, 1, 2, 1)]
    assert {file.name for file in tmp_path.glob("*/*")} == {HOST_TOKEN}
