"""Restores the flat dict that torch makes of an optimizer's state under `flatten_optimizer_state_dict`.

Its keys are `state.<parameter>.<name>` and `param_groups.<parameter>.<setting>`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ckpt.live.compat.exact_state import ExactState
from ckpt.tables.keys import unwrapped
from ckpt.training.capture.nodes import Branch, FlatOptimizerBranch, Node, OptimizerBranch, TensorLeaf
from ckpt.training.capture.optimizers import LiveOptimizer
from ckpt.training.loading.changes import JobChanges, Phase
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.fitted import Fitted
from ckpt.training.loading.optimizers.restoring import OptimizerRestorer
from ckpt.training.loading.optimizers.saved import without_members
from ckpt.training.loading.place import Place, Tree
from ckpt.training.loading.saved_state import SavedNode
from ckpt.training.loading.warm_start import WarmStart


class FlatOptimizerRestorer:
    """Restores flat state dicts."""

    def __init__(
        self,
        *,
        tree: Tree,
        optimizers: OptimizerRestorer,
        fitted: Fitted,
        warm_start: WarmStart,
        findings: Findings,
        changes: JobChanges,
    ) -> None:
        self._tree = tree
        self._optimizers = optimizers
        self._fitted = fitted
        self._warm_start = warm_start
        self._findings = findings
        self._changes = changes

    def restore(self, node: FlatOptimizerBranch, saved: SavedNode | None, place: Place) -> Any:
        """Returns the flat state dict for whoever will load it. The optimizer may have been saved flat or not."""
        if saved is None:
            self._findings.mark_missing(node)
            return node.value
        if _was_flat(saved) and not self._warm_start.edits:  # a warm start goes parameter by parameter
            state = self._tree.rebuild(node, saved, Place(is_flexible=True, is_owned=place.is_owned))
            for name in node.children.keys() - state.keys():
                state[name] = self._tree.restore(node.children[name], None, Place())
        else:
            nested = _nested(node)
            self._find_resized(nested.optimizer)
            state = dict(_flattened(self._optimizers.restore(nested, saved, Place(is_owned=True))))
            state.update({name: value for name, value in node.value.items() if name.endswith(".param_names")})
        tensors = {name: leaf.value for name, leaf in node.children.items() if isinstance(leaf, TensorLeaf)}
        # Other dtypes mean that the parameters were cast, and then their state must be too.
        if all(getattr(state.get(name), "dtype", own.dtype) == own.dtype for name, own in tensors.items()):
            for exact in map(ExactState, node.optimizers):
                self._changes.add(Phase.OPTIMIZERS, node.key, exact.register)
                self._changes.add(Phase.AFTER_STATEFULS, node.key, exact.remove)
        return state if place.is_owned else self._changes.replace_contents(node, state)

    def _find_resized(self, optimizer: LiveOptimizer) -> None:
        """Gives each resized table its key, so that its state is resized with it. A flat dict has only its name."""
        for parameter in optimizer.parameters.values():
            ending = f".{unwrapped(parameter.name)}"
            parameter.key = next((key for key in self._fitted.heights if f".{unwrapped(key)}".endswith(ending)), "")


def _was_flat(saved: SavedNode) -> bool:
    """Whether no group lists its parameters. Through torch 2.3, DCP stored all the groups as one value."""
    return not any(leaf.key.endswith((".param_groups.0.params", ".param_groups")) for leaf in saved.leaves)


def _nested(node: FlatOptimizerBranch) -> OptimizerBranch:
    """Returns the same leaves as a usual state dict would hold them."""
    groups: dict[str, dict[str, Any]] = {}
    for key, value in node.value.items():
        if key.startswith("param_groups."):
            parameter, _, setting = key.removeprefix("param_groups.").rpartition(".")
            groups.setdefault(parameter, {"params": [parameter]})[setting] = value
    for group in groups.values():
        group.pop("param_names", None)  # they are those of the whole group
    by_parameter = Branch((*node.path, "state"), {})
    for key, child in node.children.items():
        if key.startswith("state."):
            _add_state(by_parameter, key.removeprefix("state."), child, groups)
    nested = OptimizerBranch(node.path, {"state": by_parameter.value, "param_groups": _joined(groups, node)})
    nested.children["state"] = by_parameter
    nested.optimizer = LiveOptimizer(nested.value, None)
    return nested


def _joined(groups: Mapping[str, dict[str, Any]], node: FlatOptimizerBranch) -> list[dict[str, Any]]:
    """Joins the groups of single parameters into those of the optimizers, if these are known."""
    single = list(groups.values())
    sizes = [len(group["params"]) for optimizer in node.optimizers for group in optimizer.param_groups]
    if sum(sizes) != len(single):
        return single
    names = iter(groups)
    members = [list(itertools.islice(names, size)) for size in sizes if size]
    return [{**groups[own[0]], "params": own} for own in members]


def _add_state(by_parameter: Branch, key: str, child: Node, parameters: Mapping[str, Any]) -> None:
    parameter = key
    while parameter and parameter not in parameters:
        parameter = parameter.rpartition(".")[0]
    own = by_parameter.children.setdefault(parameter, Branch((*by_parameter.path, parameter), {}))
    assert isinstance(own, Branch)
    name = key.removeprefix(f"{parameter}.")
    child.path = (*own.path, name)  # its key stays the same
    own.children[name] = child
    own.value[name] = child.value
    by_parameter.value[parameter] = own.value


def _flattened(state_dict: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from _leaves("state", state_dict["state"])
    for group in state_dict["param_groups"]:
        for parameter in group["params"]:
            yield from ((f"param_groups.{parameter}.{name}", value) for name, value in without_members(group).items())


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, child in value.items():
            yield from _leaves(f"{key}.{name}", child)
    else:
        yield key, value
