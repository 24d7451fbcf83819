"""The part of a save that finds the changed rows, and has them written in place of whole shards."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ckpt.checkpoint.identity import content_id
from ckpt.checkpoint.opened import Checkpoint
from ckpt.core import background
from ckpt.core.errors import CheckpointError
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.deltas.changes import GroupChanges, Summary
from ckpt.deltas.families import Group
from ckpt.deltas.hashing import RowHasher
from ckpt.deltas.records import ids_key
from ckpt.deltas.selection import FlatTensor, flat_tensors
from ckpt.engine.ranks.rounds import RoundResult, consult_rank0, of_rank0
from ckpt.engine.ranks.team import Team
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import Location
from ckpt.training.saving.cache import PlanCache
from ckpt.training.saving.dealing import Assignment
from ckpt.training.saving.deltas.planner import (
    DeltaParent,
    DeltaPlanner,
    DivergedGroups,
    RowsToStore,
    ScanOrder,
    ScanReport,
)
from ckpt.training.saving.deltas.row_hashes import LiveRows, RowHashes
from ckpt.training.saving.replicas.copies import HeldPiece


@dataclass(frozen=True, kw_only=True)
class DeltaBase:
    """What a rank compares its rows with: the hashes from its last save if that is the parent, or else the parent.

    Attributes:
        location: the parent's, or None if the save only takes hashes, so that the next can be a delta of it.
        opened: the parent, on rank 0 only. Another rank opens it only if it lacks hashes.
    """

    hashes: RowHashes
    location: Location | None
    opened: DeltaParent | None
    allow: Allow

    def checkpoint(self, parent_id: str) -> Checkpoint:
        """Returns the parent, and refuses if this rank finds another save there than rank 0 has."""
        if self.opened:
            return self.opened.checkpoint
        assert self.location
        parent = Checkpoint(self.location, self.allow)
        if content_id(parent.source) != parent_id:
            raise CheckpointError(f"The ranks find different saves at {parent.location}. Give all the same storage.")
        return parent


@dataclass(frozen=True, kw_only=True)
class DeltaPlan:
    """One rank's part of a delta. Without a parent, it stores nothing by rows.

    Attributes:
        flat: this rank's part of what is stored in place of some keys, and of their ids.
        digests: a checksum of each of this rank's pieces that has been hashed.
        hashes: those of the rows that are being saved.
        parent: with the record for the manifest, on rank 0 only.
    """

    flat: dict[str, FlatTensor]
    rows: RowsToStore
    digests: dict[HeldPiece, int]
    hashes: RowHashes
    parent: DeltaParent | None
    resources: Resources

    def stage(self) -> None:
        """Copies the changed rows, so that training can go on."""

        def stage(tensor: FlatTensor) -> None:
            with self.resources.context() as context:
                tensor.stage(context)

        background.overlapped(stage, self.flat.values(), self.resources.threads)

    def translate(self, assignment: Assignment) -> Assignment:
        """Returns the same share of the work, with each shard's changed rows in its place.

        Whoever writes the first key of a group writes its ids too.
        """
        rows = {}
        ids = {}
        for group, placement in self.rows.placements.items():
            for key, box, _ in group:
                rows[HeldPiece(key, box)] = placement.boxes[key]
            first = group[0]
            ids[HeldPiece(first.key, first.box)] = HeldPiece(ids_key(first.key), placement.boxes[ids_key(first.key)])

        translated = Assignment()
        for piece, stored_key in assignment.writes.items():
            if piece.key not in self.rows.keys:
                translated.writes[piece] = stored_key
            elif piece in rows and rows[piece].numel:  # an empty shard is in no group
                translated.writes[HeldPiece(piece.key, rows[piece])] = stored_key
                if piece in ids:
                    translated.writes[ids[piece]] = ids[piece].key
        for mean in assignment.means:
            box = rows.get(HeldPiece(mean.key, mean.box), mean.box)
            if box.numel:
                translated.means.append(mean._replace(box=box))
        return translated


class _HashedGroups(NamedTuple):
    """One rank's rows after the scan, and a checksum of each group from before its replicas were compared."""

    rows: LiveRows
    digests: dict[Group, int]


class _OwnChanges(NamedTuple):
    """The changed rows of one rank's groups, and the checksums that are valid for its pieces."""

    changes: dict[Group, GroupChanges]
    digests: dict[HeldPiece, int]


def plan_delta(
    tensors: Mapping[str, LazyTensor],
    base: DeltaBase,
    cache: PlanCache,
    save_id: str,
    resources: Resources,
    team: Team,
) -> DeltaPlan:
    """Finds the changed rows. Every rank must call it while training stands still."""
    resources = resources.between(base.location)

    def deal_out(*_: object) -> RoundResult[DeltaPlanner, list[ScanOrder]]:
        planner = DeltaPlanner(cache, base.opened, team.size)
        return RoundResult(kept=planner, sent=planner.scan_orders(save_id))

    dealt = consult_rank0(team, lambda: RoundResult(kept=None, sent=None), deal_out)
    planner = dealt.decided
    order = dealt.answer

    scanned = consult_rank0(
        team,
        lambda: _scan(tensors, order, base, resources),
        lambda _, reports: RoundResult(kept=None, sent=of_rank0(planner).compare_replicas(reports, resources)),
    )
    placed = consult_rank0(
        team,
        lambda: _summarize(scanned.own, scanned.answer, order, team),
        lambda _, summaries: of_rank0(planner).place_rows(summaries),
    )
    flat = team.run_on_all(lambda: flat_tensors(tensors, placed.own.changes, placed.answer.placements))
    return DeltaPlan(
        flat=flat,
        rows=placed.answer,
        digests=placed.own.digests,
        hashes=base.hashes,
        parent=placed.decided,
        resources=resources,
    )


def _scan(
    tensors: Mapping[str, LazyTensor], order: ScanOrder, base: DeltaBase, resources: Resources
) -> RoundResult[_HashedGroups, ScanReport]:
    """Hashes this rank's rows. It reads the parent only for the groups whose hashes it does not have."""
    groups = order.groups.unpack()
    known = base.hashes.begin(order.parent_id, groups)
    parent = None
    if order.parent_id and len(known) < len(groups):
        parent = RowHasher(base.checkpoint(order.parent_id).source.catalog.tensors(), order.seed)
    rows = LiveRows(tensors, order.seed, base.hashes)
    receipts = rows.scan(known, parent, resources)
    digests = {group: base.hashes.digest(group) for group in groups}
    return RoundResult(kept=_HashedGroups(rows, digests), sent=ScanReport(list(digests.values()), receipts))


def _summarize(
    hashed: _HashedGroups, diverged: DivergedGroups, order: ScanOrder, team: Team
) -> RoundResult[_OwnChanges, list[Summary | None]]:
    """Settles which rows have changed. Tensors of which each rank has its own values are left out, and stored whole."""
    hashed.rows.add_diverged_rows(diverged.shards, team)
    hashed.rows.forget(diverged.unsharded)
    # The digests of those go too, since one key of such a group may be the same on all ranks.
    left_out = set(diverged.unsharded)
    groups = [group for group in hashed.digests if group not in left_out]
    digests = {HeldPiece(key, box): hashed.digests[group] for group in groups for key, box, _ in group}
    changes = hashed.rows.take_changes(groups) if order.parent_id else {}
    summaries = [changes[group].summary if group in changes else None for group in hashed.digests]
    return RoundResult(kept=_OwnChanges(changes, digests), sent=summaries)
