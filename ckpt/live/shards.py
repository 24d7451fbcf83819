"""What one rank holds of a tensor, whatever class wraps it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from ckpt.core.boxes import Box, Shape
from ckpt.core.errors import UsageError
from ckpt.core.placements import Cut, LocalPart, local_parts
from ckpt.core.text import format_shape
from ckpt.live.compat.dtensors import local_tensor, split_factor, wrapped_shards
from ckpt.live.tables import LocalShard

LocalShapes = Mapping[int, Shape]  # the shape of a DTensor's local tensor, by global rank


def is_sharded(value: object) -> bool:
    """Returns whether a value is a ShardedTensor or a DTensor."""
    return isinstance(value, (ShardedTensor, DTensor))


def is_sharded_by_boxes(value: object) -> bool:
    """Returns whether a value lists the offsets of its shards, as TorchRec's tensors do."""
    if isinstance(value, DTensor):
        return wrapped_shards(value) is not None
    return isinstance(value, ShardedTensor)


def have_one_placement(values: Sequence[Any]) -> bool:
    """Returns whether there are values, and all are DTensors that lie on the same mesh in the same way."""
    if not all(isinstance(value, DTensor) for value in values):
        return False
    return len({(value.device_mesh, value.placements) for value in values}) == 1


def local_shape(value: object) -> Shape | None:
    """Returns the shape of an ordinary DTensor's local tensor, and None for anything else, TorchRec's included."""
    if not isinstance(value, DTensor) or wrapped_shards(value) is not None:
        return None
    return tuple(local_tensor(value).shape)


def mesh_start(value: object) -> int | None:
    """Returns the lowest rank of an ordinary DTensor's mesh, and None for anything else, TorchRec's included."""
    if not isinstance(value, DTensor) or wrapped_shards(value) is not None:
        return None
    return int(value.device_mesh.mesh.min())


def irregular_shape(value: object) -> bool:
    """Returns whether a value is a DTensor whose local tensor has another shape here than its placements imply."""
    if not isinstance(value, DTensor) or wrapped_shards(value) is not None:
        return False
    return _regular_parts(value) is None


def local_shards(
    value: torch.Tensor, local_shapes: LocalShapes | None = None, *, what: str = "The tensor"
) -> list[LocalShard]:
    """Returns the shards that this rank holds of a tensor, as views of its memory.

    Args:
        value: A tensor, a ShardedTensor or a DTensor.
        local_shapes: Each rank's `local_shape(value)`. All ranks need them if any has an `irregular_shape`.
        what: Names the tensor in errors.
    """
    if isinstance(value, ShardedTensor):
        return [LocalShard.at(shard.metadata.shard_offsets, shard.tensor) for shard in value.local_shards()]
    if not isinstance(value, DTensor):
        return [LocalShard.at((0,) * value.dim(), value)]
    wrapped = wrapped_shards(value)
    if wrapped is not None:  # TorchRec's placements do not describe its data; only these offsets do
        return wrapped
    if any(placement.is_partial() for placement in value.placements):
        raise UsageError(f"{what} is a DTensor that is still to be reduced ({value.placements}). Redistribute it.")

    local = local_tensor(value).detach()
    is_strided = any(cut.split_factor > 1 for cut in _cuts(value).values())
    parts = _irregular_parts(value, local_shapes) if local_shapes and not is_strided else _regular_parts(value)
    if parts is None:
        raise UsageError(
            f"{what} is a DTensor of {format_shape(tuple(value.shape))}, but its local tensor of "
            f"{format_shape(tuple(local.shape))} does not fit that shape and {value.placements}. Give "
            "DTensor.from_local the shape and stride of the whole tensor, or cut it as torch.chunk does."
        )
    whole = Box.whole(tuple(local.shape))
    return [LocalShard(part.whole, local if part.local == whole else local[part.local.within(whole)]) for part in parts]


def _cuts(value: DTensor) -> dict[int, Cut]:
    """Returns the placements that shard a DTensor, by the dimension of the mesh. A rank outside the mesh has none."""
    mesh = value.device_mesh
    cuts = {}
    for mesh_dim, coordinate in enumerate(mesh.get_coordinate() or ()):
        placement: Any = value.placements[mesh_dim]
        if not placement.is_replicate() and not placement.is_partial():
            cuts[mesh_dim] = Cut(placement.dim % value.dim(), mesh.size(mesh_dim), coordinate, split_factor(placement))
    return cuts


def _regular_parts(value: DTensor) -> list[LocalPart] | None:
    if value.device_mesh.get_coordinate() is None:
        return []
    return local_parts(tuple(value.shape), list(_cuts(value).values()), tuple(local_tensor(value).shape))


def _irregular_parts(value: DTensor, local_shapes: LocalShapes) -> list[LocalPart] | None:
    """Lays the ranks' local tensors end to end. Returns None if they do not add up to the whole."""
    coordinate = value.device_mesh.get_coordinate()
    sizes = tuple(local_tensor(value).shape)
    if coordinate is None:
        return []
    if len(sizes) != value.dim():
        return [] if 0 in sizes else None
    cuts = _cuts(value)
    mesh = value.device_mesh.mesh
    own_rank = int(mesh[tuple(coordinate)])
    offsets = []
    for dim, size in enumerate(value.shape):
        # These are the ranks that share this dimension with this one, in the order of their shards.
        index: list[int | slice] = list(coordinate)
        for mesh_dim, cut in cuts.items():
            if cut.dim == dim:
                index[mesh_dim] = slice(None)
        ranks = mesh[tuple(index)].flatten().tolist()
        shapes = [local_shapes.get(rank, ()) for rank in ranks]
        lengths = [shape[dim] if len(shape) == len(sizes) else 0 for shape in shapes]
        if sum(lengths) != size:
            return None
        offsets.append(sum(lengths[: ranks.index(own_rank)]))
    if 0 in sizes:
        return []
    return [LocalPart(Box(tuple(offsets), sizes), Box.whole(sizes))]
