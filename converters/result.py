"""What a job has done, or in a dry run would do."""

from dataclasses import dataclass

from ckpt.core.notes import INEXACT, Note


@dataclass(frozen=True)
class TableChange:
    table: str
    shape: tuple[int, ...]
    bytes: int  # with its optimizer state
    before: str
    after: str
    max_error: float | None = None  # absolute, of a table that this job has quantized
    rms_error: float | None = None


@dataclass(frozen=True)
class Result:
    source: str
    destination: str
    format: str
    dry_run: bool
    bytes: int
    seconds: float
    tables: list[TableChange]
    notes: list[Note]

    @property
    def exact(self) -> bool:
        """Whether every value was copied as it was."""
        return not any(note.kind in INEXACT for note in self.notes)
