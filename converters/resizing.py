"""`--resize TABLE=ROWS`."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from msgspec import structs

from ckpt.core.arrays import Array, is_float
from ckpt.core.blobs import Extent
from ckpt.core.boxes import Box
from ckpt.core.checksums import crc32
from ckpt.core.context import Context
from ckpt.core.errors import UsageError
from ckpt.core.tensors import LazyTensor
from ckpt.core.text import Overrides, pairs, parse_count
from ckpt.formats.codecs.standins import MAX_TENSOR_BYTES
from ckpt.tables.table import COUNTERS, Form, Table, TableCatalog
from ckpt.transforms.gather import Fill, zeros
from ckpt.transforms.optimizer_state import check_movable
from converters.id_maps import IdMover
from converters.optimizers import note_unnamed_state


def new_rows(catalog: TableCatalog, sizes: Overrides) -> dict[str, int]:
    """By the weight's key."""
    rows = {}
    for pattern, text in pairs(sizes, default=""):
        if not pattern or not (count := parse_count(text)):
            raise UsageError(f"Write --resize as TABLE=ROWS with at least one row, not {pattern}={text}.")
        for table in catalog.match(pattern):
            if count * table.dim > MAX_TENSOR_BYTES:
                raise UsageError(f"With {text} rows, {table.full_name!r} would be past the limit of 2**50 elements.")
            rows[table.key] = count
    return {key: count for key, count in rows.items() if count != catalog.tables[key].rows}


def resize(catalog: TableCatalog, rows: dict[str, int], seed: int, mover: IdMover) -> TableCatalog:
    result = catalog.copy()
    note_unnamed_state(result, [catalog.tables[key] for key in rows])
    for key, count in rows.items():
        table = catalog.tables[key]
        check_movable(table)
        if not is_float(catalog.tensor(key).dtype):
            raise UsageError(f"Table {table.full_name!r} is quantized. Resize the checkpoint that it came from.")
        sharding = structs.replace(table.sharding, shape=(count, table.dim), row_blocks=())
        how = f"new rows are random from seed {seed}, with fresh optimizer state"
        if table.id_map:
            table = mover.move(result, table, sharding.heights(table.topology), uniform(table, count, seed))
            how = f"ids keep their vectors, and unused rows are random from seed {seed}"
        else:
            _resize_rows(result, table, count, uniform(table, count, seed))
            how = how if count > table.rows else "the last are gone"
        result.tables[key] = replace(table, sharding=sharding)
        result.note("resized", key, f"from {table.rows:,} to {count:,} rows; {how}")
    return result


def _resize_rows(catalog: TableCatalog, table: Table, count: int, fill: Fill) -> None:
    catalog.entries[table.key] = _Resized(catalog.tensor(table.key), table.rows, count, fill)
    for state in (state for state in table.states if state.form not in COUNTERS):
        blocks = len(table.sharding.widths) if state.form is Form.ROW_WISE else 1
        catalog.entries[state.key] = _Resized(catalog.tensor(state.key), table.rows, count, zeros, blocks)


def uniform(table: Table, rows: int, seed: int) -> Fill:
    """Each element has its own place in the table's stream, so it does not matter who computes it, or when."""
    if seed < 0:
        raise UsageError(f"The seed must not be negative, as {seed} is.")
    entropy, bound = [seed, crc32(ascii(table.full_name).encode())], math.sqrt(1 / rows)

    def fill(box: Box, out: Array, context: Context) -> None:
        random = np.random.Generator(np.random.PCG64(entropy).advance(box.offsets[0] * table.dim))
        step = max(1, context.block_bytes // 8 // table.dim)
        for start in range(0, len(out), step):
            part = out[start : start + step]
            part[...] = random.uniform(-bound, bound, (len(part), table.dim))[:, box.offsets[1] : box.stops[1]]

    return fill


class _Resized(LazyTensor):
    """Row-wise state has the rows once for each of its `blocks`."""

    def __init__(self, source: LazyTensor, old_rows: int, rows: int, fill: Fill, blocks: int = 1) -> None:
        super().__init__(source.dtype, (blocks * rows, *source.shape[1:]))
        self._source, self._old_rows, self._rows, self._fill = source, old_rows, rows, fill

    def _parts(self, box: Box) -> Iterator[tuple[Box, Box | None]]:
        """Each part of a box, and where it was if it is not new."""
        for block in range(box.rows.start // self._rows, (box.rows.stop - 1) // self._rows + 1):
            base, shift = block * self._rows, block * (self._old_rows - self._rows)
            edge = base + min(self._rows, self._old_rows)
            if kept := box.intersect(box.along(0, base, edge)):
                yield kept, kept.along(0, kept.rows.start + shift, kept.rows.stop + shift)
            if new := box.intersect(box.along(0, edge, base + self._rows)):
                yield new, None

    def read(self, box: Box, out: Array, context: Context) -> None:
        for part, old in self._parts(box):
            (self._source.read if old else self._fill)(old or part, out[part.within(box)], context)

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        return [extent for _, old in self._parts(box) if old for extent in self._source.extents(old, context)]

    def has_seam(self, column: int) -> bool:
        return self._source.has_seam(column)
