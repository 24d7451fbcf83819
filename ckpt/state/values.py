"""Plain values between a live job and their stored form."""

import io
from typing import Any

import torch

from ckpt.core.catalog import Globals, Value
from ckpt.core.context import Context
from ckpt.core.errors import UsageError
from ckpt.core.tensors import LazyTensor
from ckpt.formats.codecs.standins import Device, Size, TorchDType
from ckpt.formats.codecs.trees import map_leaves
from ckpt.formats.torch_save.values import PickledValue
from ckpt.state.tensors import as_torch


def encode(key: str, value: Any, allow: Globals) -> bytes:
    """Reads the result back, so that a save never writes what a load would refuse."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except Exception as error:
        raise UsageError(f"{key!r} cannot be saved: {error}. Give it a state_dict(), or leave it out.") from error
    with Context() as context:
        PickledValue.of_bytes(key, buffer.getvalue()).decode(context.reader, allow)
    return buffer.getvalue()


def decode(value: Value, allow: Globals) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, LazyTensor):
            return as_torch(leaf.numpy(context))
        if isinstance(leaf, Device):
            return torch.device(leaf.type) if leaf.number is None else torch.device(leaf.type, leaf.number)
        if isinstance(leaf, TorchDType):
            return getattr(torch, leaf.name)
        return torch.Size(leaf) if isinstance(leaf, Size) else leaf

    with Context() as context:
        decoded = map_leaves(value.decode(context.reader, allow), convert)
        context.reader.settle()
    return decoded
