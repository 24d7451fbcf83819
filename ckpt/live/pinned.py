"""Pinned host memory for copies of a GPU's tensors, with little waste."""

from collections.abc import Iterator, Sequence

import torch

from ckpt.core.boxes import Box, ceil_div
from ckpt.core.text import KiB
from ckpt.live.devices import Device
from ckpt.live.tables import LocalShard

_ALIGNMENT = 64
_MIN_SLAB_BYTES = 4 * KiB
_MAX_WASTE = 0.05  # of the shards' bytes


class PinnedSlabs:
    """A few large allocations that are shared out among shards, and kept for the next time.

    torch rounds each pinned allocation up to a power of two, so one for each shard could take twice their size. A
    slab has such a size already, and a shard that does not fit into the rest of one goes on in the next.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._slabs: list[torch.Tensor] = []

    def room_for(self, shards: Sequence[LocalShard]) -> list[list[LocalShard]]:
        """Returns, for each shard, host tensors whose boxes tile its own. They are valid until the next call."""
        total_bytes = sum(_aligned(shard.tensor.nbytes) for shard in shards)
        slabs = self._each_slab(total_bytes)
        free = torch.empty(0, dtype=torch.uint8, device="cpu")
        rooms = []
        for shard in shards:
            dtype = shard.tensor.dtype
            parts = []
            waiting = [shard.box]
            while waiting:
                box = waiting.pop()
                nbytes = box.numel * dtype.itemsize
                if nbytes <= len(free):
                    parts.append(LocalShard(box, free[:nbytes].view(dtype).view(box.sizes)))
                    free = free[_aligned(nbytes) :]
                elif len(free) < _MIN_SLAB_BYTES:
                    free = next(slabs)
                    waiting.append(box)
                else:
                    head, tail = _split(box, max_numel=len(free) // dtype.itemsize)
                    waiting += [tail, head]
            rooms.append(parts)
        return rooms

    def _each_slab(self, total_bytes: int) -> Iterator[torch.Tensor]:
        """Yields the slabs that exist, and then new ones, of sizes that add up to little more than `total_bytes`."""
        yield from self._slabs
        while True:
            missing = total_bytes - sum(len(slab) for slab in self._slabs)
            size = 1 << (max(missing, _MIN_SLAB_BYTES) - 1).bit_length()
            if size > _MIN_SLAB_BYTES and size - missing > _MAX_WASTE * total_bytes:
                size //= 2
            self._slabs.append(self._device.host_memory(size))
            yield self._slabs[-1]


def _aligned(nbytes: int) -> int:
    return ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT


def _split(box: Box, max_numel: int) -> tuple[Box, Box]:
    """Returns the leading rows of a box that have at most `max_numel` elements, or else the first, and the rest."""
    dim = next(dim for dim, size in enumerate(box.sizes) if size > 1)
    row_numel = box.numel // box.sizes[dim]
    start = box.offsets[dim]
    middle = start + max(1, max_numel // row_numel)
    return box.along(dim, start, middle), box.along(dim, middle, box.stops[dim])
