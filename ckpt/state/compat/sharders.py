"""What sharders and DMPCollection keep to themselves."""

import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, ShardedEmbeddingBagCollection
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.modules.embedding_configs import PoolingType
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.optim.optimizers import in_backward_optimizer_filter

from ckpt.core.errors import UsageError
from ckpt.core.private import lacking, require_attributes
from ckpt.state.compat.tables import key_value_tables, lookups_of
from ckpt.tables.sharding import DENSE

_SHARDERS = "A sharder of ckpt.modules"


class Groups(NamedTuple):
    """How a DMPCollection arranges the ranks for one module, under the names of its arguments."""

    sharding_group_size: int
    node_group_size: int | None
    use_inter_host_allreduce: bool


def groups_of(model: Any, path: str) -> Groups:
    """Returns the groups that a DMPCollection gives to the module at this path."""
    if not _takes(DMPCollection, "submodule_configs"):  # TorchRec 1.3 has the same groups for all modules
        env = _env_of(model)
        return Groups(env.world_size, env.node_group_size, env.use_inter_host_allreduce)
    require_attributes(model, "_ctxs", feature="save_plan", library="TorchRec")
    default, *by_module = model._ctxs
    context = next((context for context in by_module if path in context.plan.plan), default)
    return Groups(context.sharding_group_size, context.node_group_size, context.use_inter_host_allreduce)


def world_size_of(model: Any) -> int:
    """Returns the number of ranks that a DistributedModelParallel is sharded over."""
    return int(_env_of(model).world_size)


def _env_of(model: Any) -> Any:
    require_attributes(model, "_env", feature="save_plan", library="TorchRec")
    return model._env


def _takes(cls: Any, argument: str) -> bool:
    """Whether this release of TorchRec has a feature, by the public argument that asks for it."""
    return argument in inspect.signature(cls.__init__).parameters


def sharding_groups_2d() -> list[set[int]]:
    """Returns the global ranks of each 2D sharding group that this process has joined, even if its model is gone."""
    # DMPCollection calls this dimension of its device mesh "shard", and the mesh names the process group after it.
    require_attributes(distributed_c10d, "_world.pg_group_ranks", feature="save_plan of a bare plan", library="torch")
    ranks_by_group = distributed_c10d._world.pg_group_ranks
    groups = [set(ranks) for group, ranks in ranks_by_group.items() if _description(group) == "mesh_shard"]
    return [ranks for ranks in groups if len(ranks) < dist.get_world_size()]


def _description(group: Any) -> str:
    return group.group_desc if isinstance(group, dist.ProcessGroup) else ""  # one without this rank is a mere number


def collection_options(sharder: EmbeddingBagCollectionSharder) -> dict[str, Any]:
    """Returns the arguments that TorchRec's sharder passes on from itself to a sharded collection."""
    options = {"fused_params": sharder.fused_params, "qcomm_codecs_registry": sharder.qcomm_codecs_registry}
    require_attributes(ShardedEmbeddingBagCollection, "_initialize_torch_state", feature=_SHARDERS, library="TorchRec")
    if _takes(ShardedEmbeddingBagCollection, "sharded_module_order_overwrite"):  # from TorchRec 1.5 on
        require_attributes(sharder, "_sharded_module_order_overwrite", feature=_SHARDERS, library="TorchRec")
        options["sharded_module_order_overwrite"] = sharder._sharded_module_order_overwrite
    return options


def adopt_plumbing(outer: Any, collection: Any) -> None:
    """Gives a sharded module its collection's lists, where 2D `sync()` and the train pipelines look for them."""
    require_attributes(collection, "_lookups", "_input_dists", "_output_dists", feature=_SHARDERS, library="TorchRec")
    outer._lookups = collection._lookups
    outer._input_dists = collection._input_dists
    outer._output_dists = collection._output_dists


def divide_only_row_wise_means(collection: Any, configs: Sequence[Any]) -> None:
    """Keeps a sharded collection from dividing the outputs of its other tables by their bags' lengths.

    A table that is cut by rows pools its mean as a sum, which the collection then divides. TorchRec divides every
    feature that it has not listed as a sum, and it lists only those of tables that are cut by rows.
    """
    plan = collection.module_sharding_plan
    by_rows = [config for config in configs if plan[config.name].sharding_type in ("row_wise", "table_row_wise")]
    divided = [config.name for config in by_rows if config.pooling == PoolingType.MEAN]
    if not divided:
        return
    lookups = Counter(feature for config in configs for feature in config.feature_names)
    others = [feature for config in configs if config.name not in divided for feature in config.feature_names]
    shared = [feature for feature in others if lookups[feature] > 1]
    if shared:
        raise UsageError(
            f"Table {divided[0]!r} is cut by rows and pools by mean. Beside it, TorchRec gives wrong outputs for "
            f"{shared[0]!r}, which several tables look up. Shard {divided[0]!r} table-wise or column-wise."
        )
    require_attributes(collection, "_pooling_type_to_rs_features", feature=_SHARDERS, library="TorchRec")
    collection._pooling_type_to_rs_features[PoolingType.SUM.value] = others


class BareShardedBags(ShardedEmbeddingBagCollection):
    """TorchRec's sharded EmbeddingBagCollection with its parameters, but without its state-dict hooks."""

    def _initialize_torch_state(self, skip_registering: bool = False) -> None:
        if key_value_tables(self):  # only TorchRec's own hooks can take a snapshot of these
            super()._initialize_torch_state(skip_registering)
            return
        require_attributes(self, "_table_names", feature=_SHARDERS, library="TorchRec")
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
            if list(in_backward_optimizer_filter(iter([(name, weight)]))):
                raise lacking("TorchRec", f"{_SHARDERS} needs Parameter._in_backward_optimizers")
        return weight  # type: ignore[no-any-return]
