"""Finds the rows in which a catalog differs from a parent checkpoint, for `convert --parent`."""

from typing import NamedTuple

from msgspec import structs

from ckpt.checkpoint.opened import Checkpoint
from ckpt.commit.job import JobOptions
from ckpt.core.arrays import Array
from ckpt.core.reading.context import Context
from ckpt.core.reading.stats import Stats
from ckpt.deltas.bands import GroupBand, bands_of
from ckpt.deltas.changes import BandChanges
from ckpt.deltas.families import families_of
from ckpt.deltas.hashing import RowHasher
from ckpt.deltas.records import DeltaRecord
from ckpt.deltas.scan import ScannedRows, arrange_delta, scan_rows, take_changes
from ckpt.deltas.selection import FlatTensor, flat_tensors
from ckpt.engine.receipts import settle, total_stats
from ckpt.tables.table import TableCatalog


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
    groups = [group for family in families for group in family.groups]

    def parent_hashes(band: GroupBand, context: Context) -> Array:
        return old.hashes(*band, context)

    def scan_own_bands() -> ScannedRows:
        bands = bands_of(groups)[team.rank :: team.size]
        return scan_rows(bands, new, options.resources, parent_hashes=parent_hashes, progress=options.progress)

    def merge(scans: list[ScannedRows]) -> tuple[dict[GroupBand, BandChanges], Stats]:
        receipts = [receipt for scan in scans for receipt in scan.receipts]
        with options.resources.context() as context:
            settle(receipts, [*source.source.stored_tensors(), *parent.source.stored_tensors()], context)
        return {band: changes for scan in scans for band, changes in scan.changes.items()}, total_stats(receipts)

    by_band, stats = team.gather_and_broadcast(scan_own_bands, merge)
    changes = take_changes(by_band, groups)
    arrangement = arrange_delta(families, {group: own.summary for group, own in changes.items()})
    flat = flat_tensors(tensors, changes, arrangement.placements)
    return Delta(structs.replace(record, families=arrangement.records), flat, stats)
