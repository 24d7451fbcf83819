"""The last round of a save, in which rank 0 makes a checkpoint of what the ranks have written."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckpt.checkpoint.outlines import remember
from ckpt.core.errors import CheckpointError
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.engine.ranks.packed import Packed, fingerprint
from ckpt.engine.ranks.team import Team
from ckpt.formats.codecs.unpickle import paused_gc
from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.metadata import METADATA, EncodedChunks, Item, encode_chunks, without_save_id
from ckpt.formats.dcp.output import WrittenPart, dcp_publication
from ckpt.formats.manifest import Manifest, non_finite_notes
from ckpt.formats.provenance import Provenance
from ckpt.formats.source import Source
from ckpt.runs.keeping.holds import hold_parent
from ckpt.storage.location import Location
from ckpt.training.capture.settings import Settings
from ckpt.training.report import Report
from ckpt.training.saving.cache import KeptChunks, PlanCache
from ckpt.training.saving.deltas.planner import DeltaParent
from ckpt.training.saving.plan import SavePlan
from ckpt.training.saving.writing import WrittenShards


class CommitReport(NamedTuple):
    """What one rank tells rank 0 for the commit.

    Attributes:
        chunks: where its tensors lie, without the save id. Rank 0 unpacks them only if some rank's have moved.
        fingerprint: that of the chunks.
        values: where its plain values lie. Their lengths change from save to save.
    """

    chunks: Packed[list[Item]]
    fingerprint: bytes
    values: list[Item]
    files: dict[str, FileRecord]
    non_finite: set[str]
    settings: Packed[dict[str, Settings]]

    @staticmethod
    def of(written: WrittenShards, settings: Packed[dict[str, Settings]], save_id: str) -> "CommitReport":
        chunks = without_save_id([item for item in written.items if item.box is not None], save_id)
        values = [item for item in written.items if item.box is None]
        return CommitReport(Packed(chunks), fingerprint(chunks), values, written.files, written.non_finite, settings)


def commit(plan: SavePlan, written: WrittenShards, team: Team) -> Report:
    """Commits the checkpoint, unless some rank has failed to write. Every rank must call it."""

    def report_written() -> CommitReport:
        plan.failure.raise_if_any()
        return CommitReport.of(written, plan.settings, plan.save_id)

    return team.gather_and_broadcast(report_written, lambda by_rank: _publish(plan, by_rank))


def _publish(plan: SavePlan, by_rank: list[CommitReport]) -> Report:
    """Runs on rank 0, and writes the manifest and DCP's metadata."""
    plan.stopwatch.begin("commit")  # only now has the last rank written its share
    parent = plan.delta.parent if plan.delta else None
    part = written_part(by_rank, plan.cache, plan.save_id, parent)
    manifest = part.manifest
    manifest.metrics = plan.metrics
    manifest.line = plan.line

    if plan.on_hosts:
        plan.on_hosts.take_stock()
    if parent:
        hold_parent(parent.checkpoint.location, plan.destination.location)
        parent.checkpoint.files.check_unchanged(side_files=False)
    plan.destination.commit(dcp_publication([part]))
    if plan.line:
        remember_step(plan.destination.folder, manifest, plan.cache)
    if plan.after_commit:
        plan.after_commit()
    notes = [*manifest.notes, *non_finite_notes(manifest.non_finite or ()), *(parent.notes if parent else ())]
    return Report(str(plan.destination.location), notes)


def written_part(
    by_rank: list[CommitReport], cache: PlanCache, save_id: str, parent: DeltaParent | None
) -> WrittenPart:
    """Returns what the metadata says of the state. It encodes the chunks only if they differ from the last save's."""
    planner = cache.planner
    deal = planner.deal
    non_finite = frozenset(key for written in by_rank for key in written.non_finite)
    settings = planner.settings([written.settings for written in by_rank])
    catalog = replace(deal.catalog, non_finite=non_finite, settings=settings)

    provenance = Provenance(planner.layout_name, notes=[*planner.notes, *deal.notes], has_checked_weights=True)
    provenance.delta = parent.record if parent else None
    manifest = provenance.manifest(catalog, save_id)
    manifest.files = {name: record for written in by_rank for name, record in written.files.items()}

    chunks = [written.chunks for written in by_rank]
    if parent:
        encoded = _encode(parent.stored_catalog(catalog), chunks)
    else:
        fingerprints = [written.fingerprint for written in by_rank]
        if cache.chunks is None or cache.chunks.deal is not deal or cache.chunks.fingerprints != fingerprints:
            cache.chunks = KeptChunks(deal, fingerprints, _encode(catalog, chunks))
        encoded = cache.chunks.encoded
    values = [item for written in by_rank for item in written.values]
    return WrittenPart("", encoded.with_save_id(save_id), values, manifest)


def remember_step(folder: Location, manifest: Manifest, cache: PlanCache) -> None:
    """Spares the manager decoding the step that has just been committed. It never raises, since that is saved."""
    with suppress(CheckpointError):
        step = Source(
            DCP.name,
            folder,
            Catalog({}, cache.planner.deal.catalog.paths),
            markers=[METADATA],
            data_files={name: record.size for name, record in manifest.files.items() if record.size},
            world_size=manifest.topology.world_size,
            manifest=manifest,
            marker_infos={METADATA: folder.children().get(METADATA)},
        )
        remember(step)


def _encode(catalog: Catalog, by_rank: list[Packed[list[Item]]]) -> EncodedChunks:
    with paused_gc():
        return encode_chunks(catalog, _without_clashes([item for packed in by_rank for item in packed.unpack()]))


def _without_clashes(items: list[Item]) -> list[Item]:
    """DCP finds a chunk by its offsets, so an empty shard yields to another rank's shard at the same place."""
    empty_first = sorted(items, key=lambda item: bool(item.box and item.box.numel))
    by_place = {(item.key, item.box.offsets if item.box else None): item for item in empty_first}
    return list(by_place.values())
