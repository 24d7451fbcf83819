"""Stand-ins for a pickled ShardedTensor or DTensor, which torch itself can only rebuild on the rank that saved it."""

import math
from typing import Any, NamedTuple

from ckpt.core.arrays import DType
from ckpt.core.boxes import Box, Shape, boundaries, even_split
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.formats.codecs.standins import View, checked_shape

MARK = b"_rebuild_wrapper_subclass"  # in the pickle of each


class Local(NamedTuple):
    """What one rank's file holds of a sharded tensor. A part is a box, and the view that holds its elements."""

    dtype: DType
    shape: Shape
    parts: list[tuple[Box, View]]
    rank: int | None = None
    world_size: int = 1  # at least


class _Fields:
    """Takes any arguments and any state."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(_attributes(state))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a {type(self).__name__} has no {name}")


class OnMeta(_Fields):
    """A tensor without values. That is also how TorchRec's wrapper is saved on a rank without a shard."""


def _attributes(state: Any) -> dict[str, Any]:
    """A class with slots pickles as a pair."""
    return {
        k: v for part in (state if isinstance(state, tuple) else [state]) if type(part) is dict for k, v in part.items()
    }


_NAMES = """
    _mesh_layout._FlatLayout _mesh_layout._MeshLayout device_mesh.DeviceMesh _tensor.device_mesh.DeviceMesh
    remote_device._remote_device _shard.metadata.ShardMetadata _shard.sharded_tensor.api.ShardedTensor
    _shard.sharded_tensor.shard.Shard _shard.sharded_tensor.metadata.MEM_FORMAT_ENCODING
    _shard.sharded_tensor.metadata.ShardedTensorMetadata _shard.sharded_tensor.metadata.TensorProperties
    _shard.sharding_spec.api.EnumerableShardingSpec _shard.sharding_spec.chunk_sharding_spec.ChunkShardingSpec
    checkpoint.metadata.ChunkStorageMetadata checkpoint.metadata.TensorProperties
    checkpoint.metadata.TensorStorageMetadata checkpoint.metadata._MEM_FORMAT_ENCODING
    _tensor.api.DTensor _tensor.placement_types.DTensorSpec _tensor.placement_types.TensorMeta
    _tensor.placement_types.Replicate _tensor.placement_types.Shard _tensor.placement_types._StridedShard
    tensor.DTensor tensor._dtensor_spec.DTensorSpec tensor._dtensor_spec.ShardOrderEntry
    tensor._dtensor_spec.TensorMeta tensor.placement_types.Replicate tensor.placement_types.Shard
    tensor.placement_types._StridedShard
"""
_OTHER_NAMES = """
    torch.fx.passes.shape_prop.TensorMetadata torch.serialization._get_layout torch.Tensor torch.nn.parameter.Parameter
    torchrec.distributed.shards_wrapper.LocalShardsWrapper
"""


def _getattr(owner: Any, name: str) -> type:
    if (owner.__name__, name) != ("ShardedTensor", "ProcessGroupState"):
        raise ValueError(f"it asks for the attribute {name!r}")
    return _Fields


def _wrapper(_cls: type, dtype: Any, shape: Any, *_: Any) -> Local:
    return Local(dtype.numpy, checked_shape(shape), [])


def _from_type(rebuild: Any, cls: type, arguments: tuple[Any, ...], state: Any) -> Any:
    tensor = rebuild(*arguments)
    if not isinstance(tensor, Local):
        return tensor  # a plain tensor with attributes
    if cls.__name__ == "ShardedTensor":
        parts = [_at(shard.metadata.shard_offsets, shard.tensor) for shard in state[0]]
        return tensor._replace(parts=parts, rank=state[2].global_rank, world_size=state[2].global_world_size)
    fields = _attributes(state)
    if cls.__name__ == "LocalShardsWrapper":
        chunks = zip(fields["_storage_meta"].chunks, fields["_local_shards"])
        return tensor._replace(parts=[_at(chunk.offsets, view) for chunk, view in chunks])
    return _dtensor(tensor, fields["_local_tensor"], fields["_spec"])


def _at(offsets: Any, view: View) -> tuple[Box, View]:
    return Box(checked_shape(offsets), view.shape), view


def _dtensor(tensor: Local, local: Local | View | OnMeta, spec: Any) -> Local:
    mesh = vars(spec.mesh)
    sizes = [math.prod(axis.shape) for axis in mesh["_layout"].axes] if "_layout" in mesh else mesh["mesh"].shape
    tensor = tensor._replace(rank=mesh.get("_rank"), world_size=math.prod(sizes))
    if isinstance(local, Local):  # TorchRec's placements do not describe its data; the wrapper's offsets do
        return tensor._replace(parts=local.parts)
    if isinstance(local, OnMeta) or mesh["_coordinate_on_dim"] is None:  # this rank has no part of it
        return tensor
    ranges = [[range(size)] for size in tensor.shape]
    for placement, size, index in zip(spec.placements, sizes, mesh["_coordinate_on_dim"], strict=True):
        if type(placement).__name__ != "Replicate":
            factor = vars(placement).get("split_factor", 1)
            if (
                not 0 <= index < size <= MAX_WORLD_SIZE
                or not 0 < factor * max(1, len(ranges[placement.dim])) <= 1 << 12
            ):
                raise ValueError("a DTensor has an impossible mesh")
            pieces = _chunks(ranges[placement.dim], factor)
            ranges[placement.dim] = [part for piece in pieces for part in _chunks(piece, size, index)[0]]
    return tensor._replace(parts=_parts(local, ranges))


def _chunks(ranges: list[range], count: int, only: int | None = None) -> list[list[range]]:
    """`torch.chunk` of the indices in these ranges."""
    edges, starts = boundaries(even_split(sum(map(len, ranges)), count)), boundaries(list(map(len, ranges)))
    return [
        [part for own, at in zip(ranges, starts) if (part := own[max(edges[n] - at, 0) : max(edges[n + 1] - at, 0)])]
        for n in (range(count) if only is None else [only])
    ]


def _parts(local: View, ranges: list[list[range]]) -> list[tuple[Box, View]]:
    """Under `_StridedShard`, one local tensor holds several boxes."""
    if not all(ranges) or not math.prod(local.shape):
        return []
    if local.shape != tuple(sum(map(len, along)) for along in ranges) or math.prod(map(len, ranges)) > 1 << 12:
        raise ValueError("a DTensor's local tensor does not have the shape that its placements give")
    parts: list[tuple[Shape, Shape, int]] = [((), (), local.offset)]
    for along, stride in zip(ranges, local.strides):
        starts = boundaries(list(map(len, along)))
        parts = [
            ((*offsets, own.start), (*sizes, len(own)), first + at * stride)
            for offsets, sizes, first in parts
            for own, at in zip(along, starts)
        ]
    return [(Box(offsets, sizes), local._replace(offset=first, shape=sizes)) for offsets, sizes, first in parts]


SHARDED_GLOBALS: dict[str, Any] = {
    **{
        name: type(name.rpartition(".")[2], (_Fields,), {})
        for name in (*(f"torch.distributed.{name}" for name in _NAMES.split()), *_OTHER_NAMES.split())
    },
    "torch._utils._rebuild_meta_tensor_no_storage": OnMeta,
    "builtins.getattr": _getattr,
    "torch._tensor._rebuild_from_type_v2": _from_type,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
}
