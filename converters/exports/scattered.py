"""Reads single rows of a stored tensor, and not a byte more. A CRC covers a whole chunk, so none is checked."""

import math

import numpy as np

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.boxes import Box, row_major
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.checksums import Ledger
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.stored import Chunk, StoredTensor


def runs_of(numbers: Array) -> Array:
    """Returns the start and the stop of each run of consecutive numbers, which ascend."""
    is_first = np.ones(len(numbers) + 1, bool)
    is_first[1:-1] = np.diff(numbers) != 1
    return np.stack([numbers[is_first[:-1]], numbers[is_first[1:]] + 1], axis=1)


def read_runs(tensor: LazyTensor, runs: Array, context: Context) -> Array:
    """Returns the rows of these ascending runs, one after another. The context must serve no checked reads."""
    out = np.empty((_length(runs), *tensor.shape[1:]), tensor.dtype)
    if not len(runs):
        return out
    if not isinstance(tensor, StoredTensor):
        _read_as_boxes(tensor, Box.whole(tensor.shape), runs, out, context)
        return out
    tensor.check_coverage()
    for chunk in tensor.chunks:
        rows = chunk.box.rows
        if rows.stop <= runs[0, 0] or rows.start >= runs[-1, 1]:
            continue
        own = runs.clip(rows.start, rows.stop)
        own = own[own[:, 0] < own[:, 1]]
        if len(own):
            first = _length(runs.clip(max=rows.start))
            values = np.empty((_length(own), *chunk.box.sizes[1:]), tensor.dtype)
            _read_of_chunk(tensor, chunk, own, values, context)
            out[(slice(first, first + len(values)), *chunk.box.within(Box.whole(tensor.shape))[1:])] = values
    return out


def _length(runs: Array) -> int:
    return int(np.diff(runs, axis=1).sum())


def _read_of_chunk(tensor: StoredTensor, chunk: Chunk, runs: Array, out: Array, context: Context) -> None:
    """Where a run is one range of bytes, it is read as such, which takes a fifth of the time."""
    payload, strides, offset, conjugated, negated = chunk.elements(tensor, context.reader)
    if tuple(strides) != row_major(chunk.box.sizes) or conjugated or negated:
        _read_as_boxes(tensor, chunk.box, runs, out, context)
        return
    elements = offset + (runs - chunk.box.rows.start) * math.prod(chunk.box.sizes[1:])
    ranges = payload.start + elements * tensor.dtype.itemsize
    extents = (Extent(payload.blob, start, stop) for start, stop in zip(*ranges.T.tolist()))
    data = raw_bytes(out)
    done = 0
    for blob, start, stop in context.reader.ahead(extents, lambda extent: [extent]):
        context.reader.read_into(blob, start, data[done : done + stop - start])
        done += stop - start


def _read_as_boxes(tensor: LazyTensor, columns: Box, runs: Array, out: Array, context: Context) -> None:
    done = 0
    for start, stop in runs.tolist():
        tensor.read(columns.along(0, start, stop), out[done : done + stop - start], context)
        done += stop - start
    context.reader.ledger = Ledger()  # or it would keep a record of every run
