"""Compares two dumps by key, whatever their orders and world sizes.

A record is reduced to a digest: its key, and 64 bits for each array. Equal dumps show in the sums of their digests.
Only if those differ are the digests sorted, to count what differs.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ckpt.core.arrays import Array
from ckpt.core.errors import DamagedError, UnsupportedError, some
from ckpt.core.reading.context import Context
from ckpt.deltas.hashing import hash_rows, word_size
from ckpt.dynamic import routing
from ckpt.dynamic.reader import KEY, Records, RecordSpan, StoredDump
from ckpt.dynamic.sorting import KeySorter, repeated
from ckpt.engine.pool import Advance, CallUnit, Progress, run_units
from ckpt.engine.receipts import settle
from ckpt.engine.resources import Resources
from ckpt.tables.dumps import FREQUENCIES, OPTIMIZER_VALUES, SCORES, VALUES

ARRAY_NAMES = {VALUES: "values", SCORES: "scores", OPTIMIZER_VALUES: "optimizer values", FREQUENCIES: "frequencies"}

# The words of a digest: the key, the side that it is from, and then a hash for each array.
_SIDE = 1
_HASHES = 2
_COPIES_IN_A_SORT = 3
_CACHED_DIGESTS = 16384

_Sides = Sequence[tuple[Records, Sequence[RecordSpan]]]


@dataclass
class DumpDifference:
    """How two dumps differ: in words, and in how many of all their keys. They are equal if there are no clauses."""

    clauses: list[str] = field(default_factory=list)
    keys: int = 0
    total_keys: int = 0


@dataclass
class _Counts:
    shared: int = 0
    differing: int = 0
    by_array: Counter[str] = field(default_factory=Counter)


def compare_dumps(a: StoredDump, b: StoredDump, resources: Resources, progress: Progress | None) -> DumpDifference:
    """Compares the keys with their values, scores and optimizer values, the counters, and the meta records."""
    by_rank = _must_go_by_rank(a, b)
    difference = _compare_records(a.table, b.table, "keys", by_rank, resources, progress)
    if a.counter and b.counter:
        counters = _compare_records(a.counter, b.counter, "counter keys", by_rank, resources, progress)
        difference.clauses += counters.clauses
    elif a.counter or b.counter:
        difference.clauses.append(f"only {'A' if a.counter else 'B'} has a counter")
    meta_a = {**a.meta, "dist_type": a.dist_type}
    meta_b = {**b.meta, "dist_type": b.dist_type}
    # As text, so that a NaN equals itself.
    settings = [name for name in {**meta_a, **meta_b} if repr(meta_a.get(name)) != repr(meta_b.get(name))]
    if settings:
        difference.clauses.append(f"the meta records differ in {some(settings)}")
    return difference


def _must_go_by_rank(a: StoredDump, b: StoredDump) -> bool:
    """Keys that are local to their ranks line up only with those of the same rank."""
    reason = routing.why_keys_are_not_ids(a.dist_type) or routing.why_keys_are_not_ids(b.dist_type)
    if reason and (a.dist_type, a.world_size) != (b.dist_type, b.world_size):
        raise UnsupportedError(
            f"The dynamic table {a.dump.full_name!r} cannot be compared by key: {reason}. "
            "Compare dumps of the same routing and world size."
        )
    return bool(reason)


def _compare_records(
    a: Records, b: Records, what: str, by_rank: bool, resources: Resources, progress: Progress | None
) -> DumpDifference:
    arrays, clauses = _comparable_arrays(a, b)
    groups = [(a.spans(), b.spans())]
    if by_rank:
        groups = [([span_a], [span_b]) for span_a, span_b in zip(a.spans(), b.spans())]
    counts = _Counts()
    for spans_a, spans_b in groups:
        sides = [(a, spans_a), (b, spans_b)]
        count_a, count_b = (sum(span.length for span in spans) for _, spans in sides)
        if count_a == count_b and _have_equal_sums(sides, arrays, resources, progress):
            counts.shared += count_a
            continue
        with KeySorter(resources.memory // 3, width=_HASHES + len(arrays), copies=2) as sorter:
            # The pool knows nothing of the sorter's third of the memory.
            _digest(sides, arrays, sorter.add, replace(resources, memory=resources.memory * 2 // 3), progress)
            _count(sorter, arrays, counts, f"{a.key_file(0).parent} or {b.key_file(0).parent}")

    only_a = a.count - counts.shared
    only_b = b.count - counts.shared
    if only_a or only_b:
        clauses.append(f"{what}: {only_a:,} only in A, and {only_b:,} only in B")
    for name in arrays:
        if counts.by_array[name]:
            clauses.append(f"the {ARRAY_NAMES[name]} differ for {counts.by_array[name]:,} of {counts.shared:,} {what}")
    return DumpDifference(clauses, only_a + only_b + counts.differing, only_a + only_b + counts.shared)


def _comparable_arrays(a: Records, b: Records) -> tuple[list[str], list[str]]:
    """Returns the arrays that both have in one width, and how the others differ. An empty one is as good as none."""
    arrays = []
    clauses = []
    for name, label in ARRAY_NAMES.items():
        width_a, width_b = (side.columns[name].width if name in side.columns else 0 for side in (a, b))
        if not (a.count and b.count and (width_a or width_b)):
            continue
        if width_a == width_b and a.columns[name].dtype != b.columns[name].dtype:
            clauses.append(f"the {label} have the dtypes {a.columns[name].dtype} and {b.columns[name].dtype}")
        elif width_a == width_b:
            arrays.append(name)
        elif width_a and width_b:
            clauses.append(f"a key has {width_a} {label} in A, and {width_b} in B")
        else:
            clauses.append(f"only {'A' if width_a else 'B'} has {label}")
    return arrays, clauses


def _have_equal_sums(sides: _Sides, arrays: Sequence[str], resources: Resources, progress: Progress | None) -> bool:
    sums: tuple[list[int], list[int]] = ([], [])

    def add(digests: Array) -> None:
        for start in range(0, len(digests), _CACHED_DIGESTS):
            words = digests[start : start + _CACHED_DIGESTS].view(np.uint64)
            # Mixing ties each hash to its key, so that the sum changes if two keys swap their rows.
            mixed = routing.mix(words[:, 0])
            for hashes in words.T[_HASHES:]:
                mixed = routing.mix(mixed + hashes)
            sums[digests[0, _SIDE]].append(int(mixed.sum()))

    _digest(sides, arrays, add, resources, progress)
    return (sum(sums[0]) - sum(sums[1])) % 2**64 == 0


def _digest(
    sides: _Sides,
    arrays: Sequence[str],
    take: Callable[[Array], None],
    resources: Resources,
    progress: Progress | None,
) -> None:
    """Hands the digests of all records to `take`, from several threads."""
    digest_bytes = (_HASHES + len(arrays)) * KEY.itemsize
    run_length = max(1, resources.memory // 2 // resources.threads // _COPIES_IN_A_SORT // digest_bytes)
    first = sides[0][0]
    factors = {name: _odd_factors(first.columns[name].row_bytes) for name in arrays}
    units = [
        _digest_unit(records, side, part, factors, take)
        for side, (records, spans) in enumerate(sides)
        for span in spans
        for part in span.cut(run_length)
    ]
    receipts = run_units(dict(enumerate(units)), resources, progress)
    with resources.context() as context:
        settle(receipts.values(), [file for records, _ in sides for file in records.stored_tensors()], context)


def _odd_factors(row_bytes: int) -> Array:
    """A row's hash is the sum of its words times these. They are odd, so that no change to one word goes unseen."""
    count = row_bytes // word_size(row_bytes)
    return np.random.default_rng(0).integers(1 << 64, size=count, dtype=np.uint64) | np.uint64(1)


def _digest_unit(
    records: Records, side: int, span: RecordSpan, factors: Mapping[str, Array], take: Callable[[Array], None]
) -> CallUnit:
    """Returns a unit that makes the digests of some records."""
    row_bytes = KEY.itemsize + sum(records.columns[name].row_bytes for name in factors)
    words = _HASHES + len(factors)

    def make_digests(context: Context, advance: Advance) -> None:
        digests = np.empty((span.length, words), KEY)
        digests[:, _SIDE] = side
        length = max(1, context.block_bytes // row_bytes)
        for block_span, keys, arrays in records.blocks([span], factors, length, context):
            rows = digests[block_span.start - span.start : block_span.stop - span.start]
            rows[:, 0] = keys
            for word, name in enumerate(factors, _HASHES):
                rows[:, word] = hash_rows(arrays[name], factors[name]).view(KEY)
            advance(block_span.length * row_bytes)
        take(digests)

    memory = span.length * words * KEY.itemsize * _COPIES_IN_A_SORT
    return CallUnit(make_digests, span.length * row_bytes, memory)


def _count(sorter: KeySorter, arrays: Sequence[str], counts: _Counts, where: str) -> None:
    for block in sorter.merged():
        seconds = np.flatnonzero(repeated(block[:, 0]))
        differs = block[seconds] != block[seconds - 1]
        sorter.surplus.add(block[seconds[~differs[:, _SIDE]], 0])  # both are from one side
        counts.shared += len(seconds)
        counts.differing += int(differs[:, _HASHES:].any(axis=1).sum())
        counts.by_array.update(dict(zip(arrays, differs[:, _HASHES:].sum(axis=0).tolist())))
    if sorter.surplus.count:
        raise DamagedError(
            f"{where} holds duplicate keys, such as {sorter.surplus.example}, so the two cannot be compared by key. "
            "`ckpt verify` names the file."
        )
