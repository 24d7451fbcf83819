"""PooledEmbeddingArch: pooled features, stacked in named groups."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ckpt.core.errors import UsageError, suggestion
from ckpt.modules.arch import PooledArch, PooledArchSharder, ShardedPooledArch, feature_widths


class PooledEmbeddingArch(PooledArch):
    """Pools features, and returns a tensor of the shape [batch, features, dim] for each group.

    Args:
        tables: the EmbeddingBagConfigs.
        groups: each group's features, in stacking order. A feature may be in several.
        is_weighted: whether the input has a weight for each id.
    """

    container = "embedding_modules"

    def __init__(
        self,
        tables: Sequence[Any],
        groups: Mapping[str, Sequence[str]],
        *,
        is_weighted: bool = False,
        device: torch.device | None = None,
    ) -> None:
        widths = feature_widths(tables)
        for group, features in groups.items():
            unknown = [name for name in features if name not in widths]
            if unknown:
                raise UsageError(
                    f"No table has the feature {unknown[0]!r} of {group!r}.{suggestion(unknown[0], widths)}"
                )
            if len({widths[name] for name in features}) != 1:
                found = {name: widths[name] for name in features}
                raise UsageError(f"Group {group!r} needs at least one feature, all of one width, but has {found}.")
        listed = {group: list(features) for group, features in groups.items()}
        super().__init__(tables, functools.partial(_stack, listed), is_weighted, device)


def _stack(groups: dict[str, list[str]], pooled: Any) -> dict[str, torch.Tensor]:
    by_name = pooled.to_dict()
    return {group: torch.stack([by_name[name] for name in features], dim=1) for group, features in groups.items()}


class ShardedPooledEmbeddingArch(ShardedPooledArch):
    """A PooledEmbeddingArch whose tables are spread over ranks."""


class PooledEmbeddingArchSharder(PooledArchSharder):
    """Shards a PooledEmbeddingArch, with EmbeddingBagCollectionSharder's arguments."""

    module_type = PooledEmbeddingArch
    sharded_module_type = ShardedPooledEmbeddingArch
