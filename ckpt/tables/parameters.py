"""Finds the parameter that optimizer state belongs to, however the optimizer's state dict is keyed."""

import functools
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from ckpt.core.errors import CheckpointError
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.records import copied_key
from ckpt.tables.classify import form_for, is_numbered_state, likeliest_parameter
from ckpt.tables.keys import unwrapped
from ckpt.tables.table import Form, State, Table, TableCatalog

_Names = dict[str, dict[str, list[str]]]  # an optimizer's key -> a position, as text -> the names there


class StateOwners:
    """The parameters that each key of optimizer state is kept for, tables included.

    Attributes:
        parameters: by the state's key. A position has several if it means another parameter on each pipeline stage.
        unnamed: the state under a position that nothing gives a name.
    """

    def __init__(self, catalog: TableCatalog) -> None:
        self._catalog = catalog
        self.parameters = {state.key: [key] for key, table in catalog.tables.items() for state in table.states}
        self.unnamed: list[str] = []
        recorded = catalog.parameters.states
        for key in catalog.entries:
            # A model or its child may be called `state` too, but no optimizer calls its state as a parameter is called.
            if key in self.parameters or copied_key(key) or key.endswith((".weight", ".bias")):
                continue
            found = list(recorded[key]) if key in recorded else next(filter(None, self._candidates(key)), None)
            if found:
                self.parameters[key] = found
            elif is_numbered_state(key):
                self.unnamed.append(key)

    def _candidates(self, key: str) -> Iterator[list[str]]:
        """Yields the parameters for each way to read the key as `<optimizer>.state.<parameter>.<name>`."""
        segments = key.split(".")
        for index in (index for index, segment in enumerate(segments[:-2]) if segment == "state"):
            optimizer = ".".join(segments[:index])
            rest = segments[index + 1 :]
            at_position = self._names.get(optimizer, {}).get(rest[0], ()) if rest[0].isdigit() else ()
            yield [parameter for name in at_position for parameter in self._named(name, optimizer)]
            for length in range(len(rest) - 1, 0, -1):
                name = ".".join(rest[:length])
                if not name.isdigit():
                    yield self._named(name, optimizer)

    def _named(self, name: str, optimizer: str) -> list[str]:
        """The exact name counts first. The optimizer may also have seen the model through other wrappers."""
        keys = self._by_ending.get(name) or self._by_ending.get(unwrapped(name))
        return [likeliest_parameter(keys, optimizer, name)] if keys else []

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        by_ending: dict[str, list[str]] = {}
        for key in self._catalog.tensors():
            if copied_key(key) is None:
                spellings = (key.split("."), unwrapped(key).split("."))
                for ending in {".".join(own[start:]) for own in spellings for start in range(len(own))}:
                    by_ending.setdefault(ending, []).append(key)
        return by_ending

    @functools.cached_property
    def _names(self) -> _Names:
        return {**_listed_names(self._catalog), **_recorded_names(self._catalog)}


def with_owned_states(catalog: TableCatalog, keys: Collection[str]) -> TableCatalog:
    """Gives these tables the state whose key does not show whose it is: that under a position or a tied key's name."""
    table_of = {tied: key for key in keys for tied in catalog.parameters.tied_to(key) if tied not in catalog.tables}
    table_of.update({key: key for key in keys})
    taken = catalog.table_keys()
    tables = dict(catalog.tables)
    for key, (weight, *others) in StateOwners(catalog).parameters.items():
        tensor = catalog.entries[key]
        if key in taken or others or weight not in table_of or not isinstance(tensor, LazyTensor):
            continue
        table = tables[table_of[weight]]
        name = key.rpartition(".")[2]
        form = form_for(name, False, tensor.shape, table.sharding.shape)
        if form is not Form.UNKNOWN:
            tables[table.key] = replace(table, states=(*table.states, State.at(key, name, False, form)))
    return replace(catalog, tables=tables)


def with_positional_states(catalog: TableCatalog) -> TableCatalog:
    """Gives all tables the state that plain torch optimizers keep for them."""
    if catalog.tables and any(map(is_numbered_state, catalog.entries)):
        return with_owned_states(catalog, catalog.tables)
    return catalog


def with_embeddings(catalog: TableCatalog, named: Iterable[Table] | None = None) -> TableCatalog:
    """Returns the catalog with torch's own embeddings among its tables: these, or by default all that are recorded.

    They are kept apart otherwise, because no plan lists them and TorchRec does not shard them.
    """
    chosen = catalog.embeddings.values() if named is None else named
    added = {table.key: table for table in chosen if table.key not in catalog.tables}
    return with_owned_states(replace(catalog, tables={**catalog.tables, **added}), added) if added else catalog


def _recorded_names(catalog: TableCatalog) -> _Names:
    names: _Names = {}
    for optimizer, by_name in catalog.settings.items():
        for name, settings in by_name.items():
            for position, _ in settings.get("positions", ()):
                if isinstance(position, int):
                    names.setdefault(optimizer, {}).setdefault(str(position), []).append(name)
    return names


def _listed_names(catalog: TableCatalog) -> _Names:
    """Returns the names in the groups of optimizers that were made from `named_parameters()`."""
    names: _Names = {}
    values = catalog.values()
    with Reader() as reader:
        for key, value in values.items():
            group, _, last = key.rpartition(".")
            if last != "param_names" or f"{group}.params" not in values:
                continue
            optimizer = f".{group}".rpartition(".param_groups.")[0].removeprefix(".")
            with suppress(CheckpointError, TypeError):  # such state then counts as unnamed
                positions = values[f"{group}.params"].decode(reader, {})
                for position, name in zip(positions, value.decode(reader, {})):
                    names.setdefault(optimizer, {})[str(position)] = [str(name)]
    return names
