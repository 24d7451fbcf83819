"""`Checkpointer`: the saves and loads of one group of ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import PathLike, StorageOptions
from ckpt.training.loading.request import LoadRequest
from ckpt.training.loading.warm_start import Edits
from ckpt.training.report import Report
from ckpt.training.runner import DEFAULT_TIMEOUT, Participants, Runner
from ckpt.training.saving.request import SaveOptions, SaveRequest
from ckpt.transforms.keys.renaming import Renames


class Checkpointer:
    """Saves and loads for the ranks of one process group, which all make the same calls.

    As a context manager it waits for a background save at the end, and frees its connections and buffers.

    Args:
        process_group: the ranks that take part. By default all.
        timeout: how long a rank waits for another. A rank that dies after the first call is noticed at once.
        collective: False to work on this rank alone, although a process group exists.
    """

    def __init__(
        self,
        *,
        process_group: dist.ProcessGroup | None = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
        collective: bool = True,
    ) -> None:
        self._runner = Runner(Participants(process_group=process_group, timeout=timeout, collective=collective))

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.close()

    def save(
        self,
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
    ) -> Report:
        """Does what `ckpt.save` does, with its arguments except `collective`."""
        options = SaveOptions(
            overwrite=overwrite,
            on_divergence=on_divergence,
            allow=allow,
            memory=memory,
            workers=workers,
            storage_options=storage_options,
        )
        return self._runner.save(SaveRequest(path, state, options, parent=parent, metrics=metrics))

    def async_save(
        self,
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
    ) -> Future[Report]:
        """Does what `ckpt.async_save` does, with its arguments except `collective`."""
        options = SaveOptions(
            overwrite=overwrite,
            on_divergence=on_divergence,
            allow=allow,
            memory=memory,
            workers=workers,
            storage_options=storage_options,
        )
        return self._runner.async_save(SaveRequest(path, state, options, parent=parent, metrics=metrics))

    def load(
        self,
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
    ) -> Report:
        """Does what `ckpt.load` does, with its arguments except `collective`, after any background save."""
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
        return self._runner.load(request)

    def wait(self) -> None:
        """Waits for the background save, if there is one, and raises its failure."""
        self._runner.wait()
