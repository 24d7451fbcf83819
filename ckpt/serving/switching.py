"""Switches a served model to values that have been read already. Requests wait for this, and for nothing else."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ckpt.core.reading.context import Context
from ckpt.live.devices import wait_for
from ckpt.live.transfers import devices_of
from ckpt.serving.served import HeldSave, Served, replaced
from ckpt.serving.staging import Patch
from ckpt.state.compat.inference import empty_caches, processor_copies


class Switch:
    """All that an update changes in a model.

    Args:
        dense: The model's state dict without its tables.
        values: The new values of those of its entries that are not tensors.
        patches: For its tensors, and for the tables. The list is emptied as they are applied.
        held: The save that the model holds afterwards.
    """

    def __init__(
        self,
        model: nn.Module,
        served: Served,
        *,
        dense: Mapping[str, Any],
        values: Mapping[str, Any],
        patches: list[Patch],
        held: HeldSave | None,
    ) -> None:
        self._model = model
        self._served = served
        self._modules = served.quantized_modules(model)
        # A module may hand out its own extra state, and change that in place when it is given the new one.
        old_values = {key: copy.deepcopy(value) for key, value in dense.items() if not isinstance(value, torch.Tensor)}
        self._old_dense = {**dense, **old_values}
        self._new_dense = {**dense, **values}
        self._patches = patches
        self._inverses: list[Patch] = []
        self._devices = devices_of({patch.target for patch in patches})
        self._held = held

    def apply(self, context: Context) -> None:
        """Returns once the devices have the new values. If anything fails, it brings the old ones back."""
        wait_for(self._devices)  # a request that has returned may have left kernels that still read the old values
        for module in self._modules.values():
            empty_caches(module)
        held_before = self._served.held
        self._served.held = None  # should even the way back fail, the next update compares everything
        try:
            while self._patches:
                patch = self._patches.pop()
                self._inverses.append(patch.inverse(context))
                patch.apply(context)
            self._load_dense(self._new_dense)
        except BaseException:
            for inverse in reversed(self._inverses):
                inverse.apply(context)
            self._load_dense(self._old_dense)
            self._served.held = held_before
            raise
        self._served.held = self._held

    def _load_dense(self, state_dict: Mapping[str, Any]) -> None:
        """Runs the modules' own loading, for extra state and hooks. Their tensors are mostly in place already."""
        with _without_tables(self._model, self._served.remainders) as dense_part:
            dense_part.load_state_dict(state_dict)
        for path, module in self._modules.items():
            _copy_processors(self._served.remainders[path], module)
        wait_for(self._devices)


@contextmanager
def _without_tables(model: nn.Module, remainders: Mapping[str, nn.Module]) -> Iterator[nn.Module]:
    """Lends the model as it was when `load_model` filled its dense part, so that the same keys and hooks apply."""
    modules = {path: model.get_submodule(path) for path in remainders}
    try:
        yield replaced(model, remainders)
    finally:
        replaced(model, modules)


def _copy_processors(remainder: nn.Module, module: nn.Module) -> None:
    """A sharded collection has a copy of its feature processors for each rank."""
    values = remainder.state_dict().values()
    for processor in processor_copies(module):
        processor.load_state_dict(dict(zip(processor.state_dict(), values, strict=True)))
