"""TorchRec's quantized inference modules."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torchrec.distributed.quant_embeddingbag import ShardedQuantFeatureProcessedEmbeddingBagCollection
from torchrec.distributed.types import ShardedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.quant import embedding_modules as quant

from ckpt.core.private import require_attributes


def tables_and_processors(module: Any) -> tuple[Any, Any]:
    """Returns the plain collection that is or lies in an unsharded module, and its feature processors, if any."""
    if isinstance(module, FeatureProcessedEmbeddingBagCollection):
        require_for_serving(module, "_embedding_bag_collection", "_feature_processors")
        return module._embedding_bag_collection, module._feature_processors
    if isinstance(module, BaseManagedCollisionEmbeddingCollection):
        require_for_serving(module, "_embedding_module")
        return module._embedding_module, None
    return getattr(module, "bags", module), None


def materialize(model: nn.Module, device: torch.device) -> None:
    """Moves a model to a device, as `to_empty` does for meta tensors and as `to` does for the rest."""
    require_attributes(model, "_apply", feature="Serving", library="torch")
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device))


def view_with(model: nn.Module, modules: Mapping[str, nn.Module]) -> nn.Module:
    """Returns the model as it would be with other modules at these paths. It shares all else, and changes nothing."""
    if not modules or "" in modules:
        return modules.get("", model)
    require_attributes(model, "_modules", feature="Updating a served model", library="torch")
    children = dict(model._modules)
    for name, child in children.items():
        below = {path.partition(".")[2]: module for path, module in modules.items() if path.partition(".")[0] == name}
        if child is not None:
            children[name] = view_with(child, below)
    view = object.__new__(type(model))  # `copy.copy` would run the class's own pickling, which may refuse
    vars(view).update(vars(model), _modules=children)
    return view


def quantized_shards(module: Any) -> Iterator[tuple[str, tuple[int, int], tuple[torch.Tensor, ...]]]:
    """Yields each shard's table, first row and column, and the kernel's memory for its bytes, scales and biases."""
    for kernel, config in _kernels_of(module).items():
        for index, parts in enumerate(kernel.split_embedding_weights_with_scale_bias(split_scale_bias_mode=2)):
            table = config.embedding_tables[index] if config else None
            row, column = table.local_metadata.shard_offsets if table else (0, 0)
            yield kernel.embedding_specs[index][0], (row, column), parts


def empty_caches(module: Any) -> None:
    """Makes a quantized module's kernels forget the rows in their UVM caches, which they never write back."""
    for kernel in _kernels_of(module):
        require_attributes(kernel, "reset_cache_states", feature="Updating a served model", library="FBGEMM")
        kernel.reset_cache_states()


def _kernels_of(module: Any) -> dict[Any, Any]:
    """Returns a quantized module's kernels, each with its config if the module is sharded."""
    if isinstance(module, ShardedModule):
        require_for_serving(module, "tbes_configs")
        return dict(module.tbes_configs())
    require_for_serving(module, "_emb_modules")
    return dict.fromkeys(module._emb_modules)


def processor_copies(module: Any) -> list[nn.Module]:
    """Returns the feature processors that a quantized module calls, if it has any."""
    if isinstance(module, ShardedQuantFeatureProcessedEmbeddingBagCollection):
        require_for_serving(module, "feature_processors_per_rank")
        return list(module.feature_processors_per_rank)
    if isinstance(module, quant.FeatureProcessedEmbeddingBagCollection):
        require_for_serving(module, "feature_processor")
        return [module.feature_processor]
    return []


def require_for_serving(owner: object, *names: str) -> None:
    """Refuses to serve a model if one of TorchRec's objects lacks one of these attributes."""
    require_attributes(owner, *names, feature="Serving", library="TorchRec")
