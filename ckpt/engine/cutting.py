"""Cuts the shards that a job is to deliver into steps."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ckpt.core.boxes import Box, Shard, ceil_div
from ckpt.core.tensors.lazy import LazyTensor, Origin
from ckpt.core.text import KiB
from ckpt.engine.resources import BAND_BYTES
from ckpt.engine.steps import SharedStep, Step, StepPiece

_SMALL_STEP = 256 * KiB  # consecutive row bands share a step up to this size
_MIN_STEP_ROWS = 512  # with fewer, each step of a transposed tensor reads far more than it needs


class _HasBytes(Protocol):
    @property
    def nbytes(self) -> int: ...


S = TypeVar("S", bound=_HasBytes)


class Wanted(NamedTuple):
    """The shards of one tensor that a job is to deliver. They need not cover the tensor."""

    key: str
    tensor: LazyTensor
    shards: Sequence[Shard]

    @staticmethod
    def whole(key: str, tensor: LazyTensor) -> "Wanted":
        shards = [Shard(Box.whole(tensor.shape), 0)] if tensor.nbytes else []
        return Wanted(key, tensor, shards)


def cut_steps(wanted: Iterable[Wanted], max_bytes: int) -> Iterator[Step]:
    """Yields steps whose pieces cover the wanted shards. A step has about `max_bytes` at most, or a single row."""
    by_origin: dict[Origin, list[Wanted]] = {}
    for key, tensor, shards in wanted:
        filled = [shard for shard in shards if 0 not in shard.box.sizes]
        if len(filled) < len(shards):
            yield from _empty_steps(key, tensor, shards, filled)
        origin = tensor.origin
        if origin and filled:
            by_origin.setdefault(origin, []).append(Wanted(key, tensor, filled))
            filled = [Shard(part, rank) for box, rank in filled for part in origin.rest(box)]
        yield from _plain_steps(key, tensor, filled, max_bytes)
    for origin, derived in by_origin.items():
        yield from _origin_steps(origin, derived, max_bytes)


class UnitBudget:
    """Tells where one unit ends and the next begins, so that units have `size` bytes on average.

    What one unit has too much or too little is made up for by the next. So a job has no more units than it has planned
    for, and no thread is left with an extra one at the end.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._room = 0

    def start_unit(self) -> None:
        self._room = self._size + min(self._room, self._size // 2)

    def is_full(self, nbytes: int) -> bool:
        """Whether most of so many more bytes would lie beyond the end of the unit."""
        return nbytes > 2 * self._room

    def add(self, nbytes: int) -> None:
        self._room = max(self._room - nbytes, -self._size // 2)


def in_units(steps: Iterable[S], size: int) -> list[list[S]]:
    """Returns the steps in groups of about `size` bytes. There is at least one group."""
    units: list[list[S]] = [[]]
    budget = UnitBudget(size)
    budget.start_unit()
    for step in steps:
        if units[-1] and budget.is_full(step.nbytes):
            units.append([])
            budget.start_unit()
        units[-1].append(step)
        budget.add(step.nbytes)
    return units


def _origin_steps(origin: Origin, derived: list[Wanted], max_bytes: int) -> Iterator[Step]:
    """Yields steps that read each band of the origin once, for all tensors that are made from it."""
    row_bytes = sum(tensor.nbytes // tensor.shape[0] for _, tensor, _ in derived)
    bands = _equal_bands(range(origin.source.shape[0]), max_bytes // row_bytes)
    if not bands:
        return
    height = len(bands[0])
    candidates: list[list[StepPiece]] = [[] for _ in bands]
    for key, tensor, shards in derived:
        for box, rank in shards:
            piece = StepPiece(key, tensor, box, rank)
            reach = origin.reach(box)
            for index in range(reach.start // height, ceil_div(reach.stop, height)):
                candidates[index].append(piece)
    for rows, pieces in zip(bands, candidates):
        yield from _shared_steps(origin, rows, pieces)


def _shared_steps(origin: Origin, rows: range, candidates: list[StepPiece]) -> Iterator[Step]:
    """Yields a step for these rows of the origin, or several if a piece would be larger than BAND_BYTES."""
    pieces = []
    for candidate in candidates:
        for part in origin.parts(candidate.box, rows):
            pieces.append(StepPiece(candidate.key, candidate.tensor, part, candidate.rank))
    if not pieces:
        return
    largest = max(piece.nbytes for piece in pieces)
    if len(rows) == 1 or largest <= BAND_BYTES:
        yield SharedStep(pieces, origin, rows)
        return
    for band in _equal_bands(rows, len(rows) * BAND_BYTES // largest):
        yield from _shared_steps(origin, band, pieces)


def _empty_steps(key: str, tensor: LazyTensor, shards: Sequence[Shard], filled: list[Shard]) -> Iterator[Step]:
    """Yields a step for each empty shard. DCP finds a chunk by its offsets, so each place is stored only once."""
    taken = {shard.box.offsets for shard in filled}
    for box, rank in shards:
        if box.offsets not in taken:
            taken.add(box.offsets)
            yield Step([StepPiece(key, tensor, box, rank)])


def _plain_steps(key: str, tensor: LazyTensor, shards: list[Shard], max_bytes: int) -> Iterator[Step]:
    """Yields a step for each row band, or for several consecutive ones if they are small."""
    if len(shards) == 1 and tensor.nbytes <= min(max_bytes, _SMALL_STEP):  # a dense model has thousands of these
        yield Step([StepPiece(key, tensor, *shards[0])])
        return
    for group in _column_groups(tensor, shards):
        pending: list[StepPiece] = []
        pending_bytes = 0
        for band in _bands(group, tensor.dtype.itemsize, max_bytes):
            pieces = [StepPiece(key, tensor, box, rank) for box, rank in band]
            nbytes = sum(piece.nbytes for piece in pieces)
            if pending and (pending_bytes + nbytes > _SMALL_STEP or not _follows(pending[-1], pieces[0])):
                yield Step(pending)
                pending = []
                pending_bytes = 0
            pending += pieces
            pending_bytes += nbytes
        yield Step(pending)


def _equal_bands(rows: range, max_height: int) -> list[range]:
    """Cuts rows into bands of about equal height, so that the last one is no sliver."""
    if not rows:
        return []
    count = ceil_div(len(rows), max(1, max_height))
    height = ceil_div(len(rows), count)
    return [rows[low : low + height] for low in range(0, len(rows), height)]


def _follows(earlier: StepPiece, later: StepPiece) -> bool:
    return earlier.box.rows.stop == later.box.rows.start


def _column_groups(tensor: LazyTensor, shards: list[Shard]) -> Iterator[list[Shard]]:
    """Yields the shards that are read together. Those whose columns come from different chunks need not be."""
    if not shards:
        return
    if len(tensor.shape) < 2 or len(shards) == 1:
        yield shards
        return
    by_columns: dict[tuple[int, int], list[Shard]] = {}
    for shard in shards:
        by_columns.setdefault((shard.box.offsets[1], shard.box.sizes[1]), []).append(shard)
    group: list[Shard] = []
    group_stop = 0
    for (start, width), members in sorted(by_columns.items()):
        if group and start >= group_stop and (tensor.has_seam(start) or tensor.has_seam(group_stop)):
            yield group
            group = []
        group += members
        group_stop = max(group_stop, start + width)
    yield group


def _bands(shards: list[Shard], itemsize: int, max_bytes: int) -> Iterator[list[Shard]]:
    """Cuts shards into row bands, and yields the parts that are to be read together."""
    row_ranges = [shard.box.rows for shard in shards]
    edges = sorted({edge for rows in row_ranges for edge in (rows.start, rows.stop)})
    covering: list[list[Shard]] = [[] for _ in edges[1:]]
    for shard, rows in zip(shards, row_ranges):
        for index in range(bisect.bisect_left(edges, rows.start), bisect.bisect_left(edges, rows.stop)):
            covering[index].append(shard)

    for start, stop, members in zip(edges, edges[1:], covering):
        if not members:
            continue
        row_bytes = [box.numel // len(box.rows) * itemsize for box, _ in members]
        step_height = max_bytes // sum(row_bytes)
        bands = _equal_bands(range(start, stop), min(BAND_BYTES // max(row_bytes), step_height))
        # Very wide rows make low bands, and then several are read together.
        together = max(1, min(step_height, _MIN_STEP_ROWS) // len(bands[0]))
        for low in range(0, len(bands), together):
            parts = []
            for rows in bands[low : low + together]:
                parts += [Shard(box.along(0, rows.start, rows.stop), rank) for box, rank in members]
            yield parts
