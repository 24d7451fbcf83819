"""A sharded table, and its shards, as one rank sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ckpt.core.boxes import Box, Shape
from ckpt.tables.sharding import DATA_PARALLEL


class LocalShard(NamedTuple):
    """A box of a tensor, and this rank's memory for it."""

    box: Box
    tensor: torch.Tensor

    @staticmethod
    def at(offsets: Any, tensor: torch.Tensor) -> "LocalShard":
        """Returns the shard that starts at these offsets of the whole tensor."""
        return LocalShard(Box(tuple(offsets), tuple(tensor.shape)), tensor.detach())


@dataclass(frozen=True)
class ShardedTable:
    """One table as one rank sees it.

    Attributes:
        name: The table's name in its collection.
        shape: The rows and columns of the whole table.
        dtype: The dtype of its weights.
        sharding: TorchRec's ParameterSharding, with global ranks.
        env: TorchRec's ShardingEnv.
        local_shards: This rank's shards, which are the kernels' own memory. A data-parallel table lists none.
        flush: Writes a UVM cache back to the table.
        purge: Empties that cache, after the table has changed.
    """

    name: str
    shape: Shape
    dtype: torch.dtype
    sharding: Any
    env: Any
    local_shards: list[LocalShard]
    flush: Callable[[], None] = lambda: None
    purge: Callable[[], None] = lambda: None

    @property
    def is_data_parallel(self) -> bool:
        return bool(self.sharding.sharding_type == DATA_PARALLEL)
