"""The ranks that the tests share carry nothing from one test to the next."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from ckpt.storage.local import LocalStore
from samples.local_ranks import RankError
from tests.jobs import Spec

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="GPU ranks are not shared")]


def identify(_):
    total = torch.ones(1)
    dist.all_reduce(total)
    return os.getpid(), total.item()


def patch_a_module(_):
    os.fsync = print


def patch_a_class(_):
    LocalStore.move = print


def leave_a_thread(_):
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def leave_a_handler(_):
    signal.signal(signal.SIGUSR1, print)


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_ranks_serve_worlds_of_several_sizes():
    (first, _), (_, total) = Spec(2).run(identify)
    assert total == 2
    assert Spec(1).run(identify) == [(first, 1)]


@pytest.mark.parametrize("work", [patch_a_module, patch_a_class, leave_a_thread, leave_a_handler])
def test_a_rank_that_was_changed_is_replaced(work):
    before = Spec(1).run(identify)
    Spec(1).run(work)
    assert Spec(1).run(identify) != before


def test_a_rank_that_died_is_replaced():
    with pytest.raises(RankError, match=r"exit codes \[-9\]"):
        Spec(1).run(die)
    assert [total for _, total in Spec(2).run(identify)] == [2, 2]
