"""The UVM cache of FBGEMM's training kernel, and its queue of the cache slots of prefetched batches."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import nn
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection, FusedEmbeddingCollection

from ckpt.core.private import require_attributes

_FEATURE = "Saving or loading a fused table"
_NOT_CACHED = -1  # as a row's slot, it makes the kernel read and update the table itself
_NEEDED = (
    "flush",
    "reset_cache_states",
    "prefetch_stream",
    "timesteps_prefetched",
    "lxu_cache_locations",
    "lxu_cache_locations_list",
    "lxu_cache_locking_counter",
)


class KernelCache:
    """The cache of one kernel, which all its tables share. It is empty if none of them is a UVM-cached one."""

    def __init__(self, kernel: Any) -> None:
        require_attributes(kernel, *_NEEDED, feature=_FEATURE, library="FBGEMM")
        self._kernel = kernel

    def flush(self) -> None:
        """Writes back every cached row, changed or not, and keeps it cached."""
        with _between_prefetches(self._kernel):
            self._kernel.flush()

    def purge(self) -> None:
        """Drops the cached rows, and all slots that point to them."""
        with _between_prefetches(self._kernel):
            self._kernel.reset_cache_states()
            # A backward pass may be still to come, and autograd must not see that its tensor has changed.
            with torch.inference_mode():
                self._kernel.lxu_cache_locations.data.fill_(_NOT_CACHED)
        self.forget_prefetched()

    def forget_prefetched(self) -> None:
        """Gives up the slots of the prefetched batches. If these still come, they fetch their rows again."""
        kernel = self._kernel
        with _between_prefetches(kernel):
            kernel.lxu_cache_locking_counter.zero_()
        if kernel.timesteps_prefetched:
            kernel.timesteps_prefetched.clear()
            kernel.lxu_cache_locations_list.clear()
            _SlotGuard(kernel).attach()


def cache_of(kernel: Any) -> KernelCache | None:
    """Returns the cache of one of TorchRec's kernels, or None if it is not built on FBGEMM's fused one."""
    inner = getattr(kernel, "emb_module", None)
    return KernelCache(inner) if isinstance(inner, SplitTableBatchedEmbeddingBagsCodegen) else None


def unsharded_caches(module: nn.Module) -> list[KernelCache]:
    """Returns the caches of one of TorchRec's unsharded fused collections, or of a kernel that is used by itself."""
    if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
        return [KernelCache(module)]
    if not isinstance(module, (FusedEmbeddingBagCollection, FusedEmbeddingCollection)):
        return []
    require_attributes(module, "_emb_modules", feature=_FEATURE, library="TorchRec")
    return [cache for lookup in module._emb_modules for child in lookup.children() for cache in unsharded_caches(child)]


class _Ids(NamedTuple):
    """What a kernel is given of a batch."""

    indices: torch.Tensor
    offsets: torch.Tensor

    def equals(self, other: "_Ids") -> bool:
        return all(torch.equal(own.long(), theirs.long()) for own, theirs in zip(self, other))


class _SlotGuard:
    """Keeps a batch whose slots were given up from taking those of a later batch.

    A look-up takes the oldest slots in the queue, whoever they were fetched for. Nothing tells whether a pipeline
    will drop its batches or go on with them. So this compares ids, until two different batches in a row have found
    their own slots.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._queued: deque[_Ids] = deque()
        self._last_match: _Ids | None = None

    def attach(self) -> None:
        self._kernel.prefetch = self._prefetch
        self._kernel.forward = self._forward

    def _prefetch(self, indices: torch.Tensor, offsets: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self._queued.append(_Ids(indices.clone(), offsets.clone()))
        type(self._kernel).prefetch(self._kernel, indices, offsets, *args, **kwargs)

    def _forward(self, indices: torch.Tensor, offsets: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        kernel = self._kernel
        with _between_prefetches(kernel):
            has_slots = self._take(_Ids(indices, offsets))
            with nullcontext() if has_slots else _without_queue(kernel):
                return type(kernel).forward(kernel, indices, offsets, *args, **kwargs)

    def _take(self, ids: _Ids) -> bool:
        """Returns whether the oldest slots are this batch's. It detaches the guard once they always will be."""
        previous = self._last_match
        is_next = bool(self._queued) and self._queued[0].equals(ids)
        self._last_match = self._queued.popleft() if is_next else None
        if is_next and previous and not previous.equals(ids):
            del self._kernel.prefetch, self._kernel.forward
        return is_next


@contextmanager
def _without_queue(kernel: Any) -> Iterator[None]:
    """A look-up that finds no slots in the queue fetches its rows itself."""
    queue = kernel.timesteps_prefetched, kernel.lxu_cache_locations_list
    kernel.timesteps_prefetched, kernel.lxu_cache_locations_list = [], []
    try:
        yield
    finally:
        kernel.timesteps_prefetched, kernel.lxu_cache_locations_list = queue


@contextmanager
def _between_prefetches(kernel: Any) -> Iterator[None]:
    """A pipeline changes the cache on a stream of its own, which neither waits for ours nor is waited for."""
    stream = kernel.prefetch_stream
    if stream is not None:
        stream.synchronize()
    yield
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
