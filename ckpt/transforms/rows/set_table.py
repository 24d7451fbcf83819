"""Gives a table the rows and the optimizer state of the same table in another checkpoint."""

from dataclasses import replace

from ckpt.core.arrays import is_float
from ckpt.core.errors import UsageError, some
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.tables.keys import unwrapped
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.parameters import with_embeddings
from ckpt.tables.table import COUNTERS, Form, State, Table, TableCatalog
from ckpt.transforms.adapt.optimizer_state import convert_state, counterpart, dense_name
from ckpt.transforms.adapt.pairing import by_parameter
from ckpt.transforms.blocks import require_same_count
from ckpt.transforms.dtypes import with_dtype
from ckpt.transforms.edits import TableEdit
from ckpt.transforms.rows.row_edits import require_float_rows
from ckpt.transforms.rows.set_rows import FiniteRows, NewRows, RowSource, whole_weight, zeroed_states
from ckpt.transforms.rows.shuffle import Shuffles


class SavedRows(RowSource):
    """The tables of another checkpoint. The edited table keeps its keys, dtypes, sharding and optimizer."""

    def __init__(self, name: str, saved: TableCatalog) -> None:
        self.name = name
        self._saved = saved

    def edit(self, catalog: TableCatalog, table: Table, shuffles: Shuffles, context: Context) -> NewRows:
        old = self.same_table(table)
        require_float_rows(self._saved, old, f"be taken from {self.name}")
        if id_map_of(old) or id_map_of(table):
            raise UsageError(
                f"Table {table.full_name!r} cannot be taken from {self.name}: it is a managed-collision table, so an "
                "id has different rows in the two. Write it to Parquet with `ckpt export`, and --set it from that."
            )
        if old.key in self._saved.non_finite:
            raise UsageError(f"{old.full_name} in {self.name} holds NaN or infinity. Take it from an earlier step.")
        weight, notes = whole_weight(catalog, table, f"{old.full_name} in {self.name}", self._saved.tensor(old.key))
        tensors = {table.key: weight}
        saved_parameters = by_parameter(old)
        parameters = by_parameter(table)
        for parameter, new in parameters.items():
            saved = saved_parameters.get(parameter)
            if saved is None and len(saved_parameters) == len(parameters) == 1:
                saved = old
            states, state_notes = self._states(catalog, saved or replace(old, states=()), new, context)
            tensors.update(states)
            notes += state_notes
        return NewRows(TableEdit(table, tensors, notes=notes), non_finite=False)

    def same_table(self, table: Table) -> Table:
        """Returns the saved table of this name whose module path ends most like the table's."""
        segments = unwrapped(table.key).removesuffix(".weight").split(".")
        endings = [".".join(segments[start:]) for start in range(len(segments))]
        names = [table.key, *sorted({*endings, table.full_name, table.name}, key=len, reverse=True)]
        found = next(filter(None, map(self._saved.exactly_named, names)), [])
        matches = [saved for saved in found if isinstance(saved, Table)]
        if not matches:
            raise UsageError(
                f"{self.name} has no table {table.name!r}.{self._saved.suggestion(table.name)} "
                "Rename one there with `ckpt convert --rename`."
            )
        if len(matches) > 1:
            raise UsageError(
                f"{self.name} has several tables that could be {table.full_name!r}: "
                f"{some(saved.full_name for saved in matches)}. Keep one with `ckpt convert --include`."
            )
        return with_embeddings(self._saved, matches).tables[matches[0].key]

    def _states(
        self, catalog: TableCatalog, old: Table, new: Table, context: Context
    ) -> tuple[dict[str, LazyTensor], list[Note]]:
        """Returns one optimizer's state. It is all converted or all zero, since its moments belong together."""
        sources = {wanted: _same_quantity(wanted, old, new) for wanted in new.states}
        if any(state is None and wanted.form not in COUNTERS for wanted, state in sources.items()):
            zeros, notes = zeroed_states(catalog, new, self.name)
            message = f"{self.name} has it for another optimizer than the table's"
            return zeros, [*notes, *(Note("dropped", state.key, message) for state in old.states)]

        tensors = {}
        notes = []
        for wanted, state in sources.items():
            if state is None:
                notes.append(Note("unconverted", wanted.key, f"{self.name} has no such step count, so it stays"))
                continue
            tensors[wanted.key], own_notes = self._converted(
                catalog.tensor(wanted.key), state, old, wanted, new, context
            )
            notes += own_notes
        if any(state.fused and dense_name(state, new.states) == "exp_avg_sq" for state in new.states):
            message = f"fused Adam's step count is the kernel's, and is not taken from {self.name}"
            notes.append(Note("unconverted", new.states[0].owner, message))
        unused = [state for state in old.states if state not in sources.values()]
        message = f"{self.name} has it, and the table's optimizer has no counterpart for it"
        return tensors, [*notes, *(Note("dropped", state.key, message) for state in unused)]

    def _converted(
        self, own: LazyTensor, state: State, old: Table, wanted: State, new: Table, context: Context
    ) -> tuple[LazyTensor, list[Note]]:
        """Returns the saved `state` in the shape and the dtype of `own`, which it replaces."""
        if state.form is Form.ROW_WISE and not old.has_known_blocks:
            if wanted.form is not Form.ROW_WISE or new.blocks.count != old.blocks.count:
                raise UsageError(
                    f"{self.name} has the row-wise state of {old.full_name!r} for {old.blocks.count} column blocks of "
                    f"unknown widths. Make a copy of it with `ckpt convert --source-blocks {old.name}=WIDTHS` first."
                )
        elif wanted.form is Form.ROW_WISE:
            require_same_count(new, None)
        tensor, notes = convert_state(self._saved.tensor(state.key), state, old, wanted, new, own.shape)
        if tensor.shape != own.shape:  # a step count may be a scalar or have one element
            tensor = ArrayTensor(tensor.numpy(context).reshape(own.shape))
        if tensor.dtype != own.dtype:
            tensor, note = with_dtype(wanted.key, tensor, own.dtype, context, is_table=False)
            notes.append(note)
        if wanted.form not in COUNTERS and is_float(tensor.dtype):
            tensor = FiniteRows(f"{state.key} in {self.name}", tensor)
        return tensor, notes


def _same_quantity(wanted: State, old: Table, new: Table) -> State | None:
    """Returns the counterpart of a state, unless it only has the same name under another update rule."""
    state = counterpart(wanted, old, new)
    if state is None or dense_name(state, old.states) != dense_name(wanted, new.states):
        return None
    if state.fused == wanted.fused and state.form is not wanted.form and wanted.form not in COUNTERS:
        return None
    return state
