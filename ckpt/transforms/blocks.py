"""Tables whose column blocks are unknown: what may be done with them, and how they become known."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from ckpt.core.boxes import Shape
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.tables.sharding import COLUMN_WISE, GRID_SHARD, format_blocks
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.edits import TableEdit, apply_edits


def state_blocks(catalog: TableCatalog, widths: Mapping[str, Shape]) -> tuple[TableCatalog, list[Note]]:
    """Returns the catalog with the column blocks that the user states, by the key of a table's weight."""
    return apply_edits(catalog, [_with_stated_blocks(catalog.tables[key], own) for key, own in widths.items()])


def _with_stated_blocks(table: Table, widths: Shape) -> TableEdit:
    stated = format_blocks(widths)
    if table.has_known_blocks:
        if widths != table.sharding.widths:
            raise UsageError(
                f"Table {table.full_name!r} was saved in column blocks of {format_blocks(table.sharding.widths)}, "
                f"which contradicts {stated}. Leave out its source blocks."
            )
        return TableEdit(table)
    count = table.blocks.count
    if len(widths) != count or sum(widths) != table.dim or min(widths) < 1:
        raise UsageError(
            f"Table {table.full_name!r} cannot have had column blocks of {stated}. Its row-wise state shows that "
            f"there were {count}, and their widths must add up to {table.dim}."
        )
    sharding = structs.replace(
        table.sharding,
        sharding_type=GRID_SHARD if len(table.heights) > 1 else COLUMN_WISE,
        column_blocks=widths,
        ranks=tuple(table.sharding.shard_ranks(table.topology)) * count,
    )
    note = Note("unchecked", table.full_name, f"its column blocks were {stated}, as stated")
    return TableEdit(replace(table, sharding=sharding, unknown_blocks=None), notes=[note])


def require_same_count(table: Table, count: int | None) -> None:
    """Refuses to take row-wise state of unknown blocks anywhere but to as many blocks.

    Args:
        table: The table as it was saved.
        count: The number of blocks that the state is to be kept for, or None if it is to take another form.
    """
    if table.has_known_blocks or count == table.blocks.count:
        return
    raise UsageError(
        f"Table {table.full_name!r} has row-wise optimizer state for {table.blocks.count} column blocks whose widths "
        f"the checkpoint does not record, so that state can only be copied to {table.blocks.count} blocks. State the "
        f"widths that it was trained with: give --source-blocks {table.name}=WIDTHS (as 8+24, or a count for equal "
        "ones) to `ckpt reshard` or `ckpt convert`."
    )


def without_cuts(table: Table) -> Table:
    """Returns a table of unknown blocks as it is stored: whole, since any reader would take its cuts for its blocks."""
    sharding = structs.replace(
        table.sharding, sharding_type=COLUMN_WISE, column_blocks=(), row_blocks=(), ranks=table.sharding.ranks[:1]
    )
    return replace(table, sharding=sharding, inferred=True)
