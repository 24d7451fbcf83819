"""Teams of several processes. Below the training layer, only this module and their channel need torch."""

import atexit
import os
import pickle
import secrets
import time
import weakref
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_process_group_store

from ckpt.core.arrays import BYTE, Array
from ckpt.core.errors import UsageError
from ckpt.engine.ranks.gloo_channel import GlooChannel
from ckpt.engine.ranks.team import RankLostError, Team, rank_lost
from ckpt.engine.ranks.waiting import WaitWatch
from ckpt.storage.open_files import make_room_for

_OFFLINE_TIMEOUT = timedelta(hours=12)  # one worker may have far more to do than the others
_JOIN_SECONDS = 900

_Transfer = tuple[str, Array, int]  # "send" or "recv", the bytes, and the other rank

_open_teams: weakref.WeakSet["GlooTeam"] = weakref.WeakSet()


class GlooTeam(Team):
    """The ranks of a process group, which must all make it at the same point.

    It has gloo connections of its own, so it never queues between a model's collectives and takes no GPU memory. They
    are not made with `new_group`, which the ranks outside the group would have to call too.

    Args:
        process_group: By default the whole world.
        timeout: How long a rank waits for another. Once they have met, one that dies is noticed at once.
        logs_waits: Whether a rank that waits long says for which others.
    """

    def __init__(
        self, process_group: Any = None, timeout: timedelta = _OFFLINE_TIMEOUT, *, logs_waits: bool = False
    ) -> None:
        group: Any = process_group or dist.group.WORLD
        self.process_group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self._timeout = timeout
        self._gloo: Any = None
        make_room_for(self.size)
        try:
            store = own_store(group, "team")
        except RuntimeError as error:
            raise self._not_connected(error) from error
        self._watch = WaitWatch(store, self.rank, self.size)
        weakref.finalize(self, self._watch.stop)
        if logs_waits:
            self._watch.start()
        try:
            with self._watch.waiting():
                self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        except RuntimeError as error:
            self.close()
            raise self._not_connected(error) from error
        _open_teams.add(self)

    @property
    def is_closed(self) -> bool:
        return self._gloo is None

    @property
    def waited_seconds(self) -> float:
        return self._watch.seconds

    def forget_waits(self) -> None:
        """Counts `waited_seconds` from now on."""
        self._watch.seconds = 0.0

    def close(self) -> None:
        """Ends the connections and joins gloo's threads. Ranks that wait for this one get an error."""
        self._gloo = None
        self._watch.stop()

    def open_channel(self) -> GlooChannel:
        """Returns a new channel between the same ranks, which its caller closes. Every rank must call it."""
        self.run_on_all(lambda: make_room_for(GlooChannel.SOCKETS_PER_RANK * self.size))
        try:
            return GlooChannel(own_store(self.process_group, "channel"), self.rank, self.size, self._timeout)
        except RuntimeError as error:
            raise self._not_connected(error) from error

    def gather(self, item: Any) -> list[Any]:
        if self.rank == 0:
            with self._watch.waiting():
                return [item, *(self._receive_object(rank) for rank in range(1, self.size))]
        self._send_object(item, 0)
        return []

    def scatter(self, items: list[Any]) -> Any:
        # A rank that dies now does not keep the answer from the others. It is missed at the next exchange.
        if self.rank != 0:
            item = self._receive_object(0)
            self._try(("send", np.zeros(1, BYTE), 0))
            self._watch.round += 1
            return item
        for rank in range(1, self.size):
            for array in _as_message(items[rank]):
                self._try(("send", array, rank))
        for rank in range(1, self.size):  # if this process ended at once, it could cut off an answer on its way
            self._try(("recv", np.zeros(1, BYTE), rank))
        self._watch.round += 1
        return items[0]

    def send(self, array: Array, rank: int) -> None:
        self._transfer(("send", array, rank))

    def receive(self, array: Array, rank: int) -> None:
        self._transfer(("recv", array, rank))

    def send_and_receive(self, sent: Array, to_rank: int, received: Array, from_rank: int) -> None:
        transfers = [("recv", received, from_rank), ("send", sent, to_rank)]
        self._transfer(*(transfer for transfer in transfers if transfer[1].size))

    def _send_object(self, item: Any, rank: int) -> None:
        for array in _as_message(item):
            self.send(array, rank)

    def _receive_object(self, rank: int) -> Any:
        size = np.zeros(1, np.int64)
        self.receive(size, rank)
        payload = np.empty(size[0], BYTE)
        self.receive(payload, rank)
        return pickle.loads(payload.data)

    def _transfer(self, *transfers: _Transfer) -> None:
        failure = self._try(*transfers)
        if failure:
            self.close()
            raise rank_lost("Another rank", "make this call", failure, self._timeout)

    def _try(self, *transfers: _Transfer) -> str | None:
        """Returns a failure as text, since an exception's frames would keep the connections open."""
        if self._gloo is None:
            return "the connections are closed"
        try:
            works = [getattr(self._gloo, name)([torch.from_numpy(array)], rank, 0) for name, array, rank in transfers]
            with self._watch.waiting():
                for work in works:
                    work.wait(self._timeout)
        except RuntimeError as error:
            return str(error)
        return None

    def _not_connected(self, cause: RuntimeError) -> RankLostError:
        return RankLostError(
            f"The ranks could not connect to each other ({cause}). Checkpoints use gloo, also in a job on NCCL. "
            f"{_interface_advice()} Every rank must also make this call within {self._timeout}."
        )


def _interface_advice() -> str:
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    now = f"it is {interface!r} here" if interface else "without it, gloo goes by the host's name"
    return f"Set GLOO_SOCKET_IFNAME to a network interface on which the hosts reach each other; {now}."


def own_store(group: Any, purpose: str) -> Any:
    """Returns an empty part of a group's store. It is the same on all ranks that have asked equally often."""
    store = _get_process_group_store(group)  # torch 2.8 has no `group.get_group_store()`
    number = store.add(f"ckpt/{purpose}/count/{dist.get_rank()}", 1)
    return dist.PrefixStore(f"ckpt/{purpose}/{dist.get_global_rank(group, 0)}/{number}", store)


def _as_message(item: Any) -> tuple[Array, Array]:
    """Returns the size of an object's pickle, and the pickle."""
    payload = np.frombuffer(bytearray(pickle.dumps(item, pickle.HIGHEST_PROTOCOL)), BYTE)
    return np.array([payload.size], np.int64), payload


@atexit.register
def _close_teams() -> None:
    """A gloo thread that lets go of a tensor while the interpreter ends would abort the process."""
    for team in list(_open_teams):
        team.close()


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
            raise RankLostError(f"The workers could not meet ({error}). {_interface_advice()}") from error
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
