"""Finds out which state an optimizer keeps, by one step of a second optimizer of its class on a tiny parameter.

Most optimizers make their state only in their first step, so a fresh one does not show what it will need.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ckpt.core.boxes import Shape

_LIBRARIES = ("torch.optim.", "torchrec.optim.")
_OF_THE_DEVICE = ("foreach", "fused", "capturable", "differentiable")  # they choose a kernel, and not the state


class Trial(NamedTuple):
    """The state that an optimizer has made for a parameter of `shape`.

    Attributes:
        state: what it has after a step, by name.
        is_eager: whether its constructor makes state, so that a step may rely on that.
    """

    shape: Shape
    state: Mapping[str, Any]
    is_eager: bool

    def shape_of(self, name: str, parameter: Shape) -> Shape:
        """Returns the shape that one state would have for another parameter."""
        sizes = dict(zip(self.shape, parameter))
        return tuple(sizes.get(size, size) for size in getattr(self.state[name], "shape", ()))


class Trials:
    """The trials of one load. Parameters that are alike share one."""

    def __init__(self) -> None:
        self._trials: dict[tuple[type, str, int], Trial | None] = {}

    def of(self, optimizer: Any, settings: Mapping[str, Any], dimensions: int, in_doubt: bool = False) -> Trial | None:
        """Returns the state that an optimizer keeps under a group's settings, or None if that cannot be tried.

        Args:
            in_doubt: whether it is worth running the step of a user's own optimizer. That happens only in a job of one
                process, since it might wait for other ranks.
        """
        kind = _library_class(optimizer)
        if kind is None and in_doubt and optimizer is not None and _is_alone():
            kind = type(optimizer)
        if kind is None:
            return None
        defaults = getattr(optimizer, "defaults", {})
        chosen = {name: settings.get(name, value) for name, value in defaults.items() if name not in _OF_THE_DEVICE}
        chosen = {name: value for name, value in chosen.items() if not isinstance(value, torch.Tensor)}
        key = (kind, repr({**chosen, "lr": None}), dimensions)
        if key not in self._trials:
            shape = tuple(range(2, 2 + dimensions))
            self._trials[key] = _try(kind, chosen, shape, is_sparse=False) or _try(kind, chosen, shape, is_sparse=True)
        return self._trials[key]


def _library_class(optimizer: Any) -> type | None:
    """Returns the class of torch's or TorchRec's whose step the optimizer makes, if it has no step of its own."""
    step = getattr(type(optimizer), "step", None)
    if not getattr(step, "__module__", "").startswith(_LIBRARIES):
        return None
    return next((kind for kind in type(optimizer).__mro__ if kind.__module__.startswith(_LIBRARIES)), None)


def _is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


def _try(kind: type, settings: Mapping[str, Any], shape: Shape, is_sparse: bool) -> Trial | None:
    weight = torch.nn.Parameter(torch.ones(shape, dtype=torch.float32, device="cpu"))
    gradient = torch.ones_like(weight)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            weight.grad = gradient.to_sparse() if is_sparse else gradient
            arguments = inspect.signature(kind).parameters
            optimizer = kind([weight], **{name: value for name, value in settings.items() if name in arguments})
            optimizer.param_groups[0].update(settings)
            is_eager = bool(optimizer.state.get(weight))
            inspect.unwrap(type(optimizer).step)(optimizer)  # without the hooks that all optimizers share
    except Exception:  # it needs a closure, another optimizer, or other arguments
        return None
    return Trial(shape, dict(optimizer.state.get(weight, {})), is_eager)
