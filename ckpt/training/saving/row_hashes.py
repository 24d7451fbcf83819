"""The hashes of a rank's rows, and the comparison that finds the changed ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.deltas.bands import GroupBand, bands_of, run_on_bands
from ckpt.deltas.changes import BandChanges, GroupChanges
from ckpt.deltas.families import Group
from ckpt.deltas.hashing import HASH, RowHasher
from ckpt.deltas.records import BAND_ROWS
from ckpt.engine.ranks.team import Team
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources
from ckpt.live.hashing import LiveHasher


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


class Scan:
    """One pass over a rank's rows, which renews their hashes and finds those that differ from the parent's."""

    def __init__(self, tensors: Mapping[str, LazyTensor], seed: str, hashes: RowHashes) -> None:
        self._hasher = LiveHasher(tensors, seed)
        self._hashes = hashes
        self._found: dict[GroupBand, BandChanges] = {}

    def run(self, known: set[Group], parent: RowHasher | None, resources: Resources) -> list[Receipt]:
        """Compares with the old hashes of the `known` groups, and otherwise with the parent if there is one."""

        def scan(band: GroupBand, context: Context) -> None:
            new = self._hasher.hashes(*band, context)
            if band.group in known:
                self._found[band] = BandChanges.of(new != self._hashes.of(band), new, self._hasher)
            elif parent:
                self._found[band] = BandChanges.of(new != parent.hashes(*band, context), new, self._hasher)
            self._hashes.of(band)[:] = new

        return run_on_bands(scan, bands_of(self._hashes.by_group), resources)

    def digest(self, group: Group) -> int:
        """Returns a checksum of a group's values, by which its replicas are compared."""
        return crc32(self._hashes.by_group[group].data)

    def add_diverged_rows(self, groups: Sequence[tuple[Group, Sequence[int]]], team: Team) -> None:
        """Counts the rows in which replicas differ as changed, in this save and in the next.

        What is stored for such a row is no replica's own, so no replica's hash says anything about it. A rank that
        fails goes on sending and receiving, since the others wait for it.

        Args:
            groups: each with the ranks that hold it, in the same order on all ranks.
        """
        failure = None
        for group, ranks in groups:
            for band in bands_of([group]):
                differs = _differing(self._hashes.of(band), ranks, team)
                try:
                    self._add_rows(band, differs)
                except Exception as error:
                    failure = failure or error
        if failure:
            raise failure

    def _add_rows(self, band: GroupBand, differs: Array) -> None:
        hashes = self._hashes.of(band)
        np.invert(hashes, out=hashes, where=differs)
        if band in self._found:
            differs[self._found[band].ids] = True
            self._found[band] = BandChanges.of(differs, hashes, self._hasher)

    def changes(self, group: Group) -> GroupChanges:
        """Returns a group's changed rows. It can be asked only once for each."""
        return GroupChanges([self._found.pop(band) for band in bands_of([group])])


def _differing(hashes: Array, ranks: Sequence[int], team: Team) -> Array:
    """Returns for each row whether the ranks' hashes of it differ. The first rank works that out for all."""
    first, *others = ranks
    differs = np.zeros(len(hashes), bool)
    if team.rank != first:
        team.send(raw_bytes(hashes), first)
        team.receive(raw_bytes(differs), first)
        return differs
    theirs = np.empty_like(hashes)
    for rank in others:
        team.receive(raw_bytes(theirs), rank)
        differs |= theirs != hashes
    for rank in others:
        team.send(raw_bytes(differs), rank)
    return differs
