"""Rank 0's part of a delta: its parent, which rank compares which rows, and what is stored by rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.outlines import forget
from ckpt.checkpoint.parents import next_record
from ckpt.commit.refusals import refuse_overlap_with
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog
from ckpt.deltas.changes import Summary
from ckpt.deltas.families import Group
from ckpt.deltas.records import ID, DeltaRecord
from ckpt.deltas.scan import arrange_delta
from ckpt.deltas.selection import FlatPlacement, FlatTensor, as_stored
from ckpt.engine.ranks.packed import Packed
from ckpt.engine.ranks.rounds import RoundResult
from ckpt.engine.receipts import Receipt, settle
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow, paused_gc
from ckpt.storage.location import Location
from ckpt.training.saving.cache import PlanCache
from ckpt.training.saving.deltas.row_hashes import HeldGroup
from ckpt.training.saving.deltas.stored_whole import whole_notes
from ckpt.training.saving.grouping import Grouping


@dataclass(frozen=True)
class DeltaParent:
    """The checkpoint that a delta builds on. Only rank 0 has one.

    Attributes:
        record: for the delta's manifest. It has no families until the changed rows are known.
        notes: on what is stored whole, once that is known.
    """

    checkpoint: Checkpoint
    record: DeltaRecord
    notes: Sequence[Note] = ()

    @property
    def non_finite(self) -> list[str] | None:
        """The parent's weights that hold NaN or infinity, or None if that is not known."""
        manifest = self.checkpoint.manifest
        return manifest.non_finite if manifest and not manifest.job else None  # a conversion may have overflowed

    def stored_catalog(self, catalog: Catalog) -> Catalog:
        """Returns the delta's catalog for DCP's metadata, with flat tensors in place of what is stored by rows."""
        flat = {}
        for family in self.record.families:
            for key in family.shapes:
                flat[key] = FlatTensor(catalog.tensor(key).dtype, family.stored_numel(key))
            flat[family.ids_key] = FlatTensor(ID, family.row_count)
        return as_stored(catalog, flat)


def open_parent(location: Location, delta_location: Location, allow: Allow) -> DeltaParent:
    """Opens a parent, and refuses one that a delta at this place cannot have."""
    forget(location)  # its entries are needed, and damage must show before the save begins
    checkpoint = Checkpoint(location, allow)
    checkpoint.files.check()
    refuse_overlap_with(checkpoint.files, delta_location)
    return DeltaParent(checkpoint, next_record(delta_location, location, checkpoint.source))


class ScanOrder(NamedTuple):
    """The groups that one rank holds, the seed of their hashes, and the save that it is to compare them with."""

    groups: Packed[list[Group]]
    seed: str
    parent_id: str | None


class ScanReport(NamedTuple):
    """A checksum of each of one rank's groups, and the receipts of what it has read of the parent."""

    digests: list[int]
    receipts: list[Receipt]


class DivergedGroups(NamedTuple):
    """The groups of one rank whose holders differ: shards of 2D replicas, and tensors that are not sharded."""

    shards: list[HeldGroup]
    unsharded: list[Group]


class RowsToStore(NamedTuple):
    """All keys that are stored by rows, and where one rank's groups go in their flat tensors."""

    keys: set[str]
    placements: dict[Group, FlatPlacement]


class DeltaPlanner:
    """Makes rank 0's decision in each round of `plan_delta`. Each method returns an answer for every rank."""

    def __init__(self, cache: PlanCache, parent: DeltaParent | None, world_size: int) -> None:
        planner = cache.planner
        parent_catalog = parent.checkpoint.source.catalog if parent else None
        if cache.grouping is None or not cache.grouping.serves(planner, parent_catalog):
            with paused_gc():
                cache.grouping = Grouping(planner, parent_catalog, world_size)
        self._grouping = cache.grouping
        self._families = cache.grouping.families
        self._sharded_keys = planner.sharded_keys
        self._catalog = planner.catalog
        self._parent = parent

    def scan_orders(self, save_id: str) -> list[ScanOrder]:
        """Tells each rank what to hash. A save without a parent starts a chain, and its id is the chain's seed."""
        seed = self._parent.record.seed if self._parent else save_id
        parent_id = self._parent.record.parent.id if self._parent else None
        return [ScanOrder(groups, seed, parent_id) for groups in self._grouping.packed]

    def compare_replicas(self, reports: Sequence[ScanReport], resources: Resources) -> list[DivergedGroups]:
        """Checks the CRCs of what the ranks have read of the parent, and finds the groups whose holders differ."""
        if self._parent:
            receipts = [receipt for report in reports for receipt in report.receipts]
            with resources.context() as context:
                settle(receipts, self._parent.checkpoint.source.stored_tensors(), context)
        diverged = [DivergedGroups([], []) for _ in reports]
        digests = [dict(zip(groups, own.digests, strict=True)) for groups, own in zip(self._grouping.by_rank, reports)]
        for group, ranks in self._grouping.held:
            if len(ranks) == 1 or len({digests[rank][group] for rank in ranks}) == 1:
                continue
            for rank in ranks:
                if group[0].key in self._sharded_keys:
                    diverged[rank].shards.append(HeldGroup(group, ranks))
                else:
                    diverged[rank].unsharded.append(group)
        return diverged

    def place_rows(
        self, summaries: Sequence[Sequence[Summary | None]]
    ) -> RoundResult[DeltaParent | None, list[RowsToStore]]:
        """Chooses what is stored by rows, and keeps the parent with the finished record."""
        if self._parent is None:
            return RoundResult(kept=None, sent=[RowsToStore(set(), {})] * len(summaries))
        with paused_gc():
            agreed = self._agreed([dict(zip(*own, strict=True)) for own in zip(self._grouping.by_rank, summaries)])
            arrangement = arrange_delta(self._families, agreed)
        keys = {key for record in arrangement.records for key in record.shapes}
        answers = [RowsToStore(keys, {}) for _ in summaries]
        for group, ranks in self._grouping.held:
            if group in arrangement.placements:
                for rank in ranks:
                    answers[rank].placements[group] = arrangement.placements[group]
        parent = self._parent
        saved = parent.checkpoint.source.catalog
        notes = whole_notes(self._catalog, saved, self._families, compared=agreed, by_rows=keys)
        parent = replace(parent, record=structs.replace(parent.record, families=arrangement.records), notes=notes)
        return RoundResult(kept=parent, sent=answers)

    def _agreed(self, summaries: Sequence[Mapping[Group, Summary | None]]) -> dict[Group, Summary]:
        """Returns the summary of each group whose holders have all found the same rows, since any may write it."""
        agreed = {}
        for group, ranks in self._grouping.held:
            first, *others = (summaries[rank].get(group) for rank in ranks)
            if first is not None and all(other == first for other in others):
                agreed[group] = first
        return agreed
