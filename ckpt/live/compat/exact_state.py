"""Undoes what torch's `Optimizer.load_state_dict` does to the state that it is given.

It casts each tensor to the dtype of its parameter, also float32 moments of bfloat16 weights and integer counts. And it
rebuilds each iterable from a generator, which garbles a string and loses a deque's `maxlen`.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ckpt.core.private import require_attributes

_HOOKS = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")


class ExactState:
    """Load hooks that enclose only torch's own part of a load, so that subclasses and other hooks keep their say."""

    def __init__(self, optimizer: Optimizer) -> None:
        candidates = (optimizer, *vars(optimizer).values())  # a wrapper passes the load on
        self._optimizers = [candidate for candidate in candidates if _takes_hooks(candidate)]
        self._given: dict[int, Mapping[str, Any]] = {}  # by the id of the optimizer that is loading it
        self._handles: list[RemovableHandle] = []

    def register(self) -> None:
        for optimizer in self._optimizers:
            self._handles.append(optimizer.register_load_state_dict_pre_hook(self._remember))
            self._handles.append(optimizer.register_load_state_dict_post_hook(self._put_back, prepend=True))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _remember(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        self._given[id(optimizer)] = state_dict

    def _put_back(self, optimizer: Optimizer) -> None:
        given = self._given.pop(id(optimizer))
        for group, given_group in zip(optimizer.param_groups, given["param_groups"]):
            for weight, given_id in zip(group["params"], given_group["params"]):
                if weight in optimizer.state and given_id in given["state"]:
                    optimizer.state[weight] = _as_given(optimizer.state[weight], given["state"][given_id])


def has_state_dict_hooks(optimizer: object) -> bool:
    """Whether a hook may add to an optimizer's state dict."""
    return _takes_hooks(optimizer) and bool(vars(optimizer)["_optimizer_state_dict_post_hooks"])


def _takes_hooks(optimizer: object) -> bool:
    """Whether it is an optimizer whose `__init__` has called torch's. Those of wrappers often have not."""
    require_attributes(_plain_optimizer(), *_HOOKS, feature="Saving or loading an optimizer", library="torch")
    return isinstance(optimizer, Optimizer) and all(name in vars(optimizer) for name in _HOOKS)


@functools.cache
def _plain_optimizer() -> Optimizer:
    """Returns one that shows what torch's `__init__` gives to every optimizer."""
    return torch.optim.SGD([torch.empty(0, device="cpu")])


def _as_given(loaded: Any, given: Any) -> Any:
    """Returns the given state on the devices of the loaded one, with what `__setstate__` has added to that."""
    if isinstance(loaded, torch.Tensor) and isinstance(given, torch.Tensor):
        return loaded if loaded.dtype == given.dtype else given.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(given, dict):
        for name in loaded.keys() & given.keys():
            if name != "step":  # torch casts it only for the kernels that need that
                loaded[name] = _as_given(loaded[name], given[name])
        if type(given) is dict:
            return loaded
        given.update(loaded)
        return given
    if type(loaded) is not type(given):
        return loaded
    if type(given) in (list, tuple):
        return type(given)(map(_as_given, loaded, given)) if len(loaded) == len(given) else loaded
    return given if isinstance(given, Iterable) else loaded
