"""Live torch tensors as sources and targets of the engine."""

from collections.abc import Sequence

import torch

from ckpt.core.arrays import DTYPE_NAMES, Array, DType, copy_into, dtype_named
from ckpt.core.boxes import Box, Shape
from ckpt.core.context import Context
from ckpt.core.errors import UsageError
from ckpt.core.tensors import LazyTensor
from ckpt.state.shards import LocalShard, local_shards

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def numpy_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise UsageError(f"Tensors of {dtype} are not supported. Convert them to an ordinary dtype.")
    return dtype_named(name)


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


def as_numpy(tensor: torch.Tensor) -> Array:
    """The same memory. The detour through integers is for the dtypes that torch will not hand to numpy."""
    if tensor.is_complex():
        return tensor.numpy()
    return tensor.view(_SAME_SIZE[tensor.element_size()]).numpy().view(numpy_dtype(tensor.dtype))


def as_torch(array: Array) -> torch.Tensor:
    if array.dtype.kind == "c":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(numpy_dtype(_SAME_SIZE[array.itemsize]))).view(torch_dtype(array.dtype))


class LiveTensor(LazyTensor):
    """This rank's part of a tensor."""

    def __init__(self, dtype: torch.dtype, shape: Shape, local: Sequence[LocalShard]) -> None:
        super().__init__(numpy_dtype(dtype), shape)
        self.local = list(local)
        self._arrays = [as_numpy(tensor) if _is_plain_memory(tensor) else None for _, tensor in local]

    @staticmethod
    def of(key: str, value: torch.Tensor) -> "LiveTensor":
        local = local_shards(value)
        if any(tensor.is_meta or tensor.layout != torch.strided for box, tensor in local if box.numel):
            raise UsageError(f"{key!r} is sparse or on the meta device. Make it a dense tensor with memory first.")
        return LiveTensor(local[0].tensor.dtype if local else value.dtype, tuple(value.size()), local)

    @property
    def boxes(self) -> list[Box]:
        return [shard.box for shard in self.local]

    def _under(self, box: Box) -> list[tuple[Box, torch.Tensor, Array | None]]:
        """Each local part of a box, with the memory that holds it."""
        return [
            (part, tensor[part.within(own)], None if array is None else array[part.within(own)])
            for (own, tensor), array in zip(self.local, self._arrays)
            if (part := own.intersect(box))
        ]

    def view(self, box: Box) -> Array | None:
        return next((array for part, _, array in self._under(box) if part == box), None)

    def read(self, box: Box, out: Array, context: Context) -> None:
        for part, tensor, array in self._under(box):
            source = as_numpy(_bounce_buffer(tensor, context).copy_(tensor)) if array is None else array
            copy_into(out[part.within(box)], source)

    def write(self, box: Box, values: Array, context: Context) -> None:
        for part, tensor, array in self._under(box):
            buffer = _bounce_buffer(tensor, context) if array is None else tensor
            copy_into(as_numpy(buffer) if array is None else array, values[part.within(box)])
            if array is None:
                tensor.copy_(buffer)


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and not tensor.is_conj() and not tensor.is_neg()


def _bounce_buffer(like: torch.Tensor, context: Context) -> torch.Tensor:
    """One block of pinned memory for each reader, through which a GPU tensor passes."""

    def allocate(size: int) -> Array:
        return torch.empty(max(size, context.block_bytes), dtype=torch.uint8, pin_memory=like.is_cuda).numpy()

    memory = context.buffers.pinned(like.numel() * like.element_size(), allocate)
    return torch.from_numpy(memory).view(like.dtype).view(like.shape)
