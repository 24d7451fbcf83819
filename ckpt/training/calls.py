"""`save`, `async_save` and `load`, which share one runner for all ranks, and one for this rank alone."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import PathLike, StorageOptions
from ckpt.training.loading.request import LoadRequest
from ckpt.training.loading.warm_start import Edits
from ckpt.training.report import Report
from ckpt.training.runner import Participants, Runner
from ckpt.training.saving.request import SaveOptions, SaveRequest
from ckpt.transforms.keys.renaming import Renames

_ALL_RANKS = Runner(Participants())
_THIS_RANK = Runner(Participants(collective=False))


def save(
    path: PathLike,
    state: Mapping[str, Any],
    *,
    parent: PathLike | None = None,
    metrics: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    on_divergence: str = "mean",
    allow: Allow = (),
    memory: int | str | None = None,
    workers: int | None = None,
    storage_options: StorageOptions = None,
    collective: bool = True,
) -> Report:
    """Writes a stock DCP checkpoint. Every rank must call it, and a failure on one is raised on all.

    Args:
        state: a dict of modules, optimizers, other Statefuls, state dicts, tensors and plain values, nested as you
            like.
        parent: an earlier checkpoint in the same store. Only the rows that differ from it are then saved, as a delta.
        metrics: numbers to store with it, such as {"auc": 0.81}. Rank 0's are taken.
        overwrite: whether to replace a checkpoint at `path`, once the new one is whole.
        on_divergence: what to store if 2D replicas differ: their "mean", the "first", or nothing ("raise").
        allow: classes, or their dotted names, that plain values may hold beyond the built-in list.
        memory: each rank's budget for buffers, in bytes or as "512MiB".
        workers: each rank's number of threads.
        storage_options: for fsspec, if `path` is a URL.
        collective: False to save from this rank alone, although a process group exists.
    """
    options = SaveOptions(
        overwrite=overwrite,
        on_divergence=on_divergence,
        allow=allow,
        memory=memory,
        workers=workers,
        storage_options=storage_options,
    )
    return _runner(collective).save(SaveRequest(path, state, options, parent=parent, metrics=metrics))


def async_save(
    path: PathLike,
    state: Mapping[str, Any],
    *,
    parent: PathLike | None = None,
    metrics: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    on_divergence: str = "mean",
    allow: Allow = (),
    memory: int | str | None = None,
    workers: int | None = None,
    storage_options: StorageOptions = None,
    collective: bool = True,
) -> Future[Report]:
    """Does what `save` does, with its arguments, but returns a future once the state is copied.

    The copy's memory is kept for the next call. One save runs at a time. The future raises a failure, and so does the
    next save. If neither is asked, the process exits with 1.
    """
    options = SaveOptions(
        overwrite=overwrite,
        on_divergence=on_divergence,
        allow=allow,
        memory=memory,
        workers=workers,
        storage_options=storage_options,
    )
    return _runner(collective).async_save(SaveRequest(path, state, options, parent=parent, metrics=metrics))


def load(
    path: PathLike,
    state: Mapping[str, Any],
    *,
    strict: bool = True,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    rename: Renames = (),
    resize: bool = False,
    drop_overflow: bool = False,
    allow: Allow = (),
    memory: int | str | None = None,
    workers: int | None = None,
    storage_options: StorageOptions = None,
    collective: bool = True,
) -> Report:
    """Restores `state` under any topology. Every rank must call it, and a failure on one is raised on all.

    Keys and shapes are checked before anything changes.

    Args:
        state: its objects are loaded, its tensors filled, and its plain values replaced.
        strict: whether it is an error if the checkpoint lacks a key, or has an extra one under a top-level name of
            `state`.
        include: the only keys to load: each a key, its leading segments, a glob or a table's name.
        exclude: keys to leave as they are, with their optimizer state.
        rename: `OLD=NEW`, for whole segments of the saved keys. It is applied after `include` and `exclude`.
        resize: whether a table with another number of rows takes the saved rows that fit, and keeps its others.
        drop_overflow: whether a managed-collision table may lose the ids that do not fit their new shard.
        allow: classes, or their dotted names, that plain values may hold beyond the built-in list.
        memory: each rank's budget for buffers, in bytes or as "512MiB".
        workers: each rank's number of threads.
        storage_options: for fsspec, if `path` is a URL.
        collective: False to load on this rank alone, although a process group exists.
    """
    request = LoadRequest(
        path=path,
        state=state,
        strict=strict,
        drop_overflow=drop_overflow,
        allow=allow,
        memory=memory,
        workers=workers,
        storage_options=storage_options,
        edits=Edits.of(include, exclude, rename, resize),
    )
    return _runner(collective).load(request)


def _runner(collective: bool) -> Runner:
    return _ALL_RANKS if collective else _THIS_RANK
