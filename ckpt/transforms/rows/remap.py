"""Makes tables follow a change of vocabulary: new row i is old row `map[i]`."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from ckpt.core.arrays import Array, DType
from ckpt.core.boxes import Box, Shape
from ckpt.core.errors import LimitError, UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor, Region
from ckpt.core.text import counted, format_shape
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.table import COUNTERS, Form, Table, TableCatalog
from ckpt.transforms.edits import TableEdit
from ckpt.transforms.gather import Fill, zeros
from ckpt.transforms.rows.resize import UniformRows
from ckpt.transforms.rows.row_edits import apply_row_edits, require_float_rows
from ckpt.transforms.rows.shuffle import Batch, Feed, Shuffles

FRESH = -1
_PAIR_BITS = 64


class RowMap:
    """A map that has been read and checked. It takes 9 bytes for each new row.

    Args:
        name: The file that it is from.
        values: The old row of each new one, or FRESH.
        table: The table that it is for.
        context: For reading it.

    Attributes:
        is_kept: For each new row, whether it is an old one.
    """

    def __init__(self, name: str, values: LazyTensor, table: Table, context: Context) -> None:
        self.name = name
        _check_array(name, values, table)
        self.rows = values.shape[0]
        self.is_kept = np.empty(self.rows, bool)
        # A pair has the old row in its high bits and the new one in its low bits. So pairs sort in place, by old row.
        self._shift = np.uint64((self.rows - 1).bit_length())
        pairs = np.empty(self.rows, np.uint64)
        count = 0
        for box in Box.whole(values.shape).blocks(context.block_bytes // pairs.itemsize):
            old = values.numpy(context, box)
            _check_range(name, old, box.rows.start, table)
            is_kept = old >= 0
            self.is_kept[box.rows.start : box.rows.stop] = is_kept
            new = (np.flatnonzero(is_kept) + box.rows.start).astype(np.uint64)
            pairs[count : count + len(new)] = (old[is_kept].astype(np.uint64) << self._shift) | new
            count += len(new)
        self._pairs = pairs[:count]
        self._pairs.sort()

    @property
    def fresh_rows(self) -> int:
        return self.rows - len(self._pairs)

    def move(self, rows: Array) -> tuple[Array, Array]:
        """It is a `RowMove`. An old row may have several new ones."""
        low_bits = np.uint64((1 << int(self._shift)) - 1)
        lowest = rows.astype(np.uint64) << self._shift
        starts = np.searchsorted(self._pairs, lowest)
        counts = np.searchsorted(self._pairs, lowest | low_bits, side="right") - starts
        places = np.repeat(np.arange(len(rows)), counts)
        repetition = np.arange(len(places)) - (np.cumsum(counts) - counts)[places]
        return places, (self._pairs[starts[places] + repetition] & low_bits).view(np.int64)

    def feeds(self, source: LazyTensor, height: int) -> Iterator[Feed]:
        """Yields feeds that read the source once, from top to bottom, and give its rows their new numbers."""
        for start in range(0, len(self._pairs), height):
            yield functools.partial(self._batches, source, self._pairs[start : start + height])

    def _batches(self, source: LazyTensor, pairs: Array, context: Context) -> Iterator[Batch]:
        with context.buffers.borrow((len(pairs), *source.shape[1:]), source.dtype) as rows:
            source.take(Box.whole(source.shape), (pairs >> self._shift).view(np.int64), rows, context)
            low_bits = np.uint64((1 << int(self._shift)) - 1)
            yield (pairs & low_bits).view(np.int64), rows


def _check_array(name: str, values: LazyTensor, table: Table) -> None:
    if values.dtype.kind not in "iu":
        raise UsageError(f"{name} holds {values.dtype.name}, and a map holds row numbers. Save it as integers.")
    if len(values.shape) != 1 or not values.shape[0]:
        raise UsageError(
            f"{name} has the shape {format_shape(values.shape)}. A map has one dimension, with the old row of each "
            "new one, and at least one entry."
        )
    if (values.shape[0] - 1).bit_length() + (table.rows - 1).bit_length() > _PAIR_BITS:
        raise LimitError(
            f"{name} maps {table.rows:,} rows to {values.shape[0]:,}, past the limit of 2**32 for both. "
            "Give a shorter map, and add further rows with --resize in a second job."
        )


def _check_range(name: str, old: Array, first: int, table: Table) -> None:
    if int(old.min()) >= FRESH and int(old.max()) < table.rows:
        return
    index, value = next((index, value) for index, value in enumerate(old.tolist()) if not FRESH <= value < table.rows)
    raise UsageError(
        f"Entry {first + index:,} of {name} is {value}, which is out of range for table {table.full_name!r}. "
        f"Give an old row from 0 to {table.rows - 1}, or -1 for a fresh one."
    )


def require_remappable(catalog: TableCatalog, table: Table) -> None:
    """Refuses a table in which an id is not the number of its row."""
    require_float_rows(catalog, table, "be remapped", or_copies=True)
    if id_map_of(table):
        raise UsageError(
            f"Table {table.full_name!r} cannot be remapped: it is a managed-collision table, whose id map decides "
            "which row an id has. It takes new ids by itself, and --resize makes room for them."
        )


def remap(
    catalog: TableCatalog, maps: Mapping[str, RowMap], seed: int, shuffles: Shuffles, context: Context
) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog after these maps, by the key of the weight. Fresh rows are drawn from `seed`."""
    edits = [(_remap_table(catalog, catalog.tables[key], own, seed, shuffles), own.move) for key, own in maps.items()]
    return apply_row_edits(catalog, edits, context)


def _remap_table(catalog: TableCatalog, table: Table, row_map: RowMap, seed: int, shuffles: Shuffles) -> TableEdit:
    def remapped(key: str, source: LazyTensor, fill: Fill) -> LazyTensor:
        fresh = _Filled(source.dtype, (row_map.rows, *source.shape[1:]), fill)
        return shuffles.add(key, fresh, row_map.is_kept, functools.partial(row_map.feeds, source))

    fresh_rows = UniformRows(table, row_map.rows, seed)
    tensors = {key: remapped(key, catalog.tensor(key), fresh_rows) for key in catalog.with_copies(table.key)}
    for state in table.states:
        for key in catalog.with_copies(state.key):
            source = catalog.tensor(key)
            if state.form is Form.ROW_WISE:
                boxes = [Box((block * table.rows,), (table.rows,)) for block in range(table.blocks.count)]
                tensors[key] = _Stacked([remapped(key, Region(source, box), zeros) for box in boxes])
            elif state.form not in COUNTERS:
                tensors[key] = remapped(key, source, zeros)

    message = f"from {table.rows:,} to {counted(row_map.rows, 'row')} by {row_map.name}"
    if row_map.fresh_rows:
        message += f"; the fresh ones ({row_map.fresh_rows:,}) are random from seed {seed}, with zero optimizer state"
    if row_map.rows != table.rows:
        table = replace(table, sharding=structs.replace(table.sharding, shape=(row_map.rows, table.dim), row_blocks=()))
    return TableEdit(table, tensors, notes=[Note("remapped", table.key, message)])


class _Filled(LazyTensor):
    """A tensor of new rows."""

    def __init__(self, dtype: DType, shape: Shape, fill: Fill) -> None:
        super().__init__(dtype, shape)
        self._fill = fill

    def read(self, box: Box, out: Array, context: Context) -> None:
        self._fill(box, out, context)


class _Stacked(LazyTensor):
    """Row-wise state, from that of each column block."""

    def __init__(self, blocks: Sequence[LazyTensor]) -> None:
        self._blocks = blocks
        self._rows = blocks[0].shape[0]
        super().__init__(blocks[0].dtype, (len(blocks) * self._rows,))

    def read(self, box: Box, out: Array, context: Context) -> None:
        for block in range(box.rows.start // self._rows, (box.rows.stop - 1) // self._rows + 1):
            whole = Box((block * self._rows,), (self._rows,))
            part = box.intersect(whole)
            assert part
            self._blocks[block].read(Box((part.rows.start % self._rows,), part.sizes), out[part.within(box)], context)
