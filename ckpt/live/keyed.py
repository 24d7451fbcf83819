"""An optimizer that keeps its state under its parameters' names, as TorchRec's do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch


class Keyed(ABC):
    """Reaches the state of a keyed optimizer where its own `state_dict` and `load_state_dict` fall short.

    Attributes:
        optimizer: the keyed optimizer itself.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    @abstractmethod
    def is_fused(self) -> bool:
        """Whether a kernel makes its updates during the backward pass."""

    @property
    @abstractmethod
    def stepped_by(self) -> Any:
        """The torch optimizer that it wraps, or else the optimizer itself."""

    @abstractmethod
    def parts(self, prefix: str = "") -> Iterator[tuple[str, Keyed]]:
        """Yields it and all that it combines or wraps, innermost first, each with the prefix of its names."""

    @abstractmethod
    def names_with_state(self) -> dict[str, Any]:
        """Returns the state that its `load_state_dict` insists on finding, by the parameter's name."""

    @abstractmethod
    def hides_position(self) -> bool:
        """Whether it has a warm-up whose position its `state_dict()` leaves out."""

    @abstractmethod
    def inner_entries(self) -> dict[str, Any]:
        """Returns what the torch optimizer that it wraps saves beside its parameters' state and groups."""

    @abstractmethod
    def load_inner_entries(self, entries: Mapping[str, Any]) -> None:
        """Hands what `inner_entries` has returned to the torch optimizer's own `load_state_dict`."""

    @abstractmethod
    def kernel_settings(self) -> dict[str, Any]:
        """Returns the rate and the step of its fused kernel, if it has one. No state dict has them."""

    @abstractmethod
    def max_counter(self) -> float | None:
        """Returns the largest row counter that its kernel has noted, if that scales the rates by it."""

    @abstractmethod
    def has_renewed_max_counter(self, step: int) -> bool:
        """Whether its kernel would have computed `max_counter` by this step."""

    @abstractmethod
    def restore_kernel(self, settings: Mapping[str, Any]) -> None:
        """Gives its fused kernel, if it has one, what `kernel_settings` has returned, and any `max_counter`."""

    def hides_inner_entries(self) -> bool:
        """Whether it wraps a torch optimizer that saves entries of its own, which its `state_dict()` leaves out."""
        return any(part.inner_entries() for _, part in self.parts())

    def unowned_names(self) -> list[Any]:
        """Returns the keys in its `state` that are no parameters."""
        return [name for name in self.optimizer.state if not isinstance(name, torch.Tensor)]

    @contextmanager
    def without_unowned_state(self) -> Iterator[None]:
        """Hides the entries of `state` that belong to no parameter, since a keyed optimizer fails on them."""
        hidden = []
        for _, part in self.parts():
            state = part.optimizer.state
            for name in part.unowned_names():
                hidden.append((state, name, state.pop(name)))
        try:
            yield
        finally:
            for state, name, value in hidden:
                state[name] = value

    def drop_state(self, weight: torch.Tensor) -> None:
        """Forgets a parameter's state, also in the wrappers that keep a dict of their own."""
        for _, part in self.parts():
            part.optimizer.state.pop(weight, None)
