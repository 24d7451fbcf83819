"""Reports on checkpoints as lines of plain text. Whoever prints them passes each through `printable`."""

from collections.abc import Iterator, Sequence

from ckpt.core.boxes import ceil_div
from ckpt.core.errors import some
from ckpt.core.notes import note_lines
from ckpt.core.text import counted, format_shape, format_size, printable
from ckpt.core.topology import Topology
from ckpt.diagnose.comparison import Comparison
from ckpt.diagnose.dumps import DynamicSummary
from ckpt.diagnose.inspection import Inspection, KeySummary, TableSummary
from ckpt.diagnose.verification import Verification

_BAR_WIDTH = 40
_MAX_BARS = 32
_MAX_OTHER_KEYS = 30


def columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()


def inspection_lines(report: Inspection, all_keys: bool) -> Iterator[str]:
    origin = f"save id {report.save_id}" if report.save_id else "no manifest"
    yield f"{report.path}: {report.format}, {format_size(report.bytes)}, {report.topology}, {origin}"
    if report.parent:
        yield f"a delta of {report.parent}"
    placeholders = {table.key for table in report.dynamic_tables}
    tables = [table for table in report.tables if table.key not in placeholders]
    if tables:
        yield ""
        header = ["table", "shape", "dtype", "size", "sharding", "optimizer state"]
        rows = [_table_row(table) for table in tables]
        if report.parent:
            header.append("stored")
            for row, table in zip(rows, tables):
                row.append(f"{table.stored_share:.1%}")
        yield from columns([header, *rows])
        if any(table.inferred for table in tables):
            yield "* inferred from keys and chunks"
    for table in tables:
        yield from _id_lines(table)
    if report.dynamic_tables:
        yield ""
        header = ["dynamic table", "keys", "dim", "dtype", "size", "routing", "with"]
        yield from columns([header, *map(_dynamic_row, report.dynamic_tables)])
    others = list(report.other_keys.items())
    if others:
        shown = others if all_keys else others[:_MAX_OTHER_KEYS]
        rows = [_key_row(key, summary) for key, summary in shown]
        yield ""
        yield from columns([["other keys", "shape", "dtype"], *rows])
        if len(shown) < len(others):
            yield f"and {len(others) - len(shown):,} more; --keys lists all"
    yield ""
    yield "stored by each rank (what several ranks hold is stored by one of them):"
    yield from rank_bars(report.bytes_per_rank)
    if report.side_files:
        yield f"side files: {some(report.side_files)}"
    yield from note_lines(report.notes)


def _key_row(key: str, summary: KeySummary) -> list[str]:
    shape = "value" if summary.shape is None else format_shape(summary.shape)
    return [key, shape, summary.dtype or ""]


def _table_row(table: TableSummary) -> list[str]:
    sharding = table.description
    if table.empty_shards:
        sharding += f" ({table.empty_shards} empty)"
    if table.inferred:
        sharding += " *"
    dtype = f"int{table.bits} (in {table.dtype})" if table.bits else table.dtype
    states = ", ".join(f"{state.name} ({state.form})" for state in table.optimizer_state)
    return [table.table, format_shape(table.shape), dtype, format_size(table.bytes), sharding, states or "none"]


def _dynamic_row(table: DynamicSummary) -> list[str]:
    parts = []
    if table.scores is not None:
        parts.append("scores")
    if table.optimizer_values:
        parts.append(f"{table.optimizer or 'optimizer'} values")
    if table.counter_keys is not None:
        parts.append(counted(table.counter_keys, "counter key"))
    routing = f"{table.dist_type} on {Topology(len(table.keys_per_rank))}"
    size = format_size(table.bytes)
    return [table.table, f"{table.keys:,}", str(table.dim or ""), table.dtype, size, routing, ", ".join(parts)]


def _id_lines(table: TableSummary) -> Iterator[str]:
    if table.id_shards:
        size = "not recorded" if table.input_hash_size is None else table.input_hash_size
        yield ""
        ids = sum(shard.ids for shard in table.id_shards)
        yield f"{table.table}: {counted(ids, 'id')}, input hash size {size}"
        shares = [shard.ids / max(shard.room, 1) for shard in table.id_shards]
        shown = sorted(sorted(range(len(shares)), key=lambda n: -shares[n])[:_MAX_BARS])
        counts = [f"{shard.ids:,} of {shard.room:,}" for shard in table.id_shards]
        yield from columns([[f"  shard {n}", counts[n], f"{shares[n]:.0%} full"] for n in shown])
        if len(shown) < len(shares):
            yield f"  and {counted(len(shares) - len(shown), 'emptier one')}; --json lists all"


def bar(size: int, largest: int) -> str:
    return "█" * round(_BAR_WIDTH * size / largest)


def rank_bars(per_rank: list[int]) -> Iterator[str]:
    """With many ranks, a bar stands for the fullest of several."""
    step = ceil_div(len(per_rank), _MAX_BARS)
    largest = max(*per_rank, 1)
    rows = []
    for first in range(0, len(per_rank), step):
        sizes = per_rank[first : first + step]
        label = f"rank {first}" if step == 1 else f"ranks {first}-{first + len(sizes) - 1}, at most"
        rows.append([label, format_size(max(sizes)), bar(max(sizes), largest)])
    return columns(rows)


def verification_lines(report: Verification) -> Iterator[str]:
    for finding in report.problems:
        yield f"{finding.file}: {finding.problem}"
        yield from (f"    {key}" for key in finding.keys)
    yield from map(str, report.notes)
    if report.ok:
        yield f"{report.path} is intact: {counted(report.files, 'file')}, {format_size(report.bytes)}"
    else:
        yield f"{report.path} is damaged. Restore the files above from another copy, or use an earlier checkpoint."


def comparison_lines(report: Comparison) -> Iterator[str]:
    yield from (f"{key}: only in A" for key in report.only_in_a)
    yield from (f"{key}: only in B" for key in report.only_in_b)
    yield from (f"{difference.key}: {difference.message}" for difference in report.differences)
    yield from (f"{name}: the side files differ" for name in report.different_side_files)
    yield from map(str, report.notes)
    equal = report.keys - len(report.differences)
    yield f"{equal:,} of {counted(report.keys, 'shared key is', 'shared keys are')} equal"
