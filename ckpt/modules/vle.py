"""VariableLengthEmbeddingArch: pooled features of different widths."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torchrec import KeyedTensor

from ckpt.core.errors import UsageError, suggestion
from ckpt.modules.arch import PooledArch, PooledArchSharder, ShardedPooledArch, feature_widths


class VariableLengthEmbeddingArch(PooledArch):
    """Pools features, and returns a KeyedTensor in which each may have fewer columns than its table.

    Batches may differ in size by feature (VBE), given `inverse_indices` as TorchRec requires.

    Args:
        tables: the EmbeddingBagConfigs.
        feature_dims: how many leading columns each feature keeps. By default all.
        is_weighted: whether the input has a weight for each id.
    """

    container = "embedding_tables"

    def __init__(
        self,
        tables: Sequence[Any],
        feature_dims: Mapping[str, int] | None = None,
        *,
        is_weighted: bool = False,
        device: torch.device | None = None,
    ) -> None:
        widths = feature_widths(tables)
        kept = dict(widths)
        for feature, dim in (feature_dims or {}).items():
            names = [name for name in widths if feature in (name, name.partition("@")[0])]
            if not names:
                raise UsageError(f"No table has the feature {feature!r}.{suggestion(feature, widths)}")
            limit = min(widths[name] for name in names)
            if not 0 < dim <= limit:
                raise UsageError(f"feature_dims[{feature!r}] is {dim}, but must be between 1 and its table's {limit}.")
            kept.update(dict.fromkeys(names, dim))
        super().__init__(tables, functools.partial(_trim, kept), is_weighted, device)


def _trim(widths: dict[str, int], pooled: Any) -> Any:
    by_name = pooled.to_dict()
    values = torch.cat([by_name[name][:, :width] for name, width in widths.items()], dim=1)
    return KeyedTensor(list(widths), list(widths.values()), values)


class ShardedVariableLengthEmbeddingArch(ShardedPooledArch):
    """A VariableLengthEmbeddingArch whose tables are spread over ranks."""


class VariableLengthEmbeddingArchSharder(PooledArchSharder):
    """Shards a VariableLengthEmbeddingArch, with EmbeddingBagCollectionSharder's arguments."""

    module_type = VariableLengthEmbeddingArch
    sharded_module_type = ShardedVariableLengthEmbeddingArch
