"""The state of TorchRec's keyed optimizers, where their `state_dict` and `load_state_dict` fall short."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torchrec.optim.keyed import KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from ckpt.state.compat.optimizers import optimizer_parts


@contextmanager
def without_unowned_state(optimizer: Any) -> Iterator[None]:
    """Hides the entries of `state` that belong to no parameter, since a keyed optimizer fails on them."""
    hidden = []
    for _, part in optimizer_parts(optimizer):
        for name in _unowned(part.state):
            hidden.append((part.state, name, part.state.pop(name)))
    try:
        yield
    finally:
        for state, name, value in hidden:
            state[name] = value


def _unowned(state: Mapping[Any, Any]) -> list[Any]:
    return [name for name in state if not isinstance(name, torch.Tensor)]


def inner_entries(owner: Any) -> dict[str, Any]:
    """Returns what the torch optimizer in a KeyedOptimizerWrapper saves beside its parameters' state and groups."""
    if not isinstance(owner, KeyedOptimizerWrapper) or not _saves_more(owner._optimizer):
        return {}
    entries = _inner_state_dict(owner._optimizer)
    entries.pop("param_groups", None)
    by_parameter = entries.pop("state", {})
    unowned = {name: by_parameter[name] for name in _unowned(owner.state) if name in by_parameter}
    return {**entries, "state": unowned} if unowned else entries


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


def _saves_more(optimizer: Any) -> bool:
    has_own_method = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
    has_hooks = bool(getattr(optimizer, "_optimizer_state_dict_post_hooks", None))
    return has_own_method or has_hooks or bool(_unowned(optimizer.state))


def load_inner_entries(owner: Any, entries: Mapping[str, Any]) -> None:
    """Hands what `inner_entries` has returned to the torch optimizer's own `load_state_dict`."""
    if not isinstance(owner, KeyedOptimizerWrapper):
        return
    inner = owner._optimizer
    current = _inner_state_dict(inner)
    inner.load_state_dict({**current, **entries, "state": {**current["state"], **entries.get("state", {})}})
    # That call makes new dicts, and the wrappers and schedulers hold the old ones.
    state: Any = owner.state
    state.update(inner.state)
    inner.state = state
    inner.param_groups = owner.param_groups


def drop_state(optimizer: Any, weight: torch.Tensor) -> None:
    """Forgets a parameter's state, also in the wrappers that keep a dict of their own."""
    for _, part in optimizer_parts(optimizer):
        part.state.pop(weight, None)


def hides_position(optimizer: Any) -> bool:
    """Whether it has a WarmupOptimizer whose position its `state_dict()` leaves out, as around a CombinedOptimizer."""
    warmups = (part for _, part in optimizer_parts(optimizer) if isinstance(part, WarmupOptimizer))
    return any(warmup.state is not warmup._optimizer.state for warmup in warmups)


def hides_inner_entries(optimizer: Any) -> bool:
    """Whether it wraps a torch optimizer that saves entries of its own, which its `state_dict()` leaves out."""
    return any(inner_entries(part) for _, part in optimizer_parts(optimizer))


def names_with_state(optimizer: Any) -> dict[str, Any]:
    """Returns the state that the optimizer's `load_state_dict` insists on finding, by the parameter's name."""
    while isinstance(optimizer, OptimizerWrapper):
        optimizer = optimizer._optimizer
    state = optimizer.state
    return {name: state[weight] for name, weight in optimizer.params.items() if weight in state}
