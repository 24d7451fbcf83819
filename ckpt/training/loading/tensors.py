"""Decides into which memory each saved tensor goes: that of the live tensor in its place, or new memory."""

from __future__ import annotations

from typing import Any

import torch

from ckpt.core.arrays import DType, is_float
from ckpt.core.boxes import Box
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import MiB
from ckpt.live.shards import is_sharded
from ckpt.live.tables import LocalShard
from ckpt.live.tensors import LiveTensor, as_torch, numpy_dtype, torch_dtype
from ckpt.training.capture.nodes import TensorLeaf
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.fitted import Fitted
from ckpt.training.loading.place import Place
from ckpt.training.loading.targets import Targets
from ckpt.transforms.cast import Cast

LARGE_BYTES = MiB


class TensorRestorer:
    """Chooses the memory for each saved tensor.

    Attributes:
        targets: the tensors that are to be filled, each with its source.
    """

    def __init__(self, fitted: Fitted, findings: Findings) -> None:
        self.targets = Targets()
        self._fitted = fitted
        self._findings = findings

    def fill_fixed(self, leaf: TensorLeaf, in_place: bool = True) -> Any:
        """Returns the tensor that will hold what `adapt` has made for a leaf whose shape and dtype are fixed."""
        source = self._fitted.source(leaf.key)
        if source is None:
            self._findings.missing.append(leaf.key)
            return leaf.value
        self._findings.restored += 1
        heights = self._fitted.heights.get(leaf.key)
        if heights or in_place or leaf.is_sharded:
            self.targets.add(leaf.key, source, heights.saved_part(leaf.tensor) if heights else leaf.tensor)
            return leaf.value
        return self.fill_new(leaf.key, source, leaf, Place())

    def fill_live(self, key: str, source: LazyTensor, leaf: TensorLeaf) -> Any:
        """Returns a live tensor, which will hold what `adapt` has made for it under another key."""
        heights = self._fitted.heights.get(key)
        self.targets.add(leaf.key, source, heights.saved_part(leaf.tensor) if heights else leaf.tensor)
        return leaf.value

    def fill_flexible(self, key: str, source: LazyTensor, leaf: TensorLeaf | None, place: Place) -> Any:
        """Returns the tensor that will hold a saved one, in its saved shape and dtype unless `leaf` is sharded."""
        if place.reads_now:
            return _read(source).to(leaf.value.device if leaf else "cpu")
        heights = self._fitted.heights.get(place.parameter.key) if place.parameter else None
        if heights and source.shape[:1] == (heights.saved,):  # state that is not known to belong to the resized table
            source = heights.fitted(source)
        fits = leaf is not None and (source.shape, source.dtype) == (leaf.tensor.shape, leaf.tensor.dtype)
        if leaf and fits and heights and source.shape[:1] == (heights.live,):
            self.targets.add(leaf.key, source, heights.saved_part(leaf.tensor))
            return leaf.value
        if leaf and leaf.is_sharded:
            return self._fill_sharded(source, leaf)
        if place.parameter and self._follows_cast(key, source, place.parameter):
            source = self._cast(key, source, numpy_dtype(place.parameter.weight.dtype))
        if leaf and self._takes_in_place(source, leaf, place):
            self.targets.add(leaf.key, source, leaf.tensor)
            return leaf.value
        return self.fill_new(key, source, leaf, place)

    def fill_new(self, key: str, source: LazyTensor, like: TensorLeaf | None, place: Place) -> torch.Tensor:
        """Returns a new tensor, which will be filled with the saved values in their own dtype."""
        parameter = place.parameter
        dtype = torch_dtype(source.dtype)
        if parameter and parameter.dense_table and source.shape == parameter.shape:
            tensor = torch.empty(parameter.weight.shape, dtype=dtype, device=parameter.weight.device)
            self.targets.add(key, source, parameter.spread(key, tensor))
            return tensor
        if parameter and parameter.shape is not None:
            tensor = _new_state(key, source, parameter)
        else:
            tensor = torch.empty(source.shape, dtype=dtype, device=like.value.device if like else "cpu")
        if is_sharded(tensor):
            target = LiveTensor.of(key, tensor, parameter.local_shapes if parameter else None)
        else:  # it is new, so there is nothing to check
            target = LiveTensor(dtype, source.shape, [LocalShard(Box.whole(source.shape), tensor.detach())])
        self.targets.add(key, source, target)
        if like and like.value.requires_grad and tensor.is_floating_point():
            tensor.requires_grad_()
        return tensor

    def _takes_in_place(self, source: LazyTensor, leaf: TensorLeaf, place: Place) -> bool:
        target = leaf.tensor
        if source.shape != target.shape or source.dtype != target.dtype:
            return False
        if place.is_owned and target.nbytes < LARGE_BYTES:
            return False
        # A fresh object may hold one tensor twice, or a broadcast one, where the saved one had values of its own.
        return leaf.value.is_contiguous() and self.targets.reserve(target)

    def _follows_cast(self, key: str, source: LazyTensor, parameter: LiveParameter) -> bool:
        """Whether optimizer state must take its parameter's dtype, because the parameter was saved in another."""
        if parameter.shape is None or not parameter.weight.dtype.is_floating_point:
            return False
        if not is_float(source.dtype) or torch_dtype(source.dtype) == parameter.weight.dtype:
            return False
        if key.endswith(".step") or (not source.shape and parameter.shape):
            return False
        if parameter.key:
            return parameter.key in self._fitted.cast_keys
        # The model is not being loaded. But torch's own optimizers keep their state in the dtype of its parameter.
        return parameter.is_stepped_by_torch

    def _fill_sharded(self, source: LazyTensor, leaf: TensorLeaf) -> Any:
        target = leaf.tensor
        if source.shape != target.shape:
            self._findings.wrong_shape(leaf.key, source.shape, target.shape)
        elif source.dtype == target.dtype or not target.local:
            self.targets.add(leaf.key, source, target)
        elif is_float(source.dtype) and is_float(target.dtype):
            self.targets.add(leaf.key, self._cast(leaf.key, source, target.dtype), target)
        else:
            problem = f"{leaf.key!r} is {source.dtype} in the checkpoint, which cannot become {target.dtype}"
            self._findings.problems.append(problem)
        return leaf.value

    def _cast(self, key: str, source: LazyTensor, dtype: DType) -> LazyTensor:
        self._findings.notes.append(Note("cast", key, f"from {source.dtype} to {dtype}"))
        return Cast(key, source, dtype)


def _new_state(key: str, source: LazyTensor, parameter: LiveParameter) -> torch.Tensor:
    """Returns empty optimizer state that is sharded as its parameter is, and on its device."""
    weight = parameter.weight
    dtype = torch_dtype(source.dtype)
    if source.shape == parameter.shape and is_sharded(weight):
        return torch.empty_like(weight, dtype=dtype, requires_grad=False)
    if source.shape == parameter.shape:  # with the parameter's strides, which fused kernels need
        return torch.empty_like(weight.detach().as_subclass(torch.Tensor), dtype=dtype)
    defaults = getattr(parameter.stepped_by, "defaults", {})
    counts_on_cpu = key.endswith(".step") and not (defaults.get("fused") or defaults.get("capturable"))
    return torch.empty(source.shape, dtype=dtype, device="cpu" if counts_on_cpu else weight.device)


def _read(source: LazyTensor) -> torch.Tensor:
    with Context() as context:
        values = source.numpy(context)
        context.reader.settle()
    return as_torch(values)
