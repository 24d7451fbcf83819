"""Stand-ins for a pickled ShardedTensor or DTensor, which torch itself can only rebuild on the rank that saved it."""

import math
from typing import Any, NamedTuple

from ckpt.core.arrays import DType
from ckpt.core.boxes import Box, Shape
from ckpt.core.placements import Cut, local_parts
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.formats.codecs.calls import deferred, is_deferred
from ckpt.formats.codecs.standins import AnyState, View, attributes_in, checked_shape, with_extras
from ckpt.formats.codecs.unsupported import Unsupported

_SHARDED_CLASSES = (b"ShardedTensor", b"DTensor", b"LocalShardsWrapper")

_MAX_BOXES = 1 << 16
_TOO_MANY_BOXES = Unsupported(f"a DTensor with more than {_MAX_BOXES:,} strided shards", "save its .full_tensor()")
_IRREGULAR = Unsupported("a DTensor that is not cut as its placements say", "save it with ckpt.save")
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


def has_sharded_tensors(pickled: bytes) -> bool:
    """Returns whether a pickle has the names that a sharded tensor needs."""
    return b"_rebuild_wrapper_subclass" in pickled and any(name in pickled for name in _SHARDED_CLASSES)


def _getattr(owner: Any, name: str) -> Any:
    """Pickle protocols below 4 find a nested class with `getattr`. Only one such class is on the list."""
    if is_deferred(owner):  # such as a member of an allowed enum, which needs `getattr` to be allowed as well
        return deferred("builtins.getattr")(owner, name)
    if (owner.__name__, name) != ("ShardedTensor", "ProcessGroupState"):
        raise ValueError(f"it asks for the attribute {name!r}")
    return AnyState


def _wrapper_subclass(_cls: type, dtype: Any, shape: Any, *_: Any) -> LocalShards | Unsupported:
    if not dtype.is_supported:
        return Unsupported.dtype(dtype.name)
    return LocalShards(dtype.numpy, checked_shape(shape), [])


def _from_type(rebuild: Any, cls: type, arguments: tuple[Any, ...], state: Any) -> Any:
    if is_deferred(cls) and rebuild is _wrapper_subclass:  # an allowed class, whose instance is a plain value
        rebuild = deferred("torch._utils._rebuild_wrapper_subclass")
    if is_deferred(rebuild):
        return deferred("torch._tensor._rebuild_from_type_v2")(rebuild, cls, arguments, state)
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
    cuts = []
    for placement, count, index in zip(spec.placements, mesh_shape, mesh["_coordinate_on_dim"], strict=True):
        if type(placement).__name__ == "Replicate":
            continue
        if type(placement).__name__ == "Partial":
            return _PARTIAL
        split_factor = vars(placement).get("split_factor", 1)
        if not 0 <= index < count <= MAX_WORLD_SIZE or split_factor < 1:
            raise ValueError("a DTensor has an impossible mesh")
        cuts.append(Cut(placement.dim, count, index, split_factor))
    if math.prod(cut.split_factor for cut in cuts) > _MAX_BOXES:
        return _TOO_MANY_BOXES
    if not math.prod(local.shape):
        return tensor
    parts = local_parts(tensor.shape, cuts, local.shape)
    if parts is None:
        return _IRREGULAR
    return tensor._replace(shards=[(part.whole, _part_of(local, part.local)) for part in parts])


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if "_layout" in mesh:
        return tuple(math.prod(axis.shape) for axis in mesh["_layout"].axes)
    return tuple(mesh["mesh"].shape)  # older versions of torch keep the ranks as a tensor


def _part_of(view: View, box: Box) -> View:
    skipped = sum(offset * stride for offset, stride in zip(box.offsets, view.strides))
    return view._replace(offset=view.offset + skipped, shape=box.sizes)


SHARDED_GLOBALS: dict[str, Any] = {
    **{name: type(name.rpartition(".")[2], (AnyState,), {}) for name in _CLASSES},
    "builtins.getattr": _getattr,
    "torch._tensor._rebuild_from_type_v2": _from_type,
    "torch._utils._rebuild_meta_tensor_no_storage": OnMeta,
    "torch._utils._rebuild_wrapper_subclass": _wrapper_subclass,
}
