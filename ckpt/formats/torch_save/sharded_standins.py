"""Stand-ins for a pickled ShardedTensor or DTensor, which torch itself can only rebuild on the rank that saved it."""

import math
from typing import Any, NamedTuple

from ckpt.core.arrays import DType
from ckpt.core.boxes import Box, Shape, boundaries, even_split
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.formats.codecs.standins import AnyState, View, attributes_in, checked_shape, with_extras
from ckpt.formats.codecs.unsupported import Unsupported

SHARDED_MARK = b"_rebuild_wrapper_subclass"  # the pickle of each sharded tensor has this name

_MAX_BOXES = 1 << 16
_TOO_MANY_BOXES = Unsupported(f"a DTensor with more than {_MAX_BOXES:,} strided shards", "save its .full_tensor()")
_PARTIAL = Unsupported("a DTensor that is still to be reduced", "save its .full_tensor()")


class LocalShards(NamedTuple):
    """What one rank's file holds of a sharded tensor.

    Attributes:
        shards: Each shard's box in the whole tensor, and the view that holds its elements.
        rank: The rank that saved it, if the tensor records that.
        world_size: The least number of ranks that the job had.
    """

    dtype: DType
    shape: Shape
    shards: list[tuple[Box, View]]
    rank: int | None = None
    world_size: int = 1


class OnMeta(AnyState):
    """A tensor without values. That is also how TorchRec's wrapper is saved on a rank without a shard."""


_DISTRIBUTED_CLASSES = """
    _mesh_layout._FlatLayout _mesh_layout._MeshLayout device_mesh.DeviceMesh _tensor.device_mesh.DeviceMesh
    remote_device._remote_device _shard.metadata.ShardMetadata _shard.sharded_tensor.api.ShardedTensor
    _shard.sharded_tensor.api.ShardedTensor.ProcessGroupState
    _shard.sharded_tensor.shard.Shard _shard.sharded_tensor.metadata.MEM_FORMAT_ENCODING
    _shard.sharded_tensor.metadata.ShardedTensorMetadata _shard.sharded_tensor.metadata.TensorProperties
    _shard.sharding_spec.api.EnumerableShardingSpec _shard.sharding_spec.chunk_sharding_spec.ChunkShardingSpec
    checkpoint.metadata.ChunkStorageMetadata checkpoint.metadata.TensorProperties
    checkpoint.metadata.TensorStorageMetadata checkpoint.metadata._MEM_FORMAT_ENCODING
    _tensor.api.DTensor _tensor.placement_types.DTensorSpec _tensor.placement_types.TensorMeta
    _tensor.placement_types.Replicate _tensor.placement_types.Shard _tensor.placement_types._StridedShard
    tensor.DTensor tensor._dtensor_spec.DTensorSpec tensor._dtensor_spec.ShardOrderEntry
    tensor._dtensor_spec.TensorMeta tensor.placement_types.Replicate tensor.placement_types.Shard
    tensor.placement_types._StridedShard tensor.placement_types.Partial
"""
_CLASSES = [
    *(f"torch.distributed.{name}" for name in _DISTRIBUTED_CLASSES.split()),
    "torch.fx.passes.shape_prop.TensorMetadata",
    "torchrec.distributed.shards_wrapper.LocalShardsWrapper",
]


def _getattr(owner: Any, name: str) -> type:
    """Pickle protocols below 4 find a nested class with `getattr`. Only this one is on the list."""
    if (owner.__name__, name) != ("ShardedTensor", "ProcessGroupState"):
        raise ValueError(f"it asks for the attribute {name!r}")
    return AnyState


def _wrapper_subclass(_cls: type, dtype: Any, shape: Any, *_: Any) -> LocalShards | Unsupported:
    if not dtype.is_supported:
        return Unsupported.dtype(dtype.name)
    return LocalShards(dtype.numpy, checked_shape(shape), [])


def _from_type(rebuild: Any, cls: type, arguments: tuple[Any, ...], state: Any) -> Any:
    tensor = rebuild(*arguments)
    if not isinstance(tensor, LocalShards):
        return with_extras(tensor, cls.__name__, state)
    if cls.__name__ == "ShardedTensor":
        local_shards, _, group = state[:3]
        tensor = tensor._replace(rank=group.global_rank, world_size=group.global_world_size)
        return _with_shards(tensor, [(shard.metadata.shard_offsets, shard.tensor) for shard in local_shards])
    attributes = attributes_in(state)
    if cls.__name__ == "LocalShardsWrapper":
        offsets = [chunk.offsets for chunk in attributes["_storage_meta"].chunks]
        return _with_shards(tensor, list(zip(offsets, attributes["_local_shards"])))
    if cls.__name__ == "DTensor":
        return _dtensor(tensor, attributes["_local_tensor"], attributes["_spec"])
    return Unsupported(f"a {cls.__name__}, a tensor that wraps others")


def _with_shards(tensor: LocalShards, shards: list[tuple[Any, Any]]) -> Any:
    """Returns the tensor with these offsets and views, or else the stand-in for a shard that cannot be read."""
    for _, view in shards:
        if isinstance(view, (OnMeta, Unsupported)):
            return view
    return tensor._replace(shards=[(Box(checked_shape(offsets), view.shape), view) for offsets, view in shards])


def _dtensor(tensor: LocalShards, local: Any, spec: Any) -> LocalShards | Unsupported:
    """A DTensor records no offsets, so they are worked out from its placements and its rank's place in the mesh."""
    mesh = vars(spec.mesh)
    mesh_shape = _mesh_shape(mesh)
    tensor = tensor._replace(rank=mesh.get("_rank"), world_size=math.prod(mesh_shape))
    if isinstance(local, Unsupported):
        return local
    if isinstance(local, LocalShards):  # TorchRec's placements do not describe its data; the wrapper's offsets do
        return tensor._replace(shards=local.shards)
    if isinstance(local, OnMeta) or mesh["_coordinate_on_dim"] is None:  # this rank has no part of it
        return tensor
    ranges = [[range(size)] for size in tensor.shape]  # for each dimension, the indices that this rank has
    for placement, count, index in zip(spec.placements, mesh_shape, mesh["_coordinate_on_dim"], strict=True):
        if type(placement).__name__ == "Replicate":
            continue
        if type(placement).__name__ == "Partial":
            return _PARTIAL
        split_factor = vars(placement).get("split_factor", 1)
        if not 0 <= index < count <= MAX_WORLD_SIZE or split_factor < 1:
            raise ValueError("a DTensor has an impossible mesh")
        if split_factor * math.prod(max(1, len(own)) for own in ranges) > _MAX_BOXES:
            return _TOO_MANY_BOXES
        ranges[placement.dim] = _shard_of(ranges[placement.dim], split_factor, count, index)
    return tensor._replace(shards=_shards(local, ranges))


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if "_layout" in mesh:
        return tuple(math.prod(axis.shape) for axis in mesh["_layout"].axes)
    return tuple(mesh["mesh"].shape)  # older versions of torch keep the ranks as a tensor


def _shard_of(ranges: list[range], split_factor: int, count: int, index: int) -> list[range]:
    """Returns one rank's indices. `_StridedShard` first cuts them into `split_factor` pieces, and shards each."""
    shard = []
    piece_edges = _chunk_edges(ranges, split_factor)
    for start, stop in zip(piece_edges, piece_edges[1:]):
        piece = _slice(ranges, start, stop)
        edges = _chunk_edges(piece, count)
        shard += _slice(piece, edges[index], edges[index + 1])
    return shard


def _chunk_edges(ranges: list[range], count: int) -> list[int]:
    """Returns where `torch.chunk` would cut the indices in these ranges."""
    return list(boundaries(even_split(sum(map(len, ranges)), count)))


def _slice(ranges: list[range], start: int, stop: int) -> list[range]:
    """Slices the ranges as if they were one list of indices."""
    parts = []
    position = 0
    for indices in ranges:
        part = indices[max(start - position, 0) : max(stop - position, 0)]
        if part:
            parts.append(part)
        position += len(indices)
    return parts


def _shards(local: View, ranges: list[list[range]]) -> list[tuple[Box, View]]:
    """Returns the boxes that a local tensor holds. Under `_StridedShard` there are several."""
    if not all(ranges) or not math.prod(local.shape):
        return []
    if local.shape != tuple(sum(map(len, own)) for own in ranges):
        raise ValueError("a DTensor's local tensor does not have the shape that its placements give")
    shards = [(Box((), ()), local.offset)]
    for own, stride in zip(ranges, local.strides):
        starts = boundaries([len(indices) for indices in own])
        extended = []
        for box, offset in shards:
            for indices, start in zip(own, starts):
                longer = Box((*box.offsets, indices.start), (*box.sizes, len(indices)))
                extended.append((longer, offset + start * stride))
        shards = extended
    return [(box, local._replace(offset=offset, shape=box.sizes)) for box, offset in shards]


SHARDED_GLOBALS: dict[str, Any] = {
    **{name: type(name.rpartition(".")[2], (AnyState,), {}) for name in _CLASSES},
    "builtins.getattr": _getattr,
    "torch._tensor._rebuild_from_type_v2": _from_type,
    "torch._utils._rebuild_meta_tensor_no_storage": OnMeta,
    "torch._utils._rebuild_wrapper_subclass": _wrapper_subclass,
}
