"""The unit that streams steps into memory that somebody else owns, such as a model's."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, Shard
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.cutting import Wanted, cut_steps, in_units
from ckpt.engine.pool import Advance, CallUnit
from ckpt.engine.resources import Resources
from ckpt.engine.steps import Sink, Step, StepPiece, stream


class Target(Protocol):
    """A tensor that is to be filled, or this rank's shards of one."""

    @property
    def is_on_device(self) -> bool:
        """Whether it lies in a GPU's memory, where slicing is faster than on the host."""

    def view(self, box: Box) -> Array | None:
        """Returns its own memory for a part of one of its boxes, where numpy can reach that."""

    def write(self, box: Box, values: Array, context: Context) -> None:
        """Copies the values into a part of one of its boxes."""


class _Filler(Sink):
    def __init__(self, targets: dict[str, Target], context: Context) -> None:
        self._targets = targets
        self._context = context

    def window(self, piece: StepPiece, box: Box) -> Array | None:
        return self._targets[piece.key].view(box)

    def takes_any_layout(self, piece: StepPiece) -> bool:
        return self._targets[piece.key].is_on_device

    def deliver(self, piece: StepPiece, box: Box, values: Array) -> None:
        self._targets[piece.key].write(box, values, self._context)


class Fill(NamedTuple):
    """The boxes of a target that are to be filled from a source."""

    source: LazyTensor
    target: Target
    boxes: Sequence[Box]


def fill_units(fills: Iterable[Fill], resources: Resources) -> dict[int, CallUnit]:
    """Returns the units that do these fills, by number."""
    targets = {}
    wanted = []
    total_bytes = 0
    for index, (source, target, boxes) in enumerate(fills):
        targets[str(index)] = target
        wanted.append(Wanted(str(index), source, [Shard(box, 0) for box in boxes if box.numel]))
        total_bytes += sum(box.numel for box in boxes) * source.dtype.itemsize
    size = resources.live_unit_bytes(total_bytes)
    groups = in_units(cut_steps(wanted, size), size)
    return {index: _fill_unit(steps, targets) for index, steps in enumerate(groups)}


def _fill_unit(steps: list[Step], targets: dict[str, Target]) -> CallUnit:
    """Returns a unit that fills targets, which go by the keys of the steps' pieces."""

    def fill(context: Context, advance: Advance) -> None:
        filler = _Filler(targets, context)
        stream(steps, context, filler, advance, tile_sink=filler)

    return CallUnit(fill, sum(step.nbytes for step in steps))
