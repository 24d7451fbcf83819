"""The unit that streams steps into memory that somebody else owns, such as a model's."""

from collections.abc import Iterable
from typing import Protocol

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box, Shard
from ckpt.core.reader import Reader
from ckpt.core.tensors import LazyTensor
from ckpt.engine.pool import Advance
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import unit_bytes
from ckpt.engine.steps import Piece, Step, cut_steps, stream


class Target(Protocol):
    @property
    def boxes(self) -> list[Box]: ...

    def view(self, box: Box) -> Array | None:
        """Its own memory for a part of one of its boxes, where numpy can reach that."""

    def write(self, box: Box, values: Array, reader: Reader) -> None: ...


class FillUnit:
    memory = 0

    def __init__(self, targets: dict[str, Target]) -> None:
        self.steps: list[Step] = []
        self.nbytes = 0
        self._targets = targets

    def run(self, reader: Reader, advance: Advance) -> Receipt:
        def deliver(piece: Piece, box: Box, values: Array) -> None:
            self._targets[piece.key].write(box, values, reader)

        stream(self.steps, reader, deliver, advance, lambda piece, box: self._targets[piece.key].view(box))
        return Receipt()


def fill_units(pairs: Iterable[tuple[str, LazyTensor, Target]]) -> dict[int, FillUnit]:
    listed = list(pairs)
    targets = {key: target for key, _, target in listed}
    size = unit_bytes(sum(box.numel * source.dtype.itemsize for _, source, target in listed for box in target.boxes))
    units = [FillUnit(targets)]
    for key, source, target in listed:
        for step in cut_steps(key, source, [Shard(box, 0) for box in target.boxes if box.numel], size):
            if units[-1].nbytes >= size:
                units.append(FillUnit(targets))
            units[-1].steps.append(step)
            units[-1].nbytes += step.nbytes
    return dict(enumerate(units))
