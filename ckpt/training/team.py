"""The ranks of a training job as a team."""

from typing import Any

import torch.distributed as dist

from ckpt.core.topology import Topology
from ckpt.engine.gloo_team import TIMEOUT, GlooTeam
from ckpt.engine.team import Team

_teams: dict[str, "RankTeam"] = {}


class RankTeam(GlooTeam):
    def __init__(self) -> None:
        super().__init__()
        self.world = dist.group.WORLD

    def replica_group(self, topology: Topology) -> Any:
        """The ranks that hold the same shards as this one. The first call for a topology is collective."""
        name = topology.group_size, topology.inter_host
        if name not in self._groups:
            replicas = range(topology.replicas)
            groups = [[topology.global_rank(rank, r) for r in replicas] for rank in range(topology.group_size)]
            self._groups[name] = dist.new_subgroups_by_enumeration(groups, TIMEOUT, "gloo")[0]
        return self._groups[name]


def team_for(purpose: str, collective: bool) -> Team:
    """Saves may run in the background during a load, so each purpose has its own."""
    if not collective or not dist.is_initialized() or dist.get_world_size() == 1:
        return Team()
    if purpose not in _teams or _teams[purpose].world is not dist.group.WORLD:
        _teams[purpose] = RankTeam()
    return _teams[purpose]
