"""The rows of a group that differ from the parent's."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array, dtype_named
from ckpt.core.boxes import boundaries
from ckpt.core.reading.checksums import crc32
from ckpt.deltas.families import Family, Group
from ckpt.deltas.hashing import RowHasher
from ckpt.deltas.records import BAND_ROWS, ID, FamilyRecord, ShardRecord, row_numel

_MAX_SHARE = 0.5  # a family of which more has changed is stored whole


class BandChanges(NamedTuple):
    """The ids of a band's changed rows, and the check of its other rows."""

    ids: Array
    check: int

    @staticmethod
    def of(is_changed: Array, hashes: Array, hasher: RowHasher) -> BandChanges:
        ids = np.flatnonzero(is_changed)
        return BandChanges(ids.astype(ID), hasher.check(hashes, ids))


class Summary(NamedTuple):
    """A group's changes without the ids themselves. Two ranks have equal summaries if they have found the same."""

    counts: list[int]
    checks: list[int]
    ids_crc: int


class GroupChanges:
    """A group's changed rows, in ascending order.

    Attributes:
        ids: the number of each within its band.
    """

    def __init__(self, bands: Sequence[BandChanges]) -> None:
        self.ids = np.concatenate([band.ids for band in bands])
        counts = [len(band.ids) for band in bands]
        self.summary = Summary(counts, [band.check for band in bands], crc32(self.ids.data))

    def __len__(self) -> int:
        return len(self.ids)

    @functools.cached_property
    def _band_stops(self) -> Array:
        return np.array(boundaries(self.summary.counts)[1:])

    def rows(self, start: int, stop: int) -> Array:
        """Returns those from position `start` up to `stop`, counted from the first row of the shard."""
        bands = np.searchsorted(self._band_stops, np.arange(start, stop), side="right")
        return bands * BAND_ROWS + self.ids[start:stop]  # type: ignore[no-any-return]


def family_record(family: Family, summaries: Mapping[Group, Summary]) -> FamilyRecord | None:
    """Returns the record of a family, or None if it is better stored whole."""
    shards = []
    changed_bytes = 0
    all_bytes = 0
    for group, ranks in zip(family.groups, family.ranks):
        counts, checks, _ = summaries[group]
        shards.append(ShardRecord([member.box for member in group], ranks[0], counts, checks))
        row_bytes = sum(row_numel(box) * dtype_named(dtype).itemsize for _, box, dtype in group)
        changed_bytes += sum(counts) * row_bytes
        all_bytes += group[0].box.sizes[0] * row_bytes
    return FamilyRecord(family.shapes, shards) if changed_bytes <= _MAX_SHARE * all_bytes else None
