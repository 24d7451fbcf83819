"""One rank's state, taken apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ckpt.core.boxes import Shape
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.engine.ranks.team import Team
from ckpt.live.compat.torch_modules import own_tensors
from ckpt.live.framework import Routing, framework
from ckpt.live.freed import require_memory
from ckpt.live.shards import irregular_shape, is_sharded_by_boxes, local_shape, local_shards
from ckpt.live.tables import ShardedTable, only_reading, write_back
from ckpt.live.tensors import LiveTensor
from ckpt.tables.classify import is_fused_state, is_table_key, record_for
from ckpt.tables.keys import shared_start, unwrapped
from ckpt.tables.table import Table
from ckpt.training.capture.attributes import is_stateful
from ckpt.training.capture.nodes import Branch, ModuleBranch, Node, OptimizerBranch, Owner, PerRankLeaf, TensorLeaf
from ckpt.training.capture.optimizers import DenseTable, LiveParameter
from ckpt.training.capture.tree import TreeBuilder

N = TypeVar("N", bound=Node)
LocalShapes = dict[str, dict[int, Shape]]  # a DTensor's key -> a global rank -> the shape of its local tensor


def capture(state: Mapping[str, Any], team: Team, for_save: bool) -> LiveState:
    """Takes the state apart on every rank. A failure on one is raised on all."""
    captured: list[LiveState] = []

    def take_apart() -> list[str]:
        builder = TreeBuilder(for_save, is_alone=team.size == 1)
        with only_reading() if for_save else nullcontext():
            captured.append(LiveState(builder.build(state), builder.notes))
            _write_back_caches(captured[0], for_save)
        if not for_save:
            framework().refuse_undone_load(captured[0].unowned_table_shards())
        return [leaf.key for leaf in captured[0].each(TensorLeaf) if leaf.is_sharded and irregular_shape(leaf.value)]

    # One rank cannot tell that another has more rows of a DTensor than its share.
    irregular = team.gather_and_broadcast(take_apart, lambda by_rank: {key for keys in by_rank for key in keys})
    live = captured[0]
    if irregular:
        live.local_shapes = team.gather_and_broadcast(lambda: _DTensorShapes(live, irregular), _shapes_by_key)
    return live


def _write_back_caches(live: LiveState, for_save: bool) -> None:
    """Does what `state_dict()` leaves undone: TorchRec's empties no UVM cache, and flushes only a sharded module's."""
    for branch in live.each(ModuleBranch):
        if branch.module is not None:
            write_back(framework().unsharded_caches_in(branch.module))
            if not for_save:
                write_back(framework().tables_in(branch.module).values())


class LiveState:
    """The tree of a state, and what its objects add to it.

    Attributes:
        notes: what is lost where only a state dict is known, and not its object.
        leaves: the tensors, values and `PerRank`s, by key.
        tables: the tables that modules have described, by key.
        routings: those of managed-collision modules, by the prefix of their keys.
        local_shapes: those of the DTensors whose ranks hold unequal parts.
    """

    def __init__(self, root: Branch, notes: list[Note]) -> None:
        self.notes = notes
        self.root = root
        self.nodes = list(root.walk())
        self.leaves: dict[str, Node] = {}
        self.tables: dict[str, ShardedTable] = {}
        self.routings: dict[str, Routing] = {}
        self.local_shapes: LocalShapes = {}
        self._names: dict[int, tuple[str, str]] = {}  # by the id of a parameter: its module's key, and its name there
        self._planned_names: dict[str, str] = {}  # by a table's key: its name in the model that was sharded
        self._tables_by_weight: dict[int, ShardedTable] = {}
        self._sharded_weights: dict[str, list[TensorLeaf]] = {}  # those of tables, by their names without wrappers
        for branch in self.each(ModuleBranch):
            self._add_sharded_weights(branch)
            if branch.module is not None:
                self._add_module(branch, branch.module)
        for optimizer in self.each(OptimizerBranch):
            self._add_optimizer(optimizer)
        self.nodes = list(root.walk())
        for node in self.nodes:
            if not isinstance(node, (Branch, Owner)) and self.leaves.setdefault(node.key, node) is not node:
                raise UsageError(f"Two entries of the state have the key {node.key!r}. Rename one of them.")
        for leaf in self.leaves.values():
            self._require_memory(leaf)

    def each(self, kind: type[N]) -> Iterator[N]:
        return (node for node in self.nodes if isinstance(node, kind))

    def unowned_table_shards(self) -> list[torch.Tensor]:
        """Returns this rank's shards of the tables that are known only from a state dict."""
        leaves = (leaf for same_name in self._sharded_weights.values() for leaf in same_name)
        unowned = (leaf for leaf in leaves if leaf.key not in self.tables)
        return [shard.tensor for leaf in unowned for shard in local_shards(leaf.value)]

    def _require_memory(self, leaf: Node) -> None:
        table = self.tables.get(leaf.key)
        if table and not table.is_data_parallel:  # its kernels are read, and have been checked
            return
        require_memory(leaf.key, _held_for_rank(leaf) if isinstance(leaf, PerRankLeaf) else leaf.value)

    def _add_sharded_weights(self, branch: ModuleBranch) -> None:
        for name, leaf in branch.children.items():
            if isinstance(leaf, TensorLeaf) and is_table_key(name) and is_sharded_by_boxes(leaf.value):
                self._sharded_weights.setdefault(unwrapped(name), []).append(leaf)

    def _add_module(self, branch: ModuleBranch, model: nn.Module) -> None:
        framework().refuse_unsupported(model)
        names = {path: name for name, path in branch.paths.items()}
        for prefix, routing in framework().routings_in(model).items():
            for path in (path for path in names if path.startswith(prefix)):
                self.routings[branch.children[names[path]].key.removesuffix(path.removeprefix(prefix))] = routing
        for path, weight in own_tensors(model):
            name = names.get(path, unwrapped(path))
            self._names.setdefault(id(weight), (branch.key, name))
            if name in branch.tables:
                self._tables_by_weight[id(weight)] = branch.tables[name]
        for name, table in branch.tables.items():
            key = branch.children[name].key
            self.tables[key] = table
            self._planned_names[key] = _planned_name(name, branch.paths[name])

    def _add_optimizer(self, branch: OptimizerBranch) -> None:
        branch.optimizer.name_parameters(self._names)
        states = _states_of(branch)
        for text, parameter in branch.optimizer.parameters.items():
            parameter.dense_table = self._dense_table(parameter, states.get(text))
            if parameter.has_no_shard:
                states.pop(text, None)

    def _dense_table(self, parameter: LiveParameter, state: Node | None) -> DenseTable | None:
        """Returns the table that an optimizer sees this rank's shards of as a plain parameter, if there is one."""
        table = self._tables_by_weight.get(id(parameter.weight))
        if table:
            if table.is_data_parallel or parameter.is_fused:
                return None
            return DenseTable(table.shape, [shard.box for shard in table.local_shards])
        # Without the objects, it shows in state that is not sharded under the name of a weight that is.
        weights = self._sharded_weights.get(unwrapped(parameter.name), [])
        leaves = [leaf for leaf in state.walk() if isinstance(leaf, TensorLeaf)] if state else []
        if not weights or not leaves or any(leaf.is_sharded or is_fused_state(leaf.key) for leaf in leaves):
            return None
        tables = [self._as_dense_table(weight) for weight in weights]
        size = sum(box.numel for box in tables[0].boxes)
        lines_up = any(leaf.value.numel() == size and (leaf.value.dim() == 2 or not size) for leaf in leaves)
        return tables[0] if lines_up and all(other == tables[0] for other in tables) else None

    def _as_dense_table(self, weight: TensorLeaf) -> DenseTable:
        table = self.tables.get(weight.key)
        if table:
            return DenseTable(table.shape, [shard.box for shard in table.local_shards])
        return DenseTable(tuple(weight.value.size()), [shard.box for shard in local_shards(weight.value)])

    def find_memory(self) -> None:
        """Gives each tensor leaf its local shards."""
        for branch in self.each(OptimizerBranch):
            states = _states_of(branch)
            for text, parameter in branch.optimizer.parameters.items():
                parameter.local_shapes = self.local_shapes.get(parameter.key)
                if parameter.dense_table and text in states:
                    _spread(states[text], parameter)
        for leaf in self.each(TensorLeaf):
            table = self.tables.get(leaf.key)
            if table and not table.is_data_parallel:  # TorchRec misdescribes a table on a rank without a shard
                leaf.tensor = LiveTensor(table.dtype, table.shape, table.local_shards)
                leaf.is_sharded = True
            elif not hasattr(leaf, "tensor"):
                leaf.local_shapes = self.local_shapes.get(leaf.key)
                leaf.tensor = LiveTensor.of(leaf.key, leaf.value, leaf.local_shapes)

    def described_tables(self, is_first_rank: bool) -> dict[str, Table]:
        """Returns the tables that this rank is to report. All ranks of a sharding group would report the same."""
        tables = {}
        for key, live in self.tables.items():
            if is_first_rank or live.env.rank == 0:
                sharding, topology, _ = framework().sharding_of(live)
                record = record_for(key, self._planned_names[key])
                tables[key] = Table(key, record, sharding, topology)
        return tables


def _held_for_rank(leaf: PerRankLeaf) -> Any:
    """A load calls no `state_dict()` of a `PerRank`'s value, since a data loader's would start its workers."""
    if isinstance(leaf.content, nn.Module):
        return [tensor for _, tensor in own_tensors(leaf.content)]
    if is_stateful(leaf.content):
        attributes = getattr(leaf.content, "__dict__", {})
        return [value for value in attributes.values() if isinstance(value, torch.Tensor)]
    return leaf.content


def _planned_name(name: str, path: str) -> str:
    """A sharded model leaves its own wrappers out of its state dict. So from there on, `module` is a child's name."""
    if name == path:
        return unwrapped(name)
    segments = name.split(".")
    inner = ".".join(segments[shared_start(segments, path.split(".")) :])
    return unwrapped(name.removesuffix(inner)) + inner


def _states_of(branch: OptimizerBranch) -> dict[str, Node]:
    """Returns each parameter's state, by the text of its id."""
    by_parameter = branch.children["state"]
    return by_parameter.children if isinstance(by_parameter, Branch) else {}


def _spread(state: Node, parameter: LiveParameter) -> None:
    """Makes the state of a table on the dense kernel a part of the whole table's."""
    for leaf in state.walk():
        if isinstance(leaf, TensorLeaf) and leaf.value.dim() == 2:
            leaf.tensor = parameter.spread(leaf.key, leaf.value)
            leaf.is_sharded = True


class _DTensorShapes:
    """What a rank holds of the DTensors with these keys."""

    def __init__(self, live: LiveState, keys: set[str]) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.shapes: dict[str, Shape] = {}
        for leaf in live.each(TensorLeaf):
            shape = local_shape(leaf.value) if leaf.is_sharded and leaf.key in keys else None
            if shape is not None:
                self.shapes[leaf.key] = shape


def _shapes_by_key(reports: list[_DTensorShapes]) -> LocalShapes:
    keys = {key for report in reports for key in report.shapes}
    return {key: {report.rank: report.shapes[key] for report in reports if key in report.shapes} for key in keys}
