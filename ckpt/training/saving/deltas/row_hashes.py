"""The hashes of a rank's rows, and the comparison that finds the changed ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.deltas.bands import GroupBand, bands_of
from ckpt.deltas.changes import BandChanges, GroupChanges
from ckpt.deltas.families import Group
from ckpt.deltas.hashing import HASH, RowHasher
from ckpt.deltas.records import BAND_ROWS
from ckpt.deltas.scan import scan_rows, take_changes
from ckpt.engine.ranks.team import Team
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources
from ckpt.live.hashing import LiveHasher
from ckpt.training.replicas import ReplicaExchange


class HeldGroup(NamedTuple):
    """A group, and the ranks that hold it."""

    group: Group
    ranks: Sequence[int]


class RowHashes:
    """For each row that a rank holds, the hash of what one save has stored for it.

    A save overwrites them as it goes, so that there is only ever one set. They count again once it has committed.

    Attributes:
        save_id: the save that they are of, or None while they are of none.
    """

    def __init__(self) -> None:
        self.save_id: str | None = None
        self.by_group: dict[Group, Array] = {}

    def begin(self, parent_id: str | None, groups: Sequence[Group]) -> set[Group]:
        """Makes room for these groups, and returns those whose hashes are the parent's."""
        known = set(groups) & self.by_group.keys() if parent_id and parent_id == self.save_id else set()
        self.save_id = None
        self.by_group = {group: self.by_group[group] for group in groups if group in self.by_group}
        for group in groups:
            if group not in self.by_group:
                self.by_group[group] = np.empty(group[0].box.sizes[0], HASH)
        return known

    def of(self, band: GroupBand) -> Array:
        """Returns the memory that holds the hashes of a band."""
        return self.by_group[band.group][band.number * BAND_ROWS :][:BAND_ROWS]

    def renew(self, band: GroupBand, hashes: Array) -> None:
        self.of(band)[:] = hashes

    def digest(self, group: Group) -> int:
        """Returns a checksum of a group's values, by which its replicas are compared."""
        return crc32(self.by_group[group].data)

    def mark_committed(self, save_id: str) -> None:
        """Makes the hashes count as those of this save."""
        self.save_id = save_id


class LiveRows:
    """The rows that a rank holds during one save. It renews their hashes, and collects those that have changed."""

    def __init__(self, tensors: Mapping[str, LazyTensor], seed: str, hashes: RowHashes) -> None:
        self._hasher = LiveHasher(tensors, seed)
        self._hashes = hashes
        self._changes: dict[GroupBand, BandChanges] = {}

    def scan(self, known: set[Group], parent: RowHasher | None, resources: Resources) -> list[Receipt]:
        """Compares the `known` groups with their old hashes, and the others with the parent if there is one."""

        def parent_hashes(band: GroupBand, context: Context) -> Array | None:
            if band.group in known:
                return self._hashes.of(band)
            return parent.hashes(*band, context) if parent else None

        bands = bands_of(self._hashes.by_group)
        scanned = scan_rows(bands, self._hasher, resources, parent_hashes=parent_hashes, keep_hashes=self._hashes.renew)
        self._changes = scanned.changes
        return scanned.receipts

    def add_diverged_rows(self, groups: Sequence[HeldGroup], team: Team) -> None:
        """Counts the rows in which replicas differ as changed, in this save and in the next.

        What is stored for such a row is no replica's own, so no replica's hash says anything about it. All holders of
        the groups must call this, with the groups in the same order.
        """
        exchange = ReplicaExchange(team)
        for group, ranks in groups:
            for band in bands_of([group]):
                self._compare_replicas(band, ranks, exchange)
        exchange.raise_failure()

    def forget(self, groups: Iterable[Group]) -> None:
        """Drops the hashes of groups of which each rank has its own values."""
        for group in groups:
            del self._hashes.by_group[group]

    def take_changes(self, groups: Iterable[Group]) -> dict[Group, GroupChanges]:
        """Returns the changed rows of these groups. It can be asked only once for each."""
        return take_changes(self._changes, groups)

    def _compare_replicas(self, band: GroupBand, ranks: Sequence[int], exchange: ReplicaExchange) -> None:
        """The first of the ranks finds the rows whose hashes differ, and tells the others."""
        hashes = self._hashes.of(band)
        differs = np.zeros(len(hashes), bool)

        def copy_own(memory: Array) -> None:
            memory[:] = hashes

        def compare(theirs: Array) -> None:
            differs[theirs != hashes] = True

        exchange.collect(np.empty_like(hashes), ranks, ranks[0], fill=copy_own, take=compare)
        exchange.spread(differs, ranks, ranks[0], take=partial(self._add_rows, band))

    def _add_rows(self, band: GroupBand, differs: Array) -> None:
        hashes = self._hashes.of(band)
        np.invert(hashes, out=hashes, where=differs)
        if band in self._changes:
            differs[self._changes[band].ids] = True
            self._changes[band] = BandChanges.of(differs, hashes, self._hasher)
