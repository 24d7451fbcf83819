"""Every use of TorchRec's private attributes. When TorchRec changes, this is the file to read. Written for 1.8."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, ShardedEmbeddingBagCollection
from torchrec.distributed.mc_modules import ShardedManagedCollisionCollection
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.modules.embedding_configs import data_type_to_dtype
from torchrec.modules.mc_modules import MCHManagedCollisionModule
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, OptimizerWrapper

from ckpt.state.shards import LocalShard, ShardedTable
from ckpt.tables.sharding import DATA_PARALLEL, DENSE, UNMOVABLE_KERNELS


def _lookups(collection: Any) -> list[Any]:
    """Data-parallel tables sit in a DistributedDataParallel of their own."""
    return [lookup.module if isinstance(lookup, DistributedDataParallel) else lookup for lookup in collection._lookups]


def is_collection(module: nn.Module) -> bool:
    """A sharded EmbeddingBagCollection or EmbeddingCollection."""
    return hasattr(module, "module_sharding_plan") and hasattr(module, "_table_name_to_config")


def key_value_tables(collection: Any) -> list[str]:
    """Tables whose rows are not in a tensor: virtual, SSD, or on a custom kernel."""
    return [
        name
        for name, config in collection._table_name_to_config.items()
        if config.use_virtual_table or collection.module_sharding_plan[name].compute_kernel in UNMOVABLE_KERNELS
    ]


def tables_of(collection: Any) -> list[ShardedTable]:
    """The tables of a sharded EmbeddingBagCollection or EmbeddingCollection, read off its kernels."""
    plan, skipped = collection.module_sharding_plan, key_value_tables(collection)
    shards: dict[str, list[LocalShard]] = {name: [] for name in plan if name not in skipped}
    kernels: dict[str, Any] = {}
    for kernel in (kernel for lookup in _lookups(collection) for kernel in lookup._emb_modules):
        tables = kernel.config.embedding_tables
        if tables[0].name in shards and plan[tables[0].name].sharding_type != DATA_PARALLEL:
            for table, weight in zip(tables, kernel.split_embedding_weights()):
                shards[table.name].append(LocalShard.at(table.local_metadata.shard_offsets, weight))
                kernels[table.name] = kernel
    return [
        ShardedTable(
            name,
            (config.num_embeddings, config.embedding_dim),
            # The dense kernel keeps fp32, whatever the config says.
            torch.float32 if plan[name].compute_kernel == DENSE else data_type_to_dtype(config.data_type),
            plan[name],
            collection._env,
            shards[name],
            *((kernels[name].flush, kernels[name].purge) if name in kernels else ()),
        )
        for name, config in collection._table_name_to_config.items()
        if name in shards
    ]


def load_without_tables(model: nn.Module, collections: Iterable[nn.Module], state: Mapping[str, Any]) -> None:
    """For tables that were filled in place. EmbeddingCollection's own hook would insist on finding each of them."""
    own_hooks = [(collection, collection._load_state_dict_pre_hooks) for collection in collections]
    for collection, hooks in own_hooks:
        kept = (item for item in hooks.items() if getattr(item[1], "__name__", "") != "_pre_load_state_dict_hook")
        collection._load_state_dict_pre_hooks = OrderedDict(kept)
    try:
        model.load_state_dict(state, strict=False)
    finally:
        for collection, hooks in own_hooks:
            collection._load_state_dict_pre_hooks = hooks


def collision_modules(module: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """The key prefix, table name and module of each id map in a managed-collision collection, sharded or not."""
    for name, child in getattr(module, "_managed_collision_modules", {}).items():
        yield f"_managed_collision_modules.{name}.", name, child


def collision_sharding(module: nn.Module, table: str) -> tuple[Any, Any] | None:
    """The ParameterSharding and the ShardingEnv that an id map follows."""
    if not isinstance(module, ShardedManagedCollisionCollection):
        return None
    return module._table_name_to_parameter_sharding[table], module._env


class Routing(NamedTuple):
    """What decides where an id goes and when it is evicted. No state dict holds it."""

    input_hash_size: int
    decay_exponent: float
    buckets: int


def routing_of(id_map: Any) -> Routing:
    exponent = getattr(getattr(id_map, "_eviction_policy", None), "_decay_exponent", 1.0)
    return Routing(int(id_map.input_size()), float(exponent), int(id_map.buckets()))


def forget_history(id_map: Any) -> None:
    """TorchRec's load keeps the step count and the ids seen since the last eviction, which belong to another past."""
    if isinstance(id_map, MCHManagedCollisionModule):
        id_map._current_iter = id_map._last_eviction_iter = id_map._input_history_buffer_size = -1
        id_map._current_history_buffer_offset, id_map._evicted = 0, False


def context_of(model: Any, path: str) -> Any:
    """The group that a DMPCollection gives to the module at this path."""
    return next((ctx for ctx in model._submodule_ctxs if path in ctx.plan.plan), model._default_ctx)


def module_order(sharder: EmbeddingBagCollectionSharder) -> Any:
    return sharder._sharded_module_order_overwrite


def adopt_plumbing(outer: Any, collection: Any) -> None:
    """2D `sync()` and the train pipelines look for these lists on a sharded module."""
    outer._lookups, outer._input_dists = collection._lookups, collection._input_dists
    outer._output_dists = collection._output_dists


class BareShardedBags(ShardedEmbeddingBagCollection):
    """TorchRec's sharded EmbeddingBagCollection with its parameters, but without its state-dict hooks."""

    def _initialize_torch_state(self, skip_registering: bool = False) -> None:
        if key_value_tables(self):  # only TorchRec's own hooks can take a snapshot of these
            super()._initialize_torch_state(skip_registering)
            return
        weights = {name: weight for lookup in _lookups(self) for name, weight in lookup.named_parameters_by_table()}
        self.embedding_bags = nn.ModuleDict({name: nn.Module() for name in self._table_names})
        for name, holder in self.embedding_bags.items():
            holder.register_parameter("weight", weights[name] if name in weights else self._placeholder(name))
        self.reset_parameters()

    def _placeholder(self, name: str) -> nn.Parameter:
        """Gives a rank without a shard the same parameter names as the others."""
        weight: Any = nn.Parameter(torch.empty(0))
        if self.module_sharding_plan[name].compute_kernel != DENSE:
            weight._in_backward_optimizers = [EmptyFusedOptimizer()]  # keeps it out of the dense optimizer
        return weight  # type: ignore[no-any-return]


def optimizer_parts(optimizer: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A KeyedOptimizer and all that it combines or wraps, innermost first, each with the prefix of its names."""
    if isinstance(optimizer, CombinedOptimizer):
        for name, inner in optimizer.optimizers:
            yield from optimizer_parts(inner, f"{prefix}{name}." if name else prefix)
        return
    if isinstance(optimizer, OptimizerWrapper):
        yield from optimizer_parts(optimizer._optimizer, prefix)
    yield prefix, optimizer


def wrapped_optimizer(optimizer: Any) -> Any:
    """The torch optimizer inside a KeyedOptimizerWrapper."""
    return getattr(optimizer, "_optimizer", optimizer)


def kernel_settings(optimizer: Any) -> dict[str, Any]:
    """What a fused optimizer's kernel knows and no state dict holds. Adam's bias correction depends on the step."""
    kernel = getattr(optimizer, "_emb_module", None)
    if not hasattr(kernel, "iter_cpu"):
        return {}
    return {"lr": kernel.get_learning_rate(), "step": int(kernel.iter.item())}  # type: ignore[union-attr]


def restore_kernel(optimizer: Any, settings: dict[str, Any]) -> None:
    kernel: Any = getattr(optimizer, "_emb_module", None)
    if hasattr(kernel, "iter_cpu"):
        kernel.set_learning_rate(settings.get("lr", optimizer.param_groups[0]["lr"]))
        if "step" in settings:  # `set_optimizer_step` misses the copy that a kernel computes with
            kernel.iter.fill_(settings["step"])
            kernel.iter_cpu.fill_(settings["step"])


def queued_batches(pipeline: Any) -> int | None:
    if hasattr(pipeline, "_stage_outputs"):
        return sum(output is not None and output[0] is not None for output in pipeline._stage_outputs)
    return len(pipeline.batches) if hasattr(pipeline, "batches") else None


def attachments(pipeline: Any) -> list[Any]:
    """Whatever has replaced the sharded modules' `forward`: the pipeline itself, or its stages' SparseDataDistUtil."""
    stages = getattr(pipeline, "_pipeline_stages", None)
    owners = [getattr(stage.runnable, "__self__", None) for stage in stages] if stages else [pipeline]
    return [owner for owner in dict.fromkeys(owners) if hasattr(owner, "_pipelined_modules")]


def detach(owner: Any) -> Callable[[], None]:
    """Returns the function that puts back exactly what `owner.detach()` takes away.

    TorchRec's own way back traces the model again and sends a batch again, and the util takes it only at its next
    batch, which is too late for one that it has already handed out.
    """
    flag = "_model_attached" if hasattr(owner, "attach") else "initialized"
    if not getattr(owner, flag):
        return lambda: None
    modules = list(owner._pipelined_modules)
    input_dists = [d for module in modules for child in module.modules() for d in getattr(child, "_input_dists", ())]
    forwards = [(item, item.forward) for item in (*modules, *(d._dist for d in input_dists if hasattr(d, "_dist")))]
    hooks = owner.fwd_hook.hooks_dict_ref() if hasattr(owner, "fwd_hook") else {}
    own_hook = {owner.fwd_hook.id: hooks[owner.fwd_hook.id]} if hooks else {}
    model = owner.detach()
    was_pipelined = [module.is_pipelined for module in modules]
    for module in modules:  # feature processors would otherwise count on the pipeline to prepare their input
        module.is_pipelined = False

    def attach() -> None:
        for item, forward in forwards:
            item.forward = forward
        for module, value in zip(modules, was_pipelined):
            module.is_pipelined = value
        inner = model.module if isinstance(model, DistributedModelParallel) else model
        for postproc in owner._pipelined_postprocs:
            inner.set_submodule(postproc.fqn, postproc)
        hooks.update(own_hook)
        setattr(owner, flag, True)

    return attach


def sharding_strategy(module: nn.Module) -> Any:
    env = getattr(getattr(module, "bags", module), "_env", None)
    return getattr(env, "sharding_strategy", None)


def tables_and_processors(module: Any) -> tuple[Any, Any]:
    """The plain collection that is, or lies inside, an unsharded module; and its feature processors, if any."""
    if hasattr(module, "_feature_processors"):
        return module._embedding_bag_collection, module._feature_processors
    return getattr(module, "bags", module), None


def materialize(model: nn.Module, device: torch.device) -> None:
    """`to_empty` for what is on the meta device, and `to` for the rest."""
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device))


def quantized_shards(module: Any) -> Iterator[tuple[str, tuple[int, int], tuple[torch.Tensor, ...]]]:
    """Each shard's table, its first row and column, and the kernel's own memory for its bytes, scales and biases."""
    configs = module.tbes_configs() if hasattr(module, "tbes_configs") else dict.fromkeys(module._emb_modules)
    for kernel, config in configs.items():
        for index, parts in enumerate(kernel.split_embedding_weights_with_scale_bias(split_scale_bias_mode=2)):
            table = config.embedding_tables[index] if config else None
            row, column = table.local_metadata.shard_offsets if table else (0, 0)
            yield kernel.embedding_specs[index][0], (row, column), parts
