"""What TorchRec's kernels for the 2D strategy FULLY_SHARDED need of CUDA, so that the real classes run on CPU ranks.

They need streams and events, and their weights in `weights_dev`. Averaging, freeing and gathering remain TorchRec's.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import EmbeddingLocation
from torchrec.distributed import batched_embedding_kernel as kernels
from torchrec.distributed import types

from samples.sharding_2d import rank_device


class _Finished:
    """A stream or an event of the CPU, whose work is done when the call returns."""

    def __init__(self, **options):
        pass

    def _nothing(self, other):
        pass

    wait_stream = wait_event = record = _nothing


class _TorchWithoutCuda:
    """Stands for `torch` in the kernels' file alone, so all other code still sees that there is no GPU."""

    cuda = SimpleNamespace(Stream=_Finished, Event=_Finished, current_stream=_Finished, stream=nullcontext)

    def __getattr__(self, name):
        return getattr(torch, name)


def _with_weights_on_device(init):
    """The CPU's operators go on using `weights_host`. That is the same storage, so it is freed and gathered too."""

    def __init__(self, *args, **kwargs):
        init(self, *args, **kwargs)
        if isinstance(self, (kernels.ShardedBatchedFusedEmbeddingBag, kernels.ShardedBatchedFusedEmbedding)):
            kernel = self.emb_module
            kernel.weights_dev = kernel.weights_host.data
            kernel.weights_physical_placements = [EmbeddingLocation.DEVICE] * len(kernel.embedding_specs)

    return __init__


@contextmanager
def fully_sharded():
    """Yields the arguments for `shard_2d`. Build and train the model inside the block. On a GPU it patches nothing."""
    with ExitStack() as stack:
        if rank_device().type == "cpu":
            stack.enter_context(mock.patch.object(kernels, "torch", _TorchWithoutCuda()))
            for base in (kernels.BatchedFusedEmbeddingBag, kernels.BatchedFusedEmbedding):
                stack.enter_context(mock.patch.object(base, "__init__", _with_weights_on_device(base.__init__)))
        yield {"sharding_strategy": types.ShardingStrategy.FULLY_SHARDED}
