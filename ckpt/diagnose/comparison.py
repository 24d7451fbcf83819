"""`diff`: compares the values of two checkpoints, however each is sharded."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.boxes import Box, boundaries
from ckpt.core.errors import UnsupportedError, some
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.reading.stats import RowDifference
from ckpt.core.tensors.catalog import Entry, Value
from ckpt.core.text import counted, format_shape, listed
from ckpt.diagnose.compare_unit import ByRow, Pair, compare_units
from ckpt.diagnose.dumps import compare_all_dumps
from ckpt.diagnose.id_maps import compare_by_id
from ckpt.diagnose.including import only_included
from ckpt.diagnose.opened import decode_to_numpy
from ckpt.engine.pool import Progress, run_units
from ckpt.engine.receipts import settle, total_stats
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.tables.sharding import format_blocks
from ckpt.tables.table import Form
from ckpt.tables.trainer_plan import TRAINER_PLAN
from ckpt.transforms.adapt.regroup import Blocks, Regrouped

_BY_ID = "it is compared by id, which leaves out its unused rows and fallback vectors"


@dataclass(frozen=True)
class Difference:
    """How one key differs.

    Attributes:
        relative: the norm of the change, divided by the norm of the tensor in `a`.
    """

    key: str
    message: str
    rows: int | None = None
    total_rows: int | None = None
    max_abs: float | None = None
    relative: float | None = None


@dataclass(frozen=True)
class Comparison:
    """What `diff` has found.

    Attributes:
        keys: how many keys both have. A dynamic table counts as one.
    """

    equal: bool
    keys: int
    only_in_a: list[str]
    only_in_b: list[str]
    differences: list[Difference]
    different_side_files: list[str]
    notes: list[Note]


def diff(
    a: PathLike,
    b: PathLike,
    *,
    include: Iterable[str] = (),
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> Comparison:
    """Compares two checkpoints bit for bit, whatever their formats and shardings. Dynamic tables are matched by id.

    Args:
        include: the only keys to compare: each a key, its leading segments, a glob or a table's name.
        memory: the budget for buffers, in bytes or as "512MiB".
        workers: the number of threads.
        progress: called with the bytes done and the bytes in all.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if a path is a URL.
    """
    resources = Resources.of(memory, workers)
    left = Checkpoint(locate(a, storage_options), allow, or_dumps=True)
    right = Checkpoint(locate(b, storage_options), allow, or_dumps=True)
    for side in (left, right):
        resources = resources.between(side.location)
        side.files.check()
    patterns = listed(include)
    left, right = only_included([left.with_rank_copies(), right.with_rank_copies()], patterns)
    for side in (left, right):
        side.require_all_copies(side.catalog.entries)
    dumps = compare_all_dumps(left, right, resources, progress)
    with resources.context() as context:
        by_id = compare_by_id(left.catalog, right.catalog, context)
    differences = [Difference(key, message) for key, message in by_id.items() if message]
    differences += _compare_shared_keys(left, right, dumps.placeholders | by_id.keys(), resources, progress)
    differences += _compare_rank_groups(left, right)
    for name, found in dumps.shared.items():
        if found.clauses:
            differences.append(Difference(name, "; ".join(found.clauses), found.keys, found.total_keys))
    different_side_files, notes = ([], []) if patterns else _compare_side_files(left, right, resources)
    notes += [Note("unchecked", key, _BY_ID) for key in left.catalog.tables if key in by_id]
    for side in (left, right):
        side.files.check_unchanged()
        notes += [note for note in side.source.notes if note not in notes]
    only_in_a = [key for key in left.catalog.entries if key not in right.catalog.entries]
    only_in_b = [key for key in right.catalog.entries if key not in left.catalog.entries]
    shared_keys = (left.catalog.entries.keys() & right.catalog.entries.keys()) | dumps.shared.keys()
    only_in_a += dumps.only_in_a
    only_in_b += dumps.only_in_b
    return Comparison(
        equal=not (differences or only_in_a or only_in_b or different_side_files),
        keys=len(shared_keys),
        only_in_a=only_in_a,
        only_in_b=only_in_b,
        differences=differences,
        different_side_files=different_side_files,
        notes=notes,
    )


def _compare_rank_groups(left: Checkpoint, right: Checkpoint) -> list[Difference]:
    """The same values may lie on other ranks."""
    differences = []
    for key, a in left.catalog.ranks.items():
        b = right.catalog.ranks.get(key)
        if b and len(a.groups) > 1 and len(b.groups) > 1 and a.groups != b.groups:
            differences.append(Difference(key, f"the ranks that hold equal values are {a.groups} and {b.groups}"))
    return differences


def _compare_shared_keys(
    left: Checkpoint, right: Checkpoint, settled: set[str], resources: Resources, progress: Progress | None
) -> list[Difference]:
    differences = []
    left_blocks = _row_wise_states(left)
    right_blocks = _row_wise_states(right)
    pairs = []
    for key, a in left.catalog.entries.items():
        b = right.catalog.entries.get(key)
        if b is None or key in settled:
            continue
        if isinstance(a, Value) or isinstance(b, Value):
            if not _are_equal_values(a, left, b, right):
                differences.append(Difference(key, "the values differ"))
            continue
        pair = _aligned(Pair(key, a, b), left_blocks.get(key), right_blocks.get(key))
        if pair.a.shape == pair.b.shape:
            pairs.append(pair)
        else:
            differences.append(Difference(key, f"shapes {format_shape(a.shape)} and {format_shape(b.shape)}"))
    receipts = list(run_units(compare_units(pairs), resources, progress).values())
    with resources.context() as context:
        settle(receipts, [*left.source.stored_tensors(), *right.source.stored_tensors()], context)
    changes = total_stats(receipts).differences
    for pair in pairs:
        if changes.get(pair.key, RowDifference()).rows or pair.a.dtype != pair.b.dtype:
            differences.append(_describe(pair, changes.get(pair.key, RowDifference())))
    return differences


def _compare_side_files(left: Checkpoint, right: Checkpoint, resources: Resources) -> tuple[list[str], list[Note]]:
    """Returns the side files that differ, and notes on those that only one has. One file, say, has none."""
    a = _without_dumps(left)
    b = _without_dumps(right)
    if left.trainer_plan and right.trainer_plan:  # they say how each is sharded, which makes no difference
        del a[TRAINER_PLAN], b[TRAINER_PLAN]
    different = []
    with resources.context() as context:
        for name in sorted(a.keys() & b.keys()):
            files = [side.files.payload(name) for side in (left, right)]
            if a[name] != b[name] or len({context.reader.checked_crc(file) for file in files}) > 1:
                different.append(name)
    notes = []
    for label, names in (("A", a.keys() - b.keys()), ("B", b.keys() - a.keys())):
        if names:
            notes.append(Note("skipped", "", f"side files that only {label} has: {some(sorted(names), 20)}"))
    return different, notes


def _without_dumps(checkpoint: Checkpoint) -> dict[str, int]:
    dump_files = checkpoint.catalog.dump_files()
    return {name: size for name, size in checkpoint.files.side_files.items() if name not in dump_files}


def _row_wise_states(checkpoint: Checkpoint) -> dict[str, Blocks]:
    """Returns the column blocks of each row-wise optimizer state, where they are known."""
    blocks = {}
    for table in checkpoint.catalog.tables.values():
        for state in table.states:
            if state.form is Form.ROW_WISE and table.has_known_blocks:
                blocks[state.key] = Blocks.of(table, state.form)
    return blocks


def _aligned(pair: Pair, a: Blocks | None, b: Blocks | None) -> Pair:
    """Makes row-wise state comparable by its meaning: the value that governs each row and column."""
    if a is None or b is None or (a.rows, sum(a.widths)) != (b.rows, sum(b.widths)):
        return pair
    edges = sorted({*boundaries(a.widths), *boundaries(b.widths)})
    common = Blocks(Form.ROW_WISE, a.rows, tuple(stop - start for start, stop in zip(edges, edges[1:])))
    if len(common.widths) == 1:
        return pair
    remark = "" if a == b else f" (column blocks {format_blocks(a.widths)} and {format_blocks(b.widths)})"
    return Pair(
        pair.key, ByRow(Regrouped(pair.a, a, common), a.rows), ByRow(Regrouped(pair.b, b, common), a.rows), remark
    )


def _describe(pair: Pair, changes: RowDifference) -> Difference:
    total_rows = len(Box.whole(pair.a.shape).rows)
    clauses = []
    if changes.rows:
        verb = "differs" if changes.rows == 1 else "differ"
        share = f"{changes.rows:,} of {counted(total_rows, 'row')}"
        clauses.append(f"{share} {verb}, by at most {changes.largest:.3g}{pair.remark}")
    relative = changes.relative if changes.rows else None
    if relative is not None:
        clauses.append(f"the change is {100 * relative:.3g}% of A's norm")
    if pair.a.dtype != pair.b.dtype:
        clauses.append(f"dtypes {pair.a.dtype} and {pair.b.dtype}")
    max_abs = changes.largest if math.isfinite(changes.largest) else None
    return Difference(pair.key, "; ".join(clauses), changes.rows, total_rows, max_abs, relative)


def _are_equal_values(a: Entry, left: Checkpoint, b: Entry, right: Checkpoint) -> bool:
    """Equal bytes settle it, also for objects that are not on the allow-list."""
    if not (isinstance(a, Value) and isinstance(b, Value)):
        return False
    try:
        return _are_equal_objects(decode_to_numpy(a, left.allow), decode_to_numpy(b, right.allow))
    except UnsupportedError:
        with Context() as context:
            if np.array_equal(a.encoded().numpy(context), b.encoded().numpy(context)):
                return True
        raise


def _are_equal_objects(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return type(a) is type(b) and (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_are_equal_objects(a[key], b[key]) for key in a)
    sequences = (list, tuple, collections.deque)
    if isinstance(a, sequences) and isinstance(b, sequences):
        return len(a) == len(b) and all(map(_are_equal_objects, a, b))
    if type(a) is type(b) and getattr(a, "__dict__", None) and not callable(a):  # its class may have no `==`
        return _are_equal_objects(vars(a), vars(b))
    is_nan = a != a and b != b
    return bool(a == b) or bool(is_nan)
