"""The last round of a save, in which rank 0 makes a checkpoint of what the ranks have written."""

from dataclasses import replace

from ckpt.engine.ranks.rounds import of_rank0
from ckpt.engine.ranks.team import Team
from ckpt.formats.dcp.metadata import Item
from ckpt.formats.dcp.output import WrittenPart, dcp_publication
from ckpt.formats.manifest import non_finite_notes
from ckpt.formats.provenance import Provenance
from ckpt.runs.keeping.holds import hold_parent
from ckpt.training.report import Report
from ckpt.training.saving.plan import SavePlan
from ckpt.training.saving.writing import WrittenShards


def commit(plan: SavePlan, written: WrittenShards, team: Team) -> Report:
    """Commits the checkpoint, unless some rank has failed to write. Every rank must call it."""

    def report_written() -> WrittenShards:
        plan.failure.raise_if_any()
        return written

    return team.gather_and_broadcast(report_written, lambda by_rank: _publish(plan, by_rank))


def _publish(plan: SavePlan, by_rank: list[WrittenShards]) -> Report:
    """Runs on rank 0, and writes the manifest and DCP's metadata."""
    plan.stopwatch.begin("commit")  # only now has the last rank written its share
    planner = of_rank0(plan.planner)
    non_finite = frozenset(key for written in by_rank for key in written.non_finite)
    catalog = replace(planner.catalog, non_finite=non_finite)
    parent = plan.delta.parent if plan.delta else None

    provenance = Provenance(planner.layout_name, notes=planner.notes, metrics=plan.metrics, has_checked_weights=True)
    provenance.delta = parent.record if parent else None
    manifest = provenance.manifest(catalog, plan.save_id)
    manifest.line = plan.line
    manifest.files = {name: record for written in by_rank for name, record in written.files.items()}
    stored = parent.stored_catalog(catalog) if parent else catalog
    items = _without_clashes([item for written in by_rank for item in written.items])

    if plan.on_hosts:
        plan.on_hosts.take_stock()
    if parent:
        hold_parent(parent.checkpoint.location, plan.destination.location)
        parent.checkpoint.files.check_unchanged(side_files=False)
    plan.destination.commit(dcp_publication([WrittenPart("", stored, items, manifest)]))
    if plan.after_commit:
        plan.after_commit()
    notes = [*planner.notes, *non_finite_notes(manifest.non_finite or ()), *(parent.notes if parent else ())]
    return Report(str(plan.destination.location), notes)


def _without_clashes(items: list[Item]) -> list[Item]:
    """DCP finds a chunk by its offsets, so an empty shard yields to another rank's shard at the same place."""
    empty_first = sorted(items, key=lambda item: bool(item.box and item.box.numel))
    by_place = {(item.key, item.box.offsets if item.box else None): item for item in empty_first}
    return list(by_place.values())
