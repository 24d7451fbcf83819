"""The result of `export`, as lines of text and as JSON."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt.core.text import counted, format_size
from converters.exports.exporting import Export


def export_lines(result: Export) -> Iterator[str]:
    return _row_lines(result) if result.destination is None else _summary_lines(result)


def _summary_lines(result: Export) -> Iterator[str]:
    what = f"{result.rows:,} x {result.dim} {result.dtype} ({format_size(result.bytes)}) of {result.table}"
    if result.removed is not None:
        what += f", and {counted(result.removed, 'removed id')},"
    if result.dry_run:
        yield f"would write {what} to {result.destination}"
    else:
        yield f"wrote {what} to {result.destination} in {result.seconds:.1f} s"
    if result.ids_file:
        yield f"the id of each row {'would be' if result.dry_run else 'is'} in {result.ids_file}"
    if result.removed_file:
        yield f"the removed ids {'would be' if result.dry_run else 'are'} in {result.removed_file}"


def _row_lines(result: Export) -> Iterator[str]:
    """Yields each id with its values, in the fewest digits that give them back."""
    for id_, embedding in zip(result.ids or (), result.embeddings or ()):
        yield f"{id_}: {' '.join(map(str, np.array(embedding, result.dtype)))}"
    for id_ in result.removed_ids or ():
        yield f"{id_}: removed"


def as_strict_json(result: Export) -> Export:
    """JSON has no NaN and no infinity, so these become text."""
    if result.embeddings is None:
        return result
    rows: list[Any] = [[value if math.isfinite(value) else str(value) for value in row] for row in result.embeddings]
    return replace(result, embeddings=rows)
