"""Refuses a save that some disk has no room for, before any rank has written a byte."""

from collections.abc import Sequence
from typing import NamedTuple

from ckpt.commit.room import require_free
from ckpt.training.saving.plan import SavePlan


class Demand(NamedTuple):
    """What one rank is about to write.

    Attributes:
        hosts: those that get it, beginning with its own. All ranks of a shared root are on host 0.
        place: names the folder on its own host.
        free: the room there, if the store tells that.
    """

    nbytes: int
    hosts: Sequence[int]
    place: str
    free: int | None

    @staticmethod
    def of(plan: SavePlan, nbytes: int, rank: int) -> "Demand":
        folder = plan.own_folder
        free = folder.store.free_bytes(folder.path)
        if plan.on_hosts is None:
            return Demand(nbytes, [0], str(folder), free)
        return Demand(nbytes, plan.on_hosts.holders, f"{folder} on the host of rank {rank}", free)


def require_room_for(demands: Sequence[Demand]) -> None:
    """Runs on rank 0. The steps that the save will push out make no room, since they stay until its commit."""
    needed: dict[int, int] = {}
    for demand in demands:
        for host in demand.hosts:
            needed[host] = needed.get(host, 0) + demand.nbytes
    first_on_host = {demand.hosts[0]: demand for demand in reversed(demands)}
    for host, demand in sorted(first_on_host.items()):
        require_free(demand.place, needed[host], demand.free)
