"""The requests that a rank answers about its own host's disk. Paths are relative to that host's root."""

import posixpath
import threading
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ckpt.core.arrays import BYTE, Array
from ckpt.core.errors import DamagedError, DeniedError
from ckpt.core.reading.blobs import Handle
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Globals
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.core.text import KiB, MiB
from ckpt.engine.ranks.channel import Channel
from ckpt.runs.hosts.names import is_of_run
from ckpt.runs.hosts.scanning import HostFile, HostReport, Scanner
from ckpt.runs.steps.patterns import StepPattern
from ckpt.storage.location import Location

COPIES_AT_ONCE = 4  # that one rank sends, and that it takes
_MAX_PIECE_BYTES = 4 * MiB
_PIECES_PER_COPY = 10  # as measured: three are in use, and malloc keeps freed ones for each thread


class Scan(NamedTuple):
    """Asks for a `HostReport`."""


class Describe(NamedTuple):
    """Asks for the `HostFile` of a new file."""

    path: str


class ListDataFiles(NamedTuple):
    """Asks for the records of all data files that a step's manifest lists."""

    folder: str


class ReadRange(NamedTuple):
    """Asks for bytes of a file. Fewer come back at its end."""

    path: str
    offset: int
    size: int


class Checksum(NamedTuple):
    """Asks for the CRC of a file's first `size` bytes."""

    path: str
    size: int


class Fetch(NamedTuple):
    """Has a file copied to `path`. It appears whole, and not at all if it misses a `crc` that is given.

    Attributes:
        source_rank: who has it, or None for the mirror.
    """

    path: str
    size: int
    crc: int | None
    source_rank: int | None
    source_path: str


class MoveOnHost(NamedTuple):
    """Has a file or a folder renamed, if it is there."""

    path: str
    target: str
    exclusive: bool = False


class Remove(NamedTuple):
    """Has a file or an empty folder removed, if it is there."""

    path: str


def piece_bytes(memory: int) -> int:
    """Returns how much travels in one answer, so that a rank's copies together hold at most `memory`."""
    return max(64 * KiB, min(_MAX_PIECE_BYTES, memory // (COPIES_AT_ONCE * _PIECES_PER_COPY)))


class PeerHandle(Handle):
    """A file on the disk of another rank's host."""

    def __init__(self, channel: Channel, rank: int, path: str, piece_bytes: int) -> None:
        self._channel = channel
        self._rank = rank
        self._path = path
        self._piece_bytes = piece_bytes

    def read_into(self, offset: int, out: Array) -> int:
        done = 0
        while done < len(out):
            size = min(self._piece_bytes, len(out) - done)
            piece = self._channel.ask(self._rank, ReadRange(self._path, offset + done, size))
            out[done : done + len(piece)] = piece
            done += len(piece)
            if len(piece) < size:
                break
        return done


class OwnDisk:
    """Answers the requests above on one rank. It touches nothing but the run's folders in that rank's own root.

    Args:
        root: with all links followed.
    """

    def __init__(
        self, root: Location, mirror: Location | None, pattern: StepPattern, allow: Globals, memory: int
    ) -> None:
        self.root = root
        self.piece_bytes = piece_bytes(memory)
        self._mirror = mirror
        self._pattern = pattern
        self._scanner = Scanner(root, pattern, allow)
        self._fetching = threading.Semaphore(COPIES_AT_ONCE)  # the host before this one may have more ranks

    def serve(self, channel: Channel) -> None:
        """Answers on this channel from now on."""
        channel.serve(Scan, self._scan)
        channel.serve(Describe, self._describe)
        channel.serve(ListDataFiles, self._list_data_files)
        channel.serve(ReadRange, self._read_range)
        channel.serve(Checksum, self._checksum)
        channel.serve(Fetch, lambda request: self._fetch_in_turn(request, channel))
        channel.serve(MoveOnHost, self._move)
        channel.serve(Remove, self._remove)

    def _place(self, path: str) -> Location:
        place = self.root / path
        if not is_of_run(path, self._pattern) or place.resolved() != place:
            raise DeniedError(f"{place} is a link, or no file of the run, so other hosts cannot use it. Move it away.")
        return place

    def _scan(self, _: Scan) -> HostReport:
        return self._scanner.report()

    def _describe(self, request: Describe) -> HostFile:
        self._place(request.path)
        return self._scanner.describe(request.path)

    def _list_data_files(self, request: ListDataFiles) -> dict[str, FileRecord]:
        self._place(request.folder)
        manifest = self._scanner.manifest(request.folder)
        return dict(manifest.files) if manifest else {}

    def _read_range(self, request: ReadRange) -> Array:
        piece = np.empty(request.size, BYTE)
        with closing(self._place(request.path).open()) as handle:
            return piece[: handle.read_into(request.offset, piece)]

    def _checksum(self, request: Checksum) -> int:
        with Reader(self.piece_bytes) as reader:
            return reader.crc(self._place(request.path), 0, request.size)

    def _fetch_in_turn(self, request: Fetch, channel: Channel) -> None:
        with self._fetching:
            self._fetch(request, channel)

    def _fetch(self, request: Fetch, channel: Channel) -> None:
        target = self._place(request.path)
        if request.source_rank is None:
            assert self._mirror
            source = (self._mirror / request.source_path).open()
            where = f"in {self._mirror}"
        else:
            source = PeerHandle(channel, request.source_rank, request.source_path, self.piece_bytes)
            where = f"on the host of rank {request.source_rank}"
        damaged = DamagedError(f"{request.source_path} {where} is corrupt: it does not match its size or its CRC.")
        buffer = np.empty(min(self.piece_bytes, request.size), BYTE)
        crc = 0
        with closing(source), target.create(request.size).published() as upload:
            for offset in range(0, request.size, self.piece_bytes):
                piece = buffer[: request.size - offset]
                if source.read_into(offset, piece) < len(piece):
                    raise damaged
                crc = crc32(piece.data, crc)
                upload.write(offset, piece.data)
            if request.crc not in (None, crc):
                raise damaged
        target.parent.sync_folder()

    def _move(self, request: MoveOnHost) -> None:
        source = self._place(request.path)
        target = self._place(request.target)
        if source.info() is None:
            return
        source.move_to(target, exclusive=request.exclusive)
        for folder in {posixpath.dirname(request.path), posixpath.dirname(request.target)}:
            (self.root / folder).sync_folder()

    def _remove(self, request: Remove) -> None:
        self._place(request.path).remove()
