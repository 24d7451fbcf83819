"""Gives tables another number of rows."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from msgspec import structs

from ckpt.core.arrays import Array, is_float
from ckpt.core.boxes import Box
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.blobs import Extent
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import counted
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.table import COUNTERS, Form, Method, Table, TableCatalog
from ckpt.transforms.adapt.moving import IdRouting, move_by_id
from ckpt.transforms.edits import TableEdit
from ckpt.transforms.gather import Fill, zeros
from ckpt.transforms.rows.row_edits import apply_row_edits
from ckpt.transforms.rows.sparse_state import RowMove, keeping

_SKIP_COLUMNS = 2048  # skipping ahead in the random stream costs about as much as drawing this many values


def resize(
    catalog: TableCatalog, rows: Mapping[str, int], seed: int, routing: IdRouting, context: Context
) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog with these numbers of rows, by the key of the weight. New rows are drawn from `seed`."""
    edits = []
    for key, count in rows.items():
        table = catalog.tables[key]
        edit = _resize_table(catalog, table, count, seed, routing, context)
        edits.append((edit, None if id_map_of(table) else leading_rows(count)))
    return apply_row_edits(catalog, edits, context)


def leading_rows(count: int) -> RowMove:
    return keeping(lambda rows: rows < count)


def _resize_table(
    catalog: TableCatalog, table: Table, rows: int, seed: int, routing: IdRouting, context: Context
) -> TableEdit:
    sharding = structs.replace(table.sharding, shape=(rows, table.dim), row_blocks=())
    target = replace(table, sharding=sharding)
    fill = UniformRows(table, rows, seed)
    return resized_table(catalog, table, target, fill, f"are random from seed {seed}", routing, context)


def resized_table(
    catalog: TableCatalog, table: Table, target: Table, fill: Fill, filled: str, routing: IdRouting, context: Context
) -> TableEdit:
    """Returns the edit that gives a table the rows and the row shards of `target`.

    Args:
        fill: Makes the weight's new rows. Their optimizer state is zero.
        filled: Says for the note what those rows are, as in "are random".
    """
    method = table.move(target)
    if not is_float(catalog.tensor(table.key).dtype):
        raise UsageError(f"Table {table.full_name!r} is quantized. Resize the checkpoint that it came from.")
    if method is Method.BY_ID:
        edit = move_by_id(catalog, table, target, routing, context, fill)
        note = resize_note(table.key, table.rows, target.rows, f"ids keep their vectors, and unused rows {filled}")
    else:
        edit = TableEdit(table, _resized_tensors(catalog, table, target.rows, fill))
        outcome = "the last are gone" if target.rows < table.rows else f"new rows {filled}, with fresh optimizer state"
        note = resize_note(table.key, table.rows, target.rows, outcome)
    resized = replace(edit.table, sharding=target.sharding, topology=target.topology)
    return replace(edit, table=resized, notes=[*edit.notes, note])


def resize_note(key: str, old_rows: int, rows: int, outcome: str) -> Note:
    return Note("resized", key, f"from {old_rows:,} to {counted(rows, 'row')}; {outcome}")


def _resized_tensors(catalog: TableCatalog, table: Table, rows: int, fill: Fill) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for key in catalog.with_copies(table.key):
        tensors[key] = Resized(catalog.tensor(key), table.rows, rows, fill)
    for state in table.states:
        if state.form not in COUNTERS:
            blocks = table.blocks.count if state.form is Form.ROW_WISE else 1
            for key in catalog.with_copies(state.key):
                tensors[key] = Resized(catalog.tensor(key), table.rows, rows, zeros, blocks)
    return tensors


class UniformRows:
    """Fills new rows. Each element has its own place in the table's stream, so it does not matter who draws it."""

    def __init__(self, table: Table, rows: int, seed: int) -> None:
        if seed < 0:
            raise UsageError(f"The seed must not be negative, as {seed} is.")
        self._entropy = [seed, crc32(ascii(table.full_name).encode())]
        self._bound = math.sqrt(1 / rows)
        self._dim = table.dim

    def __call__(self, box: Box, out: Array, context: Context) -> None:
        max_values = context.block_bytes // 8
        if self._dim - box.sizes[1] > _SKIP_COLUMNS or self._dim > max_values:
            self._fill_row_by_row(box, out, max_values)
        else:
            self._fill_from_whole_rows(box, out, max_values)

    def _fill_from_whole_rows(self, box: Box, out: Array, max_values: int) -> None:
        random = np.random.Generator(np.random.PCG64(self._entropy).advance(box.offsets[0] * self._dim))
        height = max_values // self._dim
        for start in range(0, len(out), height):
            part = out[start : start + height]
            values = random.uniform(-self._bound, self._bound, (len(part), self._dim))
            part[...] = values[:, box.offsets[1] : box.stops[1]]

    def _fill_row_by_row(self, box: Box, out: Array, max_values: int) -> None:
        """Draws only the box's own columns, and skips the others."""
        stream = np.random.PCG64(self._entropy).advance(box.offsets[0] * self._dim + box.offsets[1])
        random = np.random.Generator(stream)
        for row in out:
            for start in range(0, len(row), max_values):
                part = row[start : start + max_values]
                part[...] = random.uniform(-self._bound, self._bound, len(part))
            stream.advance(self._dim - len(row))


class Resized(LazyTensor):
    """A tensor with its leading rows kept, and new ones filled in. Row-wise state has the rows once for each block."""

    def __init__(self, source: LazyTensor, old_rows: int, rows: int, fill: Fill, blocks: int = 1) -> None:
        super().__init__(source.dtype, (blocks * rows, *source.shape[1:]))
        self.source = source
        self.old_rows = old_rows
        self.rows = rows
        self.fill = fill

    def parts(self, box: Box) -> Iterator[tuple[Box, Box | None]]:
        """Yields each part of a box, and where it was if it is not new."""
        for block in range(box.rows.start // self.rows, (box.rows.stop - 1) // self.rows + 1):
            start = block * self.rows
            first_new = start + min(self.rows, self.old_rows)
            kept = box.intersect(box.along(0, start, first_new))
            if kept:
                shift = block * (self.old_rows - self.rows)
                yield kept, kept.along(0, kept.rows.start + shift, kept.rows.stop + shift)
            new = box.intersect(box.along(0, first_new, start + self.rows))
            if new:
                yield new, None

    def read(self, box: Box, out: Array, context: Context) -> None:
        for part, old in self.parts(box):
            if old:
                self.source.read(old, out[part.within(box)], context)
            else:
                self.fill(part, out[part.within(box)], context)

    def extents(self, box: Box, context: Context) -> Iterable[Extent]:
        for _, old in self.parts(box):
            if old:
                yield from self.source.extents(old, context)

    def stored_under(self, box: Box) -> Iterable[tuple[LazyTensor, Box]]:
        for _, old in self.parts(box):
            if old:
                yield from self.source.stored_under(old)

    def has_seam(self, column: int) -> bool:
        return self.source.has_seam(column)
