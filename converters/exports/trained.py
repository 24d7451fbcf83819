"""Finds the optimizer state that is zero in just the rows which training has never touched, or says why none is."""

from typing import Any

import numpy as np

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.arrays import is_float
from ckpt.core.errors import UnsupportedError, some
from ckpt.core.reading.context import Context
from ckpt.dynamic.reader import StoredDump
from ckpt.tables.dumps import OPTIMIZER_VALUES
from ckpt.tables.table import Form, State, Table
from converters.exports.table_rows import RowPart, TableRows, largest_of_each_row

_PER_ROW = (Form.ROW_WISE, Form.COLUMN, Form.ELEMENT_WISE)
# Sums and slow averages of squared gradients, the best first. A momentum alone decays to zero again.
_SQUARES = ("exp_avg_sq", "momentum2", "sum", "momentum1", "square_avg")
_INITIAL = "initial_accumulator_value"
_DECAY = "weight_decay"
_IS_DECOUPLED = "decoupled_weight_decay"
_NO_STATE = "it has no optimizer state for each row, as under SGD or when only the weights are saved"


def telling_state(checkpoint: Checkpoint, table: Table, context: Context) -> list[RowPart]:
    """Returns the state that tells which of a table's rows are trained."""

    def refusal(reason: str) -> UnsupportedError:
        return _refusal(checkpoint, table.full_name, reason)

    catalog = checkpoint.catalog
    states = [state for state in table.states if state.form in _PER_ROW and is_float(catalog.tensor(state.key).dtype)]
    if not states:
        raise refusal(_NO_STATE)
    squares = [state for name in _SQUARES for state in states if state.name == name]
    if not squares:
        raise refusal(f"its state ({some(state.name for state in states)}) may be zero in a trained row too")
    state = squares[0]
    tensor = catalog.tensor(state.key)
    if tensor.dtype.itemsize < 4 and tensor.dtype.name != "bfloat16":
        raise refusal(f"its state is {tensor.dtype}, in which the square of a small gradient is zero")
    if any(note.kind == "invented" and note.key in (state.key, state.owner) for note in checkpoint.history):
        raise refusal(f"an edit has set {state.key!r} to zero for rows that may be trained")
    settings = {} if state.fused else _dense_settings(checkpoint, state, context)
    if settings.get(_INITIAL):
        raise refusal(f"its optimizer has an {_INITIAL}, so every row has state")
    if settings.get(_DECAY) and not settings.get(_IS_DECOUPLED):
        raise refusal(f"its optimizer has a {_DECAY}, which gives every row state")
    return [RowPart(state.key, tensor, first) for first in range(0, tensor.shape[0], max(1, table.rows))]


def require_telling_dump(checkpoint: Checkpoint, stored: StoredDump) -> None:
    """Refuses a dump whose optimizer values do not tell which of its keys are trained."""
    values = stored.table.columns.get(OPTIMIZER_VALUES)
    if stored.table.count and not (values and values.width):
        raise _refusal(checkpoint, stored.dump.full_name, _NO_STATE)
    if stored.meta.get(_INITIAL):
        raise _refusal(checkpoint, stored.dump.full_name, f"its optimizer has an {_INITIAL}, so every row has state")


def require_start_at_zero(checkpoint: Checkpoint, table: TableRows, context: Context) -> None:
    """Refuses state that seems to start above zero, which not every checkpoint records. It reads up to a zero row."""
    lowest = np.inf
    count = 0
    for window in table.windows(context.move_bytes):
        largest = largest_of_each_row([part.read(window, context) for part in table.state])
        least = float(largest.min())
        if least == 0:
            return
        if least < lowest:
            lowest = least
            count = 0
        count += int(np.count_nonzero(largest == lowest))
    if count > 1:
        reason = f"no row's state is zero and {count:,} share the lowest, {lowest:g}, as with an {_INITIAL}"
        raise _refusal(checkpoint, table.name, reason)


def _dense_settings(checkpoint: Checkpoint, state: State, context: Context) -> dict[str, Any]:
    """Returns what the checkpoint records of the settings with which a torch optimizer has filled this state."""
    optimizer, _, parameter = f".{state.owner}".partition(".state.")
    settings = dict(checkpoint.catalog.settings.get(optimizer.removeprefix("."), {}).get(parameter, {}))
    values = checkpoint.catalog.values()
    groups_key = f"{optimizer}.param_groups.".removeprefix(".")
    groups = [groups_key + parameter]  # as a flattened state dict has it
    for key, value in values.items():
        if key.startswith(groups_key) and key.endswith(".params"):
            members = value.decode(context.reader, checkpoint.allow)
            if isinstance(members, (list, tuple)) and parameter in map(str, members):
                groups.append(key.removesuffix(".params"))
    for group in groups:
        for name in (_INITIAL, _DECAY, _IS_DECOUPLED):
            if f"{group}.{name}" in values:
                settings[name] = values[f"{group}.{name}"].decode(context.reader, checkpoint.allow)
    return settings


def _refusal(checkpoint: Checkpoint, name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{checkpoint.location} cannot tell which rows of table {name!r} are trained: {reason}. "
        "Leave out --trained-only. To get the rows that have changed, give the run's first checkpoint as --since."
    )
