"""Hosts with disks of their own, on one machine: each is a folder that only its own ranks may touch."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import ckpt

ROWS, WIDTH = 3072, 16
TABLE_BYTES = ROWS * WIDTH * 4

_EVENTS = {"open", "os.listdir", "os.scandir", "os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.link", "os.chmod"}
_forbidden = []  # the other hosts' folders, while a job runs
_touched = []


def _audit(event, arguments):
    if _forbidden and event in _EVENTS:
        paths = [os.fspath(one) for one in arguments[:2] if isinstance(one, (str, Path))]
        _touched.extend(path for path in paths for folder in _forbidden if f"{path}/".startswith(folder))


sys.addaudithook(_audit)


def own_root(roots):
    """The ranks are dealt out to the hosts in equal blocks, as a launcher does."""
    return roots[dist.get_rank() * len(roots) // dist.get_world_size()]


@contextmanager
def manager_on(roots, **options):
    """Yields this rank's manager, and fails if the rank touches the root of another host."""
    own = own_root(roots)
    _forbidden[:] = [f"{root}/" for root in roots if root != own]
    _touched.clear()
    try:
        with ckpt.CheckpointManager(own, **{"copies": 2, **options}) as manager:
            yield manager
    finally:
        _forbidden.clear()
    assert not _touched


def table_at(step):
    """Steps differ in a few rows of each shard, as they do in training."""
    table = torch.arange(ROWS * WIDTH, dtype=torch.float32).view(ROWS, WIDTH)
    table[::8] += step
    return table


def state_at(step, dim=0):
    """Returns a state whose table is sharded evenly over all ranks, along rows or columns."""
    local = table_at(step).chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    table = DTensor.from_local(local, mesh, [Shard(dim)], shape=torch.Size([ROWS, WIDTH]), stride=(WIDTH, 1))
    return {"table": table}


def holds(state, step, dim=0):
    return torch.equal(state["table"].to_local(), state_at(step, dim)["table"].to_local())


def data_files(root, step="*"):
    return sorted(Path(root).glob(f"step-{step}/*.distcp"))


def copy_counts(roots, name):
    """Returns the numbers of hosts that a step's data files lie on. Each host must have the same metadata."""
    assert len({(root / name / ".metadata").read_bytes() for root in roots}) == 1
    (files,) = {tuple(json.loads((root / name / "ckpt.json").read_text())["files"]) for root in roots}
    found = [[(root / name / file).read_bytes() for root in roots if (root / name / file).exists()] for file in files]
    assert all(len(set(copies)) == 1 for copies in found)
    return set(map(len, found))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
