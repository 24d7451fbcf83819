"""`save` and `async_save`, of which one runs at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from ckpt.core import background
from ckpt.storage.location import PathLike
from ckpt.training.report import Report
from ckpt.training.save_job import SaveJob, SaveOptions
from ckpt.training.staging import Staging


def save(path: PathLike, state: Mapping[str, Any], **options: Any) -> Report:
    """Writes a stock DCP checkpoint. Every rank must call it, and a failure on one is raised on all.

    `state` holds modules, optimizers, Statefuls, tensors, plain values and `PerRank` values, nested as you like.

    Options:
        overwrite: replace a checkpoint at `path`, once the new one is whole.
        on_divergence: what to store if 2D replicas differ: their "mean" (the default), the "first", or "raise".
        allow: classes, or their dotted names, that plain values may contain beyond the built-in list.
        memory, workers: the budget for buffers, and the threads, of each rank.
        storage_options: for fsspec, if `path` is a URL.
        collective: False to save from this rank alone, although a process group exists.
    """
    return save_then(path, state, SaveOptions(**options))


def async_save(path: PathLike, state: Mapping[str, Any], **options: Any) -> Future[Report]:
    """`save`, returning as soon as the state is copied. It holds that copy, and reuses it for the next call.

    One save runs at a time. A failure is raised by the future, and again by the next save.
    """
    return async_save_then(path, state, SaveOptions(**options))


def save_then(
    path: Any, state: Mapping[str, Any], options: SaveOptions, then: Callable[[], None] | None = None
) -> Report:
    """`then` runs on rank 0 after the commit."""
    _background.wait()
    return SaveJob(path, state, options, then).finish()


def async_save_then(
    path: Any, state: Mapping[str, Any], options: SaveOptions, then: Callable[[], None] | None = None
) -> Future[Report]:
    _background.wait()
    job = SaveJob(path, state, options, then)
    job.stage(_background.staging)
    return _background.submit(job.finish)


class _Background:
    def __init__(self) -> None:
        self.staging = Staging()
        self._last: Future[Report] | None = None

    def submit(self, work: Callable[[], Report]) -> Future[Report]:
        self._last = background.start(work)  # no rank can cancel it, and the interpreter waits for it before it exits
        return self._last

    def wait(self) -> None:
        last, self._last = self._last, None
        if last:
            last.result()


_background = _Background()
wait_for_background_save = _background.wait
