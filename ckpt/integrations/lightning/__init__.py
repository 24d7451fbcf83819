"""A strategy and a module for Lightning jobs with sharded TorchRec models."""

from ckpt.core.private import importing_from

with importing_from("torch", "torchrec", "lightning", feature="ckpt.integrations.lightning"):
    from ckpt.integrations.lightning.module import TorchRecModule
    from ckpt.integrations.lightning.strategy import TorchRecStrategy

__all__ = ["TorchRecModule", "TorchRecStrategy"]
