"""TorchRec's managed-collision modules, for inference."""

from typing import Any

import torch
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.quant import embedding_modules as quant

from ckpt.state.compat.inference import require_for_serving


def id_maps_of(module: Any) -> Any:
    """Returns the ManagedCollisionCollection of an unsharded float module, or None."""
    if not isinstance(module, BaseManagedCollisionEmbeddingCollection):
        return None
    require_for_serving(module, "_managed_collision_collection")
    require_for_serving(module._managed_collision_collection, "_managed_collision_modules", "_embedding_configs")
    return module._managed_collision_collection


def prepare_id_maps(id_maps: Any, device: torch.device) -> None:
    """Makes each id map anew on a device, since it has tensors that no state dict holds, and ends its training."""
    modules = id_maps._managed_collision_modules
    for name, id_map in modules.items():
        if id_map.device != device:
            size = id_map.output_size()
            modules[name] = id_map.rebuild_with_output_id_range((0, size), [0, size], device)
        modules[name].reset_inference_mode()


def is_only_for_training(key: str) -> bool:
    """Whether a saved key is one of those that an id map gives up when it ends its training."""
    return key.endswith(("._hash_zch_metadata", "._scalar_logger._scalar_logger_steps"))


def quantized_with_id_maps(id_maps: Any, tables: list[Any], is_weighted: bool | None, **options: Any) -> Any:
    """Returns TorchRec's quantized managed-collision module, or None if this release has none for these tables.

    Args:
        is_weighted: None for sequence embeddings.
    """
    id_maps._embedding_configs = tables  # the module insists that they are equal
    if is_weighted is None:
        return quant.QuantManagedCollisionEmbeddingCollection(tables, managed_collision_collection=id_maps, **options)
    pooled = getattr(quant, "QuantManagedCollisionEmbeddingBagCollection", None)
    return pooled and pooled(tables, is_weighted, managed_collision_collection=id_maps, **options)
