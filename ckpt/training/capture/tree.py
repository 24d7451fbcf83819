"""Builds the tree of a state. Each `state_dict()` is called once, and nothing is copied."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckpt.core.errors import CheckpointError, UsageError
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import KeyPath, key_of
from ckpt.live.compat.torch_modules import own_parameters, own_tensors
from ckpt.live.framework import framework
from ckpt.live.shards import is_sharded
from ckpt.live.tensors import is_plain_tensor
from ckpt.tables.classify import is_weight_name
from ckpt.tables.keys import paired
from ckpt.training.capture.attributes import Attributes, is_stateful
from ckpt.training.capture.nodes import (
    Branch,
    FlatOptimizerBranch,
    ModuleBranch,
    Node,
    OptimizerBranch,
    Owner,
    PerRankLeaf,
    SchedulerBranch,
    TensorLeaf,
    ValueLeaf,
)
from ckpt.training.capture.optimizers import LiveOptimizer, optimizer_state_dict, with_hidden_state
from ckpt.training.data_position import DataPosition
from ckpt.training.per_rank import PerRank
from ckpt.transforms.keys.containers import has_storable_keys, step_of

_MAX_DEPTH = 90  # below the limit of the readers
_TENSOR_TYPES = (torch.Tensor, nn.Parameter)


class TreeBuilder:
    """Takes one state apart into nodes.

    Args:
        for_save: whether the values of `PerRank`s are wanted.
        is_alone: whether this rank works by itself.

    Attributes:
        notes: one for each state dict whose object would have added to it, and is not known.
    """

    def __init__(self, for_save: bool, is_alone: bool) -> None:
        self.notes: list[Note] = []
        self._for_save = for_save
        self._is_alone = is_alone
        self._failure: CheckpointError | None = None

    def build(self, state: Mapping[str, Any]) -> Branch:
        if not isinstance(state, Mapping):
            raise UsageError(f'The state must be a dict, such as {{"model": model}}, not a {type(state).__name__}.')
        root = self._with_children(Branch((), state), Attributes(None))
        if self._failure:
            raise self._failure
        return root

    def _call(self, path: KeyPath, state_dict: Callable[[], Any]) -> Any:
        """A failure is raised at the end, because the other ranks may be waiting in a later `state_dict()`."""
        try:
            return state_dict()
        except Exception as error:
            cause = error if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
            failure = CheckpointError(f"The state_dict() of {key_of(path)!r} has failed: {cause}")
            failure.__cause__ = error
            self._failure = self._failure or failure
            return None

    def _node(self, path: KeyPath, value: Any, attributes: Attributes) -> Node:
        """`attributes` are those of the Stateful whose state dict this is a part of."""
        if len(path) > _MAX_DEPTH:
            raise UsageError(f"{key_of(path[:4])!r} holds itself, or nests more than {_MAX_DEPTH} levels. Flatten it.")
        if isinstance(value, torch.Tensor):
            if is_sharded(value) or is_plain_tensor(value) or (value.is_meta and type(value) in _TENSOR_TYPES):
                return TensorLeaf(path, value, is_sharded(value))
            return ValueLeaf(path, value)
        if isinstance(value, DataPosition):
            return PerRankLeaf(path, value, self._call(path, value.state_dict) if self._for_save else None)
        if isinstance(value, PerRank):
            has_state_dict = self._for_save and is_stateful(value.value)
            return PerRankLeaf(path, value, self._call(path, value.value.state_dict) if has_state_dict else value.value)
        if is_stateful(value):
            return Owner(path, value, self._state_of(path, value))
        if isinstance(value, Mapping) and has_storable_keys(value):
            branch = self._with_children(_branch_for(path, value, attributes), attributes)
            self.notes += _unowned_notes(branch, attributes)
            return branch
        if _is_taken_apart(value):
            return self._with_children(Branch(path, value), attributes)
        return ValueLeaf(path, value)

    def _state_of(self, path: KeyPath, owner: Any) -> Node:
        attributes = Attributes(owner)
        try:
            attributes.require_whole_tables()
        except CheckpointError as error:
            self._failure = self._failure or error  # raised at the end, as in `_call`
            return ValueLeaf(path, None)
        if isinstance(owner, Optimizer):
            state = self._call(path, lambda: optimizer_state_dict(owner, self._for_save and self._is_alone))
        else:
            with attributes.asking_for_state():
                state = self._call(path, owner.state_dict)
        branch: Branch | None = None
        if isinstance(state, Mapping):
            if isinstance(owner, nn.Module):
                branch = _module_branch(path, state, owner)
            elif isinstance(owner, Optimizer) and isinstance(state.get("state"), Mapping):
                branch = _optimizer_branch(path, state, owner)
            elif isinstance(owner, LRScheduler):
                branch = SchedulerBranch(path, state, scheduler=owner)
        if branch:
            return self._with_children(branch, Attributes(None))
        return self._node(path, state, attributes)

    def _with_children(self, branch: Branch, attributes: Attributes) -> Branch:
        container = branch.value
        is_mapping = isinstance(container, Mapping)
        for name in container if is_mapping else range(len(container)):
            step = step_of(name) if is_mapping else name
            if str(step) in branch.children:
                raise UsageError(f"Two entries of the state have the key {key_of((*branch.path, step))!r}. Rename one.")
            branch.children[str(step)] = self._node((*branch.path, step), container[name], attributes)
            branch.names[str(step)] = name
        return branch


def _is_taken_apart(value: object) -> bool:
    """DCP takes a list apart if it holds a dict or a tensor, and never a tuple. We must, if a pickle would not do."""
    if isinstance(value, list):
        return any(
            isinstance(item, (torch.Tensor, Mapping)) or _is_live(item) or _is_taken_apart(item) for item in value
        )
    return type(value) is tuple and _is_live(value)


def _is_live(value: object) -> bool:
    if isinstance(value, (int, float, str)):
        return False
    if isinstance(value, Mapping):
        return any(map(_is_live, value.values()))
    if isinstance(value, (list, tuple)):
        return any(map(_is_live, value))
    return isinstance(value, PerRank) or is_stateful(value) or is_sharded(value)


def _branch_for(path: KeyPath, state: Mapping[Any, Any], attributes: Attributes) -> Branch:
    """Recognizes the state dict of an optimizer, a scheduler or a module by its shape."""
    if _looks_like_optimizer(state):
        optimizer = attributes.take_optimizer(state)
        if optimizer or not _is_plain_progress(state):
            return _optimizer_branch(path, with_hidden_state(state, optimizer), optimizer)
    if _looks_like_flat_optimizer(state):
        return FlatOptimizerBranch(path, state, optimizers=attributes.asked_optimizers())
    if "last_epoch" in state and ("_last_lr" in state or "base_lrs" in state):
        return SchedulerBranch(path, state, scheduler=attributes.take_scheduler(state))
    module = attributes.find_module(state)
    if module is not None or _looks_like_module(state):
        return _module_branch(path, state, module)
    return Branch(path, state)


def _unowned_notes(branch: Branch, attributes: Attributes) -> list[Note]:
    """Says what is lost of an object if only its state dict is at hand."""
    fix = "Put the object itself into the state"
    if isinstance(branch, OptimizerBranch) and branch.optimizer.optimizer is None and _looks_keyed(branch.value):
        message = "a keyed optimizer's state dict lacks its rates, its warm-up and its kernels' step counts"
        # Behind a wrapper the search has failed, and that is worth a warning. A bare state dict is the caller's choice.
        is_hidden = attributes.has_wrapper and bool(branch.value["state"])
        return [Note("unchecked" if is_hidden else "partial", branch.key, f"{message}. {fix}")]
    lacks_module = isinstance(branch, ModuleBranch) and branch.module is None
    lacks_optimizer = isinstance(branch, OptimizerBranch) and branch.optimizer.optimizer is None
    if attributes.has_stopped_short and (lacks_module or lacks_optimizer):
        message = "its wrapper holds too many objects to find whose it is, so only the state dict counts"
        return [Note("unchecked", branch.key, f"{message}. {fix}")]
    return []


def _looks_keyed(state: Mapping[str, Any]) -> bool:
    names = [str(name) for name in state["state"]]
    return "param_groups" not in state and (not names or any(map(is_weight_name, names)))


def _looks_like_optimizer(state: Mapping[Any, Any]) -> bool:
    by_parameter = state.get("state")
    groups = state.get("param_groups")
    if not isinstance(by_parameter, Mapping) or not has_storable_keys(by_parameter):
        return False
    if isinstance(groups, list):
        return all(isinstance(group, Mapping) and "params" in group for group in groups)
    return len(state) == 1 and all(isinstance(own, Mapping) for own in by_parameter.values())


def _is_plain_progress(state: Mapping[str, Any]) -> bool:
    """Whether a dict that is shaped like a keyed optimizer's has only plain values, as a data loader's may."""
    values = [value for own in state["state"].values() if isinstance(own, Mapping) for value in own.values()]
    return len(state) == 1 and bool(values) and all(isinstance(value, (int, float, str)) for value in values)


def _looks_like_flat_optimizer(state: Mapping[Any, Any]) -> bool:
    if not all(isinstance(name, str) and name.startswith(("state.", "param_groups.")) for name in state):
        return False
    return any(name.startswith("param_groups.") for name in state)


def _looks_like_module(state: Mapping[Any, Any]) -> bool:
    if hasattr(state, "_metadata"):
        return True
    names = (name for name, value in state.items() if isinstance(name, str) and isinstance(value, torch.Tensor))
    return any(name.endswith((".weight", ".bias")) for name in names)


def _module_branch(path: KeyPath, state: Mapping[str, Any], module: nn.Module | None) -> ModuleBranch:
    branch = ModuleBranch(path, state, module=module)
    if module is None:
        return branch
    tables = framework().tables_in(module)
    names = paired([*tables, *dict(own_tensors(module))], map(str, state))
    branch.paths = {name: own for own, name in names.items()}
    branch.tables = {name: tables[own] for name, own in branch.paths.items() if own in tables}
    branch.parameters = {names[own] for own, _ in own_parameters(module) if own in names}
    return branch


def _optimizer_branch(path: KeyPath, state: Mapping[str, Any], optimizer: Optimizer | None) -> OptimizerBranch:
    branch = OptimizerBranch(path, state)
    branch.optimizer = LiveOptimizer(state, optimizer)
    return branch
