"""One save: every rank streams its own shards, and rank 0 commits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ckpt.commit.destination import Destination
from ckpt.core.boxes import Shard
from ckpt.core.errors import UsageError
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.cutting import Wanted
from ckpt.engine.pool import run_units
from ckpt.engine.ranks.team import Team
from ckpt.engine.receipts import Receipt, files_of
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.formats.codecs.values import PickledValue
from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.metadata import METADATA, Item
from ckpt.formats.dcp.output import WrittenPart, dcp_publication
from ckpt.formats.dcp.packer import DcpPacker
from ckpt.formats.manifest import non_finite_notes
from ckpt.formats.names import new_save_id
from ckpt.formats.output import Footprint
from ckpt.formats.provenance import Provenance
from ckpt.live.devices import wait_for
from ckpt.live.tensors import LiveTensor
from ckpt.live.transfers import devices_of, resources_for
from ckpt.storage.location import Location, PathLike, StorageOptions, locate
from ckpt.training.capture.live_state import LiveState, capture
from ckpt.training.capture.nodes import TensorLeaf
from ckpt.training.report import Report, warn
from ckpt.training.saving.averaging import Averaged, Averager
from ckpt.training.saving.checksums import checksums_of
from ckpt.training.saving.copies import HeldPiece
from ckpt.training.saving.delta import DeltaJob
from ckpt.training.saving.finite import FiniteCheck, weight_keys
from ckpt.training.saving.metrics import as_metrics
from ckpt.training.saving.planner import POLICIES, Assignment, SavePlanner
from ckpt.training.saving.report_of_rank import SaveReport, report_of_rank
from ckpt.training.saving.row_hashes import RowHashes
from ckpt.training.saving.staging import Staging


class Written(NamedTuple):
    """What one rank has stored, and those of its weights that are not finite."""

    items: list[Item]
    files: dict[str, FileRecord]
    non_finite: set[str]


@dataclass(frozen=True)
class SaveRequest:
    """The arguments of `save`. `after_commit` runs on rank 0, and `keeps_hashes` prepares for a delta."""

    path: PathLike | Location
    state: Mapping[str, Any]
    overwrite: bool
    on_divergence: str
    allow: Allow
    memory: int | str | None
    workers: int | None
    storage_options: StorageOptions
    parent: PathLike | Location | None = None
    metrics: Mapping[str, Any] | None = None
    after_commit: Callable[[], None] | None = None
    keeps_hashes: bool = False


class SaveJob:
    """Making it is the part of a save during which the job must stand still. `finish` may run in the background."""

    def __init__(self, request: SaveRequest, team: Team, hashes: RowHashes) -> None:
        self._team = team
        self._planner: SavePlanner | None = None
        self._delta: DeltaJob | None = None
        self._staged: Mapping[str, LiveTensor] | None = None
        self._policy = request.on_divergence
        self._after_commit = request.after_commit
        self._own_failure: Exception | None = None
        # The ranks agree that the save can begin before any `state_dict()`, which may itself be collective.
        self._doubtful = team.gather_and_broadcast(lambda: self._check(request, hashes), self._admit)
        live = capture(request.state, team, for_save=True)
        self._save_id, self._replicated = team.gather_and_scatter(lambda: self._report(live), self._plan)
        if self._delta:
            with self._discarding_on_failure():
                self._delta.find_changes(self._planner, self._save_id, self._tensors, self._resources)
        with self._failing_later():
            # Of a delta only the changed rows are seen, which is enough if the parent's are known to be finite.
            by_rows: set[str] = set(self._delta.flat) if self._delta else set()
            doubtful = by_rows if self._doubtful is None else by_rows.intersection(self._doubtful)
            self._finite.check_now(self._tensors, also=doubtful)

    @contextmanager
    def _failing_later(self) -> Iterator[None]:
        """For work between two exchanges. The other ranks hear of its failure at the next one."""
        try:
            yield
        except Exception as error:
            self._own_failure = self._own_failure or error

    def _check(self, request: SaveRequest, hashes: RowHashes) -> tuple[bool, bool]:
        if request.on_divergence not in POLICIES:
            raise UsageError(f"on_divergence must be one of {', '.join(POLICIES)}, not {request.on_divergence!r}.")
        location = locate(request.path, request.storage_options)
        self._allow = resolve(request.allow)
        self._metrics = as_metrics(request.metrics)
        self._destination = Destination(Footprint(location, DCP, [METADATA]), request.overwrite, self._allow)
        self._resources = Resources.of(request.memory, request.workers).between(None, location)
        parent = None if request.parent is None else locate(request.parent, request.storage_options)
        if parent or request.keeps_hashes:
            self._delta = DeltaJob(self._team, hashes, parent, request.allow)
        return parent is None, request.keeps_hashes

    def _admit(self, parents: list[tuple[bool, bool]]) -> list[str] | None:
        """Returns the weights that are not finite in the parent, if there is one and that is known."""
        if len(set(parents)) > 1:
            raise UsageError("Only some ranks name a parent. Every rank must make the same call.")
        self._destination.refuse_existing(others_allowed=True)
        if self._delta is None:
            return None
        self._delta.admit(self._destination.location)
        return self._delta.doubtful_in_parent()

    def _report(self, live: LiveState) -> SaveReport:
        live.find_memory()
        self._tensors: Mapping[str, LiveTensor] = {leaf.key: leaf.tensor for leaf in live.each(TensorLeaf)}
        devices = devices_of(self._tensors.values())
        wait_for(devices)
        self._resources = resources_for(devices, self._resources)
        self._finite = FiniteCheck(weight_keys(live))
        report, self._values = report_of_rank(live, self._team.rank, self._allow)
        return report

    def _plan(self, reports: list[SaveReport]) -> list[tuple[str, list[HeldPiece]]]:
        self._planner = SavePlanner(reports, self._policy)
        self._layout = reports[0].layout
        self._destination.begin()
        save_id = new_save_id()
        return [(save_id, pieces) for pieces in self._planner.replicated_pieces()]

    def stage(self, staging: Staging) -> None:
        """Copies the tensors, so that training can go on."""
        self._resources = self._resources.in_background()
        with self._failing_later():
            self._staged = staging.copy(self._whole_tensors())
            if self._delta:
                self._delta.stage()

    def _whole_tensors(self) -> dict[str, LiveTensor]:
        flat = self._delta.flat if self._delta else {}
        return {key: tensor for key, tensor in self._tensors.items() if key not in flat}

    def finish(self) -> Report:
        with self._discarding_on_failure():
            assignment = self._team.gather_and_scatter(self._checksums, self._assign)
            report = self._team.gather_and_broadcast(lambda: self._write(assignment), self._commit)
        if self._delta:
            self._delta.note_commit(self._save_id)
        warn(report.notes)
        return report

    @contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._team.rank == 0:
                self._destination.discard(self._save_id)
            raise

    def _checksums(self) -> dict[HeldPiece, int]:
        if self._own_failure:
            raise self._own_failure
        self._sources: dict[str, LazyTensor] = {**(self._tensors if self._staged is None else self._staged)}
        known = {}
        if self._delta:
            self._sources.update(self._delta.flat)
            known = self._delta.digests
        self._averager = Averager(self._sources, self._team)
        pieces = [piece for piece in self._replicated if piece not in known and (not piece.box or piece.box.numel)]
        return {**known, **checksums_of(pieces, self._sources, self._values, self._resources)}

    def _assign(self, checksums: list[dict[HeldPiece, int]]) -> list[Assignment]:
        assert self._planner
        return self._planner.assign(checksums)

    def _write(self, assignment: Assignment) -> Written:
        if self._delta:
            assignment = self._delta.translate(assignment)
        self._averager.start(assignment.means)
        try:
            packer = self._packer(assignment)
            receipts = self._write_means(packer, assignment)
        finally:
            self._averager.finish()
        averaged = {HeldPiece(mean.key, mean.box) for mean in assignment.means}
        self._pack(packer, {piece: key for piece, key in assignment.writes.items() if piece not in averaged})
        receipts += run_units(packer.take_units(), self._resources).values()
        return Written(packer.items, files_of(receipts), self._finite.non_finite)

    def _packer(self, assignment: Assignment) -> DcpPacker:
        size = sum(box.numel * self._sources[key].dtype.itemsize for key, box in assignment.writes if box)
        unit_bytes = self._resources.live_unit_bytes(size)
        return DcpPacker(self._destination.folder, "", self._save_id, unit_bytes, self._resources)

    def _write_means(self, packer: DcpPacker, assignment: Assignment) -> list[Receipt]:
        """One worker writes them, in the order in which the other replicas send their bands."""
        for mean in assignment.means:
            if mean.writer == self._team.rank:
                tensor = self._finite.while_read(mean.key, Averaged(mean.key, self._sources[mean.key], self._averager))
                packer.add_tensors([Wanted(mean.key, tensor, [Shard(mean.box, mean.writer)])])
        return list(run_units(packer.take_units(), replace(self._resources, workers=1)).values())

    def _pack(self, packer: DcpPacker, writes: Mapping[HeldPiece, str]) -> None:
        rank = self._team.rank
        shards: dict[tuple[str, str], list[Shard]] = {}
        for (key, box), stored_key in writes.items():
            if box is None:
                packer.add_value(stored_key, PickledValue.of_bytes(key, self._values[key]), rank=rank)
            else:
                shards.setdefault((key, stored_key), []).append(Shard(box, rank))
        packer.add_tensors(
            Wanted(stored_key, self._finite.while_read(key, self._sources[key]), own)
            for (key, stored_key), own in shards.items()
        )
        if rank == self._team.size - 1:
            packer.mark_last_rank(rank)

    def _commit(self, written: list[Written]) -> Report:
        assert self._planner
        non_finite = frozenset().union(*(own.non_finite for own in written))
        catalog = replace(self._planner.catalog, non_finite=non_finite)
        notes = self._planner.notes
        delta = self._delta
        provenance = Provenance(self._layout, notes=notes, metrics=self._metrics, has_checked_weights=True)
        provenance.delta = delta.record if delta else None
        manifest = provenance.manifest(catalog, self._save_id)
        stored = delta.stored_catalog(catalog) if delta else catalog
        manifest.files = {name: record for own in written for name, record in own.files.items()}
        items = _without_clashes([item for own in written for item in own.items])
        self._destination.commit(dcp_publication([WrittenPart("", stored, items, manifest)]))
        if self._after_commit:
            self._after_commit()
        return Report(str(self._destination.location), [*notes, *non_finite_notes(manifest.non_finite or ())])


def _without_clashes(items: list[Item]) -> list[Item]:
    """DCP finds a chunk by its offsets, so an empty shard yields to another rank's shard at the same place."""
    empty_first = sorted(items, key=lambda item: bool(item.box and item.box.numel))
    by_place = {(item.key, item.box.offsets if item.box else None): item for item in empty_first}
    return list(by_place.values())
