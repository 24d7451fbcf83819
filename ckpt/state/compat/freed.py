"""Tells when TorchRec has taken a kernel's memory away for the middle of a step."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torchrec.distributed import batched_embedding_kernel

from ckpt.core.errors import UsageError
from ckpt.core.private import require_attributes
from ckpt.live.freed import freed_error, is_freed

_FULLY_SHARDED = tuple(  # from TorchRec 1.5 on
    getattr(batched_embedding_kernel, name)
    for name in ("ShardedBatchedFusedEmbeddingBag", "ShardedBatchedFusedEmbedding")
    if hasattr(batched_embedding_kernel, name)
)


def require_whole(kernel: Any) -> None:
    """Raises a UsageError unless the weights of one of a lookup's kernels are where training will next read them."""
    what = f"Table {kernel.config.embedding_tables[0].name!r}"
    if isinstance(kernel, _FULLY_SHARDED):
        require_attributes(kernel, "weights_sharded", feature="The 2D strategy FULLY_SHARDED", library="TorchRec")
        # The memory lasts until the forward pass is waited for, but the backward pass would undo a load even so.
        if kernel.weights_sharded:
            raise UsageError(
                f"{what} is in the middle of a step: under FULLY_SHARDED, its memory is freed from a forward pass in "
                "training mode until the backward pass. Save and load after backward(), and evaluate under "
                "model.eval()."
            )
    if _is_stashed(kernel.emb_module):
        raise freed_error(what)


def require_whole_kernels_of(weights: Sequence[torch.Tensor]) -> None:
    """Does what `require_whole` does for the FULLY_SHARDED kernels that these shards of a bare state dict lie in.

    No tensor leads back to its kernel, so the garbage collector is asked for the instances of their classes.
    """
    addresses = {weight.untyped_storage().data_ptr() for weight in weights if weight.numel()}
    if not addresses or not _FULLY_SHARDED:
        return
    for kernel in gc.get_referrers(*_FULLY_SHARDED):
        is_in_step = issubclass(type(kernel), _FULLY_SHARDED) and vars(kernel).get("weights_sharded")
        if is_in_step and kernel.emb_module.weights_dev.untyped_storage().data_ptr() in addresses:
            require_whole(kernel)


def _is_stashed(fbgemm_kernel: Any) -> bool:
    """Stashing frees a UVM cache or the weights, and leaves a copy on the host in the place of the latter."""
    for name in ("weights", "weights_dev", "weights_host", "weights_uvm", "lxu_cache_weights"):
        tensor = getattr(fbgemm_kernel, name, None)
        if tensor is not None and is_freed(tensor):
            return True
    weights = getattr(fbgemm_kernel, "weights_dev", None)
    if weights is None or not weights.numel():
        return False
    return bool(weights.device.type == "cpu" and fbgemm_kernel.current_device.type == "cuda")
