"""Finds the rows that differ from a parent's, and arranges them in a delta. Saves and conversions both use it."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ckpt.core.arrays import Array
from ckpt.core.reading.context import Context
from ckpt.deltas.bands import GroupBand, bands_of, run_on_bands
from ckpt.deltas.changes import BandChanges, GroupChanges, Summary, family_record
from ckpt.deltas.families import Family, Group
from ckpt.deltas.hashing import RowHasher
from ckpt.deltas.records import FamilyRecord
from ckpt.deltas.selection import FlatPlacement, placements
from ckpt.engine.pool import Progress
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources


class ScannedRows(NamedTuple):
    """The changes of each band that was compared, and the receipts of what was read, which are still to be settled."""

    changes: dict[GroupBand, BandChanges]
    receipts: list[Receipt]


class DeltaArrangement(NamedTuple):
    """The families that a delta stores by rows, and where each of their groups goes, in the order of the records."""

    records: list[FamilyRecord]
    placements: dict[Group, FlatPlacement]


def scan_rows(
    bands: list[GroupBand],
    hasher: RowHasher,
    resources: Resources,
    *,
    parent_hashes: Callable[[GroupBand, Context], Array | None],
    keep_hashes: Callable[[GroupBand, Array], None] | None = None,
    progress: Progress | None = None,
) -> ScannedRows:
    """Hashes the rows of each band, and compares them with the parent's.

    Args:
        hasher: has the new values.
        parent_hashes: returns the parent's hashes of a band, or None if there is no parent.
        keep_hashes: gets a band's new hashes, once they have been compared.
    """
    changes = {}

    def scan(band: GroupBand, context: Context) -> None:
        new = hasher.hashes(*band, context)
        old = parent_hashes(band, context)
        if old is not None:
            changes[band] = BandChanges.of(new != old, new, hasher)
        if keep_hashes:
            keep_hashes(band, new)

    receipts = run_on_bands(scan, bands, resources, progress)
    return ScannedRows(changes, receipts)


def take_changes(by_band: dict[GroupBand, BandChanges], groups: Iterable[Group]) -> dict[Group, GroupChanges]:
    """Joins the bands of each group. It removes them from `by_band`, so that the ids are not held twice."""
    return {group: GroupChanges([by_band.pop(band) for band in bands_of([group])]) for group in groups}


def arrange_delta(families: Iterable[Family], summaries: Mapping[Group, Summary]) -> DeltaArrangement:
    """Chooses the families to store by rows. One that has a group without a summary is stored whole."""
    arrangement = DeltaArrangement([], {})
    for family in families:
        if not all(group in summaries for group in family.groups):
            continue
        record = family_record(family, summaries)
        if record:
            arrangement.records.append(record)
            arrangement.placements.update(zip(family.groups, placements(record)))
    return arrangement
