"""Makes one optimizer tensor follow its table to another sharding."""

from collections.abc import Collection, Sequence

from ckpt.core.boxes import Box, Shape
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.tables.sharding import format_blocks
from ckpt.tables.table import COUNTERS, Form, State, Table
from ckpt.transforms.adapt.regroup import Blocks, Regrouped, changes
from ckpt.transforms.blocks import require_same_count

_SECOND_MOMENTS = ("exp_avg_sq", "momentum2")
_STEP_COUNTS = ("step", "iter")
_REGROUPINGS = {"merged": "each new value is the width-weighted mean of those it covers", "split": "values repeat"}


def dense_name(state: State, siblings: Sequence[State]) -> str:
    """Returns a dense optimizer's name for it. A fused one calls Adagrad's sum and Adam's average both `momentum1`."""
    if state.form in COUNTERS and state.name in _STEP_COUNTS:
        return "step"
    if state.fused and state.name == "momentum1":
        return "exp_avg" if is_adam(siblings) else "sum"
    return "exp_avg_sq" if state.name in _SECOND_MOMENTS else state.name


def is_adam(states: Sequence[State]) -> bool:
    """Whether an optimizer with this state keeps a running average of squares."""
    return any(state.name in _SECOND_MOMENTS for state in states)


def has_fused_counterpart(names: Collection[str]) -> bool:
    """Whether a dense optimizer with state of these names is of Adagrad's or Adam's kind, as the fused ones are."""
    return "sum" in names or ("exp_avg" in names and "exp_avg_sq" in names)


def counterpart(wanted: State, old: Table, new: Table) -> State | None:
    """Returns the old table's state from which this state of the new table is made, or None."""
    if any(state.fused == wanted.fused for state in old.states):
        matches = [state for state in old.states if state.name == wanted.name and state.fused == wanted.fused]
        matches.sort(key=lambda state: state.key != wanted.key)
    elif is_adam(old.states) != is_adam(new.states):
        return None  # an average of gradients is no use without that of their squares, nor a count without its moments
    else:
        name = dense_name(wanted, new.states)
        matches = [state for state in old.states if dense_name(state, old.states) == name]
    return matches[0] if matches else None


def convert_state(
    source: LazyTensor, state: State, old: Table, wanted: State, new: Table, shape: Shape | None = None
) -> tuple[LazyTensor, list[Note]]:
    """Returns `source`, which is `state` of the old table, as `wanted` of the new one, and notes on what changed.

    `shape` is that of `wanted`, if the new table does not tell: a counter may be a scalar or have one element.
    """
    notes = []
    if state.key != wanted.key and state.fused != wanted.fused:
        notes.append(Note("changed", wanted.key, f"was {state.key}"))
    if state.form is wanted.form is Form.SCALAR:
        return source, notes
    if wanted.form in COUNTERS:
        counter, counter_notes = _convert_counter(source, wanted, state_shape(wanted, new) if shape is None else shape)
        return counter, notes + counter_notes
    if state.form is Form.ROW_WISE and not old.has_known_blocks:
        require_same_count(old, new.blocks.count if wanted.form is Form.ROW_WISE else None)
        message = (
            f"copied as it is for {old.blocks.count} column blocks of unknown widths, which is right only for a job "
            "with the blocks that it was trained with"
        )
        return source, [*notes, Note("unchecked", wanted.key, message)]
    if state.form is wanted.form is Form.ELEMENT_WISE:
        return source, notes

    before = Blocks.of(old, state.form)
    after = Blocks.of(new, wanted.form)
    if before == after:
        return source, notes
    for kind in changes(before, after):
        notes.append(Note(kind, wanted.key, f"{_describe(before)} -> {_describe(after)}; {_REGROUPINGS[kind]}"))
    return Regrouped(source, before, after), notes


def state_shape(state: State, table: Table) -> Shape:
    """Returns the shape that this state has under the table's sharding."""
    if state.form is Form.SCALAR:
        return ()
    if state.form is Form.PER_SHARD:
        return (len(table.sharding.shard_ranks(table.topology)),)
    if state.form is Form.ROW_WISE:
        return (table.rows * table.blocks.count,)
    return (table.rows, 1) if state.form is Form.COLUMN else table.sharding.shape


def _convert_counter(source: LazyTensor, wanted: State, shape: Shape) -> tuple[LazyTensor, list[Note]]:
    with Context() as context:
        steps = source.numpy(context, Box.whole(source.shape))
    notes = []
    if steps.min() != steps.max():
        notes.append(Note("merged", wanted.key, f"the shards' step counts differ; all now have {steps.max()}"))
    return ArrayTensor.full(shape, steps.max(), source.dtype), notes


def _describe(blocks: Blocks) -> str:
    if blocks.form is Form.ELEMENT_WISE:
        return "element-wise state"
    return f"row-wise state over columns {format_blocks(blocks.widths)}"
