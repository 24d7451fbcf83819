"""Lays out the file that each rank would have written with `torch.save`, with its ShardedTensors."""

from collections.abc import Collection, Mapping
from typing import Any

from ckpt.core.boxes import Shard, row_major
from ckpt.core.tensors.file_layout import FileLayout
from ckpt.core.tensors.lazy import LazyTensor, Region
from ckpt.formats.codecs.calls import Call, deferred
from ckpt.formats.codecs.objects import Instance, torch_layout
from ckpt.formats.codecs.standins import Size, TorchDevice, TorchDType
from ckpt.formats.codecs.trees import map_leaves
from ckpt.tables.table import TableCatalog

_PACKAGE = "torch.distributed._shard"
_SHARDED_TENSOR = deferred(f"{_PACKAGE}.sharded_tensor.api.ShardedTensor")
_SHARD = deferred(f"{_PACKAGE}.sharded_tensor.shard.Shard")
_SHARD_METADATA = deferred(f"{_PACKAGE}.metadata.ShardMetadata")
_TENSOR_METADATA = deferred(f"{_PACKAGE}.sharded_tensor.metadata.ShardedTensorMetadata")
_PROPERTIES = deferred(f"{_PACKAGE}.sharded_tensor.metadata.TensorProperties")
_MEMORY_FORMAT = deferred(f"{_PACKAGE}.sharded_tensor.metadata.MEM_FORMAT_ENCODING")
_SHARDING_SPEC = deferred(f"{_PACKAGE}.sharding_spec.api.EnumerableShardingSpec")
_REMOTE_DEVICE = deferred("torch.distributed.remote_device._remote_device")
_REBUILD_FROM_TYPE = deferred("torch._tensor._rebuild_from_type_v2")
_REBUILD_WRAPPER = deferred("torch._utils._rebuild_wrapper_subclass")
_STRIDED = deferred("torch.serialization._get_layout")("torch.strided")
_GROUP_STATE = deferred("builtins.getattr")(_SHARDED_TENSOR, "ProcessGroupState")
_CPU = TorchDevice("cpu")


class RankFiles:
    """One nested state dict, as each rank of a 1D job holds it. Shards lie on the CPU, as loaders copy them anyway.

    Args:
        tree: the state dict, whose leaves are the catalog's entries.
        sharded: the keys that are ShardedTensors. Every rank has all of each other entry.
    """

    def __init__(self, tree: Any, catalog: TableCatalog, sharded: Collection[str]) -> None:
        self._tree = tree
        self._world_size = catalog.topology.world_size
        self._keys = {tensor: key for key, tensor in catalog.tensors().items()}
        self._shards: dict[LazyTensor, list[tuple[Shard, Instance]]] = {}
        for key in sharded:
            tensor = catalog.tensor(key)
            # TorchRec joins a rank's shards in this order: by column block, and then by row.
            ordered = sorted(tensor.shards, key=lambda shard: shard.box.offsets[::-1])
            self._shards[tensor] = [(shard, _shard_metadata(shard)) for shard in ordered]

    def layout(self, rank: int, extra: Mapping[str, bytes] = {}) -> FileLayout:
        """Returns one rank's file. `extra` are more members for its zip, which torch ignores."""
        keys = dict(self._keys)

        def as_on_rank(leaf: Any) -> Any:
            if not isinstance(leaf, LazyTensor) or leaf not in self._shards:
                return leaf
            local_shards = []
            for shard, metadata in self._shards[leaf]:
                if shard.rank == rank:
                    values = Region(leaf, shard.box)
                    keys[values] = keys[leaf]
                    local_shards.append(_with_slots(_SHARD, tensor=values, metadata=metadata))
            return self._sharded_tensor(leaf, local_shards, rank)

        return torch_layout(map_leaves(self._tree, as_on_rank), keys, extra)

    def _sharded_tensor(self, tensor: LazyTensor, local_shards: list[Instance], rank: int) -> Call:
        dtype = TorchDType(tensor.dtype.name)
        all_shards = [metadata for _, metadata in self._shards[tensor]]
        # The dtype, the layout, requires_grad, the memory format (contiguous) and pin_memory.
        properties = Instance(_PROPERTIES, (dtype, _STRIDED, False, _MEMORY_FORMAT(0), False))
        metadata = {"shards_metadata": all_shards, "size": Size(tensor.shape), "tensor_properties": properties}
        group = {
            "local_rank": rank,
            "global_rank": rank,
            "local_world_size": self._world_size,
            "global_world_size": self._world_size,
        }
        state = (
            local_shards,
            Instance(_TENSOR_METADATA, metadata),
            Instance(_GROUP_STATE, group),
            Instance(_SHARDING_SPEC, {"shards": all_shards}),
            False,  # init_rrefs
        )
        arguments = (_SHARDED_TENSOR, dtype, tuple(tensor.shape), row_major(tensor.shape), 0, _STRIDED, _CPU, False)
        return _REBUILD_FROM_TYPE(_REBUILD_WRAPPER, _SHARDED_TENSOR, arguments, state)


def _shard_metadata(shard: Shard) -> Instance:
    placement = Instance(_REMOTE_DEVICE, {"_worker_name": None, "_rank": shard.rank, "_device": _CPU})
    box = shard.box
    return _with_slots(
        _SHARD_METADATA, shard_offsets=list(box.offsets), shard_sizes=list(box.sizes), placement=placement
    )


def _with_slots(cls: type[Call], **slots: Any) -> Instance:
    return Instance(cls, (None, slots))
