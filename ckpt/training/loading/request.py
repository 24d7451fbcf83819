"""What a load is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import Location, PathLike, StorageOptions
from ckpt.training.costs import Stopwatch
from ckpt.training.loading.warm_start import Edits


@dataclass(frozen=True)
class LoadRequest:
    """The arguments of `load`."""

    path: PathLike | Location
    state: Mapping[str, Any]
    strict: bool
    drop_overflow: bool
    allow: Allow
    memory: int | str | None
    workers: int | None
    storage_options: StorageOptions
    edits: Edits = field(default_factory=Edits)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
