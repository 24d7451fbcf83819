"""The base class that owns a sharded embedding module's state dict."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ckpt.core.text import format_shape
from ckpt.live.shards import local_shards
from ckpt.live.tables import ShardedTable
from ckpt.state.layouts import emit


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
        """Returns a table's key within this module, as the unsharded module has it.

        Args:
            name: The name of one of the `sharded_tables`.
        """

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the state dict with the tables in it. It takes the arguments of `nn.Module.state_dict`."""
        tables = list(self.sharded_tables())
        for table in tables:
            table.flush()
        state = super().state_dict(*args, **kwargs)
        prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
        for table in tables:
            if not table.is_data_parallel:
                state[prefix + self.table_key(table.name)] = emit(table, self.layout)
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, missing_keys, _, errors = args
        parameters = dict(self.named_parameters(prefix.removesuffix("."), remove_duplicate=False))
        for table in self.sharded_tables():
            key = prefix + self.table_key(table.name)
            if table.is_data_parallel:
                continue
            if key not in state_dict:
                if key not in parameters:  # otherwise the parameter's own module reports it
                    missing_keys.append(key)
                continue
            problem = _load_table(table, state_dict.pop(key))
            if problem:
                errors.append(f"{key}: {problem}")
            if key in parameters:  # torch goes on to the parameter's own module; this leaves it nothing to do
                state_dict[key] = parameters[key]
        super()._load_from_state_dict(state_dict, prefix, *args)


def _load_table(table: ShardedTable, value: object) -> str | None:
    """Fills a table from either layout or a full tensor. If it cannot, it changes nothing and returns the reason."""
    if not isinstance(value, torch.Tensor):
        return f"expected a tensor, but got a {type(value).__name__}."
    if tuple(value.size()) != table.shape:
        shapes = f"{format_shape(tuple(value.size()))} was given for a table of {format_shape(table.shape)}"
        return f"size mismatch: {shapes}. `ckpt convert --resize` changes a table's rows."
    sources = local_shards(value)
    copies = []
    for own in table.local_shards:
        for given in sources:
            part = own.box.intersect(given.box)
            if part:
                copies.append((own.tensor[part.within(own.box)], given.tensor[part.within(given.box)]))
    if sum(target.numel() for target, _ in copies) != sum(shard.box.numel for shard in table.local_shards):
        return "this rank was given other shards than its own. ckpt.load moves tables between plans."
    table.flush()
    for target, source in copies:
        target.copy_(source)
    table.purge()
    return None
