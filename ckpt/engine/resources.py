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
_BUFFERS = 8  # a generous count of the blocks that a chain of transforms holds at once
_MAX_GROWTH, _GROWN_BUFFERS = 8, 3  # a grown block is held whole and by columns, and the rest counts as a third


@dataclass(frozen=True)
class Resources:
    memory: int = DEFAULT_MEMORY
    workers: int | None = None
    reads_remote: bool = False
    writes_remote: bool = False

    @staticmethod
    def of(memory: int | str | None = None, workers: int | None = None) -> Resources:
        budget = DEFAULT_MEMORY if memory is None else parse_size(memory)
        if budget < MiB:
            raise UsageError(f"A memory budget of {format_size(budget)} is too small. Give at least 1MiB.")
        if workers is not None and workers < 1:
            raise UsageError(f"There must be at least one worker, not {workers}.")
        return Resources(budget, workers)

    def between(self, source: Location | None, destination: Location | None = None) -> Resources:
        reads, writes = (bool(place and place.is_remote) for place in (source, destination))
        return replace(self, reads_remote=self.reads_remote or reads, writes_remote=writes)

    @property
    def threads(self) -> int:
        """More than the cores, since a thread that waits for a disk or a store leaves its core idle."""
        return self.workers or (16 if self.reads_remote or self.writes_remote else min(16, 2 * (os.cpu_count() or 1)))

    @property
    def block_bytes(self) -> int:
        return max(64 * KiB, min(_BLOCK_BYTES, self.memory // _BUFFERS // self.threads))

    @property
    def max_growth(self) -> int:
        """With a store, the budget is better spent on requests."""
        blocks = (
            _BUFFERS if self.reads_remote or self.writes_remote else self.memory // self.threads // self.block_bytes
        )
        return min(_MAX_GROWTH, max(blocks, _BUFFERS) // _GROWN_BUFFERS)

    @property
    def prefetch_bytes(self) -> int:
        return min(_PREFETCH_BYTES, self.memory // 8) if self.reads_remote else 0

    @property
    def upload_bytes(self) -> int:
        """What the open files of one unit may hold. An object store takes a small file only in one piece."""
        return self.memory // 3

    def reader_memory(self, nbytes: int) -> int:
        """For a unit that delivers this much. It may have to read several times as much."""
        buffers = max(_BUFFERS, _GROWN_BUFFERS * self.max_growth)
        return buffers * self.block_bytes + min(self.prefetch_bytes, 8 * nbytes)

    def context(self) -> Context:
        return Context(Reader(self.block_bytes, self.prefetch_bytes), max_growth=self.max_growth)


def unit_bytes(total: int, ranks: int = 1) -> int:
    """Enough units to keep workers busy, but large enough that the file for each rank is worth making.

    It does not depend on the workers, so a job can be resumed with more or fewer.
    """
    return min(GiB, max(total // 16, 32 * MiB, ranks * MiB))
