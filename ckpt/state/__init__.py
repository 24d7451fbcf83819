"""The state dict of a sharded embedding module, written once."""

from ckpt.state.compat.releases import require_torchrec

require_torchrec()  # before any import that another TorchRec, or none, would fail

from ckpt.live.shards import ShardedTable
from ckpt.state.base import EmbeddingStateDictBase
from ckpt.state.compat.tables import tables_of

__all__ = ["EmbeddingStateDictBase", "ShardedTable", "tables_of"]
