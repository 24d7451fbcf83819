"""TorchRec's quantized inference modules."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def tables_and_processors(module: Any) -> tuple[Any, Any]:
    """Returns the plain collection that is or lies in an unsharded module, and its feature processors, if any."""
    if hasattr(module, "_feature_processors"):
        return module._embedding_bag_collection, module._feature_processors
    return getattr(module, "_embedding_module", getattr(module, "bags", module)), None


def materialize(model: nn.Module, device: torch.device) -> None:
    """Moves a model to a device, as `to_empty` does for meta tensors and as `to` does for the rest."""
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device))


def quantized_shards(module: Any) -> Iterator[tuple[str, tuple[int, int], tuple[torch.Tensor, ...]]]:
    """Yields each shard's table, first row and column, and the kernel's memory for its bytes, scales and biases."""
    configs = module.tbes_configs() if hasattr(module, "tbes_configs") else dict.fromkeys(module._emb_modules)
    for kernel, config in configs.items():
        for index, parts in enumerate(kernel.split_embedding_weights_with_scale_bias(split_scale_bias_mode=2)):
            table = config.embedding_tables[index] if config else None
            row, column = table.local_metadata.shard_offsets if table else (0, 0)
            yield kernel.embedding_specs[index][0], (row, column), parts


def processor_copies(module: Any) -> list[nn.Module]:
    """Returns the feature processors that a quantized module calls, if it has any."""
    if hasattr(module, "feature_processors_per_rank"):
        return list(module.feature_processors_per_rank)
    return [module.feature_processor] if hasattr(module, "feature_processor") else []
