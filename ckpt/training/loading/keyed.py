"""Puts restored state into one of TorchRec's keyed optimizers.

Their `load_state_dict` only copies into state that exists already, and leaves out the rates. So the state is made to
exist first, and the rest follows afterwards.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ckpt.state.compat.keyed import drop_state, load_inner_entries, names_with_state, without_unowned_state
from ckpt.state.compat.optimizers import restore_kernel
from ckpt.training.capture.attributes import is_stateful
from ckpt.training.capture.optimizers import LiveOptimizer


@dataclass
class KeyedState:
    """Attributes:
    groups: each live group with its saved settings, its optimizer, and the settings of that one's kernel.
    inner_entries: each wrapper with what its torch optimizer has saved beside the parameters' state.
    """

    live: LiveOptimizer
    state_dict: dict[str, Any]
    groups: list[tuple[dict[str, Any], dict[str, Any], Any, dict[str, Any]]] = field(default_factory=list)
    inner_entries: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)

    def load(self) -> None:
        self.prepare()
        with without_unowned_state(self.live.optimizer):
            self.live.optimizer.load_state_dict(self.state_dict)
        self.complete()

    def prepare(self) -> None:
        """Gives the optimizer and the state dict the same entries."""
        self._by_name = dict(self.state_dict["state"])
        for owner, entries in self.inner_entries:
            load_inner_entries(owner, entries)
        self._install()
        self._set_groups()
        visible = names_with_state(self.live.optimizer)
        self.state_dict["state"] = {name: self._by_name.get(name, own) for name, own in visible.items()}
        for saved, (group, _) in zip(self.state_dict.get("param_groups", ()), self.live.keyed_groups()):
            saved.update({name: value for name, value in group.items() if name != "params"})

    def complete(self) -> None:
        """WarmupOptimizer's load forgets its position, and sets the rates by that."""
        self._install()
        self.live.optimizer.post_load_state_dict()
        self._set_groups()

    def _install(self) -> None:
        for parameter in self.live.parameters.values():
            if parameter.is_fused or parameter.has_no_shard:
                continue
            if parameter.id not in self._by_name:
                drop_state(self.live.optimizer, parameter.weight)
            else:
                _make_equal(parameter.owner.state.setdefault(parameter.weight, {}), self._by_name[parameter.id])

    def _set_groups(self) -> None:
        for group, settings, owner, kernel in self.groups:
            for name, value in settings.items():
                own = group.get(name)
                if isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor) and own.shape == value.shape:
                    own.copy_(value)  # a captured graph may hold it
                else:
                    group[name] = value
            restore_kernel(owner, kernel)


def _make_equal(state: dict[str, Any], restored: Mapping[str, Any]) -> None:
    """Objects with a `load_state_dict` of their own stay, and the optimizer's load hands them their part."""
    for name in state.keys() - restored.keys():
        del state[name]
    for name, value in restored.items():
        if isinstance(state.get(name), dict) and isinstance(value, Mapping):
            _make_equal(state[name], value)
        elif not is_stateful(state.get(name)):
            state[name] = value
