"""The hash of a row: its 32-bit words times random odd 64-bit keys, summed modulo 2**64.

It is linear, so the hash of a row's weights and optimizer state together is the sum of theirs.
"""

import hashlib
from collections.abc import Mapping

import numpy as np

from ckpt.core.arrays import Array, raw_bytes
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.deltas.families import Group
from ckpt.deltas.records import BAND_ROWS, band_of, row_numel

HASH = np.dtype(np.uint64)


class RowHasher:
    """Hashes the rows of some tensors on the CPU. It may be shared by threads.

    Args:
        tensors: by key.
        seed: decides the keys.
    """

    def __init__(self, tensors: Mapping[str, LazyTensor], seed: str) -> None:
        self._tensors = tensors
        self._seed = seed
        self._keys: dict[tuple[str, int], Array] = {}

    def hashes(self, group: Group, band: int, context: Context) -> Array:
        """Returns the hash of each row of one band of a group."""
        total = np.zeros(band_of(group[0].box, band).sizes[0], HASH)
        for position, member in enumerate(group):
            tensor = self._tensors[member.key]
            box = band_of(member.box, band)
            row_bytes = row_numel(box) * tensor.dtype.itemsize
            keys = self._random_keys(str(position), row_bytes // word_size(row_bytes))
            self._add_hashes(tensor, box, keys, total, context)
        return total

    def check(self, hashes: Array, changed: Array) -> int:
        """Returns one hash for the rows of a band that are not among the changed ones."""
        unchanged = hashes.copy()
        unchanged[changed] = 0
        return int(np.dot(unchanged, self._random_keys("band", BAND_ROWS)[: len(hashes)]))

    def _add_hashes(self, tensor: LazyTensor, box: Box, keys: Array, total: Array, context: Context) -> None:
        view = tensor.view(box)
        if view is not None and view.flags.c_contiguous:
            total += hash_rows(view, keys)
            return
        blocks = row_blocks(box, context.block_bytes // tensor.dtype.itemsize)
        for block in context.reader.ahead(blocks, lambda block: tensor.extents(block, context)):
            with context.buffers.borrow(block.sizes, tensor.dtype) as values:
                tensor.read(block, values, context)
                total[block.within(box)[0]] += hash_rows(values, keys)

    def _random_keys(self, purpose: str, count: int) -> Array:
        """SHAKE gives the same numbers in every release, which numpy's generators do not promise."""
        if (purpose, count) not in self._keys:
            random_bytes = hashlib.shake_128(f"{self._seed}/{purpose}".encode()).digest(count * HASH.itemsize)
            self._keys[purpose, count] = np.frombuffer(random_bytes, HASH) | HASH.type(1)
        return self._keys[purpose, count]


def word_size(row_bytes: int) -> int:
    """Returns 4, or less for rows that are not made of whole 32-bit words."""
    return next(size for size in (4, 2, 1) if row_bytes % size == 0)


def row_blocks(box: Box, max_numel: int) -> list[Box]:
    """Cuts a box into blocks of whole rows, each of at most `max_numel` elements or of one row."""
    return list(box.blocks(max(max_numel, row_numel(box))))


def hash_rows(values: Array, keys: Array) -> Array:
    size = values.nbytes // len(values) // len(keys)
    words = raw_bytes(values).view(f"u{size}").reshape(len(values), len(keys))
    return np.einsum("ij,j->i", words, keys)  # type: ignore[no-any-return]
