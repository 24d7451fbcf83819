"""The report of `stats` as lines of plain text. Whoever prints them passes each through `printable`."""

from collections.abc import Iterator

from ckpt.command_line.report.render import bar, columns
from ckpt.core.notes import note_lines
from ckpt.core.text import counted
from ckpt.diagnose.statistics import NonFiniteTensor, Statistics, TableStatistics


def statistics_lines(report: Statistics) -> Iterator[str]:
    for table in report.tables:
        yield from _table_lines(table)
        yield ""
    yield from map(_tensor_line, report.non_finite)
    yield from note_lines(report.notes)
    if report.ok:
        yield f"{report.path}: every weight that was read is finite"
    else:
        yield f"{report.path} has weights that are not finite. Resume from an earlier checkpoint."


def _table_lines(table: TableStatistics) -> Iterator[str]:
    counts = [counted(table.rows, "row"), f"{table.zero_rows:,} zero"]
    if table.untrained_rows is not None:
        counts.append(f"{table.untrained_rows:,} never trained")
    yield f"{table.table}: {', '.join(counts)}"
    if table.non_finite_rows:
        ids = ", ".join(map(str, table.non_finite_ids))
        which = "its id" if table.non_finite_rows == 1 else "the first ids"
        count = counted(table.non_finite_rows, "row is", "rows are")
        yield f"  {count} not finite" + (f"; {which}: {ids}" if ids else "")
    largest = max((one.rows for one in table.histogram), default=1)
    rows = [
        [f"  norm {one.low:.3g} to {one.high:.3g}", f"{one.rows:,}", bar(one.rows, largest)] for one in table.histogram
    ]
    yield from columns(rows)


def _tensor_line(tensor: NonFiniteTensor) -> str:
    remark = "" if tensor.is_weight else " (it is no weight)"
    return (
        f"{tensor.key}: {counted(tensor.nan, 'value is', 'values are')} NaN, and {tensor.infinite:,} infinite{remark}"
    )
