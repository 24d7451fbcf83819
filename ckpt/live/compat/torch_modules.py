"""What `nn.Module` keeps private: a module's own tensors, and its load hooks."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor

from ckpt.core.private import require_attributes
from ckpt.live.framework import framework
from ckpt.tables.keys import unwrapped

EXTRA_STATE = "_extra_state"  # the last step of the key under which `get_extra_state()` is saved
_PRIVATE = ("_modules", "_parameters", "_buffers", "_load_from_state_dict", "_load_state_dict_pre_hooks")

# The hooks of these packages only fill in or convert entries, whose keys and shapes can still be checked beforehand.
_PREDICTABLE = (
    "torch.nn.modules.module.",
    "torch.nn.modules.batchnorm.",
    "torch.nn.modules.instancenorm.",
    "torch.distributed.",
    "torchrec.",
    "fbgemm_gpu.",
    "ckpt.",
)


def walk(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields every module under each of its key prefixes. Wrappers override `named_modules`, each in its own way."""
    require_attributes(model, *_PRIVATE, feature="Saving or loading a module", library="torch")
    return _walk(model, "")


def _walk(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def own_parameters(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each parameter under each of its names. Wrappers override `named_parameters`, and leave some out."""
    for prefix, module in walk(model):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield prefix + name, parameter


def own_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the `own_parameters`, and then the buffers."""
    yield from own_parameters(model)
    for prefix, module in walk(model):
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield prefix + name, buffer


def prefixes_with_load_hooks(model: nn.Module) -> list[str]:
    """Returns the key prefix of each module that may rename, resize or convert what it is given to load."""
    prefixes = []
    for prefix, module in walk(model):
        hooks: list[Any] = [module._load_from_state_dict, *module._load_state_dict_pre_hooks.values()]
        if not prefix:  # torch calls this method only on the outermost module
            hooks.append(module.load_state_dict)
        if not all(map(_is_predictable, hooks)):
            prefixes.append(prefix)
    return prefixes


def _without_stray_shards(model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Leaves out the ShardedTensors that no hook unwraps, such as ITEP's. They are filled, and torch fails on them."""
    hooked = []
    for prefix, module in walk(model):
        has_own_method = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
        if has_own_method or module._load_state_dict_pre_hooks:
            hooked.append(unwrapped(prefix))
    kept: Any = copy.copy(state)
    for name, value in state.items():
        if isinstance(value, ShardedTensor) and not unwrapped(name).startswith(tuple(hooked)):
            del kept[name]
    return kept  # type: ignore[no-any-return]


def _is_predictable(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)
    while isinstance(hook, functools.partial):
        hook = hook.func
    return f"{getattr(hook, '__module__', '')}.".startswith(_PREDICTABLE)


def load_module(model: nn.Module, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Loads a state dict that lacks the sharded tables, and returns the missing and the unexpected keys."""
    with framework().loading(model) as loader:
        result = loader.load_state_dict(_without_stray_shards(model, state), strict=False)
    return list(getattr(result, "missing_keys", ())), list(getattr(result, "unexpected_keys", ()))
