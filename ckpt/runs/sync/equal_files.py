"""Finds out which files of a checkpoint a destination has already, reading as little as is safe.

A save id is no proof. A stock `FileSystemWriter` keeps one for all its saves, and an editor keeps our manifest.
"""

from collections.abc import Mapping

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.status import Committed
from ckpt.commit.survey import Survey
from ckpt.core.background import overlapped
from ckpt.core.errors import DamagedError
from ckpt.core.reading.blobs import Payload
from ckpt.core.reading.checksums import combine
from ckpt.core.reading.reader import Reader
from ckpt.engine.resources import Resources
from ckpt.formats.dcp.format import DCP
from ckpt.formats.names import has_save_id
from ckpt.formats.source import Source
from ckpt.runs.sync.copy_unit import cut_by_checksums, stored_payloads
from ckpt.storage.location import Location
from ckpt.storage.store import Info


class FileMatcher:
    """Compares a checkpoint's files with those at a destination.

    Args:
        targets: the name at the destination of each of the source's files that is to be looked for.
        is_doubted: whether the destination's files may have rotted, so that neither times nor stored CRCs count.
    """

    def __init__(
        self, files: StoredFiles, found: Survey, targets: Mapping[str, str], resources: Resources, is_doubted: bool
    ) -> None:
        self._is_doubted = is_doubted
        self._files = files
        self._source = files.source
        self._found = found
        self._targets = targets
        self._resources = resources
        self._has_equal_markers = False

    def equal_files(self) -> set[str]:
        markers = self._source.markers
        equal = self._equal_among([name for name in self._targets if name in markers])
        self._has_equal_markers = equal.issuperset(markers)
        return equal | self._equal_among([name for name in self._targets if name not in markers])

    def _equal_among(self, names: list[str]) -> set[str]:
        there = self._found.files
        sizes = {name: there[self._targets[name]].size for name in names if self._targets[name] in there}
        names = [name for name, size in sizes.items() if size == self._files.listing[name].size]
        untouched = set(filter(self._is_untouched, names))
        doubtful = [name for name in names if name not in untouched]
        results = overlapped(self._has_equal_content, doubtful, min(len(doubtful), self._resources.threads))
        return untouched | {name for name, is_equal in zip(doubtful, results) if is_equal}

    def _is_untouched(self, name: str) -> bool:
        """Whether both are one file of a save of ours, and the times show that neither was written to since."""
        source = self._source
        if self._is_doubted or not source.manifest or name not in source.manifest.files:
            return False
        if not (self._has_equal_markers or has_save_id(name)) or self._may_be_unchecked(name):
            return False
        sides = [self._files.listing, self._found.files] if self._has_equal_markers else [self._files.listing]
        if any(_is_newer_than_markers(name, source, listing) for listing in sides):
            return False
        return int(self._files.listing[name].modified) <= self._found.files[name].modified

    def _may_be_unchecked(self, name: str) -> bool:
        """Whether a server may have copied the file with no commit since. Its copy shows before it can be checked."""
        folder = self._source.folder
        if not folder.is_remote or folder.store is not self._found.listing.location.store:
            return False
        if not self._has_equal_markers:
            return True
        markers = [self._found.files[self._targets[marker]] for marker in self._source.markers]
        return self._found.files[self._targets[name]].modified > max(marker.modified for marker in markers)

    def _has_equal_content(self, name: str) -> bool:
        ours = self._source.folder / name
        theirs = self._found.listing.location / self._targets[name]
        with self._resources.context() as context:
            reader = context.reader
            is_dcp_data = self._source.format == DCP.name and name in self._source.data_files
            status = self._found.status if is_dcp_data and self._has_equal_markers else None
            if isinstance(status, Committed) and not self._is_doubted and not self._may_be_unchecked(name):
                crcs = _chunk_crcs(self._source, ours, reader)
                try:
                    return crcs == _chunk_crcs(status.source, theirs, reader)
                except DamagedError:
                    return False
            payload = self._files.payload(name)
            return self._checked_crc(payload, reader) == reader.crc(theirs, 0, payload.size)

    def _checked_crc(self, whole: Payload, reader: Reader) -> int:
        """Returns the CRC of one of the source's files. It raises for a damaged one, which its copy could equal."""
        parts = cut_by_checksums(self._source, whole, reader)
        return combine((reader.checked_crc(part), part.size) for part in parts)


def _is_newer_than_markers(name: str, source: Source, listing: Mapping[str, Info]) -> bool:
    return listing[name].modified > max(listing[marker].modified for marker in source.markers)


def _chunk_crcs(source: Source, file: Location, reader: Reader) -> list[int]:
    """Returns the CRC of each chunk in a data file: as its header has it, or else of its bytes."""
    crcs = []
    for payload in stored_payloads(source, file, reader):
        if payload.crc is None:
            crcs.append(reader.crc(payload.blob, payload.start, payload.start + payload.size))
        else:
            crcs.append(payload.crc)
    return crcs
