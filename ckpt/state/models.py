"""The sharded tables of a whole model, whichever sharder made them."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor

from ckpt.state import internals
from ckpt.state.base import EmbeddingStateDictBase
from ckpt.state.layouts import emit
from ckpt.state.shards import ShardedTable, local_shards
from ckpt.tables.keys import unwrapped


def state_dict(model: nn.Module, *, layout: str | None = None) -> dict[str, Any]:
    """`model.state_dict()` with every sharded table as a ShardedTensor ("sharded") or a DTensor ("dtensor").

    No table is copied, and no rank waits for another.
    """
    state = model.state_dict()
    sharded = {**tables_by_key(model, state), **(id_maps_by_key(model, state) if layout else {})}
    state.update({key: emit(table, layout) for key, table in sharded.items() if not table.is_data_parallel})
    return state


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its key prefixes. The wrappers override `named_modules`, each in its own way."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{prefix}{name}.")


def tables_by_key(model: nn.Module, state: Mapping[str, Any]) -> dict[str, ShardedTable]:
    found = {}
    for prefix, module in walk(model):
        if isinstance(module, EmbeddingStateDictBase):
            found.update({prefix + module.table_key(table.name): table for table in module.sharded_tables()})
        elif internals.is_collection(module):
            container = "embedding_bags" if hasattr(module, "embedding_bags") else "embeddings"
            found.update({f"{prefix}{container}.{t.name}.weight": t for t in internals.tables_of(module)})
    keys = {unwrapped(key): key for key in state}
    return {keys[unwrapped(path)]: table for path, table in found.items() if unwrapped(path) in keys}


def id_maps_by_key(model: nn.Module, state: Mapping[str, Any]) -> dict[str, ShardedTable]:
    """The buffers of managed-collision modules, which are cut by rows as their tables are."""
    found = {}
    sharded = {unwrapped(key): key for key, value in state.items() if isinstance(value, ShardedTensor)}
    for prefix, module in walk(model):
        for own_prefix, name, id_map in internals.collision_modules(module):
            keys = (sharded.get(unwrapped(prefix + own_prefix + buffer)) for buffer in id_map.state_dict())
            for key in filter(None, keys):
                if placed := internals.collision_sharding(module, name):
                    value, sharding = state[key], _with_shards(placed[0], state[key])
                    found[key] = ShardedTable(
                        name, tuple(value.size()), value.dtype, sharding, placed[1], local_shards(value)
                    )
    return found


def _with_shards(sharding: Any, buffer: ShardedTensor) -> Any:
    spec = type(sharding.sharding_spec)(buffer.metadata().shards_metadata)
    return type(sharding)(sharding.sharding_type, sharding.compute_kernel, sharding.ranks, spec)
