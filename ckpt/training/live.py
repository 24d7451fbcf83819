"""A job's state, flattened to the keys that `dcp.save` would give it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.types import ShardingStrategy
from torchrec.optim.keyed import KeyedOptimizer

from ckpt.core.catalog import KeyPath, key_of
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.formats.codecs.trees import IntKey
from ckpt.state.compat.collisions import Routing, collision_modules, forget_history, routing_of
from ckpt.state.compat.tables import is_collection, key_value_tables, load_without_tables, sharding_strategy
from ckpt.state.layouts import layout_name
from ckpt.state.models import tables_by_key, walk
from ckpt.state.plans import table_sharding
from ckpt.state.shards import LocalShard, ShardedTable, topology_of
from ckpt.state.tensors import LiveTensor
from ckpt.tables.classify import record_for
from ckpt.tables.keys import unwrapped
from ckpt.tables.table import Table
from ckpt.training.optimizers import LiveOptimizer, LiveParameter
from ckpt.training.schedules import fit_schedule


@dataclass
class PerRank:
    """State that is meant to differ between ranks, such as the data position or an RNG's state.

    `value` may be anything that `save` takes as a plain value, or a Stateful. A load under another world size leaves
    it as it is, and names it in the report.
    """

    value: Any


@dataclass
class Slot:
    """A plain value, and the place to put a loaded one."""

    container: Any
    name: Any

    @property
    def value(self) -> Any:
        return self.container[self.name]


def per_rank_key(key: str, rank: int) -> str:
    return f"{key}.rank_{rank}"


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class LiveState:
    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise UsageError(f'The state must be a dict, such as {{"model": model}}, not a {type(state).__name__}.')
        self.paths: dict[str, KeyPath] = {}
        self.tensors: dict[str, LiveTensor] = {}
        self.values: dict[str, Slot] = {}
        self.empty: dict[str, Slot] = {}  # empty dicts, which a load may fill
        self.per_rank: dict[str, PerRank] = {}
        self.tables: dict[str, Table] = {}
        self.optimizers: dict[str, LiveOptimizer] = {}
        self.schedulers: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.routings: dict[str, Routing] = {}  # by the prefix of a managed-collision module's keys
        self.layout = "sharded"
        self.on_loaded: list[Callable[[], object]] = []
        self._by_weight: dict[int, tuple[ShardedTable, Table]] = {}
        self._visit_children((), state)
        for optimizer in self.optimizers.values():  # last, when every table is known
            for parameter in optimizer.parameters:
                self._visit_state(parameter)

    def _visit_children(self, path: KeyPath, container: Any) -> None:
        for name in container if isinstance(container, Mapping) else range(len(container)):
            step = (IntKey if type(name) is int else str)(name) if isinstance(container, Mapping) else name
            self._visit((*path, step), Slot(container, name))

    def _visit(self, path: KeyPath, slot: Slot) -> None:
        value = slot.value
        if isinstance(value, torch.Tensor):
            self.add_tensor(path, LiveTensor.of(key_of(path), value))
        elif isinstance(value, PerRank):
            self.per_rank[self._claim(path)] = value
        elif isinstance(value, nn.Module):
            self._visit_module(path, value)
        elif isinstance(value, torch.optim.Optimizer):
            self._visit_optimizer(path, value)
        elif is_stateful(value):
            self._visit_stateful(path, value)
        elif isinstance(value, Mapping) and not value:
            self.empty[key_of(path)] = slot
        elif _has_structure(value):
            self._visit_children(path, value)
        else:
            self.values[self._claim(path)] = slot

    def _claim(self, path: KeyPath) -> str:
        key = key_of(path)
        if self.paths.setdefault(key, path) is not path:
            raise UsageError(f"Two entries of the state have the key {key!r}. Rename one of them.")
        return key

    def add_tensor(self, path: KeyPath, tensor: LiveTensor) -> None:
        self.tensors[self._claim(path)] = tensor

    def _visit_stateful(self, path: KeyPath, stateful: Any) -> None:
        state = stateful.state_dict()
        if isinstance(stateful, torch.optim.lr_scheduler.LRScheduler):
            self.schedulers[key_of(path)] = stateful, state
        holder = {"state": _own_containers(state)}
        self._visit(path, Slot(holder, "state"))
        self.on_loaded.append(lambda: stateful.load_state_dict(self._fitted(path, holder["state"])))

    def _fitted(self, path: KeyPath, loaded: Any) -> Any:
        scheduler, own = self.schedulers.get(key_of(path), (None, {}))
        if scheduler is None:
            return loaded
        restored = any(o.has_settings for o in self.optimizers.values() if o.shares_groups(scheduler.optimizer))
        return fit_schedule(loaded, own, scheduler.optimizer, restored)

    def _visit_module(self, path: KeyPath, model: nn.Module) -> None:
        _refuse_unsupported(model)
        state = model.state_dict()
        tables = tables_by_key(model, state)
        for name, table in tables.items():
            self._add_table((*path, name), table)
        keys = {unwrapped(name): name for name in state}
        for prefix, module in walk(model):
            self._by_weight.update(
                (id(weight), self._by_weight[id(tables[name])])
                for own, weight in module._parameters.items()
                if (name := keys.get(unwrapped(prefix + own), "")) in tables
            )
            for own_prefix, _, id_map in collision_modules(module):
                self.routings[unwrapped(key_of((*path, prefix + own_prefix)))] = routing_of(id_map)
                self.on_loaded.append(functools.partial(forget_history, id_map))
        # The kernels are filled in place. TorchRec's own load would copy each table once more, if it did not fail.
        rest = copy.copy(state)
        for name in (name for name, table in tables.items() if not table.is_data_parallel):
            del rest[name]
        self._visit_children(path, rest)
        collections = [module for _, module in walk(model) if is_collection(module)]
        self.on_loaded.append(lambda: load_without_tables(model, collections, rest))
        self.on_loaded += [table.purge for table in tables.values()]

    def _add_table(self, path: KeyPath, live: ShardedTable) -> None:
        key, topology = key_of(path), topology_of(live.env, get_local_size(live.env.world_size))
        sharding = table_sharding(live.sharding, topology, live.shape)
        self.tables[key] = Table(key, record_for(key, unwrapped(str(path[-1]))), sharding, topology)
        self._by_weight[id(live)] = live, self.tables[key]
        self.layout = layout_name(None, live)
        if not live.is_data_parallel:
            self.add_tensor(path, LiveTensor(live.dtype, live.shape, live.local_shards))

    def _visit_optimizer(self, path: KeyPath, optimizer: Any) -> None:
        live = self.optimizers[key_of(path)] = LiveOptimizer(path, optimizer)
        if not isinstance(optimizer, KeyedOptimizer):
            self._visit_children((*path, "param_groups"), live.groups)
        self.on_loaded.insert(0, live.loaded)  # before the schedulers, which look at its groups

    def _visit_state(self, parameter: LiveParameter) -> None:
        live, parameter.table = self._by_weight.get(id(parameter.weight), (None, None))
        if live and not live.is_data_parallel and not parameter.is_fused:
            parameter.dense_shards = live
            if not live.local_shards:  # a placeholder, whose state means nothing
                return
        for name in parameter.state:
            self.visit_state_entry(parameter, parameter.state, name)

    def visit_state_entry(self, parameter: LiveParameter, state: dict[str, Any], name: str) -> None:
        path, value, table = (*parameter.path, name), state[name], parameter.dense_shards
        if table and isinstance(value, torch.Tensor) and value.dim() == 2:
            self.add_tensor(path, _spread(key_of(path), value, table))
        else:
            self._visit(path, Slot(state, name))


def _spread(key: str, state: torch.Tensor, table: ShardedTable) -> LiveTensor:
    """On the dense kernel, the optimizer sees a rank's shards as one plain parameter. This puts its state in place."""
    sizes = [shard.box.numel for shard in table.local_shards]
    if sum(sizes) != state.numel():
        raise CheckpointError(f"{key!r} does not line up with its table's shards. Use the fused kernel for the table.")
    parts = zip(table.local_shards, state.detach().view(-1).split(sizes))
    return LiveTensor(state.dtype, table.shape, [LocalShard(box, part.view(box.sizes)) for (box, _), part in parts])


def _has_structure(value: object) -> bool:
    """DCP's rule: dicts are always taken apart, and lists if they hold a dict or a tensor."""
    if isinstance(value, list):
        return any(
            isinstance(item, (torch.Tensor, PerRank)) or is_stateful(item) or _has_structure(item) for item in value
        )
    return isinstance(value, Mapping)


def _own_containers(state: Any) -> Any:
    """A state dict may share its dicts with its object, which must not change before `load_state_dict`."""
    if not isinstance(state, (dict, list)):
        return state
    own = copy.copy(state)
    for name in own if isinstance(own, dict) else range(len(own)):
        own[name] = _own_containers(own[name])
    return own


def _refuse_unsupported(model: nn.Module) -> None:
    for prefix, module in walk(model):
        if is_collection(module) and (names := key_value_tables(module)):
            raise CheckpointError(
                f"Table {unwrapped(prefix + names[0])!r} is a virtual, SSD or dynamic table, which is not supported. "
                "Use torch.distributed.checkpoint for this model."
            )
        if sharding_strategy(module) == ShardingStrategy.FULLY_SHARDED:
            raise CheckpointError(
                f"{unwrapped(prefix).rstrip('.')!r} uses the 2D strategy FULLY_SHARDED, which has not been run with "
                "this library and is refused. Use ShardingStrategy.DEFAULT."
            )
