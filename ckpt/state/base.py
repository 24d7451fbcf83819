"""The base class that owns a sharded embedding module's state dict."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ckpt.core.text import format_shape
from ckpt.live.freed import require_memory
from ckpt.live.shards import local_shards
from ckpt.live.tables import ShardedTable, write_back
from ckpt.state.layouts import emit
from ckpt.tables.sharding import UVM_CACHING


class EmbeddingStateDictBase(ABC, nn.Module):
    """The base of a sharded embedding module. A subclass says where its tables are, and what their keys are called.

    Every rank gets every key. Sharded tables are ShardedTensors or DTensors that share memory with the kernels.
    Data-parallel tables are left to `nn.Module`, as the plain parameters that they are.

    Attributes:
        layout: "sharded" for ShardedTensors or "dtensor" for DTensors. By default, what TorchRec would choose.
    """

    layout: str | None = None

    @abstractmethod
    def sharded_tables(self) -> Iterable[ShardedTable]:
        """Returns the module's tables. For those in TorchRec's kernels, that is `tables_of(the sharded collection)`."""

    @abstractmethod
    def table_key(self, name: str) -> str:
        """Returns the key of the table with this name, as the unsharded module has it."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the state dict with the tables in it. It takes the arguments of `nn.Module.state_dict`."""
        tables = list(self.sharded_tables())
        write_back(tables)
        state = super().state_dict(*args, **kwargs)
        prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
        for table in tables:
            if not table.is_data_parallel:
                state[prefix + self.table_key(table.name)] = emit(table, self.layout)
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, missing_keys, _, errors = args
        parameters = dict(self.named_parameters(prefix.removesuffix("."), remove_duplicate=False))
        tables = [table for table in self.sharded_tables() if not table.is_data_parallel]
        copies = {}
        for table in tables:
            key = prefix + self.table_key(table.name)
            if key not in state_dict:
                if key not in parameters:  # otherwise the parameter's own module reports it
                    missing_keys.append(key)
                continue
            require_memory(key, state_dict[key])
            try:
                copies[table.name] = _copies_into(table, state_dict.pop(key))
            except _MisfitError as error:
                errors.append(f"{key}: {error}")
            if key in parameters:  # torch goes on to the parameter's own module; this leaves it nothing to do
                state_dict[key] = parameters[key]
        if copies:
            _load_tables(tables, copies)
        super()._load_from_state_dict(state_dict, prefix, *args)


class _MisfitError(Exception):
    """A value cannot be loaded into its table."""


class _Copy(NamedTuple):
    target: torch.Tensor
    source: torch.Tensor


def _copies_into(table: ShardedTable, value: object) -> list[_Copy]:
    """Returns the copies that fill a table from either layout or a full tensor."""
    if not isinstance(value, torch.Tensor):
        raise _MisfitError(f"expected a tensor, but got a {type(value).__name__}.")
    if tuple(value.size()) != table.shape:
        shapes = f"{format_shape(tuple(value.size()))} was given for a table of {format_shape(table.shape)}"
        raise _MisfitError(f"size mismatch: {shapes}. `ckpt convert --resize` changes a table's rows.")
    sources = local_shards(value)
    copies = []
    for own in table.local_shards:
        for given in sources:
            part = own.box.intersect(given.box)
            if part:
                copies.append(_Copy(own.tensor[part.within(own.box)], given.tensor[part.within(given.box)]))
    if sum(target.numel() for target, _ in copies) != sum(shard.box.numel for shard in table.local_shards):
        raise _MisfitError("this rank was given other shards than its own. ckpt.load moves tables between plans.")
    return copies


def _load_tables(tables: Sequence[ShardedTable], copies: dict[str, list[_Copy]]) -> None:
    """Makes the copies, which are listed by the table's name. The other tables keep the rows in their UVM caches."""
    cached = [table for table in tables if table.sharding.compute_kernel == UVM_CACHING]
    flushes = dict.fromkeys(table.flush for table in cached if table.name not in copies)
    for table in cached:
        if table.name in copies and table.flush in flushes:
            copies[table.name] = list(map(_safe_from_flush, copies[table.name]))
    for flush in flushes:
        flush()
    for table_copies in copies.values():
        for target, source in table_copies:
            target.copy_(source)
    for purge in dict.fromkeys(table.purge for table in tables if table.name in copies):
        purge()


def _safe_from_flush(copy: _Copy) -> _Copy:
    """A source that was filled in place is the table's own memory, which a flush overwrites."""
    if copy.source.data_ptr() != copy.target.data_ptr():
        return copy
    return _Copy(copy.target, copy.source.to("cpu", copy=True))
