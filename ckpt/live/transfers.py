"""Fits the engine's jobs to the devices that live tensors lie on."""

from collections.abc import Iterable

from ckpt.core.arrays import Array
from ckpt.core.boxes import Box
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.filling import Fill
from ckpt.engine.resources import Resources
from ckpt.live.devices import Device
from ckpt.live.tensors import LiveTensor
from ckpt.transforms.cast import Cast, check_overflows

_CAST_ON_DEVICE = ("float16", "bfloat16", "float32", "float64")  # torch lacks operations for the narrower ones


def devices_of(tensors: Iterable[LiveTensor]) -> set[Device]:
    return {device for tensor in tensors for device in tensor.devices}


def resources_for(devices: Iterable[Device], resources: Resources) -> Resources:
    """Returns the resources with large blocks, in buffers that these devices copy from and to directly."""
    gpu = next((device for device in devices if not device.is_host), None)
    if gpu is None:
        return resources.for_live_tensors(resources.allocate)
    return resources.for_live_tensors(lambda nbytes: gpu.host_memory(nbytes).numpy())


def live_fill(source: LazyTensor, target: LiveTensor) -> Fill:
    """Returns the fill of a target. A GPU does its own casts."""
    if isinstance(source, Cast) and target.is_on_device:
        dtypes = (source.source.dtype, source.dtype)
        if all(dtype.name in _CAST_ON_DEVICE for dtype in dtypes):
            return Fill(source.source, _CastingTarget(source.key, target), target.boxes)
    return Fill(source, target, target.boxes)


class _CastingTarget:
    """Takes values in their saved dtype, and judges those that overflow as `Cast` does."""

    is_on_device = True

    def __init__(self, key: str, target: LiveTensor) -> None:
        self._key = key
        self._target = target

    def view(self, box: Box) -> None:
        return None

    def write(self, box: Box, values: Array, context: Context) -> None:
        if self._target.write_cast(box, values):
            context.stats.add_overflows(self._key, check_overflows(self._key, values, self._target.dtype))
