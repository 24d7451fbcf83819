"""Finds the tables that a new plan has moved between a fused and a dense optimizer.

`adapt` converts their state, as it does for `reshard`. This module tells it which state the live optimizer keeps.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ckpt.core.boxes import Shape
from ckpt.core.tensors.catalog import KeyPath, key_of
from ckpt.live.tensors import numpy_dtype
from ckpt.tables.classify import form_for, is_fused_state
from ckpt.tables.keys import unwrapped
from ckpt.tables.layout import TargetLayout, TensorSpec
from ckpt.tables.table import Form, State, Table, TableCatalog
from ckpt.training.capture.live_state import LiveState
from ckpt.training.capture.nodes import Branch, ModuleBranch, OptimizerBranch, TensorLeaf
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.loading.optimizers.trial import Trials
from ckpt.training.loading.warm_start import WarmStart
from ckpt.transforms.adapt.optimizer_state import has_fused_counterpart
from ckpt.transforms.adapt.pairing import Pairing


class Move(NamedTuple):
    """A table whose optimizer was of the other kind when it was saved.

    Attributes:
        table: its key in the layout.
        keys: the key in the layout of each state that `adapt` is to make for a dense optimizer, by name.
        counts_in_number: whether that optimizer's step count is a plain number, and no tensor.
        saved_owners: the saved keys below which its old state lies.
        saved_rate: its learning rate, if the manifest has that.
    """

    table: str
    keys: dict[str, str]
    counts_in_number: bool
    saved_owners: list[str]
    saved_rate: float | None


class _Record(NamedTuple):
    """What the manifest says of a parameter in one optimizer."""

    owners: list[str]
    settings: Mapping[str, Any]


class Moves:
    """The tables of one rank's optimizers, and those of them that have moved.

    Attributes:
        layout: the job's layout, with the state that the dense optimizers keep for the tables that come to them.
    """

    def __init__(
        self, live: LiveState, layout: TargetLayout, source: TableCatalog, warm_start: WarmStart, trials: Trials
    ) -> None:
        self.layout = layout
        self._live = live
        self._warm_start = warm_start
        self._trials = trials
        self._moves: dict[LiveParameter, Move] = {}
        self._left_out_names = _left_out_names(live, warm_start)
        self._tables = _tables_of_parameters(live, layout)
        if not self._tables:
            return
        self._records = _records(source)
        self._tensors = dict(layout.tensors)
        self._paths = dict(layout.paths)
        self._new_tables = dict(layout.tables)
        saved_tables = {new.key: source.tables[key] for key, new in Pairing(source, layout).tables.items()}
        fused = {key for parameter, key in self._tables.items() if parameter.is_fused}
        fused.update(key for key, table in layout.tables.items() if any(state.fused for state in table.states))
        for branch in live.each(OptimizerBranch):
            for parameter in branch.optimizer.parameters.values():
                key = self._tables.get(parameter)
                if key is None or self.is_left_out(parameter):
                    continue
                # A dense optimizer may have been given the fused tables too. It never gets a gradient for them.
                is_fused = parameter.is_fused or any(map(is_fused_state, _keys_of_state(branch, parameter)))
                if is_fused == (key in fused):
                    self._find_move(branch, parameter, saved_tables.get(key), is_fused)
        self.layout = replace(
            layout,
            tensors=self._tensors,
            paths=self._paths,
            tables=self._new_tables,
            optional={*layout.optional, *(self._tensors.keys() - layout.tensors.keys())},
            moved={move.table for move in self._moves.values()},
        )

    def of(self, parameter: LiveParameter) -> Move | None:
        return self._moves.get(parameter)

    def is_left_out(self, parameter: LiveParameter) -> bool:
        """Whether a warm start leaves out the parameter. A fused optimizer and a state dict show only its name."""
        if self._warm_start.leaves_out_state_of(parameter):
            return True
        table = self._tables.get(parameter, "")
        if table and table not in self._live.leaves:  # the optimizer is loaded without its model
            return self._warm_start.leaves_out(table)
        return not parameter.key and parameter.name in self._left_out_names

    def _find_move(self, branch: OptimizerBranch, parameter: LiveParameter, old: Table | None, is_fused: bool) -> None:
        key = self._tables[parameter]
        records = self._records.get(parameter.name, [])
        if old is not None and old.states:
            was_fused = {state.fused for state in old.states}
            owners = {state.owner for state in old.states}
            records = [record for record in records if owners.intersection(record.owners)]
        else:  # plain SGD keeps no state, and a fresh Adam has none yet
            was_fused = {"kernel" in record.settings for record in records}
            owners = {owner for record in records for owner in record.owners}
        if was_fused != {not is_fused}:
            return
        rate = records[0].settings.get("group", {}).get("lr") if records else None
        move = Move(key, {}, False, sorted(owners), rate)
        self._moves[parameter] = move if is_fused else self._with_dense_state(move, branch, parameter)

    def _with_dense_state(self, move: Move, branch: OptimizerBranch, parameter: LiveParameter) -> Move:
        """Adds the state that the dense optimizer keeps to the layout, if any of it can come from a fused one."""
        table = self._new_tables[move.table]
        shape = table.sharding.shape
        leaves = {name: node for name, node in _state_of(branch, parameter).items() if isinstance(node, TensorLeaf)}
        trial = self._trials.of(parameter.updated_by, parameter.group, len(shape))
        shapes: dict[str, Shape] = {}
        if leaves and len(leaves) == len(_state_of(branch, parameter)):
            shapes = {name: leaf.tensor.shape for name, leaf in leaves.items()}
        elif trial:
            shapes = {name: trial.shape_of(name, shape) for name in trial.state}
        forms = {name: form_for(name, False, own, shape) for name, own in shapes.items()}
        if Form.UNKNOWN in forms.values() or not has_fused_counterpart(forms) or parameter.has_no_shard:
            forms = {}

        # A position may mean another parameter in the checkpoint, so the layout has the state under the name.
        owner: KeyPath = (*branch.path, "state", parameter.id if isinstance(parameter.id, str) else parameter.name)
        live_keys = _keys_of_state(branch, parameter)
        states = [state for state in table.states if state.key not in live_keys]
        for key in live_keys:
            self._tensors.pop(key, None)
        for name, form in forms.items():
            key = key_of((*owner, name))
            if name in leaves:
                dtype = leaves[name].tensor.dtype
            else:
                dtype = numpy_dtype(torch.float32 if form is Form.SCALAR else parameter.weight.dtype)
            self._tensors[key] = TensorSpec(shapes[name], dtype)
            self._paths[key] = (*owner, name)
            states.append(State.at(key, name, False, form))
            move.keys[name] = key
        self._new_tables[table.key] = replace(table, states=tuple(states))
        return move._replace(counts_in_number=trial is not None and isinstance(trial.state.get("step"), int))


def _left_out_names(live: LiveState, warm_start: WarmStart) -> set[str]:
    """Returns the names that a warm start leaves out of every module that has them."""
    left_out: set[str] = set()
    loaded: set[str] = set()
    for branch in live.each(ModuleBranch) if warm_start.edits else ():
        for name, child in branch.children.items():
            (left_out if warm_start.leaves_out(child.key) else loaded).add(name)
    if warm_start.edits.include and not loaded:
        return set()  # an optimizer that is included without its model is meant to be loaded by itself
    return left_out - loaded


def _state_of(branch: OptimizerBranch, parameter: LiveParameter) -> Mapping[str, Any]:
    by_parameter = branch.children["state"]
    state = by_parameter.children.get(str(parameter.id)) if isinstance(by_parameter, Branch) else None
    return state.children if isinstance(state, Branch) else {}


def _keys_of_state(branch: OptimizerBranch, parameter: LiveParameter) -> list[str]:
    return [node.key for node in _state_of(branch, parameter).values()]


def _tables_of_parameters(live: LiveState, layout: TargetLayout) -> dict[LiveParameter, str]:
    """Returns the key of the table that each parameter is. Where the objects do not show it, its name must."""
    by_owner = {state.owner: key for key, table in layout.tables.items() for state in table.states}
    by_ending: dict[str, list[str]] = {}
    for key in layout.tables:
        segments = key.split(".")
        for start in range(len(segments)):
            by_ending.setdefault(".".join(segments[start:]), []).append(key)
    tables = {}
    for branch in live.each(OptimizerBranch):
        for parameter in branch.optimizer.parameters.values():
            owner = f"{branch.key}.state.{parameter.id}"
            namesakes = by_ending.get(parameter.name) or by_ending.get(unwrapped(parameter.name), [])
            by_name = namesakes[0] if len(namesakes) == 1 and not parameter.key else ""
            for key in (parameter.key, by_owner.get(owner, ""), owner, by_name):
                if key in layout.tables:
                    tables[parameter] = key
                    break
    return tables


def _records(source: TableCatalog) -> dict[str, list[_Record]]:
    """Returns what the manifest has for each parameter's name."""
    records: dict[str, list[_Record]] = {}
    for optimizer, by_name in source.settings.items():
        for name, settings in by_name.items():
            owners = [f"{optimizer}.state.{saved_id}" for saved_id, _ in settings.get("positions", [(name, None)])]
            records.setdefault(name, []).append(_Record(owners, settings))
    return records
