"""Reads the options of `reshard` and `convert`, as people type them, into what the transforms take."""

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.arrays import DTYPE_NAMES, DType, dtype_named
from ckpt.core.boxes import Shape
from ckpt.core.errors import UsageError, suggestion
from ckpt.core.notes import Note
from ckpt.core.text import Overrides, normal_name, pairs, parse_count
from ckpt.formats.codecs.standins import MAX_TENSOR_BYTES
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.recognize import unknown_blocks_note
from ckpt.tables.sharding import equal_blocks
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.adapt.moving import IdRouting
from ckpt.transforms.blocks import state_blocks
from ckpt.transforms.rows.ties import with_tied_tables

_FLOATS = [name for name in DTYPE_NAMES if "float" in name and "e8m0" not in name]
_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def parse_dtype(dtype: object) -> DType:
    """Returns the floating-point dtype with this name, or that a torch or numpy dtype stands for."""
    name = normal_name(getattr(dtype, "__name__", str(dtype))).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _FLOATS:
        hint = " For integer tables, use --quantize." if "int" in name else suggestion(name, _FLOATS)
        raise UsageError(f"{dtype!r} is not a floating-point dtype.{hint}")
    return dtype_named(name)


def parse_rows(catalog: TableCatalog, sizes: Overrides) -> dict[str, int]:
    """Returns the new rows from `TABLE=ROWS`, by the key of the weight, for the tables that change."""
    rows = {}
    for pattern, text in pairs(sizes, default=""):
        count = parse_count(text)
        if not pattern or not count:
            raise UsageError(f"Write --resize as TABLE=ROWS with at least one row, not {pattern}={text}.")
        for table in with_tied_tables(catalog, catalog.match(pattern)):
            if count * table.dim > MAX_TENSOR_BYTES:
                raise UsageError(f"With {text} rows, {table.full_name!r} would be past the limit of 2**50 elements.")
            rows[table.key] = count
    return {key: count for key, count in rows.items() if count != catalog.tables[key].rows}


def parse_routing(catalog: TableCatalog, input_hash_sizes: Overrides, drop_overflow: bool) -> IdRouting:
    """Returns how managed-collision tables are to move, from `[TABLE=]N`."""
    sizes = {}
    for pattern, text in pairs(input_hash_sizes):
        size = parse_count(text)
        if size is None:
            raise UsageError(f"An input hash size is a whole number from 0 to {2**63 - 1}, not {text!r}.")
        keys = [table.key for table in catalog.match(pattern) if id_map_of(table)]
        if not keys:
            raise UsageError(f"No managed-collision table matches {pattern!r}. Leave out its --input-hash-size.")
        sizes.update(dict.fromkeys(keys, size))
    return IdRouting(sizes, drop_overflow)


def with_source_blocks(
    checkpoint: Checkpoint, catalog: TableCatalog, blocks: Overrides
) -> tuple[TableCatalog, list[Note]]:
    """Returns a catalog of the checkpoint with the stated column blocks, and the checkpoint's notes that still hold."""
    catalog, notes = state_blocks(catalog, _parse_source_blocks(catalog, blocks))
    settled = set()
    for key, table in checkpoint.catalog.tables.items():
        if not table.has_known_blocks and (key not in catalog.tables or catalog.tables[key].has_known_blocks):
            settled.add(unknown_blocks_note(table))
    return catalog, [note for note in checkpoint.notes if note not in settled] + notes


def _parse_source_blocks(catalog: TableCatalog, blocks: Overrides) -> dict[str, Shape]:
    """Returns the widths from `[TABLE=]WIDTHS`, by the key of the weight. The last match wins.

    A pattern that matches tables with unknown blocks is meant for those alone.
    """
    texts = {}
    for pattern, text in pairs(blocks):
        tables = catalog.match(pattern)
        unknown = [table for table in tables if not table.has_known_blocks]
        texts.update({table.key: text for table in unknown or tables})
    return {key: parse_blocks(text, catalog.tables[key]) for key, text in texts.items()}


def parse_blocks(text: str, table: Table) -> Shape:
    """Returns the widths of a table's column blocks, from `8+24` or from a count of equal ones."""
    try:
        numbers = tuple(map(int, text.split("+")))
    except ValueError:
        raise UsageError(f"Give column blocks as a count (2) or as widths (8+24), not as {text!r}.") from None
    return numbers if len(numbers) > 1 else equal_blocks(table.name, table.dim, numbers[0])
