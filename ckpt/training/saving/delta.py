"""The part of a save that finds the changed rows, and has them written in place of whole shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from ckpt.checkpoint.identity import content_id
from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.parents import next_record
from ckpt.commit.refusals import refuse_overlap_with
from ckpt.core import background
from ckpt.core.errors import CheckpointError
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.deltas.changes import Summary, family_record
from ckpt.deltas.families import Family, Group, families_of
from ckpt.deltas.hashing import RowHasher
from ckpt.deltas.records import ID, DeltaRecord, ids_key
from ckpt.deltas.selection import FlatPlacement, FlatTensor, as_stored, flat_tensors, placements
from ckpt.engine.ranks.team import Team
from ckpt.engine.receipts import Receipt, settle
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import Location
from ckpt.training.saving.copies import HeldPiece
from ckpt.training.saving.planner import Assignment, SavePlanner
from ckpt.training.saving.row_hashes import RowHashes, Scan


class _Share(NamedTuple):
    """The groups that one rank holds, and what it is to compare them with."""

    groups: list[Group]
    seed: str
    parent_id: str | None


class _Diverged(NamedTuple):
    """The groups of one rank whose holders differ: shards, each with those ranks, and tensors that are not sharded."""

    shards: list[tuple[Group, Sequence[int]]]
    others: list[Group]


class DeltaJob:
    """Without a parent it only takes the hashes, so that the next save can be a delta of this one.

    Attributes:
        flat: this rank's part of what is stored in place of some keys, and of their ids.
        digests: a checksum of each of this rank's pieces that has been hashed.
        record: for the manifest, on rank 0.
    """

    def __init__(self, team: Team, hashes: RowHashes, parent: Location | None, allow: Allow) -> None:
        self.flat: dict[str, FlatTensor] = {}
        self.digests: dict[HeldPiece, int] = {}
        self.record: DeltaRecord | None = None
        self._team = team
        self._hashes = hashes
        self._parent_location = parent
        self._allow = allow
        self._parent: Checkpoint | None = None
        self._placed: dict[Group, FlatPlacement] = {}

    def admit(self, location: Location) -> None:
        """Runs on rank 0, and refuses a parent that a delta at this place cannot have."""
        if self._parent_location:
            self._parent = Checkpoint(self._parent_location, self._allow)
            self._parent.files.check()
            refuse_overlap_with(self._parent.files, location)
            self.record = next_record(location, self._parent_location, self._parent.source)

    def doubtful_in_parent(self) -> list[str] | None:
        """Runs on rank 0, and returns the parent's weights that are not finite. None if that is not known."""
        manifest = self._parent.manifest if self._parent else None
        return manifest.non_finite if manifest and not manifest.job else None  # a conversion may have overflowed

    def find_changes(
        self, planner: SavePlanner | None, save_id: str, tensors: Mapping[str, LazyTensor], resources: Resources
    ) -> None:
        """Every rank calls this while the job stands still. Only rank 0 has the planner."""
        team = self._team
        self._tensors = tensors
        self._resources = resources.between(self._parent_location)
        share = team.gather_and_scatter(lambda: None, lambda _: self._deal(planner, save_id))
        diverged = team.gather_and_scatter(lambda: self._scan_rows(share), self._compare_replicas)
        self._flat_keys, self._placed = team.gather_and_scatter(lambda: self._summarize(share, diverged), self._place)
        self.flat = team.run_on_all(lambda: flat_tensors(tensors, self._changes, self._placed))

    def _deal(self, planner: SavePlanner | None, save_id: str) -> list[_Share]:
        assert planner
        parent = self._parent.source.catalog if self._parent else None
        self._families = families_of(planner.catalog, planner.holders_by_box(), parent)
        self._sharded_keys = planner.sharded_keys
        seed = self.record.seed if self.record else save_id
        shares = [_Share([], seed, self.record.parent.id if self.record else None) for _ in range(self._team.size)]
        for family in self._families:
            for group, ranks in zip(family.groups, family.ranks):
                for rank in ranks:
                    shares[rank].groups.append(group)
        return shares

    def _scan_rows(self, share: _Share) -> tuple[dict[Group, int], list[Receipt]]:
        known = self._hashes.begin(share.parent_id, share.groups)
        parent = None
        if share.parent_id and len(known) < len(share.groups):
            parent = RowHasher(self._open_parent(share.parent_id).source.catalog.tensors(), share.seed)
        self._scan = Scan(self._tensors, share.seed, self._hashes)
        receipts = self._scan.run(known, parent, self._resources)
        digests = {group: self._scan.digest(group) for group in share.groups}
        self.digests = {HeldPiece(key, box): digest for group, digest in digests.items() for key, box, _ in group}
        return digests, receipts

    def _open_parent(self, parent_id: str) -> Checkpoint:
        assert self._parent_location
        parent = self._parent or Checkpoint(self._parent_location, self._allow)
        if parent is not self._parent and content_id(parent.source) != parent_id:
            raise CheckpointError(f"The ranks find different saves at {parent.location}. Give all the same storage.")
        return parent

    def _compare_replicas(self, results: list[tuple[dict[Group, int], list[Receipt]]]) -> list[_Diverged]:
        if self._parent:
            with self._resources.context() as context:
                settle([one for _, own in results for one in own], self._parent.source.stored_tensors(), context)
        diverged = [_Diverged([], []) for _ in results]
        for family in self._families:
            for group, ranks in zip(family.groups, family.ranks):
                if len({results[rank][0][group] for rank in ranks}) == 1:
                    continue
                for rank in ranks:
                    if group[0].key in self._sharded_keys:
                        diverged[rank].shards.append((group, ranks))
                    else:
                        diverged[rank].others.append(group)
        return diverged

    def _summarize(self, share: _Share, diverged: _Diverged) -> dict[Group, Summary]:
        """Leaves out the tensors of which each rank has its own values. They are stored whole."""
        self._scan.add_diverged_rows(diverged.shards, self._team)
        for group in diverged.others:
            del self._hashes.by_group[group]
            for key, box, _ in group:  # one key of the group may be the same on all ranks
                del self.digests[HeldPiece(key, box)]
        groups = self._hashes.by_group if share.parent_id else ()
        self._changes = {group: self._scan.changes(group) for group in groups}
        return {group: changes.summary for group, changes in self._changes.items()}

    def _place(self, summaries: list[dict[Group, Summary]]) -> list[tuple[set[str], dict[Group, FlatPlacement]]]:
        """Returns for each rank all keys that are stored by rows, and where its own groups go."""
        placed: list[dict[Group, FlatPlacement]] = [{} for _ in summaries]
        records = []
        for family in self._families:
            agreed = _agreed(family, summaries)
            record = family_record(family, agreed) if agreed else None
            if record is None:
                continue
            records.append(record)
            for group, ranks, placement in zip(family.groups, family.ranks, placements(record)):
                for rank in ranks:
                    placed[rank][group] = placement
        if self.record:
            self.record = structs.replace(self.record, families=records)
        keys = {key for record in records for key in record.shapes}
        return [(keys, own) for own in placed]

    def stage(self) -> None:
        """Copies the changed rows, so that training can go on."""

        def stage(tensor: FlatTensor) -> None:
            with self._resources.context() as context:
                tensor.stage(context)

        background.overlapped(stage, self.flat.values(), self._resources.threads)

    def translate(self, assignment: Assignment) -> Assignment:
        """Returns the same share of the work, with each shard's changed rows in its place.

        Whoever writes the first key of a group writes its ids too.
        """
        rows = {}
        ids = {}
        for group, placement in self._placed.items():
            for key, box, _ in group:
                rows[HeldPiece(key, box)] = placement.boxes[key]
            first = group[0]
            ids[HeldPiece(first.key, first.box)] = HeldPiece(ids_key(first.key), placement.boxes[ids_key(first.key)])

        translated = Assignment()
        for piece, stored_key in assignment.writes.items():
            if piece.key not in self._flat_keys:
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

    def stored_catalog(self, catalog: Catalog) -> Catalog:
        """Runs on rank 0, and returns the catalog for DCP's metadata. It refuses if the parent has changed."""
        if self.record is None or self._parent is None:
            return catalog
        self._parent.files.check_unchanged(side_files=False)
        flat = {}
        for family in self.record.families:
            for key in family.shapes:
                flat[key] = FlatTensor(catalog.tensor(key).dtype, family.stored_numel(key))
            flat[family.ids_key] = FlatTensor(ID, family.row_count)
        return as_stored(catalog, flat)

    def note_commit(self, save_id: str) -> None:
        self._hashes.save_id = save_id


def _agreed(family: Family, summaries: Sequence[Mapping[Group, Summary]]) -> dict[Group, Summary] | None:
    """Returns the summary of each group, unless its holders have found different rows: any of them may write it."""
    agreed = {}
    for group, ranks in zip(family.groups, family.ranks):
        first, *others = (summaries[rank].get(group) for rank in ranks)
        if first is None or any(other != first for other in others):
            return None
        agreed[group] = first
    return agreed
