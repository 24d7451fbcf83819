"""What a sync has done."""

from dataclasses import dataclass, field

from ckpt.core.notes import Note


@dataclass
class SyncResult:
    """`copied`, `unchanged` and `removed` list checkpoints, as they are called at the destination.

    `waiting` lists the steps of a host's own root that are not whole there until other hosts have sent their parts.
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
