"""What the tests of both frameworks run on their ranks."""

import os
import threading
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor

import ckpt
from ckpt.modules import PooledEmbeddingArchSharder
from ckpt.training import runner


def pieces_of(value):
    """Returns the first row and the values of each piece that this rank holds."""
    if isinstance(value, ShardedTensor):
        return {shard.metadata.shard_offsets[0]: shard.tensor.detach() for shard in value.local_shards()}
    return {0: torch.atleast_1d(value.detach())}


def whole(values):
    """Puts sharded tensors together, with torch alone."""
    own = {key: pieces_of(value) for key, value in values.items()}
    everywhere = [None] * dist.get_world_size()
    dist.all_gather_object(everywhere, own)
    pieces = defaultdict(dict)
    for held in (*everywhere, own):  # of a replicated tensor, each rank reports its own copy
        for key, by_row in held.items():
            pieces[key].update(by_row)
    return {key: torch.cat([by_row[row] for row in sorted(by_row)]) for key, by_row in pieces.items()}


def weights_of(job):
    return whole(job.model.state_dict())


def values_of(job):
    """Returns the model's and the optimizer's tensors."""
    values = dict(job.model.state_dict())
    for parameter, state in job.optimizer.state_dict()["state"].items():
        values.update({f"{parameter}/{name}": value for name, value in state.items()})
    return whole(values)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def row_wise():
    """The planner would leave each table whole where it was, and then no row would have to move."""
    return mock.patch.object(PooledEmbeddingArchSharder, "sharding_types", return_value=["row_wise"])


def as_torchrun():
    """Keeps Lightning from starting ranks of its own."""
    names = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0, "RANK": dist.get_rank()}
    os.environ.update({name: str(value) for name, value in names.items()}, WORLD_SIZE=str(dist.get_world_size()))


def complete_steps(root):
    return [step.name for step in ckpt.ls(root).steps if step.complete]


@contextmanager
def held_saves(failing=None):
    """Each background save waits for a `release()` of the semaphore that this yields. Number `failing` then fails."""
    gate = threading.Semaphore(0)
    finish_save = runner.finish_save
    begun = []

    def held(*arguments):
        begun.append(None)
        assert gate.acquire(timeout=60)
        if len(begun) == failing:
            raise ckpt.CheckpointError("The disk is full.")
        return finish_save(*arguments)

    with mock.patch.object(runner, "finish_save", held):
        yield gate
