"""Writes Parquet with pyarrow, one row group at a time. pyarrow is an extra, and is imported only when it is used."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.arrays import ID, Array, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.errors import CheckpointError
from ckpt.core.reading.context import Context
from ckpt.core.reading.stats import Stats
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.core.text import MiB
from ckpt.engine.pool import Advance, Unit
from ckpt.engine.receipts import Receipt, files_of
from ckpt.formats.output import Attempt, Footprint, Output, Publication
from ckpt.storage.local import InPlace
from ckpt.storage.store import Upload
from ckpt.table_files.writing.base import TableFormat
from ckpt.transforms.rows.vectors import Vectors

_ROW_GROUP_BYTES = 32 * MiB
_ROW_GROUPS_IN_BUDGET = 8
_BATCH_BYTES = MiB // 4  # pyarrow makes four more bytes for each value of a batch, and all should stay in the cache


class RowGroup(NamedTuple):
    ids: Array
    embeddings: Array
    is_removed: bool = False


class ParquetFormat(TableFormat):
    name = "parquet"
    dtypes = ("float32", "float64")  # Parquet got float16 only in 2023, and many readers still lack it

    def check_installed(self) -> None:
        try:
            import pyarrow.parquet  # noqa: F401
        except ImportError as error:
            raise CheckpointError(
                f"Writing Parquet needs pyarrow ({error}). Run `pip install 'torchrec-ckpt[parquet]'`, or write .npy."
            ) from error

    def table_output(self, footprint: Footprint, vectors: Vectors) -> Output:
        return _ParquetOutput(footprint, vectors)


class _ParquetOutput(Output):
    """pyarrow writes a file from front to back, so there is one unit. In an object store, that is also the commit."""

    is_resumable = False

    def __init__(self, footprint: Footprint, vectors: Vectors) -> None:
        super().__init__(footprint)
        self._vectors = vectors

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        return [_ParquetUnit(self.footprint, self._vectors, attempt)]

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication | None:
        target = self.footprint.location
        if target.is_remote:
            return None
        ((name, record),) = files_of(receipts).items()
        return Publication({name: record.size}, moves={name: target.name})


class _ParquetUnit:
    def __init__(self, footprint: Footprint, vectors: Vectors, attempt: Attempt) -> None:
        self._footprint = footprint
        self._vectors = vectors
        self._attempt = attempt
        self._row_bytes = ID.itemsize + vectors.dim * vectors.embeddings.dtype.itemsize
        group_bytes = min(_ROW_GROUP_BYTES, attempt.resources.memory // _ROW_GROUPS_IN_BUDGET)
        self._height = max(1, group_bytes // self._row_bytes)
        self._removed_count = vectors.removed.shape[0] if vectors.removed else 0
        self.nbytes = (vectors.count + self._removed_count) * self._row_bytes
        self.memory = 2 * min(group_bytes, self.nbytes) + footprint.location.store.upload_memory(self.nbytes)

    def run(self, context: Context, advance: Advance) -> Receipt:
        target = self._footprint.location
        if target.is_remote:
            self._upload(context, advance)
            return Receipt()
        scratch = self._attempt.scratch_file(self._footprint, "file").location
        with InPlace(scratch.path, str(target)).published() as upload:
            size = self._encode(self._row_groups(context, advance), upload)
        return Receipt(files={scratch.name: FileRecord(size, 0)})

    def _upload(self, context: Context, advance: Advance) -> None:
        """An upload is told its size first. That depends on the CRC of each page, so the table is read twice."""
        target = self._footprint.location
        size = self._encode(self._row_groups(replace(context, stats=Stats()), lambda _: advance(0)), None)
        with target.create(size, exclusive=not self._attempt.replaces).published() as upload:
            if self._encode(self._row_groups(context, advance), upload) != size:
                raise CheckpointError(f"pyarrow has given {target} another size than planned. Write a local file.")
            context.reader.settle()
            self._attempt.before_publish()

    def _bands(self, count: int) -> Iterator[range]:
        rows = range(count)
        return (rows[start : start + self._height] for start in rows[:: self._height])

    def _buffer(self) -> Array:
        vectors = self._vectors
        height = min(self._height, max(vectors.count, self._removed_count))
        return np.zeros((height, vectors.dim), vectors.embeddings.dtype)

    def _row_groups(self, context: Context, advance: Advance) -> Iterator[RowGroup]:
        """Yields arrays that are valid until the next are asked for."""
        tensor = self._vectors.embeddings
        buffer = self._buffer()
        for rows in self._bands(self._vectors.count):
            band = Box.whole(tensor.shape).along(0, rows.start, rows.stop)
            blocks = tensor.blocks(band, context.block_bytes // tensor.dtype.itemsize, context)
            for block in context.reader.ahead(blocks, lambda block: tensor.extents(block, context)):
                tensor.read(block, buffer[block.within(band)], context)
            yield RowGroup(self._vectors.ids_of(rows, context), buffer[: len(rows)])
            advance(len(rows) * self._row_bytes)
        if self._vectors.removed:
            buffer[...] = 0  # not null, which many readers cannot take in a list of a fixed size
            for rows in self._bands(self._removed_count):
                ids = self._vectors.removed.numpy(context, Box((rows.start,), (len(rows),)))
                yield RowGroup(ids, buffer[: len(rows)], is_removed=True)
                advance(len(rows) * self._row_bytes)

    def _encode(self, row_groups: Iterable[RowGroup], upload: Upload | None) -> int:
        """Writes the file to an upload, or nowhere, and returns its size."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        embedding_type = pa.list_(pa.from_numpy_dtype(self._vectors.embeddings.dtype), self._vectors.dim)
        schema = pa.schema([("id", pa.int64()), ("embedding", embedding_type)])
        if self._vectors.removed:
            schema = schema.append(pa.field("removed", pa.bool_()))
        height = max(1, _BATCH_BYTES // self._row_bytes)
        sink = _Sink(upload)
        # Trained floats neither repeat nor compress. The statistics of the ids let a query skip row groups.
        writer = pq.ParquetWriter(
            sink, schema, compression="none", use_dictionary=False, write_statistics=["id"], write_page_checksum=True
        )
        try:
            for ids, embeddings, is_removed in row_groups:
                batches = [embeddings[start : start + height] for start in range(0, len(ids), height)]
                lists = [
                    pa.Array.from_buffers(embedding_type, len(batch), [None], children=[_flat_array(batch)])
                    for batch in batches
                ]
                columns = [_flat_array(ids), pa.chunked_array(lists)]
                if self._vectors.removed:
                    bits = np.packbits(np.full(len(ids), is_removed), bitorder="little")
                    columns.append(pa.Array.from_buffers(pa.bool_(), len(ids), [None, pa.py_buffer(bits)]))
                table = pa.Table.from_arrays(columns, schema=schema)
                writer.write_table(table, row_group_size=len(ids))
        except BaseException:
            sink.upload = None  # pyarrow writes a footer whenever it closes, and that must not hide the cause
            raise
        finally:
            writer.close()
        return sink.size


def _flat_array(values: Array) -> Any:
    """Returns an Arrow array on the same memory. `pyarrow.array` would import pandas."""
    import pyarrow as pa

    return pa.Array.from_buffers(
        pa.from_numpy_dtype(values.dtype), values.size, [None, pa.py_buffer(raw_bytes(values))]
    )


class _Sink(io.RawIOBase):
    """The file that pyarrow writes to. Without an upload, it only counts."""

    def __init__(self, upload: Upload | None) -> None:
        self.upload = upload
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if self.upload:
            self.upload.write(self.size, view)
        self.size += len(view)
        return len(view)


PARQUET = ParquetFormat()
