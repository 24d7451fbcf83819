"""The ranks of TorchRec's `ShardingEnv`, in 1D and in 2D."""

from typing import Any

from torchrec.distributed.types import ShardingEnv2D

from ckpt.core.topology import Topology


def sharding_group(env: Any) -> Any:
    """Returns the process group that holds one copy of a table. In 2D, `env.process_group` is the whole world."""
    return env.sharding_pg if isinstance(env, ShardingEnv2D) else env.process_group


def topology_of(env: Any, local_size: int) -> Topology:
    """Returns the topology of a ShardingEnv whose hosts have `local_size` ranks each."""
    is_2d = isinstance(env, ShardingEnv2D)
    node_size = local_size
    if is_2d and env.node_group_size:
        node_size = env.node_group_size
    has_nodes = node_size < env.world_size and env.world_size % node_size == 0
    return Topology(
        env.global_world_size if is_2d else env.world_size,
        sharding_group_size=env.world_size if is_2d else None,
        node_size=node_size if has_nodes else None,
        inter_host=is_2d and env.use_inter_host_allreduce,
    )
