"""Restores an optimizer's parameter groups. Each takes the settings of the group that its parameters were saved in.

A group whose parameters a warm start leaves out keeps its own. A group with some of either sort has only one rate for
both. It takes the saved one, unless its own is zero: a frozen table must not start to train.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch

from ckpt.core.errors import some
from ckpt.core.notes import Note
from ckpt.training.capture.nodes import OptimizerBranch
from ckpt.training.capture.optimizers import LiveOptimizer, LiveParameter
from ckpt.training.capture.settings import from_text
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.optimizers.keyed import KeyedGroup
from ckpt.training.loading.optimizers.max_counter import saved_max_counter
from ckpt.training.loading.optimizers.moves import Moves
from ckpt.training.loading.optimizers.saved import MEMBERS, SavedGroup, SavedOptimizer, without_members
from ckpt.training.loading.optimizers.suitability import FLAGS, OF_SCHEDULERS, needed_settings
from ckpt.training.loading.saved_state import SavedState
from ckpt.training.loading.warm_start import WarmStart


class GroupRestorer:
    """Restores the parameter groups of optimizers, and remembers for their schedulers which it has restored."""

    def __init__(self, moves: Moves, saved_state: SavedState, warm_start: WarmStart, findings: Findings) -> None:
        self._orders: dict[int, list[int | None]] = {}  # by the id of the optimizer
        self._keyed_groups: set[int] = set()  # by their ids
        self._left_out: dict[int, object] = {}  # by id: groups, and weights too, since a load replaces a plain group
        self._moves = moves
        self._saved_state = saved_state
        self._warm_start = warm_start
        self._findings = findings

    def keep_those_left_out(self, live: LiveOptimizer) -> None:
        """Notes the groups that keep their own settings. It comes before all else for an optimizer."""
        by_group: dict[int, list[LiveParameter]] = {}
        for parameter in live.parameters.values():
            by_group.setdefault(id(parameter.group), []).append(parameter)
        for parameters in filter(self._is_kept, by_group.values()):
            self._left_out[id(parameters[0].group)] = parameters[0].group
            self._left_out.update({id(one.weight): one.weight for one in parameters if one.weight is not None})

    def _is_kept(self, parameters: list[LiveParameter]) -> bool:
        """Whether the group of these parameters keeps its own settings."""
        left_out = list(filter(self._moves.is_left_out, parameters))
        return bool(left_out) and (len(left_out) == len(parameters) or bool(left_out[0].group.get("lr") == 0))

    def keeps_own_settings(self, group: Mapping[str, Any]) -> bool:
        """Whether a live group keeps its settings for the sake of a parameter that is left out."""
        return any(id(weight) in self._left_out for weight in group["params"])

    def settings_after_load(self, saved: SavedOptimizer, parameter: LiveParameter) -> Mapping[str, Any]:
        group = None if id(parameter.group) in self._left_out else saved.group_of(parameter)
        return {**parameter.group, **(group.settings if group else {})}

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
            if group is None and not all(map(self._moves.of, parameters)) and not saved.has_groups:
                is_left_out = self._warm_start.leaves_out(f"{branch.key}.param_groups")
                (self._findings.left_out if is_left_out else self._findings.missing).append(
                    f"{branch.key}.param_groups.{index}"
                )
            members = {name: own[name] for name in MEMBERS if name in own}
            groups.append({**self._settings(saved, group, own, parameters), **members})
            order.append(group.position if group else None)
        if live.optimizer is not None and saved.has_groups:
            self._orders[id(live.optimizer)] = order
        return groups

    def keyed_groups(self, saved: SavedOptimizer) -> list[KeyedGroup]:
        """Returns what each of a keyed optimizer's own groups is to have. Its state dict usually leaves them out."""
        groups = []
        for group, parameters in saved.live.keyed_groups():
            saved_group = next(filter(None, map(saved.group_of, parameters)), None)
            is_kept = id(group) in self._left_out
            settings = self._settings(saved, saved_group, group, parameters)
            if saved_group is None and not is_kept:
                continue
            if saved_group is not None:
                self._findings.restored += 1
                self._keyed_groups.add(id(group))
            assert parameters[0].owner
            keyed = KeyedGroup(group, parameters[0].owner, settings)
            restored = list(itertools.filterfalse(self._moves.is_left_out, parameters))
            for parameter in restored:
                recorded = saved.settings_of(parameter)
                keyed.kernel = keyed.kernel or recorded.get("kernel", {})
                if "inner" in recorded:
                    keyed.inner_entries = from_text(parameter.name, recorded["inner"], self._saved_state.allow)
            if keyed.kernel and keyed.owner.max_counter() is not None:
                keyed.kernel = {**keyed.kernel, "max_counter": saved_max_counter(saved, restored, self._findings)}
            if is_kept and "lr" in (own_kernel := keyed.owner.kernel_settings()):
                keyed.kernel = {**keyed.kernel, "lr": own_kernel["lr"]}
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
        is_kept = self._is_kept(parameters)
        if len(different_settings) > 1 and not branch.optimizer.is_keyed and not is_kept:
            problem = f"the parameters of one group of {branch.key!r} were saved in groups with different settings"
            self._findings.problems.append(problem)
        return groups[0] if groups else None

    def _settings(
        self, saved: SavedOptimizer, group: SavedGroup | None, own: Mapping[str, Any], parameters: list[LiveParameter]
    ) -> dict[str, Any]:
        """Returns the settings that a live group is to have, and notes where they are not a parameter's saved ones."""
        is_kept = self._is_kept(parameters)
        if group is None or (is_kept and all(map(self._moves.is_left_out, parameters))):
            settings = without_members(own)
        elif is_kept:  # what only the saved group has, such as a count of steps, belongs to the restored state
            counts = {name: value for name, value in group.settings.items() if name not in OF_SCHEDULERS}
            settings = {**counts, **without_members(own)}
        else:
            needed = needed_settings(parameters[0]) if parameters else set()
            settings = _taken_over(group, own, needed)
            lacking = [name for name in sorted(needed - FLAGS - group.settings.keys()) if not callable(own[name])]
            if lacking and group.position is not None:
                message = f"its saved groups lack {some(lacking)}, so the job's own values stay"
                self._findings.notes.append(Note("invented", saved.key, message))
        for parameter in itertools.filterfalse(self._moves.is_left_out, parameters):
            self._note_lost_settings(saved, parameter, settings, is_kept)
        if "lr" in own and not _is_same(own["lr"], settings.get("lr")):
            message = "it is left out, but shares a group or a kernel with restored parameters, and takes their rate"
            for parameter in filter(self._moves.is_left_out, parameters):
                key = f"{saved.key}.state.{parameter.name or parameter.id}"
                self._findings.notes.append(Note("changed", key, message))
        return settings

    def _note_lost_settings(
        self, saved: SavedOptimizer, parameter: LiveParameter, settings: Mapping[str, Any], is_kept: bool
    ) -> None:
        move = self._moves.of(parameter)
        group = saved.group_of(parameter)
        if move and move.saved_rate is not None:
            was: Mapping[str, Any] = {"lr": move.saved_rate}
            reason = "it takes the settings of its new optimizer"
        elif is_kept:
            was = group.settings if group else {}
            reason = "its group or kernel has a frozen parameter that is left out, and keeps the job's settings"
        else:
            was = group.settings if group else {}
            reason = "it now shares a group or a kernel with a parameter that was saved with other settings"
        lost = [name for name, value in was.items() if name in settings and not _is_same(value, settings[name])]
        if lost:
            key = f"{saved.key}.state.{parameter.name or parameter.id}"
            kind = "skipped" if is_kept else "dropped"
            self._findings.notes.append(Note(kind, key, f"its saved {some(lost)}: {reason}"))


def _taken_over(saved: SavedGroup, own: Mapping[str, Any], needed: set[str]) -> dict[str, Any]:
    """Returns the saved settings, and the live group's own where a step needs more."""
    if saved.position is None:  # the manifest leaves out what it cannot hold
        settings = without_members(own)
    else:
        settings = {name: value for name, value in own.items() if name in needed and name not in saved.settings}
    for name, value in saved.settings.items():
        if isinstance(value, torch.Tensor) and isinstance(own.get(name), torch.Tensor):
            settings[name] = value.to(own[name].device, copy=True)
        else:
            settings[name] = value
    return settings


def _is_same(first: Any, second: Any) -> bool:
    """Compares two settings. Only numbers and tuples of them count: other objects may not have an `==`."""
    if first is second:  # as for most settings of each of thousands of parameters
        return True
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    one, other = (value.item() if getattr(value, "ndim", None) == 0 else value for value in (first, second))
    if not isinstance(one, (int, float)) or not isinstance(other, (int, float)):
        return True
    return math.isclose(one, other, rel_tol=1e-6)  # a fused kernel keeps its rate in float32
