"""A live optimizer, parameter by parameter."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import KeyedOptimizer

from ckpt.core.catalog import KeyPath
from ckpt.formats.codecs.trees import IntKey
from ckpt.state.compat.optimizers import kernel_settings, optimizer_parts, restore_kernel
from ckpt.state.shards import ShardedTable
from ckpt.tables.keys import unwrapped
from ckpt.tables.table import Table

Settings = dict[str, dict[str, Any]]  # by the parameter's name


@dataclass(eq=False)
class LiveParameter:
    name: str
    path: KeyPath  # of its state
    weight: Any
    owner: Any  # the innermost optimizer that has it
    table: Table | None = None
    dense_shards: ShardedTable | None = None  # set for a sharded table on the dense kernel

    @property
    def state(self) -> dict[str, Any]:
        return self.owner.state.get(self.weight, {})  # type: ignore[no-any-return]

    @property
    def is_fused(self) -> bool:
        return isinstance(self.owner, FusedOptimizer) and isinstance(self.weight, ShardedTensor)

    @property
    def column_blocks(self) -> tuple[int, ...]:
        """From the optimizer itself, so that they are known also when the model is not part of the state."""
        shards = self.weight.metadata().shards_metadata
        return tuple(width for _, width in sorted({(s.shard_offsets[1], s.shard_sizes[1]) for s in shards}))


class LiveOptimizer:
    """Reads the optimizer's own dicts. Its `state_dict()` leaves out the state of wrappers such as WarmupOptimizer."""

    def __init__(self, path: KeyPath, optimizer: Any) -> None:
        self._optimizer, self._is_keyed = optimizer, isinstance(optimizer, KeyedOptimizer)
        self.has_settings = not self._is_keyed  # a torch optimizer's are among its keys
        self.groups: list[dict[str, Any]] = [] if self._is_keyed else optimizer.state_dict()["param_groups"]
        if self._is_keyed:
            parts = optimizer_parts(optimizer)
            found = [(prefix + name, weight, part) for prefix, part in parts for name, weight in part.params.items()]
        else:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            found = [(str(number), weight, optimizer) for number, weight in enumerate(weights)]
        unique: dict[int, LiveParameter] = {}
        for name, weight, part in found:
            name = name.removesuffix(".")
            step = name if self._is_keyed else IntKey(name)
            unique.setdefault(id(weight), LiveParameter(name, (*path, "state", step), weight, part))
        self.parameters = list(unique.values())

    def shares_groups(self, other: Any) -> bool:
        return bool({id(group) for group in self._optimizer.param_groups} & set(map(id, other.param_groups)))

    def _by_group(self) -> list[tuple[dict[str, Any], list[LiveParameter]]]:
        known = {id(parameter.weight): parameter for parameter in self.parameters}
        groups = self._optimizer.param_groups if self._is_keyed else []
        return [(group, [known[id(w)] for w in group["params"] if id(w) in known]) for group in groups]

    def settings(self) -> Settings:
        """Learning rates and the like, by parameter. TorchRec's groups differ by rank, so their order means nothing."""
        settings: Settings = {}
        for group, parameters in self._by_group():
            plain = {name: value for name, value in group.items() if name != "params" and _is_plain(value)}
            kernel = kernel_settings(parameters[0].owner) if parameters else {}
            for parameter in parameters:
                fused = {"kernel": kernel, "column_blocks": parameter.column_blocks} if parameter.is_fused else {}
                settings[unwrapped(parameter.name)] = {"group": plain, **fused}
        return settings

    def restore(self, settings: Settings) -> None:
        for group, parameters in self._by_group():
            candidates = (settings.get(unwrapped(parameter.name)) for parameter in parameters)
            # A table that has changed between the fused and the dense optimizer does not bring its rate along.
            saved = next((s for s in candidates if s and ("kernel" in s) == parameters[0].is_fused), None)
            if saved:
                self.has_settings = True
                known = {name: v for name, v in saved["group"].items() if name in group or name == "initial_lr"}
                group.update({name: tuple(v) if isinstance(v, list) else v for name, v in known.items()})
                restore_kernel(parameters[0].owner, saved.get("kernel", {}))

    def loaded(self) -> None:
        if self._is_keyed:
            self._optimizer.post_load_state_dict()
        for group, saved in zip(self._optimizer.param_groups, self.groups):
            group.update({name: value for name, value in saved.items() if name not in ("params", "param_names")})


def _is_plain(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (bool, int, str)) or (isinstance(value, float) and abs(value) < torch.inf)
