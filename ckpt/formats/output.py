"""What a job needs from a format in order to write it. An output writes files, and the commit gives them effect."""

from __future__ import annotations

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ckpt.core.errors import DeniedError
from ckpt.core.reading.checksums import crc32
from ckpt.core.tensors.catalog import Globals
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources
from ckpt.engine.writing import OutFile
from ckpt.formats.names import SCRATCH
from ckpt.formats.provenance import Provenance
from ckpt.formats.reuse import Reuse
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.tables.table import TableCatalog


@dataclass(frozen=True)
class OutputRequest:
    """A catalog to write.

    Attributes:
        origin: the checkpoint that the catalog was made from.
        allow: the classes that its pickled values may contain.
        provenance: what the manifest is to record. A format adds a note for each thing that it cannot hold.
        parts: the subfolders to write, as `Source.parts` has them. Empty for one folder.
        shard_bytes: the largest size of one file, if the checkpoint is to be a folder of shards.
        flat: for a delta, what is stored in place of some keys, and their ids. It is read when the units are made.
        reuse: what is taken over from the files of `origin`. Only DCP can. It is read when the units are made.
    """

    location: Location
    catalog: TableCatalog
    origin: Source
    allow: Globals
    provenance: Provenance
    parts: Mapping[str, tuple[str, ...]]
    shard_bytes: int | None
    flat: Mapping[str, LazyTensor] = field(default_factory=dict)
    reuse: Reuse = field(default_factory=Reuse)


class FileOwner(Protocol):
    """The part of a `Format` that tells its files from others. A `listing` is the names in one folder."""

    def markers(self, listing: Collection[str]) -> list[str]:
        """Returns the files that make the folder a checkpoint of this format."""

    def owned_files(self, listing: Collection[str]) -> list[str]:
        """Returns the files that a reader of this format would take for a part of the checkpoint."""


@dataclass(frozen=True)
class Footprint:
    """Where a new checkpoint will lie, as far as that is known before it is written.

    Attributes:
        markers: the files that complete the checkpoint. Empty if `location` is one file.
        other_files: the other files with fixed names, such as side files. Those of one file lie beside it.
    """

    location: Location
    format: FileOwner
    markers: Sequence[str] = ()
    other_files: Sequence[str] = ()

    @property
    def is_file(self) -> bool:
        return not self.markers

    @property
    def folder(self) -> Location:
        """The folder that the names of its files start from."""
        return self.location.parent if self.is_file else self.location

    @property
    def names(self) -> list[str]:
        """Every fixed name, with the markers last."""
        return [*self.other_files, *(self.markers or [self.location.name])]

    @property
    def parts(self) -> set[str]:
        """The subfolders that have a marker of their own."""
        return {posixpath.dirname(marker) for marker in self.markers} - {""}

    @property
    def scratch(self) -> str:
        """What the names of its scratch files start with. Single files share a folder, so each has its own."""
        return scratch_beside(self.location) if self.is_file else SCRATCH


def scratch_beside(location: Location) -> str:
    """Returns the start of a scratch name that lies beside a file or folder, and belongs to it."""
    return f"{SCRATCH}{crc32(ascii(location.name).encode()):08x}-"


@dataclass(frozen=True)
class Attempt:
    """One run of a job, which is the same on every worker.

    Attributes:
        replaces: whether a marker is there already.
        before_publish: raises if the job must not commit. For an output whose upload is itself the commit.
        can_remove: whether the credentials allow files to be removed from the destination.
    """

    save_id: str
    resources: Resources
    replaces: bool
    before_publish: Callable[[], None]
    can_remove: bool

    def scratch_file(self, footprint: Footprint, label: str) -> OutFile:
        """Returns a file that gets its name only in the commit. That removes it, so this raises if it could not."""
        if not self.can_remove:
            raise cannot_remove(footprint.location, "files with fixed names wait under other names until the commit")
        return OutFile(footprint.folder, f"{footprint.scratch}{self.save_id}-{label}")


def cannot_remove(location: Location, reason: str) -> DeniedError:
    return DeniedError(
        f"Writing {location} needs the permission to delete there, since {reason}. Grant it, or write to a local "
        "disk and `ckpt sync` the result to a new place."
    )


@dataclass
class Publication:
    """Durable files, and what is left to do to make them a checkpoint.

    Attributes:
        written: the size of each file that must be there, by the name that it has now.
        moves: the final name of each of them that has another name now.
        contents: the small files that are still to be written, such as markers.
        clones: those of `written` that may be links to another checkpoint's files, and so must keep their mode.
    """

    written: dict[str, int]
    moves: dict[str, str] = field(default_factory=dict)
    contents: dict[str, bytes] = field(default_factory=dict)
    clones: set[str] = field(default_factory=set)

    @property
    def final_names(self) -> set[str]:
        return {*(self.moves.get(name, name) for name in self.written), *self.contents}


class Output(ABC):
    is_resumable = True  # whether a unit's receipt can be trusted in a later attempt
    writes_fixed_names = False  # whether a failed attempt leaves files that do not show whose they are

    def __init__(self, footprint: Footprint) -> None:
        self.footprint = footprint

    @abstractmethod
    def units(self, attempt: Attempt) -> Sequence[Unit]:
        """Returns the work, which is the same on every worker and in every attempt."""

    @property
    def hands_over_units(self) -> bool:
        """Whether only rank 0 calls `units`, and the other workers get records of theirs."""
        return False

    def record_of(self, unit: Unit) -> Any:
        """Returns one of its units as plain data, if it `hands_over_units`."""
        raise NotImplementedError

    def units_from(self, attempt: Attempt, records: Sequence[Any]) -> Sequence[Unit]:
        """Returns the units that rank 0 has made these records of."""
        raise NotImplementedError

    def last_unit(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Unit | None:
        """Returns work that may start only once all the rest is done and checked. Its receipt comes last."""
        return None

    @abstractmethod
    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication | None:
        """Returns what the commit is to publish, or None if the last unit was itself the commit."""
