"""The optimizer state that a load creates, and that it converts on the way."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ckpt.core.catalog import Value, key_of
from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.tensors import ArrayTensor, LazyTensor
from ckpt.state.compat.optimizers import wrapped_optimizer
from ckpt.state.tensors import torch_dtype
from ckpt.tables import sharding as types
from ckpt.tables.keys import KeyIndex, unwrapped
from ckpt.tables.recognize import form_of
from ckpt.tables.table import COUNTERS, Form, State, Table, TableCatalog
from ckpt.training.live import LiveState
from ckpt.training.optimizers import LiveParameter
from ckpt.transforms.optimizer_state import convert_state, counterpart

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class OptimizerMatcher:
    def __init__(self, catalog: TableCatalog, index: KeyIndex, live: LiveState) -> None:
        self._catalog, self._index, self._live = catalog, index, live
        self.notes: list[Note] = []
        self._created: list[tuple[LiveParameter, dict[str, Any]]] = []
        self._tables = {state.key: table for table in catalog.tables.values() for state in table.states}

    def match(self, used: set[str]) -> dict[str, LazyTensor]:
        """The live state of tables, as it is made from the saved state. Other state goes by its key alone."""
        converted: dict[str, LazyTensor] = {}
        for key, optimizer in self._live.optimizers.items():
            for parameter in optimizer.parameters:
                old = self._saved_table(parameter)
                if not parameter.state and not parameter.is_fused:
                    self._create(parameter, old)
                if old:
                    converted.update(self._convert(parameter, old, used))
                elif parameter.is_fused:
                    self._check_blocks(parameter, self._catalog.settings.get(key, {}))
        return converted

    def install(self) -> None:
        for parameter, state in self._created:
            parameter.owner.state[parameter.weight] = state
        for key, optimizer in self._live.optimizers.items():
            optimizer.restore(self._catalog.settings.get(key, {}))

    def _note(self, kind: str, key: str, message: str) -> None:
        self.notes.append(Note(kind, key, message))

    def _saved_table(self, parameter: LiveParameter) -> Table | None:
        """With only the state that this optimizer's key has. Failing that, fused and dense were saved apart."""
        own = self._index.below(key_of(parameter.path))
        if table := next((self._tables[key] for key in own if key in self._tables), None):
            return replace(table, states=tuple(state for state in table.states if state.key in own))
        name = f".{unwrapped(parameter.name)}"
        if own or not name.endswith(".weight") or not (parameter.is_fused or parameter.table):
            return None
        tables = (table for table in self._tables.values() if unwrapped(table.states[0].owner).endswith(name))
        return next((table for table in tables if table.states[0].fused != parameter.is_fused), None)

    def _create(self, parameter: LiveParameter, old: Table | None) -> None:
        """Adam and others make their state at their first step. A fresh one has nothing to load into."""
        if parameter.dense_shards and not parameter.dense_shards.local_shards:
            return
        prefix = f"{unwrapped(key_of(parameter.path))}."
        saved = {unwrapped(key).removeprefix(prefix): key for key in self._index.below(key_of(parameter.path))}
        state = {name: self._like(parameter, key) for name, key in saved.items() if "." not in name}
        if (saved or old) and isinstance(wrapped_optimizer(parameter.owner), torch.optim.Adam):
            names = (*_ADAM_STATE, *(name for name in state if name == "max_exp_avg_sq"))
            state = {name: state[name] if name in state else self._fresh(parameter, name == "step") for name in names}
        if state:
            self._created.append((parameter, state))
        for name in state:
            self._live.visit_state_entry(parameter, state, name)

    def _like(self, parameter: LiveParameter, key: str) -> Any:
        saved, table = self._catalog.entries[key], parameter.dense_shards
        if isinstance(saved, Value):
            return None
        if not saved.shape:
            return self._fresh(parameter, is_scalar=True).to(torch_dtype(saved.dtype))
        shape = table.shape if table else tuple(parameter.weight.shape)
        # State of the parameter's rank and another size is a mistake, which the shape check then reports.
        if (
            len(saved.shape) == len(shape)
            and (saved.shape == shape or 1 not in saved.shape)
            and parameter.weight.numel()
        ):
            return self._fresh(parameter, is_scalar=False)
        return torch.zeros(saved.shape, dtype=torch_dtype(saved.dtype), device=parameter.weight.device)

    def _fresh(self, parameter: LiveParameter, is_scalar: bool) -> torch.Tensor:
        if not is_scalar:
            return torch.zeros_like(parameter.weight, requires_grad=False)
        defaults = wrapped_optimizer(parameter.owner).defaults
        on_device = defaults.get("fused") or defaults.get("capturable")
        return torch.zeros((), device=parameter.weight.device if on_device else "cpu")

    def _convert(self, parameter: LiveParameter, old: Table, used: set[str]) -> dict[str, LazyTensor]:
        new, converted = self._live_table(parameter, old), {}
        if new.sharding.shape != old.sharding.shape:
            return {}  # the shape check reports it
        sources = {wanted: counterpart(wanted, old, new) for wanted in new.states if wanted.form is not Form.UNKNOWN}
        for wanted, state in sources.items():
            # Between two fused optimizers, another form means another rule, and the shape check refuses it.
            if state and state.form is not Form.UNKNOWN and (state.form is wanted.form or state.fused != wanted.fused):
                used.add(state.key)
                converted[wanted.key], notes = convert_state(self._catalog.tensor(state.key), state, old, wanted, new)
                self.notes += notes
        if converted and old.states[0].fused != parameter.is_fused:
            converted.update(self._counters(old, new, sources, used))
        has_settings = any(unwrapped(parameter.name) in settings for settings in self._catalog.settings.values())
        if parameter.is_fused and not has_settings and any(state.name == "exp_avg_sq" for state in new.states):
            message = "stock DCP does not save fused Adam's step count; call set_optimizer_step() to restore it"
            self._note("invented", key_of(parameter.path), message)
        return converted

    def _counters(
        self, old: Table, new: Table, sources: dict[State, State | None], used: set[str]
    ) -> dict[str, LazyTensor]:
        """A dense optimizer counts its steps in its state and a fused one does not, so a count comes or goes."""
        for state in old.states:
            if state.form in COUNTERS and state.key not in used:
                used.add(state.key)
                self._note("dropped", state.key, "the fused optimizer has no counterpart for it")
        invented: dict[str, LazyTensor] = {}
        for wanted in (wanted for wanted, state in sources.items() if not state and wanted.form in COUNTERS):
            optimizer = wanted.key.partition(".state.")[0]
            step = next((key for key in self._index.below(optimizer) if key.endswith(".step")), None)
            target = self._live.tensors[wanted.key]
            fits = step and getattr(self._catalog.entries[step], "shape", None) == target.shape
            invented[wanted.key] = (
                self._catalog.tensor(step) if step and fits else ArrayTensor.full(target.shape, 0, target.dtype)
            )
            self._note("invented", wanted.key, f"copied from {step}" if fits else "it starts at zero")
        return invented

    def _live_table(self, parameter: LiveParameter, old: Table) -> Table:
        """Only what state depends on: the shape, the column blocks and the number of shards."""
        owner, shape = key_of(parameter.path), tuple(parameter.weight.size())
        sharding = types.TableSharding(
            types.DATA_PARALLEL, parameter.dense_shards.shape if parameter.dense_shards else shape
        )
        if parameter.is_fused:
            count = len(parameter.weight.metadata().shards_metadata)
            sharding = types.TableSharding(types.GRID_SHARD, shape, parameter.column_blocks, ranks=(0,) * count)
        table, states = replace(old, sharding=sharding, unknown_blocks=None), []
        created = next((state for own, state in self._created[-1:] if own is parameter), parameter.state)
        for name in created:
            if (tensor := self._live.tensors.get(key := f"{owner}.{name}")) is not None:
                state = State(key, owner, name.rpartition(".")[2], parameter.is_fused, Form.UNKNOWN)
                states.append(replace(state, form=form_of(state, tensor.shape, table)))
        return replace(table, states=tuple(states))

    def _check_blocks(self, parameter: LiveParameter, settings: dict[str, Any]) -> None:
        """For state that was saved without its table, where equal shapes may hide different column blocks."""
        owner, blocks = key_of(parameter.path), parameter.column_blocks
        row_wise = any(len(value.size()) == 1 for value in parameter.state.values())
        if len(blocks) == 1 or not row_wise or not self._index.below(owner):
            return
        saved = settings.get(unwrapped(parameter.name), {}).get("column_blocks")
        if saved is None:
            self._note("unchecked", owner, "saved without its table, so its column blocks are taken on trust")
        elif tuple(saved) != blocks:
            raise CheckpointError(
                f"{owner!r} was saved for column blocks {saved} and without its table, and the model has {blocks}. "
                "Load the folder that holds both the model and the optimizer."
            )
