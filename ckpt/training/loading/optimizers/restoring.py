"""Restores an optimizer's state dict, and sees to it that the optimizer gets it."""

from __future__ import annotations

from typing import Any

import torch

from ckpt.core.notes import Note
from ckpt.live.compat import zero
from ckpt.live.compat.exact_state import ExactState
from ckpt.training.capture.nodes import OptimizerBranch, Owner
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.loading.optimizers.keyed import KeyedState
from ckpt.training.loading.optimizers.param_groups import keyed_groups, param_groups
from ckpt.training.loading.optimizers.parameter_state import ParameterStates, lazy_adam_keys
from ckpt.training.loading.optimizers.saved import PARTS, SavedOptimizer
from ckpt.training.loading.own_containers import replace_contents
from ckpt.training.loading.phases import Phase
from ckpt.training.loading.place import ABSENT, Place
from ckpt.training.loading.restorer import Restorer
from ckpt.training.loading.saved_state import SavedNode


def restore_optimizer(restorer: Restorer, node: Owner | OptimizerBranch, saved: SavedNode | None, place: Place) -> Any:
    """Returns the optimizer, which will be loaded; or the state dict for whoever will load it."""
    branch = node.state if isinstance(node, Owner) else node
    assert isinstance(branch, OptimizerBranch)
    live = branch.optimizer
    saved_optimizer = SavedOptimizer(restorer, branch.key, saved, live)
    if not saved_optimizer.exists and not _has_converted_state(restorer, branch):
        _mark_never_saved(restorer, branch)
        return node.value

    place = Place(is_flexible=True, is_owned=isinstance(node, Owner) or place.is_owned)
    state_dict = _other_entries(restorer, branch, saved, place)
    state_dict["state"] = ParameterStates(restorer, branch, saved_optimizer, place).rebuild()
    if "param_groups" in branch.value:
        state_dict["param_groups"] = param_groups(restorer, branch, saved_optimizer)
    elif not live.is_keyed:
        _note_lost_rates(restorer, branch, saved_optimizer)

    if live.is_keyed:
        _note_hidden_state(restorer, branch, saved_optimizer)
        _load_keyed(restorer, node, KeyedState(live, state_dict, keyed_groups(restorer, live, saved_optimizer)))
    elif live.optimizer is not None:
        _load_plain(restorer, node, live.optimizer, state_dict)
    if isinstance(node, Owner):
        return node.value
    return state_dict if place.is_owned else replace_contents(restorer, branch, state_dict)


def _load_keyed(restorer: Restorer, node: Owner | OptimizerBranch, keyed: KeyedState) -> None:
    if isinstance(node, Owner):
        restorer.later(Phase.OPTIMIZERS, node.key, keyed.load)
    else:  # the wrapper calls `load_state_dict`, which needs the state to exist and may reset the rates
        restorer.later(Phase.OPTIMIZERS, node.key, keyed.prepare)
        restorer.later(Phase.AFTER_STATEFULS, node.key, keyed.complete)


def _load_plain(restorer: Restorer, node: Owner | OptimizerBranch, optimizer: Any, state_dict: dict[str, Any]) -> None:
    exact = ExactState(optimizer)
    restorer.later(Phase.OPTIMIZERS, node.key, exact.register)
    if isinstance(node, Owner) and zero.is_zero(optimizer):
        restorer.later(Phase.OPTIMIZERS, node.key, zero.load, optimizer, state_dict)
    elif isinstance(node, Owner):
        restorer.later(Phase.OPTIMIZERS, node.key, optimizer.load_state_dict, state_dict)
    restorer.later(Phase.AFTER_STATEFULS, node.key, exact.remove)


def _has_converted_state(restorer: Restorer, branch: OptimizerBranch) -> bool:
    """Whether `adapt` has found state for one of its tables, which may have been saved under another optimizer."""
    keys = [node.key for node in branch.walk()]
    keys += lazy_adam_keys(branch)
    return any(map(restorer.adapted_source, keys))


def _mark_never_saved(restorer: Restorer, branch: OptimizerBranch) -> None:
    count = len(restorer.missing)
    restorer.mark_missing(branch)
    # Stock DCP writes no key at all for a keyed optimizer that keeps no state.
    may_be_stateless = all(map(_keeps_no_state, branch.optimizer.parameters.values()))
    if count == len(restorer.missing) and (restorer.records_empty_dicts or not may_be_stateless):
        restorer.missing.append(branch.key)


def _keeps_no_state(parameter: LiveParameter) -> bool:
    optimizer = parameter.stepped_by
    if isinstance(optimizer, torch.optim.SGD):
        return not optimizer.defaults.get("momentum")
    return optimizer is None or (parameter.owner is not None and parameter.owner.is_fused)


def _other_entries(
    restorer: Restorer, branch: OptimizerBranch, saved: SavedNode | None, place: Place
) -> dict[str, Any]:
    """Returns what a subclass or a hook has added to the state dict."""
    live = branch.children
    entries = {}
    for step, name, node in saved.children({*live, *PARTS}) if saved else ():
        if name is None:
            entries[str(step)] = restorer.restore(None, node, place)
        elif name not in PARTS:
            entries[name] = restorer.restore(live[name], node, place)
    for name, child in live.items():
        if name not in entries and name not in PARTS:
            entries[name] = restorer.restore(child, None, place)
    return {name: value for name, value in entries.items() if value is not ABSENT}


def _note_hidden_state(restorer: Restorer, branch: OptimizerBranch, saved: SavedOptimizer) -> None:
    """What a keyed optimizer's state dict leaves out is saved only if the optimizer itself was handed over."""
    if saved.settings:
        return
    keyed = branch.optimizer.keyed
    assert keyed
    if keyed.hides_position():
        message = "it was saved as a state dict, which lacks the position of its warm-up; that starts again"
        restorer.notes.append(Note("unchecked", branch.key, message))
    if keyed.hides_inner_entries():
        message = "it was saved as a state dict, which lacks the wrapped optimizer's own entries; they stay as they are"
        restorer.notes.append(Note("unchecked", branch.key, message))


def _note_lost_rates(restorer: Restorer, branch: OptimizerBranch, saved: SavedOptimizer) -> None:
    if any("initial_lr" in settings.get("group", ()) for settings in saved.settings.values()):
        message = "its scheduled rates were saved, but a keyed optimizer's state dict has no place for them"
        restorer.notes.append(Note("dropped", branch.key, f"{message}; pass the optimizer itself"))
