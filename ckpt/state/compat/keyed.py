"""TorchRec's keyed and fused optimizers."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torchrec.distributed import batched_embedding_kernel
from torchrec.modules import fused_embedding_modules
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from ckpt.core.private import require_attributes
from ckpt.live.compat.exact_state import has_state_dict_hooks
from ckpt.live.keyed import Keyed

_WRAPPERS = (KeyedOptimizerWrapper, OptimizerWrapper)
_ON_A_KERNEL = (batched_embedding_kernel.EmbeddingFusedOptimizer, fused_embedding_modules.EmbeddingFusedOptimizer)
_FEATURE = "Saving or loading a keyed optimizer"


class TorchRecKeyed(Keyed):
    """One of TorchRec's `KeyedOptimizer`s."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        if isinstance(optimizer, _WRAPPERS):
            require_attributes(optimizer, "_optimizer", feature=_FEATURE, library="TorchRec")
        if isinstance(optimizer, _ON_A_KERNEL):
            require_attributes(optimizer, "_emb_module", feature=_FEATURE, library="TorchRec")
        self._kernel = _kernel_of(optimizer)

    @property
    def is_fused(self) -> bool:
        return isinstance(self.optimizer, FusedOptimizer)

    @property
    def stepped_by(self) -> Any:
        return getattr(self.optimizer, "_optimizer", self.optimizer)

    def parts(self, prefix: str = "") -> Iterator[tuple[str, Keyed]]:
        if isinstance(self.optimizer, CombinedOptimizer):
            for name, inner in self.optimizer.optimizers:
                yield from TorchRecKeyed(inner).parts(f"{prefix}{name}." if name else prefix)
            return
        if isinstance(self.optimizer, OptimizerWrapper):
            yield from TorchRecKeyed(self.stepped_by).parts(prefix)
        yield prefix, self

    def names_with_state(self) -> dict[str, Any]:
        if isinstance(self.optimizer, OptimizerWrapper):
            return TorchRecKeyed(self.stepped_by).names_with_state()
        state = self.optimizer.state
        return {name: state[weight] for name, weight in self.optimizer.params.items() if weight in state}

    def hides_position(self) -> bool:
        """Around a CombinedOptimizer, a WarmupOptimizer has a dict of its own, and its state dict is the other's."""
        warmups = (part for _, part in self.parts() if isinstance(part.optimizer, WarmupOptimizer))
        return any(warmup.optimizer.state is not warmup.stepped_by.state for warmup in warmups)

    def inner_entries(self) -> dict[str, Any]:
        if not isinstance(self.optimizer, KeyedOptimizerWrapper) or not _saves_more(self.stepped_by):
            return {}
        entries = _inner_state_dict(self.stepped_by)
        entries.pop("param_groups", None)
        by_parameter = entries.pop("state", {})
        unowned = {name: by_parameter[name] for name in self.unowned_names() if name in by_parameter}
        return {**entries, "state": unowned} if unowned else entries

    def load_inner_entries(self, entries: Mapping[str, Any]) -> None:
        if not isinstance(self.optimizer, KeyedOptimizerWrapper):
            return
        inner = self.stepped_by
        current = _inner_state_dict(inner)
        inner.load_state_dict({**current, **entries, "state": {**current["state"], **entries.get("state", {})}})
        # That call makes new dicts, and the wrappers and schedulers hold the old ones.
        state: Any = self.optimizer.state
        state.update(inner.state)
        inner.state = state
        inner.param_groups = self.optimizer.param_groups

    def kernel_settings(self) -> dict[str, Any]:
        kernel = self._kernel
        if kernel is None:
            return {}
        return {"lr": kernel.get_learning_rate(), "step": int(kernel.iter.item())}

    def max_counter(self) -> float | None:
        if self._kernel is None or not self._kernel._used_rowwise_adagrad_with_counter:
            return None
        return float(self._kernel.max_counter.item())

    def has_renewed_max_counter(self, step: int) -> bool:
        return self._kernel is not None and bool(0 < self._kernel._max_counter_update_freq <= step)

    def restore_kernel(self, settings: Mapping[str, Any]) -> None:
        kernel = self._kernel
        if kernel is None:
            return
        kernel.set_learning_rate(settings.get("lr", self.optimizer.param_groups[0]["lr"]))
        if "step" in settings:  # `set_optimizer_step` misses the copy that a kernel computes with
            kernel.iter.fill_(settings["step"])
            kernel.iter_cpu.fill_(settings["step"])
        if "max_counter" in settings:
            kernel.max_counter.fill_(settings["max_counter"])


def _kernel_of(optimizer: Any) -> Any:
    """Returns FBGEMM's training kernel, or None if the optimizer has none."""
    kernel = getattr(optimizer, "_emb_module", None)
    if not isinstance(kernel, SplitTableBatchedEmbeddingBagsCodegen):
        return None
    feature = "Saving or loading a fused optimizer"
    needed = ("iter", "iter_cpu", "get_learning_rate", "set_learning_rate")
    of_counters = ("_used_rowwise_adagrad_with_counter", "_max_counter_update_freq")
    require_attributes(kernel, *needed, *of_counters, feature=feature, library="FBGEMM")
    if kernel._used_rowwise_adagrad_with_counter:
        require_attributes(kernel, "max_counter", feature=feature, library="FBGEMM")
    return kernel


def _inner_state_dict(inner: Any) -> dict[str, Any]:
    """A WarmupOptimizer keeps its position in the same dict, under a parameter that torch's optimizer would fail on."""
    state = inner.state
    own = {id(weight) for group in inner.param_groups for weight in group["params"]}
    inner.state = copy.copy(state)
    for key in state:
        if isinstance(key, torch.Tensor) and id(key) not in own:
            del inner.state[key]
    try:
        return dict(inner.state_dict())
    finally:
        inner.state = state


def _saves_more(inner: Any) -> bool:
    """Whether a torch optimizer's state dict may have more than its parameters' state and groups."""
    has_own_method = type(inner).state_dict is not torch.optim.Optimizer.state_dict
    has_unowned_state = any(not isinstance(name, torch.Tensor) for name in inner.state)
    return has_own_method or has_unowned_state or has_state_dict_hooks(inner)
