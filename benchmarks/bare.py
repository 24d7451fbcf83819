"""The bare loop: the least that a save or a load with checksums can do. It knows no format."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

BLOCK_BYTES = 8 << 20


class BareLoop:
    """Each thread has a file and a share of the blocks. For a GPU it also has a pinned buffer and a stream."""

    def __init__(self, tensors: Sequence[torch.Tensor], threads: int) -> None:
        blocks = [block for tensor in tensors for block in tensor.view(-1).view(torch.uint8).split(BLOCK_BYTES)]
        self._shares = [blocks[thread::threads] for thread in range(threads)]
        self._on_gpu = tensors[0].is_cuda
        self._pinned = [torch.empty(BLOCK_BYTES, dtype=torch.uint8, pin_memory=self._on_gpu) for _ in range(threads)]

    def save(self, folder: Path) -> None:
        folder.mkdir()
        self._on_threads(folder, "wb", self._save_block)

    def load(self, folder: Path) -> None:
        self._on_threads(folder, "rb", self._load_block)

    def _save_block(self, file: Any, block: torch.Tensor, pinned: torch.Tensor) -> None:
        data = (pinned.copy_(block) if self._on_gpu else block).numpy().data
        crc32(data)
        file.write(data)

    def _load_block(self, file: Any, block: torch.Tensor, pinned: torch.Tensor) -> None:
        data = (pinned if self._on_gpu else block).numpy().data
        file.readinto(data)
        crc32(data)
        if self._on_gpu:
            block.copy_(pinned)

    def _on_threads(self, folder: Path, mode: str, move: Callable[[Any, torch.Tensor, torch.Tensor], None]) -> None:
        def work(thread: int) -> None:
            stream = torch.cuda.stream(torch.cuda.Stream()) if self._on_gpu else nullcontext()
            with stream, (folder / str(thread)).open(mode, buffering=0) as file:
                for block in self._shares[thread]:
                    move(file, block, self._pinned[thread][: len(block)])
                os.fsync(file.fileno())

        with ThreadPoolExecutor(len(self._shares)) as pool:
            list(pool.map(work, range(len(self._shares))))
