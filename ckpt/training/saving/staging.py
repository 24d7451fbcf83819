"""The copy of a rank's tensors that an asynchronous save writes from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from ckpt.core.boxes import Box
from ckpt.live.devices import Device, device_of, wait_for
from ckpt.live.pinned import PinnedSlabs
from ckpt.live.tables import LocalShard
from ckpt.live.tensors import LiveTensor, torch_dtype
from ckpt.live.transfers import devices_of

_Name = tuple[str, Box, torch.dtype]
_KeyedShard = tuple[str, LocalShard]


class Staging:
    """Host memory that is kept for the next save: fresh pages, and pinned ones above all, cost more than the copy."""

    def __init__(self) -> None:
        self._pageable: dict[_Name, torch.Tensor] = {}
        self._pinned: dict[Device, PinnedSlabs] = {}

    def copy(self, tensors: Mapping[str, LiveTensor]) -> dict[str, LiveTensor]:
        """Returns copies of the tensors on the host. They are valid until the next call."""
        on_host: list[_KeyedShard] = []
        on_gpus: dict[Device, list[_KeyedShard]] = defaultdict(list)
        for key, live in tensors.items():
            for box, tensor in live.local:
                # A UVM table is in host memory already, and pinning as much again would gain nothing.
                source = device_of(tensor).on_host(tensor).detach()
                device = device_of(source)
                shards = on_host if device.is_host else on_gpus[device]
                shards.append((key, LocalShard(box, source)))

        copied: list[_KeyedShard] = []
        with torch.inference_mode(False):  # the next save, which uses the same memory, may be called outside it
            for device, shards in on_gpus.items():  # first, so that the GPUs copy while the CPU does
                copied += self._start_copies_from(device, shards)
            copied += self._copy_on_host(on_host)
        wait_for(devices_of(tensors.values()))

        parts: dict[str, list[LocalShard]] = defaultdict(list)
        for key, part in copied:
            parts[key].append(part)
        return {key: LiveTensor(torch_dtype(live.dtype), live.shape, parts[key]) for key, live in tensors.items()}

    def _start_copies_from(self, device: Device, shards: list[_KeyedShard]) -> Iterator[_KeyedShard]:
        slabs = self._pinned.setdefault(device, PinnedSlabs(device))
        rooms = slabs.room_for([shard for _, shard in shards])
        for (key, shard), room in zip(shards, rooms):
            for part in room:
                part.tensor.copy_(shard.tensor[part.box.within(shard.box)], non_blocking=True)
                yield key, part

    def _copy_on_host(self, shards: list[_KeyedShard]) -> Iterator[_KeyedShard]:
        names = [(key, shard.box, shard.tensor.dtype) for key, shard in shards]
        self._pageable = {name: self._pageable[name] for name in names if name in self._pageable}
        for name, (key, (box, tensor)) in zip(names, shards):
            if name not in self._pageable:
                self._pageable[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            yield key, LocalShard(box, self._pageable[name].copy_(tensor))
