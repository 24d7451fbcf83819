"""Teams of several processes. This is the one module below the training layer that needs torch."""

import atexit
import os
import secrets
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ckpt.core.errors import UsageError
from ckpt.engine.team import RankLostError, Team

TIMEOUT = timedelta(hours=12)  # one rank may work for far longer than the others; a dead one is noticed at once
_JOIN_SECONDS = 900


class GlooTeam(Team):
    """All ranks of the default process group.

    It has a gloo group of its own, so it never queues between a model's collectives and takes no GPU memory.
    """

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._groups: dict[object, Any] = {"all": dist.new_group(backend="gloo", timeout=TIMEOUT)}
        atexit.register(self._close)

    def _close(self) -> None:
        """Joins gloo's threads. One that lets go of a tensor while the interpreter ends would abort the process."""
        while self._groups:
            _, group = self._groups.popitem()
            with suppress(ValueError, AssertionError):  # the job has destroyed all groups itself
                dist.destroy_process_group(group)

    def gather(self, item: Any) -> list[Any]:
        items: list[Any] = [None] * self.size if self.rank == 0 else []
        self._call(dist.gather_object, item, items or None)
        return items

    def scatter(self, items: list[Any]) -> Any:
        mine = [None]
        self._call(dist.scatter_object_list, mine, items if self.rank == 0 else None)
        return mine[0]

    def _call(self, collective: Any, *args: Any) -> None:
        try:
            collective(*args, group=self._groups["all"])
        except RuntimeError as error:
            message = f"Another rank has died or did not make this call ({error}). The last checkpoint is unharmed."
            raise RankLostError(message) from error


def torchrun_team() -> Team:
    """Joins the other processes that torchrun has started, and returns their team."""
    if not dist.is_initialized():
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
            raise UsageError("--engine torchrun needs its launcher: torchrun --nnodes N ... -m ckpt COMMAND ...")
        rank = int(os.environ["RANK"])
        size = int(os.environ["WORLD_SIZE"])
        try:
            dist.init_process_group("gloo", store=_fresh_store(rank, size), rank=rank, world_size=size)
        except RuntimeError as error:
            raise RankLostError(
                f"The workers could not meet ({error}). Check that they can reach each other."
            ) from error
    team = GlooTeam()
    team.resumes = True
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    team.is_restart = team.gather_and_broadcast(lambda: is_restart, any)
    return team


def _fresh_store(rank: int, size: int) -> Any:
    """Returns a view of the launcher's store in which no earlier attempt has left keys.

    The launcher's agents do not count attempts alike, so their count cannot serve as the prefix. Instead each worker
    shows a new token, and rank 0 answers every token with a new prefix until all have taken it.
    """
    is_host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    host = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    timeout = timedelta(seconds=_JOIN_SECONDS)
    store = dist.TCPStore(host, port, size, is_host, timeout, wait_for_workers=False, multi_tenant=True)
    token = f"ckpt/{secrets.token_hex(8)}"
    if rank != 0:
        store.set(f"ckpt/hello/{rank}", token)
        prefix = store.get(token).decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return dist.PrefixStore(prefix, store)

    deadline = time.monotonic() + _JOIN_SECONDS
    waiting = list(range(1, size))
    while True:
        waiting = [other for other in waiting if not store.check([f"{token}/joined/{other}"])]
        if not waiting:
            return dist.PrefixStore(token, store)
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {waiting[0]} did not come")
        for other in waiting:
            store.set(store.get(f"ckpt/hello/{other}").decode(), token)
        time.sleep(0.05)
