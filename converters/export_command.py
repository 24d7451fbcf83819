"""`ckpt export`, which parses, calls `export`, and prints."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click
import numpy as np

from ckpt.command_line.options import PATH, as_json, options, reading, working
from ckpt.command_line.running import print_report
from ckpt.core.text import format_size
from ckpt.report.terminal import progress_bar
from converters.exporting import Export, export


@click.command("export")
@options(click.argument("src", type=PATH), click.argument("table"), click.argument("out", type=PATH, required=False))
@click.option("--ids", multiple=True, metavar="5,9", help="Only these ids, in this order. Repeatable.")
@click.option("--bits", type=int, metavar="8|4", help="Of a quantized table, where SRC does not record them.")
@click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing.")
@click.option("--overwrite", is_flag=True, help="Replace OUT and its file of ids, once the new ones are whole.")
@click.option("--resume", is_flag=True, help="Go on from the finished work of the same command.")
@options(working, reading, as_json)
def export_command(src: str, table: str, out: str | None, ids: tuple[str, ...], as_json: bool, **args: Any) -> None:
    """Write one table's vectors to a .parquet or .npy file, or print them.

    A managed-collision or dynamic table is exported by raw id, and a quantized one as float32. Parquet has the columns
    id and embedding. Unless row i of x.npy is id i, the ids go into x.ids.npy.

    \b
    Examples:
      ckpt export A user user.parquet
      ckpt export A user user.npy
      ckpt export A user --ids 5,9
    """
    with progress_bar("exporting") as progress:
        result = export(src, table, out, ids=",".join(ids) if ids else None, progress=progress, **args)
    lines = _row_lines(result) if out is None else _summary_lines(result)
    print_report(_as_strict_json(result) if as_json else result, lines, as_json, notes=result.notes)


def _summary_lines(result: Export) -> Iterator[str]:
    what = f"{result.rows:,} x {result.dim} {result.dtype} ({format_size(result.bytes)}) of {result.table}"
    if result.dry_run:
        yield f"would write {what} to {result.destination}"
    else:
        yield f"wrote {what} to {result.destination} in {result.seconds:.1f} s"
    if result.ids_file:
        yield f"the id of each row {'would be' if result.dry_run else 'is'} in {result.ids_file}"


def _row_lines(result: Export) -> Iterator[str]:
    """Yields each id with its values, in the fewest digits that give them back."""
    for id_, embedding in zip(result.ids or (), result.embeddings or ()):
        yield f"{id_}: {' '.join(map(str, np.array(embedding, result.dtype)))}"


def _as_strict_json(result: Export) -> Export:
    """JSON has no NaN and no infinity, so these become text."""
    if result.embeddings is None:
        return result
    rows: list[Any] = [[value if math.isfinite(value) else str(value) for value in row] for row in result.embeddings]
    return replace(result, embeddings=rows)
