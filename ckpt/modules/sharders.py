"""The sharders to give to DistributedModelParallel or DMPCollection."""

from typing import Any

from torchrec.distributed import sharding_plan

from ckpt.modules.ebc import EmbeddingBagCollectionSharder
from ckpt.modules.pea import PooledEmbeddingArchSharder
from ckpt.modules.quant_fp import QuantFeatureProcessedEmbeddingBagCollectionSharder
from ckpt.modules.vle import VariableLengthEmbeddingArchSharder


def get_default_sharders() -> list[Any]:
    """Returns TorchRec's default sharders, with ours added or in their place."""
    ours: list[Any] = [
        EmbeddingBagCollectionSharder(),
        PooledEmbeddingArchSharder(),
        VariableLengthEmbeddingArchSharder(),
        QuantFeatureProcessedEmbeddingBagCollectionSharder(),
    ]
    by_module = {}
    for sharder in [*sharding_plan.get_default_sharders(), *ours]:
        by_module[sharder.module_type] = sharder
    return list(by_module.values())
