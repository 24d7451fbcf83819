"""The tensors that a load fills, and the check of those that share memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.filling import Fill
from ckpt.live.devices import Device
from ckpt.live.tensors import LiveTensor
from ckpt.live.transfers import devices_of, live_fill


class _Pair(NamedTuple):
    """A target, and the source of its values."""

    key: str
    source: LazyTensor
    target: LiveTensor


class Targets:
    """Keys that share memory, as tied weights do, are filled once. The other saved values are then compared."""

    def __init__(self) -> None:
        self._pairs: list[_Pair] = []
        self._written: list[_Pair] = []
        self._overlapping: list[_Pair] = []
        self._comparisons: list[_Comparison] = []
        self._storages: set[tuple[torch.device, int]] = set()

    def reserve(self, target: LiveTensor) -> bool:
        """Notes that this memory is to be filled. Returns whether none of it was noted before."""
        storages = {(tensor.device, tensor.untyped_storage().data_ptr()) for _, tensor in target.local}
        is_free = self._storages.isdisjoint(storages)
        self._storages |= storages
        return is_free

    def add(self, key: str, source: LazyTensor, target: LiveTensor) -> None:
        self._pairs.append(_Pair(key, source, target))

    @property
    def devices(self) -> set[Device]:
        return devices_of(pair.target for pair in self._pairs)

    def settle(self) -> None:
        """Decides which targets are filled, once all are added."""
        last_by_memory = {_memory(pair.target) or index: index for index, pair in enumerate(self._pairs)}
        filled = set(last_by_memory.values())  # the last one wins, as in torch
        written = [pair for index, pair in enumerate(self._pairs) if index in filled]
        tied = [pair for index, pair in enumerate(self._pairs) if index not in filled]
        overlapping = _overlapping(written)
        self._written = [pair for index, pair in enumerate(written) if index not in overlapping]
        self._overlapping = [pair for index, pair in enumerate(written) if index in overlapping]
        self._comparisons = [_Comparison(pair) for pair in (*tied, *self._overlapping)]

    def fills(self) -> Iterator[Fill]:
        """Yields the work that fills the targets, in any order."""
        for _, source, target in self._written:
            yield live_fill(source, target)

    def ordered_fills(self) -> Iterator[Fill]:
        """Yields the same for targets that overlap. Each rank does these alone, so that replicas end up equal."""
        for _, source, target in self._overlapping:
            yield live_fill(source, target)

    def comparisons(self) -> Iterator[Fill]:
        """Yields the work that must follow once all targets are filled."""
        for comparison in self._comparisons:
            yield Fill(comparison.pair.source, comparison, comparison.pair.target.boxes)

    def notes(self) -> list[Note]:
        """Returns a note for each key that does not hold its saved values after the comparisons."""
        message = "it shares memory with another key here, whose saved values differ and have replaced its own"
        return [Note("dropped", one.pair.key, message) for one in self._comparisons if one.differs]


class _Comparison:
    """A target that compares what it is given with what it holds."""

    is_on_device = False

    def __init__(self, pair: _Pair) -> None:
        self.pair = pair
        self.differs = False

    def view(self, box: Box) -> None:
        return None

    def write(self, box: Box, values: Array, context: Context) -> None:
        held = self.pair.target.numpy(context, box)
        if not np.array_equal(raw_bytes(held), raw_bytes(np.ascontiguousarray(values))):
            self.differs = True


def _memory(target: LiveTensor) -> tuple[object, ...]:
    """Returns what is equal for two targets exactly if they are the same elements in the same order."""
    return tuple(
        (box, tensor.device, tensor.data_ptr(), tensor.stride(), tensor.dtype)
        for box, tensor in target.local
        if box.numel
    )


def _overlapping(pairs: list[_Pair]) -> set[int]:
    """Returns the indices of those whose ranges of addresses meet another's, such as a flat buffer and its slices."""
    ranges = []
    for index, pair in enumerate(pairs):
        for box, tensor in pair.target.local:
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
    return found
