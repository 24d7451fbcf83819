"""What `save`, `load` and `update_model` return. Every rank gets the same."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

from ckpt.core.errors import CheckpointWarning, some
from ckpt.core.notes import Note, note_lines


@dataclass(frozen=True)
class Report:
    """What a save or a load has done beyond copying values, and what it has cost.

    Attributes:
        notes: each inexact step, and each guess.
        missing: the state's keys that the checkpoint lacks.
        unused: the checkpoint's keys that nothing took.
        left_out: the state's keys that `include` and `exclude` have left alone.
        bytes_from: after a manager's load, the bytes read from the own "disk", a "peer" and the "mirror".
        seconds: counted from the first rank's call.
        pause_seconds: how long training stood still. After `update_model`, how long it needed the lock.
        bytes: what all ranks have written or read.
        slowest_rank: the rank that the others have waited for longest.
        phases: each phase's share of `seconds`, in order.
    """

    path: str
    notes: list[Note] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    bytes_from: dict[str, int] = field(default_factory=dict)
    seconds: float = field(default=0.0, compare=False)
    pause_seconds: float = field(default=0.0, compare=False)
    bytes: int = field(default=0, compare=False)
    slowest_rank: int = field(default=0, compare=False)
    phases: dict[str, float] = field(default_factory=dict, compare=False)

    @property
    def cast(self) -> list[str]:
        """The keys that were loaded into a dtype that may round."""
        return self._keys("cast")

    @property
    def merged(self) -> list[str]:
        """The keys of row-wise state that was taken to other column blocks."""
        return self._keys("merged", "split")

    @property
    def non_finite(self) -> list[str]:
        """The keys of the weights in which a save has found NaN or infinity."""
        return self._keys("non-finite")

    @property
    def resized(self) -> list[str]:
        """The keys of the tables that had another number of rows."""
        return self._keys("resized")

    @property
    def skipped(self) -> list[str]:
        """The keys of `PerRank` state, and of parameters' optimizer settings, that were left as they are."""
        return self._keys("skipped")

    def _keys(self, *kinds: str) -> list[str]:
        return list(dict.fromkeys(note.key for note in self.notes if note.kind in kinds))

    def __str__(self) -> str:
        lines = [self.path]
        if self.missing:
            lines.append(f"missing: {some(self.missing)}")
        if self.unused:
            lines.append(f"unused: {some(self.unused)}")
        if self.left_out:
            lines.append(f"left out: {some(self.left_out)}")
        lines.extend(str(note) for note in self.notes)
        return "\n".join(lines)


def warn(notes: Iterable[Note]) -> None:
    """Gives a `CheckpointWarning` for each line of the notes."""
    for line in note_lines(notes):
        warnings.warn(line, CheckpointWarning, stacklevel=3)
