"""`TorchRecSaver`: torchtnt's checkpoints, through `ckpt`."""

import posixpath
from collections.abc import Iterable
from typing import Any

from ckpt.core.private import importing_from

with importing_from("torch", "torchtnt", feature="ckpt.integrations.torchtnt"):
    import torch.distributed as dist
    from torchtnt.framework.callbacks._checkpoint_utils import _prepare_app_state, _prepare_app_state_for_restore
    from torchtnt.framework.callbacks.base_checkpointer import BaseCheckpointer
    from torchtnt.framework.callbacks.checkpointer_types import RestoreOptions
    from torchtnt.framework.state import EntryPoint, State
    from torchtnt.framework.unit import AppStateMixin
    from torchtnt.utils.checkpoint import BestCheckpointConfig, CheckpointManager, CheckpointPath
    from torchtnt.utils.rank_zero_log import rank_zero_warn
    from torchtnt.utils.stateful import Stateful

from ckpt.formats.codecs.unpickle import Allow
from ckpt.integrations.checkpoints import FrameworkCheckpoints, forget_listings
from ckpt.training.data_position import DataPosition
from ckpt.training.per_rank import PerRank

__all__ = ["TorchRecSaver"]

_DATALOADER = "train_dataloader"
_STOCK_ROOT = "app_state"  # torchtnt's `DistributedCheckpointSaver` puts everything under this name


class TorchRecSaver(BaseCheckpointer):
    """A torchtnt callback in place of `DistributedCheckpointSaver`. Its checkpoints load on any number of ranks.

    Restore with `restore`, `restore_from_latest` or `restore_from_best`, as with torchtnt's own savers. They take
    `allow` too. The arguments that are not listed here are those of torchtnt's `BaseCheckpointer`.

    Args:
        async_checkpoint: whether training goes on while a checkpoint is written.
        allow: classes, or their dotted names, that plain values may hold beyond the built-in list.
    """

    metadata_fname = ".metadata"  # torchtnt passes over a folder without it, and it is written last

    def __init__(
        self,
        dirpath: str,
        *,
        save_every_n_train_steps: int | None = None,
        save_every_n_epochs: int | None = None,
        save_every_n_eval_epochs: int | None = None,
        keep_last_n_checkpoints: int | None = None,
        best_checkpoint_config: BestCheckpointConfig | None = None,
        process_group: dist.ProcessGroup | None = None,
        async_checkpoint: bool = False,
        allow: Allow = (),
    ) -> None:
        forget_listings(dirpath)
        super().__init__(
            str(dirpath),
            save_every_n_train_steps=save_every_n_train_steps,
            save_every_n_epochs=save_every_n_epochs,
            save_every_n_eval_epochs=save_every_n_eval_epochs,
            keep_last_n_checkpoints=keep_last_n_checkpoints,
            best_checkpoint_config=best_checkpoint_config,
            process_group=process_group,
        )
        self._async_checkpoint = async_checkpoint
        self._checkpoints = FrameworkCheckpoints(process_group=process_group, allow=allow)
        self._checkpoint_manager = _PatientManager(
            self._checkpoints,
            dirpath=self.dirpath,
            best_checkpoint_config=best_checkpoint_config,
            keep_last_n_checkpoints=keep_last_n_checkpoints,
            metadata_fname=self.metadata_fname,
            process_group=self._process_group,
        )

    def _checkpoint_impl(self, state: State, unit: AppStateMixin, *, checkpoint_path: str, hook: str) -> bool:
        app_state = _prepare_app_state(unit)
        is_within_epoch = hook in ("on_train_step_end", "on_eval_epoch_end") and _has_begun_epoch(unit)
        if is_within_epoch and state.train_state and isinstance(state.train_state.dataloader, Stateful):
            app_state[_DATALOADER] = _per_rank(state.train_state.dataloader)
        self._checkpoints.save(checkpoint_path, app_state, in_background=self._async_checkpoint)
        return True

    def _does_checkpoint_exist(
        self, checkpoint_path: CheckpointPath, process_group: dist.ProcessGroup | None = None
    ) -> bool:
        self._checkpoints.wait()  # the background save may be writing this very checkpoint
        forget_listings(self.dirpath)
        return super()._does_checkpoint_exist(checkpoint_path, process_group)

    def on_train_end(self, state: State, unit: Any) -> None:
        super().on_train_end(state, unit)
        self._checkpoints.close()

    def on_eval_end(self, state: State, unit: Any) -> None:
        if state.entry_point is EntryPoint.EVALUATE:
            self._checkpoints.close()

    def on_exception(self, state: State, unit: Any, exc: BaseException) -> None:
        self._checkpoints.close()

    @staticmethod
    def restore(
        path: str,
        unit: AppStateMixin,
        *,
        train_dataloader: Iterable[Any] | None = None,
        process_group: dist.ProcessGroup | None = None,
        restore_options: RestoreOptions | None = None,
        allow: Allow = (),
        listed_in: str | None = None,
    ) -> None:
        """Loads a checkpoint of this class, or of `DistributedCheckpointSaver`, into a unit. Every rank must call it.

        `listed_in` is the folder in which torchtnt has found `path`. Its listing drops the scheme of a URL.
        """
        if listed_in:
            path = _path_in(listed_in, path)
        options = restore_options or RestoreOptions()
        app_state = _prepare_app_state_for_restore(unit, options)
        with FrameworkCheckpoints(process_group=process_group, allow=allow) as checkpoints:
            saved = checkpoints.names(path)
            is_stock = saved == {_STOCK_ROOT}
            if is_stock:
                saved = checkpoints.names(path, under=_STOCK_ROOT)
            for name in {"eval_progress", "predict_progress"} - saved:
                app_state.pop(name, None)  # a unit that only trains has neither
            if _DATALOADER in saved and isinstance(train_dataloader, Stateful):
                app_state[_DATALOADER] = train_dataloader if is_stock else _per_rank(train_dataloader)
            checkpoints.load(path, {_STOCK_ROOT: app_state} if is_stock else app_state, strict=options.strict)
        if train_dataloader is not None and _DATALOADER not in app_state and _has_begun_epoch(unit):
            rank_zero_warn(f"The position of train_dataloader is not restored from {path}, so its epoch starts again.")

    @classmethod
    def restore_from_latest(cls, dirpath: str, *args: Any, **kwargs: Any) -> bool:
        forget_listings(dirpath)
        return super().restore_from_latest(str(dirpath), *args, listed_in=str(dirpath), **kwargs)

    @classmethod
    def restore_from_best(cls, dirpath: str, *args: Any, **kwargs: Any) -> bool:
        forget_listings(dirpath)
        return super().restore_from_best(str(dirpath), *args, listed_in=str(dirpath), **kwargs)


class _PatientManager(CheckpointManager):
    """Chooses the checkpoints that stay as torchtnt does, but removes none before the new one is complete."""

    def __init__(self, checkpoints: FrameworkCheckpoints, **options: Any) -> None:
        super().__init__(**options)
        self._checkpoints = checkpoints

    def append_checkpoint(self, ckpt: CheckpointPath) -> None:
        # A job that went back saves a name again. Listed twice, the new checkpoint would be removed as the old one.
        self._ckpt_paths = [known for known in self._ckpt_paths if _path_in(self.dirpath, known.path) != ckpt.path]
        super().append_checkpoint(ckpt)

    def remove_checkpoint(self) -> None:
        worst = self._ckpt_paths.pop(0)
        if self._pg_wrapper.get_rank() == 0:
            self._checkpoints.remove(_path_in(self.dirpath, worst.path))


def _path_in(dirpath: str, listed: str) -> str:
    return posixpath.join(dirpath.rstrip("/"), posixpath.basename(listed))


def _has_begun_epoch(unit: AppStateMixin) -> bool:
    progress = unit.tracked_progress().get("train_progress")
    return progress is not None and progress.num_steps_completed_in_epoch > 0


def _per_rank(dataloader: Stateful) -> PerRank | DataPosition:
    return dataloader if isinstance(dataloader, DataPosition) else PerRank(dataloader)
