"""A job on two ranks of plain torch. It is a program of its own, in which TorchRec and FBGEMM cannot be imported."""

import multiprocessing
import sys
import warnings
from pathlib import Path

sys.modules.update(torchrec=None, fbgemm_gpu=None)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module  # noqa: E402

import ckpt  # noqa: E402
from tests.training import parallelisms  # noqa: E402
from tests.training.parallelisms import job_of, network, snapshot, train  # noqa: E402


def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return job_of(parallelize_module(network()[:3], parallelisms.mesh("tp"), plan))


JOBS = {
    "ddp": lambda: job_of(nn.parallel.DistributedDataParallel(network())),
    "fsdp2": parallelisms.JOBS["fsdp2"],
    "tensor-parallel": tensor_parallel,
}


def resumes(build, folder):
    torch.manual_seed(0)
    unbroken = build()
    with ckpt.CheckpointManager(folder / "run", full_every=2) as manager:
        train(unbroken, [0])
        manager.save(1, unbroken)
        train(unbroken, [1])
        manager.async_save(2, unbroken)
        ckpt.save(folder / "whole", unbroken)
        train(unbroken, [2, 3])
    assert ckpt.ls(folder / "run").steps[1].parent
    for load in (ckpt.CheckpointManager(folder / "run").load, lambda job: ckpt.load(folder / "whole", job)):
        torch.manual_seed(1)
        resumed = build()
        load(resumed)
        train(resumed, [2, 3])
        torch.testing.assert_close(snapshot(resumed), snapshot(unbroken), rtol=0, atol=0)


def on_rank(rank, folder):
    warnings.simplefilter("error", ckpt.CheckpointWarning)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    for name, build in JOBS.items():
        resumes(build, folder / name)
    dist.barrier()
    print(f"rank {rank} has resumed {', '.join(JOBS)}", flush=True)


if __name__ == "__main__":
    ranks = [multiprocessing.get_context("fork").Process(target=on_rank, args=(n, Path(sys.argv[1]))) for n in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
