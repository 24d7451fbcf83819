"""What a lazy tensor is given when its values are asked for."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckpt.core.reading.buffers import Buffers
from ckpt.core.reading.reader import Reader
from ckpt.core.reading.stats import Stats
from ckpt.core.text import MiB


@dataclass
class Context:
    """One worker's means of reading. It belongs to one thread, and closes its files at the end of a `with` block.

    Attributes:
        reader: open files, prefetched bytes, and the checksums of what has been read.
        buffers: scratch memory.
        stats: what transforms have counted on the way.
        max_growth: how many times `block_bytes` a block may have if it lies in many narrow shards, so that each
            part of it is worth its system call.
        max_block_bytes: the largest block that this worker's share of the memory budget holds. It serves where
            each block costs a pass over the source.
        move_bytes: the size of a block whose bytes are only moved. The cache gains little there, and each call
            hands the GIL on.
    """

    reader: Reader = field(default_factory=Reader)
    buffers: Buffers = field(default_factory=Buffers)
    stats: Stats = field(default_factory=Stats)
    max_growth: int = 1
    max_block_bytes: int = 0
    move_bytes: int = MiB

    @property
    def block_bytes(self) -> int:
        """How much to hold in one buffer."""
        return self.reader.block_bytes

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *exc: object) -> None:
        self.reader.close()
