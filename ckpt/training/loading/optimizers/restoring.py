"""Restores an optimizer's state dict, and sees to it that the optimizer gets it."""

from __future__ import annotations

from typing import Any

import torch

from ckpt.core.notes import Note
from ckpt.live.compat import zero
from ckpt.live.compat.exact_state import ExactState
from ckpt.training.capture.nodes import OptimizerBranch, Owner
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.loading.changes import JobChanges, Phase
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.fitted import Fitted
from ckpt.training.loading.optimizers.keyed import KeyedState
from ckpt.training.loading.optimizers.moves import Moves
from ckpt.training.loading.optimizers.param_groups import GroupRestorer
from ckpt.training.loading.optimizers.parameter_state import StateRestorer
from ckpt.training.loading.optimizers.saved import PARTS, SavedOptimizer
from ckpt.training.loading.place import ABSENT, Place, Tree
from ckpt.training.loading.saved_state import SavedNode, SavedState
from ckpt.training.loading.warm_start import WarmStart


class OptimizerRestorer:
    """Restores optimizers and their state dicts."""

    def __init__(
        self,
        *,
        tree: Tree,
        states: StateRestorer,
        moves: Moves,
        groups: GroupRestorer,
        saved_state: SavedState,
        fitted: Fitted,
        warm_start: WarmStart,
        findings: Findings,
        changes: JobChanges,
    ) -> None:
        self._tree = tree
        self._states = states
        self._moves = moves
        self._groups = groups
        self._saved_state = saved_state
        self._fitted = fitted
        self._warm_start = warm_start
        self._findings = findings
        self._changes = changes

    def restore(self, node: Owner | OptimizerBranch, saved: SavedNode | None, place: Place) -> Any:
        """Returns the optimizer, which will be loaded; or the state dict for whoever will load it."""
        branch = node.state if isinstance(node, Owner) else node
        assert isinstance(branch, OptimizerBranch)
        live = branch.optimizer
        saved_optimizer = SavedOptimizer(
            branch,
            saved,
            moved=[parameter for parameter in live.parameters.values() if self._moves.of(parameter)],
            tree=self._tree,
            saved_state=self._saved_state,
            warm_start=self._warm_start,
            findings=self._findings,
        )
        self._groups.keep_those_left_out(live)
        if not saved_optimizer.exists and not self._has_converted_state(branch):
            self._mark_never_saved(branch)
            return node.value

        place = Place(is_flexible=True, is_owned=isinstance(node, Owner) or place.is_owned)
        state_dict = self._other_entries(branch, saved, place)
        state_dict["state"] = self._states.rebuild(saved_optimizer, place)
        if "param_groups" in branch.value:
            state_dict["param_groups"] = self._groups.param_groups(branch, saved_optimizer)
        elif not live.is_keyed:
            self._note_lost_rates(branch, saved_optimizer)

        if live.is_keyed:
            self._note_hidden_state(branch, saved_optimizer)
            self._load_keyed(node, KeyedState(live, state_dict, self._groups.keyed_groups(saved_optimizer)))
        elif live.optimizer is not None:
            self._load_plain(node, live.optimizer, state_dict)
        if isinstance(node, Owner):
            return node.value
        return state_dict if place.is_owned else self._changes.replace_contents(branch, state_dict)

    def _load_keyed(self, node: Owner | OptimizerBranch, keyed: KeyedState) -> None:
        if isinstance(node, Owner):
            self._changes.add(Phase.OPTIMIZERS, node.key, keyed.load)
        else:  # the wrapper calls `load_state_dict`, which needs the state to exist and may reset the rates
            self._changes.add(Phase.OPTIMIZERS, node.key, keyed.prepare)
            self._changes.add(Phase.AFTER_STATEFULS, node.key, keyed.complete)

    def _load_plain(self, node: Owner | OptimizerBranch, optimizer: Any, state_dict: dict[str, Any]) -> None:
        exact = ExactState(optimizer)
        self._changes.add(Phase.OPTIMIZERS, node.key, exact.register)
        if isinstance(node, Owner) and zero.is_zero(optimizer):
            self._changes.add(Phase.OPTIMIZERS, node.key, zero.load, optimizer, state_dict)
        elif isinstance(node, Owner):
            self._changes.add(Phase.OPTIMIZERS, node.key, optimizer.load_state_dict, state_dict)
        self._changes.add(Phase.AFTER_STATEFULS, node.key, exact.remove)

    def _has_converted_state(self, branch: OptimizerBranch) -> bool:
        """Whether `adapt` has found state for one of its tables, which may have been saved under another optimizer."""
        has_moved_table = any(map(self._moves.of, branch.optimizer.parameters.values()))
        return has_moved_table or any(self._fitted.source(node.key) for node in branch.walk())

    def _mark_never_saved(self, branch: OptimizerBranch) -> None:
        count = len(self._findings.missing)
        self._findings.mark_missing(branch)
        # Stock DCP writes no key at all for a keyed optimizer that keeps no state.
        may_be_stateless = all(map(_keeps_no_state, branch.optimizer.parameters.values()))
        if count == len(self._findings.missing) and (self._saved_state.records_empty_dicts or not may_be_stateless):
            self._findings.missing.append(branch.key)

    def _other_entries(self, branch: OptimizerBranch, saved: SavedNode | None, place: Place) -> dict[str, Any]:
        """Returns what a subclass or a hook has added to the state dict."""
        live = branch.children
        entries = {}
        for step, name, node in saved.children({*live, *PARTS}) if saved else ():
            if name is None:
                entries[str(step)] = self._tree.restore(None, node, place)
            elif name not in PARTS:
                entries[name] = self._tree.restore(live[name], node, place)
        for name, child in live.items():
            if name not in entries and name not in PARTS:
                entries[name] = self._tree.restore(child, None, place)
        return {name: value for name, value in entries.items() if value is not ABSENT}

    def _note_hidden_state(self, branch: OptimizerBranch, saved: SavedOptimizer) -> None:
        """What a keyed optimizer's state dict leaves out is saved only if the optimizer itself was handed over."""
        if saved.settings:
            return
        keyed = branch.optimizer.keyed
        assert keyed
        if keyed.hides_position():
            message = "it was saved as a state dict, which lacks the position of its warm-up; that starts again"
            self._findings.notes.append(Note("unchecked", branch.key, message))
        if keyed.hides_inner_entries():
            message = (
                "it was saved as a state dict, which lacks the wrapped optimizer's own entries; they stay as they are"
            )
            self._findings.notes.append(Note("unchecked", branch.key, message))

    def _note_lost_rates(self, branch: OptimizerBranch, saved: SavedOptimizer) -> None:
        if any("initial_lr" in settings.get("group", ()) for settings in saved.settings.values()):
            message = "its scheduled rates were saved, but a keyed optimizer's state dict has no place for them"
            self._findings.notes.append(Note("dropped", branch.key, f"{message}; pass the optimizer itself"))


def _keeps_no_state(parameter: LiveParameter) -> bool:
    optimizer = parameter.stepped_by
    if isinstance(optimizer, torch.optim.SGD):
        return not optimizer.defaults.get("momentum")
    return optimizer is None or (parameter.owner is not None and parameter.owner.is_fused)
