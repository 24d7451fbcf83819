"""Reads which save a step is, and on which line it was made."""

from dataclasses import dataclass

from ckpt.checkpoint.identity import content_id
from ckpt.checkpoint.registry import read_source
from ckpt.core.errors import CheckpointError, MissingFileError, StorageError
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.lines import Line
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.storage.store import Info


@dataclass
class _Record:
    """What a step says, as long as its metadata is the same. `save_id` is None until somebody has asked for it."""

    metadata: Info | None
    line: Line | None = None
    save_id: str | None = None


class StepRecords:
    """Remembers what it has read, so that a job which looks at its run after each save opens each step once."""

    def __init__(self, allow: Globals) -> None:
        self._allow = allow
        self._records: dict[Location, _Record] = {}

    def line(self, location: Location) -> Line | None:
        """Looks at a step afresh, and returns the line that it records."""
        metadata = (location / METADATA).info()
        known = self._records.get(location)
        if known and metadata and known.metadata == metadata:
            return known.line
        record = _Record(metadata)
        source = self._open(location) if metadata else None  # a manager writes nothing but DCP
        if source and source.manifest and source.manifest.line:
            record = _Record(metadata, source.manifest.line, source.manifest.save_id)
        self._records[location] = record
        return record.line

    def save_id(self, location: Location) -> str:
        """Returns a step's `content_id`, or nothing if it does not open. For another writer's step it reads headers."""
        record = self._records.setdefault(location, _Record(None))
        if record.save_id is None:
            source = self._open(location)
            save_id = ""
            try:
                save_id = content_id(source) if source else ""
            except CheckpointError as error:
                _raise_if_store_failed(error)
            record.save_id = save_id
        return record.save_id

    def _open(self, location: Location) -> Source | None:
        try:
            return read_source(location, self._allow)
        except CheckpointError as error:
            _raise_if_store_failed(error)
            return None


def _raise_if_store_failed(error: CheckpointError) -> None:
    """A store that fails has said nothing about the step."""
    if isinstance(error, StorageError) and not isinstance(error, MissingFileError):
        raise error
