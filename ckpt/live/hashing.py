"""Hashes the rows of live tensors where they lie."""

import torch

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.deltas.hashing import HASH, RowHasher, row_blocks
from ckpt.live.tensors import LiveTensor, working_on

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class LiveHasher(RowHasher):
    """Gives the same hashes as its base class. Of a tensor on a GPU, only they come to the host."""

    def _add_hashes(self, tensor: LazyTensor, box: Box, keys: Array, total: Array, context: Context) -> None:
        shard = tensor.shard_on_device(box) if isinstance(tensor, LiveTensor) else None
        if shard is None:
            super()._add_hashes(tensor, box, keys, total, context)
            return
        max_words = context.move_bytes // HASH.itemsize
        row_numel = box.numel // box.sizes[0]
        with working_on(shard, box) as values:
            device_keys = torch.from_numpy(keys.view("int64")).to(values.device)
            blocks = row_blocks(box, max_words * row_numel // len(keys))
            hashes = torch.cat([_hash_rows(values[block.within(box)], device_keys) for block in blocks])
            total += hashes.cpu().numpy().view(HASH)


def _hash_rows(values: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """torch has signed integers only, whose products wrap round to the same bits."""
    data = values.contiguous().view(-1).view(torch.uint8)
    size = len(data) // len(values) // len(keys)
    if data.storage_offset() % size:
        data = data.clone()
    words = data.view(_WORDS[size]).view(len(values), len(keys)).to(torch.int64)
    return words.bitwise_and_(2 ** (8 * size) - 1).mul_(keys).sum(dim=1)
