"""The unit that streams steps into memory that somebody else owns, such as a model's."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, Shard
from ckpt.core.context import Context
from ckpt.core.tensors import LazyTensor
from ckpt.engine.cutting import Wanted, cut_steps, in_units
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import unit_bytes
from ckpt.engine.steps import Piece, Step, stream


class Target(Protocol):
    """A tensor that is to be filled, or this rank's shards of one."""

    @property
    def boxes(self) -> list[Box]:
        """The parts of the global tensor that it holds."""

    def view(self, box: Box) -> Array | None:
        """Returns its own memory for a part of one of its boxes, where numpy can reach that."""

    def write(self, box: Box, values: Array, context: Context) -> None:
        """Copies the values into a part of one of its boxes."""


class FillUnit:
    """Fills targets, which go by the keys of the steps' pieces."""

    memory = 0

    def __init__(self, steps: list[Step], targets: dict[str, Target]) -> None:
        self.steps = steps
        self._targets = targets
        self.nbytes = sum(step.nbytes for step in steps)

    def run(self, context: Context, advance: Advance) -> Receipt:
        filler = _Filler(self._targets, context)
        stream(self.steps, context, filler, advance, tile_sink=filler)
        return Receipt()


class _Filler(NamedTuple):
    targets: dict[str, Target]
    context: Context

    def window(self, piece: Piece, box: Box) -> Array | None:
        return self.targets[piece.key].view(box)

    def deliver(self, piece: Piece, box: Box, values: Array) -> None:
        self.targets[piece.key].write(box, values, self.context)


def fill_units(pairs: Iterable[tuple[str, LazyTensor, Target]]) -> dict[int, FillUnit]:
    """Returns the units, by number, that fill each target from the source beside it."""
    targets = {}
    wanted = []
    total_bytes = 0
    for key, source, target in pairs:
        targets[key] = target
        boxes = [box for box in target.boxes if box.numel]
        wanted.append(Wanted(key, source, [Shard(box, 0) for box in boxes]))
        total_bytes += sum(box.numel for box in boxes) * source.dtype.itemsize
    size = unit_bytes(total_bytes)
    groups = in_units(cut_steps(wanted, size), size)
    return {index: FillUnit(steps, targets) for index, steps in enumerate(groups)}
