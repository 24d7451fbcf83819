"""What a save is asked to do. `ckpt.save` documents the fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpt.core.notes import Note
from ckpt.formats.codecs.unpickle import Allow
from ckpt.formats.lines import Line
from ckpt.runs.hosts.sending import NewStep
from ckpt.storage.location import Location, PathLike, StorageOptions
from ckpt.training.costs import Stopwatch


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """The options that are the same for all saves of a manager, as the user gave them.

    They have no defaults, so that a public function cannot forget one.
    """

    overwrite: bool
    on_divergence: str
    allow: Allow
    memory: int | str | None
    workers: int | None
    storage_options: StorageOptions


@dataclass(frozen=True)
class SaveRequest:
    """One save. Nothing is checked yet: `plan_save` does that, where a refusal reaches all ranks.

    Attributes:
        line: that of its run, if a manager makes it.
        after_commit: runs on rank 0 once the checkpoint exists, before any rank's save has ended.
        keeps_hashes: whether to hash the rows even without a parent, so that the next save can be a delta of this one.
        on_hosts: where this rank's files go, if each host has a disk of its own.
        notes: the caller's, for the report.
    """

    path: PathLike | Location
    state: Mapping[str, Any]
    options: SaveOptions
    parent: PathLike | Location | None = None
    metrics: Mapping[str, Any] | None = None
    line: Line | None = None
    after_commit: Callable[[], None] | None = None
    keeps_hashes: bool = False
    on_hosts: NewStep | None = None
    notes: Sequence[Note] = ()
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
