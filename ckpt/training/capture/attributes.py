"""Finds the modules, optimizers and schedulers behind a Stateful wrapper.

The wrapper's own `state_dict()` and `load_state_dict()` decide what is saved and where it goes. Its attributes only
add what tensors cannot show: kernels, the routing of ids, the names of parameters, and rates.
"""

import collections
import gc
import logging
import threading
import types
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckpt.live.compat.dtensors import local_tensor
from ckpt.live.compat.torch_modules import own_tensors
from ckpt.live.framework import framework
from ckpt.live.shards import is_sharded, local_shards
from ckpt.live.tensors import is_plain_tensor
from ckpt.tables.keys import unwrapped

_MAX_OBJECTS = 10_000
_SHORT = 64  # a longer container is probably data, and is looked into last
_LONGEST = 100_000  # one that is longer than this is data for sure
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_HOLD_NOTHING = (type(None), int, float, str, bytes, type, types.ModuleType, torch.Tensor, logging.Logger)
_NOT_SEARCHED = (types.FrameType, types.GeneratorType, types.BuiltinFunctionType, threading.Thread, BaseException)


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class Attributes:
    """The objects that a Stateful holds, directly or in containers and other objects, such as a trainer.

    Attributes:
        has_wrapper: False for the state dicts that the caller has put into the state, which no object is behind.
        has_stopped_short: whether the search has ended at its limit.
    """

    def __init__(self, stateful: object) -> None:
        self.has_wrapper = stateful is not None
        self.has_stopped_short = False
        self._modules: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._schedulers: list[Any] = []
        self._by_memory: dict[tuple[str, int], nn.Module] | None = None
        self._returned: list[tuple[Optimizer, list[Any]]] = []  # each optimizer with the parts of its state dict
        self._collect(stateful)
        fused = (getattr(module, "fused_optimizer", None) for module in self._modules)
        self._optimizers += [optimizer for optimizer in fused if optimizer is not None and framework().keyed(optimizer)]

    def _collect(self, stateful: object) -> None:
        """Goes breadth first, so that the limit cuts off only what is far away or lies in a long container."""
        near = collections.deque([stateful])
        far: collections.deque[object] = collections.deque()
        seen: set[int] = set()
        while (near or far) and len(seen) < _MAX_OBJECTS:
            value = (near or far).popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, nn.Module):
                self._modules.append(value)
            elif isinstance(value, Optimizer):
                self._optimizers.append(value)
            elif isinstance(value, LRScheduler):
                self._schedulers.append(value)
            else:
                held = _held_by(value)
                for item in held:
                    is_near = len(held) <= _SHORT or isinstance(item, (nn.Module, Optimizer, LRScheduler))
                    (near if is_near else far).append(item)
        self.has_stopped_short = bool(near or far)

    def require_whole_tables(self) -> None:
        """Refuses tables in the middle of a step. A `state_dict()` would flush their caches, which may be freed."""
        for module in self._modules:
            framework().tables_in(module)

    @contextmanager
    def asking_for_state(self) -> Iterator[None]:
        """Encloses the Stateful's `state_dict()`, and notes which optimizer returns what.

        The state dicts of two fresh optimizers may look the same.
        """
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                keyed = framework().keyed(optimizer)
                if keyed:
                    stack.enter_context(keyed.without_unowned_state())
                stack.enter_context(self._watching(optimizer))
            yield

    @contextmanager
    def _watching(self, optimizer: Optimizer) -> Iterator[None]:
        """Shadows the method, since keyed optimizers run no hooks."""
        method = optimizer.state_dict
        own = vars(optimizer)
        was_shadowed = "state_dict" in own

        def state_dict(*args: Any, **kwargs: Any) -> Any:
            state = method(*args, **kwargs)
            self._returned.append((optimizer, _parts(state) if isinstance(state, Mapping) else []))
            return state

        own["state_dict"] = state_dict
        try:
            yield
        finally:
            del own["state_dict"]
            if was_shadowed:
                own["state_dict"] = method

    def asked_optimizers(self) -> list[Optimizer]:
        """Returns the optimizers whose `state_dict()` the Stateful has called."""
        return [optimizer for optimizer, _ in self._returned]

    def find_module(self, state: Mapping[Any, Any]) -> nn.Module | None:
        """Returns the module that has one of these tensors in the same memory, under the same name."""
        if self._by_memory is None:
            self._by_memory = {}
            for module in self._modules:
                self._by_memory.update(dict.fromkeys(_memory_of(module), module))
        for name, value in state.items() if self._by_memory else ():
            holder = self._by_memory.get((unwrapped(str(name)), _address(value)))
            if holder is not None:
                return holder
        return None

    def take_optimizer(self, state: Mapping[str, Any]) -> Optimizer | None:
        """Returns the optimizer that this is the state dict of, unless that is in doubt. None is returned twice."""
        optimizer = self._returner_of(state) or self._only_fit(state)
        if optimizer is not None:
            self._optimizers.remove(optimizer)
        return optimizer

    def _returner_of(self, state: Mapping[str, Any]) -> Optimizer | None:
        """An optimizer returns later than those that it wraps."""
        wanted = list(map(id, _parts(state)))
        returners = [optimizer for optimizer, parts in self._returned if list(map(id, parts)) == wanted]
        untaken = [optimizer for optimizer in returners if optimizer in self._optimizers]
        return untaken[-1] if untaken else None

    def _only_fit(self, state: Mapping[str, Any]) -> Optimizer | None:
        """Of a combined optimizer and one of its parts, the former comes first."""
        fitting = [optimizer for optimizer in self._optimizers if _fits(optimizer, state)]
        addresses = _addresses(state["state"])
        sharing = [optimizer for optimizer in fitting if addresses and addresses <= _addresses(optimizer.state)]
        if sharing:
            return sharing[0]
        sizes = {len(_weights(optimizer)) for optimizer in fitting}
        return fitting[0] if fitting and len(sizes) == len(fitting) else None

    def take_scheduler(self, state: Mapping[str, Any]) -> Any:
        """A scheduler's state dict is its attributes, so the two share their lists."""
        for scheduler in self._schedulers:
            if any(state[name] is vars(scheduler).get(name) for name in ("_last_lr", "base_lrs") if name in state):
                return scheduler
        return None


def _parts(state: Mapping[str, Any]) -> list[Any]:
    """Returns the objects by which a state dict is known again. `get_state_dict` makes a new one of the same groups."""
    return list(state.get("param_groups") or [state.get("state")])


def _held_by(value: object) -> list[object]:
    """Returns what an object refers to, in attributes, slots, items or closures, and what may hold others in turn."""
    if isinstance(value, _CONTAINERS) and len(value) > _LONGEST:
        return []
    if isinstance(value, types.FunctionType):  # its globals would lead to everything
        held = [*(value.__closure__ or ()), value.__defaults__]
    elif isinstance(value, weakref.ref):
        held = [value()]
    elif isinstance(value, _NOT_SEARCHED):
        held = []
    else:
        held = gc.get_referents(value)
    return [item for item in held if not issubclass(type(item), _HOLD_NOTHING)]


def _memory_of(module: nn.Module) -> list[tuple[str, int]]:
    """Returns the name and address of each of a module's tensors."""
    found = [(unwrapped(name), _address(tensor)) for name, tensor in own_tensors(module)]
    for name, table in framework().tables_in(module).items():
        found += [(unwrapped(name), shard.tensor.data_ptr()) for shard in table.local_shards]
    return [(name, address) for name, address in found if address]


def _address(value: object) -> int:
    if not isinstance(value, torch.Tensor):
        return 0
    if isinstance(value, DTensor) and is_plain_tensor(local_tensor(value)):
        return local_tensor(value).data_ptr()
    if is_plain_tensor(value):
        return value.data_ptr()
    shards = local_shards(value) if is_sharded(value) else []
    return shards[0].tensor.data_ptr() if shards else 0


def _addresses(by_parameter: Mapping[Any, Any]) -> set[int]:
    states = (state for state in by_parameter.values() if isinstance(state, Mapping))
    return {_address(value) for state in states for value in state.values()} - {0}


def _weights(optimizer: Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _fits(optimizer: Optimizer, state: Mapping[str, Any]) -> bool:
    groups = state.get("param_groups", ())
    keyed = framework().keyed(optimizer)
    if keyed is None:
        return [len(group["params"]) for group in groups] == [len(group["params"]) for group in optimizer.param_groups]
    if keyed.names_with_state() and not state["state"]:
        return False
    names = set(state["state"]).union(*(group["params"] for group in groups))
    return names <= set(keyed.optimizer.params)
