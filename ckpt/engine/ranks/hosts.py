"""Which ranks see the same disk under a root. Names would not tell: containers share disks, and may share a name."""

import itertools
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ckpt.core.errors import ExistsError, StorageError, UsageError
from ckpt.core.text import KiB
from ckpt.engine.ranks.team import Team
from ckpt.storage.location import Location
from ckpt.storage.store import TEMPORARY

HOST_TOKEN = ".ckpt-host"  # lies in a root that one host has for itself


@dataclass(frozen=True)
class Hosts:
    """The ranks of a job, grouped by the disk that they see.

    Attributes:
        ranks: those of each host, in rising order. The hosts are in the order of their first ranks.
        own: the index of this rank's host.
    """

    ranks: Sequence[Sequence[int]]
    own: int

    def __len__(self) -> int:
        return len(self.ranks)

    def ring_from(self, host: int) -> list[int]:
        """Returns all hosts in the order of the ring, beginning with this one."""
        return [(host + offset) % len(self) for offset in range(len(self))]


def find_hosts(root: Location, team: Team) -> Hosts:
    """Groups the ranks, each of which gives its own root, and leaves a token there. Every rank must call it.

    Ranks that read the same token are then shown a new file, since a disk may be the clone of another.
    """
    tokens = team.gather_and_broadcast(partial(_token_in, root), list)
    first_ranks: dict[int, int] = {}  # of each rank's host
    while len(first_ranks) < team.size:
        waiting = [rank for rank in range(team.size) if rank not in first_ranks]
        by_token = {tokens[rank]: rank for rank in reversed(waiting)}
        writers = {rank: by_token[tokens[rank]] for rank in waiting}
        sees_mark = _show_marks(root, writers, team)
        first_ranks.update({rank: writer for rank, writer in writers.items() if sees_mark[rank]})
    firsts = sorted(set(first_ranks.values()))
    ranks = [[rank for rank in range(team.size) if first_ranks[rank] == first] for first in firsts]
    return Hosts(ranks, own=firsts.index(first_ranks[team.rank]))


def require_shared(root: Location, team: Team) -> None:
    """Refuses a local root unless all ranks see a file that rank 0 writes there. Every rank must call it.

    It leaves nothing behind, not even the root. One that rank 0 may not write to passes: no save will go there.
    """
    if team.size == 1 or root.is_remote:
        return
    name = team.run_on_rank0(lambda: TEMPORARY + secrets.token_hex(8))
    mark = root / name
    made: list[Location] = []  # the folders, from the root upwards

    def write_mark() -> bool:
        made.extend(itertools.takewhile(lambda folder: folder.info() is None, _upwards(root)))
        try:
            mark.write_bytes(b"")
        except StorageError:
            return False
        return True

    try:
        is_written = team.run_on_rank0(write_mark)
        sees_mark = team.gather_and_broadcast(lambda: not is_written or _is_there(mark), list)
    finally:
        if team.rank == 0:
            with suppress(StorageError):  # another job may have begun to use the folders
                for place in (mark, *made):
                    place.remove()
    team.run_on_all(lambda: None)  # no rank goes on, or ends the job, before the mark is gone
    if not all(sees_mark):
        raise UsageError(
            f"Rank {sees_mark.index(False)} does not see the files that rank 0 writes to {root}, so no save could be "
            "committed there. If each host has that disk for itself, give the manager copies=2. Otherwise give all "
            "ranks the same folder."
        )


def _upwards(folder: Location) -> Iterator[Location]:
    """Yields a folder and those above it."""
    yield folder
    while folder.parent != folder:
        folder = folder.parent
        yield folder


def _is_there(file: Location) -> bool:
    """A network file system may remember that a folder was missing, until the one above it is listed again."""
    if file.info():
        return True
    for folder in reversed(list(_upwards(file.parent))):
        with suppress(StorageError):
            folder.children()
    return file.info() is not None


def _token_in(root: Location) -> bytes:
    file = root / HOST_TOKEN
    if file.info() is None:
        with suppress(ExistsError):  # another rank of this host was quicker
            file.write_bytes(secrets.token_hex(8).encode(), exclusive=True)
    return file.read_bytes(KiB)


def _show_marks(root: Location, writers: dict[int, int], team: Team) -> list[bool]:
    """Returns whether each rank sees a new file of its writer. The files are gone afterwards."""
    name = team.run_on_rank0(lambda: TEMPORARY + secrets.token_hex(8))
    writer = writers.get(team.rank)
    mark = root / f"{name}-{writer}"
    is_writer = writer == team.rank
    try:
        team.run_on_all(lambda: mark.write_bytes(b"") if is_writer else None)
        return team.gather_and_broadcast(lambda: is_writer or mark.info() is not None, list)
    finally:
        if is_writer:
            with suppress(StorageError):
                mark.remove()
