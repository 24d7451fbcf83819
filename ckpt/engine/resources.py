"""How much a job may use, and the sizes that follow from it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from ckpt.core.arrays import Array
from ckpt.core.boxes import ceil_div
from ckpt.core.errors import UsageError
from ckpt.core.reading.buffers import Buffers, allocate_pageable
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.text import GiB, KiB, MiB, format_size, parse_size
from ckpt.storage.location import Location

DEFAULT_MEMORY = 256 * MiB
BAND_BYTES = 64 * MiB  # stock DCP reads a stored chunk whole, so this bounds its memory too
_BLOCK_BYTES = MiB  # stays in the processor's cache between read, copy, CRC and write
_OFFLINE_MOVE_BYTES = 4 * MiB
_LIVE_MOVE_BYTES = 16 * MiB  # a training process has many threads that want the GIL
_PREFETCH_BYTES = 32 * MiB
_MAX_THREADS = 16
_COPY_BYTES_PER_CORE = 24 * MiB  # one upload, with its parts and its reader
_MAX_BACKGROUND_THREADS = 4
_BUFFERS = 8  # a generous count of the blocks that a chain of transforms holds at once
_MAX_GROWTH = 8
_GROWN_BUFFERS = 3  # a grown block is held whole and by columns, and the rest counts as a third
_BESIDE_A_MOVE = 2  # the small blocks that a worker holds together with a large one


@dataclass(frozen=True)
class Resources:
    """The budget of one process.

    Attributes:
        memory: the bytes that all its buffers together may take.
        workers: the number of threads, or None to choose it.
        reads_remote: whether the source is in an object store.
        writes_remote: whether the destination is.
        max_move_bytes: the size of a block whose bytes are only moved, if the memory holds it.
        allocate: makes the workers' buffers.
        is_default_memory: whether the user has left the memory to us.
        fetches_gaps: whether bytes that are not needed may be fetched, to save requests.
    """

    memory: int = DEFAULT_MEMORY
    workers: int | None = None
    reads_remote: bool = False
    writes_remote: bool = False
    max_move_bytes: int = _OFFLINE_MOVE_BYTES
    allocate: Callable[[int], Array] = allocate_pageable
    is_default_memory: bool = False
    fetches_gaps: bool = True

    @staticmethod
    def of(memory: int | str | None = None, workers: int | None = None) -> Resources:
        """Checks the options as a user gives them."""
        budget = DEFAULT_MEMORY if memory is None else parse_size(memory)
        if budget < MiB:
            raise UsageError(f"A memory budget of {format_size(budget)} is too small. Give at least 1MiB.")
        if workers is not None and workers < 1:
            raise UsageError(f"There must be at least one worker, not {workers}.")
        return Resources(budget, workers, is_default_memory=memory is None and workers is None)

    def between(self, source: Location | None, destination: Location | None = None) -> Resources:
        """Returns these resources for a job that reads and writes these places."""
        reads_remote = self.reads_remote or (source is not None and source.is_remote)
        writes_remote = destination is not None and destination.is_remote
        return replace(self, reads_remote=reads_remote, writes_remote=writes_remote)

    def for_copies(self, upload_memory: int) -> Resources:
        """Returns these resources for uploading whole files, of which the largest holds `upload_memory`.

        More uploads than there are cores take memory and gain no speed.
        """
        if not self.is_default_memory or self.reads_remote or not self.writes_remote:
            return self
        wanted = max(max(2, own_cores()) * _COPY_BYTES_PER_CORE, 2 * upload_memory)
        return replace(self, memory=min(self.memory, wanted))

    def for_live_tensors(self, allocate: Callable[[int], Array]) -> Resources:
        """Returns these resources for a job that reads or fills a model, with buffers that suit its devices."""
        return replace(self, max_move_bytes=_LIVE_MOVE_BYTES, allocate=allocate)

    def in_background(self) -> Resources:
        """Returns these resources for a job that runs beside training, and writes from host memory.

        The trainer gives the GIL up at every torch call, and then queues behind the workers. So they are few, they
        make long calls, and they leave it a core.
        """
        threads = max(1, min(_MAX_BACKGROUND_THREADS, own_cores() - 1))
        if self._uses_remote:  # these mostly wait
            threads = _MAX_BACKGROUND_THREADS
        return replace(self, workers=self.workers or threads, max_move_bytes=BAND_BYTES, allocate=allocate_pageable)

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
        return min(_MAX_THREADS, 2 * own_cores())

    @property
    def block_bytes(self) -> int:
        return max(64 * KiB, min(_BLOCK_BYTES, self.memory // _BUFFERS // self.threads))

    @property
    def _blocks_per_worker(self) -> int:
        if self._uses_remote:  # the budget is better spent on requests
            return _BUFFERS
        return max(_BUFFERS, self.memory // self.threads // self.block_bytes)

    @property
    def max_growth(self) -> int:
        """How many times `block_bytes` a block may have, if it lies in many narrow shards."""
        return min(_MAX_GROWTH, self._blocks_per_worker // _GROWN_BUFFERS)

    @property
    def move_bytes(self) -> int:
        return min(self.max_move_bytes, (self._blocks_per_worker - _BESIDE_A_MOVE) * self.block_bytes)

    @property
    def prefetch_bytes(self) -> int:
        return min(_PREFETCH_BYTES, self.memory // 8) if self.reads_remote else 0

    @property
    def upload_bytes(self) -> int:
        """What the open files of one unit may hold. An object store takes a small file only in one piece."""
        return self.memory // 3

    def reader_memory(self, nbytes: int) -> int:
        """Returns the memory for reading a unit that delivers `nbytes`. It may have to read several times as much."""
        blocks = max(_BUFFERS, _GROWN_BUFFERS * self.max_growth)
        buffer_bytes = max(blocks * self.block_bytes, self.move_bytes + _BESIDE_A_MOVE * self.block_bytes)
        return buffer_bytes + min(self.prefetch_bytes, 8 * nbytes)

    def context(self, spare_memory: int = 0, buffers: Buffers | None = None) -> Context:
        """Returns a new context for one worker, which may use `spare_memory` beyond its `reader_memory`."""
        return Context(
            Reader(self.block_bytes, self.prefetch_bytes, self.fetches_gaps),
            buffers or Buffers(self.allocate),
            max_growth=self.max_growth,
            max_block_bytes=min(BAND_BYTES, self.block_bytes + spare_memory // _BUFFERS),
            move_bytes=self.move_bytes,
        )

    def sole_context(self) -> Context:
        """Returns a context for a thread that works while no other does, and so fetches further ahead."""
        window = self.memory // 3 if self.reads_remote else 0
        return replace(self.context(), reader=Reader(self.block_bytes, window, self.fetches_gaps))

    def live_unit_bytes(self, total: int) -> int:
        """Returns the size of a unit, for a rank that saves or loads `total` bytes. Each thread gets as many."""
        units = self.threads * max(1, ceil_div(total, self.threads * GiB))
        return max(ceil_div(total, units), min(BAND_BYTES, self.upload_bytes))


def local_world_size() -> int:
    """Returns the number of ranks on this host, as torchrun tells it."""
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def own_cores() -> int:
    """Returns this process's share of the cores that it may run on. The ranks of one host share them."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // local_world_size())


def unit_bytes(total: int, ranks: int = 1) -> int:
    """Returns the size of a unit, for an offline job that writes `total` bytes for so many ranks.

    There are enough units to keep workers busy, and each is large enough that its file for each rank is worth making.
    The size does not depend on the workers, so a job can be resumed with more or fewer.
    """
    return min(GiB, max(total // 16, 32 * MiB, ranks * MiB))
