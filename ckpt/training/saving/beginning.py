"""The rounds in which a save gets its id, and a plan: the last one if no rank's state has changed, or a new one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from ckpt.commit.destination import Destination
from ckpt.engine.ranks.packed import Packed, fingerprint
from ckpt.engine.ranks.rounds import RoundResult, consult_rank0
from ckpt.engine.ranks.team import Team
from ckpt.formats.codecs.unpickle import paused_gc
from ckpt.formats.names import new_save_id
from ckpt.training.saving.cache import KeptPlan, PlanCache
from ckpt.training.saving.planner import SavePlanner
from ckpt.training.saving.replicas.copies import HeldPiece
from ckpt.training.saving.report_of_rank import SaveReport

Own = TypeVar("Own")


class BegunSave(NamedTuple):
    """Rank 0's answer to one rank's report."""

    save_id: str
    replicated: list[HeldPiece]


def begin_save(
    describe: Callable[[], RoundResult[Own, SaveReport]],
    destination: Destination,
    policy: str,
    cache: PlanCache,
    team: Team,
) -> tuple[Own, str]:
    """Leaves this save's plan in the cache. Returns what `describe` has kept, and the save id. Every rank must call it.

    Each rank makes its whole report for every save, but sends it only if a new plan is needed.
    """

    def offer() -> RoundResult[tuple[RoundResult[Own, SaveReport], bytes], str | None]:
        described = describe()
        made_for = fingerprint((team.rank, team.size, described.sent))
        plan_id = cache.plan.id if cache.plan and cache.plan.made_for == made_for else None
        return RoundResult(kept=(described, made_for), sent=plan_id)

    def answer(_: object, plan_ids: list[str | None]) -> RoundResult[None, list[str | None]]:
        save_id = begin_as_planned(plan_ids, cache, destination, policy)
        return RoundResult(kept=None, sent=[save_id] * team.size)

    offered = consult_rank0(team, offer, answer)
    described, made_for = offered.own
    if offered.answer:
        return described.kept, offered.answer

    cache.clear()  # so that rank 0 does not hold two plans at once
    planned = consult_rank0(
        team,
        lambda: RoundResult(kept=None, sent=Packed(described.sent)),
        lambda _, reports: begin_with_new_plan(reports, destination, policy),
    )
    save_id, replicated = planned.answer
    cache.plan = KeptPlan(save_id, made_for, replicated, planned.decided)
    return described.kept, save_id


def begin_as_planned(
    plan_ids: Sequence[str | None], cache: PlanCache, destination: Destination, policy: str
) -> str | None:
    """Runs on rank 0. Returns the new save's id, or None unless every rank offers the plan that rank 0 has."""
    kept = cache.plan
    if kept is None or kept.planner is None or set(plan_ids) != {kept.id}:
        return None
    if not kept.planner.serves(policy, destination.folder):
        return None
    destination.begin()
    return new_save_id()


def begin_with_new_plan(
    reports: Sequence[Packed[SaveReport]], destination: Destination, policy: str
) -> RoundResult[SavePlanner, list[BegunSave]]:
    """Runs on rank 0. The planner comes first, so that a state that it refuses leaves nothing behind."""
    with paused_gc():
        planner = SavePlanner([report.unpack() for report in reports], policy, destination.folder)
    destination.begin()
    save_id = new_save_id()
    return RoundResult(kept=planner, sent=[BegunSave(save_id, pieces) for pieces in planner.replicated])
