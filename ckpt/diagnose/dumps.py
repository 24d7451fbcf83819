"""What `inspect`, `verify` and `diff` ask of dynamic tables."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.notes import Note
from ckpt.dynamic import routing
from ckpt.dynamic.compare import DumpDifference, compare_dumps
from ckpt.dynamic.key_check import check_keys
from ckpt.dynamic.opening import DamagedDumpError
from ckpt.dynamic.reader import StoredDump
from ckpt.engine.pool import Progress
from ckpt.engine.ranks.team import Team
from ckpt.engine.receipts import Finding
from ckpt.engine.resources import Resources
from ckpt.tables.dumps import OPTIMIZER_VALUES, SCORES, VALUES, Dump
from ckpt.tables.kinds.dynamic import Dynamic, dump_of, is_placeholder
from ckpt.tables.table import TableCatalog


@dataclass(frozen=True)
class DynamicSummary:
    """A dynamic table's dump.

    Attributes:
        key: its placeholder's key, if it has one.
        dim: 0 if it has no keys.
        bytes: with its scores, optimizer values and counter.
        optimizer_values, scores: how many each key has, or None if they were not dumped.
    """

    table: str
    key: str | None
    folder: str
    keys: int
    keys_per_rank: list[int]
    dim: int
    dtype: str
    bytes: int
    bytes_per_rank: list[int]
    dist_type: str
    optimizer: str | None
    optimizer_values: int | None
    scores: int | None
    counter_keys: int | None


def summarize_dumps(checkpoint: Checkpoint) -> tuple[list[DynamicSummary], list[Note]]:
    """Describes each dump by the sizes of its files. One that is damaged gets notes instead."""
    opened, findings = _open_all(checkpoint)
    placeholders = _placeholders(checkpoint)
    notes = [Note("damaged", finding.file, finding.problem) for finding in findings]
    for stored in opened:
        reason = routing.why_keys_are_not_ids(stored.dist_type)
        if reason:
            notes.append(Note("unmovable", stored.dump.full_name, reason))
    return [_summary(stored, placeholders.get(stored.dump)) for stored in opened], notes


def _summary(stored: StoredDump, key: str | None) -> DynamicSummary:
    widths = {name: column.width for name, column in stored.table.columns.items()}
    optimizer = stored.meta.get("opt_type")
    return DynamicSummary(
        table=stored.dump.full_name,
        key=key,
        folder=stored.dump.folder,
        keys=stored.table.count,
        keys_per_rank=list(stored.table.counts),
        dim=stored.dim,
        dtype=stored.table.columns[VALUES].dtype.name,
        bytes=sum(stored.bytes_per_rank()),
        bytes_per_rank=stored.bytes_per_rank(),
        dist_type=stored.dist_type,
        optimizer=None if optimizer is None else str(optimizer),
        optimizer_values=widths.get(OPTIMIZER_VALUES),
        scores=widths.get(SCORES),
        counter_keys=stored.counter.count if stored.counter else None,
    )


def check_dumps(
    checkpoint: Checkpoint, resources: Resources, team: Team, progress: Progress | None, corrupt: Collection[str]
) -> tuple[list[Finding], list[Note]]:
    """Checks the sizes of each dump's files, and that every key is on its rank and there only once.

    Args:
        corrupt: the files that have failed their checksums. The keys of such a dump are not read.
    """
    opened, findings = _open_all(checkpoint)
    findings = [finding for finding in findings if finding.file not in corrupt]
    recorded = checkpoint.source.side_payloads
    corrupt_names = {name for name, payload in recorded.items() if str(payload.blob) in corrupt}
    opened = [stored for stored in opened if corrupt_names.isdisjoint(stored.dump.files)]
    notes = []
    for report in check_keys([(stored, stored.world_size) for stored in opened], resources, team, progress):
        findings += report.findings
        notes += report.notes
    for stored in opened:
        if not stored.has_checksums:
            message = "this dump has no checksums, so only its keys and the sizes of its files are checked"
            notes.append(Note("unchecked", stored.dump.full_name, message))
    return findings, notes


def missing_dump_notes(catalog: TableCatalog) -> list[Note]:
    """The library would skip such a table without a word."""
    message = "it looks like the placeholder of a dynamic table, but no dump of it is here"
    tables = [table for table in catalog.tables.values() if isinstance(table.kind, Dynamic) and not dump_of(table)]
    return [Note("unchecked", table.full_name, message) for table in tables]


def _open_all(checkpoint: Checkpoint) -> tuple[list[StoredDump], list[Finding]]:
    opened = []
    findings: list[Finding] = []
    for dump in checkpoint.dumps:
        try:
            opened.append(checkpoint.open_dump(dump))
        except DamagedDumpError as error:
            findings += error.findings
    return opened, findings


class DumpComparison(NamedTuple):
    """The dynamic tables of two checkpoints.

    Attributes:
        shared: How each that both have differs, by the key of its placeholder if both have that, or else by its name.
        placeholders: The keys whose values and shapes mean nothing, on both sides.
    """

    shared: dict[str, DumpDifference]
    only_in_a: list[str]
    only_in_b: list[str]
    placeholders: set[str]


def compare_all_dumps(a: Checkpoint, b: Checkpoint, resources: Resources, progress: Progress | None) -> DumpComparison:
    """Compares the dumps that are of the same module and table, wherever their folders lie."""
    dumps_a = _by_name(a)
    dumps_b = _by_name(b)
    keys_a = _placeholders(a)
    keys_b = _placeholders(b)
    if len(dumps_a) == len(dumps_b) == 1:
        (dump_a,) = dumps_a.values()
        (dump_b,) = dumps_b.values()
        if dump_a.table == dump_b.table and None in (dump_a.module, dump_b.module):  # a folder of any name
            dumps_b = dict.fromkeys(dumps_a, dump_b)
    shared = {}
    for name, dump in dumps_a.items():
        if name in dumps_b:
            key = keys_a.get(dump)
            label = key if key and key == keys_b.get(dumps_b[name]) else name
            shared[label] = compare_dumps(a.open_dump(dump), b.open_dump(dumps_b[name]), resources, progress)
    return DumpComparison(
        shared,
        only_in_a=[name for name in dumps_a if name not in dumps_b],
        only_in_b=[name for name in dumps_b if name not in dumps_a],
        placeholders=set(keys_a.values()) & set(keys_b.values()),
    )


def _by_name(checkpoint: Checkpoint) -> dict[str, Dump]:
    """Dumps that have the same module and table are told apart by their folders."""
    dumps = checkpoint.dumps
    counts = Counter(dump.full_name for dump in dumps)
    return {dump.full_name if counts[dump.full_name] == 1 else f"{dump.folder}/{dump.table}": dump for dump in dumps}


def _placeholders(checkpoint: Checkpoint) -> dict[Dump, str]:
    """Returns the key of each dump's placeholder."""
    keys = {}
    for table in checkpoint.catalog.tables.values():
        dump = dump_of(table)
        if dump and is_placeholder(table):
            keys[dump] = table.key
    return keys
