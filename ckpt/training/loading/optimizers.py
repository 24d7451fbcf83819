"""Restores an optimizer's state dict, parameter by parameter."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torchrec.optim.fused import FusedOptimizer

from ckpt.core.notes import Note
from ckpt.core.tensors import LazyTensor
from ckpt.state.compat import zero
from ckpt.state.compat.optimizers import wrapped_optimizer
from ckpt.state.shards import is_sharded
from ckpt.state.tensors import LiveTensor, torch_dtype
from ckpt.tables.classify import is_fused_state
from ckpt.training.capture.nodes import Branch, Node, OptimizerBranch, Owner, TensorLeaf
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.capture.settings import from_text
from ckpt.training.loading.keyed import KeyedState
from ckpt.training.loading.restorer import ABSENT, Phase, Place, Restorer
from ckpt.training.loading.saved_optimizer import MEMBERS, SavedGroup, SavedOptimizer, SavedParameter, without_members
from ckpt.training.loading.saved_state import SavedNode

ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
# In torch's own optimizers these have the shape of their parameter.
_ELEMENT_WISE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum")


def restore_optimizer(restorer: Restorer, node: Owner | OptimizerBranch, saved: SavedNode | None, place: Place) -> Any:
    branch = node.state if isinstance(node, Owner) else node
    assert isinstance(branch, OptimizerBranch)
    place = Place(is_flexible=True, is_owned=isinstance(node, Owner) or place.is_owned)
    rebuilder = _Rebuilder(restorer, branch, saved, place)
    state_dict = rebuilder.state_dict()
    if state_dict is None:
        return node.value
    live = branch.optimizer
    if live.is_keyed:
        keyed = rebuilder.keyed_state(state_dict)
        if isinstance(node, Owner):
            restorer.later(Phase.OPTIMIZERS, node.key, keyed.load)
        else:  # the wrapper calls `load_state_dict`, which needs the state to exist and may reset the rates
            restorer.later(Phase.OPTIMIZERS, node.key, keyed.prepare)
            restorer.later(Phase.AFTER_STATEFULS, node.key, keyed.complete)
    elif isinstance(node, Owner):
        load = functools.partial(zero.load, node.value) if zero.is_zero(node.value) else node.value.load_state_dict
        restorer.later(Phase.OPTIMIZERS, node.key, load, state_dict)
    if isinstance(node, Owner):
        return node.value
    return state_dict if place.is_owned else restorer.replace_contents(branch, state_dict)


def lazy_adam_keys(branch: OptimizerBranch) -> dict[str, tuple[LiveParameter, str]]:
    """Returns the state that a fresh Adam would make for each table, with its parameter and name, by key.

    A table that was saved on a fused kernel is converted to that.
    """
    keys = {}
    by_parameter = branch.value["state"]
    for parameter in branch.optimizer.parameters.values():
        is_adam = isinstance(wrapped_optimizer(parameter.owner), torch.optim.Adam)
        is_matrix = len(parameter.shape or ()) == 2 and not parameter.has_no_shard
        if is_adam and is_matrix and not by_parameter.get(parameter.id):
            keys.update({f"{branch.key}.state.{parameter.id}.{name}": (parameter, name) for name in ADAM_STATE})
    return keys


class _Rebuilder:
    def __init__(self, restorer: Restorer, branch: OptimizerBranch, saved: SavedNode | None, place: Place) -> None:
        self._restorer = restorer
        self._branch = branch
        self._live = branch.optimizer
        self._saved_node = saved
        self._place = place
        self._saved = SavedOptimizer(restorer, branch.key, saved, self._live, restorer.rank)
        self._matches: dict[LiveParameter, SavedParameter] = {}
        by_parameter = branch.children["state"]
        self._states = by_parameter.children if isinstance(by_parameter, Branch) else {}

    def state_dict(self) -> dict[str, Any] | None:
        """Returns the state dict to load, or None if the checkpoint has nothing for this optimizer."""
        restorer = self._restorer
        keys = [*(node.key for node in self._branch.walk()), *lazy_adam_keys(self._branch)]
        if not self._saved.exists and not any(map(restorer.adapted_source, keys)):
            self._mark_never_saved()
            return None
        self._matches = self._saved.match()
        state_dict = self._other_entries()
        state_dict["state"] = self._by_parameter()
        if "param_groups" in self._branch.value:
            state_dict["param_groups"] = self._param_groups()
        elif not self._live.is_keyed:
            self._note_lost_rates()
        return state_dict

    def _mark_never_saved(self) -> None:
        restorer = self._restorer
        count = len(restorer.missing)
        restorer.mark_missing(self._branch)
        # Stock DCP writes no key at all for a keyed optimizer that keeps no state.
        may_be_stateless = all(map(_keeps_no_state, self._live.parameters.values()))
        if count == len(restorer.missing) and (restorer.records_empty_dicts or not may_be_stateless):
            restorer.missing.append(self._branch.key)

    def _other_entries(self) -> dict[str, Any]:
        """Returns what a subclass or a hook has added to the state dict."""
        live = self._branch.children
        children = self._saved_node.children({*live, "param_groups"}) if self._saved_node else []
        entries = {}
        for step, name, node in children:
            if name not in ("state", "param_groups"):
                entries[step if name is None else name] = self._restorer.restore(
                    live.get(name or ""), node, self._place
                )
        for name, child in live.items():
            if name not in (*entries, "state", "param_groups"):
                entries[name] = self._restorer.restore(child, None, self._place)
        return {str(name): value for name, value in entries.items() if value is not ABSENT}

    def _by_parameter(self) -> dict[Any, Any]:
        by_parameter = {}
        for text, parameter in self._live.parameters.items():
            if parameter.is_local and not parameter.has_no_shard:
                by_parameter[parameter.id] = self._state_of(parameter, self._states.get(text))
        # What is left belongs to no parameter. Or, if nothing lists the parameters, to one without state so far.
        lists_parameters = bool(self._live.groups) or self._live.is_keyed
        known = {saved.id for saved in self._matches.values()}
        if lists_parameters:
            known.update(str(own) for group in self._saved.groups() for own in group["params"])
        for text, (step, _, node) in self._saved.states.items():
            is_parameter = self._live.is_keyed or text.isdigit() or text in self._saved.settings
            if text not in known and not (lists_parameters and is_parameter) and not self._is_fused(node):
                self._refuse_sharded_without_place(node)
                by_parameter[step] = self._restorer.restore(self._states.get(text), node, self._place)
        return {name: state for name, state in by_parameter.items() if state is not ABSENT}

    def _is_fused(self, node: SavedNode) -> bool:
        """Whether it is a fused table's state, which a rank has only if it has a shard."""
        return any(is_fused_state(leaf.key) for leaf in node.leaves)

    def _state_of(self, parameter: LiveParameter, live: Node | None) -> Any:
        """Returns one parameter's state, or ABSENT if it had none when it was saved."""
        restorer = self._restorer
        match = self._matches.get(parameter)
        saved = self._saved.states[match.id].node if match and match.id in self._saved.states else None
        # A name means the same on every rank, and so does a position unless the ranks have saved different things.
        or_any = not match or (match.ranks is None and not self._saved.differs_by_rank)
        allocate = functools.partial(_allocate, parameter)
        place = replace(self._place, ranks=match and match.ranks, or_any=or_any, allocate=allocate)
        converted = self._converted_state(parameter, live, place)
        if converted:
            return self._with_the_rest(converted, live, saved, place)
        if saved is None:
            if live and (not match or parameter.is_fused or any(map(_is_fused_leaf, live.walk()))):
                restorer.mark_missing(live)
                return live.value
            if not match and self._live.groups:
                restorer.missing.append(f"{self._branch.key}.state.{parameter.name or parameter.id}")
            return ABSENT
        if parameter.is_fused or (live and any(map(_is_fused_leaf, live.walk()))):
            return self._with_the_rest({}, live, saved, place)
        if parameter.weight is None and live is None:
            self._refuse_sharded_without_place(saved)
        self._check_shapes(parameter, live, saved, place)
        return restorer.rebuild(live, saved, place)

    def _converted_state(self, parameter: LiveParameter, live: Node | None, place: Place) -> dict[str, Any]:
        """Returns what `adapt` has made of a table's state, by name."""
        restorer = self._restorer
        state = {}
        children = live.children if isinstance(live, Branch) else {}
        for name, leaf in children.items():
            if isinstance(leaf, TensorLeaf) and restorer.adapted_source(leaf.key):
                state[name] = restorer.fill_fixed(leaf)
        for name in () if children else ADAM_STATE:
            key = f"{self._branch.key}.state.{parameter.id}.{name}"
            source = restorer.adapted_source(key)
            if source:
                restorer.restored += 1
                state[name] = restorer.fill_new(key, source, None, place)
        return state

    def _with_the_rest(self, state: dict[str, Any], live: Node | None, saved: SavedNode | None, place: Place) -> Any:
        """Completes a table's state by name. A fused kernel's has fixed names; a dense optimizer takes any."""
        children = live.children if isinstance(live, Branch) else {}
        is_fused = any(map(_is_fused_leaf, children.values()))
        for step, name, node in saved.children(children) if saved else ():
            takes_it = name is not None or not (is_fused or self._is_fused(node) or (not children and not state))
            if takes_it and str(step) not in state:
                leaf = children.get(name or "")
                value = self._restorer.rebuild(leaf, node, place)
                if value is not ABSENT:
                    state[str(step)] = value
        for name, leaf in children.items():
            if name not in state:
                self._restorer.mark_missing(leaf)
                state[name] = leaf.value
        return state if state or live else ABSENT

    def _check_shapes(self, parameter: LiveParameter, live: Node | None, saved: SavedNode, place: Place) -> None:
        """State may have any shape, but torch's own optimizers would fail at their next step."""
        children = live.children if isinstance(live, Branch) else {}
        optimizer = wrapped_optimizer(parameter.owner) if parameter.owner else self._live.optimizer
        is_torch = type(optimizer).__module__.startswith("torch.")
        for step, _, node in saved.children(_ELEMENT_WISE):
            leaf = children.get(str(step))
            wanted = leaf.tensor.shape if isinstance(leaf, TensorLeaf) else parameter.shape if is_torch else None
            key = node.own_leaf if step in _ELEMENT_WISE else None
            stored = self._restorer.saved.stored_key(key, place.ranks, place.or_any) if key else None
            shape = getattr(self._restorer.saved.catalog.entries.get(stored or ""), "shape", None)
            if key and shape is not None and wanted not in (None, shape):
                self._restorer.wrong_shape(key, shape, wanted or ())

    def _refuse_sharded_without_place(self, saved: SavedNode) -> None:
        sharded = [leaf.key for leaf in saved.leaves if leaf.key in self._restorer.saved.catalog.sharded_dense]
        if sharded and self._restorer.has_sharded_parameters:
            self._restorer.problems.append(
                f"{sharded[0]!r} is sharded, and the state dict of a fresh optimizer does not show how. Pass the "
                "optimizer itself, or take its state dict from get_state_dict"
            )

    def _group_for(self, parameters: list[LiveParameter]) -> SavedGroup | None:
        """Returns the saved group of these parameters."""
        found = (self._saved.group_of(parameter, self._matches.get(parameter)) for parameter in parameters)
        if self._live.is_keyed:
            return next(filter(None, found), None)
        groups = list(filter(None, found))
        by_index = {group.position: group for group in groups}
        if len({repr(group.settings) for group in by_index.values()}) > 1:
            self._restorer.problems.append(
                f"the parameters of one group of {self._branch.key!r} were saved in groups with different settings"
            )
        return groups[0] if groups else None

    def _param_groups(self) -> list[dict[str, Any]]:
        restorer = self._restorer
        groups = []
        order = []
        for index, own in enumerate(self._live.groups):
            saved = self._group_for([self._live.parameters[str(member)] for member in own["params"]])
            if not own["params"] and len(self._saved.groups()) == len(self._live.groups):
                saved = SavedGroup(index, without_members(self._saved.groups()[index]))
            if saved is None and own["params"] and not self._saved.has_groups:
                restorer.missing.append(f"{self._branch.key}.param_groups.{index}")
            members = {name: own[name] for name in MEMBERS if name in own}
            settings = without_members(own) if saved is None else saved.settings
            if saved and saved.position is None:  # the manifest leaves out what it cannot hold
                settings = {**without_members(own), **settings}
            groups.append({**_on_own_devices(settings, own), **members})
            order.append(saved.position if saved else None)
        if self._live.optimizer is not None and self._saved.has_groups:
            restorer.group_orders[id(self._live.optimizer)] = order
        return groups

    def _note_lost_rates(self) -> None:
        if any("initial_lr" in settings.get("group", ()) for settings in self._saved.settings.values()):
            message = "its scheduled rates were saved, but a keyed optimizer's state dict has no place for them"
            self._restorer.notes.append(Note("dropped", self._branch.key, f"{message}; pass the optimizer itself"))

    def keyed_state(self, state_dict: dict[str, Any]) -> KeyedState:
        restorer = self._restorer
        keyed = KeyedState(self._live, state_dict)
        for group, parameters in self._live.keyed_groups():
            saved = self._group_for(parameters)
            if saved is None:
                continue
            restorer.restored += 1
            restorer.restored_groups.add(id(group))
            own = [self._saved.settings.get(parameter.name, {}) for parameter in parameters]
            kernel: dict[str, Any] = next((settings["kernel"] for settings in own if "kernel" in settings), {})
            keyed.groups.append((group, saved.settings, parameters[0].owner, kernel))
            for settings in own:
                if "inner" in settings:
                    keyed.inner_entries.append((parameters[0].owner, from_text("", settings["inner"], restorer.allow)))
        return keyed


def _is_fused_leaf(node: Node) -> bool:
    return isinstance(node, TensorLeaf) and node.is_sharded and is_fused_state(node.key)


def _keeps_no_state(parameter: LiveParameter) -> bool:
    optimizer = wrapped_optimizer(parameter.owner)
    if isinstance(optimizer, torch.optim.SGD):
        return not optimizer.defaults.get("momentum")
    return optimizer is None or isinstance(optimizer, FusedOptimizer)


def _on_own_devices(settings: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A rate that is a tensor stays on the device where the job has it."""
    result = dict(settings)
    for name, value in settings.items():
        if isinstance(value, torch.Tensor) and isinstance(own.get(name), torch.Tensor):
            result[name] = value.to(own[name].device)
    return result


def _allocate(parameter: LiveParameter, key: str, source: LazyTensor) -> tuple[torch.Tensor, LiveTensor] | None:
    """Makes state that is sharded as its parameter is, and on its device, in the dtype in which it was saved."""
    weight = parameter.weight
    if weight is None or parameter.shape is None:
        return None
    dtype = torch_dtype(source.dtype)
    if source.shape == parameter.shape and parameter.dense_table:
        tensor = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        return tensor, parameter.spread(key, tensor)
    if source.shape == parameter.shape and is_sharded(weight):
        tensor = torch.empty_like(weight, dtype=dtype, requires_grad=False)
    elif source.shape == parameter.shape:  # with the parameter's strides, which fused kernels need
        tensor = torch.empty_like(weight.detach().as_subclass(torch.Tensor), dtype=dtype)
    else:
        defaults = getattr(wrapped_optimizer(parameter.owner), "defaults", {})
        counts_on_cpu = key.endswith(".step") and not (defaults.get("fused") or defaults.get("capturable"))
        tensor = torch.empty(source.shape, dtype=dtype, device="cpu" if counts_on_cpu else weight.device)
    return tensor, LiveTensor.of(key, tensor)
