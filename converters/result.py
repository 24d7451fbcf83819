"""What a job has done, or in a dry run would do."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ckpt.command_line.report.render import columns, rank_bars
from ckpt.core.notes import INEXACT, Note
from ckpt.core.text import format_shape, format_size


@dataclass(frozen=True)
class TableChange:
    """What has become of one table.

    Attributes:
        bytes: its size with its optimizer state.
        max_error, rms_error: the absolute errors, if this job has quantized it.
    """

    table: str
    shape: tuple[int, ...]
    bytes: int
    before: str
    after: str
    max_error: float | None = None
    rms_error: float | None = None


@dataclass(frozen=True)
class Result:
    """What `reshard` or `convert` has written, or in a dry run would write.

    Attributes:
        bytes_per_rank: after `reshard`, each new rank's weights and optimizer state.
        linked_bytes: with `link`, the part of `bytes` that was reused.
    """

    source: str
    destination: str
    format: str
    dry_run: bool
    bytes: int
    seconds: float
    tables: list[TableChange]
    notes: list[Note]
    bytes_per_rank: list[int] = field(default_factory=list)
    linked_bytes: int | None = None

    @property
    def exact(self) -> bool:
        """Whether every value was copied as it was."""
        return not any(note.kind in INEXACT for note in self.notes)


def result_lines(result: Result) -> Iterator[str]:
    if result.tables:
        is_quantized = any(table.max_error is not None for table in result.tables)
        header = ["table", "shape", "size", "before", "after", "largest error" if is_quantized else ""]
        yield from columns([header, *map(_row, result.tables)])
    if result.dry_run and result.bytes_per_rank:
        yield "held by each rank of the new job:"
        yield from rank_bars(result.bytes_per_rank)
    written = result.bytes - (result.linked_bytes or 0)
    what = f"{format_size(written)} to {result.destination} as {result.format}"
    if result.linked_bytes is not None:
        what += f" and {'link' if result.dry_run else 'linked'} {format_size(result.linked_bytes)}"
    done = f"would write {what}" if result.dry_run else f"wrote {what} in {result.seconds:.1f} s"
    yield f"{done}; {'every value is exact' if result.exact else 'the notes name the inexact steps'}"


def _row(table: TableChange) -> list[str]:
    error = "" if table.max_error is None else f"{table.max_error:.3g}"
    return [table.table, format_shape(table.shape), format_size(table.bytes), table.before, table.after, error]
