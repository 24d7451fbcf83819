"""`TorchRecModule`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.saving import _load_state, load_hparams_from_tags_csv, load_hparams_from_yaml
from torch.nn.modules.module import _IncompatibleKeys

from ckpt.core.errors import UsageError
from ckpt.formats.codecs.unpickle import Allow
from ckpt.integrations.checkpoints import FrameworkCheckpoints
from ckpt.integrations.lightning import layout
from ckpt.integrations.lightning.sharding import is_sharded
from ckpt.storage.location import PathLike, locate


@dataclass(frozen=True)
class _UnreadWeights:
    """Stands in for the state dict until the module exists, so that each rank reads only its own shards."""

    path: PathLike
    allow: Allow


class TorchRecModule(LightningModule):
    """A `LightningModule` whose `load_from_checkpoint` also opens the folders that `TorchRecStrategy` writes.

    That method takes Lightning's arguments, and `allow`. It builds the module from the saved hyperparameters, calls
    `configure_model`, and loads the weights. If the module is then sharded, every rank must call it.
    """

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        allow: Allow = (),
        **kwargs: Any,
    ) -> Any:
        if _is_file(checkpoint_path):
            load_file = super().load_from_checkpoint
            return load_file(checkpoint_path, map_location, hparams_file, strict, weights_only=weights_only, **kwargs)
        if not isinstance(map_location, (str, torch.device, type(None))):
            raise UsageError(f"For {checkpoint_path}, map_location must be a device, such as 'cpu', or None.")

        with FrameworkCheckpoints(collective=False, allow=allow) as checkpoints:
            checkpoint = layout.load_checkpoint(checkpoints, checkpoint_path)
        saved = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
        hyperparameters = saved if hparams_file is None else _read_hyperparameters(hparams_file)
        checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] = {**hyperparameters, **kwargs}
        checkpoint[layout.WEIGHTS] = _UnreadWeights(checkpoint_path, allow)
        module: Any = _load_state(cls, checkpoint, strict=strict, **kwargs)
        return module if map_location is None or is_sharded(module) else module.to(map_location)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if not isinstance(state_dict, _UnreadWeights):
            return super().load_state_dict(state_dict, strict=strict, assign=assign)
        with FrameworkCheckpoints(collective=is_sharded(self), allow=state_dict.allow) as checkpoints:
            checkpoints.load(state_dict.path, {layout.WEIGHTS: self}, strict=strict)
        return _IncompatibleKeys([], [])  # the load has warned of them


def _is_file(checkpoint: Any) -> bool:
    """Whether it is something that Lightning opens by itself: a file, an open file or a web address."""
    if not isinstance(checkpoint, (str, os.PathLike)) or str(checkpoint).startswith(("http://", "https://")):
        return True
    info = locate(checkpoint).info()
    return info is not None and not info.is_folder


def _read_hyperparameters(file: PathLike) -> dict[str, Any]:
    read = load_hparams_from_tags_csv if str(file).lower().endswith(".csv") else load_hparams_from_yaml
    return read(str(file))
