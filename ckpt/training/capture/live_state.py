"""One rank's state, taken apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.types import ShardingStrategy

from ckpt.core.boxes import Shape
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.engine.team import Team
from ckpt.state.compat.collisions import Routing, collision_modules, routing_of
from ckpt.state.compat.tables import is_collection, key_value_tables, sharding_strategy
from ckpt.state.compat.torch_modules import own_tensors
from ckpt.state.models import walk
from ckpt.state.plans import table_sharding
from ckpt.state.shards import ShardedTable, irregular_shape, local_shape, topology_of
from ckpt.state.tensors import LiveTensor
from ckpt.tables.classify import record_for
from ckpt.tables.keys import unwrapped
from ckpt.tables.table import Table
from ckpt.training.capture.nodes import Branch, ModuleBranch, Node, OptimizerBranch, Owner, TensorLeaf
from ckpt.training.capture.tree import TreeBuilder

N = TypeVar("N", bound=Node)
LocalShapes = dict[str, dict[int, Shape]]  # a DTensor's key -> a global rank -> the shape of its local tensor


def capture(state: Mapping[str, Any], team: Team, for_save: bool) -> LiveState:
    """Takes the state apart on every rank. A failure on one is raised on all."""
    captured: list[LiveState] = []

    def take_apart() -> _DTensorShapes:
        captured.append(LiveState(TreeBuilder(for_save, is_alone=team.size == 1).build(state)))
        return _DTensorShapes(captured[0])

    local_shapes = team.gather_and_broadcast(take_apart, _irregular_shapes)
    captured[0].local_shapes = local_shapes
    return captured[0]


class LiveState:
    """The tree of a state, and what its objects add to it.

    Attributes:
        leaves: the tensors, values and `PerRank`s, by key.
        tables: the tables that modules have described, by key.
        routings: those of managed-collision modules, by the prefix of their keys without wrappers.
        local_shapes: those of the DTensors whose ranks hold unequal parts.
    """

    def __init__(self, root: Branch) -> None:
        self.root = root
        self.nodes = list(root.walk())
        self.leaves: dict[str, Node] = {}
        self.tables: dict[str, ShardedTable] = {}
        self.routings: dict[str, Routing] = {}
        self.local_shapes: LocalShapes = {}
        self._names: dict[int, tuple[str, str]] = {}  # by the id of a parameter: its module's key, and its name there
        self._tables_by_weight: dict[int, ShardedTable] = {}
        for branch in self.each(ModuleBranch):
            if branch.module is not None:
                self._add_module(branch, branch.module)
        for optimizer in self.each(OptimizerBranch):
            self._add_optimizer(optimizer)
        self.nodes = list(root.walk())
        for node in self.nodes:
            if not isinstance(node, (Branch, Owner)) and self.leaves.setdefault(node.key, node) is not node:
                raise UsageError(f"Two entries of the state have the key {node.key!r}. Rename one of them.")

    def each(self, kind: type[N]) -> Iterator[N]:
        return (node for node in self.nodes if isinstance(node, kind))

    def _add_module(self, branch: ModuleBranch, model: nn.Module) -> None:
        for prefix, module in walk(model):
            _refuse_unsupported(prefix, module)
            for own_prefix, _, id_map in collision_modules(module):
                self.routings[unwrapped(f"{branch.key}.{prefix}{own_prefix}")] = routing_of(id_map)
        tables = {unwrapped(name): table for name, table in branch.tables.items()}
        for name, weight in own_tensors(model):
            self._names.setdefault(id(weight), (branch.key, unwrapped(name)))
            if unwrapped(name) in tables:
                self._tables_by_weight[id(weight)] = tables[unwrapped(name)]
        self.tables.update({branch.children[name].key: table for name, table in branch.tables.items()})

    def _add_optimizer(self, branch: OptimizerBranch) -> None:
        branch.optimizer.name_parameters(self._names)
        by_parameter = branch.children["state"]
        for text, parameter in branch.optimizer.parameters.items():
            table = self._tables_by_weight.get(id(parameter.weight))
            if table and not table.is_data_parallel and not parameter.is_fused:
                parameter.dense_table = table
            if parameter.has_no_shard and isinstance(by_parameter, Branch):
                by_parameter.children.pop(text, None)

    def find_memory(self) -> None:
        """Gives each tensor leaf its local shards."""
        for branch in self.each(OptimizerBranch):
            by_parameter = branch.children["state"]
            for text, state in by_parameter.children.items() if isinstance(by_parameter, Branch) else ():
                parameter = branch.optimizer.parameters.get(text)
                if parameter and parameter.dense_table:
                    for leaf in state.walk():
                        if isinstance(leaf, TensorLeaf) and leaf.value.dim() == 2:
                            leaf.tensor = parameter.spread(leaf.key, leaf.value)
                            leaf.is_sharded = True
        for leaf in self.each(TensorLeaf):
            table = self.tables.get(leaf.key)
            if table and not table.is_data_parallel:  # TorchRec misdescribes a table on a rank without a shard
                leaf.tensor = LiveTensor(table.dtype, table.shape, table.local_shards)
                leaf.is_sharded = True
            elif not hasattr(leaf, "tensor"):
                leaf.tensor = LiveTensor.of(leaf.key, leaf.value, self.local_shapes.get(leaf.key))

    def described_tables(self, is_first_rank: bool) -> dict[str, Table]:
        """Returns the tables that this rank is to report. All ranks of a sharding group would report the same."""
        tables = {}
        for key, live in self.tables.items():
            if is_first_rank or live.env.rank == 0:
                topology = topology_of(live.env, get_local_size(live.env.world_size))
                record = record_for(key, unwrapped(str(self.leaves[key].path[-1])))
                tables[key] = Table(key, record, table_sharding(live.sharding, topology, live.shape), topology)
        return tables


def _refuse_unsupported(prefix: str, module: nn.Module) -> None:
    names = key_value_tables(module) if is_collection(module) else []
    if names:
        raise CheckpointError(
            f"Table {unwrapped(prefix + names[0])!r} is a virtual, SSD or dynamic table, which is not supported. "
            "Use torch.distributed.checkpoint for this model."
        )
    if sharding_strategy(module) == ShardingStrategy.FULLY_SHARDED:
        raise CheckpointError(
            f"{unwrapped(prefix).rstrip('.')!r} uses the 2D strategy FULLY_SHARDED, which has not been run with "
            "this library and is refused. Use ShardingStrategy.DEFAULT."
        )


class _DTensorShapes:
    """What a rank holds of each DTensor. One rank cannot tell that another has more rows than its share."""

    def __init__(self, live: LiveState) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.shapes: dict[str, Shape] = {}
        self.irregular: list[str] = []
        for leaf in live.each(TensorLeaf):
            shape = local_shape(leaf.value) if leaf.is_sharded else None
            if shape is not None:
                self.shapes[leaf.key] = shape
                if irregular_shape(leaf.value):
                    self.irregular.append(leaf.key)


def _irregular_shapes(reports: list[_DTensorShapes]) -> LocalShapes:
    keys = {key for report in reports for key in report.irregular}
    return {key: {report.rank: report.shapes[key] for report in reports if key in report.shapes} for key in keys}
