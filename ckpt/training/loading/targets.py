"""The tensors that a load fills, and the check of those that share memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.context import Context
from ckpt.core.notes import Note
from ckpt.core.tensors import LazyTensor
from ckpt.engine.filling import FillUnit, fill_units
from ckpt.state.tensors import LiveTensor


class Fill(NamedTuple):
    """A saved tensor, and the memory that it goes into."""

    key: str
    source: LazyTensor
    target: LiveTensor


class Targets:
    """Keys that share memory, as tied weights do, are filled once. The other saved values are then compared."""

    def __init__(self) -> None:
        self._fills: list[Fill] = []
        self._comparisons: list[_Comparison] = []
        self._storages: set[tuple[torch.device, int]] = set()

    def reserve(self, target: LiveTensor) -> bool:
        """Notes that this memory is to be filled. Returns whether none of it was noted before."""
        storages = {(tensor.device, tensor.untyped_storage().data_ptr()) for _, tensor in target.local}
        is_free = self._storages.isdisjoint(storages)
        self._storages |= storages
        return is_free

    def add(self, key: str, source: LazyTensor, target: LiveTensor) -> None:
        self._fills.append(Fill(key, source, target))

    def fill_units(self) -> dict[int, FillUnit]:
        """Returns the work that fills the targets. Of those in the same memory the last one wins, as in torch."""
        last_by_memory = {_memory(fill.target) or index: index for index, fill in enumerate(self._fills)}
        winners = set(last_by_memory.values())
        written = [fill for index, fill in enumerate(self._fills) if index in winners]
        tied = [fill for index, fill in enumerate(self._fills) if index not in winners]
        self._comparisons = [_Comparison(fill) for fill in tied + _overlapping(written)]
        return fill_units((str(index), fill.source, fill.target) for index, fill in enumerate(written))

    def comparison_units(self) -> dict[int, FillUnit]:
        """Returns the work that must follow that of `fill_units`."""
        return fill_units((str(index), one.fill.source, one) for index, one in enumerate(self._comparisons))

    def notes(self) -> list[Note]:
        """Returns a note for each key that does not hold its saved values after the comparisons."""
        message = "it shares memory with another key here, whose saved values differ and have replaced its own"
        return [Note("dropped", one.fill.key, message) for one in self._comparisons if one.differs]


class _Comparison:
    """A target that compares what it is given with what it holds."""

    def __init__(self, fill: Fill) -> None:
        self.fill = fill
        self.differs = False

    @property
    def boxes(self) -> list[Box]:
        return self.fill.target.boxes

    def view(self, box: Box) -> None:
        return None

    def write(self, box: Box, values: Array, context: Context) -> None:
        held = self.fill.target.numpy(context, box)
        if not np.array_equal(raw_bytes(held), raw_bytes(np.ascontiguousarray(values))):
            self.differs = True


def _memory(target: LiveTensor) -> tuple[object, ...]:
    """Returns what is equal for two targets exactly if they are the same elements in the same order."""
    return tuple(
        (box, tensor.device, tensor.data_ptr(), tensor.stride(), tensor.dtype)
        for box, tensor in target.local
        if box.numel
    )


def _overlapping(fills: list[Fill]) -> list[Fill]:
    """Returns those whose ranges of addresses meet another's, such as a flat buffer and its slices."""
    ranges = []
    for index, fill in enumerate(fills):
        for box, tensor in fill.target.local:
            if box.numel:
                last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
                stop = tensor.data_ptr() + (last + 1) * tensor.element_size()
                ranges.append((str(tensor.device), tensor.data_ptr(), stop, index))
    found: set[int] = set()
    furthest = ("", 0, 0)  # the device, the end and the index of the range that reaches furthest
    for device, start, stop, index in sorted(ranges):
        if device == furthest[0] and start < furthest[1] and index != furthest[2]:
            found.update((index, furthest[2]))
        furthest = max(furthest, (device, stop, index))
    return [fills[index] for index in sorted(found)]
