"""Finds the rows in which a catalog differs from a parent checkpoint, for `convert --parent`."""

from typing import NamedTuple

from msgspec import structs

from ckpt.checkpoint.opened import Checkpoint
from ckpt.commit.job import JobOptions
from ckpt.core.reading.context import Context
from ckpt.core.reading.stats import Stats
from ckpt.deltas.bands import GroupBand, bands_of, run_on_bands
from ckpt.deltas.changes import BandChanges, GroupChanges, family_record
from ckpt.deltas.families import Group, families_of
from ckpt.deltas.hashing import RowHasher
from ckpt.deltas.records import DeltaRecord, band_count
from ckpt.deltas.selection import FlatPlacement, FlatTensor, flat_tensors, placements
from ckpt.engine.receipts import Receipt, settle, total_stats
from ckpt.tables.table import TableCatalog

_Share = tuple[dict[GroupBand, BandChanges], list[Receipt]]


class Delta(NamedTuple):
    """A delta that is ready to be written.

    Attributes:
        flat: what is stored in place of its families' keys, and their ids.
        stats: what the transforms have counted on all rows of these keys.
    """

    record: DeltaRecord
    flat: dict[str, FlatTensor]
    stats: Stats


def find_delta(
    catalog: TableCatalog, source: Checkpoint, parent: Checkpoint, record: DeltaRecord, options: JobOptions
) -> Delta:
    """Reads both sides once. It keeps the ids of the changed rows, and reads their values again when they are written.

    Args:
        catalog: what is to be stored, which was made from `source`.
        record: that of the new delta, without families.
    """
    team = options.team
    tensors = catalog.tensors()
    holders = {key: {box: (rank,) for box, rank in tensor.shards} for key, tensor in tensors.items()}
    families = families_of(catalog, holders, parent.source.catalog, by_rank=False)
    new = RowHasher(tensors, record.seed)
    old = RowHasher(parent.source.catalog.tensors(), record.seed)
    bands = bands_of(group for family in families for group in family.groups)

    def scan() -> _Share:
        found = {}

        def compare(band: GroupBand, context: Context) -> None:
            hashes = new.hashes(*band, context)
            found[band] = BandChanges.of(hashes != old.hashes(*band, context), hashes, new)

        return found, run_on_bands(compare, bands[team.rank :: team.size], options.resources, options.progress)

    def merge(shares: list[_Share]) -> tuple[dict[GroupBand, BandChanges], Stats]:
        receipts = [receipt for _, own in shares for receipt in own]
        with options.resources.context() as context:
            settle(receipts, [*source.source.stored_tensors(), *parent.source.stored_tensors()], context)
        return {band: changes for own, _ in shares for band, changes in own.items()}, total_stats(receipts)

    by_band, stats = team.gather_and_broadcast(scan, merge)
    records = []
    changes = {}
    placed: dict[Group, FlatPlacement] = {}
    for family in families:
        for group in family.groups:
            changes[group] = GroupChanges(
                [by_band[GroupBand(group, number)] for number in range(band_count(group[0].box))]
            )
        own = family_record(family, {group: changes[group].summary for group in family.groups})
        if own:
            records.append(own)
            placed.update(zip(family.groups, placements(own)))
    return Delta(structs.replace(record, families=records), flat_tensors(tensors, changes, placed), stats)
