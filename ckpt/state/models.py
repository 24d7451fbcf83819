"""The sharded tables of a whole model, whichever sharder made them."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor

from ckpt.live.compat.torch_modules import walk
from ckpt.live.shards import local_shards
from ckpt.live.tables import ShardedTable, write_back
from ckpt.state.base import EmbeddingStateDictBase
from ckpt.state.compat.collisions import collision_modules, collision_sharding
from ckpt.state.compat.tables import is_collection, table_key, tables_of
from ckpt.state.layouts import emit
from ckpt.tables.keys import paired


def state_dict(model: nn.Module, *, layout: str | None = None) -> dict[str, Any]:
    """Returns `model.state_dict()` with every sharded table in one layout. It copies no table, and waits for no rank.

    Args:
        layout: "sharded" for ShardedTensors or "dtensor" for DTensors. By default, what TorchRec would choose.
    """
    state = model.state_dict()
    sharded = tables_by_key(model, state)
    write_back(sharded.values())
    if layout:
        sharded.update(id_maps_by_key(model, state))
    for key, table in sharded.items():
        if not table.is_data_parallel:
            state[key] = emit(table, layout)
    return state


def tables_in(module: nn.Module) -> dict[str, ShardedTable]:
    """Returns every sharded table in or below a module, by the path of its weight. It calls no `state_dict()`."""
    found = {}
    for prefix, child in walk(module):
        if isinstance(child, EmbeddingStateDictBase):
            for table in child.sharded_tables():
                found[prefix + child.table_key(table.name)] = table
        elif is_collection(child):
            for table in tables_of(child):
                found[prefix + table_key(child, table.name)] = table
    return found


def tables_by_key(model: nn.Module, state: Mapping[str, Any]) -> dict[str, ShardedTable]:
    """Returns the sharded tables of a model by their keys in its state dict."""
    tables = tables_in(model)
    return {key: tables[path] for path, key in paired(tables, state).items()}


def id_maps_by_key(model: nn.Module, state: Mapping[str, Any]) -> dict[str, ShardedTable]:
    """Returns the sharded buffers of managed-collision modules, which are cut by rows as their tables are."""
    buffers = {}
    for prefix, module in walk(model):
        for own_prefix, name, id_map in collision_modules(module):
            placed = collision_sharding(module, name)
            if placed is not None:
                buffers.update({prefix + own_prefix + buffer: (name, placed) for buffer in id_map.state_dict()})
    found = {}
    for path, key in paired(buffers, state).items():
        name, placed = buffers[path]
        if isinstance(state[key], ShardedTensor):
            found[key] = _as_table(name, state[key], *placed)
    return found


def _as_table(name: str, buffer: ShardedTensor, sharding: Any, env: Any) -> ShardedTable:
    """Describes a buffer that is on the ranks of a table with this ParameterSharding."""
    spec = type(sharding.sharding_spec)(buffer.metadata().shards_metadata)
    own_sharding = type(sharding)(sharding.sharding_type, sharding.compute_kernel, sharding.ranks, spec)
    return ShardedTable(name, tuple(buffer.size()), buffer.dtype, own_sharding, env, local_shards(buffer))
