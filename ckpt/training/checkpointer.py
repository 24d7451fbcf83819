"""`Checkpointer`: the saves and loads of one group of ranks."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ckpt.core import background
from ckpt.core.errors import UsageError
from ckpt.engine.ranks.gloo_team import GlooTeam
from ckpt.engine.ranks.team import Team
from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import PathLike, StorageOptions
from ckpt.training.loading.job import LoadJob, LoadRequest
from ckpt.training.loading.warm_start import Edits
from ckpt.training.managing.agreement import Agreement, GroupAgreement
from ckpt.training.report import Report
from ckpt.training.saving.job import SaveJob, SaveRequest
from ckpt.training.saving.row_hashes import RowHashes
from ckpt.training.saving.staging import Staging
from ckpt.transforms.keys.renaming import Renames

T = TypeVar("T")
DEFAULT_TIMEOUT = timedelta(hours=1)

_unheard: set[Future[Report]] = set()  # background saves that are running, or whose failure nobody was told


class Checkpointer:
    """Saves and loads for the ranks of one process group, which all make the same calls.

    It owns their channel, the buffers of `async_save`, the row hashes for deltas, and the save that runs in the
    background. As a context manager it waits for that save at the end, and frees the rest.

    Args:
        process_group: the ranks that take part. By default all, or this process alone if there is no process group.
        timeout: how long a rank waits for another. After their first call together, one that dies is noticed at once.
        collective: False to work on this rank alone, although a process group exists.
    """

    def __init__(
        self,
        *,
        process_group: dist.ProcessGroup | None = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
        collective: bool = True,
    ) -> None:
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise UsageError(f"The timeout must be a positive timedelta, not {timeout!r}.")
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise UsageError("This rank is not in the process group. Make the Checkpointer only on its members.")
        self._process_group = process_group
        self._timeout = timeout
        self._collective = collective
        self._team: GlooTeam | None = None
        self._staging = Staging()
        self._hashes = RowHashes()
        self._pending: Future[Report] | None = None

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.wait()
        finally:
            self._staging = Staging()
            self._hashes = RowHashes()
            if self._team:
                self._team.close()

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
        """Writes a stock DCP checkpoint. The arguments are those of `ckpt.save`."""
        request = SaveRequest(
            path, state, overwrite, on_divergence, allow, memory, workers, storage_options, parent, metrics
        )
        return self._save(request)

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
        """Copies the state, and saves the copy in the background. The arguments are those of `ckpt.save`."""
        request = SaveRequest(
            path, state, overwrite, on_divergence, allow, memory, workers, storage_options, parent, metrics
        )
        return self._async_save(request)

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
        """Restores `state`, once a background save has ended. The arguments are those of `ckpt.load`."""
        edits = Edits.of(include, exclude, rename, resize)
        request = LoadRequest(path, state, strict, drop_overflow, allow, memory, workers, storage_options, edits)
        return self._load(request)

    def wait(self) -> None:
        """Waits for the background save, if there is one, and raises its failure."""
        if self._pending:
            futures.wait([self._pending])
            pending = self._pending
            self._pending = None
            _unheard.discard(pending)
            pending.result()

    # The manager calls the methods below, with requests of its own.

    def _save(self, request: SaveRequest) -> Report:
        self.wait()
        return self._together(lambda team: SaveJob(request, team, self._hashes).finish())

    def _async_save(self, request: SaveRequest) -> Future[Report]:
        self.wait()
        job = self._together(lambda team: SaveJob(request, team, self._hashes))
        job.stage(self._staging)
        pending = background.start(job.finish)  # no rank can cancel it, and the interpreter waits for it to end
        _unheard.add(pending)
        pending.add_done_callback(_forget_success)
        self._pending = pending
        return pending

    def _load(self, request: LoadRequest) -> Report:
        return self._together(lambda team: LoadJob(request, team).run())

    def _together(self, work: Callable[[Team], T]) -> T:
        """Runs one collective job on the team, which the background save needs to itself until it has ended."""
        if self._pending:
            futures.wait([self._pending])
        team = self._current_team()
        try:
            return work(team)
        except BaseException as error:
            if isinstance(team, GlooTeam) and not isinstance(error, Exception):
                team.close()  # this rank has left in the middle, so the others must not wait for it
            raise

    def _new_agreement(self) -> Agreement:
        group = self._group_of_several()
        return Agreement() if group is None else GroupAgreement(group, self._timeout)

    def _group_of_several(self) -> dist.ProcessGroup | None:
        """Returns the ranks that take part, or None if this one works alone."""
        if not self._collective or not dist.is_initialized():
            return None
        group = self._process_group or dist.group.WORLD
        return group if dist.get_world_size(group) > 1 else None

    def _current_team(self) -> Team:
        group = self._group_of_several()
        if group is None:
            return Team()
        if self._team is None or self._team.is_closed or self._team.process_group is not group:
            self._team = GlooTeam(group, self._timeout)
        return self._team


def _forget_success(pending: Future[Report]) -> None:
    if pending.exception() is None:
        _unheard.discard(pending)


@atexit.register
def _report_unheard_failures() -> None:
    """A job's last save is followed by no other that would raise its failure."""
    for pending in _unheard:
        if pending.done():
            print(f"ckpt: the last async_save has failed: {pending.exception()}", file=sys.stderr)
