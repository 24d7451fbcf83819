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
from datetime import timedelta
from pathlib import Path
from typing import Any

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["samples.sharding_2d", "ckpt.modules"])  # importing takes seconds


class RankError(RuntimeError):
    pass


def run_ranks(
    world_size: int, work: Callable[..., Any], *args: Any, node_size: int | None = None, timeout: float = 300
) -> list[Any]:
    """Returns what `work(*args)` returned on each rank. `node_size` makes TorchRec see several hosts."""
    with tempfile.TemporaryDirectory() as folder:
        setup = (world_size, node_size or world_size, folder, timeout)
        call = pickle.dumps((work, args))  # multiprocessing would pass each tensor as a file descriptor
        ranks = [_CONTEXT.Process(target=_main, args=(rank, *setup, call)) for rank in range(world_size)]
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
        errors = sorted(Path(folder).glob("error-*"), key=lambda file: file.stat().st_mtime_ns)
        if errors:
            raise RankError(errors[0].read_text())
        if any(process.exitcode for process in ranks):
            raise RankError(f"The ranks ended with exit codes {[process.exitcode for process in ranks]}.")
        return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(world_size)]


def _main(rank: int, world_size: int, node_size: int, folder: str, timeout: float, call: bytes) -> None:
    import torch
    import torch.distributed as dist

    warnings.simplefilter("ignore")
    for noisy in ("", "torch"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    logging.getLogger("ckpt").setLevel(logging.WARNING)
    os.environ.update(LOCAL_WORLD_SIZE=str(node_size), LOCAL_RANK=str(rank % node_size), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    # TorchRec places rank r on GPU r % node_size, so pretend hosts cannot share real GPUs.
    on_gpu = torch.cuda.device_count() >= world_size == node_size
    if on_gpu:
        torch.cuda.set_device(rank)
    try:
        place = {"init_method": f"file://{folder}/store", "rank": rank, "world_size": world_size}
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(seconds=timeout), **place)  # type: ignore[arg-type]
        work, args = pickle.loads(call)
        Path(folder, f"result-{rank}").write_bytes(pickle.dumps(work(*args)))
        dist.barrier()
        code = 0
    except BaseException:  # DCP's own exception is not an Exception
        Path(folder, f"error-{rank}").write_text(f"On rank {rank}: {traceback.format_exc()}")
        code = 1
    sys.stdout.flush()
    os._exit(code)
