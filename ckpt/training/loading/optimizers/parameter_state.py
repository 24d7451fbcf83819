"""Restores the `state` of an optimizer's state dict, parameter by parameter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ckpt.core.notes import Note
from ckpt.tables.classify import is_fused_state
from ckpt.training.capture.nodes import Branch, Node, OptimizerBranch, TensorLeaf
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.loading.optimizers.saved import SavedOptimizer, SavedParameter
from ckpt.training.loading.optimizers.stand_ins import with_stand_in
from ckpt.training.loading.place import ABSENT, Place
from ckpt.training.loading.restorer import Restorer
from ckpt.training.loading.saved_state import SavedNode
from ckpt.training.loading.tensors import fill_fixed, fill_new

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
# In torch's own optimizers these have the shape of their parameter.
_ELEMENT_WISE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum")


def lazy_adam_keys(branch: OptimizerBranch) -> dict[str, tuple[LiveParameter, str]]:
    """Returns the state that a fresh Adam would make for each table, with its parameter and name, by key.

    A table that was saved on a fused kernel is converted to that.
    """
    keys = {}
    by_parameter = branch.value["state"]
    for parameter in branch.optimizer.parameters.values():
        is_keyed_adam = branch.optimizer.is_keyed and isinstance(parameter.stepped_by, torch.optim.Adam)
        is_matrix = len(parameter.shape or ()) == 2 and not parameter.has_no_shard
        if is_keyed_adam and is_matrix and not by_parameter.get(parameter.id):
            for name in _ADAM_STATE:
                keys[f"{branch.key}.state.{parameter.id}.{name}"] = (parameter, name)
    return keys


class ParameterStates:
    """Rebuilds each live parameter's state from that of the saved parameter that it is matched with."""

    def __init__(self, restorer: Restorer, branch: OptimizerBranch, saved: SavedOptimizer, place: Place) -> None:
        self._restorer = restorer
        self._key = branch.key
        self._live = branch.optimizer
        self._saved = saved
        self._place = place
        self._own_state = branch.value["state"]
        self._states = _children(branch.children["state"])

    def rebuild(self) -> dict[Any, Any]:
        """Returns the `state` of the state dict to load."""
        by_parameter = {}
        for text, parameter in self._live.parameters.items():
            if parameter.is_local and not parameter.has_no_shard:
                by_parameter[parameter.id] = self._state_of(parameter, self._states.get(text))
            elif parameter.has_no_shard and self._live.optimizer is None:  # the caller's own load will count it
                by_parameter[parameter.id] = self._own_state[parameter.id]
        by_parameter.update(self._unmatched_state())
        return {name: state for name, state in by_parameter.items() if state is not ABSENT}

    def _unmatched_state(self) -> dict[Any, Any]:
        """Returns what belongs to no parameter. Or, if nothing lists the parameters, to one without state so far."""
        lists_parameters = bool(self._live.groups) or self._live.is_keyed
        known = {match.id for match in self._saved.matches.values()}
        if lists_parameters:
            known.update(self._saved.parameter_ids())
        unmatched = {}
        for text, (step, _, node) in self._saved.states.items():
            is_parameter = self._live.is_keyed or text.isdigit() or text in self._saved.settings
            if text in known or (lists_parameters and is_parameter) or _was_fused(node):
                continue
            if _is_warmup_position(node):  # the caller's own load would fail on it
                self._restorer.used.update(leaf.key for leaf in node.leaves)
                message = "a keyed optimizer's state dict has no place for the position of its warm-up"
                self._restorer.notes.append(Note("dropped", self._key, f"{message}; pass the optimizer itself"))
                continue
            live = self._states.get(text)
            place = self._place if live else with_stand_in(self._restorer, node, self._place)
            unmatched[step] = self._restorer.restore(live, node, place)
        return unmatched

    def _state_of(self, parameter: LiveParameter, live: Node | None) -> Any:
        """Returns one parameter's state, or ABSENT if it had none when it was saved."""
        restorer = self._restorer
        match = self._saved.matches.get(parameter)
        saved = self._saved.states[match.id].node if match and match.id in self._saved.states else None
        if self._stays_fresh(parameter, match, saved):
            restorer.used.update(leaf.key for leaf in (saved.leaves if saved else ()))
            restorer.left_out.append(f"{self._key}.state.{parameter.name or parameter.id}")
            return live.value if live else ABSENT
        # A name means the same on every rank, and so does a position unless the ranks have saved different things.
        or_any = not match or (match.ranks is None and not self._saved.differs_by_rank)
        place = replace(self._place, ranks=match.ranks if match else None, or_any=or_any, parameter=parameter)
        converted = self._converted_state(parameter, live, place)
        if converted:
            return self._with_the_rest(converted, live, saved, place)
        is_fused = parameter.is_fused or (live is not None and any(map(_is_fused_leaf, live.walk())))
        if saved is None and self._saved.settings and self._live.is_keyed and parameter.shape == (0,):
            return ABSENT  # WarmupOptimizer keeps its position under an empty parameter, from the first step on
        if saved is None:
            if live and (not match or is_fused or restorer.has_no_source(parameter.key)):
                restorer.mark_missing(live)
                return live.value
            if not match and self._live.groups:
                restorer.missing.append(f"{self._key}.state.{parameter.name or parameter.id}")
            return ABSENT
        if is_fused:
            return self._with_the_rest({}, live, saved, place)
        if parameter.weight is None and live is None:
            place = with_stand_in(restorer, saved, place)
        self._check_shapes(parameter, live, saved, place)
        return restorer.rebuild(live, saved, place)

    def _stays_fresh(self, parameter: LiveParameter, match: SavedParameter | None, saved: SavedNode | None) -> bool:
        """Whether a warm start leaves out the parameter, or all the state that was saved for it."""
        warm_start = self._restorer.warm_start
        if warm_start.leaves_out_state_of(parameter):
            return True
        saved_id = match.id if match else parameter.name or parameter.id
        return saved is None and warm_start.leaves_out(f"{self._key}.state.{saved_id}")

    def _converted_state(self, parameter: LiveParameter, live: Node | None, place: Place) -> dict[str, Any]:
        """Returns what `adapt` has made of a table's state, by name."""
        restorer = self._restorer
        state = {}
        children = _children(live)
        for name, leaf in children.items():
            if isinstance(leaf, TensorLeaf) and restorer.adapted_source(leaf.key):
                state[name] = fill_fixed(restorer, leaf)
        if children:
            return state
        for name in _ADAM_STATE:
            key = f"{self._key}.state.{parameter.id}.{name}"
            source = restorer.adapted_source(key)
            if source:
                restorer.restored += 1
                state[name] = fill_new(restorer, key, source, None, place)
        return state

    def _with_the_rest(self, state: dict[str, Any], live: Node | None, saved: SavedNode | None, place: Place) -> Any:
        """Completes a table's state by name. A fused kernel's has fixed names; a dense optimizer takes any."""
        children = _children(live)
        is_fused = any(map(_is_fused_leaf, children.values()))
        takes_new_names = not is_fused and bool(children or state)
        for step, name, node in saved.children(children) if saved else ():
            takes_it = name is not None or (takes_new_names and not _was_fused(node))
            if takes_it and str(step) not in state:
                value = self._restorer.rebuild(children.get(name or ""), node, place)
                if value is not ABSENT:
                    state[str(step)] = value
        for name, leaf in children.items():
            if name not in state:
                self._restorer.mark_missing(leaf)
                state[name] = leaf.value
        return state if state or live else ABSENT

    def _check_shapes(self, parameter: LiveParameter, live: Node | None, saved: SavedNode, place: Place) -> None:
        """State may have any shape, but torch's own optimizers would fail at their next step."""
        saved_state = self._restorer.saved
        for step, name, node in saved.children(_ELEMENT_WISE):
            leaf = _children(live).get(str(step))
            if isinstance(leaf, TensorLeaf):
                wanted = leaf.tensor.shape
            elif parameter.shape is not None and parameter.is_stepped_by_torch:
                wanted = parameter.shape
            else:
                continue
            key = node.own_leaf
            if name is None or key is None:
                continue
            stored = saved_state.stored_key(key, place.ranks, place.or_any)
            shape = getattr(saved_state.catalog.entries.get(stored or ""), "shape", wanted)
            heights = self._restorer.heights.get(parameter.key)
            if heights and shape[:1] == (heights.saved,):
                shape = (heights.live, *shape[1:])
            if shape != wanted:
                self._restorer.wrong_shape(key, shape, wanted)


def _children(node: Node | None) -> Mapping[str, Node]:
    return node.children if isinstance(node, Branch) else {}


def _is_fused_leaf(node: Node) -> bool:
    return isinstance(node, TensorLeaf) and node.is_sharded and is_fused_state(node.key)


def _is_warmup_position(node: SavedNode) -> bool:
    return [leaf.path for leaf in node.leaves] == [("warmup",)]


def _was_fused(node: SavedNode) -> bool:
    """Whether it is a fused table's state, which a rank has only if it has a shard."""
    return any(is_fused_state(leaf.key) for leaf in node.leaves)
