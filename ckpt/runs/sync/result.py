"""What a sync has done."""

from dataclasses import dataclass, field

from ckpt.core.notes import Note


@dataclass
class SyncResult:
    """What `sync` has done.

    Attributes:
        copied, unchanged, removed: checkpoints, as they are called at the destination.
        waiting: the steps that still lack other hosts' parts.
    """

    source: str
    destination: str
    dry_run: bool
    copied: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    files: int = 0
    bytes: int = 0
    notes: list[Note] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
