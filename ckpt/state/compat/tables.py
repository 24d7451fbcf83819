"""The tables of TorchRec's sharded collections."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.modules.embedding_configs import data_type_to_dtype

from ckpt.core.private import require_attributes
from ckpt.live.compat.torch_modules import walk
from ckpt.live.tables import LocalShard, ShardedTable
from ckpt.state.compat.caches import KernelCache, cache_of
from ckpt.state.compat.freed import require_whole
from ckpt.tables.sharding import DATA_PARALLEL, DENSE, UNMOVABLE_KERNELS


def lookups_of(collection: Any) -> list[Any]:
    """Returns a collection's lookups. That of the data-parallel tables sits in a DistributedDataParallel."""
    _require(collection, "_lookups")
    return [lookup.module if isinstance(lookup, DistributedDataParallel) else lookup for lookup in collection._lookups]


def is_collection(module: nn.Module) -> bool:
    """Returns whether a module is a sharded EmbeddingBagCollection or EmbeddingCollection."""
    return isinstance(module, (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection))


def key_value_tables(collection: Any) -> list[str]:
    """Returns the names of the tables whose rows are not in a tensor: virtual, SSD, or on a custom kernel."""
    _require(collection, "_table_name_to_config", "module_sharding_plan")
    return [
        name
        for name, config in collection._table_name_to_config.items()
        if config.use_virtual_table or collection.module_sharding_plan[name].compute_kernel in UNMOVABLE_KERNELS
    ]


def tables_of(collection: Any) -> list[ShardedTable]:
    """Returns the tables of a sharded EmbeddingBagCollection or EmbeddingCollection, except key-value tables."""
    _require(collection, "_env", "_pre_load_state_dict_hook")
    skipped = key_value_tables(collection)
    plan = collection.module_sharding_plan
    shards: dict[str, list[LocalShard]] = {name: [] for name in plan if name not in skipped}
    caches: dict[str, KernelCache] = {}
    for lookup in lookups_of(collection):
        _require(lookup, "_emb_modules")
        for kernel in lookup._emb_modules:
            configs = kernel.config.embedding_tables
            if configs[0].name not in shards or plan[configs[0].name].sharding_type == DATA_PARALLEL:
                continue
            require_whole(kernel)
            cache = cache_of(kernel)
            for config, weight in zip(configs, kernel.split_embedding_weights()):
                shards[config.name].append(LocalShard.at(config.local_metadata.shard_offsets, weight))
                if cache:
                    caches[config.name] = cache

    tables = []
    for name, config in collection._table_name_to_config.items():
        if name not in shards:
            continue
        # The dense kernel keeps fp32, whatever the config says.
        dtype = torch.float32 if plan[name].compute_kernel == DENSE else data_type_to_dtype(config.data_type)
        shape = (config.num_embeddings, config.embedding_dim)
        table = ShardedTable(name, shape, dtype, plan[name], collection._env, shards[name])
        if name in caches:
            table = replace(table, flush=caches[name].flush, purge=caches[name].purge)
        tables.append(table)
    return tables


def caches_in(module: nn.Module) -> list[KernelCache]:
    """Returns the caches of all kernels in or below a sharded module."""
    children = (getattr(child, "bags", child) for _, child in walk(module))  # PEA and VLE hide their collection
    kernels = []
    for collection in filter(is_collection, children):
        for lookup in lookups_of(collection):
            _require(lookup, "_emb_modules")
            kernels += lookup._emb_modules
    return list(filter(None, map(cache_of, kernels)))


def table_key(collection: nn.Module, name: str) -> str:
    """Returns a table's key within the state dict of a sharded collection."""
    container = "embedding_bags" if hasattr(collection, "embedding_bags") else "embeddings"
    return f"{container}.{name}.weight"


def _require(owner: object, *names: str) -> None:
    require_attributes(owner, *names, feature="Saving or loading sharded tables", library="TorchRec")
