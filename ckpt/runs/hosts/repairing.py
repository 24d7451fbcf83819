"""Makes missing copies again, and replaces damaged ones. It runs on rank 0, and the bytes go from host to host."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from ckpt.core.background import overlapped
from ckpt.core.errors import DamagedError, IncompleteError, StorageError, some
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.names import FAILED, REMOVING, has_save_id, is_scratch
from ckpt.runs.hosts.disk import COPIES_AT_ONCE, Checksum, Fetch
from ckpt.runs.hosts.inventory import SpreadFile
from ckpt.runs.hosts.keeper import Keeper
from ckpt.runs.hosts.names import belongs_everywhere, is_data_file, step_name
from ckpt.runs.hosts.peers import Peers
from ckpt.runs.lines.history import HISTORY
from ckpt.storage.location import Location
from ckpt.storage.store import TEMPORARY


class Restore(NamedTuple):
    """Has rank 0 make these steps sound. It answers with the `Restored` copies, or None if one has no manifest."""

    steps: Sequence[str]


class Replenish(NamedTuple):
    """Has rank 0 give every file of these folders its number of copies."""

    folders: Sequence[str]


class Restored(NamedTuple):
    """A copy that was lost or damaged, and has been fetched from a "peer" or the "mirror"."""

    path: str
    host: int
    origin: str


class _Wanted(NamedTuple):
    """A copy that a host should have."""

    path: str
    host: int


class Repairer:
    """Answers the requests above. A copy appears whole and checked or not at all, so a kill does no harm."""

    def __init__(self, keeper: Keeper, peers: Peers, mirror: Location | None) -> None:
        self._keeper = keeper
        self._peers = peers
        self._mirror = mirror

    def serve(self) -> None:
        self._peers.channel.serve(Restore, self._restore)
        self._peers.channel.serve(Replenish, self._replenish)

    def short_folders(self) -> list[str]:
        """Returns the folders in which a file has too few copies, the one that was written last first."""
        inventory = self._keeper.inventory
        short = [name for name in inventory.entries("") or {} if self._wanted_in(name)]
        written = {name: max(file.modified for file in inventory.files_below(name).values()) for name in short}
        return sorted(short, key=written.__getitem__, reverse=True)

    def _replenish(self, request: Replenish) -> None:
        """Raises the first failure, once it has done all that it can."""
        failures = []
        for folder in request.folders:
            with self._keeper.changing:
                wanted = self._wanted_in(folder)
                try:
                    # A host gets the metadata last, as in a save.
                    for turn in sorted({_turn(copy.path) for copy in wanted}):
                        self._make_copies([copy for copy in wanted if _turn(copy.path) == turn])
                except (DamagedError, StorageError) as error:
                    failures.append(error)
        if failures:
            raise failures[0]

    def _wanted_in(self, folder: str) -> list[_Wanted]:
        """Only a whole step is worth copying. What is left of any other may be pruned work that a host brought back."""
        inventory = self._keeper.inventory
        names = inventory.entries(folder) or {}
        is_whole = folder in inventory.data_files and not inventory.lost_files(folder)
        if folder != HISTORY and (not is_whole or FAILED in names or REMOVING in names):
            return []
        listed = inventory.data_files.get(folder, {})
        wanted = []
        for path, file in inventory.files_below(folder).items():
            name = path.partition("/")[2]
            is_leftover = is_scratch(name) or TEMPORARY in name or (has_save_id(name) and name not in listed)
            if not is_leftover:
                wanted += [_Wanted(path, host) for host in self._hosts_lacking(path, file)]
        return wanted

    def _hosts_lacking(self, path: str, file: SpreadFile) -> list[int]:
        if belongs_everywhere(path):
            return [host for host in self._peers.all if host not in file.holders]
        # A data file that differs is damaged. A side file that does may be that host's own, and stays.
        damaged = list(file.differing) if is_data_file(path) else []
        lacking = self._peers.copies - len(file.holders) - len(damaged)
        if lacking <= 0:
            return damaged
        free = [host for host in self._peers.ring_for(path) if host not in (*file.holders, *file.differing)]
        return damaged + free[:lacking]

    def _make_copies(self, wanted: Sequence[_Wanted]) -> None:
        inventory = self._keeper.inventory
        made: list[_Wanted] = []

        def make(turn: int, copy: _Wanted) -> None:
            self._fetch_sound(copy, turn)
            made.append(copy)

        def make_on(host: int) -> None:
            own = [copy for copy in wanted if copy.host == host]
            overlapped(lambda turn: make(turn, own[turn]), range(len(own)), COPIES_AT_ONCE)

        try:
            overlapped(make_on, {copy.host for copy in wanted})
        finally:
            for path, host in made:
                file = inventory.file(path)
                assert file
                inventory.put(path, file.also_on(host))

    def _fetch_sound(self, copy: _Wanted, turn: int) -> None:
        """If the copy that it takes proves damaged, that one is replaced first."""
        file = self._keeper.inventory.file(copy.path)
        assert file
        source = file.holders[turn % len(file.holders)]
        try:
            self._keeper.copy(copy.path, source, copy.host, turn)
        except (DamagedError, StorageError):
            if not self._replace_damaged(copy.path, turn):
                raise
            self._keeper.copy(copy.path, source, copy.host, turn)

    def _restore(self, request: Restore) -> list[Restored] | None:
        """Fetches lost files from the mirror. If none is lost, each host reads its own copies to find the damage."""
        with self._keeper.changing:
            self._keeper.refresh()
            inventory = self._keeper.inventory
            if not all(map(inventory.data_files.get, request.steps)):
                return None
            lost = {path: record for step in request.steps for path, record in inventory.lost_files(step).items()}
            if lost:
                return self._fetch_lost(lost)
            paths = [path for step in request.steps for path in inventory.files_below(step)]
            found = overlapped(lambda turn: self._replace_damaged(paths[turn], turn), range(len(paths)), self._width)
            return [restored for of_file in found for restored in of_file]

    @property
    def _width(self) -> int:
        """How many files are worked on at once, by all hosts together."""
        return COPIES_AT_ONCE * len(self._peers.hosts)

    def _fetch_lost(self, lost: dict[str, FileRecord]) -> list[Restored]:
        """Fetches nothing unless the mirror has them all. Its copy of the step need not be committed."""
        paths = list(lost)
        sources = overlapped(lambda path: self._in_mirror(path, lost[path].size), paths)
        gone = [path for path, source in zip(paths, sources) if not source]
        if gone:
            raise IncompleteError(f"No host has {some(gone, 3)}. Bring one back that has, or use an earlier step.")

        def fetch(turn: int) -> Restored:
            path = paths[turn]
            host = self._peers.ring_for(path)[0]
            target = self._keeper.inventory.detours.path_on(host, path)
            self._peers.ask(host, Fetch(target, lost[path].size, lost[path].crc32, None, sources[turn]), turn)
            return Restored(path, host, "mirror")

        try:
            return overlapped(fetch, range(len(paths)), self._width)
        finally:
            self._keeper.refresh()

    def _replace_damaged(self, path: str, turn: int) -> list[Restored]:
        """Checks all copies of a file. A damaged one stays if there is no sound one to replace it with."""
        inventory = self._keeper.inventory
        file = inventory.file(path)
        if file is None or file.crc is None:
            return []
        sound = [host for host in file.holders if self._is_sound(path, file, host, turn)]
        damaged = [host for host in file.holders if host not in sound]
        origin = "peer" if sound else "mirror"
        if not sound:
            source = self._in_mirror(path, file.size)
            if not source:
                raise DamagedError(f"{path} is corrupt: it does not match its CRC on any host. Use an earlier step.")
            first = damaged[0]
            self._peers.ask(first, Fetch(inventory.detours.path_on(first, path), file.size, file.crc, None, source))
            sound = [first]
        for host in damaged:
            if host not in sound:
                self._keeper.copy(path, sound[0], host, turn)
        return [Restored(path, host, origin) for host in damaged]

    def _is_sound(self, path: str, file: SpreadFile, host: int, turn: int) -> bool:
        request = Checksum(self._keeper.inventory.detours.path_on(host, path), file.size)
        try:
            return bool(self._peers.ask(host, request, turn) == file.crc)
        except (DamagedError, StorageError):
            return False

    def _in_mirror(self, path: str, size: int) -> str:
        """Returns a data file's path in the mirror, or nothing. Only one of the two may have set the step aside."""
        if self._mirror is None or not has_save_id(path):
            return ""
        folder, _, name = path.partition("/")
        for candidate in dict.fromkeys([path, f"{step_name(folder)}/{name}"]):
            info = (self._mirror / candidate).info()
            if info and info.size == size:
                return candidate
        return ""


def _turn(path: str) -> int:
    """Orders the files of a step as a commit does."""
    return {METADATA: 1, READABLE_COPY: 2}.get(posixpath.basename(path), 0)
