"""Saves, loads and removes checkpoints for a framework, which chooses their names and which of them stay."""

import logging
from collections.abc import Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
from fsspec.core import url_to_fs

from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.diagnose import opened
from ckpt.formats.codecs.unpickle import Allow
from ckpt.runs.keeping.holds import Holds
from ckpt.runs.keeping.removal import remove_steps
from ckpt.storage.location import Location, PathLike, locate
from ckpt.training.loading.request import LoadRequest
from ckpt.training.report import Report
from ckpt.training.runner import Participants, Runner
from ckpt.training.saving.request import SaveOptions, SaveRequest

_log = logging.getLogger("ckpt")


class FrameworkCheckpoints:
    """The checkpoints of one job. Every rank makes the same calls, except that one rank alone calls `remove`.

    A framework removes an old checkpoint as soon as its call to save the new one returns. After a background save that
    is too early: a crash would leave neither. So a removal waits for that save, and is dropped if the save fails.
    """

    def __init__(
        self,
        *,
        process_group: dist.ProcessGroup | None = None,
        collective: bool = True,
        allow: Allow = (),
    ) -> None:
        self._runner = Runner(Participants(process_group=process_group, collective=collective))
        self._allow = allow
        self._background_save: Future[Report] | None = None
        self._remover: futures.ThreadPoolExecutor | None = None

    def __enter__(self) -> "FrameworkCheckpoints":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(self, path: PathLike, state: Mapping[str, Any], *, in_background: bool) -> None:
        """Writes a checkpoint. One that is at `path` already is replaced once the new one is whole."""
        self.wait()
        options = SaveOptions(
            overwrite=True, on_divergence="mean", allow=self._allow, memory=None, workers=None, storage_options=None
        )
        request = SaveRequest(path, state, options)
        if in_background:
            self._background_save = self._runner.async_save(request)
        else:
            self._runner.save(request)

    def names(self, path: PathLike, *, under: str = "") -> set[str]:
        """Returns the names at the top of the saved state, or those directly under one of them."""
        prefix = f"{under}." if under else ""

        def read() -> set[str]:
            keys = opened.open(path, allow=self._allow)
            return {key.removeprefix(prefix).partition(".")[0] for key in keys if key.startswith(prefix)}

        self.wait()
        return self._runner.run_on_rank0(read)

    def load(self, path: PathLike, state: Mapping[str, Any], *, strict: bool = True) -> None:
        self.wait()
        request = LoadRequest(
            path=path,
            state=state,
            strict=strict,
            drop_overflow=False,
            allow=self._allow,
            memory=None,
            workers=None,
            storage_options=None,
        )
        self._runner.load(request)

    def remove(self, path: PathLike) -> None:
        """Removes a checkpoint, once the save that takes its place is complete."""
        location = locate(path)
        if self._background_save is None:
            _remove(location)
            return
        self._remover = self._remover or futures.ThreadPoolExecutor(1, thread_name_prefix="ckpt-remove")
        self._remover.submit(_remove_after, self._background_save, location)

    def wait(self) -> None:
        """Waits for the background save and the removals that follow it, and raises the failure of the save."""
        if self._remover:
            self._remover.shutdown()
        self._remover = None
        self._background_save = None
        self._runner.wait()

    def close(self) -> None:
        """Does what `wait` does, and frees the buffers and the connections. A later call makes new ones."""
        try:
            self.wait()
        finally:
            self._runner.close()


def forget_listings(path: PathLike) -> None:
    """A framework lists a bucket through fsspec's cache, which knows nothing of what we have written or removed."""
    filesystem, _ = url_to_fs(str(path))
    filesystem.invalidate_cache()


def _remove_after(save: Future[Report], checkpoint: Location) -> None:
    if save.exception() is None:
        _remove(checkpoint)


def _remove(checkpoint: Location) -> None:
    """A checkpoint that a reader holds stays. A failure only warns, since it is no reason to stop training."""
    notes: list[Note] = []
    try:
        if checkpoint.store.is_link(checkpoint.path):
            checkpoint.remove()
        else:
            remove_steps([checkpoint], Holds(checkpoint.parent, None), notes)
    except CheckpointError as error:
        _log.warning("%s could not be removed: %s", checkpoint, error)
    for note in notes:
        _log.warning("%s: %s. `ckpt prune` can remove it later.", checkpoint, note.message)
