"""From a checkpoint to TorchRec's quantized, sharded inference model."""

import ckpt.state  # noqa: F401  (it checks TorchRec before anything here imports that)
from ckpt.serving.loading import load_model
from ckpt.serving.updating import update_model

__all__ = ["load_model", "update_model"]
