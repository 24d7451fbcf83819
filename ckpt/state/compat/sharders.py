"""What sharders and DMPCollection keep to themselves."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.distributed_c10d import _world
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, ShardedEmbeddingBagCollection
from torchrec.optim.fused import EmptyFusedOptimizer

from ckpt.state.compat.tables import key_value_tables, lookups_of
from ckpt.tables.sharding import DENSE


class Groups(NamedTuple):
    """How a DMPCollection arranges the ranks for one module, under the names of its arguments."""

    sharding_group_size: int
    node_group_size: int | None
    use_inter_host_allreduce: bool


def groups_of(model: Any, path: str) -> Groups:
    """Returns the groups that a DMPCollection gives to the module at this path."""
    if not hasattr(model, "_ctxs"):  # TorchRec 1.3 has the same groups for all modules
        env = model._env
        return Groups(env.world_size, env.node_group_size, env.use_inter_host_allreduce)
    default, *by_module = model._ctxs
    context = next((context for context in by_module if path in context.plan.plan), default)
    return Groups(context.sharding_group_size, context.node_group_size, context.use_inter_host_allreduce)


def world_size_of(model: Any) -> int:
    """Returns the number of ranks that a DistributedModelParallel is sharded over."""
    return int(model._env.world_size)


def sharding_groups_2d() -> list[set[int]]:
    """Returns the global ranks of each 2D sharding group that this process has joined, even if its model is gone."""
    # DMPCollection calls this dimension of its device mesh "shard", and the mesh names the process group after it.
    groups = [set(ranks) for group, ranks in _world.pg_group_ranks.items() if _description(group) == "mesh_shard"]
    return [ranks for ranks in groups if len(ranks) < dist.get_world_size()]


def _description(group: Any) -> str:
    return getattr(group, "group_desc", "")  # a group that this rank is not in is a mere number


def collection_options(sharder: EmbeddingBagCollectionSharder) -> dict[str, Any]:
    """Returns the arguments that TorchRec's sharder passes on from itself to a sharded collection."""
    options = {"fused_params": sharder.fused_params, "qcomm_codecs_registry": sharder.qcomm_codecs_registry}
    if hasattr(sharder, "_sharded_module_order_overwrite"):  # from TorchRec 1.5 on
        options["sharded_module_order_overwrite"] = sharder._sharded_module_order_overwrite
    return options


def adopt_plumbing(outer: Any, collection: Any) -> None:
    """Gives a sharded module its collection's lists, where 2D `sync()` and the train pipelines look for them."""
    outer._lookups = collection._lookups
    outer._input_dists = collection._input_dists
    outer._output_dists = collection._output_dists


class BareShardedBags(ShardedEmbeddingBagCollection):
    """TorchRec's sharded EmbeddingBagCollection with its parameters, but without its state-dict hooks."""

    def _initialize_torch_state(self, skip_registering: bool = False) -> None:
        if key_value_tables(self):  # only TorchRec's own hooks can take a snapshot of these
            super()._initialize_torch_state(skip_registering)
            return
        weights = {}
        for lookup in lookups_of(self):
            weights.update(lookup.named_parameters_by_table())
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
