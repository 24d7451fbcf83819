"""Embedding modules on the state-dict base class, and their sharders.

PooledEmbeddingArch and VariableLengthEmbeddingArch are this project's own. TorchRec mentions modules of these names
but does not publish them, and no compatibility with those is claimed.
"""

from ckpt.state.compat.releases import importing_torchrec

with importing_torchrec():
    from ckpt.modules.ebc import EmbeddingBagCollectionSharder
    from ckpt.modules.pea import PooledEmbeddingArch, PooledEmbeddingArchSharder
    from ckpt.modules.sharders import get_default_sharders
    from ckpt.modules.vle import VariableLengthEmbeddingArch, VariableLengthEmbeddingArchSharder

__all__ = [
    "EmbeddingBagCollectionSharder",
    "PooledEmbeddingArch",
    "PooledEmbeddingArchSharder",
    "VariableLengthEmbeddingArch",
    "VariableLengthEmbeddingArchSharder",
    "get_default_sharders",
]
