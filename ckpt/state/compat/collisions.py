"""TorchRec's managed-collision modules."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torchrec.distributed.mc_modules import ShardedManagedCollisionCollection
from torchrec.modules.mc_modules import MCHManagedCollisionModule


def collision_modules(module: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Yields the key prefix, table name and module of each id map of a managed-collision collection."""
    for name, child in getattr(module, "_managed_collision_modules", {}).items():
        yield f"_managed_collision_modules.{name}.", name, child


def collision_sharding(module: nn.Module, table: str) -> tuple[Any, Any] | None:
    """Returns the ParameterSharding and the ShardingEnv that an id map follows, or None if it is not sharded."""
    if not isinstance(module, ShardedManagedCollisionCollection):
        return None
    return module._table_name_to_parameter_sharding[table], module._env


class Routing(NamedTuple):
    """What decides where an id goes and when it is evicted. No state dict holds it."""

    input_hash_size: int
    decay_exponent: float
    buckets: int


def routing_of(id_map: Any) -> Routing:
    """Returns the routing of a managed-collision module."""
    exponent = getattr(getattr(id_map, "_eviction_policy", None), "_decay_exponent", 1.0)
    return Routing(int(id_map.input_size()), float(exponent), int(id_map.buckets()))


def forget_history(id_map: Any) -> None:
    """Resets the step count and the ids seen since the last eviction, which TorchRec's load would keep."""
    if isinstance(id_map, MCHManagedCollisionModule):
        id_map._current_iter = -1
        id_map._last_eviction_iter = -1
        id_map._input_history_buffer_size = -1
        id_map._current_history_buffer_offset = 0
        id_map._evicted = False
