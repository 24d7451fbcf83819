"""Runs the saves and loads of one group of ranks. `ckpt.save`, `Checkpointer` and the manager are fronts for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from ckpt.checkpoint.outlines import Outlines, using
from ckpt.core.errors import UsageError
from ckpt.core.unheard import start_watched
from ckpt.engine.ranks.channel import Channel
from ckpt.engine.ranks.gloo_team import GlooTeam
from ckpt.engine.ranks.team import Team
from ckpt.live.devices import release_pinned_memory
from ckpt.training.costs import Stopwatch, log_costs
from ckpt.training.loading.job import run_load
from ckpt.training.loading.request import LoadRequest
from ckpt.training.report import Report
from ckpt.training.saving.cache import PlanCache
from ckpt.training.saving.deltas.row_hashes import RowHashes
from ckpt.training.saving.job import finish_save, run_save
from ckpt.training.saving.plan import SavePlan, plan_save, stage_save
from ckpt.training.saving.request import SaveRequest
from ckpt.training.saving.staging import Staging

T = TypeVar("T")
DEFAULT_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True, kw_only=True)
class Participants:
    """Which ranks make their calls together, and how long they wait for each other. `Checkpointer` has the details."""

    process_group: dist.ProcessGroup | None = None
    timeout: timedelta = DEFAULT_TIMEOUT
    collective: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, timedelta) or self.timeout <= timedelta(0):
            raise UsageError(f"The timeout must be a positive timedelta, not {self.timeout!r}.")
        if self.process_group is not None and not isinstance(self.process_group, dist.ProcessGroup):
            raise UsageError("This rank is not in the process group. Make the Checkpointer only on its members.")

    def group(self) -> dist.ProcessGroup | None:
        """Returns their process group as it is now, or None if this rank works alone."""
        if not self.collective or not dist.is_initialized():
            return None
        group = self.process_group or dist.group.WORLD
        return group if dist.get_world_size(group) > 1 else None


@dataclass(frozen=True)
class _Workspace:
    """What a save leaves for the next one. Only one save at a time may work in it."""

    staging: Staging = field(default_factory=Staging)
    hashes: RowHashes = field(default_factory=RowHashes)
    plans: PlanCache = field(default_factory=PlanCache)


class Runner:
    """Runs one collective job at a time. It owns the team, the background save, and what is kept between saves.

    Every participant must call `save`, `async_save`, `load`, `run_on_all` and `run_on_rank0` in the same order. A
    failure on one rank is raised on all. Making a runner waits for no other rank.
    """

    def __init__(self, participants: Participants) -> None:
        self._participants = participants
        self._team: GlooTeam | None = None
        self._channel: Channel | None = None
        self._idle_workspace: deque[_Workspace] = deque(maxlen=1)  # threads can take from it without a lock
        self.outlines = Outlines()
        self._pending: Future[Report] | None = None

    def start(self, stopwatch: Stopwatch) -> None:
        """Begins to time a call, unless its caller has. The first phase is the wait for the background save."""
        if stopwatch.has_begun:
            return
        stopwatch.begin("wait")
        self.join()
        if self._team:
            self._team.forget_waits()

    def save(self, request: SaveRequest) -> Report:
        """Saves from the live tensors. It first raises the failure of the background save, if there is one."""
        self.start(request.stopwatch)
        self.wait()
        request.stopwatch.begin("plan")
        with self._idle_team() as team, self._with_outlines(), self._workspace() as workspace:
            return run_save(request, workspace.hashes, workspace.plans, team)

    def async_save(self, request: SaveRequest) -> Future[Report]:
        """Does what `save` does, but returns as soon as the state is copied."""
        self.start(request.stopwatch)
        self.wait()
        request.stopwatch.begin("plan")
        with self._idle_team() as team, self._with_outlines(), ExitStack() as stack:
            workspace = stack.enter_context(self._workspace())
            plan = plan_save(request, workspace.hashes, workspace.plans, team)
            staged = stage_save(plan, workspace.staging)
            loan = stack.pop_all()
        request.stopwatch.end_pause()
        pending = start_watched("the last async_save", self._finish, staged, team, loan)  # no rank can cancel it
        self._pending = pending
        return pending

    def load(self, request: LoadRequest) -> Report:
        """Restores a state, once the background save has ended."""
        self.start(request.stopwatch)
        request.stopwatch.begin("open")
        with self._idle_team() as team:
            self.outlines.clear()  # whatever damage the load finds, the next save must find too
            report = run_load(request, team)
        log_costs("Loaded", report, team)
        return report

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank, once the background save has ended. Each keeps its own result."""
        with self._idle_team() as team:
            return team.run_on_all(work)

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, once the background save has ended, and gives every rank its result."""
        with self._idle_team() as team:
            return team.run_on_rank0(work)

    def run_with_team(self, work: Callable[[Team], T]) -> T:
        """Runs a job of several rounds on every rank, once the background save has ended."""
        with self._idle_team() as team:
            return work(team)

    def is_current(self, channel: Channel) -> bool:
        """Whether a channel still joins the participants. It waits for no other rank."""
        group = self._participants.group()
        return not channel.is_closed and channel.size == (dist.get_world_size(group) if group else 1)

    def channel(self) -> Channel:
        """Returns the channel between the ranks. Every rank must call it, since it connects them if they are not."""
        with self._idle_team() as team:
            is_open = self._channel is not None and self.is_current(self._channel)
            if not team.gather_and_broadcast(lambda: is_open, all):
                self._close_channel()
                self._channel = team.open_channel() if isinstance(team, GlooTeam) else Channel()
        assert self._channel
        return self._channel

    def wait(self) -> None:
        """Waits for the background save, if there is one, and raises its failure."""
        if self._pending:
            futures.wait([self._pending])
            pending = self._pending
            self._pending = None
            pending.result()

    def join(self) -> None:
        """Waits for the background save, if there is one, and leaves its failure for `wait`."""
        if self._pending:
            futures.wait([self._pending])

    def close(self) -> None:
        """Does what `wait` does, and frees the buffers, the hashes and the connections. A later call makes new ones."""
        try:
            self.wait()
        finally:
            self._idle_workspace.clear()
            self.outlines.clear()
            if self._team:
                self._team.close()
            if self._channel and self._channel.size > 1:  # that of one rank holds nothing, and an upload may need it
                self._close_channel()
            release_pinned_memory()

    def _finish(self, plan: SavePlan, team: Team, loan: ExitStack) -> Report:
        """Runs in the background, and gives the workspace back when the save has ended."""
        with loan, using(self.outlines):
            return finish_save(plan, team)

    @contextmanager
    def _workspace(self) -> Iterator[_Workspace]:
        """Lends the last save's workspace. If a thread or a signal handler saves meanwhile, that gets a new one."""
        try:
            workspace = self._idle_workspace.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            yield workspace
        finally:
            self._idle_workspace.append(workspace)

    def _with_outlines(self) -> AbstractContextManager[None]:
        """Lets a save use what the earlier ones have written and read."""
        self.outlines.drop_unused()
        return using(self.outlines)

    def _close_channel(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    @contextmanager
    def _idle_team(self) -> Iterator[Team]:
        """Lends the team for one job. The background save needs it to itself, so that must have ended."""
        self.join()
        team = self._current_team()
        try:
            yield team
        except BaseException as error:
            if isinstance(team, GlooTeam) and not isinstance(error, Exception):
                team.close()  # this rank has left in the middle, so the others must not wait for it
            raise

    def _current_team(self) -> Team:
        group = self._participants.group()
        if group is None:
            return Team()
        if self._team is None or self._team.is_closed or self._team.process_group is not group:
            self._team = GlooTeam(group, self._participants.timeout, logs_waits=True)
        return self._team
