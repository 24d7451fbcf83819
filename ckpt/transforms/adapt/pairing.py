"""Finds the saved key, table and optimizer state that each of a layout's comes from."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from ckpt.core.errors import CheckpointError
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.tables.classify import form_for, is_fused_state, split_owner
from ckpt.tables.keys import KeyPairs, top_names, unwrapped
from ckpt.tables.layout import TargetLayout
from ckpt.tables.sharding import COLUMN_WISE, TableSharding
from ckpt.tables.table import Form, Plain, State, Table, TableCatalog, Unknown


class Parameter(NamedTuple):
    """A table as one optimizer has it. `owner` is the key below which its state lies, without wrappers."""

    owner: str
    fused: bool


class StatePair(NamedTuple):
    """A saved table and a target table, each with only the state that one optimizer keeps for it."""

    old: Table
    new: Table


class Pairing:
    """Pairs a source with a target. Wrappers and nesting do not matter on either side.

    Attributes:
        saved_keys: The source key of each of the target's tensors that has one.
        target_keys: The reverse.
        collisions: An error for each target key whose source is ambiguous.
        states: For each table of the target, a pair for each optimizer whose state for it was saved.
        tables: The target table of each source table that has one, by the source's key.
    """

    def __init__(self, source: TableCatalog, target: TargetLayout) -> None:
        self._source = source
        self._target = target
        self._pairs = target.pairs or KeyPairs(source.entries, target.tensors, top_names(source.paths, target.paths))
        self.saved_keys: dict[str, str] = {}
        self.collisions: dict[str, CheckpointError] = {}
        for key in target.tensors:
            try:
                saved = self._pairs.saved_key(key)
            except CheckpointError as error:
                self.collisions[key] = error
                continue
            if saved is not None and saved in source.entries:  # a warm start pairs the keys that it leaves out too
                self.saved_keys[key] = saved
        self.target_keys = {saved: key for key, saved in self.saved_keys.items()}

        self._saved_parameters: dict[Parameter, Table] = {}
        for table in source.tables.values():
            self._saved_parameters.update(by_parameter(table))
        wanted = {key: by_parameter(table) for key, table in target.tables.items()}
        self._claimed = {parameter for parameters in wanted.values() for parameter in parameters}
        self.states: dict[str, list[StatePair]] = {}
        for key, parameters in wanted.items():
            self.states[key] = []
            for parameter, new in parameters.items():
                old = self._saved_state(parameter, new)
                if old is not None:
                    self.states[key].append(StatePair(old, new))
        self.tables = self._paired_tables()

    def settings_of(self, state: State) -> dict[str, Any]:
        """Returns what the source records about this state's parameter, beside the optimizer's state dict."""
        return self._settings.get(unwrapped(state.owner), {})

    @functools.cached_property
    def _settings(self) -> dict[str, dict[str, Any]]:
        by_owner = {}
        for optimizer, parameters in self._source.settings.items():
            for name, settings in parameters.items():
                by_owner[unwrapped(f"{optimizer}.state.{name}")] = settings
        return by_owner

    def _paired_tables(self) -> dict[str, Table]:
        """A table is found by its weight. Failing that, it is found by its optimizer state."""
        tables = {}
        for key, pairs in self.states.items():
            for old, _ in pairs:
                if old.key in self._source.tables:
                    tables[old.key] = self._target.tables[key]
        for key, table in self._target.tables.items():
            saved = self.saved_keys.get(key)
            if saved is not None and saved in self._source.tables:
                tables[saved] = table
        return tables

    def _saved_state(self, parameter: Parameter, new: Table) -> Table | None:
        """Returns the saved table that holds this parameter's optimizer state, with only that state, or None."""
        if parameter in self._saved_parameters:
            return self._saved_parameters[parameter]
        other_kind = Parameter(parameter.owner, not parameter.fused)
        if other_kind in self._saved_parameters and other_kind not in self._claimed:
            return self._saved_parameters[other_kind]
        keys = [] if self._target.is_planned else self._pairs.saved_below(parameter.owner)
        keys = [key for key in keys if key in self._source.entries]
        if keys:
            return self._state_without_table(keys, parameter, new)
        return self._state_of_other_optimizer(parameter, new)

    def _state_of_other_optimizer(self, parameter: Parameter, new: Table) -> Table | None:
        """A table changes its optimizer with its sharding, and the fused and the dense one may be saved apart."""
        table = self._source.tables.get(self.saved_keys.get(new.key, ""))
        if table is not None:
            candidates = list(by_parameter(table))
        else:
            _, name = split_owner(parameter.owner)
            namesakes = self._parameters_by_table_name.get(new.name, ())
            candidates = [saved for saved in namesakes if saved.owner.endswith(f".{name}")]
        for saved in candidates:
            if saved.fused != parameter.fused and saved not in self._claimed:
                return self._saved_parameters[saved]
        return None

    @functools.cached_property
    def _parameters_by_table_name(self) -> dict[str, list[Parameter]]:
        by_name: dict[str, list[Parameter]] = {}
        for parameter, table in self._saved_parameters.items():
            by_name.setdefault(table.name, []).append(parameter)
        return by_name

    def _state_without_table(self, keys: list[str], parameter: Parameter, new: Table) -> Table | None:
        """Describes state that was saved without its weight, as that of a table with the target's shape."""
        states = []
        for key in keys:
            tensor = self._source.entries[key]
            fused = is_fused_state(key)
            state = State.at(key, key.rpartition(".")[2], fused, Form.UNKNOWN)
            if isinstance(tensor, LazyTensor) and unwrapped(state.owner) == parameter.owner:
                states.append(replace(state, form=form_for(state.name, fused, tensor.shape, new.sharding.shape)))
        if not states:
            return None
        if states[0].fused != parameter.fused and Parameter(parameter.owner, states[0].fused) in self._claimed:
            return None

        lengths = [self._source.tensor(state.key).shape[0] for state in states if state.form is Form.ROW_WISE]
        count = lengths[0] // new.rows if lengths else 1
        widths = tuple(self.settings_of(states[0]).get("column_blocks", ()))
        if lengths and widths and (len(widths) != count or sum(widths) != new.dim):
            return None  # it is for a table of another shape
        return replace(
            new,
            key=states[0].owner,
            sharding=TableSharding(COLUMN_WISE, new.sharding.shape, column_blocks=widths if count > 1 else ()),
            states=tuple(states),
            kind=Plain(),
            unknown_blocks=Unknown(count) if count > 1 and not widths else None,
        )


def by_parameter(table: Table) -> dict[Parameter, Table]:
    """Returns the table once for each optimizer that has it, with only that optimizer's state."""
    groups: dict[tuple[str, bool], list[State]] = {}
    for state in table.states:
        groups.setdefault((state.owner, state.fused), []).append(state)
    tables = {}
    for (owner, fused), states in groups.items():
        tables[Parameter(unwrapped(owner), fused)] = table if len(groups) == 1 else replace(table, states=tuple(states))
    return tables
