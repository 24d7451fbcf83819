"""Reads a dump's keys: whether each is on its rank and there only once, and where it goes in another world size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.dynamic import routing
from ckpt.dynamic.reader import KEY, Records, RecordSpan, StoredDump
from ckpt.dynamic.sorting import Tally, find_duplicates, memory_for_one_sort
from ckpt.engine.pool import Advance, Progress, run_units
from ckpt.engine.ranks.team import Team
from ckpt.engine.receipts import Finding, Receipt
from ckpt.engine.resources import Resources, unit_bytes

_ROUTING_BYTES = 4 * KEY.itemsize  # a block of keys, and what is computed from it, should stay in the cache


class KeyBand(NamedTuple):
    """Records of one rank, and how many of them go to each rank of the target."""

    span: RecordSpan
    counts: Array


@dataclass
class _RankReport:
    bands: list[KeyBand] = field(default_factory=list)
    misrouted: Tally = field(default_factory=Tally)
    duplicates: Tally = field(default_factory=Tally)
    unloadable: int = 0


class KeyReport(NamedTuple):
    """What the keys of one dump have shown.

    Attributes:
        findings: The damage.
        notes: What the library's loader would lose under the target's world size, and what could not be checked.
        bands: All records in order, by the name of their array of keys. Empty if the keys cannot be routed.
    """

    findings: list[Finding]
    notes: list[Note]
    bands: dict[str, list[KeyBand]]


def check_keys(
    targets: Sequence[tuple[StoredDump, int]], resources: Resources, team: Team, progress: Progress | None = None
) -> list[KeyReport]:
    """Reads the keys of each dump once, and routes them to the world size beside it. The team shares the work."""
    scans = [
        _RankScan(stored, records, span, world_size, resources)
        for stored, world_size in targets
        for records in stored.all_records
        for span in records.spans()
    ]
    if not scans:
        return []

    def run_share() -> dict[int, _RankReport]:
        share = {index: scan for index, scan in enumerate(scans) if index % team.size == team.rank}
        run_units(share, resources, progress)
        return {index: scan.report for index, scan in share.items()}

    def summarize(shares: list[dict[int, _RankReport]]) -> list[KeyReport]:
        by_index = {index: report for share in shares for index, report in share.items()}
        in_order = (by_index[index] for index in range(len(scans)))
        return [_summary(stored, world_size, in_order, resources) for stored, world_size in targets]

    return team.gather_and_broadcast(run_share, summarize)


class _RankScan:
    """The unit that reads the keys of one rank."""

    def __init__(
        self, stored: StoredDump, records: Records, span: RecordSpan, world_size: int, resources: Resources
    ) -> None:
        self.nbytes = span.length * KEY.itemsize
        self.memory = min(memory_for_one_sort(span.length), resources.memory // 3)
        self.report = _RankReport()
        self._stored = stored
        self._records = records
        self._span = span
        self._world_size = world_size

    def run(self, context: Context, advance: Advance) -> Receipt:
        self.report.duplicates = find_duplicates(self._routed_keys(context, advance), self._span.length, self.memory)
        return Receipt()

    def _routed_keys(self, context: Context, advance: Advance) -> Iterator[Array]:
        """Yields the rank's keys, and on the way counts where they go."""
        records = self._records
        band_bytes = unit_bytes(records.count * records.row_bytes, self._world_size)
        is_routed = not routing.why_keys_are_not_ids(self._stored.dist_type)
        for span in self._span.cut(max(1, band_bytes // records.row_bytes)):
            band = KeyBand(span, np.zeros(self._world_size, np.int64))
            self.report.bands.append(band)
            for block in records.blocks([span], (), context.block_bytes // _ROUTING_BYTES, context):
                if is_routed:
                    self._route(block.keys, band)
                advance(block.keys.nbytes)
                yield block.keys

    def _route(self, keys: Array, band: KeyBand) -> None:
        stored = self._stored
        owners = routing.owners(keys, stored.dist_type, stored.world_size)
        self.report.misrouted.add(keys[owners != band.span.rank])
        if self._world_size != stored.world_size:
            owners = routing.owners(keys, stored.dist_type, self._world_size)
        band.counts[:] += np.bincount(owners, minlength=self._world_size)
        if stored.dist_type != routing.ROUNDROBIN or keys.min() < 0:
            self.report.unloadable += int(np.count_nonzero(owners != routing.keepers(keys, self._world_size)))


def _summary(stored: StoredDump, world_size: int, reports: Iterator[_RankReport], resources: Resources) -> KeyReport:
    """Takes this dump's reports from the iterator, which has them in the order of its records and ranks."""
    summary = KeyReport([], [], {})
    unloadable = 0
    reason = routing.why_keys_are_not_ids(stored.dist_type)
    for records in stored.all_records:
        own = [next(reports) for _ in records.counts]
        summary.findings.extend(_findings(stored, records, own, resources))
        unloadable += sum(report.unloadable for report in own)
        if not reason:
            summary.bands[records.key_array] = [band for report in own for band in report.bands]
    if reason:
        summary.notes.append(Note("unchecked", stored.dump.full_name, f"the ranks of its keys, since {reason}"))
    if unloadable:
        summary.notes.append(_loader_note(stored, world_size, unloadable))
    return summary


def _findings(
    stored: StoredDump, records: Records, reports: Sequence[_RankReport], resources: Resources
) -> Iterable[Finding]:
    keys = [stored.dump.full_name]
    for rank, report in enumerate(reports):
        file = str(records.key_file(rank))
        if report.misrouted.count:
            yield Finding(file, keys, _misrouting(stored, rank, report.misrouted))
        if report.duplicates.count:
            yield Finding(file, keys, f"holds duplicate keys: {_counted(report.duplicates)}")
    # Keys that are all on their own ranks cannot be on two.
    if any(report.misrouted.count for report in reports):
        everywhere = _duplicates_on_all_ranks(records, resources)
        count = everywhere.count - sum(report.duplicates.count for report in reports)
        if count:
            yield Finding(str(records.key_file(0).parent), keys, f"holds duplicate keys on different ranks: {count:,}")


def _duplicates_on_all_ranks(records: Records, resources: Resources) -> Tally:
    with resources.context() as context:
        blocks = records.blocks(records.spans(), (), context.block_bytes // KEY.itemsize, context)
        return find_duplicates((block.keys for block in blocks), records.count, resources.memory // 2)


def _counted(tally: Tally) -> str:
    return f"{tally.count:,}, such as {tally.example}"


def _misrouting(stored: StoredDump, rank: int, misrouted: Tally) -> str:
    example = np.array([misrouted.example], KEY)
    (owner,) = routing.owners(example, stored.dist_type, stored.world_size)
    problem = (
        f"holds keys that {stored.dist_type} routes to another rank, where lookups search for them: "
        f"{_counted(misrouted)}, which belongs on rank {owner}"
    )
    if routing.keepers(example, stored.world_size)[0] == rank:
        return f"{problem} (the library's loader misplaces keys like this, by their signed remainder)"
    if "dist_type" not in stored.meta:
        return f"{problem} (the meta record names no routing, so the table may have had another)"
    return problem


def _loader_note(stored: StoredDump, world_size: int, count: int) -> Note:
    if stored.dist_type == routing.ROUNDROBIN:
        cause = "lookups take a negative id as unsigned"
        fix = "a world size that is a power of two avoids it"
    else:
        cause = f"lookups go by {stored.dist_type}"
        fix = "only a world size of 1 avoids it"
    total = sum(records.count for records in stored.all_records)
    message = (
        f"on {world_size} ranks, dynamicemb's own loader would silently lose {count:,} of its {total:,} keys: it keeps "
        f"a key only on the rank of its signed remainder, and {cause}; {fix}"
    )
    return Note("unloadable", stored.dump.full_name, message)
