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
    @property
    def boxes(self) -> list[Box]: ...

    def view(self, box: Box) -> Array | None:
        """Its own memory for a part of one of its boxes, where numpy can reach that."""

    def write(self, box: Box, values: Array, context: Context) -> None: ...


class FillUnit:
    memory = 0

    def __init__(self, steps: list[Step], targets: dict[str, Target]) -> None:
        self.steps, self._targets = steps, targets
        self.nbytes = sum(step.nbytes for step in steps)

    def run(self, context: Context, advance: Advance) -> Receipt:
        stream(self.steps, context, _Filler(self._targets, context), advance)
        return Receipt()


class _Filler(NamedTuple):
    targets: dict[str, Target]
    context: Context

    def window(self, piece: Piece, box: Box) -> Array | None:
        return self.targets[piece.key].view(box)

    def deliver(self, piece: Piece, box: Box, values: Array) -> None:
        self.targets[piece.key].write(box, values, self.context)


def fill_units(pairs: Iterable[tuple[str, LazyTensor, Target]]) -> dict[int, FillUnit]:
    listed = list(pairs)
    targets = {key: target for key, _, target in listed}
    size = unit_bytes(sum(box.numel * source.dtype.itemsize for _, source, target in listed for box in target.boxes))
    wanted = (Wanted(key, source, [Shard(b, 0) for b in target.boxes if b.numel]) for key, source, target in listed)
    return {n: FillUnit(steps, targets) for n, steps in enumerate(in_units(cut_steps(wanted, size), size))}
