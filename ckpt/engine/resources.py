"""How much a job may use, and the sizes that follow from it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from ckpt.core.context import Context
from ckpt.core.errors import UsageError
from ckpt.core.reader import Reader
from ckpt.core.text import GiB, KiB, MiB, format_size, parse_size
from ckpt.storage.location import Location

DEFAULT_MEMORY = 256 * MiB
BAND_BYTES = 64 * MiB  # stock DCP reads a stored chunk whole, so this bounds its memory too
_BLOCK_BYTES = MiB  # stays in the processor's cache between read, copy, CRC and write
_PREFETCH_BYTES = 32 * MiB
_MAX_THREADS = 16
_BUFFERS = 8  # a generous count of the blocks that a chain of transforms holds at once
_MAX_GROWTH = 8
_GROWN_BUFFERS = 3  # a grown block is held whole and by columns, and the rest counts as a third


@dataclass(frozen=True)
class Resources:
    """The budget of one process.

    Attributes:
        memory: the bytes that all its buffers together may take.
        workers: the number of threads, or None to choose it.
        reads_remote: whether the source is in an object store.
        writes_remote: whether the destination is.
    """

    memory: int = DEFAULT_MEMORY
    workers: int | None = None
    reads_remote: bool = False
    writes_remote: bool = False

    @staticmethod
    def of(memory: int | str | None = None, workers: int | None = None) -> Resources:
        """Checks the options as a user gives them."""
        budget = DEFAULT_MEMORY if memory is None else parse_size(memory)
        if budget < MiB:
            raise UsageError(f"A memory budget of {format_size(budget)} is too small. Give at least 1MiB.")
        if workers is not None and workers < 1:
            raise UsageError(f"There must be at least one worker, not {workers}.")
        return Resources(budget, workers)

    def between(self, source: Location | None, destination: Location | None = None) -> Resources:
        """Returns these resources for a job that reads and writes these places."""
        reads_remote = self.reads_remote or (source is not None and source.is_remote)
        writes_remote = destination is not None and destination.is_remote
        return replace(self, reads_remote=reads_remote, writes_remote=writes_remote)

    @property
    def _uses_remote(self) -> bool:
        return self.reads_remote or self.writes_remote

    @property
    def threads(self) -> int:
        """There are more threads than cores, since one that waits for a disk or a store leaves its core idle."""
        if self.workers:
            return self.workers
        if self._uses_remote:
            return _MAX_THREADS
        return min(_MAX_THREADS, 2 * (os.cpu_count() or 1))

    @property
    def block_bytes(self) -> int:
        return max(64 * KiB, min(_BLOCK_BYTES, self.memory // _BUFFERS // self.threads))

    @property
    def max_growth(self) -> int:
        """How many times `block_bytes` a block may have, if it lies in many narrow shards."""
        blocks = _BUFFERS
        if not self._uses_remote:  # with an object store, the budget is better spent on requests
            blocks = max(blocks, self.memory // self.threads // self.block_bytes)
        return min(_MAX_GROWTH, blocks // _GROWN_BUFFERS)

    @property
    def prefetch_bytes(self) -> int:
        return min(_PREFETCH_BYTES, self.memory // 8) if self.reads_remote else 0

    @property
    def upload_bytes(self) -> int:
        """What the open files of one unit may hold. An object store takes a small file only in one piece."""
        return self.memory // 3

    def reader_memory(self, nbytes: int) -> int:
        """Returns the memory for reading a unit that delivers `nbytes`. It may have to read several times as much."""
        buffers = max(_BUFFERS, _GROWN_BUFFERS * self.max_growth)
        return buffers * self.block_bytes + min(self.prefetch_bytes, 8 * nbytes)

    def context(self, spare_memory: int = 0) -> Context:
        """Returns a new context for one worker, which may use `spare_memory` beyond its `reader_memory`."""
        return Context(
            Reader(self.block_bytes, self.prefetch_bytes),
            max_growth=self.max_growth,
            max_block_bytes=min(BAND_BYTES, self.block_bytes + spare_memory // _BUFFERS),
        )


def unit_bytes(total: int, ranks: int = 1) -> int:
    """Returns the size of a unit, for a job that writes `total` bytes for so many ranks.

    There are enough units to keep workers busy, and each is large enough that its file for each rank is worth making.
    The size does not depend on the workers, so a job can be resumed with more or fewer.
    """
    return min(GiB, max(total // 16, 32 * MiB, ranks * MiB))
