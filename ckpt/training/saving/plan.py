"""The part of a save during which training must stand still. Its result is a `SavePlan`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ckpt.commit.destination import Destination
from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.engine.ranks.packed import Packed
from ckpt.engine.ranks.rounds import DeferredFailure, RoundResult
from ckpt.engine.ranks.team import Team
from ckpt.engine.resources import Resources
from ckpt.formats.lines import Line
from ckpt.formats.manifest import Metrics
from ckpt.live.devices import wait_for
from ckpt.live.tensors import LiveTensor
from ckpt.live.transfers import devices_of, resources_for
from ckpt.runs.hosts.sending import NewStep
from ckpt.storage.location import Location
from ckpt.training.capture.live_state import LiveState, capture
from ckpt.training.capture.nodes import TensorLeaf
from ckpt.training.capture.settings import Settings
from ckpt.training.costs import Stopwatch
from ckpt.training.saving.admission import CheckedArguments, admit_save
from ckpt.training.saving.beginning import begin_save
from ckpt.training.saving.cache import PlanCache
from ckpt.training.saving.deltas.plan import DeltaBase, DeltaPlan, plan_delta
from ckpt.training.saving.deltas.row_hashes import RowHashes
from ckpt.training.saving.finite import FiniteCheck, weight_keys
from ckpt.training.saving.replicas.copies import HeldPiece
from ckpt.training.saving.report_of_rank import SaveReport, report_of_rank, settings_of_rank
from ckpt.training.saving.request import SaveRequest
from ckpt.training.saving.staging import Staging


@dataclass(frozen=True, kw_only=True)
class SavePlan:
    """All that one rank needs to write and commit a save.

    Attributes:
        tensors: those of this rank that are stored whole. They are the live ones, unless the plan is staged.
        values: the pickle of each of its plain values.
        settings: those of its optimizers, as they were when training stood still.
        replicated: its pieces that other ranks hold too, and that are compared before one rank writes them.
        delta: what is stored by rows. It is None if the save neither has a parent nor keeps hashes.
        cache: has rank 0's planner.
        failure: of this rank's work since the last round. The next round raises it on all ranks.
    """

    save_id: str
    destination: Destination
    resources: Resources
    tensors: Mapping[str, LiveTensor]
    values: Mapping[str, bytes]
    settings: Packed[dict[str, Settings]]
    replicated: list[HeldPiece]
    finite: FiniteCheck
    delta: DeltaPlan | None
    cache: PlanCache
    metrics: Metrics
    line: Line | None
    after_commit: Callable[[], None] | None
    on_hosts: NewStep | None
    failure: DeferredFailure
    notes: Sequence[Note]
    stopwatch: Stopwatch

    @property
    def own_folder(self) -> Location:
        """Where this rank writes its files."""
        return self.on_hosts.own_folder if self.on_hosts else self.destination.folder


class _OwnState(NamedTuple):
    """What one rank has to save, and the resources that suit its devices."""

    tensors: dict[str, LiveTensor]
    values: dict[str, bytes]
    settings: Packed[dict[str, Settings]]
    finite: FiniteCheck
    resources: Resources


def plan_save(request: SaveRequest, hashes: RowHashes, cache: PlanCache, team: Team) -> SavePlan:
    """Takes the state, begins the checkpoint, and finds a delta's rows. Every rank must call it."""
    # The ranks agree that the save can begin before any `state_dict()`, which may itself be collective.
    admission = admit_save(request, team)
    arguments = admission.arguments
    live = capture(request.state, team, for_save=True)

    describe = partial(_own_state, live, arguments, team.rank)
    own, save_id = begin_save(describe, arguments.destination, request.options.on_divergence, cache, team)
    assert cache.plan

    delta = None
    if arguments.parent is not None or request.keeps_hashes:
        request.stopwatch.begin("hash")
        base = DeltaBase(hashes=hashes, location=arguments.parent, opened=admission.parent, allow=request.options.allow)
        with discarding_on_failure(arguments.destination, save_id, request.on_hosts, team):
            delta = plan_delta(own.tensors, base, cache, save_id, own.resources, team)
    by_rows = set(delta.flat) if delta else set()

    # Of a delta only the changed rows are seen, which is enough if the parent's are known to be finite.
    non_finite = admission.non_finite_in_parent
    doubtful = by_rows if non_finite is None else by_rows.intersection(non_finite)
    failure = DeferredFailure()
    with failure.catching():
        own.finite.check_now(own.tensors, also=doubtful)

    return SavePlan(
        save_id=save_id,
        destination=arguments.destination,
        resources=own.resources,
        tensors={key: tensor for key, tensor in own.tensors.items() if key not in by_rows},
        values=own.values,
        settings=own.settings,
        replicated=cache.plan.replicated,
        finite=own.finite,
        delta=delta,
        cache=cache,
        metrics=arguments.metrics,
        line=request.line,
        after_commit=request.after_commit,
        on_hosts=request.on_hosts,
        failure=failure,
        notes=request.notes,
        stopwatch=request.stopwatch,
    )


def stage_save(plan: SavePlan, staging: Staging) -> SavePlan:
    """Returns a plan that writes from copies, so that training can go on. It waits for no other rank."""
    plan.stopwatch.begin("copy")
    copies: dict[str, LiveTensor] = {}
    with plan.failure.catching():
        copies = staging.copy(plan.tensors)
        if plan.delta:
            plan.delta.stage()
    return replace(plan, tensors=copies, resources=plan.resources.in_background())


@contextmanager
def discarding_on_failure(
    destination: Destination, save_id: str, on_hosts: NewStep | None, team: Team
) -> Iterator[None]:
    """Has rank 0 remove the files of a save that fails in the block."""
    try:
        yield
    except BaseException:
        if team.rank == 0:
            if on_hosts:
                with suppress(CheckpointError):  # without a host, the next job tidies up
                    on_hosts.take_stock()
            destination.discard(save_id)
        raise


def _own_state(live: LiveState, arguments: CheckedArguments, rank: int) -> RoundResult[_OwnState, SaveReport]:
    live.find_memory()
    tensors = {leaf.key: leaf.tensor for leaf in live.each(TensorLeaf)}
    devices = devices_of(tensors.values())
    wait_for(devices)
    finite = FiniteCheck(weight_keys(live))
    report, values = report_of_rank(live, rank, arguments.allow)
    settings = Packed(settings_of_rank(live, arguments.allow))
    own = _OwnState(tensors, values, settings, finite, resources_for(devices, arguments.resources))
    return RoundResult(kept=own, sent=report)
