"""TorchRec's EmbeddingBagCollection, sharded onto the base class."""

from collections.abc import Iterable
from typing import Any

import torch
from torchrec.distributed import embeddingbag

from ckpt.live.tables import ShardedTable
from ckpt.state.base import EmbeddingStateDictBase
from ckpt.state.compat.sharders import BareShardedBags, collection_options, divide_only_row_wise_means
from ckpt.state.compat.tables import key_value_tables, tables_of


class ShardedEmbeddingBagCollection(EmbeddingStateDictBase, BareShardedBags):
    """TorchRec's sharded collection, with the state dict of the base class."""

    def sharded_tables(self) -> Iterable[ShardedTable]:
        if key_value_tables(self):
            return []
        return tables_of(self)

    def table_key(self, name: str) -> str:
        return f"embedding_bags.{name}.weight"


class EmbeddingBagCollectionSharder(embeddingbag.EmbeddingBagCollectionSharder):
    """A drop-in for TorchRec's, with the same arguments and checkpoints.

    The outputs differ only where TorchRec's are wrong: beside a row-wise table that pools by mean.
    """

    def shard(
        self, module: Any, params: Any, env: Any, device: torch.device | None = None, module_fqn: str | None = None
    ) -> Any:
        options = collection_options(self)
        sharded = ShardedEmbeddingBagCollection(module, params, env, device=device, module_fqn=module_fqn, **options)
        divide_only_row_wise_means(sharded, module.embedding_bag_configs())
        return sharded

    @property
    def sharded_module_type(self) -> type[Any]:
        return ShardedEmbeddingBagCollection
