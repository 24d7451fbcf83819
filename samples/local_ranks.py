"""Runs a function on several ranks of this machine: NCCL if there is a GPU for each, else gloo on the CPU."""

import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

multiprocessing.set_forkserver_preload(["samples.sharding_2d", "ckpt.modules"])  # importing takes seconds


class RankError(RuntimeError):
    """A rank has failed. The message has its traceback."""


def run_ranks(
    world_size: int,
    work: Callable[..., Any],
    *args: Any,
    node_size: int | None = None,
    timeout: float = 300,
    share_gpu: bool = False,
) -> list[Any]:
    """Returns what `work(*args)` returned on each rank.

    `node_size` makes TorchRec see several hosts. With `share_gpu` and too few GPUs, each rank is a pretend host of its
    own, and all use the first GPU.
    """
    node_size = node_size or world_size
    gpus = torch.cuda.device_count()
    # TorchRec places rank r on GPU r % node_size, so pretend hosts have the same GPUs.
    on_gpu = gpus >= world_size == node_size
    if share_gpu and not on_gpu:
        node_size = 1
        on_gpu = gpus > 0
    # Where there is a GPU, importing TorchRec initializes CUDA, which a forked process then cannot use.
    context: Any = multiprocessing.get_context("spawn" if gpus else "forkserver")
    with tempfile.TemporaryDirectory() as folder:
        setup = (world_size, node_size, on_gpu, folder, timeout)
        call = pickle.dumps((work, args))  # multiprocessing would pass each tensor as a file descriptor
        ranks = [context.Process(target=_main, args=(rank, *setup, call)) for rank in range(world_size)]
        with nullcontext() if on_gpu else mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            for process in ranks:
                process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(process.is_alive() for process in ranks):
            if any(process.exitcode for process in ranks):
                deadline = min(deadline, time.monotonic() + 1)
            time.sleep(0.01)
        for process in ranks:
            process.kill()
            process.join()
        return results_in(folder, [process.exitcode for process in ranks])


def results_in(folder: str, exit_codes: list[int]) -> list[Any]:
    """Returns what `run_rank` has left for each rank, or raises the first error."""
    errors = sorted(Path(folder).glob("error-*"), key=lambda file: file.stat().st_mtime_ns)
    if errors:
        raise RankError(errors[0].read_text())
    if any(exit_codes):
        raise RankError(f"The ranks ended with exit codes {exit_codes}.")
    return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(len(exit_codes))]


def _main(*arguments: Any) -> None:
    os._exit(0 if run_rank(*arguments) else 1)


def run_rank(
    rank: int, world_size: int, node_size: int, on_gpu: bool, folder: str, timeout: float, call: bytes
) -> bool:
    """Makes the pickled call as one rank. Its result or error goes into the folder. Returns False on an error."""
    warnings.simplefilter("ignore")
    for noisy in ("", "torch"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    logging.getLogger("ckpt").setLevel(logging.WARNING)
    os.environ.update(LOCAL_WORLD_SIZE=str(node_size), LOCAL_RANK=str(rank % node_size), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.set_device(rank % node_size)
    if on_gpu and node_size < world_size:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts. Those talk over loopback.
        os.environ.update(NCCL_HOSTID=f"host{rank // node_size}", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_NET_PLUGIN="none")
    try:
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=timeout), world_size, rank)
        work, args = pickle.loads(call)
        Path(folder, f"result-{rank}").write_bytes(pickle.dumps(work(*args)))
        dist.barrier()
        return True
    except BaseException:  # DCP's own exception is not an Exception
        Path(folder, f"error-{rank}").write_text(f"On rank {rank}: {traceback.format_exc()}")
        return False
    finally:
        sys.stdout.flush()
