"""The ranks of a training job as a team."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ckpt.core.errors import CheckpointError
from ckpt.core.topology import Topology
from ckpt.engine.team import Team

_TIMEOUT = timedelta(hours=2)  # one rank may write for far longer than the others; a dead one is noticed at once
_teams: dict[str, "RankTeam"] = {}


class RankTeam(Team):
    """Has gloo groups of its own, so it never queues between the model's collectives and takes no GPU memory."""

    def __init__(self) -> None:
        self.rank, self.size, self.world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
        self._group: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self._replica_groups: dict[tuple[int, bool], Any] = {}

    def gather(self, item: Any) -> list[Any]:
        items: list[Any] = [None] * self.size if self.rank == 0 else []
        self._call(dist.gather_object, item, items or None)
        return items

    def scatter(self, items: list[Any]) -> Any:
        mine = [None]
        self._call(dist.scatter_object_list, mine, items if self.rank == 0 else None)
        return mine[0]

    def replica_group(self, topology: Topology) -> Any:
        """The ranks that hold the same shards as this one. The first call for a topology is collective."""
        name = topology.group_size, topology.inter_host
        if name not in self._replica_groups:
            replicas = range(topology.replicas)
            groups = [[topology.global_rank(rank, r) for r in replicas] for rank in range(topology.group_size)]
            self._replica_groups[name] = dist.new_subgroups_by_enumeration(groups, _TIMEOUT, "gloo")[0]
        return self._replica_groups[name]

    def _call(self, collective: Any, *args: Any) -> None:
        try:
            collective(*args, group=self._group)
        except RuntimeError as error:
            message = f"Another rank has died or did not make this call ({error}). The last checkpoint is unharmed."
            raise CheckpointError(message) from error


def team_for(purpose: str, collective: bool) -> Team:
    """Saves may run in the background during a load, so each purpose has its own."""
    if not collective or not dist.is_initialized() or dist.get_world_size() == 1:
        return Team()
    if purpose not in _teams or _teams[purpose].world is not dist.group.WORLD:
        _teams[purpose] = RankTeam()
    return _teams[purpose]
