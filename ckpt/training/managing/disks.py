"""A manager's root when each host has it for itself."""

import warnings
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from ckpt.core import background
from ckpt.core.errors import CheckpointError, CheckpointWarning, DamagedError, StorageError, UsageError
from ckpt.core.tensors.catalog import Globals
from ckpt.engine.ranks.hosts import find_hosts
from ckpt.engine.ranks.team import RankLostError
from ckpt.formats.lines import Line
from ckpt.formats.names import FAILED
from ckpt.runs.hosts.disk import OwnDisk
from ckpt.runs.hosts.keeper import Keeper, Refresh
from ckpt.runs.hosts.names import Detours
from ckpt.runs.hosts.peers import Peers
from ckpt.runs.hosts.remnants import remove_remnants
from ckpt.runs.hosts.repairing import Repairer, Replenish
from ckpt.runs.hosts.sending import NewStep
from ckpt.runs.hosts.store import HostsStore
from ckpt.runs.keeping.retention import Retention
from ckpt.runs.lines.forking import JobHistory
from ckpt.runs.lines.history import HISTORY, History
from ckpt.runs.resuming import complete_steps
from ckpt.runs.steps.patterns import StepPattern
from ckpt.runs.steps.records import StepRecords
from ckpt.runs.steps.run import Run, with_ancestors
from ckpt.storage.location import Location
from ckpt.training.runner import Runner
from ckpt.training.saving.request import SaveRequest


class HostDisks:
    """Joins the hosts' disks into one root, and keeps each file on `copies` of them. Every rank has one.

    Args:
        root: this rank's own.
        memory: what this rank's copies between hosts may hold.

    Attributes:
        store: shows the whole run, once the hosts have met.
    """

    def __init__(
        self,
        root: Location,
        mirror: Location | None,
        pattern: StepPattern,
        *,
        copies: int,
        allow: Globals,
        memory: int,
    ) -> None:
        if root.is_remote:
            raise UsageError(f"copies is for a root on each host's own disk, not for {root}. Give that as mirror=.")
        self._disk = OwnDisk(root.resolved(), mirror, pattern, allow, memory)
        self.store = HostsStore(self._disk, pattern)
        self._mirror = mirror
        self._pattern = pattern
        self._copies = copies
        self._allow = allow
        self._records = StepRecords(allow)
        self._peers: Peers | None = None
        self._last_steps: list[int] = []
        # Only rank 0 has the rest.
        self._keeper: Keeper | None = None
        self._repairer: Repairer | None = None
        self._repair: Future[None] | None = None
        self._may_have_remnants = True

    @property
    def has_met(self) -> bool:
        return self._peers is not None

    def meet(self, runner: Runner) -> None:
        """Finds the hosts and connects them, unless that is done. Every rank must call it."""
        if self._peers and runner.is_current(self._peers.channel):
            return
        runner.run_with_team(lambda team: team.gather_and_broadcast(lambda: self._copies, _require_equal))
        hosts = runner.run_with_team(partial(find_hosts, self._disk.root))
        shown_root = runner.run_on_rank0(lambda: self._disk.root.path)
        channel = runner.channel()
        peers = Peers(channel, hosts, min(self._copies, len(hosts)))
        self._peers = peers
        self.store.connect(peers, shown_root)
        self._disk.serve(channel)
        if channel.rank == 0:
            self._keeper = Keeper(peers, self._run_in_mirror)
            self._keeper.serve()
            self._repairer = Repairer(self._keeper, peers, self._mirror)
            self._repairer.serve()

    def begin_load(self, runner: Runner) -> None:
        """Looks at all hosts afresh. Every rank of the load must call it."""
        self.store.restored = []
        runner.run_on_rank0(self._refresh)

    @contextmanager
    def naming_lost_hosts(self) -> Iterator[None]:
        """Adds to a load's failure that files may be missing only because their hosts are."""
        try:
            yield
        except DamagedError as error:
            advice = "If files are missing and an earlier host still has its disk, start the job with that one too."
            raise type(error)(f"{error} {advice}") from error

    def finish_load(self, runner: Runner, loaded: str | None) -> None:
        """Makes the loaded step's missing copies, and begins those of the others. Every rank must call it."""
        problem = runner.run_on_rank0(partial(self._replenish_chain, loaded))
        if problem:
            warnings.warn(problem, CheckpointWarning, stacklevel=3)
        self.remember_steps(runner)
        if self._repairer:
            self._start_repair()

    def begin_save(self, line: Line) -> Detours:
        """Runs on rank 0, while training stands still, and so asks no host. Returns what `new_step` needs."""
        assert self._keeper
        detours = self._keeper.inventory.detours
        self._keeper.adopt(line.run)
        return detours

    def new_step(self, name: str, detours: Detours) -> NewStep:
        return NewStep(name=name, own_root=self._disk.root, detours=detours, peers=self.store.peers)

    def mend_parent(self, runner: Runner, request: SaveRequest) -> bool:
        """Returns whether it has replaced damaged copies of a delta's parent. Every rank must call it."""
        parent = request.parent
        if not isinstance(parent, Location):
            return False
        return bool(runner.run_on_rank0(partial(self.store.restore_copies, parent.path)))

    def after_commit(self, retention: Retention, turn: AbstractContextManager[object]) -> None:
        """Runs on rank 0, after the prune. It only warns of a failure, since the step is saved."""
        try:
            self._refresh()
            if self._may_have_remnants:
                with turn:
                    self._may_have_remnants = remove_remnants(self._history(), retention, self._allow)
            self._last_steps = self._whole_steps()
        except CheckpointError as error:
            _warn(f"The step is saved, but parts of old steps may be left: {error}")
        self._start_repair()

    def wait(self, runner: Runner) -> None:
        """Waits for the copies that are being made in the background. Every rank must call it."""
        runner.run_on_rank0(lambda: self._repair.result() if self._repair else None)
        self.remember_steps(runner)

    def remember_steps(self, runner: Runner) -> None:
        """Gives each rank the answer for `steps` once others have left. Every rank must call it."""
        self._last_steps = runner.run_on_rank0(self._whole_steps)

    def steps(self, job: JobHistory) -> list[int]:
        """Returns the complete steps on the hosts and in the mirror. One rank may call it alone."""
        try:
            self._refresh()
            return complete_steps(job.look(), self._allow)
        except RankLostError:
            in_mirror = complete_steps(job.look([self._mirror]), self._allow) if self._mirror else []
            return sorted({*self._last_steps, *in_mirror})

    def _refresh(self) -> None:
        self.store.peers.channel.ask(0, Refresh())

    def _history(self) -> History:
        return History([Run(self.store.root, [self._pattern])], self._allow, records=self._records)

    def _run_in_mirror(self) -> str | None:
        line = History([Run(self._mirror, [self._pattern])], self._allow).line if self._mirror else None
        return line.run if line else None

    def _whole_steps(self) -> list[int]:
        """Runs on rank 0. It opens each step's metadata again only if the inventory shows damage somewhere."""
        if self._keeper is None or not self._keeper.has_looked or self.store.peers.channel.is_closed:
            return self._last_steps
        inventory = self._keeper.inventory
        history = self._history()
        if any(inventory.lost_files(name) or inventory.file(f"{name}/{FAILED}") for name in inventory.data_files):
            return complete_steps(history, self._allow)
        return sorted({step.number for step in history.steps() if history.save_id(step.location)})

    def _replenish_chain(self, loaded: str | None) -> str:
        """Returns a warning if it fails, since the job has its state all the same."""
        chain = with_ancestors(self.store.root, [loaded]) if loaded else []
        try:
            self.store.peers.channel.ask(0, Replenish([HISTORY, *chain]))
        except (DamagedError, StorageError) as error:
            return f"{loaded} is loaded, but some of its files are on too few hosts: {error}"
        return ""

    def _start_repair(self) -> None:
        """One repair runs at a time. What it misses is found after the next save."""
        assert self._repairer
        if self._repair and not wait([self._repair], timeout=0).done:
            return
        folders = self._repairer.short_folders()
        if folders:
            self._repair = background.start(self._replenish, folders)

    def _replenish(self, folders: list[str]) -> None:
        try:
            self.store.peers.channel.ask(0, Replenish(folders))
        except CheckpointError as error:
            _warn(f"Some files of older steps are on too few hosts, and will be copied after the next save: {error}")


def _require_equal(copies: list[int]) -> None:
    if len(set(copies)) > 1:
        raise UsageError(f"The ranks give copies={min(copies)} and copies={max(copies)}. Give all the same number.")


def _warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=1)
