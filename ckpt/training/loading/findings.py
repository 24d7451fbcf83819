"""What one rank finds when it compares its state with a checkpoint."""

from dataclasses import dataclass, field

from ckpt.core.boxes import Shape
from ckpt.core.notes import Note
from ckpt.core.text import format_shape
from ckpt.training.capture.nodes import Branch, Node, Owner
from ckpt.training.loading.saved_state import SavedNode


@dataclass
class Findings:
    """The account of one rank's load. Rank 0 judges those of all ranks before anything changes.

    Attributes:
        used: the saved keys that this rank takes.
        problems: why the load cannot go on, as clauses.
        notes: each step that is not exact, and each guess.
        missing: the live keys that the checkpoint lacks, or that a warm start has taken out of it.
        left_out: the optimizer state that stays as it is, because its parameter does.
        restored: how many entries have been restored so far.
    """

    used: set[str]
    problems: list[str]
    notes: list[Note]
    missing: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    restored: int = 0

    def mark_used(self, node: SavedNode) -> None:
        """Accounts for all that was saved at or below a place."""
        self.used.update(leaf.key for leaf in node.leaves)

    def mark_missing(self, node: Node) -> None:
        """Notes that the checkpoint has nothing for the live entries at or below a place."""
        self.missing += [leaf.key for leaf in node.walk() if not isinstance(leaf, (Branch, Owner))]

    def wrong_shape(self, key: str, saved: Shape, live: Shape) -> None:
        self.problems.append(f"{key!r} is {format_shape(saved)} in the checkpoint and {format_shape(live)} here")
