"""One rank's plan for a load: which memory gets which values, and what is handed to whom. It changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.ranks.team import Team
from ckpt.engine.resources import Resources
from ckpt.tables.classify import is_fused_state
from ckpt.training.capture.live_state import LiveState
from ckpt.training.capture.nodes import (
    FlatOptimizerBranch,
    ModuleBranch,
    OptimizerBranch,
    PerRankLeaf,
    SchedulerBranch,
    TensorLeaf,
)
from ckpt.training.loading.changes import JobChanges
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.fitted import Fitted
from ckpt.training.loading.layout import JobTables, live_layout
from ckpt.training.loading.modules import ModuleRestorer
from ckpt.training.loading.optimizers.flat import FlatOptimizerRestorer
from ckpt.training.loading.optimizers.moves import Moves
from ckpt.training.loading.optimizers.param_groups import GroupRestorer
from ckpt.training.loading.optimizers.parameter_state import StateRestorer
from ckpt.training.loading.optimizers.restoring import OptimizerRestorer
from ckpt.training.loading.optimizers.schedules import SchedulerRestorer
from ckpt.training.loading.optimizers.stand_ins import StandIns
from ckpt.training.loading.optimizers.suitability import Suitability
from ckpt.training.loading.optimizers.trial import Trials
from ckpt.training.loading.per_rank import PerRankRestorer
from ckpt.training.loading.request import LoadRequest
from ckpt.training.loading.resizing import Resizer
from ckpt.training.loading.restorer import Restorer
from ckpt.training.loading.saved_state import SavedState
from ckpt.training.loading.targets import Targets
from ckpt.training.loading.tensors import TensorRestorer
from ckpt.training.loading.warm_start import WarmStart
from ckpt.transforms.adapt.to_layout import adapt


@dataclass(frozen=True, kw_only=True)
class LoadPlan:
    """What one rank will do, if the plans of all ranks pass.

    Attributes:
        targets: the tensors to fill.
        changes: the calls that follow.
        modules: it will know what the modules' load hooks have made of their keys.
        restored: for each top-level name, whether anything goes there.
    """

    saved: SavedState
    warm_start: WarmStart
    findings: Findings
    targets: Targets
    changes: JobChanges
    modules: ModuleRestorer
    restored: dict[str, bool]


def plan_load(
    request: LoadRequest,
    checkpoint: Checkpoint,
    warm_start: WarmStart,
    id_maps: Mapping[str, LazyTensor],
    live: LiveState,
    tables: JobTables,
    team: Team,
    resources: Resources,
) -> LoadPlan:
    """Pairs this rank's state with the checkpoint. It waits for no other rank."""
    catalog = warm_start.catalog
    saved = SavedState(catalog, checkpoint, team)
    trials = Trials()
    moves = Moves(live, live_layout(live, tables, catalog, warm_start.pairs), catalog, warm_start, trials)
    layout = moves.layout
    source = saved.as_this_rank([key for key in catalog.ranks if warm_start.pairs.live_key(key) in layout.tensors])
    source = replace(source, entries={**source.entries, **id_maps})
    resizer = Resizer(live, layout, request.drop_overflow)
    with resources.context() as context:
        source, resize_notes = resizer.resize(source, context) if request.edits.resize else (source, [])
        adapted = adapt(source, layout, context, drop_overflow=request.drop_overflow)
    findings = Findings(
        used=set(saved.keys) - set(adapted.unused),
        problems=list(adapted.problems),
        notes=[*live.notes, *resize_notes, *adapted.notes],
    )
    fitted = Fitted(adapted, layout.tensors, resizer.heights)
    plan = _restore(live, tables, saved, fitted, warm_start, findings, moves, trials)

    used = {warm_start.saved_keys.get(key, key) for key in findings.used}
    for tensor in checkpoint.source.stored_tensors():
        if tensor.key in used:
            tensor.check_coverage()
    findings.notes[:0] = [*checkpoint.source.notes, *saved.notes]
    return plan


def _restore(
    live: LiveState,
    tables: JobTables,
    saved: SavedState,
    fitted: Fitted,
    warm_start: WarmStart,
    findings: Findings,
    moves: Moves,
    trials: Trials,
) -> LoadPlan:
    """Gives each kind of object its restorer, and walks the state."""
    changes = JobChanges()
    tensors = TensorRestorer(fitted, findings)
    fixed = [leaf for leaf in live.each(TensorLeaf) if leaf.key in fitted.fixed]
    for leaf in fixed:
        tensors.targets.reserve(leaf.tensor)
    dense = [leaf for leaf in fixed if leaf.key not in tables.tables and not is_fused_state(leaf.key)]

    tree = Restorer(
        tensors=tensors, saved_state=saved, fitted=fitted, warm_start=warm_start, findings=findings, changes=changes
    )
    modules = ModuleRestorer(
        tree=tree, tensors=tensors, saved_state=saved, fitted=fitted, findings=findings, changes=changes
    )
    groups = GroupRestorer(moves, saved, warm_start, findings)
    states = StateRestorer(
        tree=tree,
        tensors=tensors,
        stand_ins=StandIns(dense, saved, findings),
        moves=moves,
        groups=groups,
        suitability=Suitability(trials, saved, warm_start, findings),
        saved_state=saved,
        fitted=fitted,
        warm_start=warm_start,
        findings=findings,
    )
    optimizers = OptimizerRestorer(
        tree=tree,
        states=states,
        moves=moves,
        groups=groups,
        saved_state=saved,
        fitted=fitted,
        warm_start=warm_start,
        findings=findings,
        changes=changes,
    )
    flat_optimizers = FlatOptimizerRestorer(
        tree=tree, optimizers=optimizers, fitted=fitted, warm_start=warm_start, findings=findings, changes=changes
    )
    schedulers = SchedulerRestorer(tree=tree, groups=groups, saved_state=saved, findings=findings, changes=changes)
    per_rank = PerRankRestorer(tree=tree, saved_state=saved, findings=findings, changes=changes)
    tree.handlers = {
        PerRankLeaf: per_rank.restore,
        ModuleBranch: modules.restore,
        OptimizerBranch: optimizers.restore,
        FlatOptimizerBranch: flat_optimizers.restore,
        SchedulerBranch: schedulers.restore,
    }
    restored = tree.restore_root(live.root)
    return LoadPlan(
        saved=saved,
        warm_start=warm_start,
        findings=findings,
        targets=tensors.targets,
        changes=changes,
        modules=modules,
        restored=restored,
    )
