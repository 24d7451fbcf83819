"""Rows that come in any order, sorted by id through a temporary file, so that memory does not follow the table.

This is a distribution sort. Batches of rows are dealt into buckets of consecutive ids, and each bucket is then put in
order in memory. Where the buckets would be so many that a batch gave each only a sliver, larger ones come first.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing

import numpy as np

from ckpt.core.arrays import ID, Array, copy_into
from ckpt.core.boxes import Box, ceil_div
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import KiB
from ckpt.storage.spill import SpillFile

Batch = tuple[Array, Array]  # ids as int64, and their rows
Feed = Callable[[Context], Iterable[Batch]]  # yields some of the rows; each batch is valid until the next
Feeds = Callable[[int], Iterable[Feed]]  # gets the most rows in a batch; together the feeds give each row once
Poll = Callable[[], None]  # raises if the job is given up
Task = Callable[[Context, Poll], None]

_INDEX_BYTES = 24  # for each row of a batch: its id, its bucket and its place in the order
_MIN_WRITE_BYTES = 16 * KiB  # what a batch should give each bucket
_MIN_BUCKETS = 8


class Shuffled(LazyTensor):
    """A tensor in which some or all rows are replaced. It can be read once its `stages` have run.

    Args:
        key: The key of the tensor that it is, or is a part of.
        base: Has the rows that are not replaced.
        is_given: For each row, whether the feeds have it.
        feeds: The new rows.
        spill: Where they are kept.
    """

    def __init__(self, key: str, base: LazyTensor, is_given: Array, feeds: Feeds, spill: SpillFile) -> None:
        super().__init__(base.dtype, base.shape)
        self.key = key
        self._base = base
        self._is_given = is_given
        self._feeds = feeds
        self._spill = spill
        self._sorted: _Buckets | None = None

    def stages(self, batch_bytes: int) -> Iterator[list[Task]]:
        """Yields lists of independent tasks, which hold two batches at most. Each list must finish before the next."""
        height = max(1, batch_bytes // (_row_bytes(self) + _INDEX_BYTES))
        fan_out = max(_MIN_BUCKETS, batch_bytes // _MIN_WRITE_BYTES)
        heights = [height]
        while heights[-1] * fan_out < self.shape[0]:
            heights.append(heights[-1] * fan_out)

        with ExitStack() as files:
            feeds = self._feeds(height)
            earlier: list[SpillFile] = []
            for bucket_height in reversed(heights):
                id_file = files.enter_context(closing(SpillFile()))
                row_file = self._spill if bucket_height == height else files.enter_context(closing(SpillFile()))
                buckets = _Buckets(self, bucket_height, id_file, row_file)
                yield [functools.partial(buckets.deal, feed) for feed in feeds]
                for file in earlier:
                    file.close()
                earlier = [id_file, row_file]
                feeds = buckets.feeds(height)
            yield [functools.partial(buckets.sort, bucket) for bucket in buckets.filled()]
        self._sorted = buckets

    def read(self, box: Box, out: Array, context: Context) -> None:
        assert self._sorted, f"the rows of {self.key} have not been sorted"
        if not self._is_given[box.rows.start : box.rows.stop].all():
            self._base.read(box, out, context)
        max_height = max(1, context.block_bytes // _row_bytes(self))
        start = box.rows.start
        while start < box.rows.stop:
            bucket_stop = (start // self._sorted.height + 1) * self._sorted.height
            part = box.along(0, start, min(box.rows.stop, bucket_stop, start + max_height))
            self._read_given(self._sorted, part, out[part.within(box)], context)
            start = part.rows.stop

    def _read_given(self, buckets: "_Buckets", box: Box, out: Array, context: Context) -> None:
        """Reads rows of one bucket, which holds those that are given from its start on, without gaps."""
        is_given = self._is_given[box.rows.start : box.rows.stop]
        count = int(np.count_nonzero(is_given))
        if not count:
            return
        bucket_start = box.rows.start - box.rows.start % buckets.height
        slot = bucket_start + int(np.count_nonzero(self._is_given[bucket_start : box.rows.start]))
        if out.shape == (count, *self.shape[1:]) and out.flags.c_contiguous:
            buckets.read_rows(slot, out)
            return
        with context.buffers.borrow((count, *self.shape[1:]), self.dtype) as rows:
            buckets.read_rows(slot, rows)
            columns = rows[(slice(None), *box.within(Box.whole(self.shape))[1:])]
            if count == len(out):
                copy_into(out, columns)
            else:
                out[is_given] = columns

    def has_seam(self, column: int) -> bool:
        return False


class _Buckets:
    """Rows with their ids, in buckets of `height` consecutive ids. A bucket fills its slots in turn."""

    def __init__(self, tensor: LazyTensor, height: int, id_file: SpillFile, row_file: SpillFile) -> None:
        self.height = height
        self._tensor = tensor
        self._row_bytes = _row_bytes(tensor)
        self._id_file = id_file
        self._ids_start = id_file.reserve(tensor.shape[0] * ID.itemsize)
        self._row_file = row_file
        self._rows_start = row_file.reserve(tensor.nbytes)
        self._counts = np.zeros(ceil_div(tensor.shape[0], height), ID)
        self._lock = threading.Lock()

    def filled(self) -> list[int]:
        return [int(bucket) for bucket in np.flatnonzero(self._counts)]

    def deal(self, feed: Feed, context: Context, poll: Poll) -> None:
        """Adds each row of a feed to its bucket."""
        for ids, rows in feed(context):
            poll()
            first = int(ids.min()) // self.height
            buckets = ids // self.height - first
            counts = np.bincount(buckets)
            order = np.argsort(buckets.astype(np.min_scalar_type(len(counts))), kind="stable")  # a radix sort
            with self._lock:
                taken = self._counts[first : first + len(counts)].tolist()
                self._counts[first : first + len(counts)] += counts
            with context.buffers.borrow((int(counts.max()), *rows.shape[1:]), rows.dtype) as grouped:
                done = 0
                for index in np.flatnonzero(counts).tolist():
                    own = order[done : done + counts[index]]
                    done += len(own)
                    slot = (first + index) * self.height + taken[index]
                    self._id_file.write(self._ids_start + slot * ID.itemsize, ids[own])
                    self._write_rows(slot, rows.take(own, 0, grouped[: len(own)], mode="clip"))

    def feeds(self, height: int) -> Iterator[Feed]:
        """Yields all that has been dealt, in batches of at most `height` rows that each lie in one bucket."""
        for bucket in self.filled():
            slots = self._slots(bucket)
            for start in range(0, len(slots), height):
                yield functools.partial(self._batches, slots[start : start + height])

    def sort(self, bucket: int, context: Context, poll: Poll) -> None:
        """Puts the rows of a bucket in the order of their ids, in place."""
        poll()
        slots = self._slots(bucket)
        ids = self._read_ids(slots)
        if (ids[1:] > ids[:-1]).all():
            return
        places = np.full(self.height, -1, np.int32)
        places[ids - slots.start] = np.arange(len(slots), dtype=np.int32)
        order = places[places >= 0]
        height = max(1, context.block_bytes // self._row_bytes)
        row_shape = self._tensor.shape[1:]
        with (
            context.buffers.borrow((len(slots), *row_shape), self._tensor.dtype) as rows,
            context.buffers.borrow((height, *row_shape), self._tensor.dtype) as block,
        ):
            self.read_rows(slots.start, rows)
            for start in range(0, len(order), height):
                own = order[start : start + height]
                self._write_rows(slots.start + start, rows.take(own, 0, block[: len(own)], mode="clip"))

    def read_rows(self, slot: int, out: Array) -> None:
        self._row_file.read_into(self._rows_start + slot * self._row_bytes, out)

    def _write_rows(self, slot: int, rows: Array) -> None:
        self._row_file.write(self._rows_start + slot * self._row_bytes, rows)

    def _slots(self, bucket: int) -> range:
        return range(bucket * self.height, bucket * self.height + int(self._counts[bucket]))

    def _read_ids(self, slots: range) -> Array:
        ids = np.empty(len(slots), ID)
        self._id_file.read_into(self._ids_start + slots.start * ID.itemsize, ids)
        return ids

    def _batches(self, slots: range, context: Context) -> Iterator[Batch]:
        with context.buffers.borrow((len(slots), *self._tensor.shape[1:]), self._tensor.dtype) as rows:
            self.read_rows(slots.start, rows)
            yield self._read_ids(slots), rows


class Shuffles:
    """The shuffled tensors of one job, which share a temporary file."""

    def __init__(self) -> None:
        self.tensors: list[Shuffled] = []
        self._spill = SpillFile()

    def add(self, key: str, base: LazyTensor, is_given: Array, feeds: Feeds) -> Shuffled:
        """Returns a new tensor. The arguments are those of `Shuffled`."""
        tensor = Shuffled(key, base, is_given, feeds, self._spill)
        self.tensors.append(tensor)
        return tensor

    def close(self) -> None:
        self._spill.close()


def _row_bytes(tensor: LazyTensor) -> int:
    return max(1, math.prod(tensor.shape[1:]) * tensor.dtype.itemsize)
