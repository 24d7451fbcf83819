"""What a served model remembers of how it was loaded, so that it can be updated."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from ckpt.checkpoint.identity import content_id
from ckpt.checkpoint.opened import Checkpoint
from ckpt.formats.safetensors.format import SAFETENSORS
from ckpt.serving.collections import quantized_in
from ckpt.serving.contents import ModelContents

ATTRIBUTE = "_ckpt_served"


class HeldSave(NamedTuple):
    """The save that a model holds, and the `ModelContents.saved_keys` with which it was loaded."""

    id: str
    saved_keys: Mapping[str, str]

    @staticmethod
    def of(checkpoint: Checkpoint, contents: ModelContents) -> "HeldSave | None":
        """Returns None if naming the save would mean reading it all again."""
        if checkpoint.source.format == SAFETENSORS.name:  # which has no checksums
            return None
        return HeldSave(content_id(checkpoint.source), contents.saved_keys)


class ChangesToApply(NamedTuple):
    """How a model gets to a later save: by the rows that so many deltas store, for these of its keys."""

    steps: int = 0
    keys: Collection[str] = ()


@dataclass
class Served:
    """It refers to no tensor of a table, so it stays true if the model is copied.

    Attributes:
        remainders: For the path of each collection, a module with what that holds beside its tables.
        keys: For the path of each collection, the key of each table's weight by the table's name.
        configs: The config of each table, by the key of its weight.
        bits: Likewise, its bits.
        prefix, strict: As they were given to `load_model`.
        held: None if it is not known what the model holds.
    """

    remainders: Mapping[str, nn.Module]
    keys: Mapping[str, Mapping[str, str]]
    configs: Mapping[str, Any]
    bits: Mapping[str, int]
    prefix: str | None
    strict: bool
    held: HeldSave | None = None

    def quantized_modules(self, model: nn.Module) -> dict[str, nn.Module]:
        """Returns the model's quantized module for the path of each collection."""
        return {path: quantized_in(model.get_submodule(path)) for path in self.keys}

    def changes_to(self, checkpoint: Checkpoint, contents: ModelContents) -> ChangesToApply:
        """Returns the way from the held save to this one. It has no keys if no chain of deltas leads there."""
        if self.held is None or checkpoint.source.parts:
            return ChangesToApply()
        # A delta is relative to the rows as they were saved, and a load may have rearranged those.
        keys = {key for key, _ in self.held.saved_keys.items() & contents.saved_keys.items()}
        for steps, parent in enumerate(checkpoint.source.ancestors(), start=1):
            if parent.record.id == self.held.id:
                return ChangesToApply(steps, keys)
        return ChangesToApply()


def replaced(model: nn.Module, modules: Mapping[str, nn.Module]) -> nn.Module:
    """Returns the model with other modules at these paths. The empty path stands for the model itself."""
    for path, module in modules.items():
        if path:
            model.set_submodule(path, module)
    return modules.get("", model)
