"""TorchRec's managed-collision modules."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torchrec.distributed.mc_modules import ShardedManagedCollisionCollection
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    LRU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from ckpt.core.private import require_attributes
from ckpt.live.framework import Routing

# What an MCH module remembers of its last steps, with the values that a new one has. No state dict holds these.
_NO_HISTORY = {
    "_current_iter": -1,
    "_last_eviction_iter": -1,
    "_input_history_buffer_size": -1,
    "_current_history_buffer_offset": 0,
    "_evicted": False,
}


def collision_modules(module: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Yields the key prefix, table name and module of each id map of a managed-collision collection."""
    if isinstance(module, (ManagedCollisionCollection, ShardedManagedCollisionCollection)):
        _require(module, "_managed_collision_modules")
    for name, child in getattr(module, "_managed_collision_modules", {}).items():
        if isinstance(child, MCHManagedCollisionModule):
            _require(child, "_eviction_policy", *_NO_HISTORY)
        yield f"_managed_collision_modules.{name}.", name, child


def collision_sharding(module: nn.Module, table: str) -> tuple[Any, Any] | None:
    """Returns the ParameterSharding and the ShardingEnv that an id map follows, or None if it is not sharded."""
    if not isinstance(module, ShardedManagedCollisionCollection):
        return None
    _require(module, "_table_name_to_parameter_sharding", "_env")
    return module._table_name_to_parameter_sharding[table], module._env


def routing_of(id_map: Any) -> Routing:
    """Returns the routing of one of the `collision_modules`."""
    policy = getattr(id_map, "_eviction_policy", None)
    if isinstance(policy, (DistanceLFU_EvictionPolicy, LRU_EvictionPolicy)):
        _require(policy, "_decay_exponent")
    exponent = getattr(policy, "_decay_exponent", 1.0)
    return Routing(int(id_map.input_size()), float(exponent), int(id_map.buckets()))


def forget_history(id_map: Any) -> None:
    """Resets the step count and the ids seen since the last eviction, which TorchRec's load would keep."""
    if isinstance(id_map, MCHManagedCollisionModule):
        for name, value in _NO_HISTORY.items():
            setattr(id_map, name, value)


def _require(owner: object, *names: str) -> None:
    require_attributes(owner, *names, feature="Saving or loading managed-collision tables", library="TorchRec")
