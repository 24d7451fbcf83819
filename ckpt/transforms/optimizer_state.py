"""Makes a table's optimizer state follow it to another sharding. `reshard` and `load` both come here."""

from collections.abc import Sequence

from ckpt.core.boxes import Box
from ckpt.core.context import Context
from ckpt.core.errors import CheckpointError
from ckpt.core.tensors import ArrayTensor, LazyTensor
from ckpt.tables.sharding import format_blocks
from ckpt.tables.table import COUNTERS, Form, State, Table, TableCatalog
from ckpt.transforms.regroup import Blocks, Regrouped, changes

_SECOND_MOMENTS = ("exp_avg_sq", "momentum2")


def check_movable(table: Table) -> None:
    if table.obstacle:
        raise CheckpointError(
            f"Table {table.full_name!r} cannot be moved by slicing: {table.obstacle}. "
            "Load it under the sharding that it was saved with, or leave it out with `ckpt convert --exclude`."
        )


def role(state: State, siblings: Sequence[State]) -> str:
    """What a dense optimizer would call it. A fused one calls Adagrad's sum and Adam's average both `momentum1`."""
    if state.form in COUNTERS:
        return "step"
    if state.fused and state.name == "momentum1":
        return "exp_avg" if any(other.name in _SECOND_MOMENTS for other in siblings) else "sum"
    return "exp_avg_sq" if state.name in _SECOND_MOMENTS else state.name


def counterpart(wanted: State, old: Table, new: Table) -> State | None:
    if any(state.fused == wanted.fused for state in old.states):
        same = [s for s in old.states if (s.name, s.fused) == (wanted.name, wanted.fused)]
        return next((s for s in same if s.key == wanted.key), same[0] if same else None)
    return next((s for s in old.states if role(s, old.states) == role(wanted, new.states)), None)


def carried(catalog: TableCatalog, state: State, old: Table, wanted: State, new: Table) -> LazyTensor:
    """`state` of the old table as `wanted` of the new one. The catalog gets a note for each inexact step."""
    source = catalog.tensor(state.key)
    if state.key != wanted.key and state.fused != wanted.fused:
        catalog.note("changed", wanted.key, f"was {state.key}")
    if wanted.form in COUNTERS:
        return source if state.form is wanted.form is Form.SCALAR else _counter(catalog, state, wanted, new)
    before, after = Blocks.of(old, state.form), Blocks.of(new, wanted.form)
    if before == after:
        return source
    for kind in changes(before, after):
        how = "each new value is the width-weighted mean of those it covers" if kind == "merged" else "values repeat"
        catalog.note(kind, wanted.key, f"{_describe(before)} -> {_describe(after)}; {how}")
    return Regrouped(source, before, after)


def state_shape(state: State, table: Table) -> tuple[int, ...]:
    if state.form in COUNTERS:
        return (len(table.sharding.shard_ranks(table.topology)),) if state.form is Form.PER_SHARD else ()
    return Blocks.of(table, state.form).shape


def _counter(catalog: TableCatalog, state: State, wanted: State, new: Table) -> LazyTensor:
    source = catalog.tensor(state.key)
    with Context() as context:
        steps = source.numpy(context, Box.whole(source.shape))
    if steps.min() != steps.max():
        catalog.note("merged", wanted.key, f"the shards' step counts differ; all now have {steps.max()}")
    return ArrayTensor.full(state_shape(wanted, new), steps.max(), source.dtype)


def _describe(blocks: Blocks) -> str:
    if blocks.form is Form.ELEMENT_WISE:
        return "element-wise state"
    return f"row-wise state over columns {format_blocks(blocks.widths)}"
