"""Restores a learning-rate scheduler, which keeps lists with one entry for each parameter group.

With fused optimizers the number of groups differs from rank to rank and from plan to plan, so a saved list cannot
always be taken as it is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.live.framework import framework
from ckpt.training.capture.nodes import Owner, SchedulerBranch
from ckpt.training.loading.changes import JobChanges, Phase
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.optimizers.param_groups import GroupRestorer
from ckpt.training.loading.place import Place, Tree
from ckpt.training.loading.saved_state import SavedNode, SavedState

_RATES = {"_last_lr": "lr", "base_lrs": "initial_lr"}  # and what a group calls each
_CONFIGURATION = ("lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


class SchedulerRestorer:
    """Restores learning-rate schedulers and their state dicts."""

    def __init__(
        self, *, tree: Tree, groups: GroupRestorer, saved_state: SavedState, findings: Findings, changes: JobChanges
    ) -> None:
        self._tree = tree
        self._groups = groups
        self._saved_state = saved_state
        self._findings = findings
        self._changes = changes

    def restore(self, node: Owner | SchedulerBranch, saved: SavedNode | None, place: Place) -> Any:
        """Returns the scheduler, which will be loaded; or the state dict for whoever will load it."""
        branch = node.state if isinstance(node, Owner) else node
        assert isinstance(branch, SchedulerBranch)
        if saved is None:
            self._findings.mark_missing(branch)
            return node.value
        is_owned = isinstance(node, Owner) or place.is_owned
        state = self._tree.rebuild(branch, saved, Place(is_flexible=True, is_owned=is_owned, reads_now=True))
        optimizer = getattr(branch.scheduler, "optimizer", None)
        self._changes.add(Phase.SCHEDULERS, node.key, self._fit, state, branch.value, optimizer)
        if framework().keyed(optimizer):
            self._changes.add(Phase.RATES, node.key, self._set_unsaved_rates, state, optimizer)
            if state.get("cycle_momentum") and not self._saved_state.catalog.settings:
                message = (
                    "its optimizer was saved without its groups, so the momentum is right only from the next step on"
                )
                self._findings.notes.append(Note("unchecked", node.key, message))
        if isinstance(node, Owner):
            self._changes.add(Phase.SCHEDULERS, node.key, node.value.load_state_dict, state)
            return node.value
        return state if is_owned else self._changes.replace_contents(branch, state)

    def _fit(self, state: dict[str, Any], own: Mapping[str, Any], optimizer: Any) -> None:
        """Makes a saved state's lists suit this rank's groups."""
        groups = list(optimizer.param_groups) if optimizer else []
        order = self._groups.saved_order(optimizer)
        is_keyed = framework().keyed(optimizer) is not None
        kept = [index for index, group in enumerate(groups) if self._groups.keeps_own_settings(group)]
        are_all_kept = bool(groups) and len(kept) == len(groups)
        are_restored = order is not None or are_all_kept or self._groups.has_restored_keyed_groups(optimizer)
        for name, setting in _RATES.items():
            saved = state.get(name)
            if not isinstance(saved, list):
                continue
            count = len(groups) if optimizer else len(own.get(name, saved))
            from_groups = [group.get(setting, group["lr"]) for group in groups]
            one_rate = _is_uniform(saved)
            may_be_other_groups = is_keyed and not (one_rate and _is_uniform(from_groups))
            are_other_groups = len(saved) != count and not one_rate
            if are_restored and (may_be_other_groups or are_other_groups):
                state[name] = from_groups
            else:
                state[name] = _for_each_group(_reordered(saved, None if is_keyed else order), count, name)
        for name in _CONFIGURATION:
            if isinstance(state.get(name), list) and name in own:
                fits = len(state[name]) == len(own[name])
                state[name] = _reordered(state[name], None if is_keyed else order) if fits else own[name]
        for name in (*_RATES, *_CONFIGURATION):
            if isinstance(state.get(name), list) and len(state[name]) == len(own.get(name, ())) == len(groups):
                state[name] = [own[name][index] if index in kept else one for index, one in enumerate(state[name])]
        for inner, own_inner in zip(state.get("_schedulers", ()), own.get("_schedulers", ())):
            self._fit(inner, own_inner, optimizer)

    def _set_unsaved_rates(self, state: Mapping[str, Any], optimizer: Any) -> None:
        """A keyed optimizer's state dict has no rates. If only that was saved, they come from its scheduler."""
        if self._groups.has_restored_keyed_groups(optimizer):
            return
        for name, setting in _RATES.items():
            for group, value in zip(optimizer.param_groups, state.get(name, ())):
                group[setting] = value


def _is_uniform(rates: Sequence[Any]) -> bool:
    return len({float(rate) for rate in rates}) == 1


def _reordered(values: list[Any], order: Sequence[int | None] | None) -> list[Any]:
    """Follows groups that the job lists in another order than it did."""
    indexes = [index for index in order or () if index is not None]
    return [values[index] for index in indexes] if sorted(indexes) == list(range(len(values))) else values


def _for_each_group(saved: list[Any], count: int, name: str) -> list[Any]:
    if len(saved) == count:
        return saved
    if not _is_uniform(saved):
        raise CheckpointError(
            f"The scheduler's {name} has {len(saved)} different rates, and this rank has {count} parameter groups. "
            "Leave the scheduler out of the load, and step it to the right place."
        )
    return saved[:1] * count
