"""Streams the records of a dump whose files fit together. `opening.open_dump` makes one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from ckpt.core.arrays import Array, DType
from ckpt.core.reading.blobs import Extent, Payload
from ckpt.core.reading.context import Context
from ckpt.core.tensors.stored import StoredTensor
from ckpt.dynamic.routing import ROUNDROBIN
from ckpt.storage.location import Location
from ckpt.tables.dumps import VALUES, Dump

KEY = np.dtype(np.int64)


class Column(NamedTuple):
    """One of the arrays, which has `width` elements for each key, and a file for each rank."""

    dtype: DType
    width: int
    files: Sequence[Payload]

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def extent(self, span: RecordSpan) -> Extent:
        return Extent(self.files[span.rank].blob, span.start * self.row_bytes, span.stop * self.row_bytes)


class RecordSpan(NamedTuple):
    """Consecutive records of one rank."""

    rank: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def cut(self, length: int) -> list[RecordSpan]:
        """Returns its parts of at most so many records."""
        return [
            RecordSpan(self.rank, start, min(start + length, self.stop))
            for start in range(self.start, self.stop, length)
        ]


class RecordBlock(NamedTuple):
    """The keys of a span, and by name its `[keys, width]` arrays. They are valid until the next block is asked for."""

    span: RecordSpan
    keys: Array
    arrays: Mapping[str, Array]


@dataclass(frozen=True)
class Records:
    """Arrays in which row i of each belongs to one key: those of the table, or those of its admission counter.

    Attributes:
        key_array: The name of the array of keys.
        columns: All arrays by name, with the keys first.
        counts: The number of keys on each rank.
    """

    key_array: str
    columns: Mapping[str, Column]
    counts: Sequence[int]

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self.columns.values())

    def key_file(self, rank: int) -> Location:
        return cast(Location, self.columns[self.key_array].files[rank].blob)

    def stored_tensors(self) -> list[StoredTensor]:
        """Returns each file as bytes, for finishing the check of those that were read in parts."""
        files = (file for column in self.columns.values() for file in column.files)
        return [StoredTensor.of_payloads(file.key, [file]) for file in files]

    def spans(self) -> list[RecordSpan]:
        """Returns all records of each rank."""
        return [RecordSpan(rank, 0, count) for rank, count in enumerate(self.counts)]

    def blocks(
        self, spans: Iterable[RecordSpan], arrays: Iterable[str], length: int, context: Context
    ) -> Iterator[RecordBlock]:
        """Yields the keys of these spans with the named arrays, at most `length` records at a time."""
        # They share one buffer, in which the widest dtypes come first so that all are aligned.
        names = sorted((self.key_array, *arrays), key=lambda name: -self.columns[name].dtype.itemsize)
        columns = {name: self.columns[name] for name in names}
        row_bytes = sum(column.row_bytes for column in columns.values())

        def extents(span: RecordSpan) -> list[Extent]:
            return [column.extent(span) for column in columns.values()]

        parts = (part for span in spans for part in span.cut(length))
        for part in context.reader.ahead(parts, extents):
            with context.buffers.borrow((part.length * row_bytes,)) as free:
                read = {}
                for name, column in columns.items():
                    _, start, stop = column.extent(part)
                    data = free[: stop - start]
                    free = free[stop - start :]
                    if len(data):
                        context.reader.read_payload(column.files[part.rank], start, data)
                    read[name] = data.view(column.dtype).reshape(part.length, column.width)
                yield RecordBlock(part, read[self.key_array].reshape(-1), read)


@dataclass(frozen=True)
class StoredDump:
    """One dynamic table on storage.

    Attributes:
        dump: The names of its files.
        meta: Its meta record: the optimizer's settings, the eviction strategy and the routing.
        meta_bytes: That record as it is stored.
        table: Its keys, with their vectors and perhaps scores and optimizer values.
        counter: The keys that await admission, with their frequencies, if they were dumped.
    """

    dump: Dump
    meta: Mapping[str, Any]
    meta_bytes: bytes
    table: Records
    counter: Records | None

    @property
    def world_size(self) -> int:
        return len(self.table.counts)

    @property
    def dist_type(self) -> str:
        return str(self.meta.get("dist_type", ROUNDROBIN))

    @property
    def dim(self) -> int:
        """It is 0 for a table without keys, unless the meta record states it."""
        return self.table.columns[VALUES].width

    @property
    def has_checksums(self) -> bool:
        """Only a dump that we have written has them, in the manifest of its checkpoint."""
        return all(file.crc is not None for file in self.table.columns[VALUES].files if file.size)

    @property
    def all_records(self) -> list[Records]:
        return [self.table, self.counter] if self.counter else [self.table]

    def bytes_per_rank(self) -> list[int]:
        ranks = range(self.world_size)
        return [sum(records.counts[rank] * records.row_bytes for records in self.all_records) for rank in ranks]
