"""Refuses the values that a model cannot be served with, as they are read."""

from torch import nn

from ckpt.core.arrays import Array, is_finite, is_float
from ckpt.core.boxes import Box
from ckpt.core.errors import CheckpointError
from ckpt.core.reading.context import Context
from ckpt.live.tensors import LiveTensor
from ckpt.storage.location import Location
from ckpt.tables.classify import is_running_statistic


def weights_of(model: nn.Module) -> list[str]:
    """Returns the keys of the parameters and running statistics. Other buffers, such as masks, may be infinite."""
    entries = model.state_dict(keep_vars=True)
    return [key for key, value in entries.items() if isinstance(value, nn.Parameter) or is_running_statistic(key)]


def require_finite(key: str, location: Location, values: Array) -> None:
    if is_float(values.dtype) and not is_finite(values):
        raise CheckpointError(f"Cannot serve {location}: {key!r} holds NaN or infinity. Use an earlier checkpoint.")


class FiniteTarget:
    """Checks values on their way to a target."""

    is_on_device = False

    def __init__(self, key: str, location: Location, target: LiveTensor) -> None:
        self._key = key
        self._location = location
        self._target = target

    def view(self, box: Box) -> None:
        return None

    def write(self, box: Box, values: Array, context: Context) -> None:
        require_finite(self._key, self._location, values)
        self._target.write(box, values, context)
