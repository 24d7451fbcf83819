"""A stand-in for FBGEMM's UVM cache, which its CPU build lacks. The real kernel still computes everything."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen as Kernel
from torchrec.distributed.train_pipeline import train_pipelines


class _Cache:
    """The kernel's `weights_host` is the table. It computes on `rows`, of which those in `is_cached` count."""

    def __init__(self, kernel):
        self.table = kernel.weights_host.detach()
        self.rows = torch.nn.Parameter(torch.zeros_like(self.table))
        self.is_cached = torch.zeros_like(self.table, dtype=torch.bool)

    def fetch(self, kernel, indices, offsets):
        wanted = torch.zeros_like(self.is_cached)
        batch_size = (len(offsets) - 1) // len(kernel.feature_table_map)
        for feature, table in enumerate(kernel.feature_table_map):
            rows, columns, *_ = kernel.embedding_specs[table]
            start = kernel.weights_physical_offsets[table]
            ids = indices[offsets[feature * batch_size] : offsets[(feature + 1) * batch_size]]
            wanted[start : start + rows * columns].view(rows, columns)[ids] = True
        self.rows.data.copy_(torch.where(self.is_cached, self.rows, self.table))
        self.is_cached |= wanted


@contextmanager
def uvm_caches():
    """Gives every training kernel a cache, and yields a function that counts the values in all of them.

    As in FBGEMM, a row that is looked up stays cached, and is read and trained only there. A flush writes back every
    cached row, changed or not, and keeps it cached. A reset drops them all.
    """
    caches, real_forward = {}, Kernel.forward

    def forward(kernel, indices, offsets, *args, **kwargs):
        if kernel not in caches:
            caches[kernel] = _Cache(kernel)
        caches[kernel].fetch(kernel, indices, offsets)
        with mock.patch.dict(kernel._parameters, weights_host=caches[kernel].rows):
            return real_forward(kernel, indices, offsets, *args, **kwargs)

    def flush(kernel):
        if cache := caches.get(kernel):
            cache.table.copy_(torch.where(cache.is_cached, cache.rows.data, cache.table))

    def reset(kernel):
        if kernel in caches:
            caches[kernel].is_cached.zero_()

    with mock.patch.multiple(Kernel, forward=forward, flush=flush, reset_cache_states=reset):
        yield lambda: sum(int(cache.is_cached.sum()) for cache in caches.values())


@contextmanager
def prefetching():
    """Makes pipelines prefetch on the CPU, and yields a list with (ids, the ids whose slots it took) for each look-up.

    The queue is FBGEMM's own. Only the slots in it are replaced, by the ids that they were fetched for.
    """
    look_ups = []
    real_prefetch, real_forward, real_stage = Kernel._prefetch, Kernel.forward, train_pipelines.prefetch_embeddings

    def prefetch(kernel, indices, *args, **kwargs):
        real_prefetch(kernel, indices, *args, **kwargs)
        kernel.lxu_cache_locations_list.append(indices.int().clone())

    def forward(kernel, indices, *args, **kwargs):
        output = real_forward(kernel, indices, *args, **kwargs)
        look_ups.append((indices.tolist(), kernel.lxu_cache_locations.tolist()))
        return output

    def without_streams(context, modules, device, *_):
        with mock.patch.object(torch.Tensor, "record_stream"):
            real_stage(context, modules, device, lambda stream: nullcontext(), torch.cpu.Stream(), None)

    with (
        mock.patch.multiple(Kernel, _prefetch=prefetch, forward=forward),
        mock.patch.object(train_pipelines, "prefetch_embeddings", without_streams),
        mock.patch.object(torch.cuda, "current_stream"),
    ):
        yield look_ups
