"""One load: the ranks agree on what they will do, fill their tensors, and hand the rest to its owners."""

import warnings
from collections.abc import Sequence

from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.together import open_together
from ckpt.core.errors import CheckpointError, CheckpointWarning
from ckpt.core.garbage import without_full_collections
from ckpt.core.notes import INEXACT, Note
from ckpt.engine.ranks.team import Team
from ckpt.engine.resources import Resources
from ckpt.live.devices import wait_for
from ckpt.storage.location import locate
from ckpt.training.capture.live_state import LiveState, capture
from ckpt.training.capture.nodes import PerRankLeaf, TensorLeaf
from ckpt.training.costs import ReadMeter, with_costs
from ckpt.training.loading.changes import outside_inference_mode
from ckpt.training.loading.filling import fill_targets, plan_fills
from ckpt.training.loading.id_maps import fetch_id_maps
from ckpt.training.loading.layout import recognize_job, report_for_load
from ckpt.training.loading.plan import LoadPlan, plan_load
from ckpt.training.loading.request import LoadRequest
from ckpt.training.loading.same_save import require_same_save
from ckpt.training.loading.verdict import HookFindings, RankFindings, judge, judge_hooks, untouched_by_hooks
from ckpt.training.loading.warm_start import WarmStart, summary
from ckpt.training.report import Report, warn

_NOTHING_SAVED = "the checkpoint has nothing for it, so it is left as it is"
_PARTLY_OVERWRITTEN = "The state is partly overwritten: load another checkpoint."


@without_full_collections()
def run_load(request: LoadRequest, team: Team) -> Report:
    """Restores a state. Every rank must call it, and a failure on one is raised on all."""
    # The ranks agree on the checkpoint before any `state_dict()`, which may itself be collective.
    stopwatch = request.stopwatch
    stopwatch.begin("open")
    checkpoint, resources, meter = _open(request, team)
    require_same_save(checkpoint, team)

    stopwatch.begin("plan")
    with outside_inference_mode():  # the plan makes the optimizers' new state
        live = capture(request.state, team, for_save=False)
        tables = team.gather_and_broadcast(lambda: report_for_load(live, team), recognize_job)
        warm_start = team.run_on_all(lambda: WarmStart(checkpoint, request.edits, live, tables.tables))
        id_maps = fetch_id_maps(checkpoint, warm_start, tables.tables, team, resources)
        plan = team.run_on_all(
            lambda: plan_load(request, checkpoint, warm_start, id_maps, live, tables, team, resources)
        )
        id_maps.clear()  # the fills need their memory
    report, untouched = team.gather_and_broadcast(
        lambda: RankFindings.of(plan), lambda ranks: judge(ranks, plan, checkpoint, request.strict)
    )
    fills = plan_fills(plan.targets, plan.saved.catalog, checkpoint, team, resources)

    try:
        stopwatch.begin("read")
        report.notes.extend(fill_targets(fills, checkpoint, team))
        stopwatch.begin("restore")
        hooks = team.gather_and_broadcast(
            lambda: _hand_over(plan, live), lambda ranks: judge_hooks(ranks, checkpoint, request.strict)
        )
    except CheckpointError as error:
        raise type(error)(f"{error} {_PARTLY_OVERWRITTEN}") from error
    report.missing.extend(hooks.missing)
    report.unused.extend(hooks.unused)
    report.left_out.extend(hooks.left_out)
    untouched += untouched_by_hooks(live, set(hooks.missing))
    report = with_costs(report, stopwatch, team, own_bytes=meter.bytes)
    _conclude(report, live, untouched, is_warm_start=bool(request.edits))
    return report


def _open(request: LoadRequest, team: Team) -> tuple[Checkpoint, Resources, ReadMeter]:
    def prepare() -> tuple[Resources, ReadMeter]:
        location = locate(request.path, request.storage_options)
        return Resources.of(request.memory, request.workers).between(location), ReadMeter(location)

    def check() -> Checkpoint:
        checkpoint = stored.with_rank_copies()
        checkpoint.files.check()
        return checkpoint

    resources, meter = team.run_on_all(prepare)
    stored = open_together(lambda: Checkpoint(meter.location, request.allow), team)
    return team.run_on_all(check), resources, meter


def _hand_over(plan: LoadPlan, live: LiveState) -> HookFindings:
    leaves = live.each(TensorLeaf)
    inference_keys = [leaf.key for leaf in leaves if any(own.is_inference() for _, own in leaf.tensor.local)]
    try:
        plan.changes.make(inference_keys)
    finally:
        wait_for(plan.targets.devices)
    return HookFindings.of(plan)


def _conclude(report: Report, live: LiveState, untouched: Sequence[str], is_warm_start: bool) -> None:
    """Notes the top-level names that have got nothing, and warns. A warm start says all that it leaves in one line."""
    warned = [note for note in report.notes if note.kind in INEXACT or note.kind == "unchecked"]
    nothing_saved = [Note("unchecked", name, _NOTHING_SAVED) for name in untouched]
    report.notes.extend(nothing_saved)
    not_restored = summary(report) if is_warm_start else ""
    if not_restored:
        warnings.warn(not_restored, CheckpointWarning, stacklevel=2)
        warn(note for note in warned if note.kind != "resized")
    else:
        per_rank = {leaf.key for leaf in live.each(PerRankLeaf)}
        skipped = [note for note in report.notes if note.kind == "skipped" and note.key in per_rank]
        warn([*warned, *skipped, *nothing_saved])
