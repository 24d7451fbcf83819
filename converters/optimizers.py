"""Offline there is no optimizer to ask, so the state that a moved table needs is worked out from its neighbours."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ckpt.core.arrays import dtype_named
from ckpt.core.catalog import KeyPath, key_of
from ckpt.core.errors import UsageError
from ckpt.core.tensors import ArrayTensor, LazyTensor
from ckpt.core.text import one_of
from ckpt.tables.owners import NUMBERED_STATE
from ckpt.tables.sharding import DENSE
from ckpt.tables.table import COUNTERS, Form, State, Table, TableCatalog
from ckpt.transforms.optimizer_state import carried, counterpart, role, state_shape

_ADAM = {"exp_avg": Form.ELEMENT_WISE, "exp_avg_sq": Form.ELEMENT_WISE, "step": Form.SCALAR}
DENSE_OPTIMIZERS = {
    "adagrad": {"sum": Form.ELEMENT_WISE, "step": Form.SCALAR},
    "rowwise_adagrad": {"sum": Form.COLUMN, "step": Form.SCALAR},
    "adam": _ADAM,
    "adamw": _ADAM,
    "sgd": {},
}
_FUSED_NAMES = {"sum": "momentum1", "exp_avg": "momentum1", "exp_avg_sq": "exp_avg_sq"}
_TELLTALES = {"sum": "adagrad", "exp_avg": "adam", "momentum_buffer": "sgd"}
_OWNER = re.compile(r"(?s)(.*?(?:^|\.)state\.|)(.*)")  # the optimizer's prefix, then the parameter's name


class _Example(NamedTuple):
    """One parameter's state, as a pattern for another's."""

    key: str
    owner: str
    forms: dict[str, Form]


def with_moved_state(catalog: TableCatalog, tables: dict[str, Table], dense_optimizer: str | None) -> TableCatalog:
    """The catalog with these tables in place of its own, and their state converted to suit."""
    name = dense_optimizer and one_of(dense_optimizer, DENSE_OPTIMIZERS, "a known dense optimizer")
    result = catalog.copy()
    examples = {True: _example(catalog, fused=True), False: _example(catalog, fused=False) or _dense_example(catalog)}
    for key, new in tables.items():
        old, fused = catalog.tables[key], new.sharding.kernel != DENSE
        paths = {state: catalog.paths[state.key] for state in old.states}
        if fused != (old.sharding.kernel != DENSE) and not catalog.scales_of(old):
            paths = _wanted(catalog, old, fused, examples[fused], name)
        new = result.tables[key] = replace(new, states=tuple(paths))
        _move(result, old, new, paths, examples[fused])
    return result


def note_unnamed_state(catalog: TableCatalog, changed: Iterable[Table]) -> None:
    """A plain torch optimizer numbers its parameters, so its state cannot follow a table."""
    shapes = {table.sharding.shape: table for table in changed}
    for key, tensor in catalog.tensors().items():
        if NUMBERED_STATE.search(key) and tensor.shape in shapes:
            message = f"it may belong to {shapes[tensor.shape].full_name}, but its optimizer has no parameter names"
            catalog.note("unconverted", key, message)


def _move(catalog: TableCatalog, old: Table, new: Table, paths: dict[State, KeyPath], example: _Example | None) -> None:
    sources = {wanted: counterpart(wanted, old, new) for wanted in new.states}
    tensors = {}
    for wanted, state in sources.items():
        if state:
            tensors[wanted] = carried(catalog, state, old, wanted, new)
        else:
            tensors[wanted] = _invented(catalog, wanted, new, example if any(sources.values()) else None)
    for state in old.states:
        if state not in sources.values():
            catalog.note("dropped", state.key, f"{new.sharding.sharding_type}'s optimizer has no counterpart for it")
        if state not in paths:
            catalog.remove(state.key)
    for wanted, tensor in tensors.items():
        catalog.add(paths[wanted], tensor)


def _invented(catalog: TableCatalog, wanted: State, table: Table, example: _Example | None) -> LazyTensor:
    """Zeros, as in a fresh optimizer. Moments that came along need their age too, for Adam's bias correction."""
    if example and wanted.form is Form.SCALAR and (step := f"{example.owner}.{wanted.name}") in catalog.entries:
        catalog.note("invented", wanted.key, f"copied from {step}")
        return catalog.tensor(step)
    catalog.note("invented", wanted.key, "the checkpoint has no counterpart, so it starts at zero")
    dtype = dtype_named("int64" if wanted.form is Form.PER_SHARD else "float32")
    return ArrayTensor.full(state_shape(wanted, table), 0, dtype)


def _wanted(
    catalog: TableCatalog, table: Table, fused: bool, example: _Example | None, dense_optimizer: str | None
) -> dict[State, KeyPath]:
    """The state that the other kind of optimizer keeps for this table, and where."""
    own = _Example(table.states[0].key, table.states[0].owner, {}) if table.states else None
    pattern = example or own
    if pattern is None:
        return {}
    if dense_optimizer and not fused:
        forms = DENSE_OPTIMIZERS[dense_optimizer]
    elif example:
        forms = example.forms
    elif fused:
        kept = [(role(s, table.states), s.form) for s in table.states if s.form not in COUNTERS]
        forms = {_FUSED_NAMES[r]: Form.ROW_WISE if f is Form.COLUMN else f for r, f in kept if r in _FUSED_NAMES}
    else:
        raise UsageError(
            f"Table {table.full_name!r} moves to the dense optimizer, and the checkpoint does not show which that is. "
            f"Give --dense-optimizer: one of {', '.join(DENSE_OPTIMIZERS)}."
        )
    prefix = _split(pattern.owner)[0]
    parameter = _split(own.owner)[1] if own else _parameter_name(catalog, table, pattern)
    result = {}
    for name, form in forms.items():
        path = _path_like(catalog.paths[pattern.key], prefix, parameter, f"{table.name}.{name}" if fused else name)
        result[State(key_of(path), prefix + parameter, name, fused, form)] = path
    return result


def _split(owner: str) -> tuple[str, str]:
    match = _OWNER.match(owner)
    assert match
    return match[1], match[2]


def _parameter_name(catalog: TableCatalog, table: Table, example: _Example) -> str:
    """The weight's key without the model's prefix, which shows in the key of the example's parameter."""
    other = _split(example.owner)[1]
    prefixes = (key.removesuffix(other) for key in catalog.entries if f".{key}".endswith(f".{other}"))
    prefix = next((prefix for prefix in prefixes if table.key.startswith(prefix)), None)
    return str(catalog.paths[table.key][-1]) if prefix is None else table.key.removeprefix(prefix)


def _path_like(example: KeyPath, prefix: str, parameter: str, name: str) -> KeyPath:
    depth = max(n for n in range(len(example)) if n == 0 or prefix.startswith(f"{key_of(example[:n])}."))
    rest = prefix.removeprefix(f"{key_of(example[:depth])}.") if depth else prefix
    return (*example[:depth], f"{rest}{parameter}.{name}") if rest else (*example[:depth], parameter, name)


def _example(catalog: TableCatalog, fused: bool) -> _Example | None:
    for table in catalog.tables.values():
        if states := [state for state in table.states if state.fused == fused]:
            return _Example(states[0].key, states[0].owner, {state.name: state.form for state in states})
    return None


def _dense_example(catalog: TableCatalog) -> _Example | None:
    for key in catalog.entries:
        owner, _, name = key.rpartition(".")
        prefix, parameter = _split(owner)
        if name in _TELLTALES and prefix and not parameter.isdigit():
            return _Example(key, owner, DENSE_OPTIMIZERS[_TELLTALES[name]])
    return None
