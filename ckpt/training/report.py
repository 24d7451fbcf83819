"""What `save` and `load` return. Every rank gets the same."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

from ckpt.core.errors import CheckpointWarning, some
from ckpt.core.notes import Note, note_lines


@dataclass(frozen=True)
class Report:
    path: str
    notes: list[Note] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # wanted, and not in the checkpoint
    unused: list[str] = field(default_factory=list)  # in the checkpoint, and not wanted

    @property
    def cast(self) -> list[str]:
        return self._keys("cast")

    @property
    def merged(self) -> list[str]:
        """Row-wise state that was taken to other column blocks."""
        return self._keys("merged", "split")

    @property
    def skipped(self) -> list[str]:
        """PerRank state that was left as it is."""
        return self._keys("skipped")

    def _keys(self, *kinds: str) -> list[str]:
        return list(dict.fromkeys(note.key for note in self.notes if note.kind in kinds))

    def __str__(self) -> str:
        lists = [f"{name}: {some(keys)}" for name, keys in (("missing", self.missing), ("unused", self.unused)) if keys]
        return "\n".join([self.path, *lists, *map(str, self.notes)])


def warn(notes: Iterable[Note]) -> None:
    for line in note_lines(notes):
        warnings.warn(line, CheckpointWarning, stacklevel=3)
