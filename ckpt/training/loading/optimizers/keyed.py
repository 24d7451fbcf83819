"""Puts restored state into one of TorchRec's keyed optimizers.

Their `load_state_dict` only copies into state that exists already, and leaves out the rates. So the state is made to
exist first, and the rest follows afterwards.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from ckpt.live.keyed import Keyed
from ckpt.live.shards import is_sharded
from ckpt.training.capture.attributes import is_stateful
from ckpt.training.capture.optimizers import LiveOptimizer


@dataclass
class KeyedGroup:
    """One live parameter group, and what was saved of it.

    Attributes:
        owner: the innermost optimizer that has the group.
        settings: the group's saved entries, such as its rate.
        kernel: the saved settings of the owner's fused kernel.
        inner_entries: what the torch optimizer in the owner has saved beside the parameters' state.
    """

    group: dict[str, Any]
    owner: Keyed
    settings: dict[str, Any]
    kernel: dict[str, Any] = field(default_factory=dict)
    inner_entries: dict[str, Any] = field(default_factory=dict)


class KeyedState:
    """All that was restored for a keyed optimizer: its state dict, and its groups."""

    def __init__(self, live: LiveOptimizer, state_dict: dict[str, Any], groups: list[KeyedGroup]) -> None:
        assert live.keyed
        self._live = live
        self._keyed = live.keyed
        self._state_dict = state_dict
        self._groups = groups
        self._by_name = dict(state_dict["state"])
        self._while_loading = ExitStack()

    def load(self) -> None:
        self.prepare()
        try:
            self._live.optimizer.load_state_dict(self._state_dict)
        finally:
            self.complete()

    def prepare(self) -> None:
        """Gives the optimizer and the state dict the same entries."""
        for keyed in self._groups:
            if keyed.inner_entries:
                keyed.owner.load_inner_entries(keyed.inner_entries)
        self._install()
        self._set_groups()
        self._while_loading.enter_context(self._keyed.without_unowned_state())
        visible = self._keyed.names_with_state()
        self._state_dict["state"] = {name: self._by_name.get(name, own) for name, own in visible.items()}
        for saved, (group, _) in zip(self._state_dict.get("param_groups", ()), self._live.keyed_groups()):
            saved.update({name: value for name, value in group.items() if name != "params"})

    def complete(self) -> None:
        """WarmupOptimizer's load forgets its position, and sets the rates by that."""
        self._while_loading.close()
        self._install()
        self._live.optimizer.post_load_state_dict()
        self._set_groups()
        self._place_steps()

    def _install(self) -> None:
        for parameter in self._live.parameters.values():
            if parameter.is_fused or parameter.has_no_shard:
                continue
            if parameter.id not in self._by_name:
                self._keyed.drop_state(parameter.weight)
            else:
                assert parameter.owner
                state = parameter.owner.optimizer.state.setdefault(parameter.weight, {})
                _make_equal(state, self._by_name[parameter.id])

    def _set_groups(self) -> None:
        for keyed in self._groups:
            for name, value in keyed.settings.items():
                own = keyed.group.get(name)
                if isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor) and own.shape == value.shape:
                    own.copy_(value)  # a captured graph may hold it
                else:
                    keyed.group[name] = value
            keyed.owner.restore_kernel(keyed.kernel)

    def _place_steps(self) -> None:
        """A group that is now `fused` or `capturable` counts its steps beside its parameters, as after torch's load."""
        for keyed in self._groups:
            if not (keyed.group.get("fused") or keyed.group.get("capturable")):
                continue
            for weight in keyed.group["params"]:
                state = keyed.owner.optimizer.state.get(weight, {})
                if isinstance(state.get("step"), torch.Tensor) and not is_sharded(state["step"]):
                    state["step"] = state["step"].to(weight.device)


def _make_equal(state: dict[str, Any], restored: Mapping[str, Any]) -> None:
    """Objects with a `load_state_dict` of their own stay, and the optimizer's load hands them their part."""
    for name in state.keys() - restored.keys():
        del state[name]
    for name, value in restored.items():
        if isinstance(state.get(name), dict) and isinstance(value, Mapping):
            _make_equal(state[name], value)
        elif not is_stateful(state.get(name)):
            state[name] = value
