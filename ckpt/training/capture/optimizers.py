"""A live optimizer, parameter by parameter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.optim import Optimizer

from ckpt.core.boxes import Box, Shape
from ckpt.core.errors import CheckpointError
from ckpt.live.compat import zero
from ckpt.live.framework import framework
from ckpt.live.keyed import Keyed
from ckpt.live.shards import LocalShapes
from ckpt.live.tables import LocalShard
from ckpt.live.tensors import LiveTensor


class DenseTable(NamedTuple):
    """A table that is sharded on the dense kernel, with this rank's boxes in the order of the kernel's memory."""

    shape: Shape
    boxes: list[Box]


@dataclass(eq=False)
class LiveParameter:
    """One parameter of an optimizer.

    Attributes:
        id: what the optimizer's state dict calls it: a number, or a name.
        name: its name in the model's state dict, or in the optimizer's. Empty if nothing shows it.
        weight: the parameter itself, if the optimizer is known.
        owner: the innermost KeyedOptimizer that has it.
        stepped_by: the optimizer that computes its updates, if that is known.
        key: the key of the weight in the state. Empty if its model is not part of that.
        is_local: False if ZeRO keeps its state on another rank.
        dense_table: the table that it is this rank's part of, if that is sharded on the dense kernel.
        local_shapes: the shape of each rank's part, if it is a DTensor whose ranks hold unequal parts.
        group: its live parameter group, if that is known.
    """

    id: int | str
    name: str
    weight: Any = None
    owner: Keyed | None = None
    stepped_by: Any = None
    key: str = ""
    is_local: bool = True
    dense_table: DenseTable | None = None
    local_shapes: LocalShapes | None = None
    group: Mapping[str, Any] = field(default_factory=dict)

    @property
    def updated_by(self) -> Any:
        """The optimizer whose step reads its state. ZeRO leaves that to one of its own."""
        return self.stepped_by.optim if zero.is_zero(self.stepped_by) else self.stepped_by

    @property
    def class_name(self) -> str:
        """That of `updated_by`. Empty if it is not known, or is a fused kernel's."""
        is_fused = self.owner is not None and self.owner.is_fused
        return "" if self.stepped_by is None or is_fused else type(self.updated_by).__name__

    @property
    def is_fused(self) -> bool:
        return self.owner is not None and self.owner.is_fused and isinstance(self.weight, ShardedTensor)

    @property
    def is_stepped_by_torch(self) -> bool:
        """Whether its optimizer is one of torch's own, and no subclass from elsewhere."""
        return type(self.stepped_by).__module__.startswith("torch.")

    @property
    def has_no_shard(self) -> bool:
        """Whether it only stands in for a table that lies on other ranks. Its state then means nothing."""
        return self.dense_table is not None and not self.dense_table.boxes

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Its global shape, if that is known."""
        if self.dense_table:
            return self.dense_table.shape
        return None if self.weight is None or torch.nn.parameter.is_lazy(self.weight) else tuple(self.weight.size())

    @property
    def column_blocks(self) -> tuple[int, ...]:
        """Those of a fused table, from the optimizer itself, so that they are known without the model."""
        shards = self.weight.metadata().shards_metadata
        columns = sorted({(shard.shard_offsets[1], shard.shard_sizes[1]) for shard in shards})
        return tuple(width for _, width in columns)

    @property
    def local_boxes(self) -> list[Box]:
        """This rank's shards of a fused table, without the empty ones."""
        places = [shard.metadata for shard in self.weight.local_shards()]
        boxes = [Box(tuple(place.shard_offsets), tuple(place.shard_sizes)) for place in places]
        return [box for box in boxes if box.numel]

    def spread(self, key: str, state: torch.Tensor) -> LiveTensor:
        """On the dense kernel, an optimizer sees a rank's shards as one plain parameter. This puts state in place."""
        assert self.dense_table
        boxes = self.dense_table.boxes
        sizes = [box.numel for box in boxes]
        if sum(sizes) != state.numel():
            raise CheckpointError(f"{key!r} does not line up with its table's shards. Use the fused kernel for it.")
        parts = state.detach().view(-1).split(sizes)
        shards = [LocalShard(box, part.view(box.sizes)) for box, part in zip(boxes, parts)]
        return LiveTensor(state.dtype, self.dense_table.shape, shards)


class LiveOptimizer:
    """An optimizer's state dict, and the optimizer if that is known.

    Attributes:
        keyed: the means to reach its state, if it is one of TorchRec's.
        parameters: by the text of their ids, in the order of the groups.
    """

    def __init__(self, state_dict: Mapping[str, Any], optimizer: Optimizer | None) -> None:
        self.optimizer: Any = optimizer
        self.keyed = framework().keyed(optimizer)
        self.is_keyed = self.keyed is not None
        self.groups: list[Mapping[str, Any]] = list(state_dict.get("param_groups", ()))
        if self.keyed:
            parameters = _keyed_parameters(self.keyed)
        elif "param_groups" in state_dict:
            parameters = _grouped_parameters(self.groups, optimizer)
        else:
            parameters = [LiveParameter(name, _name_in(name)) for name in state_dict["state"]]
        self.parameters = {str(parameter.id): parameter for parameter in parameters}
        for group in self.groups:
            for member in group["params"]:
                if str(member) in self.parameters:
                    self.parameters[str(member)].group = group
        for group, members in self.keyed_groups():
            for parameter in members:
                parameter.group = group

    def name_parameters(self, names: Mapping[int, tuple[str, str]]) -> None:
        """Takes the names that the state dict lacks from `names`: a module's key and a name in it, by `id(weight)`."""
        for parameter in self.parameters.values():
            if id(parameter.weight) in names:
                parameter.key = ".".join(names[id(parameter.weight)])
        unnamed = [one for one in self.parameters.values() if not one.name and id(one.weight) in names]
        found = [names[id(parameter.weight)] for parameter in unnamed]
        are_distinct = len({name for _, name in found}) == len(found)
        for parameter, (module, name) in zip(unnamed, found):
            parameter.name = name if are_distinct else f"{module}.{name}"

    def keyed_groups(self) -> list[tuple[dict[str, Any], list[LiveParameter]]]:
        """Returns a keyed optimizer's own groups, which its state dict usually leaves out, with their parameters."""
        by_weight = {id(parameter.weight): parameter for parameter in self.parameters.values()}
        groups = []
        for group in self.optimizer.param_groups if self.is_keyed else ():
            groups.append((group, [by_weight[id(weight)] for weight in group["params"] if id(weight) in by_weight]))
        return groups


def _name_in(parameter_id: object) -> str:
    return parameter_id if isinstance(parameter_id, str) else ""


def _keyed_parameters(keyed: Keyed) -> list[LiveParameter]:
    by_weight: dict[int, LiveParameter] = {}
    for prefix, part in keyed.parts():
        for own_name, weight in part.optimizer.params.items():
            name = (prefix + own_name).removesuffix(".")
            by_weight.setdefault(id(weight), LiveParameter(name, name, weight, part, part.stepped_by))
    return list(by_weight.values())


def _grouped_parameters(groups: list[Mapping[str, Any]], optimizer: Any) -> list[LiveParameter]:
    parameters = []
    for group in groups:
        names = group.get("param_names") or group["params"]
        parameters += [LiveParameter(own, _name_in(name)) for own, name in zip(group["params"], names)]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]] if optimizer else []
    if len(weights) == len(parameters):
        local = zero.local_weights(optimizer) if zero.is_zero(optimizer) else None
        for parameter, weight in zip(parameters, weights):
            parameter.weight = weight
            parameter.stepped_by = optimizer
            parameter.is_local = local is None or id(weight) in local
    return parameters


def optimizer_state_dict(optimizer: Any, saves_alone: bool) -> Any:
    """Returns the optimizer's own state dict, with what TorchRec's wrappers and ZeRO leave out of it."""
    if zero.is_zero(optimizer):
        return zero.whole_state_dict(optimizer) if saves_alone else zero.local_state_dict(optimizer)
    keyed = framework().keyed(optimizer)
    if keyed is None:
        return optimizer.state_dict()
    with keyed.without_unowned_state():
        return with_hidden_state(optimizer.state_dict(), optimizer)


def with_hidden_state(state_dict: Mapping[str, Any], optimizer: Optimizer | None) -> Mapping[str, Any]:
    """WarmupOptimizer hides its position. Around a CombinedOptimizer it also hides the state that came after it."""
    keyed = framework().keyed(optimizer)
    if keyed is None:
        return state_dict
    by_name = dict(state_dict["state"])
    for parameter in _keyed_parameters(keyed):
        assert parameter.owner
        state = parameter.owner.optimizer.state.get(parameter.weight)
        if state and parameter.id not in by_name:
            by_name[parameter.id] = state
    return {**state_dict, "state": by_name}
