"""Asks whether a live optimizer can use what was saved for a parameter. If not, the load is refused."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ckpt.core.errors import some
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Value
from ckpt.training.capture.nodes import Branch, Node
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.optimizers.saved import SavedOptimizer
from ckpt.training.loading.optimizers.trial import Trial, Trials
from ckpt.training.loading.saved_state import SavedNode, SavedState
from ckpt.training.loading.warm_start import WarmStart

# torch has added these to its optimizers over the years, so that their absence says nothing about the kind.
FLAGS = frozenset({"maximize", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"})
OF_SCHEDULERS = frozenset({"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"})
# In torch's own optimizers these have the shape of their parameter.
ELEMENT_WISE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum")


def needed_settings(parameter: LiveParameter) -> set[str]:
    """Returns the entries of its group that the optimizer's step may read."""
    defaults = getattr(parameter.updated_by, "defaults", None)
    return set(defaults or parameter.group).intersection(parameter.group) - OF_SCHEDULERS - {"params", "param_names"}


class Suitability:
    """Compares the settings, the class and the state that were saved for a parameter with its live optimizer's."""

    def __init__(self, trials: Trials, saved_state: SavedState, warm_start: WarmStart, findings: Findings) -> None:
        self._trials = trials
        self._saved_state = saved_state
        self._warm_start = warm_start
        self._findings = findings

    def check(
        self, optimizer: SavedOptimizer, parameter: LiveParameter, settings: Mapping[str, Any], saved: SavedNode | None
    ) -> None:
        """Notes a problem if the optimizer could not step.

        Args:
            settings: those that the parameter's group will have after the load.
            saved: the parameter's saved state, if it had any.
        """
        saved_class = optimizer.settings_of(parameter).get("class")
        is_same_class = saved_class is not None and saved_class == parameter.class_name
        is_other_class = bool(saved_class and parameter.class_name) and not is_same_class
        lacking, foreign = _compare_settings(optimizer, parameter)
        trial = self._trials.of(parameter.updated_by, settings, _dimensions(parameter), is_other_class or bool(lacking))
        live = optimizer.live_states.get(str(parameter.id))

        if lacking and foreign and not is_same_class:
            cause = f"its groups lack {some(sorted(lacking))}"
        elif saved is not None:
            cause = self._why_unusable(saved, live, trial, parameter, is_same_class)
        else:
            is_needed = is_other_class and (trial is None or trial.is_eager)
            cause = "it has kept no state" if is_needed and _names(live) else ""
        if cause:
            self._findings.problems.append(
                f"{optimizer.key!r} was saved by {saved_class if is_other_class else 'another kind of optimizer'}, and "
                f"{parameter.class_name or 'this one'} cannot go on from that: {cause}. Build the optimizer as it was, "
                f"or start it afresh with exclude=[{optimizer.key!r}]"
            )
        elif is_other_class:
            message = f"it was saved by {saved_class}, and {parameter.class_name} takes over its state and settings"
            self._findings.notes.append(Note("unchecked", optimizer.key, message))

    def needs_state(self, parameter: LiveParameter) -> bool:
        """Whether the optimizer makes the parameter's state in its constructor, and not when a step finds none."""
        trial = self._trials.of(parameter.updated_by, parameter.group, _dimensions(parameter))
        return trial is not None and trial.is_eager

    def _why_unusable(
        self, saved: SavedNode, live: Node | None, trial: Trial | None, parameter: LiveParameter, is_same_class: bool
    ) -> str:
        """Returns why a step would fail on the saved state or would ignore it, or else an empty string."""
        own = _names(live)
        nodes = {str(child.step): child.node for child in saved.children(own)}
        if not nodes:
            return ""
        kept = {name for name, node in own.items() if self._warm_start.leaves_out(node.key)}
        if trial is None:  # a user's own optimizer may have added state since the save
            shares_nothing = bool(own.keys() - {"step"}) and (own.keys() - {"step"}).isdisjoint({*nodes, *kept})
            return _has_other_names(nodes, own) if shares_nothing and not is_same_class else ""
        if trial.state.keys() - nodes.keys() - kept:
            return _has_other_names(nodes, trial.state)
        if not trial.state and nodes.keys() & set(ELEMENT_WISE) - {"momentum_buffer"}:  # the momentum may be 0 by now
            return _has_other_names(nodes, ["none"])
        # Only torch's `load_state_dict` turns a number into a tensor, and a keyed optimizer does not call that.
        step = self._saved_state.catalog.entries.get(nodes["step"].own_leaf or "") if "step" in nodes else None
        if parameter.owner and isinstance(step, Value) and isinstance(trial.state.get("step"), torch.Tensor):
            return "it counts its steps in a plain number"
        return ""


def _compare_settings(optimizer: SavedOptimizer, parameter: LiveParameter) -> tuple[set[str], set[str]]:
    """Returns the settings that only the live optimizer has, and those that only the saved one has."""
    group = optimizer.group_of(parameter)
    if group is None:
        return set(), set()
    needed = {name for name in needed_settings(parameter) if not callable(parameter.group[name])}
    lacking = needed - group.settings.keys() - FLAGS
    foreign = group.settings.keys() - parameter.group.keys() - FLAGS - OF_SCHEDULERS
    return lacking, foreign


def _dimensions(parameter: LiveParameter) -> int:
    return 2 if parameter.shape is None else len(parameter.shape)


def _has_other_names(saved: Collection[str], needed: Collection[str]) -> str:
    return f"its state is {some(sorted(saved))}, and is to be {some(sorted(needed))}"


def _names(live: Node | None) -> Mapping[str, Node]:
    return live.children if isinstance(live, Branch) else {}
