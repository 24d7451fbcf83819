"""What a load changes in the job once the tensors are filled, and in which order."""

import enum
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from ckpt.core.errors import CheckpointError
from ckpt.training.capture.nodes import Branch


class Phase(enum.IntEnum):
    """One stage of the changes. Within a stage, they are made in the order of the state."""

    CONTAINERS = enum.auto()
    MODULES = enum.auto()
    OPTIMIZERS = enum.auto()
    SCHEDULERS = enum.auto()  # they look at their optimizers' groups
    STATEFULS = enum.auto()
    AFTER_STATEFULS = enum.auto()
    RATES = enum.auto()  # the load of a WarmupOptimizer sets them too


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """A tensor that is made under `torch.inference_mode` can never be updated outside it, so training would fail."""
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        yield


class _Change(NamedTuple):
    phase: Phase
    key: str
    make: Callable[[], object]


class JobChanges:
    """The calls that hand the restored state to its owners. They are made only once the whole load is known to fit."""

    def __init__(self) -> None:
        self._changes: list[_Change] = []

    def add(self, phase: Phase, key: str, function: Callable[..., object], *arguments: Any) -> None:
        """Notes a call. `key` is that of the entry which it changes, and names it if the call fails."""
        self._changes.append(_Change(phase, key, functools.partial(function, *arguments)))

    def set_child(self, parent: Branch, name: str, value: Any) -> None:
        """Puts a value into a dict or list of the caller's own."""
        if value is not parent.children[name].value:
            self.add(Phase.CONTAINERS, parent.key, operator.setitem, parent.value, parent.names[name], value)

    def replace_contents(self, node: Branch, state: Any) -> Any:
        """Makes a state dict of the caller's own hold the restored state, and returns what is to stand in its place."""
        if not isinstance(node.value, dict):
            return state
        self.add(Phase.STATEFULS, node.key, node.value.clear)
        self.add(Phase.STATEFULS, node.key, node.value.update, state)
        return node.value

    def make(self, inference_keys: Sequence[str]) -> None:
        """Makes all the calls. A failure is raised at the end, since other ranks may be waiting in a later one.

        Args:
            inference_keys: the live tensors that were made under inference mode. Their owners stay in that mode.
        """
        owners = {key.rsplit(".", depth)[0] for key in inference_keys for depth in range(key.count(".") + 1)}
        failures = []
        for change in sorted(self._changes, key=operator.attrgetter("phase")):
            try:
                with nullcontext() if change.key in owners else outside_inference_mode():
                    change.make()
            except Exception as error:
                failures.append((change.key, error))
        if failures:
            key, cause = failures[0]
            detail = cause if isinstance(cause, CheckpointError) else f"{type(cause).__name__}: {cause}"
            raise CheckpointError(f"{key!r} did not take its saved state: {str(detail).rstrip('.')}.") from cause
