"""The sharders to give to DistributedModelParallel or DMPCollection."""

from typing import Any

from torchrec.distributed import sharding_plan

from ckpt.modules.ebc import EmbeddingBagCollectionSharder
from ckpt.modules.pea import PooledEmbeddingArchSharder
from ckpt.modules.quant_fp import QuantFeatureProcessedEmbeddingBagCollectionSharder
from ckpt.modules.vle import VariableLengthEmbeddingArchSharder


def get_default_sharders() -> list[Any]:
    """TorchRec's own list, with ours swapped in."""
    ours: list[Any] = [
        EmbeddingBagCollectionSharder(),
        PooledEmbeddingArchSharder(),
        VariableLengthEmbeddingArchSharder(),
        QuantFeatureProcessedEmbeddingBagCollectionSharder(),
    ]
    return list({sharder.module_type: sharder for sharder in [*sharding_plan.get_default_sharders(), *ours]}.values())
