"""A save's way to the hosts: each rank writes to its own disk, and the next hosts of the ring fetch those files."""

from collections.abc import Mapping
from dataclasses import dataclass

from ckpt.core.background import overlapped
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.runs.hosts.disk import COPIES_AT_ONCE, Fetch
from ckpt.runs.hosts.keeper import Refresh
from ckpt.runs.hosts.names import Detours
from ckpt.runs.hosts.peers import Peers
from ckpt.storage.location import Location


@dataclass(frozen=True, kw_only=True)
class NewStep:
    """One rank's side of a step that is being saved on the hosts' own disks.

    Attributes:
        own_root: the root on this rank's disk.
    """

    name: str
    own_root: Location
    detours: Detours
    peers: Peers

    @property
    def own_folder(self) -> Location:
        """Where this rank writes."""
        return self.own_root / self.detours.path_on(self.peers.hosts.own, self.name)

    @property
    def holders(self) -> list[int]:
        """The hosts that get this rank's files, beginning with its own."""
        hosts = self.peers.hosts
        return hosts.ring_from(hosts.own)[: self.peers.copies]

    def send(self, files: Mapping[str, FileRecord]) -> None:
        """Returns once the files that this rank has written are durable on all their hosts, with the right CRC."""
        own, *others = self.holders
        rank = self.peers.channel.rank
        turn = self.peers.hosts.ranks[own].index(rank)

        def send_one(order: tuple[str, int]) -> None:
            name, host = order
            source, target = (self.detours.path_on(one, f"{self.name}/{name}") for one in (own, host))
            self.peers.ask(host, Fetch(target, files[name].size, files[name].crc32, rank, source), turn)

        if files:
            self.own_folder.sync_folder()
        overlapped(send_one, [(name, host) for name in files for host in others], COPIES_AT_ONCE)

    def take_stock(self) -> None:
        """Has the ranks' files entered in the inventory, where the commit looks for them."""
        self.peers.channel.ask(0, Refresh())
