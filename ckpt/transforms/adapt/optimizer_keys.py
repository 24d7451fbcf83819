"""Decides which optimizer state a moved table has, and under which keys.

Offline there is no optimizer to ask, so both are worked out from the state of other parameters.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ckpt.core.arrays import dtype_named
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import KeyPath, key_of
from ckpt.tables.classify import is_numbered_state, named_dense_states, split_owner
from ckpt.tables.layout import TargetLayout, TensorSpec
from ckpt.tables.parameters import StateOwners
from ckpt.tables.sharding import DENSE
from ckpt.tables.table import COUNTERS, Form, State, Table, TableCatalog
from ckpt.transforms.adapt.optimizer_state import counterpart, dense_name, state_shape

Forms = Mapping[str, Form]  # the state that an optimizer keeps for a table, by name

_ADAM = {"exp_avg": Form.ELEMENT_WISE, "exp_avg_sq": Form.ELEMENT_WISE, "step": Form.SCALAR}
DENSE_OPTIMIZERS: dict[str, Forms] = {
    "adagrad": {"sum": Form.ELEMENT_WISE, "step": Form.SCALAR},
    "rowwise_adagrad": {"sum": Form.COLUMN, "step": Form.SCALAR},
    "adam": _ADAM,
    "adamw": _ADAM,
    "sgd": {},
}
_FUSED_NAMES = {"sum": "momentum1", "exp_avg": "momentum1", "exp_avg_sq": "exp_avg_sq"}
_OPTIMIZER_BY_STATE = {"sum": "adagrad", "exp_avg": "adam", "momentum_buffer": "sgd"}


class _Example(NamedTuple):
    """One parameter's state, as a pattern for another's."""

    key: str
    owner: str
    forms: Forms


def planned_layout(
    catalog: TableCatalog, targets: Mapping[str, Table], dense_optimizer: Forms | None = None
) -> TargetLayout:
    """Returns the layout of the catalog's tables under new shardings, with the state that their optimizers would keep.

    Args:
        catalog: The tables as they are.
        targets: Some or all of the tables with their new shardings, by the key of their weight.
        dense_optimizer: The state that the dense optimizer keeps, by name, if the catalog does not show it.
    """
    planner = _StatePlanner(catalog, dense_optimizer)
    tensors = {}
    paths = {}
    tables = {}
    for key, target in targets.items():
        old = catalog.tables[key]
        state_paths = planner.state_paths(old, target)
        new = replace(target, states=tuple(state_paths))
        tables[key] = new
        weight = catalog.tensor(key)
        tensors[key] = TensorSpec(weight.shape, weight.dtype)
        for state, path in state_paths.items():
            tensors[state.key] = _state_spec(catalog, state, old, new)
            paths[state.key] = path
    return TargetLayout(tensors=tensors, paths=paths, tables=tables, is_planned=True)


def _state_spec(catalog: TableCatalog, wanted: State, old: Table, new: Table) -> TensorSpec:
    """State keeps the dtype that it was saved in, and a scalar its shape. New state is as a fresh optimizer's."""
    state = counterpart(wanted, old, new)
    if state is None:
        dtype = dtype_named("int64" if wanted.form is Form.PER_SHARD else "float32")
        return TensorSpec(state_shape(wanted, new), dtype)
    saved = catalog.tensor(state.key)
    if state.form is wanted.form is Form.SCALAR:
        return TensorSpec(saved.shape, saved.dtype)
    return TensorSpec(state_shape(wanted, new), saved.dtype)


def unnamed_state_notes(catalog: TableCatalog, changed: Iterable[Table]) -> list[Note]:
    """Returns a note for state that may be a changed table's, but whose optimizer only numbers its parameters."""
    by_shape = {table.sharding.shape: table for table in changed}
    notes = []
    tensors = catalog.tensors()
    for key in StateOwners(catalog).unnamed if any(map(is_numbered_state, tensors)) else ():
        tensor = tensors.get(key)
        if tensor is not None and tensor.shape in by_shape:
            message = f"it may belong to {by_shape[tensor.shape].full_name}, but its optimizer has no parameter names"
            notes.append(Note("unconverted", key, message))
    return notes


class _StatePlanner:
    """Plans the state of one table after another. What it learns from the other keys, it looks up only once."""

    def __init__(self, catalog: TableCatalog, dense_optimizer: Forms | None) -> None:
        self._catalog = catalog
        self._dense_optimizer = dense_optimizer
        self._model_prefixes: dict[str, list[str]] = {}

    def state_paths(self, old: Table, new: Table) -> dict[State, KeyPath]:
        """Returns the state that the table is to have under its new sharding, and where."""
        fused = new.sharding.kernel != DENSE
        was_fused = old.sharding.kernel != DENSE
        # A plain optimizer's state stays under its position, unless a fused optimizer is there to take it over.
        is_plain = bool(old.states) and all(state.is_positional for state in old.states)
        if fused == was_fused or old.scales or (is_plain and not (fused and self._fused_example)):
            return {state: self._catalog.paths[state.key] for state in old.states}
        return self._states_of_other_optimizer(old, fused)

    def _states_of_other_optimizer(self, table: Table, fused: bool) -> dict[State, KeyPath]:
        """Returns the state that the fused or the dense optimizer would keep for this table, and where."""
        example = self._example(fused)
        pattern = example or (table.states[0] if table.states else None)
        if pattern is None:
            return {}
        optimizer, _ = split_owner(pattern.owner)
        if table.states and not table.states[0].is_positional:
            _, parameter = split_owner(table.states[0].owner)
        else:
            parameter = self._parameter_name(table, pattern.owner)
        paths = {}
        for name, form in self._forms(table, fused).items():
            stored_name = f"{table.name}.{name}" if fused else name
            path = _path_like(self._catalog.paths[pattern.key], optimizer, parameter, stored_name)
            paths[State(key_of(path), optimizer + parameter, name, fused, form)] = path
        return paths

    def _forms(self, table: Table, fused: bool) -> Forms:
        if self._dense_optimizer is not None and not fused:
            return self._dense_optimizer
        example = self._example(fused)
        if example:
            return example.forms
        if not fused:
            raise UsageError(
                f"Table {table.full_name!r} moves to the dense optimizer, and the checkpoint does not show which that "
                f"is. Give --dense-optimizer: one of {', '.join(DENSE_OPTIMIZERS)}."
            )
        forms = {}
        for state in table.states:
            name = dense_name(state, table.states)
            if state.form not in COUNTERS and name in _FUSED_NAMES:
                forms[_FUSED_NAMES[name]] = Form.ROW_WISE if state.form is Form.COLUMN else state.form
        return forms

    def _parameter_name(self, table: Table, example_owner: str) -> str:
        """Returns the weight's key without the model's prefix, which shows in the key of the example's parameter."""
        _, other = split_owner(example_owner)
        if other not in self._model_prefixes:
            keys = [key for key in self._catalog.entries if f".{key}".endswith(f".{other}")]
            self._model_prefixes[other] = [key.removesuffix(other) for key in keys]
        for prefix in self._model_prefixes[other]:
            if table.key.startswith(prefix):
                return table.key.removeprefix(prefix)
        return str(self._catalog.paths[table.key][-1])

    def _example(self, fused: bool) -> _Example | None:
        return self._fused_example if fused else self._dense_example

    @functools.cached_property
    def _fused_example(self) -> _Example | None:
        return self._example_among_tables(fused=True)

    @functools.cached_property
    def _dense_example(self) -> _Example | None:
        example = self._example_among_tables(fused=False)
        if example:
            return example
        for key, owner, name in named_dense_states(self._catalog, _OPTIMIZER_BY_STATE):
            return _Example(key, owner, DENSE_OPTIMIZERS[_OPTIMIZER_BY_STATE[name]])
        return None

    def _example_among_tables(self, fused: bool) -> _Example | None:
        for table in self._catalog.tables.values():
            states = [state for state in table.states if state.fused == fused and not state.is_positional]
            if states:
                return _Example(states[0].key, states[0].owner, {state.name: state.form for state in states})
        return None


def _path_like(example: KeyPath, optimizer: str, parameter: str, name: str) -> KeyPath:
    """Returns the path of a parameter's state, nested as deeply as the example is within the optimizer's prefix."""
    depth = 0
    while depth + 1 < len(example) and optimizer.startswith(f"{key_of(example[: depth + 1])}."):
        depth += 1
    outer = example[:depth]
    flat_rest = optimizer.removeprefix(f"{key_of(outer)}.") if outer else optimizer
    if flat_rest:
        return (*outer, f"{flat_rest}{parameter}.{name}")
    return (*outer, parameter, name)
