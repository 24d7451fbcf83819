"""Finds the weights that hold NaN or infinity, so that a run does not lose its last good step to them."""

from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import nn

from ckpt.core.arrays import Array, is_finite, is_float
from ckpt.engine.writing import Inspect
from ckpt.live.devices import device_of
from ckpt.live.tensors import LiveTensor
from ckpt.tables.classify import is_running_statistic, is_table_key, is_weight_name
from ckpt.training.capture.live_state import LiveState
from ckpt.training.capture.nodes import ModuleBranch, OptimizerBranch, TensorLeaf

_NARROW_BLOCK = 1 << 24  # elements of a dtype that must be widened first


def weight_keys(live: LiveState) -> set[str]:
    """Returns the keys of tables, parameters and running statistics. Other buffers, such as masks, may be infinite."""
    keys = set(live.tables)
    optimized: set[int] = set()
    for optimizer in live.each(OptimizerBranch):
        weights = (parameter.weight for parameter in optimizer.optimizer.parameters.values())
        optimized.update(weight.data_ptr() for weight in weights if type(weight) is nn.Parameter and weight.numel())
    for leaf in live.each(TensorLeaf):
        is_optimized = any(shard.tensor.data_ptr() in optimized for shard in leaf.tensor.local)
        if is_optimized or isinstance(leaf.value, nn.Parameter) or is_table_key(leaf.key):
            keys.add(leaf.key)
    for branch in live.each(ModuleBranch):
        names = branch.parameters
        if branch.module is None:  # a bare state dict does not tell its parameters from its buffers
            names = set(filter(is_weight_name, branch.children))
        names = names.union(filter(is_running_statistic, branch.children))
        keys.update(branch.children[name].key for name in names)
    leaves = live.each(TensorLeaf)
    return {leaf.key for leaf in leaves if leaf.key in keys and is_float(leaf.tensor.dtype)}


class FiniteCheck:
    """Checks one rank's weights where they live.

    A GPU checks its own at once. Those in host memory are checked as they are written, which spares a pass over that
    memory, and keeps the check out of the pause of an asynchronous save.

    Attributes:
        non_finite: the keys that have been found so far.
    """

    def __init__(self, keys: Collection[str]) -> None:
        self.non_finite: set[str] = set()
        self._unchecked = set(keys)

    def check_now(self, tensors: Mapping[str, LiveTensor], also: Collection[str]) -> None:
        """Checks the weights on a device, and `also` those that will not be written whole. The job stands still."""
        verdicts = {}
        for key in self._unchecked:
            shards = [device_of(tensor).on_host(tensor) for _, tensor in tensors[key].local if tensor.numel()]
            if key in also or not any(device_of(shard).is_host for shard in shards):
                verdicts[key] = [verdict for shard in shards for verdict in _verdicts(shard)]
        # Only now does this wait for a device, which has all the work by then.
        self.non_finite.update(key for key, own in verdicts.items() if not all(own))
        self._unchecked -= verdicts.keys()

    def inspectors(self, keys: Mapping[str, str]) -> dict[str, Inspect]:
        """Returns the checks that are left for the writer. `keys` maps what it stores to the keys of the state."""
        return {stored: partial(self._inspect, key) for stored, key in keys.items() if key in self._unchecked}

    def _inspect(self, key: str, values: Array) -> None:
        if key not in self.non_finite and not is_finite(values):
            self.non_finite.add(key)


def _verdicts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns scalars that are all true if the tensor is finite. `isfinite` would take memory for each element."""
    tensor = tensor.detach()
    if tensor.element_size() > 1:
        return [torch.stack(torch.aminmax(tensor)).isfinite().all()]
    return [block.float().isfinite().all() for block in tensor.reshape(-1).split(_NARROW_BLOCK)]
