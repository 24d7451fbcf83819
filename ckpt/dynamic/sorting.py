"""Brings the records of equal keys together, within a memory budget: a merge sort that spills its runs."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ckpt.core.arrays import Array
from ckpt.dynamic.reader import KEY
from ckpt.storage.spill import SpillFile

_MIN_WINDOW = 256  # records of each run in a merge, so that a step is worth its calls
_MAX_RUNS = 256  # in one merge
_COPIES_IN_A_MERGE = 6  # the heads of the runs, their concatenation, its order, the sorted block, and the caller's work


@dataclass
class Tally:
    """How many keys have some fault, and one of them."""

    count: int = 0
    example: int = 0

    def add(self, keys: Array) -> None:
        if len(keys):
            self.example = int(keys[0])
            self.count += len(keys)


@dataclass(slots=True)
class _Run:
    """Sorted records: `head` in memory, and after it `unread` more at `position` in the spill file."""

    head: Array
    position: int = 0
    unread: int = 0

    def __len__(self) -> int:
        return len(self.head) + self.unread

    def fill(self, window: int, file: SpillFile) -> None:
        """Reads on if no more than half of the window is in memory."""
        if not self.unread or 2 * len(self.head) > window:
            return
        more = np.empty((min(self.unread, window - len(self.head)), self.head.shape[1]), KEY)
        file.read_into(self.position, more)
        self.position += more.nbytes
        self.unread -= len(more)
        self.head = np.concatenate([self.head, more])

    def take_below(self, key: int | None) -> Array:
        """Removes and returns the records of its head with smaller keys, or all."""
        count = len(self.head) if key is None else self.head[:, 0].searchsorted(key)
        taken = self.head[:count]
        self.head = self.head[count:]
        return taken


class KeySorter:
    """Sorts `[n, width]` int64 records by their first word, which is the key. Threads may add to it at once.

    Args:
        memory: Half is for records that were added, and half for merging them. The rest goes to a temporary file.
        width: The number of words in a record.
        copies: How many records of one key are kept.

    Attributes:
        surplus: The records beyond those, as far as they have met so far.
    """

    def __init__(self, memory: int, width: int, copies: int) -> None:
        self.surplus = Tally()
        self._copies = copies
        self._room = memory // 2
        self._merge_length = max(2 * _MIN_WINDOW, memory // 2 // _COPIES_IN_A_MERGE // (width * KEY.itemsize))
        self._nothing = np.empty((0, width), KEY)
        self._runs: deque[_Run] = deque()
        self._file = SpillFile()
        self._lock = threading.Lock()

    def __enter__(self) -> KeySorter:
        return self

    def __exit__(self, *exc: object) -> None:
        self._file.close()

    def add(self, records: Array) -> None:
        """Takes the records over, and may reorder them."""
        records = self._sorted(records)
        with self._lock:
            fits = records.nbytes <= self._room
            if fits:
                self._room -= records.nbytes
        self._runs.append(_Run(records) if fits else self._spill([records]))

    def merged(self) -> Iterator[Array]:
        """Yields the records in the order of their keys. All those of one key are in one block."""
        at_once = min(_MAX_RUNS, self._merge_length // _MIN_WINDOW)
        while len(self._runs) > at_once:
            count = min(at_once, len(self._runs) - at_once + 1)
            self._runs.append(self._spill(self._merge([self._runs.popleft() for _ in range(count)])))
        return self._merge(list(self._runs))

    def _spill(self, blocks: Iterable[Array]) -> _Run:
        """Several blocks lie one after another only if no other thread spills meanwhile, as in `merged`."""
        run = _Run(self._nothing)
        for block in blocks:
            position = self._file.append(block)
            if not run.unread:
                run.position = position
            run.unread += len(block)
        return run

    def _merge(self, runs: list[_Run]) -> Iterator[Array]:
        runs = list(filter(len, runs))
        while runs:
            window = self._merge_length // len(runs)
            # Below the smallest of these keys, every run's records are within its window.
            limits = []
            for run in runs:
                run.fill(window, self._file)
                if run.unread or len(run.head) > window:
                    limits.append(int(run.head[:window][-1, 0]))
            limit = min(limits, default=None)
            yield self._sorted(np.concatenate([run.take_below(limit) for run in runs]))
            runs = list(filter(len, runs))

    def _sorted(self, records: Array) -> Array:
        if records.shape[1] == 1:
            records.reshape(-1).sort()
        else:
            records = records.take(records[:, 0].argsort(), axis=0)
        is_surplus = repeated(records[:, 0], self._copies)
        if not is_surplus.any():
            return records
        with self._lock:
            self.surplus.add(records[is_surplus, 0])
        return records[~is_surplus]


def repeated(keys: Array, distance: int = 1) -> Array:
    """Returns whether each of the sorted keys equals the one that is so far before it."""
    is_repeat = np.zeros(len(keys), bool)
    np.equal(keys[distance:], keys[:-distance], out=is_repeat[distance:])
    return is_repeat


def memory_for_one_sort(count: int) -> int:
    """Returns the memory in which `find_duplicates` needs no file."""
    return count * (KEY.itemsize + 1)


def find_duplicates(blocks: Iterable[Array], count: int, memory: int) -> Tally:
    """Returns how many of the `count` keys in these blocks repeat an earlier one."""
    if memory_for_one_sort(count) <= memory:
        duplicates = Tally()
        for keys in _regrouped(blocks, count, count):
            keys.sort()
            duplicates.add(keys[repeated(keys)])
        return duplicates
    with KeySorter(memory // 2, width=1, copies=1) as sorter:
        for keys in _regrouped(blocks, count, max(1, memory // 4 // KEY.itemsize)):
            sorter.add(keys.reshape(-1, 1))
        for _ in sorter.merged():
            pass  # equal keys meet on the way
        return sorter.surplus


def _regrouped(blocks: Iterable[Array], count: int, length: int) -> Iterator[Array]:
    """Yields the `count` keys of the blocks in new arrays of this length, and a shorter last one."""
    group = np.empty(min(length, count), KEY)
    filled = 0
    for block in blocks:
        while len(block):
            part = block[: len(group) - filled]
            block = block[len(part) :]
            group[filled : filled + len(part)] = part
            filled += len(part)
            if filled == len(group):
                yield group
                count -= filled
                group = np.empty(min(length, count), KEY)
                filled = 0
