"""From a checkpoint to TorchRec's quantized, sharded inference model."""

from ckpt.state.compat.releases import importing_torchrec

with importing_torchrec():
    from ckpt.serving.loading import load_model
    from ckpt.serving.updating import update_model

__all__ = ["load_model", "update_model"]
