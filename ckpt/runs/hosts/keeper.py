"""Rank 0's part: it keeps the inventory, and carries each change to the hosts that it concerns."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ckpt.core.background import overlapped
from ckpt.core.errors import ExistsError, StorageError, some
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.formats.dcp.metadata import METADATA
from ckpt.runs.hosts.disk import Describe, Fetch, ListDataFiles, MoveOnHost, Remove, Scan
from ckpt.runs.hosts.inventory import FolderEntries, Inventory, SpreadFile
from ckpt.runs.hosts.names import Detours, belongs_everywhere
from ckpt.runs.hosts.peers import Peers
from ckpt.runs.hosts.settling import OwnFolders, elect_run, misplaced_files, own_folders

_log = logging.getLogger("ckpt")


class Refresh(NamedTuple):
    """Has rank 0 look at all hosts afresh."""


class ListFolder(NamedTuple):
    """Asks rank 0 for a `SpreadListing`."""

    folder: str


class Publish(NamedTuple):
    """Gives a whole file that one host has under a temporary name its path, and has it copied to the others."""

    host: int
    temporary: str
    path: str
    exclusive: bool


class RemoveEverywhere(NamedTuple):
    path: str


class MoveEverywhere(NamedTuple):
    path: str
    target: str
    exclusive: bool


class SpreadListing(NamedTuple):
    """A folder of the run, and where its files lie. `entries` is None if it does not exist."""

    entries: FolderEntries | None
    detours: Detours


class Keeper:
    """Answers the requests above. Listings come from memory, so that no look at the run waits for another host.

    Args:
        run_in_mirror: returns the id of the mirror's run. It is called only if the hosts leave a doubt.

    Attributes:
        changing: held by whoever changes the hosts' files, or scans them.
    """

    def __init__(self, peers: Peers, run_in_mirror: Callable[[], str | None]) -> None:
        self.changing = threading.RLock()
        self._peers = peers
        self._run_in_mirror = run_in_mirror
        self._runs: list[str] = []
        self._inventory: Inventory | None = None
        self._data_files: dict[str, dict[str, FileRecord]] = {}  # by save id

    def serve(self) -> None:
        channel = self._peers.channel
        channel.serve(Refresh, lambda _: self.refresh())
        channel.serve(ListFolder, self._list_folder)
        channel.serve(Publish, self._publish)
        channel.serve(RemoveEverywhere, self._remove)
        channel.serve(MoveEverywhere, self._move)

    @property
    def has_looked(self) -> bool:
        return self._inventory is not None

    @property
    def inventory(self) -> Inventory:
        if self._inventory is None:
            self.refresh()
        assert self._inventory
        return self._inventory

    def adopt(self, run: str) -> None:
        """Counts the steps of this run as the job's own, since it is about to save one."""
        if run not in self._runs:
            self._runs.append(run)

    def refresh(self) -> None:
        """Makes a new inventory from the hosts' reports, and first gives each save one name on all hosts."""
        with self.changing:
            own = self._scan()
            if self._settle(own):
                own = self._scan()
            if self._inventory is None and own.detours.taken:
                taken = [f"{name} on host {host}" for host, name in sorted(own.detours.taken)]
                _log.warning("Another run's steps are left alone: %s.", some(taken, 3))
            self._inventory = Inventory(own, self._data_files_of(own))

    def copy(self, path: str, source: int, target: int, turn: int = 0) -> None:
        """Has one host fetch a file from another. The caller holds `changing`, and notes the new holder."""
        file = self.inventory.file(path)
        assert file
        path_on = self.inventory.detours.path_on
        rank = self._peers.rank_on(source, turn)
        self._peers.ask(target, Fetch(path_on(target, path), file.size, file.crc, rank, path_on(source, path)), turn)

    def _scan(self) -> OwnFolders:
        reports = self._peers.ask_each(self._peers.all, lambda _: Scan())
        if not self._runs:
            run = elect_run(reports, self._run_in_mirror)
            self._runs = [run] if run else []
        return own_folders(reports, self._runs)

    def _settle(self, own: OwnFolders) -> bool:
        """Returns whether any file has been moved."""
        path_on = own.detours.path_on
        misplaced = list(misplaced_files(own.reports))
        for host, folder, home, name in misplaced:
            self._peers.ask(host, MoveOnHost(path_on(host, f"{folder}/{name}"), path_on(host, f"{home}/{name}")))
        for host, folder in {(file.host, file.folder) for file in misplaced}:
            with suppress(StorageError):  # it may hold files of the save that keeps the name
                self._peers.ask(host, Remove(path_on(host, folder)))
        return bool(misplaced)

    def _data_files_of(self, own: OwnFolders) -> dict[str, dict[str, FileRecord]]:
        """Returns what each step's manifest lists. Each save's is asked for once."""
        by_id = {}
        by_step = {}
        for host, report in enumerate(own.reports):
            for step, folder in report.items():
                save_id = folder[METADATA].save_id if METADATA in folder else ""
                if not save_id:
                    continue
                if save_id not in self._data_files:
                    request = ListDataFiles(own.detours.path_on(host, step))
                    self._data_files[save_id] = self._peers.ask(host, request)
                by_id[save_id] = by_step[step] = self._data_files[save_id]
        self._data_files = by_id
        return by_step

    def _list_folder(self, request: ListFolder) -> SpreadListing:
        inventory = self.inventory
        return SpreadListing(inventory.entries(request.folder), inventory.detours)

    def _publish(self, request: Publish) -> None:
        source, temporary, path, exclusive = request
        peers = self._peers
        with self.changing:
            inventory = self.inventory
            old = inventory.file(path)
            if old and exclusive:
                raise ExistsError(f"Cannot write {path}: it exists on host {old.holders[0]}.")
            own_path = inventory.detours.path_on(source, path)
            peers.ask(source, MoveOnHost(temporary, own_path, exclusive))
            new = peers.ask(source, Describe(own_path))
            outdated = {*old.holders, *old.differing} if old else set()
            targets = peers.all if belongs_everywhere(path) else peers.hosts.ring_from(source)[: peers.copies]
            others = tuple(sorted({*targets, *outdated} - {source}))
            file = SpreadFile(new.size, new.modified, new.crc, holders=(source,), differing=others)
            inventory.put(path, file)
            overlapped(lambda target: self.copy(path, source, target), others)
            inventory.put(path, file._replace(holders=tuple(sorted((source, *others))), differing=()))

    def _remove(self, request: RemoveEverywhere) -> None:
        with self.changing:
            inventory = self.inventory
            file = inventory.file(request.path)
            hosts = (*file.holders, *file.differing) if file else self._peers.all
            self._peers.ask_each(hosts, lambda host: Remove(inventory.detours.path_on(host, request.path)))
            inventory.drop(request.path)

    def _move(self, request: MoveEverywhere) -> None:
        path, target, exclusive = request
        with self.changing:
            path_on = self.inventory.detours.path_on
            self._peers.ask_each(
                self._peers.all, lambda host: MoveOnHost(path_on(host, path), path_on(host, target), exclusive)
            )
            self.refresh()
