"""What a job tells its user beside the result."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ckpt.core.errors import some

# These kinds change or lose information, so the manifest passes them on from one checkpoint to the next.
INEXACT = frozenset(
    {
        "merged",
        "split",
        "invented",
        "dropped",
        "cast",
        "resized",
        "remapped",
        "replaced",
        "rerouted",
        "quantized",
        "diverged",
    }
)


@dataclass(frozen=True)
class Note:
    """Something that a job has done or left undone, and that you should know of.

    Attributes:
        kind: such as `merged` or `inferred`. docs/diagnose.md lists them.
        key: the entry, table or file, or empty for the whole checkpoint.
    """

    kind: str
    key: str
    message: str

    def __str__(self) -> str:
        if self.key:
            return f"{self.kind}: {self.key}: {self.message}"
        return f"{self.kind}: {self.message}"


def note_lines(notes: Iterable[Note]) -> Iterator[str]:
    """Yields one line for all the keys that share a message. What is lost is always named in full."""
    keys: dict[tuple[str, str], list[str]] = {}
    for note in notes:
        keys.setdefault((note.kind, note.message), []).append(note.key)
    for (kind, message), names in keys.items():
        limit = len(names) if kind == "dropped" else 20
        yield str(Note(kind, some(names, limit), message))
