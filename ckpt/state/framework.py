"""TorchRec's answers to what saving and loading ask of a job's objects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.shards_wrapper import LocalShardsWrapper
from torchrec.optim.keyed import KeyedOptimizer

from ckpt.core.errors import CheckpointError
from ckpt.live.compat.torch_modules import walk
from ckpt.live.framework import Framework, PlacedSharding, Routing
from ckpt.live.keyed import Keyed
from ckpt.live.tables import Cached, LocalShard, ShardedTable
from ckpt.state.compat.caches import unsharded_caches
from ckpt.state.compat.collisions import collision_modules, forget_history, routing_of
from ckpt.state.compat.freed import require_whole_kernels_of
from ckpt.state.compat.keyed import TorchRecKeyed
from ckpt.state.compat.loading import loader_of, without_table_hooks
from ckpt.state.compat.pipelines import attachments, can_reset, forget_prefetched, queued_batches
from ckpt.state.compat.tables import is_collection, key_value_tables
from ckpt.state.envs import topology_of
from ckpt.state.layouts import layout_name
from ckpt.state.models import tables_in
from ckpt.state.plans import table_sharding
from ckpt.tables.keys import unwrapped


class TorchRec(Framework):
    """The framework of a job that has imported TorchRec."""

    def tables_in(self, model: nn.Module) -> dict[str, ShardedTable]:
        return tables_in(model)

    def unsharded_caches_in(self, model: nn.Module) -> list[Cached]:
        return [cache for _, module in walk(model) for cache in unsharded_caches(module)]

    def routings_in(self, model: nn.Module) -> dict[str, Routing]:
        return {prefix: routing_of(id_map) for prefix, id_map in _id_maps_in(model)}

    def refuse_unsupported(self, model: nn.Module) -> None:
        loader_of(model)  # a load would need it only once it has changed the tables
        for prefix, module in walk(model):
            names = key_value_tables(module) if is_collection(module) else []
            if names:
                raise CheckpointError(
                    f"Table {unwrapped(prefix + names[0])!r} is a virtual, SSD or dynamic table, which is not "
                    "supported. Use torch.distributed.checkpoint for this model."
                )

    def refuse_undone_load(self, weights: Sequence[torch.Tensor]) -> None:
        require_whole_kernels_of(weights)

    def sharding_of(self, table: ShardedTable) -> PlacedSharding:
        topology = topology_of(table.env, get_local_size(table.env.world_size))
        sharding = table_sharding(table.sharding, topology, table.shape)
        return PlacedSharding(sharding, topology, layout_name(None, table))

    @contextmanager
    def loading(self, model: nn.Module) -> Iterator[nn.Module]:
        with without_table_hooks(model):
            yield loader_of(model)

    def forget_history(self, model: nn.Module) -> None:
        for _, id_map in _id_maps_in(model):
            forget_history(id_map)

    def keyed(self, optimizer: object) -> Keyed | None:
        return TorchRecKeyed(optimizer) if isinstance(optimizer, KeyedOptimizer) else None

    def wrapped_shards(self, local: Any) -> list[LocalShard] | None:
        if not isinstance(local, LocalShardsWrapper):
            return None
        return [LocalShard.at(offsets, shard) for offsets, shard in zip(local.local_offsets(), local.local_shards())]

    def host_view(self, tensor: torch.Tensor) -> torch.Tensor:
        # FBGEMM has no such view of host-mapped memory, and its CPU build has neither call for a GPU's tensors.
        with suppress(AttributeError, RuntimeError):
            if torch.ops.fbgemm.is_uvm_tensor(tensor):
                return torch.ops.fbgemm.uvm_to_cpu(tensor)  # type: ignore[no-any-return]
        return tensor

    def batches_in_flight(self, pipeline: Any) -> int:
        count = queued_batches(pipeline)
        return super().batches_in_flight(pipeline) if count is None else count

    def pipeline_reset(self, pipeline: Any) -> Callable[[], None] | None:
        drop_batches = super().pipeline_reset(pipeline)
        if drop_batches is None or not can_reset(pipeline):
            return None

        def reset() -> None:
            for owner in attachments(pipeline):
                forget_prefetched(owner)
            drop_batches()

        return reset


def _id_maps_in(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields each managed-collision module in a model, with the prefix of its keys."""
    for prefix, module in walk(model):
        for own_prefix, _, id_map in collision_modules(module):
            yield prefix + own_prefix, id_map
