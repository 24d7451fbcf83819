"""The disks of all hosts as one `Store`, so that a run there is listed, loaded, pruned and uploaded like any other."""

from __future__ import annotations

import builtins
import posixpath
import secrets
from collections.abc import Iterator
from typing import Any

from ckpt.core.arrays import Array
from ckpt.core.errors import MissingFileError, StorageError
from ckpt.core.reading.blobs import Handle
from ckpt.engine.ranks.hosts import HOST_TOKEN
from ckpt.runs.hosts.disk import OwnDisk, PeerHandle
from ckpt.runs.hosts.inventory import SpreadFile
from ckpt.runs.hosts.keeper import ListFolder, MoveEverywhere, Publish, RemoveEverywhere, SpreadListing
from ckpt.runs.hosts.names import Detours, is_of_run, top_of
from ckpt.runs.hosts.peers import Peers
from ckpt.runs.hosts.repairing import Restore, Restored
from ckpt.runs.steps.patterns import StepPattern
from ckpt.runs.steps.run import with_ancestors
from ckpt.storage.local import LOCAL
from ckpt.storage.location import Location
from ckpt.storage.store import TEMPORARY, Info, Store, Upload

_MAX_LISTINGS = 256  # that a rank remembers


class HostsStore(Store):
    """One rank's view of the run. Its paths are those of its own root, and messages show rank 0's.

    A listing is that of rank 0's inventory, which has all changes made through a store, and whatever else the last
    refresh has found. A read takes this host's copy, or else a peer's. Files that are not the run's stay local.

    Attributes:
        root: the run's root in this store.
        restored: the copies that `restore_copies` has fetched.
    """

    is_local = True

    def __init__(self, disk: OwnDisk, pattern: StepPattern) -> None:
        self.root = Location(self, disk.root.path)
        self.restored: builtins.list[Restored] = []
        self._disk = disk
        self._pattern = pattern
        self._shown_root = disk.root.path
        self._peers: Peers | None = None
        self._listings: dict[str, SpreadListing] = {}  # the last of each folder, to find its files by

    def connect(self, peers: Peers, shown_root: str) -> None:
        self._peers = peers
        self._shown_root = shown_root
        self._listings = {}

    @property
    def peers(self) -> Peers:
        assert self._peers, "the hosts have not met"
        return self._peers

    def url(self, path: str) -> str:
        relative = self._relative(path)
        return path if relative is None else str(Location(LOCAL, self._shown_root) / relative)

    def canonical(self, path: str) -> str:
        return LOCAL.canonical(path) if self._in_run(path) is None else path

    def resolve(self, path: str) -> str:
        return self.canonical(path)

    def is_link(self, path: str) -> bool:
        return self._in_run(path) is None and LOCAL.is_link(path)

    def info(self, path: str) -> Info | None:
        relative = self._in_run(path)
        if relative is None:  # with its token the root would be taken for one host's part
            return None if self._relative(path) == HOST_TOKEN else LOCAL.info(path)
        folder, name = posixpath.split(relative)
        entries = self._list(folder).entries or {}
        return _info(name, entries[name]) if name in entries else None

    def list(self, path: str) -> dict[str, Info]:
        relative = self._relative(path)
        if relative is None or (relative and not is_of_run(relative, self._pattern)):
            return LOCAL.list(path)
        children = {name: _info(name, file) for name, file in (self._list(relative).entries or {}).items()}
        if not relative:
            own = LOCAL.list(path)
            children.update({name: own[name] for name in own if not is_of_run(name, self._pattern)})
            children.pop(HOST_TOKEN, None)
        return dict(sorted(children.items()))

    def holders(self, path: str) -> tuple[int, ...]:
        """Returns the hosts that have a file of the run."""
        relative = self._in_run(path)
        file = self._find(relative)[0] if relative else None
        return file.holders if file else ()

    def is_near(self, path: str) -> bool:
        return self._in_run(path) is None or self.peers.hosts.own in self.holders(path)

    def origin_of(self, path: str) -> str:
        """Says where a read gets a file's bytes: "disk", "peer" or "mirror". A restored copy has its source's."""
        relative = self._in_run(path)
        is_near = self.is_near(path)
        for copy in self.restored:
            if copy.path == relative and (copy.origin == "mirror" or copy.host == self.peers.hosts.own):
                return copy.origin
        return "disk" if is_near else "peer"

    def open(self, path: str) -> Handle:
        relative = self._in_run(path)
        return LOCAL.open(path) if relative is None else _NearestCopy(self._copies(relative), self.url(path))

    def create(self, path: str, size: int, exclusive: bool) -> Upload:
        relative = self._in_run(path)
        if relative is None:
            return LOCAL.create(path, size, exclusive)
        own = self.peers.hosts.own
        folder = self._list("").detours.path_on(own, posixpath.dirname(relative))
        temporary = f"{folder}/{TEMPORARY}{secrets.token_hex(8)}"
        request = Publish(own, temporary, relative, exclusive)
        return _SpreadUpload(self._disk.root / temporary, size, self.peers, request)

    def remove(self, path: str) -> None:
        relative = self._in_run(path)
        if relative is None:
            LOCAL.remove(path)
        else:
            self._ask_rank0(RemoveEverywhere(relative))

    def move(self, source: str, target: str, exclusive: bool) -> None:
        paths = self._in_run(source), self._in_run(target)
        if paths[0] is None or paths[1] is None:
            raise StorageError(f"Cannot move {source} to {target}: only the run's own files are on several hosts.")
        self._ask_rank0(MoveEverywhere(paths[0], paths[1], exclusive))

    def check_destination(self, folder: str) -> None:
        LOCAL.check_destination(self._disk.root.path)

    def restore_copies(self, folder: str) -> builtins.list[str] | None:
        relative = self._in_run(folder)
        if relative is None:
            return None
        steps = with_ancestors(self.root, [top_of(relative)])
        restored: builtins.list[Restored] | None = self._ask_rank0(Restore(steps))
        if restored is None:
            return None
        self.restored += restored
        return sorted({(self.root / copy.path).path for copy in restored})

    def _ask_rank0(self, request: object) -> Any:
        return self.peers.channel.ask(0, request)

    def _relative(self, path: str) -> str | None:
        """Returns a path from the root, which is empty for the root itself, or None if it lies outside."""
        root = self._disk.root.path.rstrip("/")
        return path[len(root) + 1 :] if f"{path}/".startswith(f"{root}/") else None

    def _in_run(self, path: str) -> str | None:
        """Does what `_relative` does, for the folders that the hosts share out."""
        relative = self._relative(path)
        return relative if relative and is_of_run(relative, self._pattern) else None

    def _list(self, folder: str) -> SpreadListing:
        listing: SpreadListing = self._ask_rank0(ListFolder(folder))
        if len(self._listings) >= _MAX_LISTINGS:
            self._listings = {}
        self._listings[folder] = listing
        return listing

    def _find(self, path: str, *, afresh: bool = False) -> tuple[SpreadFile | None, Detours]:
        """A reader has just listed its folder, so it need not ask rank 0 again for each file."""
        folder, name = posixpath.split(path)
        listing = self._listings.get(folder)
        if afresh or listing is None or name not in (listing.entries or {}):
            listing = self._list(folder)
        return (listing.entries or {}).get(name), listing.detours

    def _copies(self, path: str) -> Iterator[Handle]:
        """Opens the copies of a file one by one, the nearest first."""
        peers = self.peers
        own = peers.hosts.own
        tried = set()
        for afresh in (False, True):
            file, detours = self._find(path, afresh=afresh)
            for host in peers.hosts.ring_from(own):
                if file is None or host not in file.holders or host in tried:
                    continue
                tried.add(host)
                if host == own:
                    yield (self._disk.root / detours.path_on(host, path)).open()
                else:
                    rank = peers.rank_on(host, turn=peers.channel.rank)
                    yield PeerHandle(peers.channel, rank, detours.path_on(host, path), self._disk.piece_bytes)


def _info(name: str, file: SpreadFile | None) -> Info:
    return file.info(name) if file else Info(is_folder=True)


class _NearestCopy(Handle):
    """Reads one copy of a file, and goes on with the next if that one's disk fails."""

    def __init__(self, copies: Iterator[Handle], name: str) -> None:
        self._copies = copies
        self._current: Handle | None = None
        self._failure: StorageError = MissingFileError(f"Cannot read {name}: none of the job's hosts has it.")

    def read_into(self, offset: int, out: Array) -> int:
        while True:
            self._current = self._current or next(self._copies, None)
            if self._current is None:
                raise self._failure
            try:
                return self._current.read_into(offset, out)
            except StorageError as error:
                self._failure = error
                self.close()

    def close(self) -> None:
        if self._current:
            self._current.close()
        self._current = None


class _SpreadUpload(Upload):
    """Is written to this host's disk under a temporary name. Rank 0 then names it, and has the other hosts fetch it."""

    def __init__(self, temporary: Location, size: int, peers: Peers, request: Publish) -> None:
        self._temporary = temporary
        self._upload = temporary.create(size)
        self._peers = peers
        self._request = request

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self._upload.write(offset, data)

    def publish(self) -> None:
        self._upload.publish()
        self._peers.channel.ask(0, self._request)

    def abort(self) -> None:
        self._upload.abort()
        self._temporary.remove()
