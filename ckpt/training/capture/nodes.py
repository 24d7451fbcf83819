"""A job's state as a tree. Its leaves have the keys that `dcp.save` would give them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckpt.core.tensors.catalog import KeyPath, key_of
from ckpt.live.shards import LocalShapes
from ckpt.live.tables import ShardedTable
from ckpt.live.tensors import LiveTensor
from ckpt.training.capture.optimizers import LiveOptimizer


@dataclass(eq=False)
class Node:
    """One place in the state, and the object that stands there."""

    path: KeyPath
    value: Any

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.path)

    def walk(self) -> Iterator[Node]:
        """Yields this node and all below it, parents first."""
        yield self


@dataclass(eq=False)
class ValueLeaf(Node):
    """Something that is pickled whole."""


@dataclass(eq=False)
class TensorLeaf(Node):
    """A tensor that is streamed.

    Attributes:
        is_sharded: whether this rank has only some boxes of it.
        tensor: this rank's memory, which is set once the ranks have compared their DTensors.
        local_shapes: the shape of each rank's part, if it is a DTensor whose ranks hold unequal parts.
    """

    is_sharded: bool = False
    tensor: LiveTensor = field(init=False)
    local_shapes: LocalShapes | None = None


@dataclass(eq=False)
class PerRankLeaf(Node):
    """A `PerRank` or a `DataPosition`. `content` is what a save stores for this rank."""

    content: Any = None


@dataclass(eq=False)
class Owner(Node):
    """An object with `state_dict()` and `load_state_dict()`. `state` is what the former has returned."""

    state: Node

    @property
    def is_wrapper(self) -> bool:
        """Whether it is no module, optimizer or scheduler itself, although it may pass on the state dict of one."""
        if isinstance(self.state, ModuleBranch):
            return self.state.module is not self.value
        if isinstance(self.state, OptimizerBranch):
            return self.state.optimizer.optimizer is not self.value
        return not isinstance(self.state, SchedulerBranch)

    def walk(self) -> Iterator[Node]:
        yield self
        yield from self.state.walk()


@dataclass(eq=False)
class Branch(Node):
    """A dict, list or tuple that is taken apart.

    Attributes:
        children: the nodes, by the text of the last step of their paths.
        names: the container's own key or index for each of these.
    """

    children: dict[str, Node] = field(default_factory=dict)
    names: dict[str, Any] = field(default_factory=dict)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children.values():
            yield from child.walk()


@dataclass(eq=False)
class ModuleBranch(Branch):
    """A module's state dict. The module is known if it was handed over, or is an attribute of a Stateful that was.

    Attributes:
        tables: the module's tables, by their names in the state dict.
        paths: where in the module each of its tensors and tables lies, by the same names. Some wrappers leave
            themselves out of a state dict, and others do not.
        parameters: those of the names that are parameters.
    """

    module: nn.Module | None = None
    tables: dict[str, ShardedTable] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    parameters: set[str] = field(default_factory=set)


@dataclass(eq=False)
class OptimizerBranch(Branch):
    """An optimizer's state dict."""

    optimizer: LiveOptimizer = field(init=False)


@dataclass(eq=False)
class FlatOptimizerBranch(Branch):
    """What `flatten_optimizer_state_dict` makes of optimizers, with those that it may stand for."""

    optimizers: list[Optimizer] = field(default_factory=list)


@dataclass(eq=False)
class SchedulerBranch(Branch):
    """A learning-rate scheduler's state dict, with the scheduler if that is known."""

    scheduler: Any = None
