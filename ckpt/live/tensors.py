"""Live torch tensors as sources and targets of the engine."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from ckpt.core.arrays import DTYPE_NAMES, Array, DType, copy_into, dtype_named, rows_as_elements
from ckpt.core.boxes import Box, Shape
from ckpt.core.errors import UsageError
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.live.compat.dtensors import local_tensor, wrapped_shards
from ckpt.live.devices import Device, device_of
from ckpt.live.freed import freed_error, is_freed
from ckpt.live.shards import LocalShapes, is_sharded, local_shards
from ckpt.live.tables import LocalShard

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    """Returns numpy's equal of a torch dtype."""
    if not _is_supported(dtype):
        raise UsageError(f"Tensors of {dtype} are not supported. Convert them to an ordinary dtype.")
    return dtype_named(str(dtype).removeprefix("torch."))


@functools.cache
def _is_supported(dtype: torch.dtype) -> bool:
    return str(dtype).removeprefix("torch.") in DTYPE_NAMES


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    """Returns torch's equal of a numpy dtype."""
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


class _Memory:
    """A CPU tensor's memory as numpy takes it. The array keeps this object, and so the tensor, alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"|V{tensor.element_size()}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
        }


def as_numpy(tensor: torch.Tensor) -> Array:
    """Returns an array in the same memory as a CPU tensor.

    `Tensor.numpy()` lacks some dtypes, and forbids for good that the storage is resized, as observers and FSDP do.
    """
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), numpy_dtype(tensor.dtype))
    return np.asarray(_Memory(tensor)).view(numpy_dtype(tensor.dtype))


def as_torch(array: Array) -> torch.Tensor:
    """Returns a tensor in the same memory, or in a copy if that is read-only, which torch does not know of."""
    if not array.flags.writeable:
        array = array.copy()
    if array.dtype.kind == "c":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(numpy_dtype(_SAME_SIZE[array.itemsize]))).view(torch_dtype(array.dtype))


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the same memory in a dtype that all of torch's operations take, which the newer ones are not."""
    return tensor.view(_SAME_SIZE.get(tensor.element_size(), tensor.dtype))


def is_plain_tensor(value: object) -> bool:
    """Returns whether a value is a tensor that is not sharded, and that `LiveTensor.of` takes."""
    return isinstance(value, torch.Tensor) and not is_sharded(value) and _problem(value) is None


def _problem(tensor: torch.Tensor) -> str | None:
    """Returns why the memory of an unsharded tensor cannot be read or filled, and the fix. None if it can."""
    if torch.nn.parameter.is_lazy(tensor):
        return "belongs to a lazy module, and has no values yet. Run the module once first."
    if tensor.is_nested:
        return "is a nested tensor. Keep the list that its .unbind() gives."
    if tensor.layout != torch.strided:
        return f"is not dense, but {tensor.layout}. Keep its .to_dense()."
    if tensor.is_quantized:
        return "is a quantized tensor. Keep its .dequantize()."
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, a tensor that wraps others. Keep the tensors inside it."
    if tensor.is_meta and tensor.numel() > 0:
        return "is on the meta device, and has no values. Move it to a real device first, as with .to_empty()."
    if not _is_supported(tensor.dtype):
        return f"is of {tensor.dtype}, which is not supported. Keep its .view(torch.uint8)."
    return None


def _check(key: str, tensor: torch.Tensor) -> None:
    problem = _problem(tensor)
    if problem:
        raise UsageError(f"{key!r} {problem}")
    if is_freed(tensor):
        raise freed_error(repr(key))


class LiveTensor(LazyTensor):
    """This rank's part of a tensor. Memory that numpy cannot reach is copied by torch, in one call for each block."""

    is_direct = True

    def __init__(self, dtype: torch.dtype, shape: Shape, local: Sequence[LocalShard]) -> None:
        super().__init__(numpy_dtype(dtype), shape)
        self.local = list(local)

    @functools.cached_property
    def _arrays(self) -> list[Array | None]:
        """The memory of each shard that numpy can reach. A load only looks at most of an optimizer's tensors."""
        return [as_numpy(tensor) if _is_plain_memory(tensor) else None for _, tensor in self.local]

    @staticmethod
    def of(key: str, value: torch.Tensor, local_shapes: LocalShapes | None = None) -> "LiveTensor":
        """Returns this rank's part of a tensor, without a copy. It refuses a tensor that has no plain memory.

        Args:
            key: Names the tensor in errors.
            value: A tensor, a ShardedTensor or a DTensor.
            local_shapes: Each rank's `local_shape(value)`. All ranks need them if any has an `irregular_shape`.
        """
        if type(value) is torch.Tensor:  # most are, and need none of the questions about sharding
            _check(key, value)
            shard = LocalShard.at((0,) * value.dim(), value)
            return LiveTensor(value.dtype, shard.box.sizes, [shard])
        # These come first, because such tensors may not even have a shape or views.
        if not is_sharded(value):
            _check(key, value)
        elif isinstance(value, DTensor) and wrapped_shards(value) is None:
            _check(key, local_tensor(value))
        local = local_shards(value, local_shapes, what=repr(key))
        if is_sharded(value):
            for shard in local:
                _check(key, shard.tensor)
        dtype = local[0].tensor.dtype if local else value.dtype
        return LiveTensor(dtype, tuple(value.size()), local)

    @property
    def boxes(self) -> list[Box]:
        return [shard.box for shard in self.local]

    @property
    def devices(self) -> set[Device]:
        return {device_of(shard.tensor) for shard in self.local}

    @property
    def is_on_device(self) -> bool:
        return not any(device.is_host for device in self.devices)

    def _under(self, box: Box) -> Iterator[tuple[Box, LocalShard, Array | None]]:
        """Yields each local part of a box, with its shard and, if numpy can reach it, its memory."""
        for shard, array in zip(self.local, self._arrays):
            part = shard.box.intersect(box)
            if part:
                yield part, shard, None if array is None else array[part.within(shard.box)]

    def view(self, box: Box) -> Array | None:
        return next((array for part, _, array in self._under(box) if part == box), None)

    def read(self, box: Box, out: Array, context: Context) -> None:
        for part, shard, array in self._under(box):
            if array is not None:
                copy_into(out[part.within(box)], array)
                continue
            with working_on(shard, part) as tensor:
                as_torch(out[part.within(box)]).copy_(tensor)

    def take(self, box: Box, rows: Array, out: Array, context: Context) -> None:
        shard = self.shard_on_device(box)
        if shard is None:
            super().take(box, rows, out, context)
            return
        with working_on(shard, box) as tensor:
            as_torch(out).copy_(as_integers(tensor)[torch.from_numpy(rows).to(tensor.device)].view(tensor.dtype))

    def get(self, box: Box, rows: Array, out: Array) -> None:
        """Fills `out` with what `put` would overwrite."""
        for part, shard, array in self._under(box):
            own_rows, own_out = _rows_in(part, box, rows, out)
            if array is not None:
                source, destination = rows_as_elements(array, own_out)
                destination[...] = source[own_rows]
            elif own_rows.size:
                with working_on(shard, part) as tensor:
                    taken = as_integers(tensor)[torch.from_numpy(own_rows).to(tensor.device)]
                    as_torch(own_out).copy_(taken.view(tensor.dtype))

    def put(self, box: Box, rows: Array, values: Array) -> None:
        """Fills some whole rows of a box, as far as they are local. They are global, and ascend."""
        for part, shard, array in self._under(box):
            own_rows, own_values = _rows_in(part, box, rows, values)
            if array is not None:
                destination, source = rows_as_elements(array, own_values)
                destination[own_rows] = source
            elif own_rows.size:
                with working_on(shard, part) as tensor:
                    uploaded = as_integers(_uploaded(own_values, tensor.device))
                    as_integers(tensor)[torch.from_numpy(own_rows).to(tensor.device)] = uploaded

    def shard_on_device(self, box: Box) -> LocalShard | None:
        """Returns the shard that holds all of a box, if that lies in a GPU's memory with plain values."""
        for part, shard, _ in self._under(box):
            tensor = shard.tensor
            if part == box and not device_of(tensor).is_host and not tensor.is_conj() and not tensor.is_neg():
                return shard
        return None

    def write(self, box: Box, values: Array, context: Context) -> None:
        """Fills the local parts of a box with its values."""
        for part, shard, array in self._under(box):
            if array is not None:
                copy_into(array, values[part.within(box)])
                continue
            with working_on(shard, part) as tensor:
                if values.flags.c_contiguous and part == box:
                    tensor.copy_(as_torch(values))
                else:
                    tensor.copy_(_uploaded(values[part.within(box)], tensor.device))

    def write_cast(self, box: Box, values: Array) -> int:
        """Does what `write` does for floats of another dtype. Returns how many are too large for this one."""
        overflows = 0
        for part, shard, _ in self._under(box):
            with working_on(shard, part) as tensor:
                source = _uploaded(values[part.within(box)], tensor.device)
                tensor.copy_(source)
                overflows += int(torch.count_nonzero(source.isfinite() & ~tensor.isfinite()))
        return overflows


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    return device_of(tensor).is_host and not tensor.is_conj() and not tensor.is_neg()


@contextmanager
def working_on(shard: LocalShard, part: Box) -> Iterator[torch.Tensor]:
    """Yields a part of a shard, for work on this thread's stream."""
    # A tensor that was made in inference mode can be changed only in it, and each thread has its own mode.
    with device_of(shard.tensor).own_stream(), torch.inference_mode(shard.tensor.is_inference()):
        yield shard.tensor[part.within(shard.box)]


def _rows_in(part: Box, box: Box, rows: Array, values: Array) -> tuple[Array, Array]:
    """Returns those of a box's `rows` that lie in a part of it, counted from that part, and their view of `values`."""
    start, stop = np.searchsorted(rows, [part.rows.start, part.rows.stop]).tolist()
    own_rows = rows[start:stop] - part.offsets[0]
    own_values = values[(slice(start, stop), *part.within(box)[1:])]
    return own_rows, own_values


def _uploaded(values: Array, device: torch.device) -> torch.Tensor:
    """Returns the values on a device. Their gaps go along, since torch would close those by a copy on the host."""
    strides = [stride // values.itemsize for stride in values.strides]
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides))
    memory = np.lib.stride_tricks.as_strided(values.view(f"V{values.itemsize}"), (span,), (values.itemsize,))
    return as_torch(memory.view(values.dtype)).to(device).as_strided(values.shape, strides)
