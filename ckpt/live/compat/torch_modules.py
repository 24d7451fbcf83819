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
_PRIVATE = (
    "_modules",
    "_parameters",
    "_buffers",
    "_load_from_state_dict",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)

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
    return _walk(model, "", checked=set())


def _walk(module: nn.Module, prefix: str, checked: set[type]) -> Iterator[tuple[str, nn.Module]]:
    if type(module) not in checked:
        require_attributes(module, *_PRIVATE, feature="Saving or loading a module", library="torch")
        checked.add(type(module))
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.", checked)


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


def _without_stray_shards(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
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
        filled = _filled_in_place(loader, state)
        rest = _without_stray_shards(model, state)
        for name in filled:
            del rest[name]
        result = loader.load_state_dict(rest, strict=False)
    torch.autograd.graph.increment_version(list(filled.values()))  # as torch's copy would have
    missing = [name for name in getattr(result, "missing_keys", ()) if name not in filled]
    return missing, list(getattr(result, "unexpected_keys", ()))


def _filled_in_place(model: nn.Module, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the tensors that torch would only copy onto themselves, by name. None are, if a hook could miss them.

    For each child of a module, torch goes through all of that module's keys. That takes seconds in a wide model.
    """
    if getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        return {}
    filled = {}
    for prefix, module in walk(model):
        if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
            return {}
        method = module._load_from_state_dict
        if getattr(method, "__func__", None) is nn.Module._load_from_state_dict:
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and _is_same_memory(tensor, state.get(prefix + name)):
                    filled[prefix + name] = tensor
        elif module._modules or not _is_predictable(method):  # a batch norm looks only at its own keys
            return {}
    return filled


def _is_same_memory(own: torch.Tensor, given: object) -> bool:
    if type(own) not in (torch.Tensor, nn.Parameter) or type(given) is not torch.Tensor or own.is_inference():
        return False
    if (own.device, own.dtype, own.layout, given.layout) != (given.device, given.dtype, torch.strided, torch.strided):
        return False
    return (own.data_ptr(), own.shape, own.stride()) == (given.data_ptr(), given.shape, given.stride())
