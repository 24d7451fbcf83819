"""Compares the values of two checkpoints, however each is sharded."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.blobs import Extent
from ckpt.core.boxes import Box, boundaries
from ckpt.core.catalog import Value
from ckpt.core.context import Context
from ckpt.core.stats import RowDifference
from ckpt.core.tensors import LazyTensor
from ckpt.core.text import format_shape
from ckpt.engine.cutting import Wanted, cut_steps, in_units
from ckpt.engine.pool import Advance, Progress, run_units
from ckpt.engine.receipts import Receipt, settle, total_stats
from ckpt.engine.resources import Resources, unit_bytes
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.codecs.unpickle import ForbiddenGlobalError
from ckpt.operations.id_maps import compare_by_id
from ckpt.operations.opened import decode_to_numpy
from ckpt.tables.sharding import format_blocks
from ckpt.tables.table import Form
from ckpt.transforms.regroup import Blocks, Regrouped


@dataclass(frozen=True)
class Difference:
    key: str
    message: str
    rows: int | None = None
    total_rows: int | None = None
    max_abs: float | None = None


@dataclass(frozen=True)
class Comparison:
    equal: bool
    keys: int
    only_in_a: list[str]
    only_in_b: list[str]
    differences: list[Difference]


@dataclass
class _Pair:
    a: LazyTensor
    b: LazyTensor
    remark: str = ""


def compare(a: Checkpoint, b: Checkpoint, resources: Resources, progress: Progress | None = None) -> Comparison:
    resources = resources.between(a.location).between(b.location)
    a.files.check()
    b.files.check()
    left, right = a.catalog.entries, b.catalog.entries
    blocks_a, blocks_b = _row_wise_states(a), _row_wise_states(b)
    pairs = {}
    with resources.context() as context:
        by_id = compare_by_id(a.catalog, b.catalog, context)
    differences = [Difference(key, message) for key, message in by_id.items() if message]
    for key in (key for key in left if key in right and key not in by_id):
        x, y = left[key], right[key]
        if isinstance(x, Value) or isinstance(y, Value):
            if not (isinstance(x, Value) and isinstance(y, Value) and _equal_values(x, a, y, b)):
                differences.append(Difference(key, "the values differ"))
            continue
        pair = _aligned(x, y, blocks_a.get(key), blocks_b.get(key))
        if pair.a.shape == pair.b.shape:
            pairs[key] = pair
        else:
            differences.append(Difference(key, f"shapes {format_shape(x.shape)} and {format_shape(y.shape)}"))
    receipts = list(run_units(_units(pairs), resources, progress).values())
    with resources.context() as context:
        settle(receipts, [*a.source.stored_tensors(), *b.source.stored_tensors()], context)
    counted = total_stats(receipts).differences
    found = (_difference(key, pair, counted.get(key, RowDifference())) for key, pair in pairs.items())
    differences += filter(None, found)
    only_a, only_b = [key for key in left if key not in right], [key for key in right if key not in left]
    return Comparison(not (differences or only_a or only_b), len(left) - len(only_a), only_a, only_b, differences)


def _row_wise_states(checkpoint: Checkpoint) -> dict[str, Blocks]:
    tables = checkpoint.catalog.tables.values()
    return {s.key: Blocks.of(table, s.form) for table in tables for s in table.states if s.form is Form.ROW_WISE}


def _aligned(a: LazyTensor, b: LazyTensor, blocks_a: Blocks | None, blocks_b: Blocks | None) -> _Pair:
    """Row-wise state is compared by meaning: the value that governs each row and column."""
    if not (blocks_a and blocks_b) or (blocks_a.rows, sum(blocks_a.widths)) != (blocks_b.rows, sum(blocks_b.widths)):
        return _Pair(a, b)
    edges = sorted({*boundaries(blocks_a.widths), *boundaries(blocks_b.widths)})
    common = Blocks(Form.ROW_WISE, blocks_a.rows, tuple(high - low for low, high in zip(edges, edges[1:])))
    if len(common.widths) == 1:
        return _Pair(a, b)
    remark = f" (column blocks {format_blocks(blocks_a.widths)} and {format_blocks(blocks_b.widths)})"
    x, y = (_ByRow(Regrouped(t, own, common), common) for t, own in ((a, blocks_a), (b, blocks_b)))
    return _Pair(x, y, remark * (blocks_a != blocks_b))


class _ByRow(LazyTensor):
    """Flat row-wise state as [rows, blocks], so that a table's row counts once."""

    def __init__(self, flat: LazyTensor, blocks: Blocks) -> None:
        super().__init__(flat.dtype, (blocks.rows, len(blocks.widths)))
        self._flat, self._blocks = flat, blocks

    def read(self, box: Box, out: Array, context: Context) -> None:
        for column in range(box.sizes[1]):
            self._flat.read(self._blocks.box(box.rows, box.offsets[1] + column), out[:, column], context)


def _difference(key: str, pair: _Pair, counted: RowDifference) -> Difference | None:
    rows, largest = counted.rows, counted.largest
    total = len(Box.whole(pair.a.shape).rows)
    parts = [f"{rows:,} of {total:,} rows differ, by at most {largest:.3g}{pair.remark}"] * bool(rows)
    parts += [f"dtypes {pair.a.dtype} and {pair.b.dtype}"] * (pair.a.dtype != pair.b.dtype)
    return (
        Difference(key, "; ".join(parts), rows, total, largest if math.isfinite(largest) else None) if parts else None
    )


def _units(pairs: dict[str, _Pair]) -> dict[int, _CompareUnit]:
    size = unit_bytes(sum(pair.a.nbytes for pair in pairs.values()))
    steps = cut_steps((Wanted.whole(key, pair.a) for key, pair in pairs.items()), size)
    bands = ([(p.key, pairs[p.key], p.box) for step in unit for p in step.pieces] for unit in in_units(steps, size))
    return dict(enumerate(map(_CompareUnit, bands)))


class _CompareUnit:
    memory = 0

    def __init__(self, bands: list[tuple[str, _Pair, Box]]) -> None:
        self.bands = bands
        self.nbytes = sum(box.numel * pair.a.dtype.itemsize for _, pair, box in bands)

    def run(self, context: Context, advance: Advance) -> Receipt:
        def extents(block: tuple[str, _Pair, Box]) -> list[Extent]:
            return [*block[1].a.extents(block[2], context), *block[1].b.extents(block[2], context)]

        blocks = ((key, pair, box) for key, pair, band in self.bands for box in band.blocks(context.block_bytes // 8))
        counted = None  # a very wide row comes in several blocks
        for key, pair, box in context.reader.ahead(blocks, extents):
            a, b = pair.a.numpy(context, box), pair.b.numpy(context, box)
            differs = _differs(a, b)
            if differs.any():
                rows = np.flatnonzero(differs.reshape(len(box.rows), -1).any(axis=1)) + box.rows.start
                new_rows = len(rows) - int(counted == (key, rows[0]))
                context.stats.add_difference(key, RowDifference(new_rows, float(_largest_gap(a[differs], b[differs]))))
                counted = key, rows[-1]
            advance(a.nbytes)
        return Receipt()


def _wide(values: Array) -> Array:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _differs(a: Array, b: Array) -> Array:
    """By bits where the dtypes are equal, so NaN equals itself and -0 differs from 0."""
    if a.dtype != b.dtype:
        a, b = _wide(a), _wide(b)
        return np.asarray((a != b) & ((a == a) | (b == b)))
    word = np.dtype(f"u{min(a.itemsize, 8)}")
    differs = raw_bytes(a).view(word) != raw_bytes(b).view(word)
    return np.asarray(differs.reshape(-1, 2).any(axis=1) if a.itemsize > 8 else differs).reshape(a.shape)


def _largest_gap(a: Array, b: Array) -> Any:
    if a.dtype == b.dtype and a.dtype.kind in "iu":
        return int((np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).max())
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(_wide(a) - _wide(b)), nan=np.inf, posinf=np.inf).max())


def _equal_values(x: Value, a: Checkpoint, y: Value, b: Checkpoint) -> bool:
    try:
        return equal_objects(decode_to_numpy(x, a.allow), decode_to_numpy(y, b.allow))
    except ForbiddenGlobalError:
        with Context() as context:
            if np.array_equal(x.encoded().numpy(context), y.encoded().numpy(context)):
                return True
        raise


def equal_objects(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return type(a) is type(b) and (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(equal_objects(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(equal_objects, a, b))
    return bool(a == b) or (a != a and b != b)
