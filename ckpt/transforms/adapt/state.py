"""The part of `adapt` that makes the optimizer state of the target's tables from the saved state."""

import functools
from collections.abc import Sequence

from ckpt.core.boxes import Shape
from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.core.text import format_shape
from ckpt.tables.classify import is_fused_state, is_numbered_state, named_dense_states, split_owner
from ckpt.tables.keys import unwrapped
from ckpt.tables.layout import TargetLayout
from ckpt.tables.table import Form, State, Table, TableCatalog
from ckpt.transforms.adapt.optimizer_state import convert_state, counterpart, dense_name, is_adam
from ckpt.transforms.adapt.pairing import Pairing

_STARTS_AT_ONE = ("mu_product",)  # NAdam's


class StateAdapter:
    """Converts the state of one table after another. State that it leaves out goes by its key alone.

    Attributes:
        tensors: The converted and invented state, by the target's key.
        origins: The source key of each converted one.
        dropped: The source keys that are given up, each with a note.
        notes: What the user is to be told.
    """

    def __init__(self, source: TableCatalog, target: TargetLayout, pairing: Pairing) -> None:
        self._source = source
        self._target = target
        self._pairing = pairing
        self.tensors: dict[str, LazyTensor] = {}
        self.origins: dict[str, str] = {}
        self.dropped: set[str] = set()
        self.notes: list[Note] = []

    def convert(self, table: Table) -> None:
        """Makes the state of one of the target's tables.

        Raises:
            CheckpointError: If the saved state cannot be converted.
        """
        pairs = self._pairing.states[table.key]
        for old, new in pairs:
            if old.states[0].fused and new.states[0].fused and is_adam(old.states) != is_adam(new.states):
                raise CheckpointError(
                    f"{old.states[0].owner!r} was saved by another kind of fused optimizer: only one of the two keeps "
                    "Adam's moments. Build the optimizer as it was, or exclude it to start it afresh."
                )
            if old.sharding.shape == new.sharding.shape:
                self._convert_pair(old, new)
            elif new.key not in self._pairing.saved_keys:  # otherwise the weight's shape is reported
                raise CheckpointError(
                    f"{old.states[0].owner!r} is the state of a table that is {format_shape(old.sharding.shape)} in "
                    f"the checkpoint and {format_shape(new.sharding.shape)} here."
                )
        moved = [pair for pair in pairs if pair.old.states[0].fused != pair.new.states[0].fused]
        if self._target.is_planned or (table.key in self._target.moved and not moved):
            saved = self._source.tables.get(self._pairing.saved_keys.get(table.key, ""))
            self._complete(table, table.states, saved.states if saved else ())
        else:
            for old, new in moved:
                self._complete(table, new.states, old.states)

    def unchecked_blocks(self, key: str, saved: str) -> Note | None:
        """Returns a note if this is row-wise state that is copied without a look at its column blocks."""
        spec = self._target.tensors[key]
        if not is_row_wise_state(key, spec.shape):
            return None
        state = State.at(saved, saved.rpartition(".")[2], True, Form.ROW_WISE)
        recorded = self._pairing.settings_of(state).get("column_blocks")
        if saved in self._saved_tables:
            has_one_block = self._saved_tables[saved].blocks.count == 1
        elif recorded:
            has_one_block = len(recorded) == 1
        else:
            has_one_block = len(self._source.tensor(saved).shards) == 1 and spec.is_whole
        if has_one_block:
            return None
        side = "loaded" if saved in self._saved_tables else "saved"
        return Note("unchecked", key, f"{side} without its table, so its column blocks are taken on trust")

    def _convert_pair(self, old: Table, new: Table) -> None:
        wanted_here = [wanted for wanted in new.states if wanted.key in self._target.tensors]
        has_converted = False
        for wanted in wanted_here:
            state = counterpart(wanted, old, new)
            if state is not None and self._can_convert(state, old, wanted, new):
                shape = self._target.tensors[wanted.key].shape
                tensor, notes = convert_state(self._source.tensor(state.key), state, old, wanted, new, shape)
                self.tensors[wanted.key] = tensor
                self.origins[wanted.key] = state.key
                self.notes += notes
                has_converted = True
        if has_converted and not self._target.is_planned:
            self._note_lost_step_count(old, new)

    def _can_convert(self, state: State, old: Table, wanted: State, new: Table) -> bool:
        if Form.UNKNOWN in (state.form, wanted.form):
            return False
        if state.fused == wanted.fused and state.form is not wanted.form:
            return False  # another form means another update rule, and the shape check refuses it
        if old.has_known_blocks:
            return wanted.form is not Form.ROW_WISE or new.has_known_blocks
        # Only a table that is in the checkpoint can have its blocks stated.
        return state.form is not Form.ROW_WISE or old.key in self._source.tables

    def _note_lost_step_count(self, old: Table, new: Table) -> None:
        is_fused_adam = any(state.fused and state.name == "exp_avg_sq" for state in new.states)
        if is_fused_adam and "kernel" not in self._pairing.settings_of(old.states[0]):
            message = "stock DCP does not save fused Adam's step count; call set_optimizer_step() to restore it"
            self.notes.append(Note("invented", new.states[0].owner, message))

    def _complete(self, table: Table, wanted: Sequence[State], saved: Sequence[State]) -> None:
        """Invents what a table's new optimizer lacks, and drops what it has no place for."""
        here = [state for state in wanted if state.key in self._target.tensors]
        if wanted and not here:
            return  # other ranks hold its shards
        taken = {self.origins[state.key] for state in here if state.key in self.origins}
        for state in here:
            if state.key not in self.tensors and state.key not in self._pairing.saved_keys:
                self._invent(state, has_history=bool(taken))
        for state in saved:
            if state.key not in taken and state.key not in self._pairing.target_keys:
                self._drop(state, f"the new optimizer of {table.name} has no counterpart for it")

    def _drop(self, state: State, reason: str) -> None:
        self.dropped.add(state.key)
        self.notes.append(Note("dropped", state.key, reason))

    def _invent(self, wanted: State, *, has_history: bool) -> None:
        """Makes zeros, as in a fresh optimizer. Moments that came along need their age, for bias correction."""
        spec = self._target.tensors[wanted.key]
        step = None
        if has_history and wanted.form is Form.SCALAR and dense_name(wanted, ()) == "step":
            optimizer, _ = split_owner(wanted.owner)
            step = self._step_keys.get(unwrapped(optimizer))
        if step is not None and self._source.tensor(step).shape == spec.shape:
            self.tensors[wanted.key] = self._source.tensor(step)
            message = f"copied from {step}"
        else:
            start = int(wanted.name in _STARTS_AT_ONE)
            self.tensors[wanted.key] = ArrayTensor.full(spec.shape, start, spec.dtype)
            message = f"the checkpoint has no counterpart, so it starts at {'one' if start else 'zero'}"
        self.notes.append(Note("invented", wanted.key, message))

    @functools.cached_property
    def _step_keys(self) -> dict[str, str]:
        """The key of some parameter's step count, by the prefix of each dense optimizer's state."""
        keys: dict[str, str] = {}
        for key, owner, _ in named_dense_states(self._source, ("step",)):
            if isinstance(self._source.entries[key], LazyTensor):
                optimizer, _ = split_owner(owner)
                keys.setdefault(unwrapped(optimizer), key)
        for key, entry in self._source.entries.items():
            if key.endswith(".step") and is_numbered_state(key) and isinstance(entry, LazyTensor):
                optimizer, _ = split_owner(key)
                keys.setdefault(unwrapped(optimizer), key)
        return keys

    @functools.cached_property
    def _saved_tables(self) -> dict[str, Table]:
        return {state.key: table for table in self._source.tables.values() for state in table.states}


def is_row_wise_state(key: str, shape: Shape) -> bool:
    """Returns whether a key and a shape are those of a fused optimizer's value for each row and column block."""
    return len(shape) == 1 and not key.endswith(".iter") and is_fused_state(key)
