"""One save from top to bottom: the ranks plan it, each writes its own shards, and rank 0 commits.

Every rank calls the same functions in the same order, and a failure on one rank is raised on all.
"""

from ckpt.engine.ranks.team import Team
from ckpt.training.costs import log_costs, with_costs
from ckpt.training.report import Report, warn
from ckpt.training.saving.cache import PlanCache
from ckpt.training.saving.committing import commit
from ckpt.training.saving.deltas.row_hashes import RowHashes
from ckpt.training.saving.plan import SavePlan, discarding_on_failure, plan_save
from ckpt.training.saving.request import SaveRequest
from ckpt.training.saving.writing import write_shards


def run_save(request: SaveRequest, hashes: RowHashes, cache: PlanCache, team: Team) -> Report:
    """Saves straight from the live tensors. Training must stand still until it returns."""
    plan = plan_save(request, hashes, cache, team)
    return finish_save(plan, team)


def finish_save(plan: SavePlan, team: Team) -> Report:
    """Writes and commits a planned save. If the plan is staged, this may run in the background."""
    with discarding_on_failure(plan.destination, plan.save_id, plan.on_hosts, team):
        plan.stopwatch.begin("write")
        written = write_shards(plan, team)
        report = commit(plan, written, team)
    if plan.delta:
        plan.delta.hashes.mark_committed(plan.save_id)
    report.notes.extend(plan.notes)
    report = with_costs(report, plan.stopwatch, team, own_bytes=sum(file.size for file in written.files.values()))
    log_costs("Saved", report, team)
    warn(note for note in report.notes if note.kind not in ("partial", "whole"))
    return report
