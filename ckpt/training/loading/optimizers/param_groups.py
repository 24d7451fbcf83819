"""Restores an optimizer's parameter groups. Each takes the settings of the group that its parameters were saved in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ckpt.training.capture.nodes import OptimizerBranch
from ckpt.training.capture.optimizers import LiveOptimizer, LiveParameter
from ckpt.training.capture.settings import from_text
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.optimizers.keyed import KeyedGroup
from ckpt.training.loading.optimizers.saved import MEMBERS, SavedGroup, SavedOptimizer, without_members
from ckpt.training.loading.saved_state import SavedState
from ckpt.training.loading.warm_start import WarmStart


class GroupRestorer:
    """Restores the parameter groups of optimizers, and remembers for their schedulers which it has restored."""

    def __init__(self, saved_state: SavedState, warm_start: WarmStart, findings: Findings) -> None:
        self._orders: dict[int, list[int | None]] = {}  # by the id of the optimizer
        self._keyed_groups: set[int] = set()  # by their ids
        self._saved_state = saved_state
        self._warm_start = warm_start
        self._findings = findings

    def param_groups(self, branch: OptimizerBranch, saved: SavedOptimizer) -> list[dict[str, Any]]:
        """Returns the `param_groups` of the state dict to load."""
        live = branch.optimizer
        groups = []
        order = []
        for index, own in enumerate(live.groups):
            parameters = [live.parameters[str(member)] for member in own["params"]]
            group = self._saved_group(branch, saved, parameters)
            if not parameters and len(saved.groups()) == len(live.groups):
                group = SavedGroup(index, without_members(saved.groups()[index]))
            if group is None and parameters and not saved.has_groups:
                is_left_out = self._warm_start.leaves_out(f"{branch.key}.param_groups")
                (self._findings.left_out if is_left_out else self._findings.missing).append(
                    f"{branch.key}.param_groups.{index}"
                )
            members = {name: own[name] for name in MEMBERS if name in own}
            groups.append({**_settings(group, own), **members})
            order.append(group.position if group else None)
        if live.optimizer is not None and saved.has_groups:
            self._orders[id(live.optimizer)] = order
        return groups

    def keyed_groups(self, live: LiveOptimizer, saved: SavedOptimizer) -> list[KeyedGroup]:
        """Returns what was saved of each of a keyed optimizer's own groups, which its state dict usually leaves out."""
        groups = []
        for group, parameters in live.keyed_groups():
            saved_group = next(filter(None, map(saved.group_of, parameters)), None)
            if saved_group is None:
                continue
            self._findings.restored += 1
            self._keyed_groups.add(id(group))
            assert parameters[0].owner
            keyed = KeyedGroup(group, parameters[0].owner, saved_group.settings)
            for parameter in parameters:
                recorded = saved.settings_of(parameter)
                keyed.kernel = keyed.kernel or recorded.get("kernel", {})
                if "inner" in recorded:
                    keyed.inner_entries = from_text(parameter.name, recorded["inner"], self._saved_state.allow)
            groups.append(keyed)
        return groups

    def saved_order(self, optimizer: object) -> list[int | None] | None:
        """Returns the saved index of each of an optimizer's groups where it is known, or None if none is restored."""
        return self._orders.get(id(optimizer))

    def has_restored_keyed_groups(self, optimizer: object) -> bool:
        """Whether it is a keyed optimizer, of which some group has got its saved settings."""
        return any(id(group) in self._keyed_groups for group in getattr(optimizer, "param_groups", ()))

    def _saved_group(
        self, branch: OptimizerBranch, saved: SavedOptimizer, parameters: list[LiveParameter]
    ) -> SavedGroup | None:
        """Returns the group that these parameters were saved in."""
        groups = list(filter(None, map(saved.group_of, parameters)))
        by_position = {group.position: group for group in groups}
        different_settings = {repr(group.settings) for group in by_position.values()}
        if len(different_settings) > 1 and not branch.optimizer.is_keyed:
            problem = f"the parameters of one group of {branch.key!r} were saved in groups with different settings"
            self._findings.problems.append(problem)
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
