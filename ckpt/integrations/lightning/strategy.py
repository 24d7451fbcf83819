"""`TorchRecStrategy`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import move_data_to_device
from torch.optim import Optimizer

from ckpt.core.errors import UsageError, some
from ckpt.formats.codecs.unpickle import Allow
from ckpt.integrations.checkpoints import FrameworkCheckpoints, forget_listings
from ckpt.integrations.lightning import layout
from ckpt.integrations.lightning.sharding import is_sharded, unsynchronized_parameters
from ckpt.storage.location import PathLike


class TorchRecStrategy(DDPStrategy):
    """A Lightning strategy for a model that is sharded in `configure_model`. All ranks save and load together.

    Each checkpoint is a folder, and loads on any number of ranks. Other keywords go to Lightning's `DDPStrategy`.

    Args:
        async_save: whether training goes on while the checkpoints of `ModelCheckpoint` are written.
        allow: classes, or their dotted names, that hyperparameters and callbacks may hold beyond the built-in list.
    """

    def __init__(self, *, async_save: bool = False, allow: Allow = (), **kwargs: Any) -> None:
        if kwargs.get("start_method", "popen") != "popen":
            raise UsageError("Leave out start_method: the others would bring back only rank 0's shards after training.")
        super().__init__(**kwargs)
        self._async_save = async_save
        self._checkpoints = FrameworkCheckpoints(allow=allow)
        self._weights_given_to_hooks: dict[str, Any] = {}

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def setup(self, trainer: Trainer) -> None:
        """DDP's own would wrap the model again to train, and copy rank 0's shards over the others' to evaluate."""
        if self._async_save:
            for callback in _model_checkpoints(trainer):
                vars(callback)["file_exists"] = partial(self._exists_after_waiting, callback)
        if not is_sharded(self._module):
            super().setup(trainer)
            return
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self._module)
        self.precision_plugin.convert_module(self._module)
        self.model_to_device()
        if is_fitting:
            self._require_synchronized()
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _exists_after_waiting(self, callback: ModelCheckpoint, filepath: str, trainer: Trainer) -> bool:
        """Stands in for the callback's `file_exists`, or it would reuse the name of a save that has no folder yet."""
        self._checkpoints.wait()
        forget_listings(filepath)
        return type(callback).file_exists(callback, filepath, trainer)

    def _require_synchronized(self) -> None:
        names = unsynchronized_parameters(self._module)
        if names and self.world_size > 1:
            raise UsageError(
                f"Each rank would train its own copy of {some(names)}. "
                "Move them into the module that DistributedModelParallel wraps."
            )

    def teardown(self) -> None:
        """Waits for the background save. A sharded model stays on its device: a move would part it from its kernels."""
        for callback in _model_checkpoints(self._module.trainer) if self.lightning_module is not None else ():
            vars(callback).pop("file_exists", None)
        try:
            self._checkpoints.close()
        finally:
            if self.lightning_module is None or not is_sharded(self.lightning_module):
                super().teardown()
            else:
                assert self.accelerator is not None
                self.precision_plugin.teardown()
                self.accelerator.teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        weights = super().lightning_module_state_dict()
        self._weights_given_to_hooks = dict(weights)
        return weights

    def _hooks_have_changed(self, weights: Mapping[str, Any]) -> bool:
        """Whether `on_save_checkpoint` or `on_load_checkpoint` has added, removed or replaced an entry."""
        given = self._weights_given_to_hooks
        self._weights_given_to_hooks = {}
        return weights.keys() != given.keys() or any(weights[key] is not given[key] for key in given)

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        """Returns the optimizer itself, since the state dict of a TorchRec optimizer lacks its learning rates."""
        return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        """Every rank must call it. That is why a `CheckpointIO` would not do: Lightning calls one on rank 0 alone."""
        if storage_options is not None:
            raise UsageError("TorchRecStrategy takes no storage_options. Set up the store in the environment.")
        checkpoint = dict(checkpoint)
        if not self._hooks_have_changed(checkpoint[layout.WEIGHTS]):
            checkpoint[layout.WEIGHTS] = self._module  # it also knows how its tables are sharded
        # A metric that is logged without `sync_dist` gives each rank other scores and paths. Rank 0's count.
        if "callbacks" in checkpoint:
            checkpoint["callbacks"] = self.broadcast(move_data_to_device(checkpoint["callbacks"], "cpu"))
        path, in_background = self.broadcast((filepath, self._may_save_in_background(str(filepath))))
        self._checkpoints.save(path, layout.state_to_save(checkpoint), in_background=in_background)

    def _may_save_in_background(self, path: str) -> bool:
        """Only a save of `ModelCheckpoint` may. Other callers, such as SLURM's requeue, count on a finished one.

        So does `save_last="link"`, which points `last.ckpt` at the new checkpoint at once.
        """
        trainer = self._module.trainer
        if not self._async_save or trainer.state.stopped:
            return False
        return any(
            path in (*callback.best_k_models, callback.best_model_path, callback.last_model_path)
            for callback in _model_checkpoints(trainer)
            if callback.save_last != "link"
        )

    def remove_checkpoint(self, filepath: PathLike) -> None:
        if self.is_global_zero:
            self._checkpoints.remove(filepath)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True  # only then are there optimizers to load into

    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        """Loads the model and the optimizers in place. No pickle is ever run, whatever `weights_only` says."""
        is_fitting = self._module.trainer.state.fn == TrainerFn.FITTING
        checkpoint = layout.load_checkpoint(
            self._checkpoints,
            self.broadcast(checkpoint_path),
            module=self._module,
            optimizers=self.optimizers if is_fitting else (),
            strict=self._module.strict_loading,
        )
        return {**checkpoint, layout.WEIGHTS: self.lightning_module_state_dict()}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._hooks_have_changed(checkpoint[layout.WEIGHTS]):
            super().load_model_state_dict(checkpoint, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """`load_checkpoint` has done so."""


def _model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
