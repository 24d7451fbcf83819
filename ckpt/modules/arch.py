"""What PEA and VLE share: pooled tables under a name of their own, and a function that arranges the result."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection
from torchrec.distributed.embedding_types import ShardedEmbeddingModule
from torchrec.distributed.types import LazyAwaitable
from torchrec.modules.embedding_modules import EmbeddingBagCollectionInterface, get_embedding_names_by_table
from torchrec.optim.fused import FusedOptimizerModule

from ckpt.core.errors import UsageError
from ckpt.live.tables import ShardedTable
from ckpt.modules.ebc import EmbeddingBagCollectionSharder
from ckpt.state.base import EmbeddingStateDictBase
from ckpt.state.compat.sharders import adopt_plumbing
from ckpt.state.compat.tables import key_value_tables, tables_of

Arrange = Callable[[Any], Any]  # from a KeyedTensor of pooled features. It holds no tables, so sharding can free them.


def feature_widths(tables: Sequence[Any]) -> dict[str, int]:
    """Returns the widths by output name, which is `feature@table` for a feature that several tables look up."""
    for table in tables:
        table.feature_names = table.feature_names or [table.name]
    names = get_embedding_names_by_table(list(tables))
    widths = {}
    for table, output_names in zip(tables, names):
        for name in output_names:
            widths[name] = table.embedding_dim
    return widths


def _check_batches(features: Any) -> None:
    if features.variable_stride_per_key() and features.inverse_indices_or_none() is None:
        raise UsageError("Features with batches of different sizes need inverse_indices, to line their rows up again.")


class PooledArch(EmbeddingBagCollectionInterface):
    """An EmbeddingBagCollection whose pooled result is passed through `arrange`.

    Attributes:
        container: the first segment of the tables' keys in the state dict.
    """

    container: ClassVar[str]

    def __init__(self, tables: Sequence[Any], arrange: Arrange, is_weighted: bool, device: torch.device | None) -> None:
        super().__init__()
        self.arrange = arrange
        if device is not None:
            device = torch.device(device)
        # The collection is not made a child, since that would put its name into the keys.
        self.__dict__["bags"] = EmbeddingBagCollection(list(tables), is_weighted, device)
        self.add_module(self.container, self.bags.embedding_bags)

    def forward(self, features: Any) -> Any:
        _check_batches(features)
        return self.arrange(self.bags(features))

    def embedding_bag_configs(self) -> list[Any]:
        return list(self.bags.embedding_bag_configs())

    def is_weighted(self) -> bool:
        return bool(self.bags.is_weighted())

    def reset_parameters(self) -> None:
        for table in self.embedding_bag_configs():
            table.init_fn(self.bags.embedding_bags[table.name].weight)


class _Arranged(LazyAwaitable):
    """Waits for the all-to-all only when the result is first used, so dense layers can overlap it."""

    def __init__(self, pooled: Any, arrange: Arrange) -> None:
        super().__init__()
        self._pooled, self._arrange = pooled, arrange

    def _wait_impl(self) -> Any:
        return self._arrange(self._pooled.wait())

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self.keys()))

    def __len__(self) -> int:
        return len(self.keys())

    def __bool__(self) -> bool:
        return True


class ShardedPooledArch(EmbeddingStateDictBase, ShardedEmbeddingModule, FusedOptimizerModule):
    """Delegates to a sharded EmbeddingBagCollection that it neither inherits from nor has as a child.

    DMPCollection assigns modules to sharding groups by `isinstance` and by walking children. Either relation would
    let it take these tables for a plain collection's, and `sync()` would average shards that are not replicas.
    """

    bags: Any

    def __init__(self, module: PooledArch, bags: Any) -> None:
        super().__init__(bags.qcomm_codecs_registry)
        self.__dict__["bags"] = bags
        self._container = module.container
        self._arrange = module.arrange
        self._unsharded_type = type(module)
        self.add_module(self._container, bags.embedding_bags)
        adopt_plumbing(self, bags)
        for _, optimizer in bags.fused_optimizer.optimizers:
            optimizer.params = {self.table_key(key.split(".")[1]): weight for key, weight in optimizer.params.items()}
        self._keep_weights(module)

    def sharded_tables(self) -> Iterable[ShardedTable]:
        return tables_of(self.bags)

    def table_key(self, name: str) -> str:
        return f"{self._container}.{name}.weight"

    def _keep_weights(self, module: PooledArch) -> None:
        """Takes over the weights of the unsharded module, unless they are on the meta device."""
        real = {key: weight for key, weight in module.state_dict().items() if not weight.is_meta}
        self.load_state_dict(real, strict=False)
        for table in self.sharded_tables():
            key = self.table_key(table.name)
            if table.is_data_parallel and key in real:
                group = table.env.process_group  # ranks may have been seeded differently
                dist.broadcast(self.get_parameter(key).detach(), dist.get_global_rank(group, 0), group)

    def create_context(self) -> Any:
        return self.bags.create_context()

    def input_dist(self, ctx: Any, features: Any) -> Any:
        _check_batches(features)
        return self.bags.input_dist(ctx, features)

    def compute(self, ctx: Any, dist_input: Any) -> Any:
        return self.bags.compute(ctx, dist_input)

    def output_dist(self, ctx: Any, output: Any) -> Any:
        return _Arranged(self.bags.output_dist(ctx, output), self._arrange)

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Any:
        return _Arranged(self.bags.compute_and_output_dist(ctx, input), self._arrange)

    @property
    def fused_optimizer(self) -> Any:
        return self.bags.fused_optimizer

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return self._unsharded_type


class PooledArchSharder(EmbeddingBagCollectionSharder):
    """A subclass names its module and its own sharded class, by which DMPCollection tells modules apart."""

    def shard(
        self, module: Any, params: Any, env: Any, device: torch.device | None = None, module_fqn: str | None = None
    ) -> Any:
        bags = super().shard(module.bags, params, env, device, module_fqn)
        names = key_value_tables(bags)
        if names:
            raise UsageError(f"{type(module).__name__} cannot hold the virtual or SSD table {names[0]!r}.")
        return self.sharded_module_type(module, bags)

    def shardable_parameters(self, module: PooledArch) -> Any:
        return super().shardable_parameters(module.bags)
