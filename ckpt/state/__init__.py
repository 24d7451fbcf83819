"""All that saving and loading know of TorchRec, and the state dict of a sharded embedding module, written once."""

from ckpt.state.compat.releases import importing_torchrec

with importing_torchrec():
    import ckpt.state.framework
    import ckpt.state.pipelines  # noqa: F401  (imported here, so that a name which TorchRec lacks is reported)
    from ckpt.live.tables import ShardedTable
    from ckpt.state.base import EmbeddingStateDictBase
    from ckpt.state.compat.tables import tables_of

__all__ = ["EmbeddingStateDictBase", "ShardedTable", "tables_of"]
