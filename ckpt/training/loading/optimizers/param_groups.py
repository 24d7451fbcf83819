"""Restores an optimizer's parameter groups. Each takes the settings of the group that its parameters were saved in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ckpt.training.capture.nodes import OptimizerBranch
from ckpt.training.capture.optimizers import LiveOptimizer, LiveParameter
from ckpt.training.capture.settings import from_text
from ckpt.training.loading.optimizers.keyed import KeyedGroup
from ckpt.training.loading.optimizers.saved import MEMBERS, SavedGroup, SavedOptimizer, without_members
from ckpt.training.loading.restorer import Restorer


def param_groups(restorer: Restorer, branch: OptimizerBranch, saved: SavedOptimizer) -> list[dict[str, Any]]:
    """Returns the `param_groups` of the state dict to load."""
    live = branch.optimizer
    groups = []
    order = []
    for index, own in enumerate(live.groups):
        parameters = [live.parameters[str(member)] for member in own["params"]]
        group = _saved_group(restorer, branch, saved, parameters)
        if not parameters and len(saved.groups()) == len(live.groups):
            group = SavedGroup(index, without_members(saved.groups()[index]))
        if group is None and parameters and not saved.has_groups:
            is_left_out = restorer.warm_start.leaves_out(f"{branch.key}.param_groups")
            (restorer.left_out if is_left_out else restorer.missing).append(f"{branch.key}.param_groups.{index}")
        members = {name: own[name] for name in MEMBERS if name in own}
        groups.append({**_settings(group, own), **members})
        order.append(group.position if group else None)
    if live.optimizer is not None and saved.has_groups:
        restorer.group_orders[id(live.optimizer)] = order
    return groups


def keyed_groups(restorer: Restorer, live: LiveOptimizer, saved: SavedOptimizer) -> list[KeyedGroup]:
    """Returns what was saved of each of a keyed optimizer's own groups, which its state dict usually leaves out."""
    groups = []
    for group, parameters in live.keyed_groups():
        saved_group = next(filter(None, map(saved.group_of, parameters)), None)
        if saved_group is None:
            continue
        restorer.restored += 1
        restorer.restored_groups.add(id(group))
        assert parameters[0].owner
        keyed = KeyedGroup(group, parameters[0].owner, saved_group.settings)
        for parameter in parameters:
            recorded = saved.settings.get(parameter.name, {})
            keyed.kernel = keyed.kernel or recorded.get("kernel", {})
            if "inner" in recorded:
                keyed.inner_entries = from_text(parameter.name, recorded["inner"], restorer.allow)
        groups.append(keyed)
    return groups


def _saved_group(
    restorer: Restorer, branch: OptimizerBranch, saved: SavedOptimizer, parameters: list[LiveParameter]
) -> SavedGroup | None:
    """Returns the group that these parameters were saved in."""
    groups = list(filter(None, map(saved.group_of, parameters)))
    by_position = {group.position: group for group in groups}
    different_settings = {repr(group.settings) for group in by_position.values()}
    if len(different_settings) > 1 and not branch.optimizer.is_keyed:
        problem = f"the parameters of one group of {branch.key!r} were saved in groups with different settings"
        restorer.problems.append(problem)
    return groups[0] if groups else None


def _settings(saved: SavedGroup | None, own: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that a live group is to have."""
    if saved is None:
        return without_members(own)
    settings = without_members(own) if saved.position is None else {}  # the manifest leaves out what it cannot hold
    for name, value in saved.settings.items():
        if isinstance(value, torch.Tensor) and isinstance(own.get(name), torch.Tensor):
            settings[name] = value.to(own[name].device, copy=True)
        else:
            settings[name] = value
    return settings
